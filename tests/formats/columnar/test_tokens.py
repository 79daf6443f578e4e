"""A tokenizer's ids, in the forms in which people store them."""

import sys

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._formats.columnar.frames import INDEX, START
from snapshot_io._proto.snapshot_pb2 import ShardSummary
from tests.support.elements import assert_same, shard_files
from tests.support.forging import frames_in
from tests.support.native import read_record
from tests.support.varied import PATCHES_SAMPLE, stored_as, token_ids, tokenized

needs_kernels = pytest.mark.skipif(_kernels.compiled is None, reason="only the extension writes patches")
IDS = token_ids(1000)


def padded(rows, value, length=256):
    return [np.pad(row, (0, length - len(row)), constant_values=value) for row in rows]


# With the bits that each may take for a real token. Plain packing would take 16, or 18 for the large vocabulary.
FORMS = {
    "int32": (IDS, 14.5),
    "uint16": ([ids.astype(np.uint16) for ids in IDS], 14.5),
    "int64": ([ids.astype(np.int64) for ids in IDS], 14.5),
    "lists": ([ids.tolist() for ids in IDS], 14.5),
    "a large vocabulary": (token_ids(1000, 250_000), 16.5),
    "words after a thousand unused ids": ([np.r_[101, ids, 102] for ids in token_ids(1000, 30_522, 999)], 14.5),
    "padded with 0": (padded(IDS, 0), 17),
    "padded with the last id": (padded(IDS, 50_256), 19),
    "labels without the prompt": ([np.where(np.arange(len(ids)) < 0.7 * len(ids), -100, ids) for ids in IDS], 9),
    "labels of masked words": ([np.where(ids % 7 == 3, ids, -100) for ids in IDS], 4.5),
}


@needs_kernels
@pytest.mark.parametrize("form", FORMS)
def test_ids_are_patched_and_small(path, form):
    rows, bits = FORMS[form]
    snap = sio.write(path, ({"x": row} for row in rows))
    assert stored_as(path) == {"x": "patched"}
    assert 8 * snap.info.stored_bytes < bits * sum(map(len, IDS))
    assert [element["x"].tolist() for element in snap] == [list(row) for row in rows]
    assert [snap[i]["x"].tolist() for i in range(0, 1000, 7)] == [list(row) for row in rows[::7]]


@pytest.mark.parametrize(
    ("rows", "share"),
    [
        pytest.param(padded([np.ones_like(ids) for ids in IDS], 0), 0.03, id="attention masks"),
        pytest.param([ids for ids in IDS[:200] for _ in range(8)], 0.12, id="each row eight times"),
        pytest.param([np.r_[IDS[28], ids[:20]] for ids in IDS], 0.12, id="one long prompt"),
    ],
)
def test_what_repeats_stays_much_smaller_than_patches_would_make_it(path, rows, share):
    snap = sio.write(path, ({"x": row} for row in rows))
    assert stored_as(path) != {"x": "patched"}
    assert snap.info.stored_bytes < share * sum(row.nbytes for row in rows)


def test_a_higher_level_gives_up_no_size_for_speed(path):
    sio.write(path, ({"x": ids} for ids in IDS), level=2)
    assert stored_as(path) != {"x": "patched"}


def test_ids_that_the_sample_didnt_foresee_are_kept(path):
    rows = [ids.astype(np.int64) for ids in IDS]
    rows[500] = np.array([2**63 - 1, -(2**63), -1, 2**16, 2**32])
    assert_same(sio.write(path, rows), rows)


@needs_kernels
def test_a_new_length_is_checked_without_python(path):
    called = set()
    with sio.Writer(path, spec=sio.TensorSpec((None, 2), np.int32)) as writer:
        sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_name))
        try:
            for length in range(1, 50):
                writer.write(np.ones((length, 2), np.int32))
        finally:
            sys.setprofile(None)
        assert "write" in called and "_checked" not in called
        for shape in [(50, 3), (50,), (50, 2, 1)]:
            with pytest.raises(sio.SpecError, match="expected"):
                writer.write(np.ones(shape, np.int32))
    assert [len(element) for element in sio.open(path)] == list(range(1, 50))


def test_patches_are_read_with_and_without_the_extension():
    snap, expected = sio.open(PATCHES_SAMPLE), tokenized(40)
    assert_same([snap[i] for i in range(40)], expected)
    assert_same(snap[[39, 3, 20, 3]], [expected[i] for i in (39, 3, 20, 3)])


def names_patches(path):
    """Whether the manifest does, and whether each shard's start and index do."""
    frames = [frame for file in shard_files(path) for frame in frames_in(file) if frame[0].kind in (START, INDEX)]
    named = [read_record(path).manifest, *(ShardSummary.FromString(header) for _, header, _ in frames)]
    return ["patches" in each.features.to_read for each in named]


@needs_kernels
def test_the_feature_is_named_just_where_patches_are_used(path, tmp_path):
    counters = [np.arange(200, dtype=np.int32)] * 1000
    sio.write(path, counters)
    assert names_patches(path) == [False] * 3
    sio.write(path, IDS, mode="append")
    assert sorted(names_patches(path)) == [False] * 2 + [True] * 3
    assert [list(shard.features) for shard in read_record(path).manifest.shards] == [[], ["patches"]]
    sio.merge([path], tmp_path / "merged")
    assert names_patches(tmp_path / "merged")[0]
    sio.write(tmp_path / "later", counters + IDS, block_bytes=100_000)
    assert names_patches(tmp_path / "later") == [True, False, True]


@needs_kernels
def test_a_resume_names_the_feature_of_the_shards_that_it_takes_over(path):
    def interrupted():
        yield from IDS
        raise RuntimeError("preempted")

    options = {"mode": "resume", "block_bytes": 100_000, "shard_bytes": 1, "threads": 1}
    with pytest.raises(RuntimeError, match="preempted"):
        sio.write(path, interrupted(), **options)
    first = shard_files(path)[0]
    assert_same(sio.write(path, IDS, **options), IDS)
    shards = read_record(path).manifest.shards
    assert (path / shards[0].name, shards[0].features) == (first, ["patches"])
