from collections.abc import Callable
from typing import Any

import numpy as np

def kernel_names() -> tuple[str, ...]:
    """The kernels that this CPU runs, slowest first."""

def new_workspace() -> object:
    """Scratch memory, for one thread at a time."""

def png_data(image: memoryview) -> bytes:
    """A PNG's joined compressed data; empty if it is cut short, or of a kind that `unfilter` does not take."""

def unfilter(kernel: str, workspace: object, lines: bytes, height: int, width: int, pixel_bytes: int, /) -> bytearray:
    """The pixels of a PNG's inflated lines."""

def look_up(
    kernel: str,
    table: np.ndarray,
    item_size: int,
    images: np.ndarray,
    outs: np.ndarray,
    pixels: int,
    from_planes: bool,
    to_planes: bool,
    /,
) -> None:
    """Fills `outs` with the table's entries for the levels of `images`, which have `pixels` pixels each."""

def look_up_patches(
    kernel: str,
    workspace: object,
    table: np.ndarray,
    images: np.ndarray,
    outs: np.ndarray,
    patch: int,
    merge: int,
    frames: int,
    /,
) -> None:
    """`look_up` of uint8 (N, 3, H, W) to float32, laid out as `Patches` says."""

def resize_planes(
    kernel: str,
    workspace: object,
    y: np.ndarray,
    u: np.ndarray,
    v: np.ndarray,
    matrix: tuple[int, ...],
    cosited: tuple[bool, bool],
    out: np.ndarray,
    /,
) -> None:
    """Fills `out`, uint8 (H, W, 3), from the fields of a `Planes`."""

def render(
    kernel: str,
    workspace: object,
    decoders: tuple[Callable[..., np.ndarray], Callable[[], Any]],
    images: tuple[Any, ...],
    outs: np.ndarray,
    parameters: np.ndarray | None,
    flip: np.ndarray | None,
    table: np.ndarray | None,
    options: tuple[bool, bool, bool, bool, int],
    /,
) -> list[int]:
    """Renders None, RGB arrays and sound JPEGs and 8-bit PNGs, and returns the other places, still to be filled.

    `decoders` are simplejpeg's `decode_jpeg` and a maker of zlib inflaters. `options` are channels first, letterbox,
    whether images must have the size of `outs`, scaled decoding, and the limit on pixels.
    """
