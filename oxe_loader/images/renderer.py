"""Decodes, resizes and augments pictures straight into the caller's array.

Decoders and the kernel all run without the GIL. Taking it back is what limits threads, so one call of the kernel
serves as many decoded pictures as stay in the CPU's cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from oxe_loader.checks import one_of
from oxe_loader.errors import ConfigError, DataError
from oxe_loader.images import codecs, geometry, kernel, png, reference
from oxe_loader.images.augmentation import NEUTRAL, check_parameters
from oxe_loader.images.jobs import BLANK, REPEAT, RGB, Job, without_source

_GROUP_BYTES = 3 << 18  # of decoded pictures, after which the kernel runs
_LARGEST_KEPT_BUFFER = 32 << 20  # holds a 4K frame


@dataclass(frozen=True)
class Renderer:
    """Holds options only, so it can be pickled, shared by threads and carried over a fork.

    `size` is (height, width), or None to demand that pictures already have the size of `outs`. `scaled_decode` lets
    the JPEG decoder shrink large frames by 2, 4 or 8 first, which is faster and slightly changes the pixels.
    """

    size: tuple[int, int] | None
    _: KW_ONLY
    fit: str = "stretch"
    channels_first: bool = True
    scaled_decode: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", geometry.checked_size(self.size))
        one_of("fit", self.fit, geometry.FITS)

    def render(
        self,
        pictures: Sequence[codecs.Picture | None],
        outs: np.ndarray,
        parameters: np.ndarray | None = None,
        flip: np.ndarray | None = None,
    ) -> dict[int, str]:
        """Fills `outs`, uint8 (N, 3, H, W) or (N, H, W, 3), and returns the cause for each place that failed.

        `parameters` are rows from `Augmentation.parameters`, and `flip` marks pictures stored as BGR.
        None and failures come out black. A run of the same object with equal options is rendered once.
        """
        size = self._size_of(outs, len(pictures))
        parameters = _rows("parameters", parameters, np.float32, (len(pictures), len(NEUTRAL)))
        flip = _rows("flip", flip, np.bool_, (len(pictures),))
        failures: dict[int, str] = {}
        jobs: list[Job] = []
        used, previous = 0, None
        for place, picture in enumerate(pictures):
            if picture is None:
                job = without_source(place, BLANK)
            elif picture is previous and _repeats(parameters, place) and _repeats(flip, place):
                job = without_source(place, REPEAT)
                if place - 1 in failures:
                    failures[place] = failures[place - 1]
            else:
                if used >= _GROUP_BYTES:
                    self._run(jobs, outs, parameters, flip)
                    jobs, used = [], 0
                try:
                    job = self._decode(place, picture, size, used)
                    used += 3 * job[3] * job[4]
                except DataError as error:
                    job, failures[place] = without_source(place, BLANK), str(error)
            jobs.append(job)
            previous = picture
        self._run(jobs, outs, parameters, flip)
        return failures

    def _size_of(self, outs: np.ndarray, count: int) -> tuple[int, int]:
        shape = getattr(outs, "shape", ())
        if isinstance(outs, np.ndarray) and len(shape) == 4 and outs.dtype == np.uint8 and outs.flags.carray:
            size, channels = (shape[2:], shape[1]) if self.channels_first else (shape[1:3], shape[3])
            if shape[0] == count and channels == 3 and size == (self.size or geometry.checked_size(size)):
                return size[0], size[1]
        height, width = self.size or "HW"
        wanted = f"({count}, 3, {height}, {width})" if self.channels_first else f"({count}, {height}, {width}, 3)"
        found = f"{getattr(outs, 'dtype', type(outs).__name__)} {shape}"
        raise ConfigError(f"outs must be a writable, C-contiguous uint8 array of shape {wanted}; this one is {found}.")

    def _decode(self, place: int, picture: Any, size: tuple[int, int], used: int) -> Job:
        kind, height, width, channels, bits = kernel.probe(picture)
        stored = codecs.check_pixels(height, width) if kind else codecs.picture_size(picture)
        if self.size is None and stored != size:
            raise DataError(f"the picture is {stored[0]}x{stored[1]}, but the others are {size[0]}x{size[1]}")
        box = geometry.placement(stored, size, self.fit)
        if kind == kernel.PNG and bits == 8 and (lines := png.inflate(picture, height, width * channels)):
            return place, channels, lines, height, width, box
        at_least = _reduced(stored, box[2:]) if self.scaled_decode else stored
        if kind == kernel.JPEG:
            pixels = codecs.decode_jpeg(picture, "RGB", at_least, _decode_buffer(used, 3 * height * width))
        else:
            pixels = codecs.decode_rgb(picture, at_least)
        return place, RGB, pixels, pixels.shape[0], pixels.shape[1], box

    def _run(self, jobs: list[Job], outs: np.ndarray, parameters: np.ndarray | None, flip: np.ndarray | None) -> None:
        name = kernel.kernel_name()
        if name == kernel.NUMPY:
            reference.run_jobs(jobs, outs, self.channels_first, parameters, flip)
            return
        try:
            kernel.native.render(name, kernel.scratch.workspace, jobs, outs, self.channels_first, parameters, flip)
        except ValueError:
            if parameters is not None:
                check_parameters(parameters)
            raise


def _rows(name: str, values: Any, dtype: type, shape: tuple[int, ...]) -> np.ndarray | None:
    if values is None:
        return None
    rows: np.ndarray = np.ascontiguousarray(values, dtype)
    if rows.shape != shape:
        raise ConfigError(f"{name} must have the shape {shape}, not {rows.shape}.")
    return rows


def _repeats(rows: np.ndarray | None, place: int) -> bool:
    return rows is None or rows[place].tobytes() == rows[place - 1].tobytes()


def _reduced(stored: tuple[int, int], wanted: tuple[int, ...]) -> tuple[int, int]:
    """Only whole quotients keep the picture's geometry, and only these factors have fast code in libjpeg."""
    height, width = stored
    for factor in (8, 4, 2):
        if not height % factor and not width % factor and height >= factor * wanted[0] and width >= factor * wanted[1]:
            return height // factor, width // factor
    return stored


def _decode_buffer(start: int, length: int) -> np.ndarray:
    """A part of this thread's memory for decoded pictures. Parts in use keep an outgrown buffer alive."""
    if length > _LARGEST_KEPT_BUFFER:
        return np.empty(length, np.uint8)
    scratch = kernel.scratch
    if start + length > len(scratch.decoded):
        scratch.decoded = np.empty(_GROUP_BYTES + length, np.uint8)
    return scratch.decoded[start : start + length]
