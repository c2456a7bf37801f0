"""Finds the data-parallel rank, as late as possible: a dataset is often built before the process group."""

from __future__ import annotations

import os

import torch.distributed

from oxe_loader.checks import whole_number
from oxe_loader.errors import ConfigError


def find_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """The given pair, else torch.distributed's, else RANK and WORLD_SIZE, else (0, 1)."""
    if (rank is None) != (world_size is None):
        raise ConfigError(f"Give both rank and world_size, or neither, not rank={rank} and world_size={world_size}.")
    if rank is not None:
        world_size = whole_number("world_size", world_size, 1)
        return whole_number("rank", rank, 0, world_size - 1), world_size
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    found = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not any(found) or found == ("", "1"):
        return 0, 1
    if not all(map(str.isdigit, found)) or int(found[0]) >= int(found[1]):
        raise ConfigError(
            f"RANK={found[0]!r} and WORLD_SIZE={found[1]!r} name no rank. Set both, or pass both to the dataset."
        )
    return int(found[0]), int(found[1])
