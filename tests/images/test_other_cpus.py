"""Kernels that this CPU may lack: AVX2 and AVX-512 through SIMDe, and the portable one on aarch64 under QEMU."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import oxe_loader.images
from oxe_loader.images import decode_color, kernel_name, reference
from oxe_loader.images.planes import Matrix, Planes, resize_planes
from tests.images.images import ODD_SIZES, difference, draw, filtered_lines, noise, render, saved
from tests.images.jpegs import SAMPLINGS

pytestmark = pytest.mark.slow

CSRC = Path(oxe_loader.images.__file__).parent / "csrc"


def build(folder, compiler, *flags):
    without_python = [path for path in CSRC.glob("*.c") if path.name not in ("module.c", "batch.c")]
    sources = [Path(__file__).with_name("driver.c"), *without_python]
    subprocess.run([compiler, *flags, f"-I{CSRC}", *sources, "-lm", "-o", folder / "driver"], check=True)
    return folder / "driver"


def check_planes(image, size, squares):
    rows, (height, width) = np.ascontiguousarray(image).reshape(len(image), -1), (side // 2 for side in image.shape[:2])
    chroma, matrix = rows[:height, :width], Matrix(16, 9539, 13075, -3209, -6660, 16525)
    expected = resize_planes(Planes(rows[: 2 * height, : 2 * width], chroma, chroma, matrix, (False, True)), size)
    levels = np.sqrt(squares).transpose(1, 2, 0) - (0, 256, 512)
    assert np.abs(levels - expected).max() <= (2 if kernel_name() == "numpy" else 0)


def check(*command):
    for seed, (stored, size) in enumerate([*ODD_SIZES, ((2160, 3840), (224, 224))]):
        channels = 1 if stored[0] > 2000 else (3, 1, 3, 4, 3, 2)[seed % 6]
        values, rows = noise(*stored, channels, low=60, high=196), draw(3, seed=seed)
        image = values[:, :, [0, 0, 0] if channels < 3 else [0, 1, 2]]
        lines = filtered_lines(values, (4, 3, 2, 1, 0, 4, 4))
        cases = [struct.pack("6i8f", *values.shape, *size, place > 0, *row) + lines for place, row in enumerate(rows)]
        output = subprocess.run(command, input=b"".join(cases), stdout=subprocess.PIPE, check=True).stdout
        if min(stored) > 1:
            first = 3 * size[0] * size[1]
            check_planes(image, size, np.frombuffer(output[first : 5 * first], np.uint32).reshape(3, *size))
            output = output[:first] + output[5 * first :]
        outs = np.frombuffer(output, np.uint8).reshape(3, 3, *size).transpose(0, 2, 3, 1)
        resized = reference.resize(image, size)
        assert difference(outs[0], resized).max() <= 1
        assert difference(outs[1:], np.stack([reference.augment(resized, row) for row in rows[1:]])).max() <= 3
        if kernel_name() != "numpy":
            assert np.array_equal(outs[:1], render([image], size))
            assert np.array_equal(outs[1:], render([image] * 2, size, rows[1:]))


def check_jpegs(*command):
    sizes = (1, 8), (17, 33), (40, 64), (31, 65), (50, 200)
    files = [saved(noise(*size), "JPEG", quality=95, subsampling=one) for size in sizes for one in SAMPLINGS]
    cases = b"".join(struct.pack("I", len(file)) + file for file in files)
    output = subprocess.run([*command, "jpeg"], input=cases, stdout=subprocess.PIPE, check=True).stdout
    assert output == b"".join(decode_color(file).transpose(2, 0, 1).tobytes() for file in files)


def test_emulated_avx2_and_avx512(tmp_path):
    if not (shutil.which("gcc") and Path("/usr/include/simde/x86/avx512.h").exists()):
        pytest.skip("needs Debian's gcc and libsimde-dev")
    sanitizers = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DEXACT_BUFFERS"
    driver = build(tmp_path, "gcc", "-O1", "-DEMULATE_X86", "-Wno-psabi", *sanitizers)
    for name in "avx2", "avx512":
        check(driver, name)
        check_jpegs(driver, name)


def test_aarch64(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    check("qemu-aarch64", build(tmp_path, "aarch64-linux-gnu-gcc", "-O3", "-Wall", "-Werror", "-static"), "portable")
