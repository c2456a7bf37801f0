"""Video in the global shuffle, in block order and from the frame cache."""

import itertools
import logging
import os

import av
import numpy as np
import pytest
import simplejpeg

from oxe_loader import Augmentation, BlockOrder, DataError, FrameDataset, ImageOptions, make_dataloader
from oxe_loader.images import Renderer, renderer
from oxe_loader.index.values import Values
from oxe_loader.storage import Storage, open_folder
from oxe_loader.video.container import read_track
from oxe_loader.video.decoder import Decoder
from oxe_loader.video.siting import cosited_axes
from tests.images.images import difference, draw, scene
from tests.lerobot_format.test_video import set_matrix
from tests.lerobot_format.writing import ENCODERS, FRONT, WRIST, Toy, image, write_video
from tests.stream.videos import WAYS, Tally, assert_same, assert_shows_itself, by_frame, count_packets, stream, way_of
from tests.toy_data import write_toy

LENGTHS = (17, 11, 23, 9)
LONG = (40,) * 8


@pytest.fixture(scope="module")
def long_gop(tmp_path_factory):
    """One key frame for each episode, and B-frames."""
    toy = Toy(tmp_path_factory.mktemp("long"), "v2.1", LONG, codec="h264 plain", cameras=[FRONT])
    for episode, length in enumerate(LONG):
        frames = [image(0, episode, step) for step in range(length)]
        write_video(
            toy.path(FRONT, episode), frames, options={"x264-params": "keyint=250:scenecut=0:bframes=2:b-adapt=0"}
        )
    return toy.folder


@pytest.mark.parametrize("codec", ["av1", "h264", "h264 open", "hevc"])
def test_every_way_gives_the_same_images_and_each_shows_its_own_frame(tmp_path, codec):
    toy, cameras = Toy(tmp_path / "toy", lengths=LENGTHS, codec=codec), [FRONT, WRIST]
    for way in [*WAYS, "cache", "blocks cache"]:
        plain = stream(toy.folder, cameras=cameras, history=2, **way_of(way, tmp_path))
        batches = list(plain.batches(7))
        for number, camera in enumerate(cameras):
            found = by_frame(batches, camera)
            assert len(found) == sum(LENGTHS)
            assert_shows_itself(found, number)
        augmented = stream(
            toy.folder, history=1, augment=True, images=ImageOptions(goal="uniform"), **way_of(way, tmp_path)
        )
        alone = stream(
            toy.folder,
            history=1,
            augment=True,
            images=ImageOptions(goal="uniform"),
            order=augmented.engine.settings.order,
        )
        expected = alone.engine.load(range(sum(LENGTHS))).collated(np.asarray)
        batches = list(augmented.batches(7))
        assert_same(by_frame(batches), by_frame([expected]))
        goals = np.concatenate([batch["goal_images"]["primary"] for batch in batches])
        assert np.array_equal(goals, expected["goal_images"]["primary"])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "name",
    ["v20_video", "v21_video", "v30_video", "v30_h264_gop12", "v30_converted", "v30_merged", "v30_depth", "v30_image"],
)
def test_every_frame_of_lerobot_s_own_files_shows_itself(shared, tmp_path, name, way):
    cameras = [FRONT] if name == "v30_depth" else [FRONT, WRIST]
    frames = stream(shared / f"data/lerobot_{name}", cameras=cameras, history=1, **way_of(way, tmp_path, 50))
    for _ in range(1 + (way == "cache")):
        batches = list(frames.batches(16))
        for number, camera in enumerate(cameras):
            found = by_frame(batches, camera)
            assert len(found) == frames.epoch_length
            assert_shows_itself(found, number)


@pytest.mark.parametrize("way", WAYS)
def test_a_resume_onto_other_ranks_shows_every_frame_once(tmp_path, way):
    toy, options = Toy(tmp_path / "toy", lengths=(24,) * 4, codec="h264 open", cameras=[FRONT]), way_of(way, tmp_path)
    before = [stream(toy.folder, history=2, rank=rank, world_size=4, **options) for rank in range(4)]
    batches = [batch for rank in before for batch in itertools.islice(rank.batches(3), 2)]
    for world_size in (2, 3):  # three ranks do not divide the lanes, so they hold no windows
        rest = []
        for rank in range(world_size):
            resumed = stream(toy.folder, history=2, rank=rank, world_size=world_size, **options)
            resumed.load_state_dict(before[0].state_dict())
            rest += resumed.batches(3)
        found = by_frame(batches + rest)
        assert len(found) == 96
        assert_shows_itself(found)


