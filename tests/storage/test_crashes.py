"""Kills, power cuts, full disks and writers that meet."""

import os
import random
import shutil
import signal
import time

import pytest

import snapshot_io as sio
from snapshot_io._formats.columnar.sink import ColumnarSink
from snapshot_io._storage import local
from snapshot_io._storage.system import system
from tests.support.elements import assert_same, contents, exact, ids, records
from tests.support.flaky_disk import FlakyDisk
from tests.support.native import RUN, edit_metadata, write_native
from tests.support.processes import kill, start

OLD, NEW = records(4), records(9, 100)
OTHER_SPEC = [(element["x"],) for element in NEW]
SMALL = {"block_bytes": 100, "shard_bytes": 1500, "threads": 1}
SCENARIOS = {
    "create": (None, NEW, {}),
    "create tensorflow": (None, NEW, {"format": "tensorflow"}),
    "overwrite": (sio.write, NEW, {"mode": "overwrite"}),
    "append": (sio.write, NEW, {"mode": "append"}),
    "overwrite tensorflow": (write_native, OTHER_SPEC, {"mode": "overwrite", "format": "tensorflow", "num_shards": 2}),
}


def with_history(path):
    """Three revisions, of which only the tagged first has some shards."""
    sio.write(path, OLD)
    sio.tag(path, "first")
    sio.revise(path, sio.open(path)[1:])
    sio.compact(path)


def add_field(path):
    snap = sio.open(path)
    sio.revise(path, sio.zip(snap, snap.select("id").rename({"id": "copy"}))[1:], threads=1)


# Changes to a snapshot that has a history, or to the history alone.
CHANGES = {
    "revise": add_field,
    "go back": lambda path: sio.revise(path, sio.open(path, "first")),
    "append to a history": lambda path: sio.write(path, NEW[:1], mode="append", threads=1),
    "overwrite a history": lambda path: sio.write(path, NEW[:1], mode="overwrite", threads=1),
    "compact": lambda path: sio.compact(path, threads=1),
    "tag": lambda path: sio.tag(path, "second", 2),
    "prune": lambda path: sio.prune(path, keep=1, delete=True),
}


def state_of(path):
    """The elements of each kept revision, with its tags."""
    try:
        if (snap := sio.open(path)).info.revision is None:
            return [([exact(element) for element in snap], ())]
        return [([exact(e) for e in sio.open(path, one.number)], one.tags) for one in sio.history(path)]
    except (sio.SnapshotNotFoundError, sio.IncompleteSnapshotError):
        assert not (path / "snapshot.metadata").exists()
        return None


def set_up(scenario, root):
    root.mkdir()
    if scenario in CHANGES:
        with_history(root / "s")
        if scenario == "compact":
            add_field(root / "s")
        CHANGES[scenario](copy := shutil.copytree(root / "s", root.with_name(f"{root.name}-changed")))
        return state_of(root / "s"), state_of(copy), lambda: CHANGES[scenario](root / "s")
    first, elements, options = SCENARIOS[scenario]
    if first:
        first(root / "s", OLD)
    new = [OLD, OLD + elements] if options.get("mode") == "append" else [elements]
    return (
        state_of(root / "s"),
        [([exact(e) for e in own], ()) for own in new],
        lambda: sio.write(root / "s", elements, **SMALL, **options),
    )


@pytest.mark.parametrize("scenario", [*SCENARIOS, *(pytest.param(name, marks=pytest.mark.slow) for name in CHANGES)])
def test_a_power_cut_after_any_call(tmp_path, monkeypatch, scenario):
    old, new, write = set_up(scenario, tmp_path / "live")
    # Names may reach the disk before they are synced, in any one folder or in all.
    eager = [
        lambda folder: False,
        lambda folder: True,
        lambda folder: folder.name == "s",
        lambda folder: folder.name != "s",
    ]
    images = []
    disk = FlakyDisk(tmp_path / "live", after_each_call=lambda disk: images.extend(map(disk.survivors, eager)))
    with monkeypatch.context() as patch:
        patch.setattr(local, "os", disk)
        write()
    images.append(disk.survivors(eager[0]))
    states = {}
    for image in images:
        if (key := repr(sorted(image.items()))) not in states:
            folder = tmp_path / str(len(states))
            for name, data in image.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            states[key] = state_of(folder / "s")
            assert states[key] in (old, new)
    assert old in states.values()
    assert states[key] == new, "a write that has returned is durable"


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [*SCENARIOS, "revise", "overwrite a history", "tag", "prune"])
def test_a_failure_of_each_call_in_turn(tmp_path, monkeypatch, scenario):
    for failing in range(1, 1000):
        root = tmp_path / str(failing)
        old, new, write = set_up(scenario, root)
        before, disk = contents(root), FlakyDisk(root, fail_at=failing)
        with monkeypatch.context() as patch:
            patch.setattr(local, "os", disk)
            try:
                write()
                allowed = [new]
            except OSError as error:
                assert not isinstance(error, sio.SnapshotError)
                allowed = [old, new]
        state = state_of(root / "s")
        assert state in allowed
        assert state == new or old is None or contents(root) == before
        assert len(sio.write(root / "s", [1], mode="overwrite")) == 1
        if disk.calls < failing:
            break
    assert (5 if scenario in ("tag", "prune") else 10) < failing < 999


@pytest.fixture(autouse=True)
def plain_fsync(monkeypatch):
    """FlakyDisk watches fsync, which macOS would pass over."""
    monkeypatch.setattr(system, "sync_past_drive_cache", lambda descriptor: False)


