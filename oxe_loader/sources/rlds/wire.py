"""The lists of a `tf.train.Example`, found in place: nothing large is copied or decoded to learn where it lies."""

from __future__ import annotations

from typing import Any

import numpy as np

from oxe_loader.sources.rlds import wire_reference

loops: Any
try:
    import oxe_loader.sources.rlds._native as loops
except ImportError:
    loops = wire_reference

BYTES, FLOATS, INTEGERS = 1, 2, 3
KIND_NAMES = {BYTES: "byte strings", FLOATS: "floats", INTEGERS: "integers"}


def find_lists(record: memoryview) -> dict[bytes, tuple[int, int, int]]:
    return loops.find_lists(record)


def string_spans(data: memoryview) -> np.ndarray:
    return np.frombuffer(loops.string_spans(data), np.int64).reshape(-1, 2)


def strings(data: memoryview) -> list[bytes]:
    whole = bytes(data)
    return [whole[start:stop] for start, stop in string_spans(data).tolist()]


def count_values(kind: int, data: memoryview) -> int:
    if kind == INTEGERS:
        return loops.count_varints(data)
    if kind == BYTES:
        return len(loops.string_spans(data)) // 16
    if len(data) % 4:
        raise ValueError("a list of floats ends in the middle of one")
    return len(data) // 4


def value_offsets(kind: int, data: memoryview, places: np.ndarray) -> np.ndarray:
    """The bytes that the first n values of a list take, for each n of the ascending `places`."""
    if kind == FLOATS:
        return 4 * places
    if kind == BYTES:
        return np.concatenate([[0], string_spans(data)[:, 1]])[places]
    return np.frombuffer(loops.varint_offsets(data, places.astype(np.int64).tobytes()), np.int64)


def integers(data: memoryview) -> np.ndarray:
    return np.frombuffer(loops.decode_varints(data), np.int64)


def checksums(data: memoryview, spans: np.ndarray) -> np.ndarray:
    compute = getattr(loops, "checksums", wire_reference.checksums)
    return np.frombuffer(compute(data, spans.astype(np.int64, copy=False).tobytes()), np.uint32)
