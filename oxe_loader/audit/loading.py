"""The torch side of `bench`, imported only for workers and processors."""

from __future__ import annotations

from typing import Any

from oxe_loader.processing.calls import call_for
from oxe_loader.stream.engine import Engine
from oxe_loader.training.frame_dataset import TensorStream


class EndlessStream(TensorStream):
    """`FrameDataset`'s samples without an epoch's end, which a small dataset would reach within a trial."""

    def __init__(self, engine: Engine, processor: Any = None, threads: int | None = None) -> None:
        self._call = call_for(processor)
        super().__init__(engine, passes="endless", rank=0, world_size=1, threads=threads)