@pytest.mark.parametrize("history", [0, 3])
@pytest.mark.parametrize("concurrency", [None, 4])
def test_block_order_decodes_each_frame_once_a_pass(long_gop, tmp_path, monkeypatch, history, concurrency):
    packets, storage = count_packets(monkeypatch, tmp_path / "packets"), Storage(concurrency=concurrency)
    frames = stream(long_gop, history=history, augment=True, order=BlockOrder(shuffle_buffer_size=80), storage=storage)
    for _ in range(2):
        assert len(by_frame(frames.batches(8))) == sum(LONG) == packets.take()


def test_workers_share_a_rank_s_reading_and_decoding(long_gop, tmp_path, monkeypatch):
    packets, read, start = (
        count_packets(monkeypatch, tmp_path / "packets"),
        Tally(tmp_path / "read"),
        Values.start_extents,
    )
    monkeypatch.setattr(Values, "start_extents", lambda self, extents: read.add(len(extents)) or start(self, extents))
    dataset = FrameDataset(long_gop, image_size=(32, 48), history=2, order=BlockOrder())
    found = by_frame(make_dataloader(dataset, 8, num_workers=3, multiprocessing_context="fork"))
    assert len(found) == sum(LONG) == packets.take() and read.take() == len(LONG)
    assert_shows_itself(found)


@pytest.mark.slow
def test_spawned_workers_share_too(long_gop):
    dataset = FrameDataset(long_gop, image_size=(32, 48), history=2, order=BlockOrder(shuffle_buffer_size=80))
    assert_shows_itself(by_frame(make_dataloader(dataset, 8, num_workers=2, multiprocessing_context="spawn")))
    assert memory_of(dataset.engine) > 80 * 32 * 48 * 3  # which this process never wrote


def memory_of(engine):
    return os.fstat(engine.pipeline._memory._file.descriptor).st_blocks * 512


@pytest.mark.parametrize("max_gb", [None, 0.0002])
def test_block_order_s_memory_is_bounded(long_gop, caplog, max_gb):
    frames = stream(long_gop, order=BlockOrder(shuffle_buffer_size=40, max_gb=max_gb), threads=1)
    for _ in range(2):
        assert_shows_itself(by_frame(frames.batches(2)))
    frames_held = 2 * 40 * 32 * 48 * 3 if max_gb is None else max_gb * 1e9
    assert frames_held / 2 < memory_of(frames.engine) < frames_held + 2**16  # and the encoded bytes, in whole pages
    assert ("Raise BlockOrder's max_gb" in caplog.text) == (max_gb is not None)


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize("fit", ["stretch", "letterbox"])
def test_block_order_decodes_a_shared_jpeg_once_and_changes_no_image(tmp_path, monkeypatch, augment, fit):
    write_toy(tmp_path, "toy", lengths=(12,) * 4, image_format="jpeg")
    options = {"history": 4, "augment": augment, "image_size": 20, "images": ImageOptions(fit=fit), "threads": 1}
    unheld, held = (stream(tmp_path, "toy", order=BlockOrder(shuffle_buffer_size=24), **options) for _ in range(2))
    monkeypatch.setattr(unheld.engine.pipeline._readers, "of", lambda *_: None)  # straight from the bytes
    expected, decoded, decode, render = (
        by_frame(unheld.batches(4)),
        [],
        simplejpeg.decode_jpeg,
        renderer.Renderer.render,
    )

    def count_encoded(self, images, *rest):
        decoded.extend(image for image in images if not isinstance(image, np.ndarray) or image.ndim == 1)
        return render(self, images, *rest)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *given: decoded.append(1) or decode(*given))
    monkeypatch.setattr(renderer.Renderer, "render", count_encoded)
    assert_same(by_frame(held.batches(4)), expected)
    assert len(decoded) == 48


