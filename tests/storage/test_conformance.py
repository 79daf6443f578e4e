"""What every storage has to do, and what a snapshot in it has to."""

import pickle
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, flip, noise, records, shard_files
from tests.support.places import READ_ONLY, WRITABLE, Place

DATA = random.Random(0).randbytes(300_000)
FILES = {"big": DATA, "empty": b"", "a/one": b"1", "a/b/two": b"22", "ab/three": b"333", "a.txt": b"text"}


def kinds(*names):
    return [
        name if name in ("local", "memory", "tar") else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]


@pytest.fixture(params=kinds(*WRITABLE, *READ_ONLY))
def place(request):
    return Place(request.param, request)


@pytest.fixture(params=kinds(*WRITABLE))
def writable(request):
    return Place(request.param, request)


def store(storage, name, data):
    file = storage.create(name)
    file.write([data])
    file.finish()


def test_ranges_are_short_only_where_the_file_ends(place):
    storage = place.holding(FILES)
    ranges = [(0, 1), (5, 0), (1000, 70_000), (299_900, 90), (299_990, 10), (299_990, 99), (300_000, 5), (10**6, 5)]
    expected = [DATA[offset : offset + size] for offset, size in ranges]
    for opened in (storage.open("big"), storage.open_listed("big", len(DATA))):
        with opened as file:
            assert file.size() == len(DATA)
            assert [bytes(file.read(*span)) for span in ranges] == expected
            assert list(map(bytes, file.read_many(ranges))) == expected
    with storage.open("empty") as file:
        assert (file.size(), file.read(0, 9)) == (0, b"")


def test_small_files(place):
    storage = place.holding(FILES)
    limits = (1, 2, 3, 64)
    assert [storage.read_small("ab/three", limit) for limit in limits] == [b"3", b"33", b"333", b"333"]
    assert [storage.read_small("big", limit) for limit in limits] == [DATA[:limit] for limit in limits]
    assert storage.read_small("empty", 9) == b""


@pytest.mark.parametrize("name", ["absent", "a/absent", "absent/deeper/still", "big/below", "a"])
def test_what_is_no_file(place, name):
    storage = place.holding(FILES)
    assert (storage.read_small(name, 9), storage.is_file(name)) == (None, False)
    with pytest.raises(sio.IncompleteSnapshotError, match="missing"), storage.open(name) as file:
        file.read(0, 1)


def test_listings(place):
    storage = place.holding(FILES)

    def listed(name):
        return {name: "folder" if entry.is_folder else entry.size for name, entry in storage.list(name).items()}

    assert listed("") == {"big": len(DATA), "empty": 0, "a": "folder", "ab": "folder", "a.txt": 4}
    assert listed("a") == {"one": 1, "b": "folder"}
    assert listed("a/b") == {"two": 2}
    assert listed("absent") == listed("absent/deeper") == listed("big") == listed("bi") == {}
    assert [storage.is_file(name) for name in ("", "empty", "a/b/two")] == [False, True, True]


def test_navigation_and_pickling(place):
    storage = place.holding(FILES)
    for child in (storage.child("a").child("b"), storage.child("a/b"), storage.at(storage.describe("a/b"))):
        assert child.root == storage.describe("a/b")
        assert pickle.loads(pickle.dumps(child)).read_small("two", 9) == b"22"
        parent, name = child.parent()
        assert (parent.root, name, parent.read_small("one", 9)) == (storage.describe("a"), "b", b"1")
    for _ in range(50):
        storage = (storage.parent() or [storage])[0]
    assert storage.parent() is None


def test_threads_get_their_own_bytes(place):
    storage = place.holding(FILES).for_version("1")

    def read(offset):
        with storage.open("big") as file:
            return bytes(file.read(offset, 20_000))

    offsets = range(0, 280_000, 2000)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, offsets)) == [DATA[offset : offset + 20_000] for offset in offsets]


