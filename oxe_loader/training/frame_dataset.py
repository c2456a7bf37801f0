"""`FrameDataset`: a mixture's frames as torch tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from oxe_loader.frames.opening import Root
from oxe_loader.frames.settings import Settings
from oxe_loader.sampling.sharding import Turns, rank_positions
from oxe_loader.stream.engine import Engine, default_threads
from oxe_loader.training.ranks import find_rank


class FrameDataset(IterableDataset):
    def __init__(
        self, root: Root, mix: Any = None, *, rank: int | None = None, world_size: int | None = None, **settings: Any
    ) -> None:
        self._rank = rank, world_size
        self.engine = Engine(root, mix, Settings(**settings))
        self.statistics = {member.name: member.statistics for member in self.engine.members}
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def _positions(self) -> range:
        length = self.engine.epoch_length
        start = self._epoch * length
        return rank_positions(start, start + length, *find_rank(*self._rank), even=self.engine.settings.shuffle)

    def __len__(self) -> int:
        return len(self._positions())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        info, positions = get_worker_info(), self._positions()
        own = positions[info.id :: info.num_workers] if info else positions
        batches = Turns(batch_size=self.engine.block_size).batches(own)
        schedule, threads = self.engine.schedule(positions.step), default_threads(info.num_workers if info else 1)
        for block in self.engine.blocks(batches, schedule, world_size=positions.step, threads=threads):
            yield from block.samples(torch.from_numpy)
