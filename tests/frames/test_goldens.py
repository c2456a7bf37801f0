import json

import numpy as np
import pytest

from oxe_loader import FrameDataset
from tests.frames.helpers import keys, stacked


def bridge(shared, **options):
    return FrameDataset(shared / "data/bridge_sample", "bridge_orig", **options)


@pytest.mark.parametrize(
    ("golden", "history", "stride", "chunk", "normalization"),
    [
        ("b0_d1_f0", 0, 1, 1, "bounds_q99"),
        ("b2_d1_f3", 2, 1, 4, "bounds_q99"),
        ("b1_d2_f7", 1, 2, 8, "bounds_q99"),
        ("b0_d1_f3_bounds", 0, 1, 4, "bounds"),
        ("b0_d1_f3_normal", 0, 1, 4, "normal"),
    ],
)
def test_chunks_and_masks_equal_the_peers(shared, golden, history, stride, chunk, normalization):
    expected = np.load(shared / f"reference/pipeline/spatialvla_{golden}.npz")
    options = {"history": history, "history_stride": stride, "chunk": chunk, "normalization": normalization}
    samples = sorted(bridge(shared, chunk_padding="zero", image_size=8, **options), key=lambda one: keys([one]))
    assert keys(samples) == list(zip(expected["episode"], expected["step"] + 1, strict=True))
    np.testing.assert_allclose(stacked(samples, "actions"), expected["action"], atol=1e-5, rtol=0)
    assert (stacked(samples, "observation_mask") == expected["pad_mask"]).all()
    assert [sample["instruction"] for sample in samples] == expected["instruction"].tolist()


def test_statistics_equal_the_peers(shared):
    (expected,) = json.loads((shared / "reference/pipeline/spatialvla_ds_stats.json").read_text()).values()
    found = bridge(shared).statistics["bridge_orig"]
    assert (found["num_transitions"], found["num_trajectories"]) == (400, 50)
    assert found["action"].keys() == expected["action"].keys()
    for name, values in expected["action"].items():
        np.testing.assert_allclose(found["action"][name], values, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("size", "name"), [(None, "decoded"), (224, "resized_224x224"), ((48, 56), "resized_48x56")])
def test_frames_equal_the_peers(shared, size, name):
    golden = np.load(shared / "reference/pipeline/images_resized.npz")
    images = {keys([sample])[0]: sample["images"]["primary"] for sample in bridge(shared, image_size=size)}
    for episode, step, expected in zip(golden["episode"], golden["step"], golden[name], strict=True):
        error = np.abs(images[episode, step + 1][0].permute(1, 2, 0).numpy().astype(int) - expected)
        assert error.mean() <= 0.5 and error.max() <= (6 if size else 0)