@pytest.mark.slow
def test_sigkill_at_random_moments(path, format):
    script = f"""
for generation in range(10**6):
    elements = records(60, generation * 1000)
    sio.write(path, elements, format={format!r}, mode="overwrite", block_bytes=200, shard_bytes=2000)
    print(flush=True)
"""
    moments = random.Random(0)
    for _ in range(6):
        child, _ = start(script, path)
        time.sleep(moments.uniform(0, 0.15))
        kill(child)
        assert_same(sio.open(path), records(60, int(sio.open(path)[0]["id"])))
    sio.prune(path, delete=True, quiet_hours=24)
    assert [child.name for child in path.glob("run-*")] == [sio.open(path).info.run_id]
    assert sio.verify(path).ok


@pytest.mark.slow
def test_resuming_after_sigkills(path):
    script = """
with sio.Writer(path, mode="resume", block_bytes=300, shard_bytes=5000) as writer:
    for i in range(writer.num_elements, 10**7):
        writer.write(records(1, i)[0])
        if i % 97 == 96:
            writer.checkpoint()
            print(i + 1, flush=True)
"""
    for delay in (0, 0.02, 0.07):
        child, durable = start(script, path)
        time.sleep(delay)
        kill(child)
    with sio.Writer(path, mode="resume") as writer:
        assert writer.num_elements >= int(durable) >= 3 * 97
    assert_same(sio.open(path), records(writer.num_elements))


def test_a_second_writer_is_refused_until_the_first_dies_even_if_its_children_live(path, format):
    script = f"""
writer = sio.Writer(path, format={format!r}, block_bytes=1, threads=1)
writer.write(1)
if sys.platform == "win32":
    import subprocess
    sleep = [sys.executable, "-c", "import time; time.sleep(60)"]
    print(subprocess.Popen(sleep, close_fds=False).pid, flush=True)
elif not os.fork():
    print(os.getpid(), flush=True)
time.sleep(60)
"""
    child, orphan = start(script, path)
    try:
        with pytest.raises(sio.SnapshotExistsError, match="Another writer"):
            sio.Writer(path, mode="overwrite")
        before = contents(path)
        for delete in (False, True):
            assert [item.removable for item in sio.prune(path, delete=delete, quiet_hours=0)] == [False]
        assert contents(path) == before
        child.kill()
        child.wait()
        assert list(sio.write(path, [2])) == [2]
    finally:
        os.kill(int(orphan), signal.SIGTERM)
        kill(child)


def test_a_writer_that_met_a_full_disk_publishes_nothing_even_if_the_error_is_swallowed(path, monkeypatch):
    writer = sio.Writer(path, **SMALL)
    disk = FlakyDisk(path, fail_at=6)
    monkeypatch.setattr(local, "os", disk)
    with pytest.raises(OSError, match="No space"):
        for element in NEW:
            writer.write(element)
    with pytest.raises(sio.SnapshotError, match="failed earlier"):
        writer.close()
    assert not path.exists()


def test_no_block_is_kept_after_one_that_failed_on_its_thread(path, monkeypatch):
    encoder = ColumnarSink.encoder

    def fail():
        time.sleep(0.05)
        raise MemoryError

    def failing(sink, chunk, schema, first_index):
        return fail if first_index == 5 else encoder(sink, chunk, schema, first_index)

    options = {"mode": "resume", "block_bytes": 1, "shard_bytes": 1, "threads": 4}
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(ColumnarSink, "encoder", failing)
        sio.write(path, range(50), **options)
    assert list(sio.Writer(path, **options).close()) == [0, 1, 2, 3, 4]


def test_a_reader_without_locks_never_mixes_two_versions(path, format, monkeypatch):
    monkeypatch.setenv("SNAPSHOT_IO_LOCKS", "off")
    old = sio.write(path, records(50), format=format, **SMALL)
    old[0]
    sio.write(path, records(50, 1000), format=format, mode="overwrite", **SMALL)
    with pytest.raises(sio.IncompleteSnapshotError, match="overwritten"):
        old[49]


def test_rewriting_a_snapshot_from_itself_keeps_the_users_files(path, format):
    snap = sio.write(path, records(500), format=format, **SMALL)
    mine = [
        path / "notes.txt",
        path / "backup" / "00000000.shard" / "00000000.snapshot",
        path / snap.info.run_id / "mine",
    ]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    assert ids(sio.write(path, snap[::-1], format=format, mode="overwrite")) == list(range(500))[::-1]
    sio.prune(path, delete=True, quiet_hours=0)
    assert [file.read_text() for file in mine] == ["mine"] * 3


def test_prune_removes_tensorflows_stale_runs_only_when_asked(path):
    write_native(path, records(3))
    (path / RUN).rename(path.with_name("stale"))
    write_native(path.with_name("other"), records(5))
    for file in path.with_name("other").iterdir():
        file.replace(path / file.name)
    path.with_name("stale").rename(path / "987654321987654321")
    edit_metadata(path, finalized=False)
    assert [item.removable for item in sio.prune(path, delete=True, quiet_hours=0)] == [False]
    edit_metadata(path, finalized=True)
    for delete in (False, True):
        assert [item.kind for item in sio.prune(path, delete=delete, quiet_hours=24)] == ["a stale TensorFlow run"]
        assert (path / "987654321987654321").exists() != delete
    assert_same(sio.open(path), records(5))


def test_prune_keeps_data_whose_metadata_is_lost(path):
    sio.write(path, records(3))
    (path / "snapshot.metadata").unlink()
    before = contents(path)
    assert [item.removable for item in sio.prune(path, delete=True, quiet_hours=0)] == [False]
    assert contents(path) == before
