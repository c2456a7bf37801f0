"""TFRecord framing: a length and its checksum, then the data and its checksum."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import BinaryIO

from crc32c import crc32c

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")


def masked(crc: int) -> int:
    """The form in which TFRecord stores a CRC-32C."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def record_header(length: int) -> bytes:
    return HEADER.pack(length, masked(crc32c(length.to_bytes(8, "little"))))


def write_record(file: BinaryIO, chunks: Sequence[bytes]) -> int:
    """Writes one record without joining its chunks, and returns the length of its data."""
    length, crc = sum(map(len, chunks)), 0
    file.write(record_header(length))
    for chunk in chunks:
        crc = crc32c(chunk, crc)
        file.write(chunk)
    file.write(FOOTER.pack(masked(crc)))
    return length
