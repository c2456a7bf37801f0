"""Measures one workload: starts its contenders one by one, then gives them steady windows in turn."""

from __future__ import annotations

import contextlib
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.processes import Child, ContenderFailed


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    options: Mapping[str, Any] = field(default_factory=dict)
    python: str = sys.executable
    environment: Mapping[str, str] = field(default_factory=dict)
    cache: Path | None = None  # its index or statistics; the first to use this folder in a run starts cold
    restart: bool = False  # after a cold start, start again in a new process, and measure that one
    tuned: bool = False  # its module's `probe` picks some of its options first, in a process of its own
    probe_only: bool = False  # its module's `probe` is the whole measurement
    processes: int = 1
    slow: bool = False  # needs longer windows, to see enough samples


@dataclass(frozen=True)
class Timing:
    rounds: int = 3
    lead_in: float = 0.4
    window: float = 1.2
    slow_factor: float = 2.0


QUICK = Timing(rounds=2, lead_in=0.05, window=0.15)


class Entrant:
    """A contender's processes, and what has been measured of it."""

    def __init__(self, contender: Contender, logs: Path) -> None:
        self.contender = contender
        self.result: dict[str, Any] = {}
        self._options = dict(contender.options)
        self._log = logs / f"{contender.name}.log"
        self._idle: list[Child] = []
        self._running: list[Child] = []
        self._cold = False

    @property
    def alive(self) -> bool:
        return "error" not in self.result

    def spawn(self) -> None:
        """Every process that it will need. They import side by side, before anything is timed."""
        contender = self.contender
        self._cold = contender.cache is not None and not contender.cache.exists()
        if contender.cache is not None:
            contender.cache.mkdir(parents=True, exist_ok=True)
        for _ in range(contender.processes + contender.tuned + (self._cold and contender.restart)):
            self._idle.append(Child(contender.module, self._log, contender.python, contender.environment))

    def await_imports(self) -> None:
        for child in self._idle:
            self.result["details"] = child.receive()["details"]

    def start(self) -> None:
        contender = self.contender
        if contender.probe_only:
            self.result["findings"] = self._once("probe", self._options)
            return
        if self._cold and contender.restart:
            self.result["cold"] = self._once("start", self._options)
        if contender.tuned:
            choice = self._once("probe", self._options)
            self._options.update(choice["options"])
            self.result["details"].update(choice.pop("options"), **choice)
        self._running, self._idle = self._idle, []
        for child in self._running:
            child.send("start", options=self._options)
            self.result["cold" if self._cold and not contender.restart else "warm"] = child.receive()

    def window(self, timing: Timing) -> None:
        if not self._running:
            return
        factor = timing.slow_factor if self.contender.slow else 1
        for child in self._running:
            child.send("window", lead_in=timing.lead_in * factor, seconds=timing.window * factor)
        replies = [child.receive() for child in self._running]
        cpu = sum(reply["cpu_seconds"] for reply in replies)
        self.result.setdefault("windows", []).append(
            {
                "samples_per_s": sum(reply["samples"] / reply["seconds"] for reply in replies),
                "cpu_ms_per_sample": 1000 * cpu / sum(reply["samples"] for reply in replies),
                "peak_mb": sum(child.peak_mb() for child in self._running),
                "private_mb": max(child.private_mb() for child in self._running),
            }
        )

    def summarize(self) -> dict[str, Any]:
        if not self.alive:
            return {"error": self.result["error"]}
        if windows := self.result.get("windows"):
            for key in ("samples_per_s", "cpu_ms_per_sample"):
                self.result[key] = statistics.median(window[key] for window in windows)
            self.result["peak_mb"] = max(window["peak_mb"] for window in windows)
        return self.result

    def close(self) -> None:
        for child in self._idle + self._running:
            child.close()

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except ContenderFailed as error:
            self.result["error"] = str(error)
            self.close()

    def _once(self, command: str, options: Mapping[str, Any]) -> dict[str, Any]:
        with contextlib.closing(self._idle.pop()) as child:
            child.send(command, options=options)
            return child.receive()


def run_contest(contenders: Sequence[Contender], timing: Timing, logs: Path) -> dict[str, dict[str, Any]]:
    """Each contender's result, or its error. One failure does not stop the others."""
    logs.mkdir(parents=True, exist_ok=True)
    entrants = [Entrant(contender, logs) for contender in contenders]
    steps = [Entrant.spawn, Entrant.await_imports, Entrant.start]
    steps += [lambda entrant: entrant.window(timing)] * timing.rounds
    try:
        for step in steps:
            for entrant in entrants:
                if entrant.alive:
                    with entrant.noting_failure():
                        step(entrant)
    finally:
        for entrant in entrants:
            entrant.close()
    return {entrant.contender.name: entrant.summarize() for entrant in entrants}
