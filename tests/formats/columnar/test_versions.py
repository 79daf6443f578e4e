"""Version 1001 goes on working, alone and among shards of version 1002."""

import json
import shutil

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._formats.columnar.frames import FRAME_BYTES
from snapshot_io._proto.snapshot_pb2 import ShardSummary
from snapshot_io._schema.schema import Schema
from tests.support.elements import assert_same, contents, flip, ids, records, shard_files
from tests.support.forging import forge_block, frames_in
from tests.support.native import read_record
from tests.support.version_1001 import put_1001


def shard_versions(path):
    shards = read_record(path).manifest.shards
    return [ShardSummary.FromString(frames_in(path / shard.name)[-1][1]).version or 1001 for shard in shards]


def assert_holds(path, elements):
    snap = sio.open(path)
    assert snap.info.version == 1002
    assert not any(shard.block_elements for shard in read_record(path).manifest.shards)
    assert_same(snap, elements)
    assert_same([snap[i] for i in range(len(snap))], elements)
    assert sorted(ids(snap.shuffle(0, window_bytes=1000))) == sorted(ids(elements))
    assert sio.verify(path).ok


def test_an_append_rewrites_no_shard(path):
    before = contents(put_1001(path, "thirty"))
    assert sio.open(path).info.version == 1001
    snap = sio.write(path, records(5, 30), mode="append")
    assert_holds(path, records(35))
    assert (shard_versions(path), snap.metadata) == ([1001, 1001, 1002], {"by": "b34acd6"})
    assert all((path / name).read_bytes() == data for name, data in before.items() if name.endswith(".snapshot"))


def test_an_append_to_an_empty_snapshot(path):
    sio.write(put_1001(path, "empty"), records(3), mode="append")
    assert_holds(path, records(3))
    (path / "snapshot.metadata").unlink()
    sio.recover(path, path.with_name("out"))
    assert_holds(path.with_name("out"), records(3))


@pytest.mark.parametrize("name", ["interrupted", "interrupted-append"])
def test_a_resume_keeps_the_finished_shards(path, name):
    with sio.Writer(put_1001(path, name), mode="resume") as writer:
        assert writer.num_elements == 30
        for element in records(10, 30):
            writer.write(element)
    assert_holds(path, records(40))
    assert shard_versions(path)[-3:] == [1001, 1001, 1002]
    assert sio.open(path).metadata == {"by": "b34acd6"}


def test_a_run_with_shards_of_both_versions_is_resumed_and_recovered(path):
    writer = sio.Writer(put_1001(path, "interrupted"), mode="resume")
    writer.write(records(1, 30)[0])
    writer.checkpoint()
    writer.abort()
    sio.recover(path, path.with_name("out"))
    assert_holds(path.with_name("out"), records(31))
    sio.write(path, records(33), mode="resume")
    assert_holds(path, records(33))
    assert shard_versions(path) == [1001, 1001, 1002, 1002]


def test_a_merge_copies_the_files_of_both_versions(path):
    old, new = put_1001(path.with_name("old"), "thirty"), path.with_name("new")
    sio.write(new, records(4, 50))
    sio.merge([new, old], path)
    assert_holds(path, records(4, 50) + records(30))
    assert [file.read_bytes() for file in shard_files(path)] == [
        file.read_bytes() for file in shard_files(new) + shard_files(old)
    ]


def test_an_interrupted_run_is_recovered(path):
    report = sio.recover(put_1001(path, "interrupted"), path.with_name("out"))
    assert report.num_elements > 30
    assert_holds(path.with_name("out"), records(report.num_elements))


@pytest.mark.parametrize("keeps_metadata", [True, False])
def test_an_old_shard_that_lost_its_index_is_read_by_its_first_frame(path, keeps_metadata):
    """That frame has the shape of the first block only."""
    (file,) = shard_files(put_1001(path, "growing"))
    sio.write(path, [np.arange(5)], mode="append")
    file.write_bytes(file.read_bytes()[: read_record(path).manifest.shards[0].index_offset])
    if not keeps_metadata:
        (path / "snapshot.metadata").unlink()
    sio.recover(path, path.with_name("out"))
    assert_same(sio.open(path.with_name("out")), [np.arange(size) for size in (2, 2, 3, 4, 5)])


