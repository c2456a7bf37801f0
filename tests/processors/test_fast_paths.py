import functools
import importlib
import itertools
import json
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from benchmarks import equality, real_processors
from benchmarks.equality import SIZE, exactly, without_fast_path
from oxe_loader import FrameDataset, ImageOptions, OpenXIterableDataset, Replace, TransformersProcessor, make_dataloader
from oxe_loader.compat.openvla import RLDSDataset
from oxe_loader.processors import edits, fast_path, pixels, tokens
from tests.processors import stand_ins

MAKERS = {kind: getattr(stand_ins, kind, None) or getattr(real_processors, kind) for kind in equality.KINDS}


@pytest.fixture(autouse=True)
def publish_the_stand_ins(monkeypatch):
    monkeypatch.setattr(edits, "PUBLISHED", {edits.class_digest(kind) for kind in stand_ins.CLASSES})


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture
def tables(monkeypatch):
    """The thread and the number of images of each table lookup."""
    seen, look_up = [], pixels.look_up

    def noted(images, *arguments, **options):
        seen.append((threading.current_thread(), len(images)))
        return look_up(images, *arguments, **options)

    monkeypatch.setattr(pixels, "look_up", noted)
    return seen


def dataset_of(root, processor, **options):
    if isinstance(processor, stand_ins.RLDSBatchTransform):
        return RLDSDataset(root, "a", processor, (SIZE, SIZE), **options)
    if isinstance(processor, stand_ins.SpatialVLAProcessor):
        return OpenXIterableDataset(root, None, "a", SIZE, vla_processor=processor, **options)
    return FrameDataset(root, "a", processor=processor, **{"image_size": SIZE, **options})


def refusals(caplog):
    lines = [record.getMessage() for record in caplog.records]
    return [line for line in lines if "no fast path" in line and not line.startswith("Subclass")]


def side_by_side(root, processor, count=70, **options):
    """The items with the fast path and without it, in step, from processors that share their parts."""
    real = without_fast_path(processor)
    real.__dict__ = vars(processor)
    both = zip(dataset_of(root, processor, **options), dataset_of(root, real, **options), strict=False)
    return ((exactly(ours), exactly(theirs)) for ours, theirs in itertools.islice(both, count))


@pytest.mark.parametrize("kind", equality.KINDS)
def test_fast_and_real_items_are_equal(kind, work, caplog):
    counts = equality.compare(kind, MAKERS[kind](None, SIZE), 120, work)
    assert counts["fast"] > 100
    assert not refusals(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["openvla", "oft", "paligemma", "llava", "qwen"])
@pytest.mark.parametrize("model", ["google-t5/t5-small", "openai-community/gpt2"])
def test_equal_with_pretrained_vocabularies(kind, model, work):
    try:
        vocabulary = pytest.importorskip("huggingface_hub").hf_hub_download(model, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"the model hub is unreachable: {error}")
    assert equality.compare(kind, MAKERS[kind](vocabulary, SIZE), 1000, work)["fast"] > 900


def test_action_tokens_that_do_not_come_back_from_their_text(work, tmp_path, caplog):
    saved = json.loads(real_processors.small_vocabulary().to_str())
    words = saved["model"]["vocab"]
    first, second, *_ = last = sorted(words, key=words.get)[-256:]
    words[first + second], words["\u2003"] = words.pop(last[100]), words.pop(last[-1])  # a merge, and white space
    saved["model"]["merges"].append(
        [first, second] if isinstance(saved["model"]["merges"][0], list) else f"{first} {second}"
    )
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    assert equality.compare("oft", stand_ins.oft(str(tmp_path / "tokenizer.json"), SIZE), 200, work)["fast"] > 180
    assert not refusals(caplog)


@pytest.mark.parametrize("kind, workers", [("spatialvla", 0), ("qwen", 0), ("paligemma", 1)])
def test_whole_batches_are_equal_and_stay_as_they_are(root, kind, workers, caplog):
    processor = MAKERS[kind](None, SIZE)
    fast, real = (dataset_of(root, one) for one in (processor, without_fast_path(processor)))
    held = list(make_dataloader(fast, 4, workers))
    assert len(held) > 10
    assert exactly(held) == exactly(list(make_dataloader(real, 4)))
    assert not refusals(caplog)


