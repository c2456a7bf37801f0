"""Whole files in temporary storage, for servers that cannot send a part of one."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress

from oxe_loader.errors import StorageError
from oxe_loader.storage.local import Descriptor

MAX_FILES = 64
MAX_BYTES = 4 * 2**30  # the newest file is kept whatever its size


class Copy:
    """A file without a name, so that nothing is left behind however the process ends."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.size = 0
        self._descriptor = Descriptor(_on_disk(_nameless_file))
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                rest = rest[_on_disk(os.write, self._descriptor.number, rest) :]
            self.size += len(piece)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor.number, length, offset)


def _nameless_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _on_disk(action: Callable[..., int], *arguments: object) -> int:
    try:
        return action(*arguments)
    except OSError as error:
        raise StorageError(
            f"The server sends only whole files, and {tempfile.gettempdir()} cannot hold one ({error.strerror}). "
            "Point TMPDIR at a larger disk, or use a server that honours Range."
        ) from error


class Spool:
    def __init__(self) -> None:
        self._copies: dict[Hashable, Copy] = {}
        self.unlock()

    def unlock(self) -> None:
        self._locks = [threading.Lock() for _ in range(61)]

    def find(self, key: Hashable) -> Copy | None:
        return self._copies.get(key)

    def fetch(self, key: Hashable, download: Callable[[], Copy]) -> Copy:
        """Downloads once, however many threads ask."""
        with self._locks[hash(key) % len(self._locks)]:
            copy = self._copies.get(key)
            if copy is None:
                copy = self._copies[key] = download()
                self._trim()
            return copy

    def forget(self, key: Hashable) -> None:
        self._copies.pop(key, None)

    def _trim(self) -> None:
        total = 0
        for count, (key, copy) in enumerate(reversed(self._copies.copy().items())):
            total += copy.size
            if count and (count >= MAX_FILES or total > MAX_BYTES):
                with suppress(KeyError):
                    del self._copies[key]


spool = Spool()
os.register_at_fork(after_in_child=spool.unlock)
