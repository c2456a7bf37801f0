"""An atheris target for the decoders and the C kernel; .ci/sanitize runs it. The first argument is a corpus folder."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["oxe_loader"]):
    from oxe_loader.config import limits
    from oxe_loader.errors import DataError
    from oxe_loader.images import Augmentation, Renderer, decode_color, decode_depth, image_size_of, kernel
    from oxe_loader.images.planes import Planes, color_matrix, resize_planes

from tests.images.images import noise, png_file, png_of, saved
from tests.images.jpegs import SAMPLINGS, is_decoded_alike
from tests.images.test_codecs import FILES

WIDEST = Augmentation((0.001, 1), (0.001, 1000), 1, (0, 4), (0, 4), 0.5)
LEVELS = np.tile(np.arange(256), (3, 1))
TABLES = [None, None, LEVELS.astype(np.float32), LEVELS.astype(np.float16)]
OPTIONS = 16  # bytes before the file


def each_kernel():
    for name in kernel.kernel_names()[1:]:
        os.environ["OXE_LOADER_KERNEL"] = name
        kernel.kernel_name.cache_clear()
        yield


def resize_on_every_kernel(content, height, width, options):
    y, u, v = (np.resize(content[n:], (height * scale, width * scale)).copy() for n, scale in enumerate((2, 1, 1)))
    planes = Planes(y, u, v, color_matrix(0.2126, 0.0722, options[2] & 1), (options[2] & 2, options[2] & 4))
    size = 1 + options[0] % 70, 1 + options[1] % 70
    assert len({resize_planes(planes, size).tobytes() for _ in each_kernel()}) == 1


def render_on_every_kernel(image, options):
    """All instruction sets must agree, on failures too."""
    height, width, switches = 1 + options[0] % 70, 1 + options[1] % 70, [options[2] >> bit & 1 for bit in range(5)]
    renderer = Renderer(
        (height, width),
        fit="letterbox" if switches[0] else "stretch",
        channels_first=switches[1],
        scaled_decode=switches[2],
        table=TABLES[options[2] >> 5 & 3],
    )
    parameters = WIDEST.parameters(np.array([list(options[8:])]) / 255) if switches[3] else None
    results = set()
    for _ in each_kernel():
        outs = np.empty((1, 3, height, width) if switches[1] else (1, height, width, 3), renderer.dtype)
        failures = renderer.render([image], outs, parameters, np.array(switches[4:], bool))
        assert not (failures and outs.any())
        results.add((outs.tobytes(), len(failures)))
    assert len(results) == 1
    return failures


def one_input(data):
    options, file = data[:OPTIONS].ljust(OPTIONS, b"\0"), data[OPTIONS:]
    exact = np.frombuffer(file, np.uint8).copy()  # no spare byte after it, unlike `bytes`
    if options[3] % 4 == 0:
        render_on_every_kernel(exact, options)
        for read in image_size_of, decode_color, decode_depth:
            with contextlib.suppress(DataError):
                read(exact)
        for _ in each_kernel():
            is_decoded_alike(file)
        return
    # Checksums would stop nearly every mutation, so the other inputs become the content of a sound image.
    height, width, channels = 1 + options[4] % 70, 1 + options[5], 1 + options[6] % 4
    if options[7] % 8 == 0:
        height, width = width * 2, height
    if options[3] % 4 == 1:
        resize_on_every_kernel(exact, height, width, options)
        image = np.resize(exact, (height, width, 3))
    else:
        lines = np.resize(exact, (height, 1 + width * channels))
        lines[:, 0] %= 5
        image = png_file(lines.tobytes(), height, width, channels)
    assert not render_on_every_kernel(image, options)


def main():
    assert kernel.native is not None, "the C kernel is not built"
    limits.MAX_IMAGE_PIXELS = 1 << 20  # keeps each run short
    warnings.simplefilter("ignore")
    depths = [png_of(noise(5, 7, 1, dtype=np.uint16)), saved(np.ones((5, 7), np.float32), "TIFF")]
    jpegs = [saved(noise(9, 17), "JPEG", quality=98, subsampling=one, optimize=True) for one in SAMPLINGS]
    for number, file in enumerate([*FILES.values(), *depths, *jpegs]):
        for mode in range(3):
            options = bytearray(np.random.default_rng([number, mode]).bytes(OPTIONS))
            options[3] = mode
            Path(sys.argv[1], f"seed-{number}-{mode}").write_bytes(options + file)
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
