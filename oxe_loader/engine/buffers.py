"""Memory for images. Fresh pages cost as much as a resize, so a buffer is used again once nothing refers to it."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

Allocate = Callable[[tuple[int, ...], DTypeLike], np.ndarray]  # (shape, dtype) to an uninitialised C-contiguous array
_SPARE = 8
_CACHE_LINE = 64


def _aligned(size: int) -> np.ndarray:
    """NumPy's own arrays begin within a cache line, so each of the kernel's widest stores would touch two."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]


class BufferPool:
    def __init__(self) -> None:
        self._spare: dict[int, deque[np.ndarray]] = {}

    def __call__(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size not in self._spare and len(self._spare) >= _SPARE:
            return np.empty(shape, dtype)  # sizes that keep changing, as whole episodes' do
        spare = self._spare.setdefault(size, deque(maxlen=_SPARE))
        memory = spare.pop() if spare else _aligned(size)
        lease: np.ndarray = np.frombuffer(memory.data, dtype)  # every view and tensor keeps this array alive
        weakref.finalize(lease, spare.append, memory).atexit = False
        return lease.reshape(shape)
