"""Errors that read alike for every kind of storage."""

from __future__ import annotations

from oxe_loader.errors import DataError

REDOWNLOAD = "Download or copy it again."


def missing_file(address: str) -> DataError:
    return DataError.at(address, "the file is missing", REDOWNLOAD)


def short_file(address: str, offset: int, length: int, size: int | None) -> DataError:
    end = "is shorter" if size is None else f"ends at byte {size:,}"
    return DataError.at(address, f"{length:,} bytes are needed at byte {offset:,}, but the file {end}", REDOWNLOAD)
