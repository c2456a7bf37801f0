import itertools

import numpy as np
import pytest

from oxe_loader.config.images import ImageOptions
from oxe_loader.errors import ConfigError
from oxe_loader.images import Renderer, encode_image, look_up
from oxe_loader.images import kernel as kernels
from oxe_loader.images.patches import Patches
from tests.images.images import draw, noise, saved, scene

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DTYPES = ["float32", "float16", "bfloat16"]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_floats_are_the_uint8_image_converted(kernel, dtype, channels_last):
    jpeg = encode_image(scene(40, 90), "jpeg")
    images = [jpeg, jpeg, None, b"junk", b"junk", saved(scene(50, 20), "BMP"), noise(37, 41), saved(scene(9, 9), "PNG")]
    rows, shape = draw(4).repeat(2, axis=0), (8, 37, 41, 3) if channels_last else (8, 3, 37, 41)
    rows[4] = rows[3]
    options = ImageOptions(dtype=dtype, mean=MEAN, std=STD, channels_last=channels_last, fit="letterbox")
    levels, memory = np.empty(shape, np.uint8), np.full((10, *shape[1:]), 77, options.numpy_dtype)
    failures = Renderer((37, 41), fit="letterbox", channels_first=not channels_last).render(images, levels, rows)
    assert Renderer.of((37, 41), options).render(images, memory[1:-1], rows) == failures and list(failures) == [3, 4]
    mean, std = np.float32([MEAN, STD]).reshape((2, 3) if channels_last else (2, 3, 1, 1))
    expected = ((levels.astype(np.float32) / 255 - mean) / std).astype(options.numpy_dtype)
    assert memory[1:-1].tobytes() == expected.tobytes() and (memory[[0, -1]] == 77).all()


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("size", [(1, 1), (5, 7), (33, 65)])
def test_look_up_between_any_layouts(kernel, dtype, size):
    images = np.stack([noise(*size, seed=seed) for seed in range(3)])
    table = np.random.default_rng(0).integers(-999, 999, (6, 256)).astype(dtype)
    expected = np.stack([table[row][images[..., row % 3]] for row in range(6)], axis=1)
    for given, last in (images, True), (images.transpose(0, 3, 1, 2), False):
        assert np.array_equal(look_up(given, table, channels_last=last, out_channels_last=False), expected)
        found = look_up(given, table[:3], channels_last=last, out_channels_last=True)
        assert np.array_equal(found, expected[:, :3].transpose(0, 2, 3, 1))
        for start in range(3):  # any alignment, and nothing beyond the end
            memory = np.full(expected.size + 4, 77, dtype)
            out = memory[start : start + expected.size].reshape(expected.shape)
            look_up(given, table, out, channels_last=last, out_channels_last=False)
            assert np.array_equal(out, expected) and (np.delete(memory, range(start, start + out.size)) == 77).all()


@pytest.mark.parametrize("shape", [(14, 2, 2), (16, 2, 2), (1, 1, 1), (7, 3, 1), (8, 1, 3), (17, 1, 2)])
def test_look_up_into_patches(kernel, shape):
    (patch, merge, frames), side = shape, shape[0] * shape[1]
    images = np.stack([noise(2 * side, 3 * side, seed=seed) for seed in range(2)]).transpose(0, 3, 1, 2)
    table = np.random.default_rng(0).random((3, 256), np.float32)
    corners = itertools.product(
        range(2), range(0, 2 * side, side), range(0, 3 * side, side), *[range(0, side, patch)] * 2
    )
    expected = np.array(
        [
            [
                [table[c][images[n, c, top + y : top + y + patch, left + x : left + x + patch]]] * frames
                for c in range(3)
            ]
            for n, top, left, y, x in corners
        ]
    ).ravel()
    memory = np.full(expected.size + 2, 77, np.float32)
    Patches(patch, merge, frames).look_up(images, table, memory[1:-1])
    assert np.array_equal(memory, [77, *expected, 77])


@pytest.mark.skipif(not kernels.native, reason="the C kernel is not built")
@pytest.mark.parametrize(
    ("table", "images", "outs", "shape"),
    [
        (3071, (1, 3, 4, 4), 192, (2, 2, 1)),
        (3072, (3, 4, 4), 192, (2, 2, 1)),
        (3072, (1, 3, 4, 6), 288, (2, 2, 1)),
        (3072, (1, 3, 4, 4), 192, (2, 2, 2)),
        (3072, (1, 3, 4, 4), 192, (0, 2, 1)),
        (3072, (1, 3, 4, 4), 0, (2, 2, 0)),
    ],
)
def test_the_native_patches_check_sizes_themselves(table, images, outs, shape):
    arrays = bytes(table), np.zeros(images, np.uint8), bytearray(outs)
    with pytest.raises(ValueError):
        kernels.native.look_up_patches("portable", kernels.scratch.workspace, *arrays, *shape)


def test_look_up_refuses_what_does_not_fit():
    images, table = np.zeros((2, 3, 4, 4), np.uint8), np.zeros((3, 256), np.float32)
    for arguments in [
        (images[:, :2], table),
        (images.astype(np.int8), table),
        (images, table[:2]),
        (images, table.astype(np.float64)),
        (images, table, np.zeros((2, 3, 4, 4), np.float16)),
        (images, table, np.zeros((2, 3, 4, 8), np.float32)[..., ::2]),
    ]:
        with pytest.raises(ConfigError):
            look_up(*arguments)


@pytest.mark.skipif(not kernels.native, reason="the C kernel is not built")
@pytest.mark.parametrize(
    ("table", "item_size", "images", "outs", "pixels"),
    [(3072, 4, 12, 47, 4), (3072, 4, 12, 48, 5), (3072, 4, 12, 48, 0), (3071, 4, 12, 48, 4), (768, 1, 12, 12, 4)],
)
def test_the_native_look_up_checks_sizes_itself(table, item_size, images, outs, pixels):
    with pytest.raises(ValueError):
        kernels.native.look_up("portable", bytes(table), item_size, bytes(images), bytearray(outs), pixels, True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float64"}, "dtype must be one of"),
        ({"mean": 0.5}, "need images of floats"),
        ({"dtype": "float32", "mean": (123.7, 116.3, 103.5)}, "grey levels"),
        ({"dtype": "float32", "std": 0}, "std must be"),
        ({"dtype": "float32", "std": (1, 1)}, "one number or three"),
        ({"dtype": "float32", "mean": float("nan")}, "mean must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        ImageOptions(**options)


def test_options_take_numpy_s_types():
    expected = ImageOptions(dtype="float16", mean=(0.5,) * 3)
    assert (
        ImageOptions(dtype=np.float16, mean=0.5) == ImageOptions(dtype=np.dtype("f2"), mean=np.full(3, 0.5)) == expected
    )