def test_writing_and_removing(writable):
    storage = writable.storage()
    for name, data in FILES.items():
        store(storage, name, data)
    assert {name: storage.read_small(name, 10**6) for name in FILES} == FILES
    for name in ("a/b/two", "a/b/two", "absent/file"):
        storage.remove(name)
    storage.remove_if_empty("a/b"), storage.remove_if_empty("a")
    assert list(storage.list("a")) == ["one"]


def test_no_answer_comes_from_an_old_listing(writable):
    storage = writable.holding({"old": b"1"})
    assert list(storage.list()) == ["old"]
    assert storage.read_small("old", 9) == b"1"

    writable.holding({"old": b"longer", "new": b"2"})
    assert (storage.read_small("new", 9), storage.read_small("old", 9), storage.is_file("new")) == (
        b"2",
        b"longer",
        True,
    )
    assert sorted(storage.list()) == ["new", "old"]


def test_reading_a_snapshot(place, format, tmp_path):
    elements = noise(40, 9000)
    sio.write(place.folder, elements, format=format, block_bytes=30_000, shard_bytes=100_000)
    options = {"storage_options": place.upload().options}
    snap = pickle.loads(pickle.dumps(sio.open(place.url, threads=8, **options)))
    assert_same(snap, elements)
    assert_same([snap[17], *snap[::-7]], [elements[17], *elements[::-7]])
    assert sio.recover(place.url, tmp_path / "copy", **options) == sio.Report([], [], 40, [])
    assert_same(sio.open(tmp_path / "copy"), elements)


@pytest.mark.parametrize("case", ["tf2.21.0-save-five-shards", "tf2.21.0-snapshot-default"])
def test_reading_tensorflows_own_files(place, corpus, case):
    shutil.copytree(corpus / case / "snapshot", place.folder, dirs_exist_ok=True)
    assert_same(sio.open(place.upload().url, storage_options=place.options), sio.open(place.folder))
    assert sio.verify(place.url, storage_options=place.options).ok


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("damage", ["cut", "emptied", "overlong", "flipped", "removed"])
def test_real_damage_is_called_damage(place, format, damage, count):
    sio.write(place.folder, noise(count), format=format)
    (file,) = shard_files(place.folder)
    data = file.read_bytes()
    file.write_bytes({"cut": data[:-1], "emptied": b"", "overlong": data + b"\0"}.get(damage, data))
    if damage == "flipped":
        flip(file, len(data) // 2)
    elif damage == "removed":
        file.unlink()
    kind, message = {
        "cut": (sio.IncompleteSnapshotError, f"ends at offset {len(data) - 1}"),
        "emptied": (sio.IncompleteSnapshotError, "ends at offset 0"),
        "overlong": (sio.CorruptSnapshotError, f"has {len(data) + 1} bytes"),
        "flipped": (sio.CorruptSnapshotError, "is damaged"),
        "removed": (sio.IncompleteSnapshotError, "is missing"),
    }[damage]
    with pytest.raises(kind, match=message):
        list(sio.open(place.upload().url, storage_options=place.options))


def test_writing_a_snapshot(writable, format, monkeypatch):
    monkeypatch.setenv("SNAPSHOT_IO_LOCKS", "off" if writable.kind == "ftp" else "on")
    options = {"storage_options": writable.options}
    with pytest.raises(sio.SnapshotNotFoundError):
        sio.open(writable.url, **options)
    sio.write(writable.url, records(3), format=format, **options)
    with pytest.raises(sio.SnapshotExistsError):
        sio.write(writable.url, records(3), **options)
    snap = sio.write(writable.url, records(20), format=format, mode="overwrite", **options)
    assert [name for name, entry in writable.storage().list().items() if entry.is_folder] == [snap.info.run_id]
    if format == "columnar":
        snap = sio.write(writable.url, records(5, 20), mode="append", **options)
    assert_same(snap, records(25 if format == "columnar" else 20))
    assert sio.verify(writable.url, **options).ok
    with pytest.raises(sio.SnapshotNotFoundError, match="Pass the snapshot's folder"):
        sio.open(f"{writable.url}/{snap.info.run_id}", **options)
