"""The options of images: their form, the random crop and colour jitter, and their cache."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from oxe_loader.config.checks import one_of
from oxe_loader.config.options import names, number_within
from oxe_loader.errors import ConfigError

# One row: the crop box (y0, x0, y1, x1) in 0..1, then brightness, contrast, saturation and hue.
NEUTRAL = (0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0, 0.0)
MAX_FACTOR = 4.0  # what the kernel's 16-bit factors hold
LOWEST = np.array([0, 0, 0, 0, -1, 0, 0, -0.5], np.float32)
HIGHEST = np.array([1, 1, 1, 1, 1, MAX_FACTOR, MAX_FACTOR, 0.5], np.float32)


@dataclass(frozen=True)
class Augmentation:
    """A random crop, then brightness, contrast, saturation and hue. `None` switches a step off.

    The defaults are those of OpenVLA and SpatialVLA. Each pair is the (low, high) of a uniform draw.
    """

    crop_scale: tuple[float, float] | None = (0.9, 0.9)  # share of the area that is kept
    crop_ratio: tuple[float, float] | None = (1.0, 1.0)  # kept share of the width over that of the height; log-uniform
    brightness: float | None = 0.2  # largest shift, as a share of the full range
    contrast: tuple[float, float] | None = (0.8, 1.2)
    saturation: tuple[float, float] | None = (0.8, 1.2)
    hue: float | None = 0.05  # largest shift, in turns

    DRAWS: ClassVar[int] = 8

    def __post_init__(self) -> None:
        checked = {
            "crop_scale": _interval("crop_scale", self.crop_scale, 0.001, 1),
            "crop_ratio": _interval("crop_ratio", self.crop_ratio, 0.001, 1000),
            "brightness": _shift("brightness", self.brightness, 1),
            "contrast": _interval("contrast", self.contrast, 0, MAX_FACTOR),
            "saturation": _interval("saturation", self.saturation, 0, MAX_FACTOR),
            "hue": _shift("hue", self.hue, 0.5),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def parameters(self, uniforms: np.ndarray) -> np.ndarray:
        """Turns draws from [0, 1), float64 (N, DRAWS), into the float32 (N, 8) rows that a `Renderer` takes."""
        uniforms = np.asarray(uniforms, np.float64)
        if uniforms.ndim != 2 or uniforms.shape[1] != self.DRAWS:
            raise ConfigError(f"uniforms must have the shape (N, {self.DRAWS}), not {uniforms.shape}.")
        scale = self.crop_scale or (1.0, 1.0)
        ratio = (self.crop_scale and self.crop_ratio) or (1.0, 1.0)
        brightness, hue = self.brightness or 0.0, self.hue or 0.0
        low, high = np.array(
            [
                (math.log(ratio[0]), math.log(ratio[1])),
                scale,
                (0.0, 1.0),
                (0.0, 1.0),
                (-brightness, brightness),
                self.contrast or (1.0, 1.0),
                self.saturation or (1.0, 1.0),
                (-hue, hue),
            ]
        ).T
        rows = low + uniforms * (high - low)
        extent = np.minimum(np.sqrt(rows[:, 1:2] * np.exp(rows[:, :1] * (-1.0, 1.0))), 1.0)
        rows[:, :2] = rows[:, 2:4] * (1.0 - extent)
        rows[:, 2:4] = rows[:, :2] + extent
        return rows.astype(np.float32)


def check_parameters(rows: np.ndarray | None) -> None:
    if rows is not None and not ((rows >= LOWEST) & (rows <= HIGHEST)).all():
        raise ConfigError("parameters are out of range. Make them with Augmentation.parameters from draws in [0, 1).")


def _within(value: Any, low: float, high: float) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= float(value) <= high


def _shift(name: str, value: Any, high: float) -> float | None:
    if value is None:
        return None
    if not _within(value, 0, high):
        raise ConfigError(f"{name} must be a number from 0 to {high:g}, or None, not {value!r}.")
    return float(value)


def _interval(name: str, value: Any, low: float, high: float) -> tuple[float, float] | None:
    if value is None:
        return None
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if not (is_pair and _within(value[0], low, high) and _within(value[1], value[0], high)):
        raise ConfigError(
            f"{name} must be a pair (low, high) with {low:g} <= low <= high <= {high:g}, or None, not {value!r}."
        )
    return float(value[0]), float(value[1])


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    fit: Literal["stretch", "letterbox"] = "stretch"
    depth: Sequence[str] = ()  # depth cameras, by role or raw key
    depth_resize: Literal["nearest", "bilinear"] = "nearest"  # nearest invents no distances at edges
    goal: Literal["last", "uniform"] | None = None  # the episode's last frame, or a later one drawn at random
    scaled_decode: bool = False  # decode large JPEGs at a fraction of their size, with slightly different pixels
    channels_last: bool = False  # (H, W, 3) in place of (3, H, W)
    dtype: Any = (
        "uint8"  # or "float32", "float16", "bfloat16", by name or as NumPy's or torch's: (x / 255 - mean) / std
    )
    mean: float | Sequence[float] | None = None  # one number, or red, green and blue; 0 by default
    std: float | Sequence[float] | None = None  # 1 by default

    def __post_init__(self) -> None:
        one_of("fit", self.fit, ("stretch", "letterbox"))
        one_of("depth_resize", self.depth_resize, ("nearest", "bilinear"))
        one_of("goal", self.goal, ("last", "uniform", None))
        object.__setattr__(self, "depth", names("depth", self.depth))
        name = getattr(self.dtype, "__name__", None) or str(self.dtype).removeprefix("torch.")
        object.__setattr__(self, "dtype", one_of("dtype", name, ("uint8", "float32", "float16", "bfloat16")))
        object.__setattr__(self, "mean", _per_channel("mean", self.mean, -10))
        object.__setattr__(self, "std", _per_channel("std", self.std, 0.0001))
        if self.dtype == "uint8" and (self.mean or self.std):
            raise ConfigError('mean and std need images of floats. Add dtype="float32", "float16" or "bfloat16".')

    @property
    def numpy_dtype(self) -> np.dtype:
        if self.dtype == "bfloat16":
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self.dtype)

    def table(self) -> np.ndarray | None:
        """Each channel's value for each grey level, worked out in float32 and then rounded. None for uint8."""
        if self.dtype == "uint8":
            return None
        mean, std = np.array([self.mean or (0, 0, 0), self.std or (1, 1, 1)], np.float32)[:, :, None]
        return ((np.arange(256, dtype=np.float32) / np.float32(255) - mean) / std).astype(self.numpy_dtype)


