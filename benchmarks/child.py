"""The process that holds one contender. It runs under any of the interpreters, so it imports only what they all have.

A contender's module has `build(**options)`, which returns an endless iterator over counts of samples. A probe's module
has `probe(**options)`, which returns its findings. Commands and replies are lines of JSON on two pipes.
"""

from __future__ import annotations

import importlib
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.procfs import group_cpu_seconds


def _listen(pipe: int, commands: queue.SimpleQueue[dict[str, Any]]) -> None:
    """The pipe closes when the run ends, however it ends. This process group goes with it, busy or not."""
    with open(pipe) as lines:
        for line in lines:
            commands.put(json.loads(line))
    os.killpg(0, signal.SIGKILL)


def consume(stream: Iterator[int], seconds: float) -> tuple[int, float]:
    """Samples taken and time spent. It stops just after an arrival, so that no batch is counted in part."""
    begin, samples = time.perf_counter(), 0
    while True:
        samples += next(stream)
        if (elapsed := time.perf_counter() - begin) >= seconds:
            return samples, elapsed


def _serve(module: Any, commands: queue.SimpleQueue[dict[str, Any]], reply: Callable[..., None]) -> None:
    stream: Iterator[int] = iter(())
    while True:
        command = commands.get()
        if command["do"] == "probe":
            reply(**module.probe(**command["options"]))
        elif command["do"] == "start":
            begin = time.perf_counter()
            stream = module.build(**command["options"])
            constructed = time.perf_counter()
            next(stream)
            reply(construction_s=constructed - begin, first_sample_s=time.perf_counter() - begin)
        elif command["do"] == "window":
            consume(stream, command["lead_in"])  # uses up whatever was prefetched while others ran
            cpu_before = group_cpu_seconds()
            samples, seconds = consume(stream, command["seconds"])
            reply(samples=samples, seconds=seconds, cpu_seconds=group_cpu_seconds() - cpu_before)


def main(module_name: str, command_pipe: int, reply_pipe: int) -> None:
    commands: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(command_pipe, commands), daemon=True).start()

    def reply(**message: Any) -> None:
        os.write(reply_pipe, json.dumps(message).encode() + b"\n")

    try:
        module = importlib.import_module(module_name)
        reply(details=getattr(module, "DETAILS", {}))
        _serve(module, commands, reply)
    except BaseException:
        reply(error=traceback.format_exc())
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
