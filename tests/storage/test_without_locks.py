"""File systems that have no locks."""

import errno
import os
import time

import pytest

import snapshot_io as sio
from snapshot_io._catalog import prune
from snapshot_io._storage import locks
from snapshot_io._storage.local import LocalStorage
from snapshot_io._storage.system import system
from tests.support.elements import assert_same, contents, records
from tests.support.optional import need
from tests.support.processes import kill, start

SWITCH = "SNAPSHOT_IO_LOCKS"
SMALL = {"block_bytes": 1, "shard_bytes": 1, "threads": 1}


def take_locks_away(monkeypatch, code=errno.ENOSYS):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(system, "take_lock", refuse)


@pytest.fixture
def locks_off(monkeypatch):
    take_locks_away(monkeypatch)
    monkeypatch.setenv(SWITCH, "off")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_the_error_names_the_way_on_and_reading_works(tmp_path, path, monkeypatch, code):
    sio.cached(tmp_path / "cache", "old", lambda: [1])
    sio.cached(tmp_path / "cache", "key", lambda: [2])
    take_locks_away(monkeypatch, code)
    for call in (
        lambda: sio.write(path, [1]),
        lambda: sio.cached(tmp_path / "cache", "new", list),
        lambda: sio.cached(tmp_path / "cache", "key", list, max_bytes=0),
    ):
        with pytest.raises(OSError, match=f"has no file locks.*{SWITCH}=off") as caught:
            call()
        assert caught.value.errno == code
    assert not path.exists()
    assert list(sio.cached(tmp_path / "cache", "key", list)) == [2]


def test_a_misspelt_setting(path, monkeypatch):
    monkeypatch.setenv(SWITCH, "of")
    with pytest.raises(ValueError, match="'on' or 'off'"):
        sio.write(path, [1])