def test_block_order_keeps_no_jpeg_that_is_quicker_to_decode_again(tmp_path):
    write_toy(tmp_path, "toy", lengths=(12,) * 4, image_format="jpeg")
    frames = stream(tmp_path, "toy", order=BlockOrder(shuffle_buffer_size=24), history=3, augment=True, image_size=20)
    assert len(by_frame(frames.batches(4))) == 48
    is_quick = renderer.kernel.kernel_name() in renderer.kernel.WITH_JPEG_DECODER
    assert bool(frames.engine.pipeline._readers.by_member[0]) != is_quick


def test_block_order_decodes_depth_video_once_too(shared, tmp_path, monkeypatch):
    key, packets = "observation.images.depth_video", count_packets(monkeypatch, tmp_path / "packets")
    options = {"cameras": [], "images": ImageOptions(depth=[key]), "history": 2, "order": BlockOrder()}
    frames = stream(shared / "data/lerobot_v30_depth", **options)
    expected = frames.engine.load(range(66)).collated(np.asarray)["depth"][key]
    packets.take()
    assert np.array_equal(next(iter(frames.batches(66)))["depth"][key], expected)
    assert packets.take() < 2 * 66  # an open GOP's leading frames need the next key frame as well


@pytest.mark.parametrize("way", WAYS)
def test_damage_fails_the_same_frames_in_every_way(tmp_path, way):
    toy = Toy(tmp_path / "toy", "v2.1", (12, 12), codec="h264 plain", cameras=[FRONT])
    strict, lenient = (stream(toy.folder, on_error=mode, **way_of(way, tmp_path)) for mode in ("raise", "replace"))
    path = toy.path(FRONT, 1)
    track, content = read_track(open_folder(path.parent), path.name, path.stat().st_size), bytearray(path.read_bytes())
    content[track.offsets[6] + 6] ^= 1  # frames 4 to 7 share a key frame
    path.write_bytes(content)
    batch = next(lenient.engine.batches([range(24)]))
    assert batch.replaced.sum() == 2
    kept = zip(batch.arrays["episode"][~batch.replaced], batch.arrays["step"][~batch.replaced], strict=True)
    assert set(itertools.product(range(2), range(12))) - set(kept) == {(1, 6), (1, 7)}
    with pytest.raises(DataError, match=f"{path.name}.*after it was indexed"):
        list(strict.batches(4))


def written(tmp_path, layout="yuv420p", size=(192, 256), codec="h264", options=None, **colors):
    toy = Toy(tmp_path, "v2.1", [2], codec="h264 plain", cameras=[FRONT], size=(64, 96))
    with av.open(str(toy.path(FRONT, 0)), "w") as output:
        video = output.add_stream(ENCODERS[codec][0], rate=30, options=ENCODERS[codec][1] | (options or {}))
        (video.height, video.width), video.pix_fmt = size, layout
        for name, value in colors.items():
            setattr(video.codec_context, name, value)
        for seed in range(2):
            output.mux(video.encode(av.VideoFrame.from_ndarray(scene(*size, seed), format="rgb24")))
        output.mux(video.encode())
    return toy.path(FRONT, 0)


def against_rgb(folder, **options):
    """The difference from resizing the frames that FFmpeg converts at their stored size."""
    stored, resized = (
        by_frame(stream(folder, image_size=size, images=ImageOptions(**options)).batches(1)) for size in (None, 96)
    )
    frames = [stored[key][0].transpose(1, 2, 0) for key in resized]
    expected = np.empty((len(frames), 3, 96, 96), np.uint8)
    Renderer((96, 96), **options).render(frames, expected)
    return difference(np.concatenate(list(resized.values())), expected)


@pytest.mark.parametrize("color_range", [0, 1, 2])
@pytest.mark.parametrize("colorspace", [1, 2, 5, 6, 7, 9])
def test_planes_follow_the_video_s_range_and_matrix(tmp_path, colorspace, color_range):
    written(tmp_path, colorspace=colorspace, color_range=color_range)
    assert against_rgb(tmp_path).mean() < 0.5


