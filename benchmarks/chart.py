"""Samples per second as bars, a panel for each workload."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.workloads import WORKLOADS

PANELS = ("processor", "openvla", "main", "history", "vga", "png", "av1", "parquet")
OURS, PEER, FLOOR = "#1f6feb", "#8c959f", "#d0d7de"
BARS = {
    "floor": ("library's decoding alone", FLOOR),
    "ours": ("oxe_loader", OURS),
    "ours-loader": ("oxe_loader, batched", OURS),
    "ours-processed": ("oxe_loader, with processor", OURS),
    "fork-processed": ("the fork, with processor", PEER),
    "tfdata": ("tuned tf.data", PEER),
    "spatialvla-no-goal": ("SpatialVLA, no goal", PEER),
    "spatialvla": ("SpatialVLA", PEER),
    "lerobot": ("LeRobotDataset", PEER),
}


def draw(workloads: Mapping[str, Any], path: Path) -> None:
    """The format follows the file's suffix."""
    panels = {}
    for name in PANELS:
        results = workloads.get(name, {}).get("contenders", {})
        if rates := {key: results[key]["samples_per_s"] for key in BARS if "samples_per_s" in results.get(key, {})}:
            panels[name] = rates
    if not panels:
        raise ValueError(f"There is nothing to draw in {path}. Run one of these workloads: {', '.join(PANELS)}.")
    names = list(panels)
    rows = [names[first : first + 2] for first in range(0, len(names), 2)]
    heights = [max(len(panels[name]) for name in row) + 0.3 for row in rows]
    figure = Figure(figsize=(5 * len(rows[0]), 0.5 + 0.26 * sum(heights) + 0.4 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), len(rows[0]), height_ratios=heights)
    for place, (name, rates) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[place])
        labels, colors = zip(*(BARS[key] for key in rates), strict=True)
        axes.bar_label(axes.barh(labels, list(rates.values()), color=colors), fmt="{:,.0f}", padding=3)
        quick = " (quick run)" if workloads[name]["quick"] else ""
        axes.set_title(WORKLOADS[name].title + quick, loc="left", fontweight="bold", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.15 * max(rates.values())))
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    machines = sorted({"{cores} cores of {cpu}".format(**workloads[name]["run"]) for name in panels})
    figure.suptitle(f"Samples per second on {' and '.join(machines)}", fontsize=11)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "oxe_loader"}):  # the same results give the same file
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
