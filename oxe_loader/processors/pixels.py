"""An image processor as a table. Where it does not resize, each output value depends on one input byte."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from oxe_loader.engine.buffers import BufferPool
from oxe_loader.images import look_up
from oxe_loader.images.patches import Patches
from oxe_loader.processors.edits import NoFastPath


class PixelTable:
    """Read off one real call, whose `images` (N, 3, H, W), or channels last, hold every byte value.

    `real` has one or several groups of three planes for each image, as a model with two backbones takes.
    """

    def __init__(self, images: np.ndarray, real: torch.Tensor) -> None:
        self._channels_last = images.shape[1] != 3
        planes = np.moveaxis(images, 3, 1) if self._channels_last else images
        if real.dtype != torch.float32:
            raise NoFastPath(f"its pixels are {real.dtype}")
        if real.shape[-2:] != planes.shape[-2:] or real.numel() % planes.size:
            raise resizing_error(planes.shape[-2:], real.shape[-2:])
        values = real.numpy().reshape(len(planes), -1, *planes.shape[2:])
        self.table = np.full((values.shape[1], 256), np.nan, np.float32)
        for plane, row in enumerate(self.table):
            row[planes[:, plane % 3]] = values[:, plane]
            if not np.array_equal(row[planes[:, plane % 3]], values[:, plane]):
                raise NoFastPath("its image processor does more than scale each value")
        if np.isnan(self.table).any():
            raise NoFastPath("the images have fewer than 256 pixels")
        self._buffers = BufferPool()

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """float32 (..., planes, H, W) of uint8 (..., 3, H, W), or of channels last."""
        size = images.shape[-3:-1] if self._channels_last else images.shape[-2:]
        out = self._buffers((*images.shape[:-3], len(self.table), *size), np.float32)
        images = np.ascontiguousarray(images)
        return look_up(images, self.table, out, channels_last=self._channels_last, out_channels_last=False)


class PatchTable:
    """The same for a processor that cuts images into patches."""

    def __init__(self, images: np.ndarray, real: torch.Tensor, grid: list[int], patch: int, merge: int) -> None:
        self._channels = 1 if images.shape[1] == 3 else 3
        images, resized = np.moveaxis(images, self._channels, 1), (grid[1] * patch, grid[2] * patch)
        if images.shape[2:] != resized:
            raise resizing_error(images.shape[2:], resized)
        self._patches, self._row = Patches(patch, merge, real.shape[1] // (3 * patch * patch)), real.shape[1]
        patches = self._patches.of(images)
        self._table, self._buffers = PixelTable(patches, real.reshape(patches.shape)).table, BufferPool()

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """float32 (samples, patches, values) of uint8 (samples, images, 3, H, W), or of channels last."""
        out = self._buffers((len(images), images[0].size * self._patches.frames // self._row, self._row), np.float32)
        self._patches.look_up(np.moveaxis(images.reshape(-1, *images.shape[2:]), self._channels, 1), self._table, out)
        return out


def side_by_side(cameras: Sequence[np.ndarray]) -> np.ndarray:
    """(N, all slots, ...) of each camera's (N, slots, ...)."""
    if len({camera.shape[2:] for camera in cameras}) > 1:
        raise NoFastPath("the cameras differ in size")
    return cameras[0] if len(cameras) == 1 else np.concatenate(cameras, axis=1)


def resizing_error(given: tuple[int, ...], wanted: tuple[int, ...]) -> NoFastPath:
    return NoFastPath(f"it resizes images of {tuple(given)}; load them with image_size={tuple(wanted)} instead")
