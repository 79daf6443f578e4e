"""The folder of downloads spares requests within its bound. It may be spoilt or removed, and reads stay right."""

import errno
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._storage import download_cache
from snapshot_io._storage.base import FileRange
from snapshot_io._storage.download_cache import CachedFiles, DownloadCache
from tests.support.elements import assert_same, flip, noise, shard_files

KIB, MIB = 2**10, 2**20
DATA = np.random.default_rng(0).bytes(6 * MIB + 1001)
SIZE = len(DATA)
with_sparse_files = pytest.mark.skipif(os.name == "nt", reason="There a copy takes the room of the whole file")
with_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork")


class Store:
    """Every file of it holds DATA."""

    def __init__(self, before_download=lambda: None):
        self.downloads, self.before_download = [], before_download

    def identity(self, name):
        return name

    def download_ranges(self, ranges):
        self.before_download()
        self.downloads += ranges
        return [DATA[one.offset : one.offset + one.size] for one in ranges]

    @property
    def fetched(self):
        return sum(one.size for one in self.downloads)


def opened(folder, store, max_bytes=100 * MIB, stored_bytes=SIZE, version="1"):
    return CachedFiles(store, DownloadCache(folder, max_bytes), version, stored_bytes)


def read(files, spans, in_a_pass=False, name="a"):
    pieces = files.read_ranges([FileRange(name, SIZE, *span) for span in spans], in_a_pass)
    assert list(map(bytes, pieces)) == [DATA[offset : offset + size] for offset, size in spans]


def windows(seed=0, count=8):
    starts = np.random.default_rng(seed).permutation(range(0, SIZE, 50_000))
    return [[(start, min(50_000, SIZE - start)) for start in part.tolist()] for part in np.array_split(starts, count)]


def epoch(*sources, seed=0):
    """Each source is some cached files, and a name."""
    for window in windows(seed):
        for files, name in sources:
            read(files, window, True, name)


def copies(folder):
    return sorted(folder.glob("*.download"))


def room_taken(folder):
    return sum(download_cache._room_taken(file.stat()) for file in folder.iterdir() if not file.name.startswith("."))


def test_the_first_epoch_fetches_each_byte_once_in_long_ranges_and_later_ones_nothing(tmp_path):
    store = Store()
    for seed in (0, 1):
        epoch((opened(tmp_path, store), "a"), seed=seed)
        assert [one[2:] for one in store.downloads] == [(at, min(2 * MIB, SIZE - at)) for at in range(0, SIZE, 2 * MIB)]


def test_a_pass_holds_a_bounded_part_of_its_downloads(tmp_path):
    store, calls = Store(), []
    store.before_download = lambda: calls.append(store.fetched)
    names = "abcdefgh"
    ranges = [FileRange(name, SIZE, offset, 1) for name in names for offset in range(0, SIZE, MIB)]
    opened(tmp_path, store).read_ranges(ranges, True)
    assert store.fetched == len(names) * SIZE
    assert 8 * MIB < max(np.diff([*calls, store.fetched])) <= 16 * MIB


def test_a_take_fetches_about_what_it_needs_and_only_once(tmp_path):
    store, spans = Store(), [(offset, 30_000) for offset in range(1234, SIZE - 30_000, 500_000)]
    for _ in range(2):
        read(opened(tmp_path, store), spans)
        assert 30_000 * len(spans) <= store.fetched < (30_000 + 8 * KIB) * len(spans)


@pytest.mark.parametrize("in_a_pass", [False, True])
@pytest.mark.parametrize("max_bytes", [1, MIB, 100 * MIB])
def test_ranges_of_every_kind(tmp_path, in_a_pass, max_bytes):
    spans = [
        (SIZE - 1, 1),
        (0, 0),
        (4096, 4096),
        (5000, 9),
        (5000, 9),
        (4095, 2),
        (SIZE, 0),
        (2 * MIB - 1, MIB),
        (7, 0),
    ]
    for _ in range(2):
        read(opened(tmp_path, Store(), max_bytes, stored_bytes=0), spans, in_a_pass)


