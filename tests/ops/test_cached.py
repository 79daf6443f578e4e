import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import snapshot_io as sio
from snapshot_io._storage.local import LocalStorage
from tests.support.elements import assert_same, contents, ids, noise, records
from tests.support.links import symlink
from tests.support.processes import kill, start


def never():
    pytest.fail("it was built again")


def test_built_once_for_each_key(tmp_path):
    assert sio.cached(tmp_path, "../a b", lambda: records(3)).info.graph_hash == "../a b"
    assert_same(sio.cached(tmp_path, "../a b", never), records(3))
    assert ids(sio.cached(tmp_path, "../a/b", lambda: records(1, 9))) == [9]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"format": "tensorflow"},
        {"compression": "none"},
        {"level": 3},
        {"spec": {"x": sio.TensorSpec((), "int8")}},
        {"hints": {"x": sio.TensorSpec((), "int8")}},
        {"widen": False},
        {"round_floats": True},
        {"shard_bytes": 2**21},
        {"block_bytes": 99},
        {"metadata": {"tokenizer": "v2"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_options_build_another_entry(tmp_path, options):
    assert list(sio.cached(tmp_path, "k", lambda: [{"x": 1}])) == [{"x": 1}]
    assert list(sio.cached(tmp_path, "k", lambda: [{"x": 2}], **options)) == [{"x": 2}]
    assert list(sio.cached(tmp_path, "k", never, **options)) == [{"x": 2}]
    assert list(sio.cached(tmp_path, "k", never)) == [{"x": 1}]
    kept = sio.cached(tmp_path, "other", lambda: [3], max_bytes=0)
    assert [str(entry) for entry in tmp_path.iterdir()] == [kept.info.path]


def test_options_that_change_nothing_stored_find_the_entry(tmp_path):
    sio.cached(tmp_path, "k", lambda: [1], metadata={"a": 1, "b": 2})
    same = {"metadata": {"b": 2, "a": 1}, "compression": "ZSTD", "level": 1, "threads": 1, "progress": print}
    assert list(sio.cached(tmp_path, "k", never, **same)) == [1]


def test_a_build_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        sio.cached(tmp_path, "k", lambda: (1 // i for i in (1, 0)))
    assert list(tmp_path.iterdir()) == []


def ask(folder):
    def build():
        with open(folder / "builds", "a") as log:
            log.write("x")
        time.sleep(1.5)
        return records(50)

    return ids(sio.cached(folder, "key", build))


@pytest.mark.slow
def test_of_several_processes_one_builds(tmp_path):
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(ask, [tmp_path] * 3)) == [list(range(50))] * 3
    assert (tmp_path / "builds").read_text() == "x"


def test_eviction_takes_the_cheapest_idle_entries_of_its_own(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def entry(key, seconds, count=100, **options):
        def build():
            clock[0] += seconds
            return noise(count)

        return sio.cached(tmp_path, key, build, **options)

    def present():
        return sorted(child.name.partition("-")[0] for child in tmp_path.iterdir())

    sio.write(tmp_path / "users", noise(100))
    in_use, by_path = entry("held", 0.1), sio.open(entry("opened", 0.1).info.path)
    entry("dear", 100), entry("large", 12, count=300), entry("small", 10)
    entry("new", 1, max_bytes=600_000)
    assert present() == ["dear", "held", "new", "opened", "small", "users"]
    assert len(list(in_use)) == len(list(by_path)) == 100
    del in_use, by_path
    entry("new", 1, max_bytes=0)
    assert present() == ["new", "users"]


def start_builder(folder, format="columnar"):
    script = f"""
def build():
    yield from noise(200)
    print(flush=True)
    time.sleep(60)
sio.cached(path, "slow", build, format={format!r}, block_bytes=5000, shard_bytes=20_000, threads=1)
"""
    return start(script, folder)[0]


def names_in(folder):
    return sorted(child.name.partition("-")[0] for child in folder.iterdir())


@pytest.mark.slow
def test_a_builders_files_count_while_it_lives_and_go_when_it_is_killed(tmp_path, format):
    sio.cached(tmp_path, "idle", lambda: noise(100))
    builder = start_builder(tmp_path, format)
    try:
        [entry] = tmp_path.glob("slow-*")
        before = contents(entry)
        sio.cached(tmp_path, "new", lambda: [1], max_bytes=150_000)
        assert names_in(tmp_path) == ["new", "slow"]
        assert contents(entry) == before
    finally:
        kill(builder)
    sio.cached(tmp_path, "idle", lambda: noise(100), max_bytes=150_000)
    assert names_in(tmp_path) == ["idle", "new"]


@pytest.mark.slow
def test_the_users_files_stay_when_a_killed_builders_go(tmp_path):
    kill(start_builder(tmp_path))
    [entry] = tmp_path.iterdir()
    shutil.copytree(entry, tmp_path / f"copy-{'0' * 24}")
    with pytest.raises(ZeroDivisionError):
        sio.write(tmp_path / f"job-{'0' * 24}", (1 // i for i in (1, 1, 0)), mode="resume", block_bytes=1, threads=1)
    for folder in (entry, next(entry.glob("run-*"))):
        (folder / "notes.txt").write_text("mine")
    expected = {name: data for name, data in contents(tmp_path).items() if "slow" not in name[:4] or data == b"mine"}
    sio.cached(tmp_path, "new", lambda: [1], max_bytes=0)
    assert names_in(tmp_path) == ["copy", "job", "new", "slow"]
    assert {name: data for name, data in contents(tmp_path).items() if not name.startswith("new")} == expected


def test_nothing_is_removed_behind_a_link(tmp_path):
    entry = Path(sio.cached(tmp_path / "elsewhere", "old", lambda: [1]).info.path)
    (entry / "snapshot.metadata").unlink()
    (tmp_path / "cache").mkdir()
    symlink(entry, tmp_path / "cache" / entry.name)
    before = contents(entry)
    sio.cached(tmp_path / "cache", "new", lambda: [1], max_bytes=0)
    assert contents(entry) == before


def test_an_eviction_that_was_cut_short_is_finished_by_the_next(tmp_path, monkeypatch, format):
    sio.cached(tmp_path, "old", lambda: records(3), format=format)
    remove = LocalStorage.remove

    def interrupted(storage, name):
        if name.endswith(".snapshot"):
            raise KeyboardInterrupt
        remove(storage, name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalStorage, "remove", interrupted)
        sio.cached(tmp_path, "new", lambda: [1], max_bytes=0)
    sio.cached(tmp_path, "new", never, max_bytes=0)
    assert names_in(tmp_path) == ["new"]


def test_an_entry_can_be_replaced_while_it_is_open_and_is_then_the_users(tmp_path):
    held = sio.cached(tmp_path, "old", lambda: records(3))
    path = sio.write(held.info.path, held[::-1], mode="overwrite").info.path
    del held
    sio.cached(tmp_path, "new", lambda: [1], max_bytes=0)
    assert ids(sio.open(path)) == [2, 1, 0]