@pytest.mark.parametrize("appended", [False, True])
def test_an_old_shard_with_no_summary_is_trusted_only_where_nothing_can_have_widened(path, appended):
    (file,) = shard_files(put_1001(path, "growing"))
    if appended:
        sio.write(path, [np.arange(5)], mode="append")
    flip(file, FRAME_BYTES)
    flip(file, -1)
    assert sio.recover(path, path.with_name("out")).lost == ([(0, 4)] if appended else [])


def test_blocks_alone_are_enough_to_recover(path):
    sio.write(path, records(20), block_bytes=300)
    (file,) = shard_files(path)
    data = file.read_bytes()
    file.write_bytes(bytes(100) + data[100 : read_record(path).manifest.shards[0].index_offset])
    (path / "snapshot.metadata").unlink()
    sio.recover(path, path.with_name("out"))
    assert_same(sio.open(path.with_name("out")), records(20))


@pytest.mark.parametrize("schema", [Schema(sio.TensorSpec((), "datetime64[s]")).to_json(), "", "{"])
def test_a_block_is_never_read_under_another_schema_than_its_own(path, schema):
    def change(header, body):
        header.schema = schema
        return body

    sio.write(path, [1, 2])
    forge_block(path, change)
    for read in (list, lambda snap: snap[0]):
        with pytest.raises(sio.CorruptSnapshotError, match="spec"):
            read(sio.open(path))
    assert sio.verify(path).lost == [(0, 2)]


def test_a_reader_of_version_1001_finds_no_block_and_a_kind_that_names_the_version(path):
    sio.write(path, [1, 2])
    start, block, index = frames_in(shard_files(path)[0])
    assert block[0].kind != 2
    for _, header, _ in (start, index):
        summary = ShardSummary.FromString(header)
        assert not summary.blocks
        assert json.loads(summary.schema_1001)["spec"]["kind"] == "format version 1002"


def test_damage_to_one_copy_of_a_header_costs_a_read_that_block_and_recover_nothing(path):
    sio.write(path, range(30), block_bytes=80)
    intact = shutil.copytree(path, path.with_name("intact"))
    flip(shard_files(path)[0], -1)
    assert list(sio.open(path)[:20]) == list(range(20))
    with pytest.raises(sio.CorruptSnapshotError, match="copy of a block's header"):
        sio.open(path)[29]
    report = sio.recover(path, path.with_name("out"))
    assert (len(report.problems), report.lost) == (1, [])
    with pytest.raises(sio.CorruptSnapshotError, match="index's checksum"):
        sio.merge([intact, path], path.with_name("merged"))


@pytest.mark.parametrize("lost", ["nothing", "index", "metadata", "metadata and indexes"])
def test_old_shards_are_read_as_a_later_append_has_widened_them(path, lost):
    sio.write(put_1001(path, "one"), [0.5], mode="append")
    sio.write(path, [None], mode="append")
    assert (list(sio.open(path)), sio.open(path)[0].dtype) == ([1.0, 0.5, None], np.float64)
    if "index" in lost:
        for shard in read_record(path).manifest.shards:
            (path / shard.name).write_bytes((path / shard.name).read_bytes()[: shard.index_offset])
    if "metadata" in lost:
        (path / "snapshot.metadata").unlink()
    sio.recover(path, path.with_name("out"))
    assert list(sio.open(path.with_name("out"))) == [1.0, 0.5, None]


def test_an_interrupted_shard_takes_the_join_of_its_blocks_schemas(path):
    elements = [None] * 3 + [{"a": 1}] * 3 + [{"a": 0.5, "b": "x"}] * 3
    written = list(sio.write(path, elements, block_bytes=1))
    (file,) = shard_files(path)
    file.write_bytes(file.read_bytes()[: read_record(path).manifest.shards[0].index_offset])
    (path / "snapshot.metadata").unlink()
    sio.recover(path, path.with_name("out"))
    assert_same(sio.open(path.with_name("out")), written)


def test_an_old_value_is_never_rounded_to_fit_the_shards_beside_it(path):
    forge_block(put_1001(path, "one"), lambda header, body: body[:-8] + (2**53 + 1).to_bytes(8, "little"))
    assert list(sio.open(path)) == [2**53 + 1]
    other = path.with_name("other")
    run_id = sio.write(other, [0.5]).info.run_id
    (other / run_id).rename(path / run_id)
    (path / "snapshot.metadata").unlink()
    with pytest.raises(sio.CorruptSnapshotError, match="Nothing"):
        sio.recover(path, path.with_name("out"))
    assert sio.recover(path / run_id, path.with_name("out")).num_elements == 1
