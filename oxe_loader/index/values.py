"""Reads the values that stay in the files: locator -> checked bytes -> the source's `unpack`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from crc32c import crc32c

from oxe_loader.errors import DataError
from oxe_loader.images import Renderer
from oxe_loader.index.dataset import DatasetIndex
from oxe_loader.index.entry import Entry, discard
from oxe_loader.index.reading import read_many
from oxe_loader.index.shards import Shards
from oxe_loader.sources.base import StoredValue
from oxe_loader.storage import open_folder
from oxe_loader.storage.folder import Pending, Range
from oxe_loader.storage.local import Descriptor, LocalFolder
from oxe_loader.video.decoder import decode_frames
from oxe_loader.video.runs import POSITION_BITS

Locator = tuple[int, int, int, int, int]  # a LOCATOR as plain numbers: offset, item, length, crc, file
Extent = list[int]  # file, offset, stop
Read = Callable[[Sequence[Locator]], Sequence[Any]]  # locators to their runs of bytes, unchecked

_GAP = 64  # neighbours in a record are a few bytes apart
_LONGEST_EXTENT = 2**24


class ChangedError(DataError):
    """The file no longer holds what was indexed. This says nothing of the indexed content, so it is never cached."""


def merge_neighbours(locators: Sequence[Locator], gap: int = _GAP) -> tuple[list[Extent], list[int]]:
    """Joins runs that follow each other in a file. Returns the extents, and the one that holds each locator."""
    extents: list[Extent] = []
    homes = []
    last = [-1, 0, 0]
    for offset, _, length, _, file in locators:
        if file == last[0] and last[1] <= offset <= last[2] + gap and offset - last[1] < _LONGEST_EXTENT:
            last[2] = max(last[2], offset + length)
        else:
            extents.append(last := [file, offset, offset + length])
        homes.append(len(extents) - 1)
    return extents, homes


def _group_of(locator: Locator) -> tuple[int, int]:
    return locator[4], locator[1] >> POSITION_BITS


def longest_runs(locators: Sequence[Locator]) -> dict[tuple[int, int], Locator]:
    """For each key frame that video frames start from, the locator whose run holds all the others'."""
    return {_group_of(locator): locator for locator in sorted(locators, key=lambda locator: locator[1])}


class _ShardNotes:
    def __init__(self, entry: Entry, start: int) -> None:
        self._entry, self._start = entry, start

    def read(self, offset: int, length: int) -> bytes:
        return self._entry.rows("bytes", self._start + offset, self._start + offset + length).tobytes()


class _EachPending(NamedTuple):
    """Reads from both the dataset and the cache, for a dataset that has only some of its shards compressed."""

    reads: list[Pending]

    def result(self) -> list[bytes | DataError]:
        return [answer for read in self.reads for answer in read.result()]

    def cancel(self) -> None:
        for read in self.reads:
            read.cancel()


