"""Decodes, resizes and augments images straight into the caller's array.

The C module takes the common images, a whole batch in one call. The code here takes those that it leaves, and
all of them when it is absent: rare formats, and damaged files, whose causes are named here.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import simplejpeg

from oxe_loader.config import limits
from oxe_loader.config.checks import one_of
from oxe_loader.config.images import NEUTRAL, ImageOptions, check_parameters
from oxe_loader.errors import ConfigError, DataError
from oxe_loader.images import codecs, geometry, kernel, png, reference, tables

_DECODERS = simplejpeg.decode_jpeg, png.new_inflater


@dataclass(frozen=True)
class Renderer:
    """Holds options only, so it can be pickled, shared by threads and carried over a fork.

    `size` is (height, width), or None to demand that images already have the size of `outs`. `scaled_decode` lets
    libjpeg shrink large frames by 2, 4 or 8 first, which slightly changes the pixels.
    With a `table`, as `look_up` takes it, `outs` has the table's dtype and gets its values in place of grey levels.
    """

    size: tuple[int, int] | None
    _: KW_ONLY
    fit: str = "stretch"
    channels_first: bool = True
    scaled_decode: bool = False
    table: np.ndarray | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", geometry.checked_size(self.size))
        one_of("fit", self.fit, geometry.FITS)
        if self.table is not None:
            object.__setattr__(self, "table", tables.checked_table(self.table))

    @classmethod
    def of(cls, size: tuple[int, int] | None, options: ImageOptions) -> Renderer:
        first, scaled = not options.channels_last, options.scaled_decode
        return cls(size, fit=options.fit, channels_first=first, scaled_decode=scaled, table=options.table())

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.table is None else self.table.dtype

    def render(
        self,
        images: Sequence[codecs.StoredImage | None],
        outs: np.ndarray,
        parameters: np.ndarray | None = None,
        flip: np.ndarray | None = None,
    ) -> dict[int, str]:
        """Fills `outs`, (N, 3, H, W) or (N, H, W, 3), and returns the cause for each place that failed.

        `parameters` are rows from `Augmentation.parameters`, and `flip` marks images stored as BGR.
        None and failures come out black. A run of the same object with equal options is rendered once.
        """
        size = self._size_of(outs, len(images))
        parameters = _rows("parameters", parameters, np.float32, (len(images), len(NEUTRAL)))
        flip = _rows("flip", flip, np.bool_, (len(images),))
        failures: dict[int, str] = {}
        for place in self._render_natively(tuple(images), outs, parameters, flip):
            image, row = images[place], slice(place, place + 1)
            if place and image is images[place - 1] and _repeats(parameters, place) and _repeats(flip, place):
                outs[place] = outs[place - 1]
                if place - 1 in failures:
                    failures[place] = failures[place - 1]
                continue
            levels = np.zeros(outs[row].shape, np.uint8)
            try:
                if image is not None:
                    pixels, box = self._decode(image, size)
                    if flip is not None and flip[place]:
                        pixels = np.ascontiguousarray(pixels[:, :, ::-1])
                    self._draw(pixels, box, levels, None if parameters is None else parameters[row])
            except DataError as error:
                failures[place] = str(error)
            if self.table is None:
                outs[row] = levels
            else:
                tables.look_up(levels, self.table, outs[row], channels_last=not self.channels_first)
        return failures

    def decode(self, image: codecs.StoredImage) -> np.ndarray:
        """uint8 (H, W, 3) that `render` turns into the same bytes as the image itself."""
        if self._is_quicker_in_kernel(image):
            return _resized(image, codecs.image_size_of(image))
        return self._decode(image, self.size or codecs.image_size_of(image))[0]

    def shrunk_size(self, stored: tuple[int, ...]) -> tuple[int, int] | None:
        """The size that an image fills in the output, or None if that has no fewer pixels."""
        height, width = geometry.placement(stored, self.size, self.fit)[2:] if self.size else stored[:2]
        return (height, width) if height * width < stored[0] * stored[1] else None

    def shrink(self, image: codecs.StoredImage) -> np.ndarray:
        """`decode`, resized if that makes it smaller. Only a crop of it differs from the image's, by rounding."""
        if not self._is_quicker_in_kernel(image):
            image = self.decode(image)
        size = self.shrunk_size(codecs.image_size_of(image))
        return self.decode(image) if size is None else _resized(image, size)

    def _is_quicker_in_kernel(self, image: codecs.StoredImage) -> bool:
        is_jpeg = not codecs.is_decoded(image) and codecs.is_jpeg(codecs.encoded_bytes(image))
        return is_jpeg and kernel.decodes_jpeg() and not self.scaled_decode

    def _size_of(self, outs: np.ndarray, count: int) -> tuple[int, int]:
        shape: tuple[int, ...] = getattr(outs, "shape", ())
        if isinstance(outs, np.ndarray) and len(shape) == 4 and outs.dtype == self.dtype and outs.flags.carray:
            size, channels = (shape[2:], shape[1]) if self.channels_first else (shape[1:3], shape[3])
            if shape[0] == count and channels == 3 and size == (self.size or geometry.checked_size(size)):
                return size[0], size[1]
        height, width = self.size or "HW"
        wanted = f"({count}, 3, {height}, {width})" if self.channels_first else f"({count}, {height}, {width}, 3)"
        found = f"{getattr(outs, 'dtype', type(outs).__name__)} {shape}"
        raise ConfigError(f"outs must be a writable, C-contiguous {self.dtype} array of shape {wanted}, not {found}.")

    def _render_natively(
        self, images: tuple[Any, ...], outs: np.ndarray, parameters: np.ndarray | None, flip: np.ndarray | None
    ) -> Sequence[int]:
        """Returns the places that are left to do."""
        name = kernel.kernel_name()
        if name == kernel.NUMPY:
            check_parameters(parameters)
            return range(len(images))
        letterbox, exact_size = self.fit == "letterbox", self.size is None
        options = self.channels_first, letterbox, exact_size, self.scaled_decode, limits.MAX_IMAGE_PIXELS
        workspace = kernel.scratch.workspace
        table = None
        if self.table is not None and outs.dtype != np.uint8:
            table, outs = tables.as_bits(self.table), tables.as_bits(outs)
        try:
            return kernel.native.render(name, workspace, _DECODERS, images, outs, parameters, flip, table, options)
        except ValueError:
            check_parameters(parameters)
            raise

    def _decode(self, image: codecs.StoredImage, size: tuple[int, int]) -> tuple[np.ndarray, tuple[int, int, int, int]]:
        stored = codecs.image_size_of(image)
        if self.size is None and stored != size:
            raise DataError(f"the image is {stored[0]}x{stored[1]}, but the others are {size[0]}x{size[1]}")
        box = geometry.placement(stored, size, self.fit)
        return codecs.decode_rgb(image, _reduced(stored, box[2:]) if self.scaled_decode else stored), box

    def _draw(
        self, pixels: np.ndarray, box: tuple[int, int, int, int], out: np.ndarray, parameters: np.ndarray | None
    ) -> None:
        """`out`, which is black uint8, and `parameters` are batches of one. A reduced JPEG keeps its box."""
        if self._render_natively((pixels,), out, parameters, None):
            top, left, height, width = box
            canvas = out[0].transpose(1, 2, 0) if self.channels_first else out[0]
            row = None if parameters is None else parameters[0]
            canvas[top : top + height, left : left + width] = reference.render(pixels, (height, width), row)


@functools.lru_cache(maxsize=64)
def _resizer(size: tuple[int, int]) -> Renderer:
    return Renderer(size, channels_first=False)


def _resized(image: codecs.StoredImage, size: tuple[int, int]) -> np.ndarray:
    out = np.empty((1, *size, 3), np.uint8)
    if failures := _resizer(size).render([image], out):
        raise DataError(failures[0])
    return out[0]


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
    """Only whole quotients keep the image's geometry, and only these factors have fast code in libjpeg."""
    height, width = stored
    for factor in (8, 4, 2):
        if not height % factor and not width % factor and height >= factor * wanted[0] and width >= factor * wanted[1]:
            return height // factor, width // factor
    return stored
