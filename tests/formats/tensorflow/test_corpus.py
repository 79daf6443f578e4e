"""82 snapshots that TensorFlow 1.15 to 2.21 wrote. Each expected.json comes from the pipeline that was saved."""

import shutil

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._codecs.snappy import compress_framed, decompress_framed
from tests.support.corpus import CASES, checked_elements
from tests.support.elements import assert_same, contents, row_of, shard_files


def test_the_corpus_is_all_there():
    assert len(CASES) == 82


# The quick run has the older versions in the conformance suite of tables.
@pytest.mark.parametrize(
    "case", [case if case.startswith("tf2.21") else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_case(corpus, case, path):
    folder = corpus / case / "snapshot"
    before = contents(folder)
    elements = checked_elements(corpus, case)
    snap = sio.open(folder)
    assert_same([snap[i] for i in range(len(snap))], elements)
    batch = snap.to_numpy()
    assert_same([row_of(batch, i) for i in range(len(snap))], elements)
    assert_same(snap[::-1], elements[::-1])
    assert_same(sio.convert(folder, path), elements)
    report = sio.recover(folder, path.with_name("recovered"))
    assert (report.problems, report.lost, sio.verify(folder).problems) == ([], [], [])
    assert_same(sio.open(path.with_name("recovered")), elements)
    named = [name for name in ("gzip", "zlib", "snappy", "none") if name in case]
    assert not named or snap.info.compression == named[0]
    assert contents(folder) == before


def test_shapes_are_found_where_no_spec_is_stored(corpus):
    snap = sio.open(corpus / "tf1.15.5-legacy-gzip" / "snapshot")
    assert [field.shape for field in snap.spec] == [(), (2, 3), (), (None,)]
    assert [type(field) for field in next(snap.batches(4))] == [np.ndarray] * 3 + [sio.VarLen]


def test_structure_names_components_and_drops_the_position(corpus):
    root = corpus / "tf2.21.0-snapshot-default" / "snapshot"
    assert "position" in sio.open(root).info.notes[0]
    for folder in (root, *root.iterdir()):
        element = sio.open(folder, structure=dict.fromkeys(["x", "id", "seq", "name"]))[2]
        assert (element["id"], element["name"], element["x"].shape) == (2, b"74", (2, 3))


@pytest.mark.parametrize("case", ["tf2.3.4-save-none", "tf2.21.0-save-none", "tf2.21.0-snapshot-default"])
def test_a_structure_with_too_few_leaves(corpus, case):
    with pytest.raises(sio.SpecError, match="3 leaves"):
        sio.open(corpus / case / "snapshot", structure=(0, 0, 0))


def test_a_root_with_several_pipelines_lists_them(corpus, copy_of):
    root = copy_of("tf2.21.0-snapshot-default")
    shutil.copytree(corpus / "tf2.3.4-snapshot-gzip" / "snapshot", root, dirs_exist_ok=True)
    with pytest.raises(sio.SnapshotNotFoundError, match=r"(?s)2 snapshots(.*\d+  20\d\d-.* UTC  \d+ bytes){2}"):
        sio.open(root)
    with pytest.raises(sio.SnapshotExistsError):
        sio.write(root, [1])


def test_positions_show_a_missing_or_cut_shard_of_a_snapshot_with_no_count(copy_of):
    root = copy_of("tf2.21.0-snapshot-default")
    file = shard_files(root)[1]
    plain, end = decompress_framed(file.read_bytes()), 0
    for _ in range(10):
        end += 16 + int.from_bytes(plain[end : end + 8], "little")
    file.write_bytes(compress_framed(plain[:end]))
    with pytest.raises(sio.IncompleteSnapshotError, match="later elements"):
        list(iter(sio.open(root)))
    shutil.rmtree(file.parent)
    with pytest.raises(sio.IncompleteSnapshotError, match=r"00000001\.shard is missing"):
        next(iter(sio.open(root)))
    assert not sio.verify(root).ok
    assert len(sio.open(root, structure=(0,) * 5)) == 6


def test_a_missing_legacy_file(copy_of):
    root = copy_of("tf2.8.4-legacy-none-shards")
    shard_files(root)[1].unlink()
    with pytest.raises(sio.IncompleteSnapshotError, match=r"00000001\.snapshot is missing"):
        sio.open(root)


def test_distributed_snapshots_that_are_not_whole(copy_of, tmp_path):
    root = copy_of("tf2.21.0-distributed-none")
    (root / "DONE").unlink()
    with pytest.raises(sio.IncompleteSnapshotError, match="DONE"):
        sio.open(root)
    (root / "ERROR").write_text("worker ran out of disk")
    with pytest.raises(sio.IncompleteSnapshotError, match="worker ran out of disk"):
        sio.open(root)
    assert sio.recover(root, tmp_path / "saved").num_elements == 40
    (root / "ERROR").rename(root / "DONE")
    (root / "chunks" / "chunk_0_1_9").write_bytes(b"")
    with pytest.raises(sio.IncompleteSnapshotError, match="chunk_0_1_9"):
        list(sio.open(root))
    (root / "chunks" / "chunk_0_0_9").unlink()
    with pytest.raises(sio.IncompleteSnapshotError, match="chunk_0_0"):
        sio.open(root)
