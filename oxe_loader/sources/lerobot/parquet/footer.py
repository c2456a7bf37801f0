"""Where each column chunk lies. Arrow knows too, but asking it ends the process if the footer is damaged."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from oxe_loader.sources.lerobot.damage import Damage
from oxe_loader.sources.lerobot.parquet import thrift
from oxe_loader.sources.lerobot.parquet.pages import CODECS, Chunk
from oxe_loader.sources.lerobot.scanning import ScannedFile

_ROW_GROUPS = 4  # the field of the footer


def footer_start(file: ScannedFile) -> int:
    return file.size - 8 - int.from_bytes(file.read(file.size - 8, 4), "little")


def _row_groups(footer: bytes) -> Iterator[dict[int, Any]]:
    field, kind, at = thrift.read_field(footer, 0, 0)
    while field != _ROW_GROUPS:
        _, at = thrift.read_value(footer, at, kind)
        field, kind, at = thrift.read_field(footer, at, field)
    count, _, at = thrift.read_list_header(footer, at)
    for _ in range(count):
        group, at = thrift.read_value(footer, at, thrift.STRUCT)
        yield group


def _chunk(stored: dict[int, Any], rows: int, column: Any) -> Chunk:
    start, dictionary = stored[9], stored.get(11, 0)
    if dictionary > 0 and (dictionary < start or not start):
        start = dictionary
    levels = (column.max_repetition_level, column.max_definition_level)
    return Chunk(start, start + stored[7], rows, CODECS[stored[4]], column.physical_type, *levels, int(stored[6]))


def read_chunks(file: ScannedFile, table: Any, groups: list[int]) -> list[list[Chunk]]:
    """For each of some ascending row groups, a chunk per stored column."""
    start = footer_start(file)
    footer = bytes(file.read(start, file.size - start))
    columns, wanted = list(table.schema), set(groups)
    try:
        chunks = [
            [_chunk(entry[3], group[3], column) for entry, column in zip(group[1], columns, strict=True)]
            for number, group in zip(range(groups[-1] + 1), _row_groups(footer), strict=False)
            if number in wanted
        ]
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise Damage("the parquet file's footer is damaged") from error
    if len(chunks) != len(groups):
        raise Damage("the parquet file's footer is damaged")
    return chunks
