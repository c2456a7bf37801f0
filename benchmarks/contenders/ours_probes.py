"""Measurements of our loader that are not a rate."""

from __future__ import annotations

import gc
import statistics
import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks.child import consume
from benchmarks.contenders import BATCH, ours
from benchmarks.gil import gil_share
from oxe_loader import make_dataloader

FAR_POSITION = 10**9
SHARE_POSITIONS = 10**6


def probe(question: str, **options: Any) -> dict[str, Any]:
    return {"resume": _resume, "shares": _shares, "gil": _gil}[question](**options)


def _resume(root: str, cache: str, mix: Any, quick: bool, **_: Any) -> dict[str, Any]:
    """From the start of construction to the first batch, fresh and resumed in turn."""

    def start(state: dict[str, Any] | None) -> tuple[float, dict[str, Any]]:
        gc.collect()
        begin = time.perf_counter()
        loader = make_dataloader(ours.frames(root, cache, mix), BATCH)
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        next(batches)
        return time.perf_counter() - begin, loader.state_dict()

    near = start(None)[1]
    far = {**near, "position": FAR_POSITION, "epoch": FAR_POSITION // near["epoch_length"], "history": None}
    fresh, resumed = [], []
    for _turn in range(2 if quick else 15):
        fresh.append(start(None)[0])
        seconds, state = start(far)
        resumed.append(seconds)
        if state["position"] <= FAR_POSITION:
            raise AssertionError(f"the resumed loader is at position {state['position']}")
    return {"fresh_s": statistics.median(fresh), "resumed_s": statistics.median(resumed)}


def _shares(root: str, cache: str, mix: Any, **_: Any) -> dict[str, Any]:
    """Counts whose each position is, without decoding, against weight times frames."""
    engine = ours.frames(root, cache, mix).engine
    members, _frames = engine.order().locate(np.arange(SHARE_POSITIONS))
    amounts = np.array([weight for _name, weight in mix]) * engine.frames
    targets = amounts / amounts.sum()
    seen = np.bincount(members, minlength=len(mix)) / SHARE_POSITIONS
    return {"members": len(mix), "smallest_share": targets.min(), "worst_error": np.abs(seen / targets - 1).max()}


def _gil(quick: bool, **options: Any) -> dict[str, Any]:
    stream = ours.build(**options)
    consume(stream, 0.3)
    return gil_share(partial(consume, stream, 0.5 if quick else 4))
