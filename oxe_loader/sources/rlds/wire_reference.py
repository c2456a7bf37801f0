"""The Python twins of csrc/wire.c. Arrays pass as the bytes of native int64s. Malformed input raises ValueError."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from crc32c import crc32c

_OVERRUN = "a field runs past the end of its message"
_BAD_VARINT = "a number is cut short or too long"
_BAD_FIELD = "a field is of an unknown kind"
_NOT_PACKED = "a list of numbers is not stored in one packed run"
_FIRST, _SECOND, _THIRD = 10, 18, 26  # the tags of length-delimited fields
_BLOCK = 1 << 22


def find_lists(record: memoryview) -> dict[bytes, tuple[int, int, int]]:
    """Each feature's kind of list (0 for none), and where its values start and stop."""
    lists = {}
    for tag, start, stop in _fields(record, 0, len(record)):
        for entry_tag, entry_start, entry_stop in _fields(record, start, stop) if tag == _FIRST else ():
            if entry_tag == _FIRST:
                key, place = _read_entry(record, entry_start, entry_stop)
                lists[key] = place
    return lists


def string_spans(data: memoryview) -> bytes:
    """The start and stop of each value of a BytesList."""
    spans = []
    for tag, start, stop in _fields(data, 0, len(data)):
        if tag != _FIRST:
            raise ValueError(_BAD_FIELD)
        spans.append((start, stop))
    return np.array(spans, np.int64).tobytes()


def count_varints(data: memoryview) -> int:
    if len(data) and data[-1] >= 128:
        raise ValueError(_BAD_VARINT)
    return sum(int(np.count_nonzero(block < 128)) for _, block in _blocks(data))


def varint_offsets(data: memoryview, places: bytes) -> bytes:
    """For each of the ascending `places`, the bytes that so many numbers take."""
    wanted = np.frombuffer(places, np.int64)
    offsets, passed = np.zeros(len(wanted), np.int64), 0
    for start, block in _blocks(data):
        ends = np.flatnonzero(block < 128) + start + 1
        here = (wanted > passed) & (wanted <= passed + len(ends))
        offsets[here] = ends[wanted[here] - passed - 1]
        passed += len(ends)
    if (wanted < 0).any() or (wanted > passed).any() or (np.diff(wanted) < 0).any():
        raise ValueError(_OVERRUN)
    return offsets.tobytes()


def decode_varints(data: memoryview) -> bytes:
    digits = np.frombuffer(data, np.uint8)
    stops = np.flatnonzero(digits < 128) + 1
    widths = np.diff(stops, prepend=0)
    if len(digits) and (digits[-1] >= 128 or widths.max() > 10):
        raise ValueError(_BAD_VARINT)
    values = np.zeros(len(stops), np.uint64)
    for place in range(widths.max(initial=0)):
        digit = digits.take(stops - widths + place, mode="clip") & 127
        values |= (digit * (widths > place)).astype(np.uint64) << np.uint64(7 * place)
    return values.tobytes()


def checksums(data: memoryview, spans: bytes) -> bytes:
    """The CRC-32C of each (start, stop) run, as uint32."""
    runs = np.frombuffer(spans, np.int64).reshape(-1, 2).tolist()
    if not all(0 <= start <= stop <= len(data) for start, stop in runs):
        raise ValueError(_OVERRUN)
    return np.array([crc32c(data[start:stop]) for start, stop in runs], np.uint32).tobytes()


def _read_entry(record: memoryview, entry_start: int, entry_stop: int) -> tuple[bytes, tuple[int, int, int]]:
    key, kind, first, last = b"", 0, entry_start, entry_start
    for tag, start, stop in _fields(record, entry_start, entry_stop):
        if tag == _FIRST:
            key = bytes(record[start:stop])
        for list_tag, list_start, list_stop in _fields(record, start, stop) if tag == _SECOND else ():
            if kind or list_tag not in (_FIRST, _SECOND, _THIRD):
                raise ValueError(_BAD_FIELD)
            kind, first, last = list_tag >> 3, list_start, list_stop
    if kind >= 2 and first < last:
        tag, first, stop = next(_fields(record, first, last))
        if tag != _FIRST or stop != last:
            raise ValueError(_NOT_PACKED)
    return key, (kind, first, last)


def _fields(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    while at < end:
        tag, at = _varint(data, at, end)
        if tag & 7 == 2:
            length, at = _varint(data, at, end)
        elif tag & 7 == 0:
            length, at = 0, _varint(data, at, end)[1]
        elif tag & 7 in (1, 5):
            length = 8 if tag & 7 == 1 else 4
        else:
            raise ValueError(_BAD_FIELD)
        if length > end - at:
            raise ValueError(_OVERRUN)
        yield tag, at, at + length
        at += length


def _varint(data: memoryview, at: int, end: int) -> tuple[int, int]:
    value = 0
    for place in range(min(10, end - at)):
        byte = data[at + place]
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value & (2**64 - 1), at + place + 1
    raise ValueError(_BAD_VARINT)


def _blocks(data: memoryview) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(data), _BLOCK):
        yield start, np.frombuffer(data[start : start + _BLOCK], np.uint8)
