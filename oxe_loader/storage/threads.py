"""Reads that wait for their caller, and reads that run on threads of their own."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from oxe_loader.errors import DataError
from oxe_loader.storage.folder import Pending, Range

T = TypeVar("T")
Read = Callable[[str, int, int], bytes]

IDLE_SECONDS = 5.0


class Threads:
    """A pool that, unlike ThreadPoolExecutor, never holds up the interpreter's exit, and ends its threads when idle."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._threads <= self._unfinished and self._threads < self._limit:
                threading.Thread(target=self._work, name="oxe-loader-read", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
        self._jobs.put((future, function, arguments))
        return future

    def _work(self) -> None:
        while True:
            try:
                self._run(*self._jobs.get(timeout=IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return

    def _run(self, future: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            self._unfinished -= 1


_pools: dict[int, Threads] = {}
os.register_at_fork(after_in_child=_pools.clear)


def shared_threads(limit: int) -> Threads:
    """This process's pool of that size, so that thirty datasets need no more threads than one."""
    return _pools.get(limit) or _pools.setdefault(limit, Threads(limit))


class LazyReads:
    """Reads on the thread that asks for the result."""

    __slots__ = ("_ranges", "_read")

    def __init__(self, read: Read, ranges: Sequence[Range]) -> None:
        self._read = read
        self._ranges = ranges

    def result(self) -> list[bytes | DataError]:
        read = self._read
        answers: list[bytes | DataError] = []
        for name, offset, length in self._ranges:
            try:
                answers.append(read(name, offset, length))
            except DataError as error:
                answers.append(error)
        return answers

    def cancel(self) -> None:
        """Nothing has begun."""


class ThreadedReads:
    def __init__(self, read: Read, ranges: Sequence[Range], concurrency: int) -> None:
        threads = shared_threads(concurrency)
        self._read = read
        self._process = os.getpid()
        self._reads = [(span, threads.submit(read, *span)) for span in ranges]

    def result(self) -> list[bytes | DataError]:
        forked = os.getpid() != self._process  # the threads stayed with the parent
        answers: list[bytes | DataError] = []
        for span, future in self._reads:
            try:
                answers.append(self._read(*span) if forked or future.cancelled() else future.result())
            except DataError as error:
                answers.append(error)
            except BaseException:
                self.cancel()
                raise
        return answers

    def cancel(self) -> None:
        if os.getpid() == self._process:
            for _, future in self._reads:
                future.cancel()


def start_reads(read: Read, ranges: Sequence[Range], concurrency: int) -> Pending:
    return ThreadedReads(read, ranges, concurrency) if concurrency else LazyReads(read, ranges)


def map_on_threads(function: Callable[[str], T], items: Sequence[str], concurrency: int) -> list[T]:
    if concurrency < 2 or len(items) < 2:
        return [function(item) for item in items]
    futures = [shared_threads(concurrency).submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
