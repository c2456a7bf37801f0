"""Chooses the code that does the pixel work, and keeps each thread's scratch memory."""

from __future__ import annotations

import functools
import logging
import os
import threading

from oxe_loader.config.checks import one_of

try:
    from oxe_loader.images import _native as native
except ImportError:
    native = None  # type: ignore[assignment]

NUMPY = "numpy"
WITH_JPEG_DECODER = ("avx2", "avx512")

_logger = logging.getLogger(__name__)
_warned = threading.Lock()  # taken once and never waited for


def kernel_names() -> tuple[str, ...]:
    """The kernels that this machine runs, slowest first."""
    return (NUMPY, *(native.kernel_names() if native else ()))


@functools.cache
def kernel_name() -> str:
    """The kernel in use: "avx512", "avx2", "portable" or "numpy". OXE_LOADER_KERNEL, read once, forces one."""
    if forced := os.environ.get("OXE_LOADER_KERNEL"):
        return one_of("On this machine, OXE_LOADER_KERNEL", forced, kernel_names())
    if native is None and _warned.acquire(blocking=False):
        _logger.warning(
            "The C image kernel is not built, so images are processed with NumPy, many times slower. "
            "Install a C compiler and Python's headers, then reinstall oxe-loader."
        )
    return kernel_names()[-1]


def decodes_jpeg() -> bool:
    return kernel_name() in WITH_JPEG_DECODER


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.workspace = native.new_workspace() if native else None


scratch = _Scratch()
