"""Counter-based randomness: every draw is a hash of what it is for."""

from __future__ import annotations

import hashlib

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scramble(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser, on a uint64 array."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def key_of(*labels: int | str) -> np.ndarray:
    """A key for one purpose, such as `(seed, "augment", camera)`, as a uint64 array of one value."""
    digest = hashlib.blake2b("\0".join(map(str, labels)).encode(errors="surrogatepass"), digest_size=8).digest()
    return np.frombuffer(digest, "<u8")


def combine(key: np.ndarray, *counters: np.ndarray | int) -> np.ndarray:
    """Hashes counters into a key, with broadcasting."""
    for counter in counters:
        key = scramble(key + (np.atleast_1d(counter).astype(np.uint64) + np.uint64(1)) * _GOLDEN)
    return key


def below(hashes: np.ndarray, bound: np.ndarray | int) -> np.ndarray:
    """Whole numbers in [0, bound)."""
    return (hashes % np.asarray(bound).astype(np.uint64)).astype(np.int64)


def uniforms(hashes: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each hash."""
    return (combine(hashes[:, None], np.arange(count)) >> np.uint64(11)) * 2.0**-53
