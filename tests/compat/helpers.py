import itertools

import numpy as np


def take(items, count):
    return list(itertools.islice(items, count))


def flat(frame, prefix=""):
    leaves = {}
    for key, value in frame.items():
        leaves |= flat(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value}
    return leaves


def layout(frame):
    return {
        key: {"dtype": "bytes" if isinstance(value, bytes) else value.dtype.name, "shape": list(np.shape(value))}
        for key, value in flat(frame).items()
    }


def assert_same_frames(frames, golden):
    """Frames carry no episode, so both sides are put in the order of their values."""
    fields = {"timestep": "observation/timestep", "pad_mask": "observation/pad_mask", "action": "action"}
    fields |= {"proprio": "observation/proprio"} if "proprio" in golden else {}
    ours = np.array([np.concatenate([np.ravel(flat(frame)[key]) for key in fields.values()]) for frame in frames])
    theirs = np.concatenate([golden[name].reshape(len(golden[name]), -1) for name in fields], axis=1)
    assert ours.shape == theirs.shape
    distances = np.abs(ours[:, None] - theirs[None]).max(axis=2)
    nearest = distances.argmin(axis=1)
    assert sorted(nearest) == list(range(len(theirs))) and distances.min(axis=1).max() <= 1e-5
    assert [frame["task"]["language_instruction"].decode() for frame in frames] == golden["instruction"][
        nearest
    ].tolist()


def assert_same_statistics(ours, theirs):
    ours, theirs = flat(ours), flat(theirs)
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        np.testing.assert_allclose(ours[key], values, atol=1e-5, rtol=0, err_msg=key)


def bridge_features(episode, length):
    """Makes a toy dataset fit the Bridge recipe."""
    steps = np.arange(length)
    return {"observation/state": np.float32(np.sin(episode + steps[:, None] * np.arange(1, 8) / 9))}
