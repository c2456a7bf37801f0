import json

import numpy as np
import pytest

from oxe_loader import (
    ConfigError,
    NormalizationType,
    build_interleaved_dataset,
    dataset_statistics,
    get_oxe_dataset_kwargs_and_weights,
    save_dataset_statistics,
)
from tests.compat.helpers import assert_same_frames, assert_same_statistics, bridge_features, layout, take
from tests.toy_data import encode, identify, write_toy

AUGMENT = {
    "random_resized_crop": {"scale": [0.9, 0.9], "ratio": [1.0, 1.0]},
    "random_brightness": [0.2],
    "random_contrast": [0.8, 1.2],
    "random_saturation": [0.8, 1.2],
    "random_hue": [0.05],
}
AUGMENT["augment_order"] = list(AUGMENT)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("interleaved")
    write_toy(root, "bridge_orig", lengths=(6,) * 10, cameras=("image_0", "image_1"), extra=bridge_features)
    depth = encode(np.full((32, 48), 13107, np.uint16))
    write_toy(root, "toy", lengths=(5, 5, 10), extra=lambda episode, length: {"observation/depth": [depth] * length})
    return root


def dicts(root, mix, kind="bounds_q99", **options):
    options = {"load_proprio": False, "action_proprio_normalization_type": NormalizationType(kind), **options}
    return get_oxe_dataset_kwargs_and_weights(root, mix, **options)


def stream(kwargs, trajectory=None, frame=None, **options):
    frame = {"resize_size": (32, 48)} if frame is None else frame
    built = build_interleaved_dataset(
        kwargs, True, None, 0, 100, traj_transform_kwargs=trajectory or {}, frame_transform_kwargs=frame, **options
    )
    return built.as_numpy_iterator()


@pytest.mark.parametrize(
    ("golden", "kind", "trajectory"),
    [
        (
            "spatialvla_b1_d2_f7",
            "bounds_q99",
            {"backward_windows_size": 1, "backward_delta": 2, "forward_window_size": 7},
        ),
        ("spatialvla_b0_d1_f3_bounds", "bounds", {"forward_window_size": 3}),
        ("spatialvla_b0_d1_f3_normal", "normal", {"forward_window_size": 3}),
        ("openvla_window2_future3", "bounds_q99", {"window_size": 2, "future_action_window_size": 3}),
    ],
)
def test_frames_equal_the_forks(shared, golden, kind, trajectory):
    kwargs, _ = dicts(shared / "data/bridge_sample", [("bridge_orig/1.0.0", 1.0)], kind)
    assert_same_frames(take(stream(kwargs, trajectory), 200), np.load(shared / f"reference/pipeline/{golden}.npz"))


def test_spatialvlas_own_sequence_of_calls(shared, tmp_path):
    kwargs, weights = dicts(shared / "data/bridge_sample", [("bridge_orig/1.0.0", 1.0)])
    config = {
        "traj_transform_kwargs": {
            "backward_windows_size": 2,
            "forward_window_size": 3,
            "skip_unlabeled": True,
            "goal_relabeling_strategy": "uniform",
        },
        "frame_transform_kwargs": {"resize_size": (8, 8), "num_parallel_calls": 16, "image_augment_kwargs": AUGMENT},
        "dataset_kwargs_list": kwargs,
        "shuffle_buffer_size": 100,
        "sample_weights": weights,
        "balance_weights": True,
        "traj_read_threads": 1,
        "train": True,
        "shuffle_seed": 3407,
    }
    length, statistics, shares = dataset_statistics(**config)
    saved = save_dataset_statistics(statistics, tmp_path / "ds_stats.json")
    assert length == 400 and saved == json.loads((tmp_path / "ds_stats.json").read_text())
    assert_same_statistics(saved, json.loads((shared / "reference/pipeline/spatialvla_ds_stats.json").read_text()))
    frame = next(build_interleaved_dataset(weights=shares, dataset_statistics=statistics, **config).as_numpy_iterator())
    assert layout(frame) == json.loads((shared / "reference/pipeline/frame_layouts.json").read_text())["spatialvla"]


@pytest.mark.parametrize(
    ("weights", "balance", "length", "share"),
    [((1, 1), True, 60, 2 / 3), ((1, 2), True, 80, 0.5), ((0.5, 0.25), True, 25, 0.8), ((1, 1), False, 80, 0.5)],
)
def test_lengths_and_probabilities(root, weights, balance, length, share):
    kwargs, raw = dicts(root, list(zip(("bridge_orig", "toy"), weights, strict=True)))
    found, _, shares = dataset_statistics(kwargs, True, raw, balance)
    assert found == length and shares == pytest.approx([share, 1 - share])
    names = [frame["dataset_name"] for frame in take(stream(kwargs, weights=shares), 600)]
    assert names.count(b"bridge_orig") / 600 == pytest.approx(share, abs=0.02)


