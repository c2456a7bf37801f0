"""What can be wrong with a file, and the words for it."""

from __future__ import annotations

from collections.abc import Iterable

from oxe_loader.storage.folder import Folder

DOWNLOAD_AGAIN = "Download or copy the file again."
POINTER_BYTES = 256  # a Git LFS pointer is smaller than this, and every parquet or video file is larger


class Damage(Exception):
    """Becomes a `Fault` of the episodes concerned, or a `DataError` where it concerns them all."""

    def __init__(self, cause: str, fix: str = DOWNLOAD_AGAIN, missing: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.fix, self.missing = cause, fix, missing


def absent() -> Damage:
    return Damage("the file is missing", "Download it.", missing=True)


def refuse_pointer(head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        fix = "Run `git lfs pull` in the dataset's folder."
        raise Damage("this is a Git LFS pointer, not the file itself", fix, missing=True)


def require_content(folder: Folder, name: str, size: int | None) -> int:
    """The size of a file that is more than a placeholder."""
    if size is None:
        raise absent()
    if size == 0:
        raise Damage("the file is empty")
    if size < POINTER_BYTES:
        refuse_pointer(folder.read(name, 0, size))
    return size


def name_ranges(ranges: list[tuple[int, int]], most: int = 20) -> str:
    """Inclusive ranges as `episodes 1, 4-9`."""
    words = [f"{a}" if a == b else f"{a}, {b}" if b == a + 1 else f"{a}-{b}" for a, b in ranges[:most]]
    rest = sum(b - a + 1 for a, b in ranges[most:])
    noun = "episode" if len(ranges) == 1 and ranges[0][0] == ranges[0][1] else "episodes"
    return f"{noun} {', '.join(words)}" + (f" and {rest} more" if rest else "")


def name_episodes(numbers: Iterable[int]) -> str:
    ranges: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1] = (ranges[-1][0], number)
        else:
            ranges.append((number, number))
    return name_ranges(ranges)
