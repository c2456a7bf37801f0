"""What the renderer hands to a kernel: plain tuples, because they are made under the GIL for every picture."""

from __future__ import annotations

from typing import Any

# A job's layout. 1 to 4 stand for a PNG's inflated lines with that many channels, which only the C kernel takes.
BLANK = -2
REPEAT = -1  # a copy of the place before
RGB = 0

# place, layout, source, its height, its width, and the (top, left, height, width) that it fills
Job = tuple[int, int, Any, int, int, tuple[int, int, int, int]]


def without_source(place: int, layout: int) -> Job:
    return place, layout, None, 0, 0, (0, 0, 0, 0)