@pytest.mark.parametrize("kind", ["spatialvla", "paligemma", "llava", "qwen"])
def test_channels_last_changes_no_item(root, kind, caplog):
    processor = MAKERS[kind](None, SIZE)
    fast, real = (
        FrameDataset(root, "a", image_size=SIZE, processor=one, images=ImageOptions(channels_last=last))
        for one, last in ((processor, True), (without_fast_path(processor), False))
    )
    assert exactly(list(itertools.islice(fast, 70))) == exactly(list(itertools.islice(real, 70)))
    assert not refusals(caplog)


def test_pixels_are_made_on_the_decoding_threads(root, tables):
    items = iter(dataset_of(root, stand_ins.openvla(None, SIZE), threads=1))
    list(itertools.islice(items, 200))
    tables.clear()
    list(itertools.islice(items, 200))
    assert tables and all(thread is not threading.current_thread() for thread, _ in tables)


def test_a_replaced_sample_does_not_keep_prepared_pixels(root):
    dataset = dataset_of(root, real_processors.llava(None, SIZE), on_error=Replace())
    expected = next(iter(dataset.make_items(dataset.engine.load([7]))))
    batch = dataset.engine.load([0, 1])
    batch.prepared = dataset.prepare_pixels(batch)
    assert batch.prepared
    batch.put(1, dataset.engine.load([7]))
    assert exactly(list(dataset.make_items(batch))[1]) == exactly(expected)


def _set(path, value):
    *owners, name = path.split(".")
    return lambda processor, _: setattr(functools.reduce(getattr, owners, processor), name, value)


def _patch_the_class(processor, monkeypatch):
    original = type(processor).__call__

    @functools.wraps(original)
    def patched(self, *arguments, **options):
        output = original(self, *arguments, **options)
        return {
            **output,
            "input_ids": output["input_ids"] + 1
            if hasattr(output["input_ids"], "shape")
            else [[1] * len(row) for row in output["input_ids"]],
        }

    monkeypatch.setattr(type(processor), "__call__", patched)


def _patch_the_image_processor(processor, _):
    original = processor.image_processor.preprocess
    processor.image_processor.preprocess = lambda images, **options: original([255 - one for one in images], **options)


CHANGES = {
    "mean": ("llava", _set("image_processor.image_mean", [0.1, 0.2, 0.3]), False),
    "an equal number of another type": (
        "spatialvla",
        _set("image_processor.rescale_factor", np.float16(1 / 255)),
        False,
    ),
    "image tokens": ("paligemma", _set("image_seq_length", 3), False),
    "a new token": ("qwen", lambda processor, _: processor.tokenizer.add_tokens(["t the"]), False),
    "a word as a token": ("llava", lambda processor, _: processor.tokenizer.add_tokens(["p"]), False),
    "normalizer": ("qwen", _set("tokenizer.backend_tokenizer.normalizer", tokenizers.normalizers.Lowercase()), False),
    "stop token": ("openvla", _set("predict_stop_token", False), False),
    "mean in place": ("openvla", lambda one, _: one.image_transform.__self__.means.reverse(), False),
    "edges in place": ("spatialvla", lambda one, _: one.action_tokenizer.edges.__imul__(0.3), False),
    "intrinsics": ("spatialvla", lambda one, _: one.intrinsics.update(default=torch.ones(3, 3)), False),
    "size": (
        "spatialvla",
        lambda one, _: setattr(one, "image_processor", MAKERS["paligemma"](None, 28).image_processor),
        True,
    ),
    "function": ("openvla", _set("image_transform", lambda image: torch.zeros(1)), True),
    "class": ("openvla", _patch_the_class, True),
    "library class": ("llava", _patch_the_class, True),
    "method": ("llava", _patch_the_image_processor, True),
}


