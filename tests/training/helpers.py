"""Toy datasets, and samples reduced to values that can be compared."""

import zlib

import torch

from oxe_loader import FrameDataset
from tests.toy_data import write_toy

LENGTHS = {"a": (5, 8, 3, 6, 4), "b": (7, 2, 9, 5, 6, 4, 8)}  # 26 and 41 frames
MIX = [("a", 1), ("b", 1)]
FRAMES = sorted((name, e, s) for name, lengths in LENGTHS.items() for e, n in enumerate(lengths) for s in range(n))


def write_root(root):
    write_toy(root, "a", lengths=LENGTHS["a"])
    write_toy(root, "b", lengths=LENGTHS["b"], seed=1)
    return root


def toy(root, mix=MIX, **options):
    return FrameDataset(root, mix, **{"image_size": 24, "augment": True, **options})


def marks_of(batch):
    """Per sample: which frame it is, and a checksum of its pixels and actions."""
    rows = zip(
        batch["dataset"], batch["episode"], batch["step"], batch["images"]["primary"], batch["actions"], strict=True
    )
    return [
        (name, int(episode), int(step), zlib.crc32(pixels.numpy().tobytes() + actions.numpy().tobytes()))
        for name, episode, step, pixels, actions in rows
    ]


def batches(loader):
    return [marks_of(batch) for batch in loader]


def flat(lists):
    return [item for items in lists for item in items]


def marks(samples):
    return flat(marks_of(torch.utils.data.default_collate([sample])) for sample in samples)


def frames(found):
    return [tuple(mark[:3]) for mark in found]


def assert_same(ours, theirs):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours, theirs)
    else:
        assert ours == theirs
