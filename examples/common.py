"""What both examples share: their options, their data, their score, and the way back to robot units."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from oxe_loader import FrameDataset, RobotInterface


def make_parser(description: str | None, **defaults: object) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("root", help="the folder or URL that holds the datasets")
    parser.add_argument("mix", help="a mixture's name, a mixture file or a dataset's name")
    parser.add_argument("--output", type=Path, required=True, help="a run resumes from the checkpoint in this folder")
    parser.add_argument("--cameras", nargs="+", default=["primary"], help="roles or stored keys")
    parser.add_argument("--image-size", type=int, help="pixels a side")
    parser.add_argument("--chunk", type=int, default=2, help="actions predicted at once")
    parser.add_argument("--held-out", type=float, default=0.15, help="share of each dataset's episodes")
    parser.add_argument("--steps", type=int, help="of the whole run")
    parser.add_argument("--batch-size", type=int, help="on each rank")
    parser.add_argument("--learning-rate", type=float, help="at its peak")
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--workers", type=int, default=0, help="loader processes; 0 decodes on threads")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and of the data's order")
    parser.add_argument("--shuffle-images", action="store_true", help="a control: train on other samples' images")
    parser.set_defaults(**defaults)
    return parser


def open_data(args: argparse.Namespace) -> tuple[FrameDataset, FrameDataset]:
    """(train, held out). Whole episodes are held out, as neighbouring frames are nearly the same."""
    dataset = FrameDataset(
        args.root, args.mix, cameras=args.cameras, image_size=args.image_size, chunk=args.chunk, seed=args.seed
    )
    return dataset.split_by_episode(args.held_out)


def current_frames(images: dict[str, Tensor] | dict[str, np.ndarray]) -> Tensor:
    """The `images` of a batch or of a live observation as one uint8 tensor, (..., cameras, 3, H, W)."""
    return torch.stack([torch.as_tensor(images[camera])[..., -1, :, :, :] for camera in sorted(images)], dim=-4)


def mismatched(frames: Tensor) -> Tensor:
    """Gives each sample the frames of its neighbour in the batch, which in a shuffled stream is any other."""
    if len(frames) < 2:
        return torch.zeros_like(frames)
    return frames.roll(1, dims=0)


def keypoints(heatmaps: Tensor) -> Tensor:
    """A spatial softmax: (..., K, H, W) to the K places where the maps peak, (..., 2K), within [-1, 1]."""
    grid = torch.cartesian_prod(*(torch.linspace(-1, 1, side, device=heatmaps.device) for side in heatmaps.shape[-2:]))
    return (heatmaps.flatten(-2).softmax(-1) @ grid).flatten(-2)


def action_loss(predicted: Tensor, actions: Tensor, action_mask: Tensor) -> Tensor:
    """The mask leaves out steps past an episode's end, and the dimensions that a narrower robot lacks."""
    return nn.functional.mse_loss(predicted[action_mask], actions[action_mask])


def score(predicted: np.ndarray, actions: np.ndarray, mask: np.ndarray, datasets: np.ndarray) -> dict[str, float]:
    """Each dataset's mean squared error in normalised units, beside that of predicting its mean action.

    The mean is that of these very frames, so no constant does better.
    """
    scores = {}
    for name in np.unique(datasets):
        rows = datasets == name
        wanted = np.ma.masked_array(actions[rows], ~mask[rows].astype(bool))
        scores[f"{name}/error"] = float(((wanted - predicted[rows]) ** 2).mean())
        scores[f"{name}/mean_error"] = float(((wanted - wanted.mean(axis=0)) ** 2).mean())
    return scores


def finish(held_out: FrameDataset, results: dict[str, np.ndarray], output: Path) -> None:
    """Saves the scores and each robot's interface, and shows one prediction for each in that robot's units."""
    scores = score(**results)
    (output / "scores.json").write_text(json.dumps(scores, indent=2))
    for name in np.unique(results["datasets"]).tolist():
        held_out.robot_interface(name).save(output / "robots" / name)
        robot = RobotInterface.load(output / "robots" / name)  # on the robot, this and the weights are all it takes
        row = results["datasets"].tolist().index(name)
        print(f"{name}: held-out error {scores[f'{name}/error']:.4f}, predicting the mean ", end="")
        print(f"{scores[f'{name}/mean_error']:.4f}. Its first action, in robot units:")
        for label, key in (("predicted", "predicted"), ("recorded", "actions")):
            print(f"  {label:9}", *(f"{value:7.3f}" for value in robot.actions(results[key][row, 0])))
