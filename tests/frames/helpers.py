import numpy as np

from oxe_loader import FrameDataset


def frames(root, mix="toy", **options):
    """A dataset whose samples show the stored values, unless the options say otherwise."""
    return FrameDataset(root, mix, **{"shuffle": False, "image_size": None, "normalization": None, **options})


def keys(samples):
    return [(sample["episode"], sample["step"]) for sample in samples]


def stacked(samples, key):
    return np.stack([sample[key] for sample in samples])


def member(name="toy", *, absolute=(-1,), unnormalized=(-1,), spec=None, **fields):
    """A toy dataset as a mixture member, with a spec of its own."""
    written = {
        "cameras": {"primary": "observation/image"},
        "action": "action",
        "state": "observation/state",
        "instruction": "language_instruction",
        "absolute": absolute if isinstance(absolute, str) else list(absolute),
        "unnormalized": list(unnormalized),
    }
    return {"name": name, "spec": written | (spec or {}), **fields}
