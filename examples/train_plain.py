"""Trains a small policy from scratch in a plain loop, alone or under torchrun. Run it again to resume."""

from __future__ import annotations

import argparse
import itertools
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from common import action_loss, current_frames, finish, keypoints, make_parser, mismatched, open_data
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from oxe_loader import FrameDataset, make_dataloader

WORDS, KEYPOINTS, WIDTH = 1024, 16, 128


class Policy(nn.Module):
    """Keypoints from each camera and a bag of hashed words, into a chunk of normalised actions."""

    def __init__(self, cameras: int, action_shape: Sequence[int]) -> None:
        super().__init__()
        self.heatmaps = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, stride=2, padding=1), nn.GroupNorm(4, 16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.GroupNorm(4, 32), nn.ReLU()),
            nn.Conv2d(32, KEYPOINTS, 1),
        )
        self.words = nn.EmbeddingBag(WORDS, 8, padding_idx=0)
        self.head = nn.Sequential(
            *(nn.Linear(cameras * 2 * KEYPOINTS + 8, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()),
            *(nn.Linear(WIDTH, WIDTH), nn.GELU()),
            *(nn.Linear(WIDTH, action_shape[0] * action_shape[1]), nn.Unflatten(1, tuple(action_shape))),
        )

    def forward(self, frames: Tensor, instructions: Sequence[str]) -> Tensor:
        heatmaps = 4 * self.heatmaps(frames.flatten(0, 1) / 127.5 - 1)  # sharp peaks from the start learn faster
        places = 3 * keypoints(heatmaps).reshape(len(frames), -1)  # about as spread as the words
        words = nn.utils.rnn.pad_sequence([hashed_words(text) for text in instructions], batch_first=True)
        return self.head(torch.cat([places, self.words(words.to(frames.device))], dim=1))


def hashed_words(text: str) -> Tensor:
    words = text.lower().encode(errors="replace").split()
    return torch.tensor([1 + zlib.crc32(word) % (WORDS - 1) for word in words] or [0])


def train(policy: Policy, dataset: FrameDataset, args: argparse.Namespace, device: torch.device) -> None:
    # The dataset shuffles itself and splits itself among the ranks: there is no sampler, and no set_epoch to call.
    loader = make_dataloader(dataset, args.batch_size, args.workers, drop_last=True)
    optimizer = torch.optim.AdamW(policy.parameters(), args.learning_rate)
    parts: dict[str, Any] = {"policy": policy, "optimizer": optimizer, "loader": loader}
    done = 0
    if saved := sorted(args.output.glob("checkpoint-*.pt")):
        checkpoint = torch.load(saved[-1], map_location="cpu", weights_only=True)
        done = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        say(f"resuming after step {done}")

    model = DistributedDataParallel(policy) if dist.is_initialized() else policy
    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # each pass is the next epoch
    for step, batch in zip(range(done + 1, args.steps + 1), batches, strict=False):
        optimizer.param_groups[0]["lr"] = args.learning_rate * min(step / 20, 1) * (1 - (step - 1) / args.steps)
        frames = current_frames(batch["images"]).to(device)
        predicted = model(mismatched(frames) if args.shuffle_images else frames, batch["instruction"])
        loss = action_loss(predicted, batch["actions"].to(device), batch["action_mask"].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if is_first_rank() and (step % args.save_every == 0 or step == args.steps):
            # The loader's state is the same on every rank. A policy with dropout would need torch's RNG states too.
            states = {name: part.state_dict() for name, part in parts.items()}
            save({"step": step, **states}, args.output / f"checkpoint-{step:09}.pt")
            seen = loader.report()
            say(f"step {step}: loss {loss:.4f}, {seen['samples']} samples, {seen['wait_seconds']:.1f} s of waiting")


def save(checkpoint: dict[str, Any], path: Path) -> None:
    torch.save(checkpoint, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)  # so that a kill never leaves half a checkpoint


@torch.no_grad()
def predict(
    policy: Policy, dataset: FrameDataset, args: argparse.Namespace, device: torch.device
) -> dict[str, np.ndarray]:
    """Each frame is on exactly one rank, so the ranks' shares may differ: gather once, after the loop."""
    policy.eval()
    rows = []
    for batch in make_dataloader(dataset, args.batch_size, args.workers):
        predicted = policy(current_frames(batch["images"]).to(device), batch["instruction"]).cpu()
        rows.append(
            [np.asarray(part) for part in (predicted, batch["actions"], batch["action_mask"], batch["dataset"])]
        )
    if dist.is_initialized():
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, rows)
        rows = list(itertools.chain(*gathered))
    columns = map(np.concatenate, zip(*rows, strict=True))
    return dict(zip(("predicted", "actions", "mask", "datasets"), columns, strict=True))


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def say(message: str) -> None:
    if is_first_rank():
        print(message, flush=True)


def main() -> None:
    args = make_parser(__doc__, image_size=48, steps=400, batch_size=32, learning_rate=5e-3).parse_args()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    args.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)

    train_set, held_out = open_data(args)
    policy = Policy(len(args.cameras), train_set.as_map()[0]["actions"].shape).to(device)
    train(policy, train_set, args, device)
    results = predict(policy, held_out, args, device)
    if is_first_rank():
        finish(held_out, results, args.output)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
