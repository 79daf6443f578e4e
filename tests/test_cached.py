import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, ids, noise, records


def never():
    pytest.fail("it was built again")


def test_built_once_for_each_key(tmp_path):
    assert sio.cached(tmp_path, "../a b", lambda: records(3), compression=None).info.graph_hash == "../a b"
    assert_same(sio.cached(tmp_path, "../a b", never), records(3))
    assert ids(sio.cached(tmp_path, "../a/b", lambda: records(1, 9))) == [9]
    assert len(list(tmp_path.iterdir())) == 2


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
