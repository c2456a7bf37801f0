"""Photographic footage: a camera drifting over a collage, with sensor noise.

The photographs ship with scikit-image: `astronaut` (NASA, public domain), `coffee` (Rachel Michetti, CC0) and
`chelsea` (Stefan van der Walt, CC0). Rendered scenes would flatter every decoder, since they compress far better.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

TILE = 512
NOISE_LEVELS = 1.5  # standard deviation, in grey levels


@cache
def _collage() -> Image.Image:
    package = find_spec("skimage")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("The corpora are cut from scikit-image's photographs: pip install '.[bench]'")
    collage = Image.new("RGB", (3 * TILE, 2 * TILE))
    for place, name in enumerate(["astronaut", "coffee", "chelsea", "coffee", "chelsea", "astronaut"]):
        with Image.open(Path(package.origin).parent / "data" / f"{name}.png") as photo:
            tile = ImageOps.fit(photo.convert("RGB"), (TILE, TILE), Image.Resampling.LANCZOS)
        row, column = divmod(place, 3)
        collage.paste(ImageOps.mirror(tile) if row else tile, (column * TILE, row * TILE))
    return collage


def clip(seed: int, frames: int, height: int, width: int) -> Iterator[np.ndarray]:
    """Consecutive uint8 (height, width, 3) frames. The seed picks the path, the zoom and the noise."""
    rng = np.random.default_rng(seed)
    collage = _collage()
    view = np.array([width, height]) * rng.uniform(1.15, 1.5)
    room = np.array(collage.size) - view
    phase, speed = rng.uniform(0, 2 * np.pi, 2), rng.uniform(2, 6, 2) / room
    noise = rng.normal(0, NOISE_LEVELS, (height + 64, width + 64, 1)).round().astype(np.int16)
    for frame in range(frames):
        left, top = room * (0.5 + 0.499 * np.sin(phase + speed * frame))
        box = (left, top, left + view[0], top + view[1])
        pixels = np.asarray(collage.resize((width, height), Image.Resampling.BICUBIC, box=box))
        y, x = rng.integers(64, size=2)
        yield (pixels + noise[y : y + height, x : x + width]).clip(0, 255).astype(np.uint8)


def encode(pixels: np.ndarray, encoding: str) -> bytes:
    """A "jpeg" or "png" file, with the settings that TFDS writes by default."""
    options = {"quality": 95, "subsampling": "4:2:0"} if encoding == "jpeg" else {}
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, encoding, **options)
    return file.getvalue()
