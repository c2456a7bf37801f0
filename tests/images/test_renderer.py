import gc
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simplejpeg

from oxe_loader.errors import ConfigError
from oxe_loader.images import Augmentation, Renderer, codecs, decode_color, encode_image, png
from tests.images.images import difference, draw, png_of, render, saved, scene, try_render

JPEG = encode_image(scene(48, 64), "jpeg")
PROGRESSIVE = saved(scene(48, 64), "JPEG", progressive=True)  # every kernel gives it to the library
PNG = png_of(scene(48, 64, seed=1))


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_mixed_batch_equals_its_images_one_by_one(kernel, channels_first):
    # Several groups, growing buffers, and both decoders.
    large = [saved(scene(200, 100 * n, n), "JPEG", progressive=n > 2) for n in (2, 7, 3, 9, 1)]
    images = [JPEG, None, *large, PNG, b"junk", scene(9, 9), bytearray(JPEG), memoryview(PNG)]
    rows = draw(len(images))
    outs, failures = try_render(images, (20, 30), rows, channels_first=channels_first)
    assert list(failures) == [8] and not outs[[1, 8]].any()
    for place in set(range(len(images))) - {1, 8}:
        assert np.array_equal(outs[place], render([decode_color(images[place])], (20, 30), rows[[place]])[0])


def test_any_kind_of_buffer_is_taken(kernel):
    image, spread = decode_color(JPEG), np.repeat(np.frombuffer(JPEG, np.uint8), 2)
    images = [
        JPEG,
        np.frombuffer(JPEG, np.uint8),
        spread[::2],
        np.asfortranarray(image),
        image[::-1].copy()[::-1],
    ]
    assert (render(images, (48, 64)) == image).all()


def replace_jpeg_decoder(monkeypatch, decode):
    monkeypatch.setattr(simplejpeg, "decode_jpeg", decode)
    monkeypatch.setattr("oxe_loader.images.renderer._DECODERS", (decode, png.new_inflater))


def test_common_images_stay_in_c(native_kernel, monkeypatch):
    grey = encode_image(scene(9, 9)[:, :, 0], "jpeg")
    images = [JPEG, JPEG, PNG, None, grey, PROGRESSIVE, scene(9, 9), memoryview(JPEG), np.frombuffer(PNG, np.uint8)]
    monkeypatch.delattr(codecs, "image_size_of")
    for options in {}, {"fit": "letterbox"}, {"scaled_decode": True}:
        assert render(images, (8, 8), **options).any(axis=(1, 2, 3)).sum() == len(images) - 1


