"""The C reader and its Python twin against slices of bytes and the crc32c package."""

import os

import numpy as np
import pytest
from crc32c import crc32c

from oxe_loader.index import reading


@pytest.fixture(params=["C", "Python"])
def read(request):
    if request.param == "Python":
        return reading.read_each
    return pytest.importorskip("oxe_loader.index._native", exc_type=ImportError).read_many


@pytest.mark.parametrize("seed", range(9))
def test_each_run_is_its_bytes_or_none(tmp_path, read, seed):
    rng = np.random.default_rng(seed)
    contents = [rng.bytes(20_000) for _ in range(2)]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    locators, offset, file = [], 0, 0
    for _ in range(100):  # mostly neighbours: touching, overlapping, and on both sides of the widest gap
        if rng.random() < 0.03 * (seed % 3):
            offset, file = int(rng.integers(10_000)), 1 - file
        offset = max(0, offset + int(rng.choice([0, 3, 64, 65, -5][: 3 + seed % 3])))
        length = int(rng.integers(70))
        locators.append(
            (offset, 0, length, crc32c(contents[file][offset : offset + length]) ^ (rng.random() < 0.1), file)
        )
        offset += length
    runs = [contents[file][offset : offset + length] for offset, _, length, _, file in locators]
    expected = [run if run and crc32c(run) == locator[3] else None for run, locator in zip(runs, locators, strict=True)]
    with (tmp_path / "0").open("rb") as first, (tmp_path / "1").open("rb") as second:
        reads = tuple(((first, second)[file].fileno(), at, length, crc) for at, _, length, crc, file in locators)
        assert read(reads, True) == expected
        assert read(reads, False) == [run or None for run in runs]
        paths, open_files = [os.fsencode(tmp_path / name) for name in "01"], len(os.listdir("/dev/fd"))
        for files in paths, (first.fileno(), paths[1]):
            assert (
                read(tuple((files[file], at, length, crc) for at, _, length, crc, file in locators), True) == expected
            )
        assert len(os.listdir("/dev/fd")) == open_files


@pytest.mark.parametrize("length", [12_287, 12_288, 12_289, 150_528])
def test_every_part_of_a_long_run_counts(tmp_path, read, length):
    content = np.random.default_rng(0).bytes(length)
    with (tmp_path / "file").open("w+b", buffering=0) as file:
        for place in [*range(0, length, 4001), length - 1, None]:
            damaged = bytearray(content)
            if place is not None:
                damaged[place] ^= 1
            os.pwrite(file.fileno(), damaged, 0)
            assert read(((file.fileno(), 0, length, crc32c(content)),), True) == [content if place is None else None]


def test_impossible_runs_are_none_and_bad_arguments_raise(tmp_path, read):
    (tmp_path / "file").write_bytes(b"abc")
    descriptor = os.open(tmp_path / "file", os.O_RDONLY)
    for offset, length in (1, 3), (9, 1), (2**64 - 1, 2), (0, 2**32 - 1):
        assert read(((descriptor, offset, length, 0),), False) == [None]
    os.close(descriptor)
    assert read(((-1, 0, 3, crc32c(b"abc")),), True) == [None]
    os.mkfifo(tmp_path / "pipe")
    for name in "absent", "pipe", ".":
        assert read(((os.fsencode(tmp_path / name), 0, 3, 0),), False) == [None]
    for wrong in None, (3, 0, 3), ("3", 0, 3, 0), (b"a\0b", 0, 3, 0):
        with pytest.raises((ValueError, TypeError)):
            read((wrong,), True)
