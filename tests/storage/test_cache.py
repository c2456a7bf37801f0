import errno
import multiprocessing
import random
import shutil

import pytest

from oxe_loader.storage import Storage, open_folder, range_cache
from oxe_loader.storage.folder import FileStat, Range
from oxe_loader.storage.range_cache import RangeCache
from tests.storage.conftest import CONTENT

RANGES = [Range("file", 10_000 * n, 9000) for n in range(20)]
EXPECTED = [CONTENT[offset : offset + length] for _, offset, length in RANGES]


def read(web, cache, **options):
    """The answers that a new process would get, and how many ranges it fetched."""
    web.log.clear()
    answers = open_folder(f"{web.url}/data", Storage(cache_dir=cache)).start_reading(RANGES, **options).result()
    return answers, len({headers["Range"] for _, headers in web.log} - {"bytes=0-0"})


def entries(cache):
    return sorted(path for path in cache.glob("*/*/*") if path.name != "tally")


def test_a_second_reader_fetches_nothing_unless_the_file_changed(web, tmp_path):
    assert read(web, tmp_path) == (EXPECTED, 20)
    assert read(web, tmp_path) == (EXPECTED, 0)
    assert read(web, tmp_path, fresh=True) == (EXPECTED, 20)
    web.files["/data/file"] = bytes(len(CONTENT))
    assert read(web, tmp_path) == ([bytes(9000)] * 20, 20)


def test_fresh_replaces_what_arrived_damaged(web, tmp_path):
    folder = open_folder(f"{web.url}/data", Storage(cache_dir=tmp_path))
    folder.stat(["file"])
    web.script = [lambda r: r.reply(206, bytes(9000), {"Content-Range": "bytes 0-8999/300000"})]
    assert folder.start_reading(RANGES[:1]).result() == [bytes(9000)]
    assert folder.start_reading(RANGES[:1], fresh=True).result() == EXPECTED[:1]
    assert read(web, tmp_path) == (EXPECTED, 19)


def test_damage_and_deletion_cost_only_a_fetch(web, tmp_path):
    read(web, tmp_path)
    flipped, cut, longer, misplaced, other, *_ = entries(tmp_path)
    content = flipped.read_bytes()
    flipped.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    cut.write_bytes(b"")
    longer.write_bytes(longer.read_bytes() + b"x")
    shutil.copy(other, misplaced)
    assert read(web, tmp_path) == (EXPECTED, 4)
    assert read(web, tmp_path) == (EXPECTED, 0)
    shutil.rmtree(tmp_path)
    assert read(web, tmp_path) == (EXPECTED, 20)
    assert read(web, tmp_path) == (EXPECTED, 0)


def test_a_full_disk_is_logged_once(web, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(range_cache.os, "replace", full)
    assert read(web, tmp_path) == read(web, tmp_path) == (EXPECTED, 20)
    assert caplog.text.count("No space left") == 1 and not entries(tmp_path)


def test_a_file_in_place_of_the_folder(web, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert read(web, tmp_path / "cache") == (EXPECTED, 20) and "cannot be written" in caplog.text


def test_files_without_a_stamp_are_not_kept(web, tmp_path, caplog):
    web.behaviour = lambda r: r.reply(200, CONTENT)
    assert read(web, tmp_path)[0] == EXPECTED and not entries(tmp_path) and "no ETag" in caplog.text


def key(number):
    return RangeCache.key("url", FileStat(1, "stamp"), number, 1)


def test_the_oldest_go_first_and_a_smaller_cap_is_obeyed(tmp_path):
    (tmp_path / "mine").write_text("not the cache's")
    for capacity, numbers in ((2**22, range(600)), (2**20, range(600, 800))):
        cache = RangeCache(tmp_path, capacity)
        for number in numbers:
            cache.put(key(number), CONTENT[:8000])
        kept = [number for number in range(800) if cache.get(key(number), 8000)]
        assert kept == list(range(kept[0], numbers.stop))
        assert 0.8 * capacity < len(kept) * 8192 <= capacity
    cache.put(key(0), CONTENT)  # more than a generation holds
    assert cache.get(key(0), len(CONTENT)) is None and (tmp_path / "mine").exists()


def churn(folder, seed):
    cache, rng, hits = RangeCache(folder, 2**20), random.Random(seed), 0
    for turn in range(600):
        number = rng.randrange(200)
        found = cache.get(key(number), 8000)
        assert found in (None, CONTENT[number:][:8000])
        hits += found is not None
        if found is None:
            cache.put(key(number), CONTENT[number:][:8000])
        if turn == 100:
            shutil.rmtree(folder, ignore_errors=True)
    assert hits and not any(str(folder) in root for root in range_cache._unwritable)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_share_it(tmp_path):
    workers = [multiprocessing.get_context("fork").Process(target=churn, args=(tmp_path, seed)) for seed in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert sum(path.stat().st_size for path in entries(tmp_path)) <= 2**20 + 4 * 8192
