"""A folder in a remote store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import BinaryIO, cast
from urllib.parse import unquote

from oxe_loader.storage.faults import missing_file, short_file
from oxe_loader.storage.folder import FileStat, Folder, Listing, Pending, Range
from oxe_loader.storage.range_cache import RangeCache
from oxe_loader.storage.remote_file import RemoteFile
from oxe_loader.storage.store import Entries, Refused, Store
from oxe_loader.storage.threads import map_on_threads, start_reads

DEFAULT_CONCURRENCY = 64


class RemoteFolder(Folder):
    is_remote = True

    def __init__(self, url: str, store: Store) -> None:
        storage = store.storage
        self.url = url
        self.concurrency = DEFAULT_CONCURRENCY if storage.concurrency is None else storage.concurrency
        self._store = store
        self._cache = None if storage.cache_dir is None else RangeCache(storage.cache_dir, storage.cache_bytes)

    def __repr__(self) -> str:
        return f"RemoteFolder({self.url!r})"

    @property
    def name(self) -> str:
        return unquote(super().name) if self.url.startswith(("http://", "https://")) else super().name

    def describe(self, name: str) -> str:
        url = self.url
        for part in name.split("/"):
            if part == "..":
                url = url.rpartition("/")[0] if url.count("/") > 2 else url
            elif part not in ("", "."):
                url = self._store.join(url, part)
        return url

    def child(self, name: str) -> Folder:
        return RemoteFolder(self.describe(name), self._store)

    def listing(self) -> Listing | None:
        entries = self._entries(self.url)
        if entries is None:
            return None
        folders = sorted(name for name, file in entries.items() if file is None)
        return Listing(folders, sorted(entries.keys() - folders))

    def _entries(self, url: str) -> Entries | None:
        try:
            return self._store.persist(self._store.entries, url)
        except Refused as refusal:  # a bucket may allow reading alone
            self._store.warn_once("listing", f"{refusal} Going on without a listing.")
            return None

    def stat(self, names: Sequence[str]) -> list[FileStat | None]:
        store = self._store
        urls = [self.describe(name) for name in names]
        by_folder = defaultdict(list)
        for url in dict.fromkeys(urls):
            store.forget(url)
            by_folder[url.rpartition("/")[0]].append(url)
        found: dict[str, FileStat | None] = {}
        crowded = [folder for folder, inside in by_folder.items() if len(inside) >= store.worth_listing]
        for folder, entries in zip(crowded, map_on_threads(self._entries, crowded, self.concurrency), strict=True):
            if entries is not None:
                found |= {url: entries.get(url.rpartition("/")[2]) for url in by_folder[folder]}
        rest = [url for url in dict.fromkeys(urls) if url not in found]
        found.update(zip(rest, map_on_threads(self._stat, rest, self.concurrency), strict=True))
        if self._cache:
            store.stats.update((url, file) for url, file in found.items() if file)
        return [found[url] for url in urls]

    def _stat(self, url: str) -> FileStat | None:
        return self._store.persist(self._store.stat, url)

    def read_all(self, name: str) -> bytes:
        return self._store.persist(self._store.read_all, self.describe(name))

    def read(self, name: str, offset: int, length: int) -> bytes:
        return self._read(self.describe(name), offset, length)

    def _read(self, url: str, offset: int, length: int) -> bytes:
        if offset < 0 or length < 0 or offset + length >= 2**63:
            raise short_file(url, offset, length, None)
        return self._store.persist(self._store.read, url, int(offset), int(length)) if length else b""

    def open(self, name: str) -> BinaryIO:
        [file] = self.stat([name])
        if file is None:
            raise missing_file(self.describe(name))

        def start_reading(offset: int, length: int) -> Pending:
            return start_reads(self.read, [Range(name, offset, length)], self.concurrency)

        return cast(BinaryIO, RemoteFile(self.describe(name), file.size, start_reading))

    def start_reading(self, ranges: Sequence[Range], *, fresh: bool = False) -> Pending:
        """The only way into the disk cache: a scan would flush it with ranges that nobody asks for again."""
        if fresh:
            for name in {name for name, _, _ in ranges}:
                self._store.forget(self.describe(name))
        read = self.read if self._cache is None else self._read_anew if fresh else self._read_cached
        return start_reads(read, ranges, self.concurrency)

    def _read_anew(self, name: str, offset: int, length: int) -> bytes:
        return self._read_cached(name, offset, length, fresh=True)

    def _read_cached(self, name: str, offset: int, length: int, fresh: bool = False) -> bytes:
        assert self._cache is not None
        url = self.describe(name)
        file = self._store.stats.get(url) or self._stat(url)
        if file is None:
            raise missing_file(url)
        self._store.stats[url] = file
        if not file.stamp:
            self._store.warn_once("stamp", f"{url}: the server gives no ETag or date, so the disk cache is not used.")
        if not file.stamp or not 0 < length <= file.size:
            return self._read(url, offset, length)
        key = self._cache.key(url, file, int(offset), int(length))
        data = None if fresh else self._cache.get(key, length)
        if data is None:
            data = self._read(url, offset, length)
            self._cache.put(key, data)
        return data
