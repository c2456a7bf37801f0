import json

import numpy as np
import pytest

from oxe_loader import ActionOptions, ConfigError
from tests.frames.helpers import frames, keys, member, stacked
from tests.toy_data import toy_action, toy_state, write_toy

LENGTHS = (5, 8, 3, 6, 4)
ALL = np.array([toy_action(episode, step) for episode, length in enumerate(LENGTHS) for step in range(length)])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("actions")
    write_toy(root, "toy", lengths=LENGTHS)
    write_toy(root, "wide", lengths=(4, 4), action_dim=14)
    write_toy(root, "other", lengths=(9, 2), seed=1)
    return root


def last_of_first_episode(root, **options):
    return list(frames(root, [member()], chunk=3, **options))[4]


def test_each_padding_fills_the_end_in_its_own_way(root):
    last = toy_action(0, 4)
    assert (last_of_first_episode(root, chunk_padding="repeat")["actions"].numpy() == last).all()

    dataset = frames(root, [member()], chunk=3, normalization="normal")
    rest = list(dataset)[4]
    np.testing.assert_allclose(
        dataset.unnormalize(rest["actions"], "toy"), [last, *[[0] * 6 + [last[6]]] * 2], atol=1e-6
    )
    assert rest["action_mask"].tolist() == [[True] * 7, [False] * 7, [False] * 7] and rest["actions"][1, 0] != 0

    zero = list(frames(root, [member()], chunk=3, normalization="normal", chunk_padding="zero"))[13 + 1]
    assert keys([zero]) == [(2, 1)] and zero["actions"][2].tolist() == [0] * 7

    dropped = list(frames(root, [member()], chunk=4, chunk_padding="drop"))
    assert keys(dropped) == [(episode, step) for episode, length in enumerate(LENGTHS) for step in range(length - 3)]
    assert stacked(dropped, "action_mask").all()


def test_a_stride_skips_steps(root):
    samples = list(frames(root, [member()], chunk=3, actions=ActionOptions(stride=2)))
    assert samples[1]["actions"][:, 1].tolist() == [1, 3, 0] and samples[1]["action_mask"][:, 0].tolist() == [1, 1, 0]
    assert len(frames(root, [member()], chunk=3, chunk_padding="drop", actions=ActionOptions(stride=2))) == 1 + 4 + 2


@pytest.mark.parametrize("kind", ["bounds_q99", "bounds", "normal"])
def test_normalisation_follows_its_formula_and_is_undone(root, kind):
    dataset = frames(root, [member()], normalization=kind)
    found = stacked(dataset, "actions")[:, 0]
    low, high = np.quantile(ALL, [0.01, 0.99] if kind == "bounds_q99" else [0, 1], axis=0)
    expected = (
        (ALL - ALL.mean(0)) / ALL.std(0) if kind == "normal" else np.clip(2 * (ALL - low) / (high - low) - 1, -1, 1)
    )
    np.testing.assert_allclose(found[:, :6], expected[:, :6], atol=1e-5)
    assert (found[:, 6] == ALL[:, 6]).all()
    np.testing.assert_allclose(dataset.unnormalize(found, "toy"), np.clip(ALL, low, high), atol=1e-5)


def test_a_constant_dimension_becomes_zero_but_a_constant_gripper_stays(tmp_path):
    write_toy(tmp_path, "toy", extra=lambda e, n: {"action": np.tile(np.float32([e, 5, 1]), (n, 1))})
    dataset = frames(tmp_path, [member()], normalization="bounds_q99")
    actions = stacked(dataset, "actions")
    assert (actions[..., 1:] == [0, 1]).all()
    np.testing.assert_allclose(dataset.unnormalize(actions, "toy")[..., 1], 5)


def test_mixed_widths_are_padded_and_masked(root):
    samples = list(frames(root, [member(), member("wide", spec={"state": "observation/state[0:3]"})], proprio=True))
    narrow, wide = samples[0], samples[-1]
    assert narrow["actions"].shape == wide["actions"].shape == (1, 14) and not narrow["actions"][0, 7:].any()
    assert narrow["action_mask"][0].tolist() == [True] * 7 + [False] * 7 and wide["action_mask"].all()
    assert wide["proprio_mask"].tolist() == [True] * 3 + [False] * 4 and narrow["proprio_mask"].all()
    assert next(iter(frames(root, actions=ActionOptions(width=32))))["actions"].shape == (1, 32)
    with pytest.raises(ConfigError, match="would cut 'wide'"):
        frames(root, "wide", actions=ActionOptions(width=7))