def test_an_interrupt_is_not_taken_for_a_bad_image(kernel, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    replace_jpeg_decoder(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        render([PNG, PROGRESSIVE], (8, 8))


def test_no_reference_or_object_is_leaked(native_kernel):
    images = [bytearray(JPEG), bytearray(PNG), scene(9, 9), bytearray(PNG[:-20]), bytearray(JPEG[:-20])]
    images += [bytearray(PROGRESSIVE), None]
    renderer, outs, rows = Renderer((8, 8)), np.empty((7, 3, 8, 8), np.uint8), draw(7)

    def counts_after(calls):
        for _ in range(calls):
            renderer.render(images, outs, rows)
        gc.collect()
        return [sys.getrefcount(value) for value in (*images[:-1], outs, rows)], sys.getallocatedblocks()

    (references, blocks), (later_references, later_blocks) = counts_after(50), counts_after(1000)
    assert later_references == references and later_blocks < blocks + 500


def test_repeats_are_decoded_once(kernel, monkeypatch):
    calls, decode = [], simplejpeg.decode_jpeg
    replace_jpeg_decoder(monkeypatch, lambda *arguments: calls.append(1) or decode(*arguments))
    rows, flip = draw(2)[[0, 0, 0, 1, 1]], np.array([0, 0, 0, 0, 1], bool)
    outs = render([PROGRESSIVE] * 5, (16, 16), rows, flip)
    assert len(calls) == 3
    assert np.array_equal(outs, render([bytearray(PROGRESSIVE) for _ in rows], (16, 16), rows, flip))


def test_every_repeat_of_a_bad_image_fails(kernel):
    outs, failures = try_render([JPEG, *[JPEG[:-200]] * 3, None], (8, 8))
    assert list(failures) == [1, 2, 3] and len(set(failures.values())) == 1 and not outs[1:].any()


@pytest.mark.parametrize("rows", [None, draw(8)])
def test_flip_comes_before_the_colour_changes(kernel, rows):
    image = scene(30, 40)
    flipped = render([image[:, :, ::-1]] * 8, (21, 22), rows, np.ones(8, bool))
    assert np.array_equal(flipped, render([image] * 8, (21, 22), rows))


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    ("stored", "inner"),
    [((48, 64), np.s_[4:28, :]), ((90, 30), np.s_[:, 11:21]), ((1, 500), np.s_[15:16, :]), ((5, 5), np.s_[:, :])],
)
def test_letterbox_bars_stay_black(kernel, stored, inner, channels_first):
    image, rows = scene(*stored), draw(1)
    rows[:, 4] = 0.2
    (out,) = render([image], (32, 32), rows, fit="letterbox", channels_first=channels_first)
    assert np.array_equal(out[inner], render([image], out[inner].shape[:2], rows)[0])
    out[inner] = 0
    assert not out.any()


def test_without_a_size_images_must_match(kernel):
    outs = np.empty((4, 48, 64, 3), np.uint8)
    other = scene(64, 48)
    failures = Renderer(None, channels_first=False).render([JPEG, PNG, other, saved(other, "JPEG")], outs, None)
    assert failures == dict.fromkeys([2, 3], "the image is 64x48, but the others are 48x64")
    assert np.array_equal(outs[0], decode_color(JPEG)) and np.array_equal(outs[1], scene(48, 64, seed=1))


def test_scaled_decode_is_close_and_only_for_large_jpegs(kernel):
    large = encode_image(scene(240, 320), "jpeg")
    error = difference(render([large], (100, 100), scaled_decode=True), render([large], (100, 100)))
    assert 0 < error.mean() < 1
    others = [encode_image(scene(*size), "jpeg") for size in [(198, 320), (241, 320)]] + [png_of(scene(240, 320))]
    assert np.array_equal(render(others, (100, 100), scaled_decode=True), render(others, (100, 100)))


def test_an_empty_batch(kernel):
    assert render([], (4, 4), draw(0)).shape == (0, 4, 4, 3)


def work(seed):
    return render([JPEG, PNG] * 3, (20 + seed % 7, 24), draw(6, seed=seed)).tobytes()


def test_threads_do_not_disturb_each_other(native_kernel):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(48))) == list(map(work, range(48)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_renders_into_shared_memory():
    context = multiprocessing.get_context("fork")
    renderer = pickle.loads(pickle.dumps(Renderer((16, 16), fit="letterbox", channels_first=False)))
    expected = render([JPEG, PNG], (16, 16), fit="letterbox")
    outs = np.frombuffer(context.RawArray("B", expected.size), np.uint8).reshape(expected.shape)
    child = context.Process(target=renderer.render, args=([JPEG, PNG], outs, None))
    child.start()
    child.join()
    assert child.exitcode == 0 and np.array_equal(outs, expected)


@pytest.mark.parametrize(
    "outs",
    [
        np.zeros((2, 3, 4, 4), np.uint8),
        np.zeros((1, 4, 4, 3), np.uint8),
        np.zeros((1, 3, 4, 5), np.uint8),
        np.zeros((1, 3, 4, 4), np.int8),
        np.zeros((1, 3, 4, 8), np.uint8)[..., ::2],
        np.frombuffer(bytes(48), np.uint8).reshape(1, 3, 4, 4),
        [0],
    ],
)
def test_wrong_outs_are_refused(outs):
    with pytest.raises(ConfigError, match=r"outs must be .* \(1, 3, 4, 4\)"):
        Renderer((4, 4)).render([JPEG], outs, None)


@pytest.mark.parametrize("rows", [draw(2), draw(1)[:, :7], draw(1) * np.nan, draw(1) + 5])
def test_wrong_parameters_are_refused(kernel, rows):
    with pytest.raises(ConfigError, match="parameters"):
        render([JPEG], (4, 4), rows)


@pytest.mark.parametrize("size", [224, (0, 4), (4,), (4.0, 4), (9000, 9000), (1, 70000)])
def test_wrong_sizes_are_refused(size):
    with pytest.raises(ConfigError, match="image"):
        Renderer(size)


def test_a_wrong_fit_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'letterbox'"):
        Renderer((4, 4), fit="letterboxed")


def test_default_augmentation_changes_the_image(kernel):
    plain, changed = render([JPEG], (32, 32)), render([JPEG], (32, 32), draw(1, Augmentation()))
    assert 1 < difference(plain, changed).mean() < 70
