"""Shared locks that tell `oxe-loader cache prune` what running jobs need. The system frees those of a dead process."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oxe_loader.index.cache import Cache, digest

if sys.platform != "win32":
    import fcntl


def lease_file(cache: Cache, name: str) -> Path:
    return cache.folder / "locks" / digest("lease", name)


class Lease:
    """Held for as long as it is referenced. A pickled copy holds nothing: its parent outlives a worker."""

    def __init__(self, path: Path | None = None) -> None:
        if path is None or sys.platform == "win32":
            return
        with contextlib.suppress(OSError):  # a read-only cache, or a file system without locks
            path.parent.mkdir(parents=True, exist_ok=True)
            while not self._take(path):
                pass

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, ()

    def _take(self, path: Path) -> bool:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return os.fstat(descriptor).st_nlink > 0  # or it was pruned while we waited


@contextlib.contextmanager
def unheld(path: Path) -> Iterator[bool]:
    """Yields whether nobody holds this lease or lock, and keeps it so meanwhile."""
    with contextlib.ExitStack() as stack:
        free = True
        try:
            if sys.platform != "win32":
                fcntl.flock(stack.enter_context(open(path, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            free = False
        except OSError:  # never taken, or a file system without locks
            pass
        yield free
