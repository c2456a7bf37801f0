"""Runs a shortcut in place of a processor for as long as it gives the processor's own results.

A shortcut is built from real calls, for one processor in one state and one shape of input. It is compared with the
real call on made-up samples, on the first true ones, on each that is longer than any before, and now and then.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from oxe_loader.engine.batch import Batch
from oxe_loader.processors.edits import NoFastPath, Snapshot
from oxe_loader.processors.tokens import TokenRows

_log = logging.getLogger(__name__)

CHECK_EVERY = 1024  # samples
_FIRST_CHECKS = 2
_MOST_REBUILDS = 4  # in a row
_ODD_TEXTS = ("{}", " {} Put\tthe RÉD  cup. ", "{}\n倒水 🤖?")
_EDGE_ACTIONS = np.array([-1, 1, 0, -0.0, 0.5, -2, 2], np.float32)

Item = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """What a processor reads of a batch. Every field has one row per sample."""

    texts: Sequence[str]
    images: Sequence[np.ndarray]  # per camera: uint8 (N, slots, 3, H, W), or channels last
    actions: np.ndarray | None = None  # (N, chunk, A)
    frames: Sequence[Mapping[str, Any]] | None = None  # for a processor that hands some of its input on

    def made_up(self, texts: Sequence[str], seed: int) -> Inputs:
        """Samples of these shapes with noise for images, and with many actions on a limit."""
        rng, count = np.random.default_rng(seed), len(texts)
        made = Inputs(texts, [_noise(rng, (count, *camera.shape[1:])) for camera in self.images])
        if self.actions is not None:
            shape = (count, *self.actions.shape[1:])
            actions = np.where(rng.random(shape) < 0.5, rng.choice(_EDGE_ACTIONS, shape), rng.uniform(-1, 1, shape))
            made = replace(made, actions=actions.astype(self.actions.dtype))
        return made if self.frames is None else replace(made, frames=[self.frames[0]] * count)


@dataclass
class Outputs:
    tokens: TokenRows
    per_image: dict[str, np.ndarray]  # (N, ...), whose rows a batch joins along their first axis
    others: Sequence[Item] | None = None

    def item(self, row: int) -> Item:
        images = {key: torch.from_numpy(values[row]) for key, values in self.per_image.items()}
        return {**self.tokens.row(row), **images, **(self.others[row] if self.others else {})}

    def joined_images(self) -> Item:
        return {key: torch.from_numpy(values.reshape(-1, *values.shape[2:])) for key, values in self.per_image.items()}


class Shortcut(Protocol):
    def pixels(self, cameras: Sequence[np.ndarray]) -> Any:
        """The images in the model's form. This touches none of the user's objects, so any thread may call it."""

    def __call__(self, inputs: Inputs, pixels: Any) -> Outputs | None:
        """None if some sample needs the real call."""


@dataclass(frozen=True)
class Prepared:
    """A batch's pixels, made ahead of time."""

    shortcut: Shortcut
    pixels: Any


RealCall = Callable[[Inputs, int], Item]  # for one row
Build = Callable[[Any, Inputs, Item], Shortcut]  # from the processor, one made-up sample and its real item


@dataclass
class _Proven:
    shortcut: Shortcut
    image_shapes: tuple[Any, ...]
    longest: int = 0
    unchecked: int = 0


