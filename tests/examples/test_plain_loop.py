"""A short run of the plain loop on two ranks."""

import json
import shutil

import numpy as np
import pytest
import torch

from oxe_loader import FrameDataset, RobotInterface, make_dataloader
from tests.examples.running import run

OPTIONS = ("--steps=12", "--save-every=7", "--batch-size=8", "--image-size=16", "--cameras", "wrist", "primary")


def held_out_batch(mixture, name, **options):
    dataset = FrameDataset(mixture.parent, mixture, chunk=2, **options).split_by_episode(0.15)[1]
    (batch,) = make_dataloader(dataset, 1000)
    rows = np.array(batch["dataset"]) == name
    return batch["actions"].numpy()[rows], batch["action_mask"].numpy()[rows]


def test_two_ranks_resume_exactly_and_end_in_robot_units(tiny_mixture, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    printed, ratios = run("train_plain.py", tiny_mixture, whole, *OPTIONS, ranks=2)
    assert "192 samples" in printed and set(ratios) == {"demo_reach", "demo_push"}

    resumed.mkdir()
    shutil.copy(min(whole.glob("checkpoint-*.pt")), resumed)
    printed_again, ratios_again = run("train_plain.py", tiny_mixture, resumed, *OPTIONS, ranks=2)
    assert "resuming after step 7" in printed_again and ratios_again == ratios
    ours, theirs = (torch.load(max(folder.glob("checkpoint-*.pt")), weights_only=True) for folder in (whole, resumed))
    assert ours["step"] == theirs["step"] == 12
    torch.testing.assert_close(ours["policy"], theirs["policy"], rtol=0, atol=0)

    scores = json.loads((whole / "scores.json").read_text())
    for name in ratios:
        actions, mask = held_out_batch(tiny_mixture, name, image_size=16)
        squares = sum(np.var(actions[mask[:, step, 0], step], axis=0).sum() * mask[:, step, 0].sum() for step in (0, 1))
        assert scores[f"{name}/mean_error"] == pytest.approx(squares / mask.sum(), rel=1e-5)  # each frame once
        in_robot_units = RobotInterface.load(whole / "robots" / name).actions(actions[0, 0])
        stored = held_out_batch(tiny_mixture, name, image_size=16, normalization=None)[0][0, 0]
        assert in_robot_units == pytest.approx(stored, abs=0.005)  # but for what lies beyond the quantiles
        assert " ".join(f"{value:7.3f}" for value in in_robot_units) in printed
