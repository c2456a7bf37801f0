"""A progress bar for scans: live on a terminal, and a line now and then in a log."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

from oxe_loader.wording import byte_size, printable

_log = logging.getLogger(__name__)
_LOG_SECONDS = 30


@contextlib.contextmanager
def progress(title: str, total: int, *, in_bytes: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function, safe on any thread, that counts bytes, or other things, as done."""
    title = printable(title)  # it holds a name from the dataset
    if not sys.stderr.isatty():
        yield _logging_counter(title, total, in_bytes)
        return
    from rich import console
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        *((bars.DownloadColumn(), bars.TransferSpeedColumn()) if in_bytes else (bars.MofNCompleteColumn(),)),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


def _logging_counter(title: str, total: int, in_bytes: bool) -> Callable[[int], None]:
    lock, done, due = threading.Lock(), 0, time.monotonic() + _LOG_SECONDS

    def advance(count: int) -> None:
        nonlocal done, due
        with lock:
            done += count
            if time.monotonic() > due:
                due = time.monotonic() + _LOG_SECONDS
                _log.warning("%s: %s of %s", title, *map(byte_size if in_bytes else str, (done, total)))

    return advance
