"""Where there are no locks: attempts at one write that are alive together, and writers that `prune` takes for dead."""

import json
import random
import time
import uuid

import pytest

import snapshot_io as sio
from snapshot_io._catalog import commit, runs
from snapshot_io._catalog.discovery import runs_with_shards
from snapshot_io._storage.locate import storage_at
from tests.support.elements import shard_files
from tests.support.optional import need

SHARD_EACH = {"block_bytes": 1, "shard_bytes": 1, "threads": 1}


@pytest.fixture(params=["memory", "locks off"])
def place(request, path, monkeypatch):
    if request.param == "locks off":
        monkeypatch.setenv("SNAPSHOT_IO_LOCKS", "off")
        yield path
        return
    memory, folder = need("fsspec").filesystem("memory"), uuid.uuid4().hex
    yield f"memory://{folder}"
    if memory.exists(folder):
        memory.rm(folder, recursive=True)


def writer_of(place, values, mode="resume"):
    writer = sio.Writer(place, mode=mode, **SHARD_EACH)
    for value in values:
        writer.write(value)
    return writer


def assert_holds_only(place, values):
    assert list(sio.open(place)) == values
    assert sio.verify(place).ok and sio.prune(place, quiet_hours=0) == []


@pytest.mark.parametrize("more", [[], [1], [1, 2, 3]])
@pytest.mark.parametrize("first_wins", [False, True])
def test_of_two_attempts_the_first_to_commit_wins(place, first_wins, more):
    first = writer_of(place, [0])
    second = writer_of(place, [])
    winner, loser = (first, second) if first_wins else (second, first)
    winner.write(-1)
    winner.close()
    for value in more:
        loser.write(value)
    with pytest.raises(sio.SnapshotExistsError, match="Another writer has committed"):
        loser.close()
    assert_holds_only(place, [0, -1])


@pytest.mark.parametrize("before_the_commit", [False, True])
def test_a_writer_that_gives_up_spares_what_a_resume_has_taken_over(place, before_the_commit):
    first = writer_of(place, [0, 1], "create")
    second = writer_of(place, [2])
    first.write(-2)
    for end in (first.abort, second.close) if before_the_commit else (second.close, first.abort):
        end()
    assert_holds_only(place, [0, 1, 2])


def test_a_resume_is_refused_if_its_run_is_removed_as_it_starts(place, monkeypatch):
    first, new_run_id = writer_of(place, [0], "create"), commit.new_run_id

    def give_up_meanwhile(after=None):
        if after:
            first.abort()
        return new_run_id(after)

    monkeypatch.setattr(commit, "new_run_id", give_up_meanwhile)
    with pytest.raises(sio.SnapshotExistsError, match="Resume again"):
        writer_of(place, [])
    assert writer_of(place, [5]).close().to_numpy().tolist() == [5]


def test_a_resume_follows_one_line_of_attempts(place):
    first = writer_of(place, [0])
    second = writer_of(place, [1, 2])
    for value in (-1, -2, -3, -4):
        first.write(value)
    first.abort(), second.abort()
    writer_of(place, [3]).close()
    assert_holds_only(place, [0, 1, 2, 3])


def test_a_resume_on_a_machine_whose_clock_is_behind_is_still_the_latest(place, monkeypatch):
    writer_of(place, [0]).abort()
    monkeypatch.setattr(runs.time, "time_ns", lambda: 10**15)
    writer_of(place, [1]).abort()
    assert list(writer_of(place, [2]).close()) == [0, 1, 2]


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_writer_whose_shards_were_pruned_commits_nothing(place, mode):
    sio.write(place, [0])
    writer = writer_of(place, [1], mode)
    sio.prune(place, delete=True, quiet_hours=0)
    writer.write(2)
    with pytest.raises(sio.IncompleteSnapshotError, match="quiet hours"):
        writer.close()
    assert_holds_only(place, [0])
    with sio.begin(place, mode=mode) as transaction:
        part = transaction.write_part([1])
        sio.prune(place, delete=True, quiet_hours=0)
        with pytest.raises(sio.IncompleteSnapshotError, match="quiet hours"):
            transaction.commit([part])
        assert_holds_only(place, [0])
        assert list(transaction.commit([transaction.write_part([1])]))[-1] == 1


