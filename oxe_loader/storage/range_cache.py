"""A size-capped disk cache of byte ranges, shared by a node's processes without locks.

Each range is one checksummed file, renamed into place. Files are written into the newest of a few generations: folders
named `<number>-<blocks it may hold>`. A writer reserves room by appending one byte per block to the generation's
`tally` file, which the kernel does atomically. When that is full it begins the next one and deletes the oldest.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import shutil
import threading
from contextlib import suppress
from typing import NamedTuple

import crc32c

from oxe_loader.storage.folder import FileStat

logger = logging.getLogger(__name__)

FORMAT = "ranges-v1"
GENERATIONS = 8
BLOCK_BYTES = 4096
QUICK_TO_DELETE = 2**14  # blocks; a larger generation is deleted in the background

_GENERATION = re.compile(r"(\d{12})-(\d{1,15})")
_unwritable: set[str] = set()


class Generation(NamedTuple):
    number: int
    blocks: int
    path: str


class RangeCache:
    def __init__(self, folder: str | os.PathLike[str], capacity: int) -> None:
        self._root = os.path.join(folder, FORMAT)
        self._blocks = capacity // BLOCK_BYTES
        self._share = self._blocks // GENERATIONS

    @staticmethod
    def key(url: str, file: FileStat, offset: int, length: int) -> str:
        return hashlib.blake2b(ascii((url, *file, offset, length)).encode(), digest_size=20).hexdigest()

    def get(self, key: str, length: int) -> bytes | None:
        for generation in self._generations():
            try:
                descriptor = os.open(f"{generation.path}/{key}", os.O_RDONLY | os.O_NONBLOCK)
                try:
                    entry = os.read(descriptor, length + 5)
                finally:
                    os.close(descriptor)
            except OSError:
                continue
            data = entry[4:]
            if len(data) == length and entry[:4] == _checksum(key, data):
                return data
        return None

    def put(self, key: str, data: bytes) -> None:
        """Never raises: reading does not depend on the cache."""
        blocks = -(-(len(data) + 4) // BLOCK_BYTES)
        if blocks > self._share or self._root in _unwritable:
            return
        try:
            if folder := self._reserve(blocks):
                _write(f"{folder}/{key}", _checksum(key, data) + data)
        except FileNotFoundError:
            pass  # evicted or deleted meanwhile
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        with _giving_up.setdefault(os.getpid(), threading.Lock()):
            if self._root not in _unwritable:
                _unwritable.add(self._root)
                cause = error.strerror or error
                logger.warning("%s: the cache cannot be written (%s). Reading goes on without it.", self._root, cause)

    def _generations(self) -> list[Generation]:
        """Newest first."""
        try:
            names = os.listdir(self._root)
        except OSError:
            return []
        matches = filter(None, map(_GENERATION.fullmatch, sorted(names, reverse=True)))
        return [Generation(int(match[1]), int(match[2]), f"{self._root}/{match[0]}") for match in matches]

    def _reserve(self, blocks: int) -> str | None:
        for _ in range(GENERATIONS):
            newest = next(iter(self._generations()), None)
            if newest and newest.blocks <= self._share and _add_to_tally(newest.path, blocks) <= newest.blocks:
                return newest.path
            os.makedirs(self._root, exist_ok=True)
            with suppress(FileExistsError):  # another writer was first
                os.mkdir(f"{self._root}/{newest.number + 1 if newest else 0:012}-{self._share}")
                self._evict()
        return None

    def _evict(self) -> None:
        total = 0
        for generation in self._generations():
            total += generation.blocks
            slow = generation.blocks > QUICK_TO_DELETE
            # While a slow deletion runs, the new generation is already filling, so it must begin one turn earlier.
            if total > self._blocks - (self._share if slow else 0):
                if slow:
                    threading.Thread(target=shutil.rmtree, args=(generation.path, True), daemon=True).start()
                else:
                    shutil.rmtree(generation.path, ignore_errors=True)


_giving_up: dict[int, threading.Lock] = {}


def _checksum(key: str, data: bytes) -> bytes:
    return crc32c.crc32c(data, int(key[:8], 16)).to_bytes(4, "little")


def _add_to_tally(folder: str, blocks: int) -> int:
    descriptor = os.open(f"{folder}/tally", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, bytes(blocks))
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


def _write(path: str, content: bytes) -> None:
    draft = f"{path}.{os.getpid()}-{threading.get_ident()}"
    try:
        with open(draft, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise
