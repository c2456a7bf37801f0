"""Conversions of files that LeRobot and TFDS wrote, read back by us, by TFDS and by dlimp."""

import numpy as np
import pytest

from oxe_loader import ImageOptions
from tests.convert.converting import assert_same_samples, convert, samples
from tests.rlds.oracle import assert_equals_tfds, tfds_episodes
from tests.toy_data import identify, toy_action, write_toy

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "cameras", "depth"),
    [
        ("lerobot_v30_h264_gop12", ["front", "wrist"], []),
        ("lerobot_v21_image", ["front", "wrist"], []),
        ("lerobot_v30_depth", ["front"], ["depth_video", "depth_mm", "depth_m"]),
        pytest.param("lerobot_v20_depth_tiff", ["front"], ["cam_top_depth"], marks=slow),
        pytest.param("lerobot_v30_merged", ["primary", "wrist"], [], marks=slow),
        pytest.param("rlds_synthetic/droid", ["primary", "secondary", "wrist"], [], marks=slow),
        pytest.param("rlds_synthetic/berkeley_autolab_ur5", ["primary"], ["primary"], marks=slow),
        pytest.param("rlds_synthetic/taco_play", ["primary"], ["primary"], marks=slow),
        pytest.param("rlds_synthetic/bc_z", ["primary"], [], marks=slow),
        pytest.param("rlds_synthetic/kuka", ["primary"], [], marks=slow),
    ],
)
def test_lossless_copies_give_the_same_samples(shared, tmp_path, name, cameras, depth):
    source = shared / "data" / name
    if is_lerobot := name.startswith("lerobot"):
        pytest.importorskip("av")
    convert(source, source.name, *["--format", "png"] * is_lerobot, out=tmp_path)
    options = {"cameras": cameras, "proprio": True, "images": ImageOptions(depth=depth)}
    assert_same_samples(samples(tmp_path, source.name, **options), samples(source, source.name, **options))


def test_tfds_reads_converted_video_and_depth(shared, tmp_path):
    pytest.importorskip("av")
    convert(shared / "data", "lerobot_v30_depth", "--episodes", "2", out=tmp_path)
    folder = tmp_path / "lerobot_v30_depth/1.0.0"
    assert_equals_tfds(folder)
    ((steps, metadata),) = tfds_episodes(folder)
    assert len(steps) == 12 and metadata["episode_metadata/episode_index"] == 2
    step = steps[5]
    assert step["action"].tolist() == [2, 5, -205, 1] and step["language_instruction"].decode() == "把杯子放进盒子"
    assert step["observation/depth_mm"][56, 8::16, 0].tolist() == [0, 250, 1001, 4097, 9000, 40000]
    np.testing.assert_allclose(step["observation/depth_m"][56, 8::16, 0], [0, 0.25, 1.001, 4.097, 9, 40], rtol=1e-6)
    bits = step["observation/front"][8:48:16, 8::16, 1].ravel() > 128
    assert int("".join(map(str, bits.astype(int))), 2) == 2 << 10 | 5


@slow
def test_a_partial_download_with_binary_columns(shared, tmp_path):
    pytest.importorskip("av")
    name = "internvla_partial_v21"
    convert(shared / "data", name, "--downloaded-only", "--cameras", "primary", "--size", "32", out=tmp_path)
    theirs = samples(shared / "data", [{"name": name, "downloaded_only": True}], image_size=32)
    assert_same_samples(samples(tmp_path, name), theirs, ignore=["images", "episode"])
    assert_equals_tfds(tmp_path / name / "1.0.0")


def test_dlimp_reads_a_conversion(tmp_path):
    dlimp, tfds = pytest.importorskip("dlimp"), pytest.importorskip("tensorflow_datasets")
    write_toy(tmp_path / "source", "toy", lengths=(4,))
    convert(tmp_path / "source", "toy", "--size", "64", out=tmp_path / "out")
    builder = tfds.builder_from_directory(str(tmp_path / "out/toy/1.0.0"))
    (trajectory,) = dlimp.DLataset.from_rlds(builder, shuffle=False).iterator()
    assert (trajectory["action"] == [toy_action(0, step) for step in range(4)]).all()
    image = pytest.importorskip("tensorflow").io.decode_image(trajectory["observation"]["image"][3])
    assert image.shape == (64, 64, 3) and identify(image) == (0, 0, 3)
