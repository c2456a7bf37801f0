"""Decodes, resizes and augments pictures straight into the caller's array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from oxe_loader.checks import one_of
from oxe_loader.errors import DataError
from oxe_loader.images import codecs, geometry, reference


@dataclass(frozen=True)
class Renderer:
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
        outs = outs.transpose(0, 2, 3, 1) if self.channels_first else outs
        size, failures = (outs.shape[1], outs.shape[2]), {}
        outs[:] = 0
        for place, picture in enumerate(pictures):
            if picture is None:
                continue
            try:
                pixels = codecs.decode_color(picture)
                if self.size is None and pixels.shape[:2] != size:
                    raise DataError("the picture has another size")
            except DataError as error:
                failures[place] = str(error)
                continue
            top, left, height, width = geometry.placement(pixels.shape, size, self.fit)
            outs[place, top : top + height, left : left + width] = reference.render(
                pixels[:, :, ::-1] if flip is not None and flip[place] else pixels,
                (height, width),
                None if parameters is None else parameters[place],
            )
        return failures
