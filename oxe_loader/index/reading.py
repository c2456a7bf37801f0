"""Many reads of local files in one break from the GIL, where the C module is built."""

from __future__ import annotations

import os
from collections.abc import Iterable

from crc32c import crc32c

try:
    from oxe_loader.index import _native
except ImportError:
    _native = None  # type: ignore[assignment]

FileRead = tuple[int | bytes, int, int, int]  # descriptor or path, offset, length, CRC-32C

_LONGEST = 2**26  # a longer run may be a damaged locator, so the caller checks it against its file's size


def read_many(reads: Iterable[FileRead], *, check: bool = True) -> list[bytes | None]:
    """Each read's bytes; None where it is empty, cannot be done or fails its checksum."""
    return (_native.read_many if _native else read_each)(tuple(reads), check)


def read_each(reads: tuple[FileRead, ...], check: bool) -> list[bytes | None]:
    """The Python twin of csrc/reading.c."""
    runs = []
    for file, offset, length, checksum in reads:
        try:
            data = _read(file, offset, length) if length <= _LONGEST else b""
        except (OSError, OverflowError):
            data = b""
        runs.append(data if data and len(data) == length and (not check or crc32c(data) == checksum) else None)
    return runs


def _read(file: int | bytes, offset: int, length: int) -> bytes:
    if not isinstance(file, bytes):
        return os.pread(file, length, offset)
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)
