"""How well each order mixes: the share of a global batch's samples that come from different episodes."""

from __future__ import annotations

import numpy as np

from oxe_loader.sampling.blocks import BlockedOrder
from oxe_loader.sampling.mixing import Phase, Schedule
from oxe_loader.sampling.order import Order, ShuffledOrder

EPISODES, STEPS, BATCH, BATCHES = 50_000, 50, 256, 400


def table() -> list[str]:
    starts, phases = np.arange(EPISODES + 1) * STEPS, (Phase(0, (1.0,), EPISODES * STEPS),)
    orders: dict[str, Order] = {"global": ShuffledOrder([EPISODES * STEPS], Schedule(phases), 0)}
    for lanes, buffer in ((1, 2048), (1, 8192), (1, 65536), (8, 8192), (64, 8192)):
        orders[f"blocks of {buffer:,}, {lanes} rank{'s' * (lanes > 1)}"] = BlockedOrder(
            [starts], Schedule(phases, lanes), 0, buffer
        )
    lines = [f"| Order | Episodes in a batch of {BATCH} | Episodes in 100 batches |", "|---|--:|--:|"]
    for name, order in orders.items():
        episodes = order.locate(np.arange(BATCH * BATCHES))[1] // STEPS
        counts = [
            np.mean([len(set(row)) for row in episodes.reshape(-1, size).tolist()]) for size in (BATCH, 100 * BATCH)
        ]
        lines.append(f"| {name} | {counts[0]:.0f} | {counts[1]:,.0f} |")
    return lines
