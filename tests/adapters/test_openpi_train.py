"""The real openpi. Run this file with the Python that has it, from a checkout's editable install."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

if find_spec("openpi"):  # else this file's collection alone would take the hub from other tests
    os.environ.update(HF_HUB_OFFLINE="1", JAX_PLATFORMS="cpu", WANDB_MODE="disabled")
pytest.importorskip("openpi", reason="openpi is not installed")

import openpi
import sentencepiece
from openpi import transforms
from openpi.training import config as configs

from oxe_loader import ConfigError, FrameStream
from oxe_loader.integrations.openpi import create_data_loader
from tests.lerobot_format.writing import Toy
from tests.toy_data import identify, toy_action, write_toy

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]

CHECKOUT = Path(openpi.__file__).parents[2]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_toy(root, "arm", cameras=("image", "wrist_image"))
    Toy(root / "recorded")
    return root


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    """A tiny one where openpi keeps PaliGemma's, so that it downloads nothing."""
    monkeypatch.setenv("OPENPI_DATA_HOME", str(tmp_path / "openpi"))
    path = tmp_path / "openpi/big_vision/paligemma_tokenizer.model"
    path.parent.mkdir(parents=True)
    texts = iter(["do task 0123456789", "Task: abcdefghijklmnopqrstuvwxyz, State: -1; Action:"])
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts, model_writer=file, model_type="char", character_coverage=1, minloglevel=2
        )
    return sentencepiece.SentencePieceProcessor(str(path))


def config(name="debug", **changes):
    return dataclasses.replace(configs.get_config(name), **{"num_workers": 0, **changes})


def test_the_training_script_runs_its_debug_model(root, tmp_path):
    command = [sys.executable, "-m", "oxe_loader.integrations.openpi", root, "arm+recorded?frame_cache=true"]
    command += [CHECKOUT / "scripts/train.py", "debug", "--batch-size=1", "--num-train-steps=2", "--log-interval=1"]
    command += ["--ema-decay=None", "--num-workers=0", f"--checkpoint-base-dir={tmp_path}"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    losses = [float(loss) for loss in re.findall(r"Step \d+: .*loss=([^,]+)", done.stdout + done.stderr)]
    print(losses)
    assert len(losses) == 2 and np.isfinite(losses).all()
    saved = json.loads((tmp_path / "debug/debug/1/assets/oxe_loader/norm_stats.json").read_text())
    assert saved == FrameStream(root, ["arm", "recorded"], proprio=True).engine.statistics_as("openpi")


@pytest.mark.parametrize("framework", ["jax", "pytorch"])
@pytest.mark.parametrize("name", ["debug", "debug_pi05"])
def test_its_own_inverse_gives_back_the_stored_actions(root, tokenizer, name, framework):
    loader = create_data_loader(config(name), root, "arm", shuffle=True, num_batches=3, framework=framework)
    data, spec = loader.data_config(), config(name).model.inputs_spec(batch_size=2)[0]
    pairs = list(loader)
    assert len(pairs) == 3
    for observation, actions in pairs:
        assert type(actions).__module__.startswith("torch" if framework == "pytorch" else "jax")
        assert actions.shape == (2, 50, 32) and observation.tokenized_prompt.shape == spec.tokenized_prompt.shape
        masks = {slot: mask.tolist() for slot, mask in observation.image_masks.items()}
        assert masks == {slot: ["right" not in slot] * 2 for slot in spec.images}
        values = {"actions": np.asarray(actions), "state": np.asarray(observation.state)}
        restored = transforms.Unnormalize(data.norm_stats, use_quantiles=data.use_quantile_norm)(values)
        images = np.asarray(observation.images["left_wrist_0_rgb"])
        images = images.transpose(0, 2, 3, 1) if framework == "pytorch" else images
        for row, image in enumerate(images):
            camera, episode, step = identify((image[37:186] + 1) * 127.5)
            assert camera == 1 and (image[:37] == -1).all()
            np.testing.assert_allclose(restored["actions"][row, 0, :7], toy_action(episode, step), atol=1e-5)
            np.testing.assert_allclose(restored["state"][row, :2], (episode, step), atol=1e-5)
            text = tokenizer.decode(observation.tokenized_prompt[row].tolist())
            assert f"do task {episode}" in text and ("State:" in text) == (name == "debug_pi05")


@pytest.mark.parametrize(("framework", "done"), [("jax", 4), ("pytorch", 3)])
def test_a_resumed_run_goes_on_after_its_checkpoint(root, tmp_path, framework, done):
    def actions(config, count):
        loader = create_data_loader(config, root, "arm", shuffle=True, num_batches=count, framework=framework)
        return np.stack([actions for _, actions in loader])

    (tmp_path / "debug/debug/3").mkdir(parents=True)
    resumed = config(resume=True, overwrite=False, checkpoint_base_dir=str(tmp_path))
    np.testing.assert_array_equal(actions(resumed, 16 - done), actions(config(), 16)[done:])


def test_without_shuffling_it_starts_over_at_the_end(root):
    states = [one.state for one, _ in create_data_loader(config(), root, "arm", num_batches=15)]
    np.testing.assert_array_equal(states[13:], states[:2])


def test_a_configuration_of_ones_own_names_the_statistics_and_may_bring_them(root, tmp_path):
    data = configs.SimpleDataConfig(repo_id="mine", data_transforms=lambda model: transforms.Group())
    own = config(data=data, assets_base_dir=str(tmp_path))
    assert create_data_loader(own, root, "arm").data_config().asset_id == "mine"
    figures = {"mean": [1.0] * 7, "std": [2.0] * 7}
    (own.assets_dirs / "mine").mkdir(parents=True)
    (own.assets_dirs / "mine/norm_stats.json").write_text(json.dumps({"norm_stats": {"actions": figures}}))
    _, actions = next(iter(create_data_loader(own, root, "arm")))
    np.testing.assert_allclose(actions[0, 0, :7], (toy_action(0, 0) - 1) / 2, atol=1e-5)


def test_transforms_for_one_datasets_keys_are_refused(root, tmp_path):
    libero = config(data=configs.LeRobotLiberoDataConfig(repo_id="mine"), assets_base_dir=str(tmp_path))
    with pytest.raises(ConfigError, match="RepackTransform, LiberoInputs"):
        create_data_loader(libero, root, "arm")
