"""What the Ray writer makes of a block's columns. Run by test_other_libraries.py."""

from types import SimpleNamespace

import pyarrow as pa
import pytest

import snapshot_io as sio
from snapshot_io.ray._writing import _SnapshotDatasink
from tests.support.plain import plain

BIG = 2**53 + 1
NULL_IN_DICTIONARY = pa.array([BIG, None]).dictionary_encode(null_encoding="encode")


def write_block(path, table):
    with sio.begin(path) as transaction:
        written = _SnapshotDatasink(transaction).write([table], SimpleNamespace(task_idx=0))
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
