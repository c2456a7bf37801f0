from typing import Any

import numpy as np

from oxe_loader.images.jobs import Job

def kernel_names() -> tuple[str, ...]:
    """The kernels that this CPU runs, slowest first."""

def new_workspace() -> object:
    """Scratch memory, for one thread at a time."""

def probe(picture: Any) -> tuple[int, int, int, int, int]:
    """Format (1 JPEG, 2 PNG), height, width, channels and bits; zeros for anything that the fast path leaves."""

def png_data(picture: Any) -> bytes:
    """A PNG's joined compressed data; empty if the file is cut short."""

def unfilter(kernel: str, workspace: object, lines: bytes, height: int, width: int, pixel_bytes: int, /) -> bytearray:
    """The pixels of a PNG's inflated lines."""

def render(
    kernel: str,
    workspace: object,
    jobs: list[Job],
    outs: np.ndarray,
    channels_first: bool,
    parameters: np.ndarray | None,
    flip: np.ndarray | None,
    /,
) -> None:
    """Runs the jobs in order, without the GIL."""
