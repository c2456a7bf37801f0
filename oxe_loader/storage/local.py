"""A folder on a mounted file system."""

from __future__ import annotations

import errno
import logging
import os
import stat
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from oxe_loader.errors import DataError, LoaderError, StorageError
from oxe_loader.storage.folder import FileStat, Folder, Listing, Pending, Range, missing_file, short_file
from oxe_loader.storage.threads import Reads, map_on_threads

logger = logging.getLogger(__name__)

MAX_OPEN_FILES = 64
_TRUSTED_LENGTH = 2**26  # a longer read is checked against the file's size before memory is set aside for it
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Descriptor:
    """Closes with its last reference, so eviction cannot take it from under a reader, and the pool needs no lock."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Any = os.close) -> None:
        close(self.number)


# One pool for the process. A forked child may use what it inherits, because pread keeps no position.
_descriptors: OrderedDict[tuple[object, str], Descriptor] = OrderedDict()


class LocalFolder(Folder):
    is_remote = False

    def __init__(self, path: str, concurrency: int = 0) -> None:
        self.url = os.path.abspath(path)
        self.concurrency = concurrency
        self._identity = object()  # a folder opened anew must not read, through an old descriptor, a replaced file

    def __repr__(self) -> str:
        return f"LocalFolder({self.url!r})"

    def describe(self, name: str) -> str:
        return os.path.join(self.url, name)

    def child(self, name: str) -> Folder:
        return LocalFolder(self.describe(name), self.concurrency)

    def listing(self) -> Listing:
        folders: list[str] = []
        files: list[str] = []
        try:
            with os.scandir(self.url) as entries:
                for entry in entries:
                    (folders if _is_folder(entry) else files).append(entry.name)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise _explain(self.url, error) from error
        return Listing(sorted(folders), sorted(files))

    def stat(self, names: Sequence[str]) -> list[FileStat | None]:
        found = map_on_threads(self._stat, names, self.concurrency)
        not_files = [item for item in found if isinstance(item, DataError)]
        if not_files:
            more = f" {len(not_files) - 1} more files are like it." if len(not_files) > 1 else ""
            logger.warning("%s%s", not_files[0], more)
        return [None if isinstance(item, DataError) else item for item in found]

    def _stat(self, name: str) -> FileStat | DataError | None:
        """A `DataError` where the name exists, yet is no file."""
        path = self.describe(name)
        self._forget(name)  # reads that follow see the file that was measured
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise _explain(path, error) from error
            return _dangling(path) if os.path.islink(path) else None
        if not stat.S_ISREG(status.st_mode):
            return _not_a_file(path, status.st_mode)
        return FileStat(status.st_size, f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}")

    def read_all(self, name: str) -> bytes:
        try:
            with self.open(name) as file:
                return file.read()
        except OSError as error:
            raise _explain(self.describe(name), error) from error

    def descriptor(self, name: str) -> Descriptor:
        """An open file, for as long as the result is held. Raises `OSError`."""
        return self.if_open(name) or self._keep_open(name)

    def if_open(self, name: str) -> Descriptor | None:
        return _descriptors.get((self._identity, name))

    def read(self, name: str, offset: int, length: int) -> bytes:
        try:
            descriptor = self.descriptor(name)
            if length <= _TRUSTED_LENGTH:
                data = os.pread(descriptor.number, length, offset)
                if len(data) == length:
                    return data
        except (OSError, OverflowError):
            pass  # a stale NFS handle, say: the second try opens the file again, and explains what it cannot cure
        return self._reopen_and_read(name, offset, length)

    def _reopen_and_read(self, name: str, offset: int, length: int) -> bytes:
        self._forget(name)
        try:
            with self.open(name) as file:
                size = os.fstat(file.fileno()).st_size
                if offset >= 0 and length >= 0 and offset + length <= size:
                    file.seek(offset)
                    data = file.read(length)
                    if len(data) == length:
                        return data
                    size = offset + len(data)
        except OSError as error:
            raise _explain(self.describe(name), error) from error
        raise short_file(self.describe(name), offset, length, size)

    def open(self, name: str) -> BinaryIO:
        path = self.describe(name)
        try:
            number = _open(path)
            mode = os.fstat(number).st_mode
        except OSError as error:
            raise _explain(path, error) from error
        if not stat.S_ISREG(mode):
            os.close(number)
            raise _not_a_file(path, mode)
        os.set_blocking(number, True)
        return open(number, "rb")

    def start_reading(self, ranges: Sequence[Range], *, fresh: bool = False) -> Pending:
        if fresh:
            for name, _, _ in ranges:
                self._forget(name)
        return Reads(self.read, ranges, self.concurrency)

    def _keep_open(self, name: str) -> Descriptor:
        descriptor = _descriptors[self._identity, name] = Descriptor(_open(f"{self.url}/{name}"))
        while len(_descriptors) > MAX_OPEN_FILES:
            with suppress(KeyError):
                _descriptors.popitem(last=False)
        return descriptor

    def _forget(self, name: str) -> None:
        _descriptors.pop((self._identity, name), None)


def _open(path: str) -> int:
    flags = os.O_RDONLY | os.O_NONBLOCK  # or a named pipe would block for ever
    try:
        return os.open(path, flags)
    except ValueError:  # a NUL in a name that a dataset's metadata gave
        raise missing_file(repr(path)) from None
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
    _descriptors.clear()
    return os.open(path, flags)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that loops, or leads where we may not look
        return False


def _dangling(path: str) -> DataError:
    cause = f"it is a link to {os.readlink(path)}, which leads to no file"
    return DataError.at(path, cause, "Fetch or mount what it points to, or copy the dataset with `cp -L`.")


def _not_a_file(path: str, mode: int) -> DataError:
    kind = "a directory" if stat.S_ISDIR(mode) else "a pipe, socket or device"
    return DataError.at(path, f"it is {kind}, not a file", "Put the file itself in its place.")


def _explain(path: str, error: OSError) -> LoaderError:
    if error.errno in _ABSENT:
        return _dangling(path) if os.path.islink(path) else missing_file(path)
    if isinstance(error, PermissionError):
        return StorageError(f"{path}: permission denied. Get read access to it and to the folders above it.")
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return StorageError(f"{path}: too many files are open. Raise the limit with `ulimit -n`.")
    return StorageError(f"{path}: {error.strerror or error}. Check the disk or the mount.")
