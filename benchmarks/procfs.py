"""Memory and CPU time as Linux counts them."""

import contextlib
import os
from pathlib import Path


def megabytes(pid: int, file: str, field: str) -> float:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a worker may end at any time
        for line in Path(f"/proc/{pid}/{file}").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024 / 1e6
    return 0.0


def group_cpu_seconds() -> float:
    """Of all processes in this one's group, with the workers that have ended."""
    ticks, group = 0, os.getpgrp()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if os.getpgid(int(pid)) == group:
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                ticks += sum(map(int, fields[11:15]))  # user and system time, its own and its children's
    return ticks / os.sysconf("SC_CLK_TCK")