@pytest.mark.parametrize(
    ("layout", "size"), [("yuv444p", (191, 255)), ("yuv420p10le", (192, 256)), ("yuv422p", (192, 256))]
)
def test_rarer_layouts_are_converted_first(tmp_path, layout, size):
    written(tmp_path, layout, size)
    assert not against_rgb(tmp_path).any()


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (-1, 0, 0, 1)])
def test_planes_are_turned_upright_and_letterboxed(tmp_path, matrix):
    set_matrix(written(tmp_path), *matrix)
    assert against_rgb(tmp_path, fit="letterbox").mean() < 0.5


@pytest.mark.parametrize("name", ["internvla_partial_v21", "gr00t_pick_place_v20"])
def test_other_writers_footage_stays_within_half_a_level(shared, name):
    path = min((shared / "data" / name).glob("videos/*/*/*.mp4"))
    decoder, resizer = (
        Decoder(read_track(open_folder(path.parent), path.name, path.stat().st_size).setup),
        Renderer((224, 224)),
    )
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    for parameters in None, draw(1, Augmentation()).repeat(2, axis=0):
        outs = np.empty((2, 3, 224, 224), np.uint8)
        resizer.render([decoder.image(frame, resizer), frame.to_ndarray(format="rgb24")], outs, parameters)
        assert 0 < difference(*outs).mean() < 0.5


@pytest.mark.parametrize(
    ("codec", "options", "expected"),
    [
        ("h264", {}, (False, False)),
        ("h264 plain", {"x264-params": "chromaloc=2"}, (True, True)),
        ("h264", {"x264-params": "chromaloc=1"}, (False, False)),
        ("h264", {"x264-params": "chromaloc=3:cqm=jvt:sar=7/5:overscan=show:colormatrix=bt709:tff=1"}, (True, False)),
        ("av1", {}, (False, False)),
        ("av1", {"chroma_sample_location": "left"}, (False, True)),
        ("av1", {"chroma_sample_location": "topleft"}, (True, True)),
    ],
)
def test_stated_chroma_siting_is_read(tmp_path, codec, options, expected):
    path = written(tmp_path, size=(100, 132), codec=codec, options=options)
    setup = read_track(open_folder(path.parent), path.name, path.stat().st_size).setup
    assert cosited_axes(setup) == expected
    for length in range(len(setup.extradata)):
        assert cosited_axes(setup._replace(extradata=setup.extradata[:length])) in (expected, (False, False))


def test_far_apart_key_frames_are_reported_with_the_fix(long_gop, tmp_path, caplog):
    stream(long_gop)
    (record,) = [record for record in caplog.records if "key frames" in record.getMessage()]
    assert record.levelno == logging.WARNING and "frame_cache=True" in record.getMessage()
    assert 18 <= record.args[1] <= 23  # of 40 frames, the mean one is the 20th
    caplog.clear()
    stream(Toy(tmp_path / "near", codec="h264 plain").folder)
    stream(long_gop, order=BlockOrder())
    stream(long_gop, **way_of("cache", tmp_path))
    assert "key frames" not in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_windows_change_no_sample_of_any_mixture(long_gop, tmp_path, seed):
    rng = np.random.default_rng(seed)
    write_toy(tmp_path, "toy", lengths=(9, 14, 5), image_format="jpeg")
    (tmp_path / "video").symlink_to(long_gop)
    order = BlockOrder(
        shuffle_buffer_size=int(rng.integers(1, 90)), lanes=2 * int(rng.integers(1, 4)), max_gb=(None, 1e-4)[seed % 2]
    )
    options = {
        "offsets": {"primary": [-5, 0, 2]},
        "augment": True,
        "images": ImageOptions(goal="uniform"),
        "seed": seed,
    }
    engine = stream(tmp_path, [("toy", 5.0), ("video", 1.0)], order=order, **options).engine
    positions = (1 + 2 * (int(rng.integers(10**6)) + np.arange(120))).reshape(-1, 6)
    for own, batch in zip(positions, engine.batches(positions, world_size=2, threads=3), strict=True):
        assert all(map(np.array_equal, batch.images, engine.load(own).images))
