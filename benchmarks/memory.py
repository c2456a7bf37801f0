"""Memory as Linux counts it."""

import contextlib
from pathlib import Path


def megabytes(pid: int, file: str, field: str) -> float:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a worker may end at any time
        for line in Path(f"/proc/{pid}/{file}").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024 / 1e6
    return 0.0
