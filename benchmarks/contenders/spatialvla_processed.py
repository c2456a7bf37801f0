"""SpatialVLA's loader, feeding the processor."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.contenders import counted, processor, spatialvla

DETAILS = {**spatialvla.DETAILS, **processor.DETAILS}


def build(root: str, cache: str, quick: bool) -> Iterator[int]:
    kind = spatialvla.OpenXIterableDataset
    dataset = spatialvla.construct(kind, root, cache, 0, quick, processor.PROCESSOR)
    return counted(dataset, 1, processor.shapes, processor.SHAPES)