def test_relative_actions_and_their_statistics(root):
    mix, relative = [member(absolute="all")], ActionOptions(relative=True)
    samples = list(frames(root, mix, chunk=3, actions=relative))
    for sample, (episode, step) in zip(samples, keys(samples), strict=True):
        targets = np.array([toy_action(episode, min(step + ahead, LENGTHS[episode] - 1)) for ahead in range(3)])
        np.testing.assert_allclose(sample["actions"], targets - np.append(toy_state(episode, step)[:6], 0), atol=1e-5)
    real = stacked(samples, "actions")[stacked(samples, "action_mask")[..., 0]]
    statistics = frames(root, mix, chunk=3, actions=relative).statistics
    np.testing.assert_allclose(statistics["toy"]["action"]["mean"], real.mean(0), atol=1e-4)
    np.testing.assert_allclose(statistics["toy"]["action"]["q99"], np.quantile(real, 0.99, axis=0), atol=1e-4)
    with pytest.raises(ConfigError, match="relative"):
        frames(root, mix, statistics=statistics)
    with pytest.raises(ConfigError, match="relative_to"):
        frames(root, [member("wide", absolute="all")], actions=relative)


def test_pooled_statistics_are_those_of_all_members_together(root):
    mix = [member(), member("other")]
    values = stacked(frames(root, mix), "actions")[:, 0]
    pooled = frames(root, mix, statistics="pooled").statistics
    assert pooled["toy"]["action"] == pooled["other"]["action"] and pooled["other"]["num_transitions"] == 11
    np.testing.assert_allclose(pooled["toy"]["action"]["q01"], np.quantile(values, 0.01, axis=0), atol=1e-6)
    with pytest.raises(ConfigError, match="one action width"):
        frames(root, [member(), member("wide")], statistics="pooled")


@pytest.mark.parametrize("name", ["toy", "toy/1.0.0", "toy/9.9.9", None])
def test_given_statistics_are_used_under_either_form_of_the_name(root, tmp_path, name):
    entry = {"action": {"min": [-10] * 7, "max": [10] * 7, "mask": [True] * 7}}
    (tmp_path / "stats.json").write_text(json.dumps({name: entry} if name else entry), encoding="utf-8-sig")
    dataset = frames(root, [member()], normalization="bounds", statistics=tmp_path / "stats.json")
    np.testing.assert_allclose(stacked(dataset, "actions")[:, 0], ALL / 10, atol=1e-6)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"toys": {}}, "Did you mean 'toys'"),
        ({"toy": {"action": {"min": [0] * 6, "max": [1] * 6}}}, "has 6 values"),
        ({"toy": {"action": {"min": [0] * 7}}}, "action.max is missing"),
        ({"toy": {"action": {"min": [0] * 7, "max": [float("nan")] * 7}}}, "not finite"),
        ("no-such.json", "no-such.json cannot be read"),
    ],
)
def test_unusable_statistics_are_named(root, given, cause):
    with pytest.raises(ConfigError, match=cause):
        frames(root, [member()], normalization="bounds", statistics=given)


MOVES = np.float32([[1, 0], [0, 0], [0, 1], [1e-6, 1], [0, 1], [2, 1], [0, 1]])


def test_no_op_frames_are_left_out_but_stay_in_chunks(tmp_path):
    write_toy(tmp_path, "toy", lengths=(7,), extra=lambda e, n: {"action": MOVES})
    samples = list(frames(tmp_path, [member()], chunk=2, actions=ActionOptions(skip_noops=True)))
    assert [sample["step"] for sample in samples] == [0, 2, 5]
    assert samples[0]["actions"].tolist() == MOVES[:2].tolist()


@pytest.mark.parametrize(("chunk", "steps"), [(1, [0, 5]), (3, [0, 3, 4, 5])])
def test_the_idle_filter_looks_at_the_whole_chunk(tmp_path, chunk, steps):
    write_toy(tmp_path, "toy", lengths=(7, 7), extra=lambda e, n: {"action": MOVES})
    dataset = frames(tmp_path, [member(spec={"idle_filter": True})], chunk=chunk)
    assert keys(dataset) == [(episode, step) for episode in (0, 1) for step in steps]
    assert dataset.statistics["toy"]["num_transitions"] == 14


def test_the_idle_filter_agrees_with_the_peers_cases(shared, tmp_path):
    golden = json.loads((shared / "reference/catalog/operations.json").read_text())["zero_action_filter"]
    half = (np.array(golden["q99"]) - golden["q01"]) / 2
    chunks = [np.array(case["normalised_chunk"]) for case in golden["cases"]]
    for chunk in chunks:
        chunk[:, :6] = (chunk[:, :6] - golden["normalised_zero"]) * half
    write_toy(tmp_path, "toy", lengths=[len(c) for c in chunks], extra=lambda e, n: {"action": np.float32(chunks[e])})
    kept = set(keys(frames(tmp_path, [member(spec={"idle_filter": True})], chunk=3)))
    assert [(episode, 0) in kept for episode in range(len(chunks))] == [case["kept"] for case in golden["cases"]]