def test_writing_leaves_nothing_extra(path, format, locks_off):
    with pytest.raises(ZeroDivisionError):
        sio.write(path, (1 // i for i in (1, 0)), format=format)
    assert not path.exists()
    sio.write(path, [1], format=format)
    assert_same(sio.write(path, records(3), format=format, mode="overwrite"), records(3))
    assert list(path.glob(".*")) == []


@pytest.mark.parametrize("mode", ["create", "overwrite", "append"])
def test_the_second_to_commit_is_refused(path, locks_off, mode):
    old = [] if mode == "create" else list(sio.write(path, [0]))
    first, second = sio.Writer(path, mode=mode), sio.Writer(path, mode=mode)
    first.write(1), second.write(2)
    first.close()
    with pytest.raises(sio.SnapshotExistsError):
        second.close()
    assert list(sio.open(path)) == (old if mode == "append" else []) + [1]


def test_a_creator_that_comes_between_the_check_and_the_commit_wins(path, locks_off, monkeypatch, format):
    loser, swap, won = sio.Writer(path, format=format), LocalStorage.swap, {}
    loser.write((1, 2))

    def overtaken(storage, *arguments):
        monkeypatch.setattr(LocalStorage, "swap", swap)
        run = sio.write(path, records(2), format=format).info.run_id
        won.update({name: data for name, data in contents(path).items() if name.startswith((run, "snap", "data"))})
        swap(storage, *arguments)

    monkeypatch.setattr(LocalStorage, "swap", overtaken)
    with pytest.raises(sio.SnapshotExistsError):
        loser.close()
    assert contents(path) == won


def test_a_commit_waits_for_one_that_is_under_way(path, locks_off, monkeypatch):
    writer, waits = sio.Writer(path), []
    turn = locks.turn_to_commit(str(path))
    turn.__enter__()

    def let_it_end(seconds):
        waits.append(sorted(child.name for child in path.glob("snapshot.*")))
        turn.__exit__(None, None, None)

    monkeypatch.setattr(time, "sleep", let_it_end)
    writer.write(1)
    assert list(writer.close()) == [1]
    assert waits == [[]]


def test_a_writer_killed_in_its_commit_holds_up_the_next_for_a_minute(path, locks_off, monkeypatch):
    path.mkdir()
    (path / ".snapshot.committing").touch()
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.append(clock.pop() + 10))
    assert list(sio.write(path, [1])) == [1]
    assert clock == [60]


@pytest.mark.parametrize("pruner_locks", ["on", "off"])
def test_prune_spares_a_live_writer_that_has_no_lock(path, monkeypatch, pruner_locks):
    monkeypatch.setenv(SWITCH, "off")
    writer = sio.Writer(path, **SMALL)
    writer.write(1), writer.write(2)
    (path / "snapshot.metadata.staged").touch()
    os.utime(next(path.glob(".snapshot.unlocked-*")), (1e9, 1e9))
    monkeypatch.setenv(SWITCH, pruner_locks)
    for _ in range(2):
        assert [item.removable for item in sio.prune(path, delete=True, quiet_hours=24)] == [False, False]
    assert list(writer.close()) == [1, 2]


def test_prune_spares_what_a_writer_without_a_lock_commits_meanwhile(path, monkeypatch):
    monkeypatch.setenv(SWITCH, "off")
    writer, list_runs = sio.Writer(path, **SMALL), prune.runs_with_shards
    writer.write(1), writer.write(2)

    def then_commit(storage):
        runs = list_runs(storage)
        if storage.is_locked():
            writer.close()
        return runs

    monkeypatch.setenv(SWITCH, "on")
    monkeypatch.setattr(prune, "runs_with_shards", then_commit)
    sio.prune(path, delete=True, quiet_hours=24)
    assert list(sio.open(path)) == [1, 2]


@pytest.mark.slow
def test_prune_clears_up_after_a_dead_writer_once_it_has_been_quiet(path, locks_off, monkeypatch):
    sio.write(path, [1])
    before = contents(path)
    kill(start("writer = sio.Writer(path, mode='append')\nprint(flush=True)\ntime.sleep(60)", path)[0])
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert [item.removable for item in sio.prune(path, delete=True, quiet_hours=24)] == [True]
    assert contents(path) == before


@pytest.mark.parametrize("rival_locks", ["on", "off"])
def test_two_may_build_an_entry_and_both_get_the_first_to_finish(tmp_path, monkeypatch, rival_locks):
    def overtaken():
        yield from (1, 1)
        mine = contents(tmp_path).keys()
        monkeypatch.setenv(SWITCH, rival_locks)
        assert list(sio.cached(tmp_path, "key", lambda: [2], **SMALL)) == [2]
        assert mine <= contents(tmp_path).keys()

    monkeypatch.setenv(SWITCH, "off")
    assert list(sio.cached(tmp_path, "key", overtaken, **SMALL)) == [2]


def test_eviction_spares_a_builder_that_has_no_lock(tmp_path, monkeypatch):
    entry = sio.cached(tmp_path, "key", lambda: [0]).info.path
    os.remove(os.path.join(entry, "snapshot.metadata"))

    def build():
        yield from (1, 2)
        monkeypatch.setenv(SWITCH, "on")
        sio.cached(tmp_path, "other", lambda: [0], max_bytes=0)

    monkeypatch.setenv(SWITCH, "off")
    assert list(sio.cached(tmp_path, "key", build, **SMALL)) == [1, 2]


def test_max_bytes_is_refused(tmp_path, locks_off):
    with pytest.raises(sio.UnsupportedError, match=SWITCH):
        sio.cached(tmp_path, "key", list, max_bytes=1)


def test_the_download_cache(tmp_path, monkeypatch):
    need("fsspec")
    url = f"memory://{tmp_path.name}"
    sio.write(url, records(5), mode="overwrite")
    take_locks_away(monkeypatch)
    with pytest.raises(OSError, match=f"{SWITCH}=off"):
        list(sio.open(url, cache_dir=tmp_path))
    monkeypatch.setenv(SWITCH, "off")
    assert_same(sio.open(url, cache_dir=tmp_path), records(5))
    assert list(tmp_path.glob("*.download"))
