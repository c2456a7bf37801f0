"""Splits and totals in `info.json`, which are often stale. The table of episodes is what counts."""

from __future__ import annotations

import re

import numpy as np

from oxe_loader.sources.lerobot.damage import name_episodes, name_ranges
from oxe_loader.sources.lerobot.episodes import Episodes
from oxe_loader.sources.lerobot.info import INFO

DEFAULT_SPLIT = "train"


def assign_splits(episodes: Episodes, notices: list[str]) -> list[str]:
    """Each episode's split. Where two claim it, `train` yields, so that held-out episodes stay held out."""
    declared, index = episodes.info.splits or {}, episodes.index
    assigned = np.full(len(index), "", dtype=object)
    problems = []
    if not isinstance(declared, dict):
        declared, problems = {}, ["they are not a mapping of names to ranges"]
    for name in sorted(declared, key=lambda name: name == DEFAULT_SPLIT):
        match = re.fullmatch(r"\s*(\d{0,15})\s*:\s*(\d{0,15})\s*", str(declared[name]))
        if match is None or not name:
            problems.append(f"{name!r} is {declared[name]!r}, which is not a range such as '0:50'")
            continue
        start, stop = int(match[1] or 0), int(match[2] or index[-1] + 1)
        inside = (index >= start) & (index < stop)
        if stop > index[-1] + 1:
            problems.append(f"{name!r} is {declared[name]!r}, but the last episode is {index[-1]}")
        if (taken := inside & (assigned != "")).any():
            problems.append(f"{name!r} does not get {name_episodes(index[taken].tolist())}, which another split has")
        assigned[inside & ~taken] = name
    if declared and (left := assigned == "").any():
        problems.append(f"no split has {name_episodes(index[left].tolist())}, so {DEFAULT_SPLIT!r} does")
    if problems:
        notices.append(f"The splits in {INFO} do not fit the episodes: {'; '.join(problems)}.")
    return [name or DEFAULT_SPLIT for name in assigned]


def check_totals(episodes: Episodes, task_count: int | None, notices: list[str]) -> None:
    index = episodes.index.tolist()
    gaps = [(before + 1, after - 1) for before, after in zip([-1, *index], index, strict=False) if after > before + 1]
    if gaps:
        notices.append(
            f"The episode numbers have gaps: the table of episodes lacks {name_ranges(gaps)}. "
            "A sample's `episode` counts the listed episodes, so it differs from `episode_index`."
        )
    counted = {"total_episodes": len(index), "total_frames": int(episodes.length.sum()), "total_tasks": task_count}
    stale = [
        f"{name} is {said!r}, but {counted[name]} are listed"
        for name, said in episodes.info.totals.items()
        if counted[name] not in (None, said)
    ]
    if stale:
        notices.append(
            f"{INFO} has stale totals: {'; '.join(stale)}. All that are listed are used: {name_episodes(index)}."
        )
    if empty := episodes.index[episodes.length == 0].tolist():
        notices.append(f"The table of episodes gives a length of 0 to {name_episodes(empty)}.")
