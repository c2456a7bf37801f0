"""Which member a position belongs to, across lanes and changes of the weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from oxe_loader.sampling.hashing import combine, key_of
from oxe_loader.sampling.interleave import Interleave


@dataclass(frozen=True)
class Phase:
    """The shares in force from a position on. Each member goes on from where the phase before left it."""

    position: int
    shares: tuple[float, ...]
    period: int  # the epoch length under these shares


@dataclass(frozen=True)
class Schedule:
    """What an order depends on besides the data and the settings, and what a checkpoint therefore keeps."""

    phases: tuple[Phase, ...]  # the first begins at position 0
    lanes: int = 1  # more than one only in block order

    def changed(self, phase: Phase) -> Schedule:
        """This schedule up to the phase's position, and the phase from there."""
        return Schedule((*(old for old in self.phases if old.position < phase.position), phase), self.lanes)


class Mixer:
    """Position p is slot p // lanes of lane p % lanes. Each lane interleaves the members by itself."""

    def __init__(self, schedule: Schedule, seed: int) -> None:
        self.lanes = schedule.lanes
        keys = combine(key_of(seed, "interleave"), np.arange(self.lanes))
        self._starts = [phase.position for phase in schedule.phases]
        self._interleaves = [Interleave(phase.shares, phase.period, keys) for phase in schedule.phases]
        self._earlier = [np.zeros((self.lanes, len(schedule.phases[0].shares)), np.int64)]
        for phase, stop in enumerate(self._starts[1:]):
            self._earlier.append(self._lane_counts(phase, stop))

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's member, and the number of earlier draws from that member in the position's lane."""
        members, draws = np.empty_like(positions), np.empty_like(positions)
        phases = np.searchsorted(self._starts, positions, side="right") - 1
        for phase in np.unique(phases):
            chosen = phases == phase
            lanes = positions[chosen] % self.lanes
            slots = (positions[chosen] - self._starts[phase]) // self.lanes
            members[chosen], within = self._interleaves[phase].locate(slots, lanes)
            draws[chosen] = within + self._earlier[phase][lanes, members[chosen]]
        return members, draws

    def counts(self, position: int) -> np.ndarray:
        """How many positions before this one each member has."""
        return self._lane_counts(int(np.searchsorted(self._starts, position, side="right")) - 1, position).sum(axis=0)

    def _lane_counts(self, phase: int, stop: int) -> np.ndarray:
        start = self._starts[phase]
        slots = [range(start + (lane - start) % self.lanes, stop, self.lanes) for lane in range(self.lanes)]
        counts = [self._interleaves[phase].counts(len(own), lane) for lane, own in enumerate(slots)]
        return self._earlier[phase] + np.array(counts)
