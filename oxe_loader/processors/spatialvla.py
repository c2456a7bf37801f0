"""SpatialVLA's call of its processor, and the fast path for that processor."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from oxe_loader.errors import ConfigError
from oxe_loader.processors.checks import (
    WarnOnce,
    check_output,
    derives_from,
    pad_token_of,
    report_truncation,
    tokenizable,
)
from oxe_loader.processors.collation import IGNORED_LABEL, Collator
from oxe_loader.processors.fast_path import FastPath, Inputs, Item, Outputs, Prepared, uint8_images
from oxe_loader.processors.pixels import PixelTable, side_by_side
from oxe_loader.processors.prompts import PALIGEMMA_IMAGE, paligemma_prompt
from oxe_loader.processors.tokens import PromptCache, TokenRows, tokenize

_ROWS = ("input_ids", "labels", "token_type_ids", "attention_mask")
_AS_RETURNED = ("pixel_values", "intrinsic")
_FIX = "Pass SpatialVLA's processor; for another, use FrameDataset(processor=TransformersProcessor(...))."


class SpatialVLACall:
    def __init__(self, processor: Any, max_length: int) -> None:
        self._processor, self._max_length = processor, max_length
        self._nested = derives_from(processor, "ProcessorMixin")  # the real one takes a window only as a nested list
        self._truncation = WarnOnce()
        self.fast_path = FastPath()
        self.collator = Collator(pad_token_of(processor), ("pixel_values",))

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        images = {camera: window[None] for camera, window in sample["images"].items()}
        alone = {"images": images, "instruction": [sample["instruction"]], "actions": sample["actions"][None]}
        if outputs := self._try_fast_path(alone):
            return outputs.item(0)
        windows = [window.numpy() for window in sample["images"].values()]
        return self._process(_lower_case(sample["instruction"]), _pil_images(windows), sample["actions"])

    def fast_items(self, batch: Item, samples: Iterable[Item], prepared: Prepared | None) -> Iterable[Item]:
        outputs = self._try_fast_path(batch, prepared)
        return self.fast_path.while_unchanged(outputs) if outputs else ()

    def fast_batch(self, batch: Item, prepared: Prepared | None) -> Item | None:
        outputs = self._try_fast_path(batch, prepared)
        if outputs is None:
            return None
        return {
            **outputs.tokens.padded(self.collator),
            **outputs.joined_images(),
            **self.collator(outputs.others or ()),
        }

    def process(self, instruction: bytes, images: list[Image.Image], actions: torch.Tensor) -> dict[str, Any]:
        return self._process(_lower_case(instruction.decode(errors="surrogateescape")), images, actions)

    def _try_fast_path(self, batch: Item, prepared: Prepared | None = None) -> Outputs | None:
        if not derives_from(self._processor, "SpatialVLAProcessor") or not (images := uint8_images(batch)):
            return None
        inputs = Inputs([_lower_case(text) for text in batch["instruction"]], images, batch["actions"].numpy())
        build = partial(_Shortcut, self._max_length)
        return self.fast_path(self._processor, inputs, build, self._real_item, prepared)

    def _real_item(self, inputs: Inputs, row: int) -> Item:
        assert inputs.actions is not None
        images = _pil_images([camera[row] for camera in inputs.images])
        return self._process(inputs.texts[row], images, torch.from_numpy(inputs.actions[row]), report=False)

    def _process(self, text: str, images: list[Image.Image], actions: torch.Tensor, report: bool = True) -> Item:
        arguments = {
            "text": text,
            "images": [images] if self._nested and len(images) > 1 else images,
            "suffix_actions": actions,
            "return_tensors": "pt",
            "padding": False,
            "max_length": self._max_length,
            "truncation": True,
            "do_normalize": False,
        }
        try:
            output = self._processor(**arguments)
        except (TypeError, ValueError) as error:
            if not self._nested or takes_suffix_actions(self._processor):
                raise
            raise ConfigError(f"{type(self._processor).__name__} refused SpatialVLA's call: {error} {_FIX}") from error
        check_output(self._processor, output)
        if output.get("labels") is None:
            raise ConfigError(
                f"{type(self._processor).__name__} returned no labels for suffix_actions, so nothing is learnt. {_FIX}"
            )
        item = {key: output[key][0] for key in _ROWS if key in output}
        if report and len(item["input_ids"]) >= self._max_length:
            self._check_truncation(item, arguments)
        return {**item, **{key: output[key] for key in _AS_RETURNED if key in output}, "actions": actions}

    def _check_truncation(self, item: dict[str, Any], arguments: dict[str, Any]) -> None:
        kept, limit, text = _targets(item["labels"]), self._max_length, arguments["text"]
        if kept and self._truncation.given:
            return
        labels = self._processor(**{**arguments, "truncation": False, "max_length": None})["labels"][0]
        if kept < _targets(labels):
            report_truncation(self._truncation, kept, _targets(labels), len(labels), limit, text)
        elif cut := len(labels) - len(item["labels"]):  # tokenizers cut the longer of prompt and suffix first
            self._truncation.warn("max_length=%d truncates %d tokens of the prompt for %a. Raise it.", limit, cut, text)


class _Shortcut:
    """PaliGemma's prompt from the cache, the tokens of the processor's action tokenizer, and the end token."""

    def __init__(self, max_length: int, processor: Any, probe: Inputs, real: Item) -> None:
        images = side_by_side(probe.images)[0]
        self._processor, self._images = processor, len(images)
        self._pixels, self._intrinsic = PixelTable(images, real["pixel_values"]), real["intrinsic"]
        self._limit = max_length + processor.image_seq_length
        tokenizer = processor.tokenizer
        self._added_ids, self._end = tokenizer.get_added_vocab(), tokenizer.eos_token_id
        self._image_tokens = self._added_ids[PALIGEMMA_IMAGE], self._images, processor.image_seq_length
        self._prompts = PromptCache(self._tokenize)

    def pixels(self, cameras: Sequence[np.ndarray]) -> np.ndarray:
        return self._pixels(side_by_side(cameras))

    def __call__(self, inputs: Inputs, pixels: np.ndarray) -> Outputs | None:
        assert inputs.actions is not None
        if any(PALIGEMMA_IMAGE in text for text in inputs.texts):
            return None
        # A tensor, as in the real call: NumPy's and torch's arithmetic may round differently at a bin's edge.
        tokens = self._processor.action_tokenizer(torch.from_numpy(inputs.actions.reshape(-1, inputs.actions.shape[2])))
        ids = np.fromiter(map(self._added_ids.__getitem__, tokens.ravel().tolist()), np.int64).reshape(len(pixels), -1)
        answers = np.concatenate([ids, np.full((len(ids), 1), self._end)], axis=1)
        prompts = TokenRows.of(input_ids=self._prompts(inputs.texts))
        for key, value in (("labels", IGNORED_LABEL), ("token_type_ids", 0), ("attention_mask", 1)):
            prompts.values[key] = np.full(prompts.starts[-1], value)
        added = {"input_ids": answers.ravel(), "labels": answers.ravel(), "token_type_ids": 1, "attention_mask": 1}
        rows = prompts.extend(added, [answers.shape[1]] * len(answers)).expand_images(*self._image_tokens)
        if rows is None or max(rows.lengths) > self._limit:  # the real call truncates, and that is reported
            return None
        others = [{"intrinsic": self._intrinsic, "actions": torch.from_numpy(chunk)} for chunk in inputs.actions]
        return Outputs(rows, {"pixel_values": pixels}, others)

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        tokenizer = self._processor.tokenizer
        return tokenize(tokenizer, [paligemma_prompt(text, self._images, tokenizer.bos_token) for text in texts])


def takes_suffix_actions(processor: Any) -> bool:
    try:
        return "suffix_actions" in inspect.signature(processor).parameters
    except (TypeError, ValueError):  # built-ins have no signature
        return False


def _lower_case(instruction: str) -> str:
    """Only ASCII letters, because SpatialVLA does it on bytes."""
    return tokenizable(instruction.encode(errors="surrogateescape").lower().decode(errors="surrogateescape"))


def _pil_images(windows: list[np.ndarray]) -> list[Image.Image]:
    planar = [one if len(one) == 3 else np.moveaxis(one, 2, 0) for window in windows for one in window]
    return [Image.merge("RGB", [Image.fromarray(plane) for plane in one]) for one in planar]


def _targets(labels: Any) -> int:
    return int(np.count_nonzero(np.asarray(labels) != IGNORED_LABEL))