def _per_channel(name: str, value: Any, low: float) -> tuple[float, ...] | None:
    if value is None:
        return None
    values = value.tolist() if hasattr(value, "tolist") else value
    values = values if isinstance(values, tuple | list) else [values] * 3
    if len(values) != 3 or not all(_within(one, low, 10) for one in values):
        raise ConfigError(
            f"{name} must be one number or three, from {low:g} to 10, not {value!r}. It applies after the division by "
            "255, so divide values that are in grey levels by 255."
        )
    return tuple(map(float, values))


@dataclass(frozen=True)
class FrameCache:
    """Keeps frames, decoded and resized, on a local disk without loss. `frame_cache=True` takes these defaults."""

    folder: str | os.PathLike[str] | None = None  # by default `frames` in the index cache's folder
    max_gb: float | None = None  # for the whole folder; by default half of the space that its disk has for it

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike | None) or "://" in str(self.folder):
            raise ConfigError(f"The frame cache's folder must be a local path, not {self.folder!r}.")
        if self.max_gb is not None:
            number_within("max_gb", self.max_gb, 0, 10**9)

    @classmethod
    def of(cls, value: Any) -> FrameCache | None:
        if isinstance(value, FrameCache):
            return value
        if value not in (True, False, None):
            raise ConfigError(f"frame_cache must be True, False or a FrameCache(folder, max_gb), not {value!r}.")
        return cls() if value else None
