"""One entry of a mixture: which dataset, how much of it, and which part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Ranges = tuple[tuple[int, int], ...]  # half-open


@dataclass(frozen=True)
class Subset:
    """The part of a split to use. Episodes are ordinals in the stored split, and frames are raw steps."""

    episodes: Ranges | None = None
    exclude: Ranges = ()  # of whichever split is read
    exclude_by_split: Mapping[str, Ranges] = field(default_factory=dict)
    instruction: tuple[str, ...] = ()  # keep episodes whose instruction contains one of these, in any letter case
    metadata: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # episode feature to its allowed values
    frames: Mapping[int, Ranges] = field(default_factory=dict)  # for the episodes named, the only frames to keep
    downloaded_only: bool = False  # leave out episodes whose files are absent
    successful_only: bool = False


@dataclass(frozen=True)
class Member:
    name: str  # as asked for, without its version
    weight: float = 1.0
    version: str | None = None  # required if given
    preferred_version: str | None = None  # taken if installed; any other serves too
    split: str | None = None
    path: str | None = None  # a folder or URL; a relative one lies below the root
    subset: Subset = field(default_factory=Subset)
    flip_colors: bool = False  # reverse the channels of the spec's `bgr_keys`
    spec: Any = None  # a spec given with the member, in the catalog's own form
