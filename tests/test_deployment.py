import json
from pathlib import Path

import numpy as np
import pytest
import torch

from oxe_loader import ActionOptions, ConfigError, ImageOptions, RobotInterface
from tests.compat.helpers import flat
from tests.frames.helpers import frames, member
from tests.toy_data import toy_action, toy_image, toy_state, write_toy

STORED = Path(__file__).parent / "stored/robot_interface_v1.json"


def depth_map(episode, step):
    return toy_image(2, episode, step)[..., 0] / np.float32(100)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("deployment")
    write_toy(root, "toy", extra=lambda e, n: {"observation/depth": [depth_map(e, step) for step in range(n)]})
    write_toy(root, "wide", action_dim=14, cameras=("image", "wrist_image"))
    return root


def test_live_observations_become_the_training_samples(root, tmp_path):
    options = {"history": 2, "history_stride": 2, "proprio": True, "normalization": "normal", "image_size": (20, 24)}
    options |= {"images": ImageOptions(fit="letterbox", depth=["primary"]), "actions": ActionOptions(proprio_width=9)}
    mix = [member(spec={"depth": {"primary": "observation/depth"}}), "wide"]
    dataset = frames(root, mix, cameras=["primary", "wrist"], **options)
    dataset.robot_interface("toy").save(tmp_path / "checkpoint")
    robot = RobotInterface.load(tmp_path / "checkpoint")
    assert robot == dataset.robot_interface("toy")
    for sample in list(dataset)[5:13]:
        steps = range(sample["step"] + 1)
        seen = robot.observe(
            {"primary": [toy_image(0, 1, step) for step in steps]},
            [toy_state(1, step) for step in steps],
            depth={"primary": [depth_map(1, step) for step in steps]},
        )
        assert set(seen) == {"images", "camera_mask", "depth", "depth_mask", "proprio", "observation_mask"}
        for key, values in flat(seen).items():
            np.testing.assert_array_equal(values, flat(sample)[key], key)
        np.testing.assert_allclose(robot.actions(sample["actions"])[0], toy_action(1, sample["step"]), atol=1e-5)


def test_relative_predictions_need_and_use_the_state(root):
    dataset = frames(
        root, [member(absolute="all")], chunk=2, normalization="bounds", actions=ActionOptions(relative=True)
    )
    robot, sample = dataset.robot_interface(), list(dataset)[6]
    expected = [toy_action(1, 1), toy_action(1, 2)]
    np.testing.assert_allclose(robot.actions(sample["actions"], toy_state(1, 1)), expected, atol=1e-4)
    batch = torch.stack([sample["actions"]] * 3).requires_grad_()
    np.testing.assert_allclose(robot.actions(batch, [toy_state(1, 1)] * 3), [expected] * 3, atol=1e-4)
    with pytest.raises(ConfigError, match="state must be 7 finite numbers"):
        robot.actions(sample["actions"])


def test_the_centre_crop_has_the_size_that_augmentation_drew(root):
    ramp = np.repeat(np.tile(np.arange(200, dtype=np.uint8), (200, 1))[..., None], 3, axis=2)
    robot = frames(root, image_size=200, augment=True).robot_interface()
    assert robot.observe({"primary": ramp})["images"]["primary"][0, 0, 0, [0, -1]].tolist() == [0, 199]
    assert robot.observe({"primary": ramp}, center_crop=True)["images"]["primary"][0, 0, 0, [0, -1]].tolist() == [
        5,
        194,
    ]


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda robot: robot.observe({"front": toy_image(0, 0, 0)}, toy_state(0, 0)), "cameras"),
        (lambda robot: robot.observe({"primary": toy_image(0, 0, 0) / 255}, toy_state(0, 0)), "uint8"),
        (lambda robot: robot.observe({"primary": toy_image(0, 0, 0)}, [1, 2]), "7 finite"),
        (lambda robot: robot.observe({"primary": [toy_image(0, 0, 0)] * 2}, toy_state(0, 0)), "same number"),
        (lambda robot: robot.actions(np.zeros(6)), "7 wide"),
    ],
)
def test_misuse_is_named(root, use, cause):
    with pytest.raises(ConfigError, match=cause):
        use(frames(root, proprio=True, image_size=8).robot_interface())


def test_a_stored_version_1_file_opens_and_others_are_named(tmp_path):
    robot = RobotInterface.load(STORED)
    np.testing.assert_allclose(robot.actions([1, -1, 0, 0, 0, 0, 1])[[0, 1, 6]], [4, 0, 1], atol=1e-6)
    assert robot.observe({"primary": toy_image(0, 0, 0)}, toy_state(0, 0))["images"]["primary"].shape == (2, 3, 8, 8)
    for content, cause in (
        (json.dumps(json.loads(STORED.read_text()) | {"version": 2}), "version 2"),
        ("{", "cannot be read"),
    ):
        (tmp_path / "other.json").write_text(content)
        with pytest.raises(ConfigError, match=cause):
            RobotInterface.load(tmp_path / "other.json")


def test_a_history_of_states_is_not_taken_for_one_state_a_row(root):
    robot = frames(
        root, [member(absolute="all")], chunk=4, history=3, actions=ActionOptions(relative=True)
    ).robot_interface()
    with pytest.raises(ConfigError, match="not its history"):
        robot.actions(np.zeros((4, 7)), [toy_state(0, step) for step in range(4)])
