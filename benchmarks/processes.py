"""Starts, times, weighs and ends the process that holds a contender."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from benchmarks.procfs import megabytes

CHECKOUT = Path(__file__).resolve().parents[1]
TIME_LIMIT_S = 300.0  # for each reply
OFFLINE = {
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class ContenderFailed(Exception):
    pass


class Child:
    """Runs `benchmarks.child` in a process group of its own, which dies when this object's pipe closes."""

    def __init__(
        self,
        module: str,
        log: Path,
        python: str = sys.executable,
        environment: Mapping[str, str] | None = None,
        time_limit: float = TIME_LIMIT_S,
    ) -> None:
        self._log, self._time_limit, self._unread, self._closed = log, time_limit, b"", False
        inherited = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
        their_commands, self._commands = os.pipe()
        self._replies, their_replies = os.pipe()
        try:
            with log.open("ab") as output:
                self._process = subprocess.Popen(
                    [python, "-m", "benchmarks.child", module, str(their_commands), str(their_replies)],
                    cwd=CHECKOUT,
                    env={**inherited, **OFFLINE, **(environment or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=(their_commands, their_replies),
                    start_new_session=True,
                )
        except OSError as error:
            os.close(self._commands)
            os.close(self._replies)
            raise ContenderFailed(f"{python} cannot be run: {error.strerror}") from error
        finally:
            os.close(their_commands)
            os.close(their_replies)
        self.pid = self._process.pid

    def send(self, do: str, **arguments: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` says why
            os.write(self._commands, json.dumps({"do": do, **arguments}).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        deadline = time.monotonic() + self._time_limit
        while b"\n" not in self._unread:
            readable, _, _ = select.select([self._replies], [], [], 1)
            if readable and (data := os.read(self._replies, 1 << 16)):
                self._unread += data
            elif readable or psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE:  # workers may hold the pipe
                raise ContenderFailed(f"its process died; see {self._log}")
            elif time.monotonic() > deadline:
                raise ContenderFailed(f"no answer in {self._time_limit:g} s; see {self._log}")
        line, self._unread = self._unread.split(b"\n", 1)
        reply = json.loads(line)
        if "error" in reply:
            with self._log.open("a") as log:
                log.write(reply["error"])
            raise ContenderFailed(f"{reply['error'].strip().splitlines()[-1][:300]}; see {self._log}")
        return reply

    def private_mb(self) -> float:
        """The anonymous resident memory of the tree's largest process. Mapped files, which are shared, are left out."""
        return max(megabytes(process.pid, "status", "RssAnon") for process in self._tree())

    def peak_mb(self) -> float:
        """The kernel's high-water mark for the first process, plus what its descendants now hold on their own."""
        workers = sum(megabytes(process.pid, "smaps_rollup", "Private_Dirty") for process in self._tree()[1:])
        return megabytes(self.pid, "status", "VmHWM") + workers

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        os.killpg(self.pid, signal.SIGKILL)  # not yet waited for, so the id is still ours
        self._process.wait()
        os.close(self._commands)
        os.close(self._replies)

    def _tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]
