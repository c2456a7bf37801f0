"""Datasets that LeRobot and other tools really wrote."""

import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.lerobot_format.reading import Opened, pixels

FRONT, WRIST = "observation.images.front", "observation.images.wrist"
LENGTHS = [23, 31, 12, 40, 17, 26, 9, 35, 20, 14, 28, 19]
TASKS = [text.encode() for text in ("pick up the red block", "open the drawer", "把杯子放进盒子")]
COLORS = [(224, 32, 32), (32, 224, 32), (32, 32, 224), (224, 224, 32), (128, 128, 128), (0, 0, 0)]
SETS = {
    "lerobot_v20_video": 3,
    "lerobot_v21_video": 5,
    "lerobot_v21_image": 3,
    "lerobot_v30_video": 5,
    "lerobot_v30_image": 3,
    "lerobot_v30_h264_gop12": 5,
    "lerobot_v30_converted": 5,
    "lerobot_v30_merged": 12,
    "lerobot_v30_merged_bad_offsets": 12,
    "lerobot_v30_merged_bad_files": 6,
}


@pytest.mark.parametrize("name", SETS)
def test_every_frame_and_row_is_the_right_one(shared, name):
    data = Opened(shared / "data" / name)
    assert not data.problems
    assert bool(data.notices) == ("bad" in name)
    assert [data.length(episode) for episode in data.episodes] == LENGTHS[: SETS[name]]
    data.check_identities(FRONT, 0)
    data.check_identities(WRIST, 1)
    assert np.abs(pixels(data.value(FRONT, 1, 3))[56, 8::16].astype(int) - COLORS).max() <= 8
    for episode in data.episodes:
        steps = range(data.length(episode))
        assert data.column("action", episode).tolist() == [[episode, f, -100 * episode - f, f % 2] for f in steps]
        later = [name.endswith("image") and f >= len(steps) // 2 for f in steps]
        assert data.column("task", episode) == [TASKS[(episode + shift) % 3] for shift in later]


@pytest.mark.parametrize("name", ["lerobot_v21_image", "lerobot_v30_image"])
def test_other_columns(shared, name):
    data = Opened(shared / "data" / name)
    assert data.column("observation.pose", 2)[5].tolist() == [[205, 206, 207], [208, 209, 210]]
    assert data.column("observation.ticks", 1)[7].tolist() == [1, 2**40 + 7]
    assert data.column("next.done", 2).tolist() == [False] * 11 + [True]
    assert data.column("note", 1)[30] == b"e1 f30"


def test_repairs_name_their_episodes(shared):
    assert "episodes 6, 7, 10, 11," in Opened(shared / "data/lerobot_v30_merged_bad_offsets").notices
    front, wrist = Opened(shared / "data/lerobot_v30_merged_bad_files").survey.notices
    assert FRONT in front and "episodes 3, 4," in front
    assert WRIST in wrist and "episodes 0, 1, 3," in wrist


@pytest.mark.parametrize("name", ["lerobot_v30_merged_bad_offsets", "lerobot_v30_merged_bad_files"])
@pytest.mark.parametrize("camera", [FRONT, WRIST])
@pytest.mark.parametrize("lost", range(3))
def test_a_bad_merge_that_lacks_a_file_never_gives_a_wrong_frame(shared, tmp_path, name, camera, lost):
    folder = shutil.copytree(shared / "data" / name, tmp_path / name, copy_function=shutil.copyfile)
    victim = sorted((folder / "videos" / camera).rglob("*.mp4"))[lost]
    victim.parent.chmod(0o755)
    victim.unlink()
    data = Opened(folder)
    assert data.faulty
    if data.episodes:
        data.check_identities(camera, [FRONT, WRIST].index(camera))


def test_depth_keeps_its_values(shared):
    data = Opened(shared / "data/lerobot_v30_depth")
    video, millimetres, metres = (f"observation.images.depth_{kind}" for kind in ("video", "mm", "m"))
    for camera, key in enumerate([FRONT, video, millimetres, metres]):
        data.check_identities(key, camera)
    described = {key: feature.dtype for key, feature in data.schema.steps.items() if feature.is_depth}
    assert described == {video: "float32", millimetres: "uint16", metres: "float32"}
    stored = np.array([0, 250, 1001, 4097, 9000, 40000])
    assert pixels(data.value(millimetres, 1, 1))[56, 8::16].tolist() == stored.tolist()
    np.testing.assert_allclose(pixels(data.value(metres, 1, 1))[56, 8::16], stored / 1000, rtol=1e-6)
    assert np.rint(data.value(video, 1, 1)[56, 8::16] * 1000).tolist() == [10, 250, 1001, 4096, 9000, 10000]


def test_unflagged_float_tiff_is_depth(shared):
    data = Opened(shared / "data/lerobot_v20_depth_tiff")
    feature = data.schema.steps["observation.images.cam_top_depth"]
    assert feature.is_depth and feature.dtype == "float32"
    data.check_identities(FRONT, 0)
    data.check_identities("observation.images.cam_top_depth", 1)


def decoded_in_order(path, steps):
    with av.open(str(path)) as container:
        frames = zip(range(max(steps) + 1), container.decode(video=0), strict=False)
        return [frame.to_ndarray(format="rgb24") for step, frame in frames if step in steps]


def test_another_writer_with_long_gops_and_a_camera_without_files(shared):
    folder, key = shared / "data/gr00t_pick_place_v20", "observation.images.ego_view"
    data = Opened(folder)
    assert not data.problems and sum(map(data.length, data.episodes)) == 2096
    assert [name for name, feature in data.schema.steps.items() if feature.is_camera] == [key]
    for words in ("egoview", "splits", "start at 0.05"):
        assert words in data.notices
    assert data.column("task", 0)[0] == b"pick the pear from the counter and place it in the plate"
    steps = [0, 1, 2, 3, 4, 130, 249, 250, 251, 415]
    expected = decoded_in_order(folder / f"videos/chunk-000/{key}/episode_000000.mp4", steps)
    np.testing.assert_array_equal([data.value(key, 0, step) for step in steps], expected)
    np.testing.assert_array_equal(data.values(key, 0, steps), expected)


def test_a_partial_download(shared):
    folder = shared / "data/internvla_partial_v21"
    data = Opened(folder)
    assert data.faulty == [0, 1, 3] and all(problem.missing for problem in data.problems)
    assert list(data.episodes) == [2] and data.length(2) == 398
    expected = decoded_in_order(folder / "videos/chunk-000/video.ego_view/episode_000002.mp4", [0, 7, 12])
    np.testing.assert_array_equal(data.values("video.ego_view", 2, [0, 7, 12]), expected)
    stored = pq.read_table(folder / "data/chunk-000/episode_000002.parquet", columns=["annotation.bbox3d"])
    assert data.column("annotation.bbox3d", 2) == stored[0].to_pylist()