def test_there_is_a_local_path_once_a_file_is_whole(tmp_path):
    files = opened(tmp_path, Store())
    assert files.local_path("a") is None
    read(files, [(0, SIZE - 1001)])
    assert files.local_path("a") is None
    read(files, [(SIZE - 1, 1)])
    assert Path(files.local_path("a")).read_bytes()[:SIZE] == DATA
    assert opened(tmp_path, Store(), version="2").local_path("a") is None
    # TensorFlow's own files may have no checksums, so only ours can vouch for their copies.
    assert opened(tmp_path, Store(), stored_bytes=0).local_path("a") is None
    files.forget("a")
    assert files.local_path("a") is None


@pytest.mark.parametrize("stored_bytes", [3 * SIZE, SIZE, 0], ids=["too large", "each fits alone", "unknown"])
def test_data_that_does_not_fit_is_fetched_about_once_in_an_epoch(tmp_path, stored_bytes):
    store, max_bytes = Store(), 9 * MIB
    sources = [(opened(tmp_path, store, max_bytes, stored_bytes), name) for name in "abc"]
    epoch(*sources)
    assert store.fetched < 1.1 * 3 * SIZE
    assert room_taken(tmp_path) <= max_bytes
    store.downloads.clear()
    epoch(*sources, seed=1)
    assert store.fetched < 3 * SIZE - 6 * MIB


def test_what_was_used_least_recently_makes_room(tmp_path):
    store = Store()
    (mine := tmp_path / "mine.download").write_text("mine")
    for name in "abac":
        epoch((opened(tmp_path, store, 15 * MIB), name))
        assert room_taken(tmp_path) <= 15 * MIB
    assert store.fetched == 3 * SIZE
    assert [name for name in "abc" if opened(tmp_path, store).local_path(name)] == ["a", "c"]
    assert mine.exists()


def test_a_reader_that_lives_long_evicts_what_it_has_not_used_for_long(tmp_path, monkeypatch):
    files = opened(tmp_path, Store(), 7 * MIB)
    epoch((files, "a"))
    monkeypatch.setattr(download_cache, "_IN_USE_SECONDS", -1)
    read(files, [(0, SIZE)], True, "b")
    assert (files.local_path("a"), files.local_path("b")) == (None, *map(str, copies(tmp_path)))


def test_the_pieces_of_earlier_releases_are_evicted(tmp_path):
    for number in range(20):
        (piece := tmp_path / f"{'0' * 32}-{number}.piece").write_bytes(DATA[: 256 * KIB + 4])
        os.utime(piece, (number, number))
    (tmp_path / ".bytes-used").write_text(str(20 * (256 * KIB + 4)))
    epoch((files := opened(tmp_path, Store(), 8 * MIB), "a"))
    assert files.local_path("a")
    assert room_taken(tmp_path) <= 8 * MIB


def test_the_bound_holds_where_files_can_not_be_sparse(tmp_path, monkeypatch):
    monkeypatch.setattr(download_cache, "_room_taken", lambda status: status.st_size)
    files = opened(tmp_path, Store(), 13 * MIB)
    for name in "abc":
        read(files, [(0, 1), (SIZE - 1, 1)], name=name)
    assert len(copies(tmp_path)) == 2


def zeros_in_the_data(file):
    with file.open("r+b") as stream:
        stream.seek(MIB)
        stream.write(bytes(8 * KIB))


@pytest.mark.parametrize("in_a_pass", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        zeros_in_the_data,
        lambda file: flip(file, 100),
        lambda file: flip(file, SIZE - 1),
        lambda file: flip(file, file.stat().st_size - 50),
        lambda file: os.truncate(file, file.stat().st_size - 6),
        lambda file: os.truncate(file, MIB),
        lambda file: file.write_bytes(file.read_bytes()[4096:] + bytes(4096)),
    ],
)
def test_a_damaged_copy_is_mended(tmp_path, spoil, in_a_pass):
    store = Store()
    epoch((files := opened(tmp_path, store), "a"))
    spoil(*copies(tmp_path))
    read(files, [(0, SIZE)], in_a_pass)
    assert store.fetched > SIZE
    store.downloads.clear()
    read(files, [(0, SIZE)], in_a_pass)
    assert not store.downloads


@pytest.mark.parametrize("failing", ["snapshot_io._storage.download_cache.lock_file", "pathlib.Path.open"])
def test_a_full_disk_costs_only_the_sharing(tmp_path, monkeypatch, failing):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = opened(tmp_path, store := Store())
    with monkeypatch.context() as patch:
        patch.setattr(failing, fail)
        epoch((files, "a"))
    assert store.fetched < 1.1 * SIZE


@pytest.mark.parametrize("in_a_pass", [False, True])
def test_the_folder_is_made_again(tmp_path, in_a_pass):
    store = Store(lambda: shutil.rmtree(tmp_path / "a", ignore_errors=True))  # Windows keeps the lock that is held.
    files = opened(tmp_path / "a" / "b", store)
    shutil.rmtree(tmp_path / "a")
    for _ in range(2):
        read(files, [(MIB, 2)], in_a_pass)
    assert len(store.downloads) == 1


@with_sparse_files
def test_a_copy_that_another_process_has_open_on_windows(tmp_path, monkeypatch):
    read(opened(tmp_path, Store()), [(0, 2 * MIB)])
    (held,), unlink = copies(tmp_path), Path.unlink

    def unlink_unless_held(path, **options):
        if path == held:
            raise PermissionError("The file is being used by another process")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_unless_held)
    files = opened(tmp_path, store := Store(), 3 * MIB)
    read(files, [(0, 2 * MIB)], name="b")
    assert room_taken(tmp_path) <= 3 * MIB
    files.forget("a")
    read(files, [(0, 1)])
    assert store.downloads[-1].name == "a"


def in_mid_download(folder, spans, in_a_pass, pool):
    """Start a read, and return once it is in its download, with the event that lets it go on."""
    begun, go_on = threading.Event(), threading.Event()
    reading = pool.submit(read, opened(folder, Store(lambda: (begun.set(), go_on.wait()))), spans, in_a_pass)
    begun.wait()
    return reading, go_on


@pytest.mark.parametrize("in_a_pass", [False, True])
def test_a_reader_waits_for_what_another_is_downloading(tmp_path, monkeypatch, in_a_pass):
    spans, store = [(0, 10)], Store()
    with ThreadPoolExecutor(1) as pool:
        first, go_on = in_mid_download(tmp_path, spans, in_a_pass, pool)
        monkeypatch.setattr(download_cache.time, "sleep", lambda seconds: go_on.set())
        try:
            read(opened(tmp_path, store), spans + [(3 * MIB, 10)] * in_a_pass, in_a_pass)
        finally:
            go_on.set()
        first.result()
    assert [one.offset for one in store.downloads] == [2 * MIB] * in_a_pass


