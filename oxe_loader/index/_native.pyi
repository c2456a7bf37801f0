def read_many(reads: tuple[tuple[int | bytes, int, int, int], ...], check: bool, /) -> list[bytes | None]:
    """See reading.py."""
