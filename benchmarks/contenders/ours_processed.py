"""Our drop-in, feeding the processor."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.contenders import BATCH, counted, ours, processor
from oxe_loader import make_dataloader

DETAILS = {**ours.DETAILS, **processor.DETAILS}


def build(root: str, cache: str, workers: int | None) -> Iterator[int]:
    dataset = ours.drop_in(root, cache, processor=processor.PROCESSOR)
    if workers is None:
        return counted(dataset, 1, processor.shapes, processor.SHAPES)
    return counted(make_dataloader(dataset, BATCH, num_workers=workers), BATCH, processor.shapes, processor.SHAPES)
