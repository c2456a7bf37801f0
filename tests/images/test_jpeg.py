"""The kernels' own JPEG decoder must give libjpeg-turbo's bytes, or leave the file to it."""

import itertools

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from oxe_loader.errors import DataError
from oxe_loader.images import Renderer, decode_color
from oxe_loader.images import kernel as kernels
from tests.images import jpegs
from tests.images.images import draw, noise, render, saved, scene, try_render
from tests.images.jpegs import SAMPLINGS, decoded_by_kernel

IMAGE = scene(40, 56)
PLAIN = saved(IMAGE, "JPEG", quality=90)


@pytest.fixture(params=[name for name in kernels.kernel_names() if name in kernels.WITH_JPEG_DECODER])
def decoder(request, use_kernel):
    use_kernel(request.param)
    return request.param


def assert_taken_and_equal(file):
    expected = decode_color(file)
    found = decoded_by_kernel(file, expected.shape[:2])
    assert found is not None, "the kernel left it to the library"
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_remainder_of_height_and_width(decoder, sampling):
    sizes = [*itertools.product(range(1, 20), (8, 9, 15, 16, 17)), *((17, width) for width in range(8, 140))]
    for size in [*sizes, (256, 256), (480, 640), (9, 2000), (2000, 9)]:
        assert_taken_and_equal(saved(noise(*size), "JPEG", quality=85, subsampling=sampling))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_quality(decoder, sampling, optimize):
    """At the top, blocks end on their last coefficient and codes are long. Optimised files each have their own."""
    for quality in range(1, 101):
        for image in scene(33, 70, quality), noise(24, 40, seed=quality), noise(16, 24, high=2, seed=quality) * 255:
            assert_taken_and_equal(saved(image, "JPEG", quality=quality, subsampling=sampling, optimize=optimize))


def test_every_colour(decoder):
    """Flat blocks at the best quality keep each pair of Cb and Cr, under several levels of luma."""
    blue, red = np.mgrid[0:256, 0:256].astype(np.uint8)
    for seed in range(2):
        colors = np.stack([noise(256, 256, 1, seed=seed)[:, :, 0], blue, red], axis=2).repeat(8, 0).repeat(8, 1)
        image = Image.merge("YCbCr", [Image.fromarray(colors[:, :, c]) for c in range(3)])
        assert_taken_and_equal(saved(image, "JPEG", quality=100, subsampling="4:4:4"))


def test_every_quantizer_and_overflow(decoder):
    """Other quantizers under the same codes make coefficients that no encoder writes."""
    for file, step in itertools.product((PLAIN, saved(noise(16, 32), "JPEG", quality=100)), range(256)):
        assert_taken_and_equal(jpegs.with_quantizers(file, np.full(64, step)))
        assert_taken_and_equal(jpegs.with_quantizers(file, np.random.default_rng(step).integers(0, 256, 64)))


def test_what_tensorflow_writes(decoder):
    tf = pytest.importorskip("tensorflow")
    for options in {}, {"chroma_downsampling": False}, {"optimize_size": True}, {"xmp_metadata": "a"}:
        file = tf.io.encode_jpeg(scene(97, 131), **options).numpy()
        assert np.array_equal(decoded_by_kernel(file, (97, 131)), tf.io.decode_jpeg(file).numpy())


@pytest.mark.parametrize("kind", jpegs.HARMLESS)
def test_additions_that_change_nothing(decoder, kind):
    assert_taken_and_equal(jpegs.HARMLESS[kind](PLAIN))


@pytest.mark.parametrize("kind", jpegs.OTHER_KINDS)
def test_other_kinds_go_to_the_library(decoder, kind):
    file = jpegs.OTHER_KINDS[kind](IMAGE)
    expected = decode_color(file)
    assert decoded_by_kernel(file, expected.shape[:2]) is None
    assert np.array_equal(render([file], expected.shape[:2])[0], expected)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_changed_file_is_decoded_alike_or_left(decoder, sampling):
    rng, files = np.random.default_rng(0), []
    file = saved(IMAGE[:20, :36], "JPEG", quality=95, subsampling=sampling, optimize=sampling == "4:2:2")
    for place in range(len(file)):
        files += [file[:place], file[:place] + b"\xff\xd9", file[:place] + file[place + 1 :]]
        for value in {0, 1, 0xFF, file[place] ^ 1, file[place] ^ 0x10, int(rng.integers(256))}:
            files.append(file[:place] + bytes([value]) + file[place + 1 :])
    taken = sum(map(jpegs.is_decoded_alike, files))
    assert len(files) // 10 < taken < len(files) * 9 // 10


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_crop_has_the_bytes_of_the_whole_image_cropped(decoder, sampling):
    """Rows that are not decoded hold the image before, which must not show."""
    rows = np.concatenate([draw(60), [(y, 0, y + 0.02, 1, 0, 1, 1, 0) for y in np.arange(0, 0.98, 0.007)]])
    rows = np.concatenate([rows, [(0.8, 0.9, 0.3, 0.1, 0, 1, 1, 0), (1, 1, 1, 1, 0, 1, 1, 0)]])
    for stored, size in ((101, 150), (101, 150)), ((160, 90), (64, 48)), ((50, 40), (120, 70)):
        files = [saved(noise(*stored, seed=seed), "JPEG", quality=95, subsampling=sampling) for seed in range(3)]
        chosen = np.arange(len(rows)) % 3
        for fit in "stretch", "letterbox":
            found = render([files[one] for one in chosen], size, rows, chosen == 1, fit=fit)
            assert np.array_equal(
                found, render([decode_color(files[one]) for one in chosen], size, rows, chosen == 1, fit=fit)
            )


def test_damage_outside_the_crop_is_still_found(decoder):
    file = saved(noise(128, 64), "JPEG", quality=90)
    top = np.array([(0, 0, 0.2, 1, 0, 1, 1, 0)])
    for damaged in file[:-300] + file[-2:], file[:-300] + bytes(400) + file[-2:]:
        outs, failures = try_render([damaged], (32, 32), top)
        assert not outs.any() and "the JPEG cannot be decoded" in failures[0]


def test_a_damaged_size_sets_no_memory_aside(decoder):
    huge = jpegs.edited(
        PLAIN, lambda found: [(m, b[:1] + b"\x10\0\x10\0" + b[5:] if m == 0xC0 else b) for m, b in found]
    )
    asked = []
    arguments = (huge,), np.zeros((1, 3, 8, 8), np.uint8), None, None, None, (True, False, False, False, 2**26)
    kernels.native.render(decoder, kernels.scratch.workspace, (lambda *given: asked.append(1), None), *arguments)
    assert asked, "the kernel began to decode it"


def test_kept_frames_are_the_librarys(kernel):
    renderer = Renderer((24, 24))
    assert np.array_equal(renderer.decode(PLAIN), simplejpeg.decode_jpeg(PLAIN, fastdct=True))
    assert np.array_equal(renderer.shrink(PLAIN), renderer.shrink(decode_color(PLAIN)))
    assert np.array_equal(Renderer((64, 64)).shrink(PLAIN), decode_color(PLAIN))
    for keep in renderer.decode, renderer.shrink:
        with pytest.raises(DataError, match="the JPEG cannot be decoded"):
            keep(PLAIN[:-200])