def test_a_writer_that_was_pruned_before_its_first_shard_commits(place):
    writer = writer_of(place, [])
    sio.prune(place, delete=True, quiet_hours=0)
    writer.write(1)
    writer.close()
    assert_holds_only(place, [1])


@pytest.mark.parametrize("old", [None, [0]])
def test_a_commit_is_taken_back_if_it_was_pruned_on_its_way(place, monkeypatch, old):
    if old:
        sio.write(place, old)
    writer, swap = writer_of(place, [1], "overwrite"), commit.Commit._swap

    def prune_first(*arguments):
        sio.prune(place, delete=True, quiet_hours=0)
        return swap(*arguments)

    monkeypatch.setattr(commit.Commit, "_swap", prune_first)
    with pytest.raises(sio.IncompleteSnapshotError, match="nothing is committed"):
        writer.close()
    if old:
        assert_holds_only(place, old)
    else:
        assert not storage_at(place, None).is_file("snapshot.metadata")


def test_prune_spares_the_old_attempts_of_a_live_resume(place, monkeypatch):
    writer_of(place, [0]).abort()
    writer, listing = writer_of(place, [1]), runs.RunListing.__init__
    oldest = min(runs_with_shards(storage_at(place, None)))

    def aged(self, storage, run_id):
        listing(self, storage, run_id)
        self.modified = 1.0 if run_id == oldest else time.time()

    monkeypatch.setattr(runs.RunListing, "__init__", aged)
    assert [leftover.removable for leftover in sio.prune(place, delete=True)] == [False, False]
    assert list(writer.close()) == [0, 1]


def test_prune_removes_all_the_attempts_at_a_dead_write(path):
    for value in range(3):
        writer_of(path, [value]).abort()
    assert ["resume" in leftover.kind for leftover in sio.prune(path, delete=True)] == [True] * 3
    assert list(path.iterdir()) == []


@pytest.mark.parametrize("is_committed", [False, True])
def test_recover_follows_the_attempts_and_notices_a_lost_shard(path, is_committed):
    writer_of(path, [0, 1]).abort()
    writer = writer_of(path, [2, 3])
    writer.close() if is_committed else writer.abort()
    (path / "snapshot.metadata").unlink(missing_ok=True)
    assert sio.recover(path, path.with_name("all")).lost == []
    assert list(sio.open(path.with_name("all"))) == [0, 1, 2, 3]
    shard_files(path)[1].unlink()
    assert sio.recover(path, path.with_name("some")).lost == [(1, None)]


@pytest.mark.parametrize("change", [{"resumes": [["../other", 1]]}, {"resumes": 1}, {"layout": [1, -1, None]}])
def test_a_forged_marker_is_not_resumed(path, change):
    writer_of(path, [0]).abort()
    marker = next(path.glob("*/pending.json"))
    marker.write_text(json.dumps(json.loads(marker.read_text()) | change))
    assert list(writer_of(path, [1]).close()) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_calls_damages_the_snapshot(place, seed):
    choose, writers, committed = random.Random(seed), [], None
    for step in range(80):
        action = choose.choice(["start", "start", "write", "write", "write", "checkpoint", "close", "abort", "prune"])
        action, writer = (action, choose.choice(writers)) if writers else ("start", None)
        try:
            if action == "start":
                writers.append(writer_of(place, [], choose.choice(["resume", "resume", "append", "overwrite"])))
            elif action == "write":
                writer.write(step)
            elif action == "prune":
                sio.prune(place, delete=True, quiet_hours=0)
            elif action == "checkpoint":
                writer.checkpoint()
            else:
                writers.remove(writer)
                committed = list(writer.close()) if action == "close" else writer.abort() or committed
        except (sio.SnapshotExistsError, sio.SnapshotNotFoundError):
            assert action != "write"
        except sio.IncompleteSnapshotError as error:
            assert "nothing is committed" in str(error)
        assert committed is None or list(sio.open(place)) == committed
    for writer in writers:
        writer.abort()
    assert committed is None or list(sio.open(place)) == committed