@pytest.mark.parametrize("kind, change, gives_way", CHANGES.values(), ids=CHANGES)
def test_a_change_in_mid_run_shows_in_the_very_next_item(root, kind, change, gives_way, caplog, monkeypatch):
    before = [ours for ours, _ in side_by_side(root, MAKERS[kind](None, SIZE))]
    processor = MAKERS[kind](None, SIZE)
    pairs = side_by_side(root, processor)
    assert [ours for ours, _ in itertools.islice(pairs, 3)] == before[:3]
    change(processor, monkeypatch)
    ours, theirs = zip(*pairs, strict=True)
    assert ours == theirs
    assert list(ours) != before[3:]
    assert len(refusals(caplog)) == gives_way


def test_an_edit_of_the_source_is_caught_though_it_rarely_acts(root, tmp_path, caplog, monkeypatch):
    def load(name, old, new):
        source = Path(stand_ins.__file__).read_text()
        assert old in source
        (tmp_path / f"{name}.py").write_text(source.replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        transform = importlib.import_module(name).openvla(None, SIZE)
        next(iter(RLDSDataset(root, "a", transform, (SIZE, SIZE))))

    load("commented", ".lower()\n", ".lower(  # a remark\n        )\n")
    assert not refusals(caplog)
    load("edited", ".lower()\n", ".lower().replace('a rare word', '')\n")
    assert "RLDSBatchTransform is edited" in refusals(caplog)[0]


def test_an_edited_processor_gets_no_extra_call(root):
    calls = []

    class Counting(stand_ins.RLDSBatchTransform):
        def __call__(self, frame):
            return calls.append(frame) or super().__call__(frame)

    list(itertools.islice(dataset_of(root, Counting(**vars(stand_ins.openvla(None, SIZE)))), 5))
    assert len(calls) == 5


def test_a_change_that_cannot_be_seen_is_found_by_comparing(root, caplog, monkeypatch):
    monkeypatch.setattr(fast_path, "CHECK_EVERY", 1)
    dataset = dataset_of(root, stand_ins.openvla(None, SIZE))
    batches = iter(make_dataloader(dataset, 4))
    before = next(batches)
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda values: tensor(values) + 1)
    assert next(batches)["input_ids"][:, 0].tolist() == (before["input_ids"][:, 0] + 1).tolist()
    next(batches)
    assert len(refusals(caplog)) == 1 and "differs" in refusals(caplog)[0]


def test_a_length_from_which_the_tokenizer_truncates_is_found(root, caplog):
    processor = real_processors.llava(None, SIZE)
    processor.tokenizer.init_kwargs.update(truncation=True, max_length=90)
    processor.tokenizer.truncation, processor.tokenizer.max_length = True, 90
    wrapped = TransformersProcessor(processor)
    images = {"primary": torch.zeros(1, 1, 3, SIZE, SIZE, dtype=torch.uint8)}
    wrapped({"images": images, "instruction": ["put"]})
    assert not refusals(caplog)
    assert wrapped({"images": images, "instruction": ["put " * 200]})["input_ids"].shape == (1, 90)


@pytest.mark.parametrize("kind, size", [("paligemma", 40), ("qwen", 60)])
def test_a_processor_that_resizes_gets_the_real_call_and_names_the_size(root, kind, size, caplog):
    assert all(ours == theirs for ours, theirs in side_by_side(root, MAKERS[kind](None, SIZE), 4, image_size=size))
    assert len(refusals(caplog)) == 1 and "image_size=(56, 56)" in refusals(caplog)[0]


def test_a_used_fast_path_pickles(root, tables):
    dataset = dataset_of(root, stand_ins.openvla(None, SIZE))
    batch = dataset.engine.load([0, 1, 2])
    items = list(dataset.make_items(batch))
    tables.clear()
    again = pickle.loads(pickle.dumps(dataset))
    assert exactly(list(again.make_items(batch))) == exactly(items)
    assert tables[-1][1] == 3


def test_prompts_are_tokenised_once_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(tokens, "CACHED_PROMPTS", 6)
    asked = []
    cache = tokens.PromptCache(lambda texts: asked.extend(texts) or [[ord(text)] for text in texts])
    assert np.concatenate(cache("aba") + cache("bca")).tolist() == [97, 98, 97, 98, 99, 97]
    assert asked == ["a", "b", "c"]
    cache("defa")
    assert asked[3:] == ["d", "e", "f", "a"]
