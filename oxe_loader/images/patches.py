"""Qwen-VL's layout of pixels: a row per patch, with the patches of one token together, and repeated in time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from oxe_loader.images import kernel, tables


class Patches(NamedTuple):
    patch: int  # pixels along a side
    merge: int  # patches along a token's side
    frames: int

    def of(self, images: np.ndarray) -> np.ndarray:
        """(patches, 3, frames, patch x patch) of (N, 3, H, W)."""
        (patch, merge, frames), (count, _, height, width) = self, images.shape
        squares = images.reshape(
            count, 3, height // (patch * merge), merge, patch, width // (patch * merge), merge, patch
        )
        once = squares.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, 3, 1, patch * patch)
        return once.repeat(frames, axis=2)

    def look_up(self, images: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
        """Fills float32 `out` with `look_up` of the patches, in one pass."""
        if (name := kernel.kernel_name()) == kernel.NUMPY:
            patches = self.of(images)
            tables.look_up(patches, table, out.reshape(patches.shape))
        else:
            kernel.native.look_up_patches(
                name, kernel.scratch.workspace, table, np.ascontiguousarray(images), out, *self
            )
