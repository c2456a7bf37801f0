"""Loaders and datasets that are made anew, loaded in another order, or subclassed."""

import pytest
import torch

from oxe_loader import ConfigError, FrameDataset, OpenXIterableDataset, make_dataloader
from tests.toy_data import identify, write_toy


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("rebuilding")
    write_toy(root, "toy")
    return root


def drop_in(root, kind=OpenXIterableDataset, **options):
    return kind(root, None, "toy", image_size=48, use_raw_dataloader=True, augment=False, **options)


def steps(items):
    return [step for item in items for step in torch.as_tensor(item["step"]).reshape(-1).tolist()]


def test_a_loaded_state_wins_over_an_earlier_set_epoch(root):
    first, second = drop_in(root), drop_in(root)
    for _ in range(3):
        list(first)
    second.set_epoch(0)
    second.load_state_dict(first.state_dict())
    assert steps(second) == steps(first)


def test_a_drop_in_moves_on_under_a_loader_made_anew_each_epoch(root):
    direct, loaded = drop_in(root), drop_in(root)
    assert [steps(make_dataloader(loaded, 4)) for _ in range(3)] == [steps(direct) for _ in range(3)]


def test_a_loader_made_after_the_state_was_loaded_knows_the_past(root):
    first, dataset = make_dataloader(drop_in(root), 4), drop_in(root)
    batches = iter(first)
    taken = [next(batches), next(batches)]
    dataset.load_state_dict(first.state_dict())
    second = make_dataloader(dataset, 4)
    assert second.report()["samples"] == 8 and steps([second.batch_at(0)]) == steps(taken[:1])


def test_a_resumed_pass_that_leaves_ranks_unequal_is_warned_of(root, caplog):
    first = make_dataloader(FrameDataset(root, "toy", image_size=8, shuffle=False), 4)
    batches = iter(first)
    for _ in range(6):
        next(batches)
    second = make_dataloader(FrameDataset(root, "toy", image_size=8, shuffle=False, rank=0, world_size=3), 4)
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 1 and "one batch fewer" in caplog.text


def test_overrides_are_honoured_or_refused(root):
    def processor(max_length, **_):
        tokens = torch.tensor([[max_length]])
        return {"input_ids": tokens, "labels": tokens, "pixel_values": torch.zeros(1, 3)}

    class Marked(OpenXIterableDataset):
        def multi_modal_get_item(self, frame):
            shown = identify(frame["observation"]["image_primary"][0])[2]
            return {**super().multi_modal_get_item(frame), "step": torch.tensor(shown)}

    class Filtering(OpenXIterableDataset):
        def __iter__(self):
            return filter(None, super().__iter__())

    dataset = drop_in(root, Marked, vla_processor=processor)
    assert steps(make_dataloader(dataset, 4)) == steps(drop_in(root))
    dataset = drop_in(root, vla_processor=processor)
    dataset.max_length = 77
    assert next(iter(dataset))["input_ids"].tolist() == [77]
    with pytest.raises(ConfigError, match="its own __iter__"):
        make_dataloader(drop_in(root, Filtering), 4)


def test_an_unshuffled_drop_in_of_a_fixed_length_repeats_its_frames(root):
    dataset = drop_in(root, shuffle=False, fix_raw_length=7)
    assert steps(dataset) == steps(dataset) == [0, 1, 2, 3, 4, 0, 1]