class FastPath:
    """It holds no lock, which a forked worker could inherit. Threads may at worst build a shortcut twice."""

    def __init__(self) -> None:
        self._state: tuple[Snapshot, dict[Any, _Proven]] | None = None
        self._latest: _Proven | None = None
        self._refused: Any = None
        self._rebuilds = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FastPath, ()  # each process proves its own

    def refuses(self, processor: Any) -> bool:
        return processor is self._refused

    def prepare(self, cameras: Sequence[np.ndarray]) -> Prepared | None:
        """For a decoding thread. Whether the result still holds is decided when it is used."""
        proven = self._latest
        if proven is None or _shapes(cameras) != proven.image_shapes:
            return None
        return Prepared(proven.shortcut, proven.shortcut.pixels(cameras))

    def __call__(
        self, processor: Any, inputs: Inputs, build: Build, real: RealCall, prepared: Prepared | None = None
    ) -> Outputs | None:
        """None if the caller has to make the real call."""
        if self.refuses(processor):
            return None
        try:
            return self._run(processor, inputs, build, real, prepared)
        except Exception as error:  # if the fault is the processor's or the data's, the real call raises it again
            self._refused, self._state, self._latest = processor, None, None
            reason = error if isinstance(error, NoFastPath) else f"trying it raised {error!r}"
            _log.warning("%s gets no fast path, because %s. It is called as it is.", type(processor).__name__, reason)
            return None

    def while_unchanged(self, outputs: Outputs) -> Iterator[Item]:
        """The items of the last call, up to the moment when the caller changes the processor."""
        state = self._state
        for row in range(len(outputs.tokens.lengths)):
            if row and (state is None or not state[0].matches(state[0].processor)):
                return
            yield outputs.item(row)

    def _run(
        self, processor: Any, inputs: Inputs, build: Build, real: RealCall, prepared: Prepared | None
    ) -> Outputs | None:
        shortcuts = self._shortcuts(processor, inputs, real)
        shapes = _shapes([*inputs.images, *([] if inputs.actions is None else [inputs.actions])])
        proven, rows = shortcuts.get(shapes), set[int]()
        if proven is None:
            proven = shortcuts[shapes] = _Proven(_prove(processor, inputs, build, real), _shapes(inputs.images))
            rows.update(range(min(_FIRST_CHECKS, len(inputs.texts))))
        self._latest, shortcut = proven, proven.shortcut
        pixels = prepared.pixels if prepared and prepared.shortcut is shortcut else shortcut.pixels(inputs.images)
        outputs = shortcut(inputs, pixels)
        if outputs is None:
            return None
        lengths = outputs.tokens.lengths
        if max(lengths) > proven.longest:  # a setting may truncate from some length on
            rows.add(lengths.index(max(lengths)))
        proven.unchecked += len(lengths)
        if proven.unchecked >= CHECK_EVERY:
            rows.add(proven.unchecked % len(lengths))
            proven.unchecked = 0
        for row in sorted(rows):
            _compare(outputs.item(row), real(inputs, row))
        proven.longest = max(proven.longest, *lengths)
        return outputs

    def _shortcuts(self, processor: Any, inputs: Inputs, real: RealCall) -> dict[Any, _Proven]:
        state = self._state
        if state is not None and state[0].matches(processor):
            self._rebuilds = 0
            return state[1]
        self._rebuilds += 1
        if self._rebuilds > _MOST_REBUILDS:
            raise NoFastPath("its attributes keep changing")
        Snapshot(processor)  # unknown code must not see any extra call
        real(inputs, 0)  # a first call sets some attributes
        self._state = state = Snapshot(processor), {}
        return state[1]


def camera_images(batch: Batch) -> dict[str, np.ndarray]:
    views = zip(batch.layout.views, batch.images, strict=True)
    return {view.camera: images for view, images in views if view.group == "images"}


def uint8_images(batch: Mapping[str, Any]) -> list[np.ndarray]:
    """Each camera's images, or none if they are not the loader's plain ones."""
    cameras = list(batch["images"].values())
    plain = all(isinstance(one, torch.Tensor) and one.dtype == torch.uint8 and one.is_cpu for one in cameras)
    return [camera.numpy() for camera in cameras] if plain else []


def _prove(processor: Any, inputs: Inputs, build: Build, real: RealCall) -> Shortcut:
    if any(camera.dtype != np.uint8 for camera in inputs.images):
        raise NoFastPath("the images are not uint8")
    text = inputs.texts[0]
    probe = inputs.made_up([text], seed=0)
    shortcut = build(processor, probe, real(probe, 0))
    for seed, odd in enumerate(_ODD_TEXTS, start=1):
        trial = inputs.made_up([odd.format(text)] * 2, seed)
        if (outputs := shortcut(trial, shortcut.pixels(trial.images))) is not None:
            _compare(outputs.item(1), real(trial, 1))
    return shortcut


def _shapes(arrays: Sequence[np.ndarray]) -> tuple[Any, ...]:
    return tuple((array.shape[1:], array.dtype) for array in arrays)


def _noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Each channel of each image has all 256 values, if it has that many pixels."""
    planar = shape[2] == 3
    size = shape[3:] if planar else shape[2:4]
    values = np.broadcast_to(np.arange(size[0] * size[1]).astype(np.uint8), (*shape[:2], 3, size[0] * size[1]))
    images = rng.permuted(values, axis=-1).reshape(*shape[:2], 3, *size)
    return np.ascontiguousarray(images if planar else np.moveaxis(images, 2, 4))


def _compare(fast: Item, real: Item) -> None:
    for key in sorted(fast.keys() | real.keys()):
        if key not in fast or key not in real or not _same(fast[key], real[key]):
            raise NoFastPath(f"its {key} differs from the fast path's")


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if not isinstance(one, torch.Tensor | np.ndarray):
        return bool(one == other)
    one, other = (value.numpy() if isinstance(value, torch.Tensor) else value for value in (one, other))
    return (one.dtype, one.shape) == (other.dtype, other.shape) and one.tobytes() == other.tobytes()
