"""What the Ray writer makes of a block's columns. Run by test_other_libraries.py."""

from types import SimpleNamespace

import pyarrow as pa
import pytest

import snapshot_io as sio
from snapshot_io.ray._writing import _SnapshotDatasink

BIG = 2**53 + 1
NULL_IN_DICTIONARY = pa.array([BIG, None]).dictionary_encode(null_encoding="encode")


def write_block(path, table):
    with sio.begin(path) as transaction:
        written = _SnapshotDatasink(transaction).write([table], SimpleNamespace(task_idx=0))
        return transaction.commit([written.part])


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (NULL_IN_DICTIONARY, "'v' has nulls"),
        (pa.ListArray.from_arrays([0, 2], NULL_IN_DICTIONARY), "'v' has nulls"),
        (pa.StructArray.from_arrays([NULL_IN_DICTIONARY], ["id"]), "'v/id' has nulls"),
        (pa.RunEndEncodedArray.from_arrays([1, 2], [BIG, None]), "'v' has nulls"),
        (pa.array([[BIG, None]], pa.list_view(pa.int64())), "'v' has nulls"),
        (pa.array([[(1, 2.5), (3, None)]], pa.map_(pa.int64(), pa.float64())), "'v' has nulls"),
        (pa.array([[[{"a": 1}]]]), "lists of structs"),
        (pa.StructArray.from_arrays([[1], [2]], ["a", "a"]), "named 'v/a'"),
    ],
    ids=lambda case: str(getattr(case, "type", "")),
)
def test_what_would_be_lost_is_refused(path, column, words):
    with pytest.raises(sio.SpecError, match=words):
        write_block(path, pa.table({"v": column}))


def test_encoded_columns_give_their_values(path):
    names = pa.chunked_array([pa.array([name]).dictionary_encode() for name in ("DE", "FR")])
    numbers = pa.DictionaryArray.from_arrays([0, 0], pa.array([BIG, None]))
    snap = write_block(path, pa.table({"name": names, "id": numbers, "list": [[BIG], []]}))
    assert [(e["name"], int(e["id"]), e["list"].tolist()) for e in snap] == [("DE", BIG, [BIG]), ("FR", BIG, [])]
