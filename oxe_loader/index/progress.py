"""A progress bar for scans: live on a terminal, and a line now and then in a log."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

_log = logging.getLogger(__name__)
_LOG_SECONDS = 30


@contextlib.contextmanager
def progress(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields a function, safe on any thread, that counts bytes as done."""
    if not sys.stderr.isatty():
        yield _logging_counter(title, total_bytes)
        return
    from rich import console
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total_bytes)
        yield lambda count: bar.advance(task, count)


def _logging_counter(title: str, total_bytes: int) -> Callable[[int], None]:
    lock, done, due = threading.Lock(), 0, time.monotonic() + _LOG_SECONDS

    def advance(count: int) -> None:
        nonlocal done, due
        with lock:
            done += count
            if time.monotonic() > due:
                due = time.monotonic() + _LOG_SECONDS
                _log.warning("%s: %.1f of %.1f GB", title, done / 1e9, total_bytes / 1e9)

    return advance
