"""Keyed permutations of any size, looked up in constant time."""

from __future__ import annotations

import numpy as np

from oxe_loader.sampling.hashing import combine, scramble

_ROUNDS = 8
_SMALLEST_SIDE = 4  # narrower grids reach too few of a tiny set's orders


def permute(places: np.ndarray, sizes: np.ndarray | int, keys: np.ndarray) -> np.ndarray:
    """Where each place in [0, size) goes under its key. Sizes and keys broadcast to the places.

    A Feistel network on the smallest near-square grid that holds the set; a result outside the set goes round again.
    """
    values = np.array(places, np.uint64)
    bounds = np.broadcast_to(sizes, values.shape).astype(np.uint64)
    keys = np.broadcast_to(keys, values.shape)
    walking = np.arange(len(values))
    while len(walking):
        values[walking] = _feistel(values[walking], bounds[walking], keys[walking])
        walking = walking[values[walking] >= bounds[walking]]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    side = np.maximum(np.sqrt(sizes).astype(np.uint64) + np.uint64(1), np.uint64(_SMALLEST_SIDE))
    left, right = np.divmod(values, side)
    for round_key in combine(keys, np.arange(_ROUNDS)[:, None]):
        left, right = right, (left + (scramble(round_key ^ right) >> np.uint64(1))) % side
    return left * side + right
