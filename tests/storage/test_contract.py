"""What every kind of folder must do alike."""

import io
import multiprocessing
import pickle
import random
import uuid

import fsspec
import pytest

from oxe_loader.errors import DataError
from oxe_loader.storage import Storage, open_folder
from oxe_loader.storage.folder import Range
from tests.storage.conftest import CONTENT

ODD_NAME = "sub/a b+c%20é#=&.bin"
FILES = {"file": CONTENT, "empty": b"", ODD_NAME: b"odd"} | {f"many/{n:02}": bytes([n]) * n for n in range(20)}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for name, content in FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)
    return root


@pytest.fixture(scope="module")
def published():
    return {}


@pytest.fixture(params=["local", "threads", "http", "cached", "s3", "s3 through s3fs", "memory"])
def folder(request, tree, publish, published, tmp_path):
    kind = request.param
    if kind in ("local", "threads"):
        return open_folder(tree, Storage(concurrency=4 if kind == "threads" else None))
    if kind == "memory":
        url = f"memory://{uuid.uuid4().hex}"
        fsspec.filesystem("memory").pipe({f"{url}/{name}": content for name, content in FILES.items()})
        return open_folder(url)
    service = "s3" if kind.startswith("s3") else "http"
    if service not in published:
        published[service] = publish(service, tree)
    url, options, proxy = published[service]
    proxy.set()
    if kind == "s3 through s3fs":
        options = options | {"client_kwargs": {"verify": False}}
    return open_folder(url, Storage(options=options, cache_dir=tmp_path if kind == "cached" else None))


def test_names(folder):
    listing = folder.listing()
    if folder.url.startswith("http"):
        assert listing is None
    else:
        assert listing == (["many", "sub"], ["empty", "file"])
        assert folder.child("absent").listing() == ([], [])
        assert folder.child("file").listing() == ([], [])
    assert folder.child("sub").child("..").url == folder.url
    assert folder.child("x y").name == "x y"
    assert folder.child("sub").read_all(ODD_NAME.removeprefix("sub/")) == b"odd"


def test_stat_agrees_whether_asked_singly_or_in_bulk(folder):
    names = [*FILES, "absent", "many/absent", "absent/file", "sub", "file"]
    found = folder.stat(names)
    assert [file and file.size for file in found] == [len(FILES[name]) if name in FILES else None for name in names]
    assert all(file.stamp for file in found if file)
    assert folder.stat(["many/00", "many/07"]) == [found[3], found[10]]
    assert folder.exists("empty") and not folder.exists("absent")


def test_ranges(folder):
    rng = random.Random(1)
    ranges = [Range("file", rng.randrange(250_000), rng.randrange(50_000)) for _ in range(20)]
    ranges += [Range("file", 0, len(CONTENT)), Range("file", len(CONTENT) - 1, 1), Range("empty", 0, 0)]
    expected = [FILES[name][offset : offset + length] for name, offset, length in ranges]
    assert folder.start_reading(ranges).result() == expected
    assert folder.start_reading(ranges[:3], fresh=True).result() == expected[:3]
    cancelled = folder.start_reading(ranges[:3])
    cancelled.cancel()
    assert cancelled.result() == expected[:3]
    assert folder.read(ODD_NAME, 1, 2) == b"dd"
    assert (folder.read_all("file"), folder.read_all("empty")) == (CONTENT, b"")


def test_missing_and_short_files_are_data_errors(folder):
    size = len(CONTENT)
    bad = [("absent", 0, 1), ("file", size - 1, 2), ("file", size, 1), ("file", 0, 2**50), ("file", 2**64 - 1, 9)]
    *errors, good = folder.start_reading([Range(*span) for span in [*bad, ("file", 3, 4)]]).result()
    assert good == CONTENT[3:7]
    for (name, _, _), error in zip(bad, errors, strict=True):
        assert isinstance(error, DataError) and folder.describe(name) in str(error)
    for action in (folder.read_all, folder.open):
        with pytest.raises(DataError, match="absent: the file is missing"):
            action("absent")


def test_open_behaves_as_a_file(folder):
    rng, model = random.Random(2), io.BytesIO(CONTENT)
    with folder.open("file") as file:
        assert file.seek(-8, io.SEEK_END) == model.seek(-8, io.SEEK_END)
        for _ in range(25):
            size = rng.choice([0, 1, 12, 5000, 140_000])
            ours, theirs = bytearray(size), bytearray(size)
            assert (file.readinto(ours), ours) == (model.readinto(theirs), theirs)
            assert (file.read(size), file.tell()) == (model.read(size), model.tell())
            if rng.random() < 0.6:
                file.seek(model.seek(rng.randrange(len(CONTENT) + 100)))
        file.seek(5)
        assert file.read() == CONTENT[5:]


def read_and_list(folder, pending=None):
    ranges = [Range("file", 1000 * n, 900) for n in range(30)]
    assert folder.start_reading(ranges).result() == [CONTENT[1000 * n :][:900] for n in range(30)]
    assert folder.read("many/05", 0, 5) == FILES["many/05"]
    assert folder.listing() in (None, (["many", "sub"], ["empty", "file"]))
    assert pending is None or pending.result() == [CONTENT[:9]] * 100


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_used_folder_works_after_fork_and_pickling(folder):
    read_and_list(folder)
    pending = folder.start_reading([Range("file", 0, 9)] * 100)
    child = multiprocessing.get_context("fork").Process(target=read_and_list, args=(folder, pending), daemon=True)
    child.start()
    read_and_list(folder, pending)
    child.join(120)
    assert child.exitcode == 0
    read_and_list(pickle.loads(pickle.dumps(folder)))
