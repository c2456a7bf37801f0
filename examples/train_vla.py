"""Fine-tunes a small vision-language-action model with the Hugging Face Trainer. Run it again to resume."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from common import action_loss, current_frames, finish, keypoints, make_parser, mismatched, open_data, score
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, TrainingArguments, set_seed
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from transformers.trainer_utils import get_last_checkpoint

from oxe_loader import Batched
from oxe_loader.huggingface import Trainer

KEYPOINTS, WIDTH, MAX_TOKENS = 32, 256, 64


class SmallVLA(nn.Module):
    """The language model reads the instruction, then one token for each camera. Its last state gives the actions."""

    def __init__(self, vision: Any, language: Any, action_shape: Sequence[int]) -> None:
        super().__init__()
        self.vision, self.language = vision, language
        width = language.config.hidden_size
        self.heatmaps = nn.Linear(vision.config.hidden_size, KEYPOINTS)
        self.projector = nn.Sequential(
            nn.Linear(2 * KEYPOINTS, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, width)
        )
        actions = nn.Linear(width, action_shape[0] * action_shape[1])
        nn.init.zeros_(actions.weight)  # so that no noise flows into the pretrained weights at first
        self.head = nn.Sequential(nn.LayerNorm(width), actions, nn.Unflatten(1, tuple(action_shape)))

    def see(self, frames: Tensor) -> Tensor:
        """uint8 (B, cameras, 3, H, W) to tokens (B, cameras, width). Pixels turn into floats only on the device."""
        mean, std = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD], device=frames.device)[..., None, None]
        features = self.vision((frames.flatten(0, 1) / 255 - mean) / std).last_hidden_state
        side = frames.shape[-1] // self.vision.config.patch_size
        heatmaps = self.heatmaps(features[:, -side * side :]).mT.unflatten(-1, (side, side))
        return self.projector(keypoints(heatmaps)).unflatten(0, frames.shape[:2])

    def forward(
        self,
        frames: Tensor,
        input_ids: Tensor,
        attention_mask: Tensor,
        actions: Tensor | None = None,
        action_mask: Tensor | None = None,
        dataset_id: Tensor | None = None,  # only for the metrics, but the Trainer passes every label
    ) -> dict[str, Tensor]:
        tokens = torch.cat([self.language.get_input_embeddings()(input_ids), self.see(frames)], dim=1)
        mask = nn.functional.pad(attention_mask, (0, frames.shape[1]), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)  # padding takes no place
        states = self.language(inputs_embeds=tokens, attention_mask=mask, position_ids=positions).last_hidden_state
        predicted = self.head(states[:, -1])
        if actions is None or action_mask is None:
            return {"predicted": predicted}
        return {"loss": action_loss(predicted, actions, action_mask), "predicted": predicted}


@dataclass
class Processor:
    """Turns a batch of the loader's into the model's arguments. It runs in the workers, if there are any."""

    tokenizer: Any
    datasets: list[str]
    shuffle_images: bool = False

    def __call__(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        frames = current_frames(batch["images"])
        text = self.tokenizer(
            batch["instruction"], padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        return {
            "frames": mismatched(frames) if self.shuffle_images else frames,
            "input_ids": text.input_ids,
            "attention_mask": text.attention_mask,
            "actions": batch["actions"],
            "action_mask": batch["action_mask"],
            "dataset_id": torch.tensor([self.datasets.index(name) for name in batch["dataset"]]),
        }

    def results(self, output: Any) -> dict[str, np.ndarray]:
        """What the Trainer gathered from all ranks, by name."""
        actions, mask, ids = output.label_ids
        return {
            "predicted": output.predictions,
            "actions": actions,
            "mask": mask,
            "datasets": np.take(self.datasets, ids),
        }


def make_model(args: argparse.Namespace, action_shape: Sequence[int]) -> tuple[SmallVLA, torch.optim.Optimizer]:
    vision = AutoModel.from_pretrained(args.vision_model, num_hidden_layers=args.vision_layers)
    language = AutoModel.from_pretrained(args.language_model, num_hidden_layers=args.language_layers)
    vision.requires_grad_(args.tune_vision)
    language.get_input_embeddings().requires_grad_(False)
    model = SmallVLA(vision, language, action_shape)
    new = nn.ModuleList([model.heatmaps, model.projector, model.head]).parameters()
    pretrained = [weight for weight in nn.ModuleList([vision, language]).parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [{"params": new}, {"params": pretrained, "lr": args.learning_rate / 20}]
    return model, torch.optim.AdamW(groups, args.learning_rate)


def main() -> None:
    parser = make_parser(__doc__, image_size=98, steps=400, batch_size=16, learning_rate=3e-3)
    parser.add_argument("--vision-model", default="facebook/dinov2-small", help="a DINOv2 model's name or folder")
    parser.add_argument("--vision-layers", type=int, default=2, help="how many of its first layers to keep")
    parser.add_argument("--tune-vision", action="store_true", help="train them too")
    parser.add_argument("--language-model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or folder")
    parser.add_argument("--language-layers", type=int, default=1, help="how many of its first layers to keep")
    args = parser.parse_args()
    training = TrainingArguments(  # first, as it joins the process group under torchrun
        output_dir=str(args.output),
        max_steps=args.steps,
        warmup_steps=10,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        dataloader_num_workers=args.workers,
        eval_strategy="steps",
        eval_steps=args.save_every,
        save_steps=args.save_every,
        logging_steps=args.save_every,
        save_total_limit=2,
        label_names=["actions", "action_mask", "dataset_id"],
        use_cpu=not torch.cuda.is_available(),
        seed=args.seed,
        report_to="none",
    )
    set_seed(args.seed)

    train_set, held_out = open_data(args)
    model, optimizer = make_model(args, train_set.as_map()[0]["actions"].shape)
    tokenizer = AutoTokenizer.from_pretrained(args.language_model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    processor = Processor(tokenizer, list(train_set.shares))
    train_set.processor = Batched(Processor(tokenizer, processor.datasets, args.shuffle_images))
    held_out.processor = Batched(processor)

    # This Trainer leaves the stream split as it is, and keeps the stream's place in every checkpoint.
    trainer = Trainer(
        model=model,
        args=training,
        train_dataset=train_set,
        eval_dataset=held_out,
        processing_class=tokenizer,
        optimizers=(optimizer, None),
        compute_metrics=lambda output: score(**processor.results(output)),
    )
    args.output.mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
    results = processor.results(trainer.predict(held_out))
    if trainer.is_world_process_zero():
        finish(held_out, results, args.output)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