class Values:
    """A dataset's large values. It pickles, and is safe across threads."""

    def __init__(self, index: DatasetIndex, part: Shards | None = None) -> None:
        """It takes locators that number the files of the index, or those of one part."""
        parts = [part] if part else index.parts
        self.source, self._files = index.source, part.files if part else index.files
        self._copies, self._disk = [copy for own in parts for copy in own.copies()], open_folder("/")
        self._places = [
            (self._disk, str(copy.relative_to("/"))) if copy else (self.source.folder, name)
            for name, copy in zip(self._files, self._copies, strict=True)
        ]
        self.is_local = isinstance(self.source.folder, LocalFolder) and not self.source.folder.concurrency
        self._notes: list[_ShardNotes] = []
        for notes in map(index.notes, parts):
            starts = notes.rows("starts").tolist() if "starts" in notes else []
            by_start = {start: _ShardNotes(notes, start) for start in set(starts)}
            self._notes += [by_start[start] for start in starts]

    def describe(self, locator: Locator) -> str:
        return self.source.folder.describe(self._files[locator[4]])

    def start_extents(self, extents: Sequence[Extent], *, fresh: bool = False) -> Pending:
        ranges = [Range(self._places[file][1], offset, stop - offset) for file, offset, stop in extents]
        copied = [self._copies[file] is not None for file, _, _ in extents]
        if len(set(copied)) < 2:
            return (self._disk if any(copied) else self.source.folder).start_reading(ranges, fresh=fresh)
        return _EachPending([self.start_extents([extent], fresh=fresh) for extent in extents])

    def start(self, locators: Sequence[Locator]) -> Reading:
        return Reading(self, locators)

    def read(self, key: str, locators: Sequence[Locator]) -> list[Any | DataError]:
        """Each locator's value: None where nothing is stored, and a `DataError` with the cause where it is damaged."""
        stored = [locator for locator in locators if locator[2]]
        values = iter(self.unpack(key, stored, self.read_runs(stored)))
        return [next(values) if locator[2] else None for locator in locators]

    def read_runs(self, locators: Sequence[Locator]) -> Sequence[Any]:
        return self.start(locators).result()

    def read_local(self, key: str, locators: Sequence[Locator]) -> list[Any | DataError]:
        """`read`, for locators of a local folder of which none is empty. Reads and checksums run without the GIL."""
        runs: list[Any] = [None]
        with contextlib.suppress(OSError, ValueError, DataError):
            files, _held = self._local_files({locator[4] for locator in locators})
            runs = read_many([(files[file], offset, length, crc) for offset, _, length, crc, file in locators])
        if None in runs:
            return self.read(key, locators)  # which tries again, and names the cause
        notes = self._notes
        return self.source.unpack(
            key, [StoredValue(run, at[1], notes[at[4]]) for run, at in zip(runs, locators, strict=True)]
        )

    def unpack(self, key: str, locators: Sequence[Locator], runs: Sequence[Any]) -> list[Any | DataError]:
        """Checks and unpacks runs that were read for these locators."""
        checked = [self._checked(locator, data) for locator, data in zip(locators, runs, strict=True)]
        return self._unpack_sound(locators, checked, functools.partial(self.source.unpack, key))

    def unpack_run(self, key: str, locators: Sequence[Locator], run: Any) -> list[Any | DataError]:
        """`unpack`, for locators that share one run."""
        checked = [self._checked(locators[0], run)] * len(locators)
        return self._unpack_sound(locators, checked, functools.partial(self.source.unpack, key))

    def video_frames(
        self, key: str, locators: Sequence[Locator], read: Read, renderer: Renderer | None
    ) -> list[Any | DataError]:
        """Frames, shrunk for the renderer if there is one. Those with one key frame share a read, and its damage."""
        longest = longest_runs(locators)
        runs = zip(longest.items(), read(list(longest.values())), strict=True)
        checked = {group: self._checked(locator, data) for (group, locator), data in runs}
        decode = (
            functools.partial(decode_frames, renderer=renderer)
            if renderer
            else functools.partial(self.source.unpack, key)
        )
        return self._unpack_sound(locators, [checked[_group_of(locator)] for locator in locators], decode)

    def _unpack_sound(
        self, locators: Sequence[Locator], runs: Sequence[Any], unpack: Callable[[list[StoredValue]], list[Any]]
    ) -> list[Any | DataError]:
        stored = [
            StoredValue(data, locator[1], self._notes[locator[4]])
            for locator, data in zip(locators, runs, strict=True)
            if not isinstance(data, DataError)
        ]
        values = iter(unpack(stored) if stored else ())
        return [data if isinstance(data, DataError) else next(values) for data in runs]

    def _local_files(self, numbers: set[int]) -> tuple[dict[int, int | bytes], list[Descriptor]]:
        """Each file's descriptor or path, and what keeps the descriptors open.

        Opening a file here costs two turns at the GIL, and most of a large dataset's would be closed before their
        next use. So only one joins those that are kept open, and the reader opens the others.
        """
        files: dict[int, int | bytes] = {}
        held, may_open = [], True
        for number in numbers:
            folder, name = self._places[number]
            assert isinstance(folder, LocalFolder)
            if not (descriptor := folder.if_open(name)) and may_open:
                descriptor, may_open = folder.descriptor(name), False
            held += [descriptor] if descriptor else []
            files[number] = descriptor.number if descriptor else os.fsencode(f"{folder.url}/{name}")
        return files, held

    def _checked(self, locator: Locator, data: Any) -> Any:
        is_sound = not isinstance(data, DataError) and crc32c(data) == locator[3]
        return data if is_sound else self._read_again(locator)

    def _read_again(self, locator: Locator) -> bytes | DataError:
        """A bad checksum may come from the way rather than the file."""
        offset, _, length, checksum, file = locator
        (data,) = self.start_extents([[file, offset, offset + length]], fresh=True).result()
        if (copy := self._copies[file]) and (isinstance(data, DataError) or crc32c(data) != checksum):
            raise discard(copy)
        if isinstance(data, DataError):
            return ChangedError("the file was removed or cut short after it was indexed")
        if crc32c(data) != checksum:
            return ChangedError("its checksum is wrong, so the file was changed or damaged after it was indexed")
        return data


class Reading:
    """Runs of bytes on their way, with neighbours joined into one request."""

    def __init__(self, values: Values, locators: Sequence[Locator]) -> None:
        self._locators = locators
        self._extents, self._homes = merge_neighbours(locators)
        self._pending = values.start_extents(self._extents)

    def result(self) -> Sequence[Any]:
        answers = self._pending.result()
        if len(answers) == len(self._locators):
            return answers
        return [
            cut(answers[home], self._extents[home][1], locator)
            for locator, home in zip(self._locators, self._homes, strict=True)
        ]

    def cancel(self) -> None:
        self._pending.cancel()


def cut(data: bytes | DataError, start: int, locator: Locator) -> memoryview | DataError:
    """A locator's run, out of an extent that begins at `start`."""
    if isinstance(data, DataError):
        return data
    return memoryview(data)[locator[0] - start : locator[0] - start + locator[2]]
