"""The blocks that the Ray reader makes, and what the Ray writer makes of a block. Run by test_other_libraries.py."""

from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from ray.data.block import BlockAccessor

import snapshot_io as sio
from snapshot_io.ray import _SnapshotDatasink, _SnapshotDatasource
from tests.support.every_kind import EVERY_KIND, HINTS
from tests.support.plain import plain

BIG = 2**53 + 1
NULL_IN_DICTIONARY = pa.array([BIG, None]).dictionary_encode(null_encoding="encode")


def blocks_of(snap, tasks=1):
    blocks = [block for task in _SnapshotDatasource(snap, None).get_read_tasks(tasks) for block in task()]
    for block in blocks:
        block.validate(full=True)
    return blocks


def write_block(path, *tables):
    with sio.begin(path) as transaction:
        written = _SnapshotDatasink(transaction).write(tables, SimpleNamespace(task_idx=0))
        return transaction.commit([written.part])


@pytest.mark.parametrize(
    "column",
    [
        NULL_IN_DICTIONARY,
        pa.ListArray.from_arrays([0, 2], NULL_IN_DICTIONARY),
        pa.StructArray.from_arrays([NULL_IN_DICTIONARY], ["id"]),
        pa.RunEndEncodedArray.from_arrays([1, 2], [BIG, None]),
        pa.array([[BIG, None]], pa.list_view(pa.int64())),
        pa.array([[(1, 2.5), (3, None)]], pa.map_(pa.int64(), pa.float64())),
        pa.array([[[{"a": 1}]]]),
    ],
    ids=lambda column: str(column.type),
)
def test_nulls_and_structs_are_kept_at_any_depth(path, column):
    assert [plain(element["v"]) for element in write_block(path, pa.table({"v": column}))] == column.to_pylist()


def test_a_repeated_name_is_refused(path):
    with pytest.raises(sio.SpecError, match=r"'v/a'.*several columns"):
        write_block(path, pa.table({"v": pa.StructArray.from_arrays([[1], [2]], ["a", "a"])}))


def test_encoded_columns_give_their_values(path):
    names = pa.chunked_array([pa.array([name]).dictionary_encode() for name in ("DE", "FR")])
    numbers = pa.DictionaryArray.from_arrays([0, 0], pa.array([BIG, None]))
    snap = write_block(path, pa.table({"name": names, "id": numbers, "list": [[BIG], []]}))
    assert [(e["name"], int(e["id"]), e["list"].tolist()) for e in snap] == [("DE", BIG, [BIG]), ("FR", BIG, [])]


@pytest.mark.parametrize("tasks", [1, 3])
def test_every_kind_goes_to_blocks_and_back(path, tasks):
    snap = sio.write(path / "a", EVERY_KIND, hints=HINTS)
    copy = write_block(path / "b", *blocks_of(snap, tasks))
    assert (plain(list(copy)), copy.spec) == (plain(EVERY_KIND), snap.spec)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (Decimal("1" * 50), pa.decimal256(50, 0)),
        ([{"a": 1, "b": Decimal("1.25")}], pa.large_list(pa.struct({"a": pa.int64(), "b": pa.decimal128(3, 2)}))),
    ],
)
def test_decimals_get_the_narrowest_type(path, value, kind):
    (block,) = blocks_of(sio.write(path, [{"v": value}]))
    assert (block["v"].type, block["v"].to_pylist()) == (kind, [value])


@pytest.mark.parametrize("value", [{"id": BIG}, {"in": {"id": BIG, "none": None}}, np.full((2, 2), BIG)], ids=str)
def test_integers_beside_a_none_reach_numpy_exactly(path, value):
    (block,) = blocks_of(sio.write(path, [{"v": None}, {"v": value}]))
    assert plain(list(BlockAccessor.for_block(block).to_numpy()["v"])[1:]) == [plain(value)]


def test_a_ragged_whose_items_vary_in_shape_is_lists(path):
    values = [sio.Ragged(np.ones((2, 1), int), [0, 0, 2]), None, sio.Ragged(np.ones((1, 2), int), [0, 1])]
    hints = {"v": sio.NullableSpec(sio.RaggedSpec((None, None, None), "int64", ragged_rank=1))}
    (block,) = blocks_of(sio.write(path / "a", [{"v": value} for value in values], hints=hints))
    expected = [[[], [[1], [1]]], None, [[[1, 1]]]]
    assert block["v"].to_pylist() == expected
    assert [plain(element["v"]) for element in write_block(path / "b", block)] == expected


def test_a_column_that_a_step_has_changed_is_written_as_it_is(path):
    (block,) = blocks_of(sio.write(path / "a", [{"v": np.int8(1)}]))
    changed = block.set_column(0, block.field(0).with_type(pa.float64()), [[0.5]])
    assert list(write_block(path / "b", changed)) == [{"v": 0.5}]


def test_appended_rows_need_not_fit_the_arrow_type_of_the_earlier_ones(path):
    sio.write(path, pa.table({"v": pa.array([b"ab"], pa.binary(2))}))
    with sio.begin(path, mode="append") as transaction:
        written = _SnapshotDatasink(transaction).write([pa.table({"v": [b"abc"]})], SimpleNamespace(task_idx=0))
        assert transaction.commit([written.part]).to_arrow()["v"].to_pylist() == [b"ab", b"abc"]
