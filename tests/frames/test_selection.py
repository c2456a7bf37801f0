import numpy as np
import pytest

from oxe_loader import ActionOptions, BlockOrder, ConfigError, DatasetNotFoundError, FrameDataset, ImageOptions
from tests.frames.helpers import frames, keys, member
from tests.toy_data import write_toy


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("selection")
    write_toy(
        root,
        "toy",
        splits={"train": (3,) * 10, "val": (2, 2)},
        instruction=lambda episode: "" if episode == 4 else ["Open it", "schließe die Tür", "拿起"][episode % 3],
        extra=lambda episode, _: {"episode_metadata/score": np.float32(episode % 2 / 10)},
    )
    write_toy(root, "mute", instruction=lambda _: "")
    return root


def episodes(dataset):
    return sorted({sample["episode"] for sample in dataset})


def test_unlabelled_episodes_are_skipped_counted_and_still_in_the_statistics(root, caplog):
    dataset = frames(root)
    assert episodes(dataset) == [0, 1, 2, 3, 5, 6, 7, 8, 9] and "1 unlabelled episodes" in caplog.text
    assert dataset.statistics["toy"]["num_transitions"] == 34
    assert len(frames(root, skip_unlabeled=False)) == 30
    with pytest.raises(ConfigError, match="skip_unlabeled=False"):
        frames(root, "mute")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"split": "train[80%:]"}, [8, 9]),
        ({"split": "val"}, [0, 1]),
        ({"split": "train[2:8]", "episodes": ["0-3", 7]}, [2, 3, 7]),
        ({"exclude": ["1-8"]}, [0, 9]),
        ({"instruction": ["OPEN", "拿"]}, [0, 2, 3, 5, 6, 8, 9]),
        ({"instruction": "TÜR"}, [1, 7]),
        ({"metadata": {"file_path": ["episode_2", "episode_3"]}}, [2, 3]),
        ({"metadata": {"episode_metadata/score": 0.1}}, [1, 3, 5, 7, 9]),
    ],
)
def test_subsets(root, fields, expected):
    assert episodes(frames(root, [member(**fields)])) == expected


def test_frame_ranges_choose_samples_and_leave_their_chunks_whole(root):
    samples = list(frames(root, [member(episodes=[0, 1], frames={0: ["0-0", 2]})], chunk=2))
    assert keys(samples) == [(0, 0), (0, 2), (1, 0), (1, 1), (1, 2)]
    assert samples[0]["actions"][:, 1].tolist() == [0, 1]


def test_missing_members_are_reported_together_before_any_scan(root, tmp_path):
    with pytest.raises(DatasetNotFoundError, match="2 of the 3 datasets are missing: tox, absent"):
        frames(root, [("toy", 1), ("tox", 1), ("absent", 1)], cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_root_may_be_the_dataset(root):
    assert keys(frames(root / "toy", None)) == keys(frames(root))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "train[:0]"}, "no usable frames"),
        ({"split": "test"}, "val"),
        ({"mix": [member(metadata={"path": "x"})]}, "no episode metadata 'path'"),
        ({"mix": [member(metadata={"score": "high"})]}, "holds numbers"),
        ({"mix": [member(successful_only=True)]}, "records no success"),
        ({"mix": [member(absolute=[7])]}, "7"),
        ({"cameras": ["primary", "wrist"]}, "no camera 'wrist'"),
        ({"images": ImageOptions(depth=["primary"])}, "no depth camera"),
        ({"extra": ["is_frist"]}, "Did you mean 'is_first'"),
        ({"chunk": 0}, "chunk must be"),
        ({"chunk": 10**9}, "4096"),
        ({"history": 10**9}, "4095"),
        ({"image_size": 10**5}, "over the limit"),
        ({"image_size": {"primry": 8}}, "Did you mean 'primary'"),
        ({"chunk_padding": "zeros"}, "Did you mean 'zero'"),
        ({"normalization": "q99"}, "bounds_q99"),
        ({"on_error": "skip"}, "replace"),
        ({"shuffle": "no"}, "shuffle"),
        ({"order": "blocks"}, "BlockOrder"),
    ],
)
def test_bad_options_are_named(root, options, cause):
    with pytest.raises(ConfigError, match=cause):
        frames(root, **options)


@pytest.mark.parametrize(
    "make",
    [lambda: ActionOptions(stride=0), lambda: ImageOptions(fit="crop"), lambda: BlockOrder(shuffle_buffer_size=2**30)],
)
def test_option_objects_check_themselves(make):
    with pytest.raises(ConfigError):
        make()


def test_epoch_lengths_and_shares(root):
    mix = [("toy", 2.0), ("mute", 0.5)]
    options = {"skip_unlabeled": False, "image_size": 8}
    balanced = [sample["dataset"] for sample in FrameDataset(root, mix, **options)]
    assert (balanced.count("toy"), balanced.count("mute")) == (60, 13)
    plain = [sample["dataset"] for sample in FrameDataset(root, mix, balance=False, **options)]
    assert (plain.count("toy"), plain.count("mute")) == (45, 11)
    assert len(FrameDataset(root, mix, shuffle=False, **options)) == 56
    assert len(FrameDataset(root, [("toy", 0.5)], **options)) == 30


@pytest.mark.parametrize("seed", range(5))
def test_a_split_by_episode_is_of_the_usable_episodes_and_never_leaks(root, seed):
    train, val = frames(root, [member(split="train+train[:50%]", instruction="open")]).split_by_episode(0.25, seed)
    assert len(episodes(val)) == 1 and sorted(episodes(train) + episodes(val)) == [0, 3, 6, 9]


def test_the_success_filter_gives_the_numbers_of_filtered_files(root):
    dataset = frames(root, [member(spec={"success": "episode_metadata/score"}, successful_only=True)])
    assert episodes(dataset) == [1, 3, 5, 7, 9] and dataset.skipped == {"toy": {"failed episodes": 5}}
    figures = dataset.statistics["toy"]
    assert (figures["num_trajectories"], figures["num_transitions"], figures["action"]["min"][0]) == (6, 17, 1)


def test_an_episode_number_beyond_the_data_is_named(root):
    assert episodes(frames(root, [member(episodes=["8-999"])])) == [8, 9]
    with pytest.raises(ConfigError, match="episode 400"):
        frames(root, [member(episodes=[0, 400])])