def test_the_dicts_have_the_forks_keys_and_drop_what_it_drops(root, caplog):
    mix = [
        ("bridge_orig/1.0.0", 1.0),
        ("berkeley_mvp_converted_externally_to_rlds", 1.0),
        ("droid", 2.0),
        ("droid", 3.0),
    ]
    (bridge, droid), weights = get_oxe_dataset_kwargs_and_weights(root, mix, ("primary", "wrist"), load_depth=True)
    assert weights == [1.0, 2.0] and "berkeley_mvp" in caplog.text
    assert bridge["image_obs_keys"] == {"primary": "image_0", "wrist": None} and bridge["name"] == "bridge_orig/1.0.0"
    assert bridge["state_obs_keys"] == ["EEF_state", None, "gripper_state"]
    assert (
        bridge["absolute_action_mask"] == [False] * 6 + [True] == [not m for m in bridge["action_normalization_mask"]]
    )
    assert set(droid) - set(bridge) == {"dataset_frame_transform_kwargs"}


def test_edits_to_a_dict_are_honoured_or_refused(root):
    (kwargs,), _ = dicts(root, [("bridge_orig", 1.0)], load_proprio=True)
    edited = kwargs | {
        "image_obs_keys": {"primary": "image_1", "wrist": None},
        "action_normalization_mask": [False] * 7,
    }
    frame = next(stream([edited]))
    camera, episode, step = identify(frame["observation"]["image_primary"][0])
    state = bridge_features(episode, 6)["observation/state"]
    np.testing.assert_allclose(frame["action"][0, :6], (state[step + 1] - state[step])[:6], atol=1e-6)
    assert camera == 1 and frame["observation"]["proprio"].shape == (1, 8)
    assert (
        not frame["observation"]["pad_mask_dict"]["image_wrist"].any() and not frame["observation"]["image_wrist"].any()
    )
    for change, cause in (({"state_obs_keys": ["joints"]}, "state_obs_keys"), ({"image_keys": {}}, "image_obs_keys")):
        with pytest.raises(ConfigError, match=cause):
            stream([kwargs | change])


def test_depth_is_scaled_as_the_forks_scale_it_and_frames_batch(root):
    kwargs, _ = dicts(root, [("toy", 1.0)], load_depth=True)
    batch = next(
        stream(kwargs, frame={"resize_size": {"primary": (16, 16)}, "depth_resize_size": (4, 6)}, batch_size=3)
    )
    assert (
        batch["observation"]["image_primary"].shape == (3, 1, 16, 16, 3)
        and len(batch["task"]["language_instruction"]) == 3
    )
    assert batch["observation"]["depth_primary"].shape == (3, 1, 4, 6)
    np.testing.assert_allclose(batch["observation"]["depth_primary"], 0.2, atol=1e-6)


def test_max_action_drops_whole_episodes(root):
    kwargs, _ = dicts(root, [("toy", 1.0)], "normal")
    frames = take(stream(kwargs, {"max_action": 2.0}), 40)  # only the long episode's last step lies so far out
    assert {identify(frame["observation"]["image_primary"][0])[1] for frame in frames} == {0, 1}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"trajectory": {"subsample_length": 5}}, "subsample_length is not supported"),
        ({"trajectory": {"forward_windows_size": 5}}, "Did you mean 'forward_window_size'"),
        ({"frame": {"image_augment_kwargs": AUGMENT | {"augment_order": ["random_hue", "random_contrast"]}}}, "order"),
        ({"weights": [0.5, 0.5]}, "2 weights for 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused(root, options, cause):
    with pytest.raises(ValueError, match=cause):
        stream(dicts(root, [("toy", 1.0)])[0], **options)


def test_a_dicts_own_statistics_are_used(root):
    kwargs, weights = dicts(root, [("bridge_orig", 1.0), ("toy", 1.0)], "bounds")
    kwargs[1]["dataset_statistics"] = {"action": {"min": [-9] * 7, "max": [9] * 7}}
    _, statistics, _ = dataset_statistics(kwargs, True, weights)
    assert (
        statistics["toy"]["action"]["max"].tolist() == [9] * 7 and statistics["bridge_orig"]["action"]["max"].max() <= 1
    )
