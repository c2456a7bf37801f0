"""PNG: the fast path's inflating, and the checks for the kinds that Pillow decodes.

Pillow fills in what is missing once any library has set its global `LOAD_TRUNCATED_IMAGES`, as several trainers do,
so a PNG is checked here before Pillow sees it.
"""

from __future__ import annotations

import functools
import struct
import zlib
from typing import NamedTuple

import numpy as np
from isal import igzip_lib

from oxe_loader.errors import DataError
from oxe_loader.images import kernel

SIGNATURE = b"\x89PNG\r\n\x1a\n"
PALETTE = 3
_FILTERS = bytes(range(5))
_CHANNELS = {0: 1, 2: 3, PALETTE: 1, 4: 2, 6: 4}
_ADAM7 = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1))

new_inflater = functools.partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_ZLIB)


class Header(NamedTuple):
    height: int
    width: int
    bits: int
    color_type: int
    interlaced: bool

    @property
    def channels(self) -> int:
        return _CHANNELS[self.color_type]


def decode_plain(data: memoryview, header: Header) -> np.ndarray | None:
    """The stored (H, W, channels), by the C kernel; None for rare kinds, and for damage, which `check_data` names."""
    name = kernel.kernel_name()
    if name == kernel.NUMPY or not (compressed := kernel.native.png_data(data)):
        return None
    pixel_bytes = header.channels * header.bits // 8
    stride = header.width * pixel_bytes + 1
    inflater = new_inflater()
    try:
        lines = inflater.decompress(compressed, header.height * stride + 1)
    except igzip_lib.IsalError:  # type: ignore[misc]  # its stub is wrong
        return None
    if len(lines) != header.height * stride or not inflater.eof or lines[::stride].strip(_FILTERS):
        return None
    pixels = kernel.native.unfilter(name, kernel.scratch.workspace, lines, header.height, header.width, pixel_bytes)
    return np.frombuffer(pixels, f">u{header.bits // 8}").reshape(header.height, header.width, header.channels)


def read_header(data: memoryview) -> Header:
    if len(data) < 33:
        raise DataError("the PNG is cut short")
    if data[8:16] != b"\0\0\0\rIHDR" or zlib.crc32(data[12:29]) != int.from_bytes(data[29:33], "big"):
        raise DataError("the PNG's header is corrupt")
    width, height, bits, color_type, compression, filtering, interlace = struct.unpack_from(">IIBBBBB", data, 16)
    if color_type not in _CHANNELS or bits not in (1, 2, 4, 8, 16) or compression or filtering or interlace > 1:
        raise DataError("the PNG's header is invalid")
    return Header(height, width, bits, color_type, bool(interlace))


def check_data(data: memoryview, header: Header) -> None:
    passes = _passes(header)
    expected = sum(rows * stride for rows, stride in passes)
    inflater = zlib.decompressobj()
    try:
        lines = inflater.decompress(_compressed(data, header), expected + 1)
    except zlib.error as error:
        raise DataError(f"the PNG's data is corrupt ({error})") from None
    if len(lines) != expected or not inflater.eof:
        raise DataError("the PNG's data does not match its size")
    start = 0
    for rows, stride in passes:
        if lines[start : start + rows * stride : stride].strip(_FILTERS):
            raise DataError("the PNG's data is corrupt (unknown filter)")
        start += rows * stride


def _passes(header: Header) -> list[tuple[int, int]]:
    """The number of lines and the bytes in each, for every pass that holds pixels."""
    passes = []
    for top, left, down, across in _ADAM7 if header.interlaced else ((0, 0, 1, 1),):
        rows, columns = len(range(top, header.height, down)), len(range(left, header.width, across))
        if rows and columns:
            passes.append((rows, 1 + (columns * header.channels * header.bits + 7) // 8))
    return passes


def _compressed(data: memoryview, header: Header) -> bytes:
    parts: list[memoryview] = []
    start, lacks_palette = len(SIGNATURE), header.color_type == PALETTE
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        stop = start + 8 + length
        if stop + 4 > len(data):
            break
        if zlib.crc32(data[start + 4 : stop]) != int.from_bytes(data[stop : stop + 4], "big"):
            raise DataError("a checksum in the PNG is wrong")
        if kind == b"IEND":
            if lacks_palette:
                raise DataError("the PNG lacks its palette")
            return b"".join(parts)
        if kind == b"IDAT":
            parts.append(data[start + 8 : stop])
        lacks_palette &= kind != b"PLTE"
        start = stop + 4
    raise DataError("the PNG is cut short")
