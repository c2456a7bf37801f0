"""Byte strings in an entry: all of them end to end, and where each begins."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from oxe_loader.index.entry import Entry, EntryWriter


def write_texts(writer: EntryWriter, name: str, texts: Sequence[bytes]) -> None:
    writer.append(f"{name}:bytes", np.frombuffer(b"".join(texts), np.uint8))
    writer.append(f"{name}:starts", np.cumsum([0, *map(len, texts)], dtype=np.int64))


def read_texts(entry: Entry, name: str, ids: np.ndarray | None = None) -> list[bytes]:
    """The strings with these numbers, or all."""
    starts, content = entry.rows(f"{name}:starts"), entry.rows(f"{name}:bytes").data
    firsts, stops = (starts[:-1], starts[1:]) if ids is None else (starts[ids], starts[ids + 1])
    return [bytes(content[first:stop]) for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True)]


def as_objects(texts: Sequence[bytes]) -> np.ndarray:
    objects = np.empty(len(texts), object)
    objects[:] = texts
    return objects


def as_text(raw: bytes) -> str:
    """Bytes that are not UTF-8 survive: `.encode(errors="surrogateescape")` gives them back."""
    return raw.decode(errors="surrogateescape")


class TextNumbers:
    """Numbers each distinct string once. The empty string is 0."""

    def __init__(self) -> None:
        self._numbers = {b"": 0}

    def of(self, texts: Iterable[bytes]) -> list[int]:
        numbers = self._numbers
        return [numbers.setdefault(text, len(numbers)) for text in texts]

    def write(self, writer: EntryWriter, name: str) -> None:
        write_texts(writer, name, list(self._numbers))
