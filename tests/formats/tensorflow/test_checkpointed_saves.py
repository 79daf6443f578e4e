"""Dataset.save with checkpoint_args: with no count, and stopped and resumed.

TensorFlow 2.21 wrote the samples, with a checkpoint every four elements. Those named "uncounted" went through a
filter. The resumed ones are of range(16), stopped at the eighth element by an exception or, if "killed", by copying the
files as they were at that moment. "torn" holds vectors of 400 numbers.
"""

import shutil
import tarfile
from pathlib import Path

import pytest

import snapshot_io as sio
from tests.support.native import edit_metadata, read_record, write_native

SAMPLES = Path(__file__).parents[2] / "data" / "tensorflow-checkpointed.tar.gz"
READS = [lambda snap: [*(x for x in snap)], lambda snap: list(snap[::-1])[::-1], lambda snap: snap.to_numpy().tolist()]
RESUMED = ["uncounted-resumed", "uncounted-resumed-sharded", "uncounted-resumed-gzip", "uncounted-resumed-snappy"]


@pytest.fixture
def sample(tmp_path):
    def unpack(name):
        with tarfile.open(SAMPLES) as archive:
            archive.extractall(tmp_path, [m for m in archive if m.name.split("/")[0] == name], filter="data")
        return tmp_path / name

    return unpack


def drop_empty_folders(path):
    for folder in path.iterdir():
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "stored", "count"),
    [("uncounted", -2, 12), ("uncounted-sharded", -2, 12), ("uncounted-empty", -2, 0), ("infinite-empty", -1, 0)],
)
def test_a_save_with_no_count_is_read(sample, name, stored, count):
    path = sample(name)
    assert read_record(path).num_elements == stored
    assert [read(sio.open(path)) for read in READS] == [list(range(count))] * len(READS)
    assert len(sio.open(path)) == count
    report = sio.verify(path)
    assert (report.ok, report.num_elements) == (True, count)
    assert ["no count" in note for note in (*report.notes, *sio.open(path).info.notes)] == [True, True]


def test_a_lost_run_is_not_taken_for_an_empty_one(sample):
    path = sample("uncounted")
    shutil.rmtree(path / read_record(path).run_id)
    with pytest.raises(sio.IncompleteSnapshotError, match="missing"):
        sio.open(path)


def test_no_other_negative_count_is_accepted(sample):
    path = sample("uncounted")
    edit_metadata(path, num_elements=-3)
    with pytest.raises(sio.CorruptSnapshotError, match="counts -3"):
        sio.open(path)


@pytest.mark.parametrize("name", ["counted-resumed", *RESUMED])
def test_repeats_are_an_error_and_recover_keeps_everything(sample, name):
    path = sample(name)
    for read in READS:
        with pytest.raises(sio.CorruptSnapshotError, match="stopped and resumed"):
            read(sio.open(path))
    report = sio.recover(path, path.with_name("out"))
    saved = list(sio.open(path.with_name("out")))
    assert (report.ok, report.lost, set(saved)) == (False, [], set(range(16)))
    assert len(saved) > 16


@pytest.mark.parametrize("name", RESUMED)
@pytest.mark.parametrize("read", READS)
def test_a_copy_without_the_empty_folder_is_still_refused(sample, name, read):
    drop_empty_folders(path := sample(name))
    with pytest.raises(sio.CorruptSnapshotError, match="may hold elements twice: the first element of"):
        read(sio.open(path, threads=2))
    assert not sio.verify(path).ok


def test_a_resumed_save_with_no_repeat_in_sight_is_refused_before_its_first_element(sample):
    path = sample("uncounted-killed")
    with pytest.raises(sio.CorruptSnapshotError, match="empty run folder"):
        next(iter(sio.open(path)))
    report = sio.recover(path, path.with_name("out"))
    assert (len(report.problems), report.lost) == (1, [])
    assert list(sio.open(path.with_name("out"))) == list(range(16))


def test_a_record_torn_by_the_kill_is_an_error(sample):
    drop_empty_folders(path := sample("uncounted-torn"))
    with pytest.raises(sio.CorruptSnapshotError, match="checksum"):
        list(sio.open(path))


def test_values_that_repeat_by_nature_are_read(path):
    edit_metadata(write_native(path, [0, 1, 0, 1]), num_elements=-2)
    first = next(path.rglob("*.snapshot"))
    shutil.copy(first, first.with_name("00000001.snapshot"))
    assert list(sio.open(path)) == [0, 1] * 4