@with_fork
def test_but_not_for_ever(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        first, go_on = in_mid_download(tmp_path, [(0, 10)], True, pool)
        try:
            (lock,) = tmp_path.glob(".*.lock")
            os.utime(lock, (0, 0))
            read(opened(tmp_path, Store()), [(0, 10)], True)
        finally:
            go_on.set()
        first.result()


def run_in_fork(function):
    (process := multiprocessing.get_context("fork").Process(target=function)).start()
    return process


@with_fork
def test_one_that_is_killed_in_mid_download_does_no_harm(tmp_path, monkeypatch):
    process = run_in_fork(lambda: epoch((opened(tmp_path, Store(lambda: os._exit(7))), "a")))
    process.join()
    assert process.exitcode == 7
    assert list(tmp_path.glob(".*.lock"))
    monkeypatch.setattr(download_cache.time, "sleep", lambda seconds: pytest.fail("It waited."))
    epoch((opened(tmp_path, Store()), "a"))
    assert not list(tmp_path.glob(".*.lock"))


@with_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_child_that_is_forked_in_mid_download_gets_its_result(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        first, go_on = in_mid_download(tmp_path, [(0, 10)], True, pool)
        process = run_in_fork(lambda: read(opened(tmp_path, Store(lambda: os._exit(7))), [(0, 10)], True))
        go_on.set()
        first.result()
    process.join()
    assert process.exitcode == 0


@with_fork
def test_processes_fetch_each_byte_once_between_them(tmp_path):
    fetched = multiprocessing.get_context("fork").Value("q")

    def rank(seed):
        files = opened(tmp_path, store := Store())
        epoch(*((files, name) for name in "abc"), seed=seed)
        with fetched.get_lock():
            fetched.value += store.fetched

    for process in [run_in_fork(lambda seed=seed: rank(seed)) for seed in range(4)]:
        process.join()
        assert process.exitcode == 0
    assert fetched.value == 3 * SIZE


def shuffled(snap):
    return [
        element for batch in sio.Loader(snap, 1, shuffle=True, window_bytes=MIB) for element in batch["id"].tolist()
    ]


def shard_requests(web):
    return [request for request in web.requests if request.path.endswith(".snapshot")]


def test_epochs_from_a_server(web, path, tmp_path, format):
    local = sio.write(path, noise(800, 10_000), format=format)
    for most_requests in (local.info.stored_bytes / MIB, 0):
        web.requests.clear()
        assert shuffled(sio.open(f"{web.url}/{path.name}", cache_dir=tmp_path / "cache")) == shuffled(local)
        assert len(shard_requests(web)) <= most_requests
    assert web.bytes_sent < 1.01 * local.info.stored_bytes


def test_an_epoch_over_a_small_field_does_not_fetch_the_others(web, path, tmp_path):
    local = sio.write(path, noise(800, 10_000))
    assert shuffled(sio.open(f"{web.url}/{path.name}", cache_dir=tmp_path / "cache").select("id")) == shuffled(local)
    assert web.bytes_sent < 0.1 * local.info.stored_bytes


@pytest.mark.parametrize("spoil", [zeros_in_the_data, Path.unlink, lambda file: os.truncate(file, MIB)])
def test_a_whole_copy_that_is_spoilt_while_it_is_read(web, path, tmp_path, format, spoil):
    sio.write(path, elements := noise(300, 10_000), format=format)
    snap = sio.open(f"{web.url}/{path.name}", cache_dir=tmp_path / "cache")
    for _ in range(2):
        assert_same(snap, elements)
    spoil(*copies(tmp_path / "cache"))
    assert_same([snap[i] for i in range(95, 110)], elements[95:110])
    assert_same(snap, elements)
    web.requests.clear()
    assert_same(snap, elements)
    assert not shard_requests(web)


@pytest.mark.parametrize("by_index", [False, True])
def test_a_page_that_was_bad_when_it_came_poisons_no_later_read(web, path, tmp_path, format, by_index):
    def read_all():
        snap = sio.open(f"{web.url}/{path.name}", cache_dir=tmp_path / "cache")
        return [snap[i] for i in range(4)] if by_index else list(snap)

    elements = noise(4, 100_000)
    sio.write(path, elements, format=format)
    flip(shard_files(path)[0], 150_000)
    with pytest.raises(sio.CorruptSnapshotError):
        read_all()
    assert not copies(tmp_path / "cache")
    flip(shard_files(path)[0], 150_000)
    assert_same(read_all(), elements)
    web.requests.clear()
    assert_same(read_all(), elements)
    assert not shard_requests(web)


@pytest.mark.parametrize("by_index", [False, True])
@pytest.mark.parametrize("shard", [0, 3])
def test_nor_does_a_bad_page_of_tensorflows_own_files(web, corpus, path, tmp_path, shard, by_index):
    def read_all():
        snap = sio.open(f"{web.url}/{path.name}", cache_dir=tmp_path / "cache")
        return [snap[i] for i in range(len(snap))] if by_index else list(snap)

    shutil.copytree(corpus / "tf2.21.0-save-five-shards" / "snapshot", path)
    flip(shard_files(path)[shard], 14)
    with pytest.raises(sio.CorruptSnapshotError):
        read_all()
    flip(shard_files(path)[shard], 14)
    assert_same(read_all(), sio.open(path))


def test_nor_does_one_that_a_merge_finds(web, path, tmp_path):
    snap = sio.write(path, noise(4, 100_000))
    remote = sio.open(f"{web.url}/{path.name}", cache_dir=tmp_path / "cache")
    flip(shard_files(path)[0], 150_000)
    with pytest.raises(sio.CorruptSnapshotError):
        sio.merge([remote], tmp_path / "merged")
    flip(shard_files(path)[0], 150_000)
    assert_same(sio.merge([remote], tmp_path / "merged"), snap)
