import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from oxe_loader.errors import ConfigError, DataError, StorageError
from oxe_loader.storage import Storage, open_folder
from oxe_loader.storage.folder import Range


def test_ways_to_name_a_folder(tmp_path, monkeypatch):
    home = tmp_path / "my data"
    home.mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for location in (home, f"{home}/", "~/my data", "my data", home.as_uri(), f"file://{home}"):
        assert open_folder(location).url == str(home)
    assert open_folder(Path("http://127.0.0.1:9/a")).url == "http://127.0.0.1:9/a"


@pytest.mark.parametrize("location", [None, 3, "", "a\0", "s4://a", "s3://", "http://", "http://a:b", "zip::s3://a"])
def test_bad_locations(location):
    with pytest.raises(ConfigError):
        open_folder(location)


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 0},
        {"timeout": float("nan")},
        {"retries": -1},
        {"concurrency": 1.5},
        {"cache_bytes": 10},
        {"cache_dir": "s3://a"},
        {"options": "anon"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Storage(**options)


def test_the_stamp_survives_a_move_of_the_folder_but_not_a_rewrite(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/file").write_bytes(b"old")
    before = open_folder(tmp_path / "a").stat(["file"])
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert open_folder(moved).stat(["file"]) == before
    os.utime(moved / "file", ns=(1, 1))
    assert open_folder(moved).stat(["file"]) != before


@pytest.mark.parametrize("how", ["stat", "fresh", "reopen"])
def test_a_replaced_file_is_seen(tmp_path, how):
    (tmp_path / "file").write_bytes(b"old")
    folder = open_folder(tmp_path)
    assert folder.read("file", 0, 3) == b"old"
    (tmp_path / "next").write_bytes(b"new")
    (tmp_path / "next").replace(tmp_path / "file")
    if how == "stat":
        folder.stat(["file"])
    folder = open_folder(tmp_path) if how == "reopen" else folder
    assert folder.start_reading([Range("file", 0, 3)], fresh=how == "fresh").result() == [b"new"]


def test_reads_wait_for_the_caller(tmp_path):
    pending = open_folder(tmp_path).start_reading([Range("file", 0, 4)])
    (tmp_path / "file").write_bytes(b"late")
    assert pending.result() == [b"late"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [(os.mkdir, "a directory"), (os.mkfifo, "a pipe"), (lambda p: p.symlink_to("gone"), "link to gone")],
)
def test_what_stands_in_place_of_a_file_is_named(tmp_path, caplog, make, cause):
    make(tmp_path / "shard")
    folder = open_folder(tmp_path)
    assert folder.stat(["shard"]) == [None] and cause in caplog.text
    for action in (folder.open, folder.read_all, lambda name: folder.read(name, 0, 1)):
        with pytest.raises(DataError, match=cause):
            action("shard")


def test_links_are_followed(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/blob").write_bytes(b"abc")
    (tmp_path / "folder").symlink_to("real")
    (tmp_path / "file").symlink_to("real/blob")
    folder = open_folder(tmp_path)
    assert folder.listing() == (["folder", "real"], ["file"])
    assert folder.read("file", 0, 3) == folder.child("folder").read_all("blob") == b"abc"


def test_denied_access_is_named(tmp_path, monkeypatch):
    def deny(*_):  # no mode keeps root out
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="shard: permission denied"):
        patch.setattr(os, "open", deny)
        open_folder(tmp_path).start_reading([Range("shard", 0, 1)]).result()


def test_threads_read_2000_files_under_a_low_limit(tmp_path):
    for number in range(2000):
        (tmp_path / str(number)).write_text(f"{number:04}")
    script = """
import os, random, resource, sys
from concurrent.futures import ThreadPoolExecutor
from oxe_loader.storage import open_folder
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
sys.setswitchinterval(1e-5)
folders = [open_folder(sys.argv[1]) for _ in range(30)]
def work(seed):
    rng = random.Random(seed)
    for number in rng.sample(range(2000), 2000):
        assert rng.choice(folders).read(str(number), 0, 4) == b"%04d" % number
list(ThreadPoolExecutor(8).map(work, range(8)))
assert len(os.listdir("/dev/fd")) < 80
assert not {"fsspec", "numpy", "ssl"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
