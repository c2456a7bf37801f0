"""A remote file that reads ahead as far as its reader has shown itself to be sequential."""

from __future__ import annotations

import errno
import io
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from oxe_loader.errors import DataError
from oxe_loader.storage.folder import Pending

SMALLEST_REQUEST = 2**16
LARGEST_REQUEST = 2**22
MOST_AHEAD = 2**25


class _Request(NamedTuple):
    offset: int
    end: int
    pending: Pending


class RemoteFile(io.RawIOBase):
    def __init__(self, name: str, size: int, start_reading: Callable[[int, int], Pending]) -> None:
        self.name = name
        self._size = size
        self._start_reading = start_reading
        self._position = 0
        self._held = memoryview(b"")
        self._held_offset = 0
        self._requests: deque[_Request] = deque()  # consecutive, from the end of what is held
        self._run = 0  # bytes fetched since the last jump

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "negative seek position")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        buffer = bytearray(left if size is None or size < 0 else min(size, left))
        self.readinto(buffer)
        return bytes(buffer)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer, unless the file ends first."""
        if self.closed:
            raise ValueError("I/O operation on closed file")
        target = memoryview(buffer).cast("B")
        wanted = max(0, min(len(target), self._size - self._position))
        done = 0
        while done < wanted:
            if not 0 <= self._position - self._held_offset < len(self._held):
                self._fetch(wanted - done)
            start = self._position - self._held_offset
            piece = self._held[start : start + wanted - done]
            target[done : done + len(piece)] = piece
            done += len(piece)
            self._position += len(piece)
        return wanted

    def close(self) -> None:
        self._drop(self._size)
        self._held = memoryview(b"")
        super().close()

    def _fetch(self, wanted: int) -> None:
        position, requests = self._position, self._requests
        held_end = self._held_offset + len(self._held)
        if not held_end <= position <= (requests[-1].end if requests else held_end):
            self._drop(self._size)
            self._run = 0
        self._drop(position)
        ahead = 4 * self._run if self._run > 2 * SMALLEST_REQUEST else self._run
        goal = min(self._size, position + min(MOST_AHEAD, max(wanted, ahead)))
        step = min(LARGEST_REQUEST, max(SMALLEST_REQUEST, wanted, self._run))
        offset = requests[-1].end if requests else position
        while offset < goal:
            end = min(self._size, offset + step)
            requests.append(_Request(offset, end, self._start_reading(offset, end - offset)))
            offset = end
        [data] = requests[0].pending.result()
        if isinstance(data, DataError):
            raise data
        self._held, self._held_offset = memoryview(data), requests.popleft().offset
        self._run += len(data)

    def _drop(self, before: int) -> None:
        while self._requests and self._requests[0].end <= before:
            self._requests.popleft().pending.cancel()
