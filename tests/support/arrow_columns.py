"""A column of each of Arrow's types that a snapshot takes."""

import datetime
from decimal import Decimal

import numpy as np

from tests.support.optional import need


def arrow_columns(pa):
    """Each has four rows, of which the second is null."""
    need("pandas")  # Without it, pyarrow can't give nanoseconds to Python, where the tests compare them.

    def column(values, kind):
        return pa.array([values[0], None, *values[1:]], kind)

    texts, day = ["é\0", "", "a longer text than a view holds"], 86_400_000
    point = pa.struct([pa.field("y", pa.int8(), nullable=False), pa.field("x", pa.string())])
    tensors = pa.fixed_shape_tensor(pa.float32(), [2, 2], dim_names=["h", "w"])
    pair = pa.field("pair", pa.list_(pa.int8(), 2), nullable=False)
    other = pa.opaque(pa.int16(), "thing", "vendor")
    columns = {
        "null": pa.nulls(4),
        "bool": column([True, False, True], pa.bool_()),
        "uint64": column([2**64 - 1, 0, 1], pa.uint64()),
        "float16": pa.array(np.array([0.5, 0, -2, 3], np.float16), mask=np.arange(4) == 1),
        "fixed binary": column([b"ab", b"\0\0", b"c\0"], pa.binary(2)),
        "decimal": column([Decimal("1.50"), Decimal(0), Decimal("-3.25")], pa.decimal128(9, 2)),
        "decimal32": column([Decimal("1.5"), Decimal(0), Decimal(7)], pa.decimal32(4, 1)),
        "decimal256": column([Decimal(10**45), Decimal(0), Decimal(1)], pa.decimal256(50, 2)),
        "date32": column([1, -5, 20_000], pa.date32()),
        "date64": column([day, -day, 0], pa.date64()),
        "seconds": column([1, 2, 3], pa.timestamp("s")),
        "zoned": column([1, 2, 3], pa.timestamp("ns", "Europe/Paris")),
        "duration": column([1, -2, 3], pa.duration("ms")),
        "time32": column([0, 5, 86_399], pa.time32("s")),
        "time64": column([0, 5, 10**9], pa.time64("us")),
        "times in a list": column([[datetime.time(1)], [], [None]], pa.list_(pa.time32("ms"))),
        "fixed list": column([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        "fixed list with a gap": column([["a", None], ["b", "c"], ["", ""]], pa.list_(pa.string(), 2)),
        "lists of one length": column([[1], [2], [3]], pa.list_(pa.field("own name", pa.int32(), nullable=False))),
        "empty lists": column([[], [], []], pa.list_(pa.list_(pa.string()))),
        "deep lists": column([[[[1]]], [[]], []], pa.large_list(pa.list_(pa.list_(pa.int16())))),
        "unequal lists": column([[[1], [2, 3]], [[]], [None]], pa.list_(pa.list_(pa.int64()))),
        "list view": column([[1], [], [2, 3]], pa.list_view(pa.int8())),
        "struct": column([{"y": 1, "x": None}, {"y": 2, "x": "a"}, {"y": 3, "x": ""}], point),
        "structs": column([[{"y": 1, "x": None}], [], [None]], pa.list_(point)),
        "map": column([[(1, 2)], [], [(3, 4), (5, 6)]], pa.map_(pa.int8(), pa.int8())),
        "empty maps": column([[], [], []], pa.map_(pa.string(), point)),
        "only nulls": pa.nulls(4, pa.list_(pa.timestamp("ms", "UTC"))),
        "no structs": column([[None], [], []], pa.list_(pa.struct([pair, pa.field("text", pa.string_view())]))),
        "dictionary": column(["b", "a", "b"], pa.string()).dictionary_encode(),
        "ordered": pa.DictionaryArray.from_arrays(
            column([2, 0, 2], pa.int8()), ["low", "unused", "high"], ordered=True
        ),
        "dictionaries": column([["b"], [], ["a", "b"]], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        "uuid": pa.uuid().wrap_array(column([bytes(16), b"a" * 16, b"b" * 16], pa.binary(16))),
        "json": pa.json_().wrap_array(column(['{"a":  1}', "null", "[]"], pa.string())),
        "tensor": tensors.wrap_array(column([[1, 2, 3, 4]] * 3, tensors.storage_type)),
        "extension": other.wrap_array(column([1, 2, 3], pa.int16())),
    }
    for kind in (pa.string(), pa.large_string(), pa.string_view()):
        columns[str(kind)] = column(texts, kind)
    for kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        columns[str(kind)] = column([text.encode() for text in texts], kind)
    return columns
