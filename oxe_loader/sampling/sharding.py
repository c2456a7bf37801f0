"""Which positions a rank, and each of its workers, takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

ENDLESS = 2**62


def rank_positions(start: int, stop: int, rank: int, world_size: int, *, even: bool = True) -> range:
    """Every `world_size`-th position. With `even`, a tail that not all ranks could fill is left out."""
    if even:
        stop -= (stop - start) % world_size
    return range(start + rank, stop, world_size)


@dataclass(frozen=True)
class Turns:
    """Workers take a rank's positions a batch at a time, in turn, as torch's DataLoader asks them."""

    worker: int = 0
    workers: int = 1
    batch_size: int = 1

    def batches(self, positions: range) -> Iterator[range]:
        for first in range(self.worker * self.batch_size, len(positions), self.workers * self.batch_size):
            yield positions[first : first + self.batch_size]
