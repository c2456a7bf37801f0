"""The real lerobot. Run this file with the Python that has it."""

import json
import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

if find_spec("lerobot"):  # else this file's collection alone would take the hub from other tests
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
pytest.importorskip("lerobot.configs.train", reason="lerobot is not installed")

import torch

from oxe_loader.integrations.lerobot.dataset import TrainingDataset
from tests.lerobot_format.writing import Toy
from tests.toy_data import write_toy

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

DISCOVER = "--dataset.discover_packages_path=oxe_loader.integrations.lerobot"
SMALL = {
    "act": "chunk_size=8 n_action_steps=8 dim_model=32 dim_feedforward=32 n_encoder_layers=1 n_vae_encoder_layers=1",
    "diffusion": "horizon=8 n_action_steps=4 down_dims=[16,32] diffusion_step_embed_dim=16 drop_n_last_frames=3",
}


def train(processes, *arguments):
    """Each logged step's loss."""
    launcher = []
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1"]
        launcher.append(f"--master-port={port}")
    script = Path(sys.executable).with_name("lerobot-train")
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher, script, DISCOVER, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    return {int(step): loss for step, loss in re.findall(r"step:(\d+) .*? loss:(\S+)", done.stdout + done.stderr)}


@pytest.mark.parametrize(("policy", "processes"), [(policy, count) for policy in SMALL for count in (1, 2)])
def test_a_mixture_trains_and_resumes_with_identical_losses(policy, processes, tmp_path):
    write_toy(tmp_path / "data", "arm", cameras=("image", "wrist_image"))
    Toy(tmp_path / "data/recorded")
    whole = train(
        processes,
        *("--dataset.streaming=true", f"--dataset.root={tmp_path / 'data'}"),
        "--dataset.repo_id=arm+recorded?image_size=64&frame_cache=true",
        *(f"--policy.{option}" for option in (f"type={policy}", *SMALL[policy].split())),
        *("--policy.pretrained_backbone_weights=null", "--policy.device=cpu", "--policy.push_to_hub=false"),
        *("--trackio.enable=false", "--batch_size=2", "--steps=4", "--save_freq=2", "--log_freq=1"),
        f"--num_workers={int(policy == 'act' and processes == 1)}",
        f"--dataset.image_transforms.enable={str(policy == 'diffusion').lower()}",
        f"--output_dir={tmp_path / 'whole'}",
    )
    checkpoint = tmp_path / "whole/checkpoints/000002/pretrained_model/train_config.json"
    resumed = train(
        processes,
        "--resume=true",
        f"--config_path={checkpoint}",
        "--num_workers=0",
        f"--output_dir={tmp_path / 'rest'}",
    )
    print(whole, resumed)
    assert list(whole) == [1, 2, 3, 4] and len(set(whole.values())) == 4
    assert resumed == {step: whole[step] for step in (3, 4)}
    weights = [tmp_path / run / "checkpoints/000004/pretrained_model/model.safetensors" for run in ("whole", "rest")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.parametrize("name", ["lerobot_v30_video", "lerobot_v30_image"])
@pytest.mark.parametrize("policy", ["act", "diffusion", "smolvla", "pi05"])
def test_our_items_equal_its_own(shared, name, policy):
    from lerobot.configs.default import DatasetConfig
    from lerobot.configs.train import TrainPipelineConfig
    from lerobot.datasets.factory import make_dataset
    from lerobot.policies.factory import make_policy_config
    from lerobot.utils.feature_utils import dataset_to_policy_features

    def config(streaming):
        data = DatasetConfig(name, root=str(shared / "data" / name), streaming=streaming)
        return TrainPipelineConfig(data, policy=make_policy_config(policy, device="cpu", push_to_hub=False))

    theirs, ours = make_dataset(config(False)), TrainingDataset(config(True))
    dropped = getattr(config(True).policy, "drop_n_last_frames", 0)
    episodes = zip(theirs.meta.episodes["dataset_from_index"], theirs.meta.episodes["dataset_to_index"], strict=True)
    batch = ours.make_batch(ours.engine.load(range(ours.num_frames)))
    assert sorted(batch["index"].tolist()) == [one for start, stop in episodes for one in range(start, stop - dropped)]
    expected = torch.utils.data.default_collate([theirs[index] for index in batch["index"].tolist()])
    assert batch.keys() == expected.keys()
    for key in [key for key, values in batch.items() if isinstance(values, list)]:
        assert batch.pop(key) == expected[key]
    for key, values in batch.items():
        if key in theirs.meta.image_keys:  # it divides these by 255 itself, and its loop divides any others
            values = values.to(torch.float32) / 255
        torch.testing.assert_close(values, expected[key], rtol=0, atol=0, msg=lambda text, key=key: f"{key}: {text}")

    assert dataset_to_policy_features(ours.meta.features) == dataset_to_policy_features(theirs.meta.features)
    assert json.dumps(ours.meta.features["action"]["names"]) == json.dumps(theirs.meta.features["action"]["names"])
    if "observation.ticks" in theirs.meta.stats:  # its stored std of this huge counter is off, so take the rows'
        ticks = torch.stack(list(theirs.hf_dataset["observation.ticks"]))
        theirs.meta.stats["observation.ticks"]["std"] = (ticks - ticks[0]).double().std(dim=0, correction=0)
    for key, figures in ours.meta.stats.items():
        for figure in figures.keys() & {"mean", "std", "min", "max"}:
            assert figures[figure] == pytest.approx(torch.as_tensor(theirs.meta.stats[key][figure]).numpy(), 1e-4, 1e-5)
