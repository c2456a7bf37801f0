import json
import sys
import types

import numpy as np
import pytest
from torch.utils.data import DataLoader

from oxe_loader import ConfigError, NormalizationType, make_dataloader
from oxe_loader.compat import openvla, openvla_oft
from tests.compat.helpers import assert_same_frames, assert_same_statistics, layout, take
from tests.toy_data import COLORS, identify, write_toy


def unchanged(frame):
    return frame


def identity(frame):
    return identify(frame["observation"]["image_primary"][0])[1:]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("openvla")
    write_toy(root, "toy", lengths=(2,) * 39 + (9,))
    write_toy(root, "split", splits={"train": (4, 9), "val": (3,)}, cameras=("image", "wrist_image"))
    return root


@pytest.mark.parametrize(
    ("fork", "options", "name", "golden"),
    [
        (openvla, {}, "openvla", "openvla_train"),
        (openvla_oft, {"chunk": 8}, "oft", "oft_chunk8"),
        (openvla_oft, {"chunk": 5}, "oft", "oft_chunk5"),
    ],
)
def test_frames_and_statistics_equal_the_forks(shared, tmp_path, fork, options, name, golden):
    reference = shared / "reference/pipeline"
    dataset = fork.RLDSDataset(shared / "data/bridge_sample", "bridge_orig", unchanged, (8, 8), **options)
    expected = np.load(reference / f"{golden}.npz")
    frames = take(dataset, len(expected["step"]))
    assert_same_frames(frames, expected)
    assert len(dataset) == 400 and frames[0]["dataset_name"] == b"bridge_orig"
    if options.get("chunk") != 5:
        recorded = json.loads((reference / "frame_layouts.json").read_text())[name]
        without_goal = {key: value for key, value in recorded.items() if "task/" not in key or "language" in key}
        assert layout(frames[0]) == without_goal
    fork.save_dataset_statistics(dataset.dataset_statistics, tmp_path / "run")
    saved = json.loads((tmp_path / "run/dataset_statistics.json").read_text())
    assert_same_statistics(saved, json.loads((reference / f"{name}_dataset_statistics.json").read_text()))


def test_each_fork_gets_its_own_state(shared):
    statistics = openvla_oft.RLDSDataset(
        shared / "data/bridge_sample", "bridge_orig", unchanged, (8, 8)
    ).dataset_statistics
    assert statistics["bridge_orig"]["proprio"]["mean"].shape == (7,)
    assert statistics["bridge_orig"]["num_transitions"].dtype == np.int64


def test_without_a_val_split_openvla_holds_out_the_last_twentieth(root):
    train, val = (openvla.RLDSDataset(root, "toy", identity, (32, 48), train=side) for side in (True, False))
    passes = take(train, 3 * 76)
    assert all(sorted(passes[n : n + 76]) == [(e, s) for e in range(38) for s in (0, 1)] for n in (0, 76, 152))
    assert list(val) == list(val) == [(38, 0), (38, 1), *((39, step) for step in range(9))]
    assert list(openvla.RLDSDataset(root, "split", identity, (32, 48), train=False)) == [(2, 0), (2, 1), (2, 2)]
    with pytest.raises(ValueError, match="val"):
        openvla_oft.RLDSDataset(root, "toy", identity, (32, 48), train=False)


def test_ranks_are_found_unaided_and_workers_do_not_repeat(root, monkeypatch):
    whole = take(openvla.RLDSDataset(root, "toy", identity, (32, 48)), 76)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    dataset = openvla.RLDSDataset(root, "toy", identity, (32, 48))
    assert len(dataset) == 87
    assert sum(take(DataLoader(dataset, 2, num_workers=2, collate_fn=list), 19), []) == whole[1::2]  # noqa: RUF017


def test_a_drop_in_resumes(root):
    def loader():
        return make_dataloader(openvla.RLDSDataset(root, "toy", identity, (32, 48), image_aug=True), 5, collate_fn=list)

    first, second = loader(), loader()
    batches = iter(first)
    take(batches, 30)
    second.load_state_dict(first.state_dict())
    assert take(second, 4) == take(batches, 4)


def test_only_training_is_augmented_and_only_on_request(root):
    def is_plain(**options):
        frame = next(
            iter(openvla.RLDSDataset(root, "split", unchanged, (32, 48), **options).dataset.as_numpy_iterator())
        )
        return np.isin(frame["observation"]["image_primary"], COLORS).all()

    assert is_plain() and is_plain(train=False, image_aug=True) and not is_plain(image_aug=True)


@pytest.mark.parametrize(("fork", "options", "expected"), [(openvla, {}, (4, 9)), (openvla_oft, {"chunk": 3}, (2, 7))])
def test_episodes_come_whole_and_in_order(root, fork, options, expected):
    dataset = fork.EpisodicRLDSDataset(root, "split", identity, (32, 48), **options)
    assert list(dataset) == [[(episode, step) for step in range(length)] for episode, length in enumerate(expected)]
    assert len(dataset) == 3 and "action" in dataset.dataset_statistics
    with pytest.raises(ConfigError, match="one dataset"):
        fork.EpisodicRLDSDataset(root, [("toy", 1), ("split", 1)], identity, (8, 8), **options)


def test_oft_takes_its_constants_from_its_module_or_the_command_line(root, monkeypatch):
    def frame():
        return next(iter(openvla_oft.RLDSDataset(root, "split", unchanged, (32, 48))))

    monkeypatch.setattr(sys, "argv", ["finetune.py"])
    assert frame()["action"].shape == (8, 7) and identify(frame()["observation"]["image_wrist"][0])[0] == 1
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--run", "My_Bridge"])
    assert frame()["action"].shape == (5, 7)
    edited = types.SimpleNamespace(NUM_ACTIONS_CHUNK=2, ACTION_PROPRIO_NORMALIZATION_TYPE=NormalizationType.NORMAL)
    monkeypatch.setitem(sys.modules, "prismatic.vla.constants", edited)
    assert frame()["action"].shape == (2, 7)


def test_aloha_has_both_wrists_in_order(shared):
    name = "aloha1_put_x_into_pot_300_demos"
    frame = next(iter(openvla_oft.RLDSDataset(shared / "data/rlds_synthetic", name, unchanged, (32, 48), chunk=3)))
    assert [key for key in frame["observation"] if "wrist" in key] == ["image_left_wrist", "image_right_wrist"]
    assert frame["action"].shape == (3, 14) and frame["absolute_action_mask"].all()


def test_a_subset_is_weighed_by_its_own_size_and_the_length_is_truncated(root):
    dataset = openvla.RLDSDataset(root, [{"name": "toy", "episodes": [0, 1]}, ("split", 0.3)], identity, (8, 8))
    assert len(dataset) == 8 and dataset.sample_weights == pytest.approx(np.array([4, 4.8]) / 8.8)
