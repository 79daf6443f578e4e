"""Arrow tables of random types, with nulls at every depth, in slices and chunks."""

import random
from contextlib import suppress
from decimal import Decimal

import pyarrow as pa

_TEXTS = ["", "a", "é\0", "null", "a longer text than a view holds", "日本"]


def _leaves():
    integers = [pa.int8(), pa.uint8(), pa.int32(), pa.int64(), pa.uint64()]
    strings = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]
    times = [pa.date32(), pa.timestamp("ms"), pa.timestamp("us", "Asia/Tokyo"), pa.duration("us"), pa.time32("ms")]
    categories = [pa.dictionary(pa.int8(), pa.string()), pa.dictionary(pa.int32(), pa.int64(), ordered=True)]
    others = [pa.null(), pa.bool_(), pa.float32(), pa.float64(), pa.decimal128(9, 2), pa.binary(2)]
    return integers + strings + times + categories + others


def random_field(rng: random.Random, name, depth=3):
    kind = rng.choice(_leaves())
    if depth and rng.random() < 0.65:
        item, other = (random_field(rng, name, depth - 1) for name in ("item", "other"))
        kind = rng.choice(
            [
                pa.list_(item),
                pa.list_(item),
                pa.large_list(item),
                pa.list_view(item),
                pa.list_(item, rng.choice([1, 2])),
                pa.struct([other, item]),
                pa.map_(rng.choice([pa.string(), pa.int8()]), item.with_name("value")),
            ]
        )
    return pa.field(name, kind, nullable=pa.types.is_null(kind) or rng.random() < 0.8)


def random_value(rng, field, gaps, lengths):
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_null(kind) or (field.nullable and rng.random() < gaps):
        return None
    if pa.types.is_struct(kind):
        return {member.name: random_value(rng, member, gaps, lengths) for member in kind}
    if pa.types.is_map(kind):
        halves = kind.key_field, kind.item_field
        return [tuple(random_value(rng, half, gaps, lengths) for half in halves) for _ in range(rng.choice(lengths))]
    if kind.num_fields:
        length = getattr(kind, "list_size", rng.choice(lengths))
        return [random_value(rng, kind.value_field, gaps, lengths) for _ in range(length)]
    if pa.types.is_integer(kind):
        return rng.choice([0, 1, 7, 2 ** (kind.bit_width - pa.types.is_signed_integer(kind)) - 1])
    if pa.types.is_temporal(kind):
        return rng.choice([0, 1, 20_000])
    if "string" in str(kind):
        return rng.choice(_TEXTS)
    if "binary" in str(kind):
        return rng.choice([b"\0\0", b"\xffa"] if kind == pa.binary(2) else [b"", b"\0", b"\xff" * 20])
    if pa.types.is_decimal(kind):
        return Decimal(rng.choice(["0.00", "-1.25", "1234567.80"]))
    return rng.random() < 0.5 if pa.types.is_boolean(kind) else rng.choice([0.0, 1.0, -2.5, float("inf")])


def random_table(rng, schema):
    """Each chunk is a slice of a longer array, and has its own share of nulls and its own dictionaries."""
    batches, wanted = [], rng.choice([1, 1, 3])
    while len(batches) < wanted:
        gaps, lengths = rng.choice([0, 0, 0.3, 0.9]), rng.choice([[0], [1], [2], [0, 1], [0, 1, 2, 3]])
        start, count = rng.choice([0, 3]), rng.choice([0, 1, 2, 9])
        columns = [
            pa.array([random_value(rng, field, gaps, lengths) for _ in range(start + count + 1)], field.type)
            for field in schema
        ]
        # pyarrow builds some types wrongly inside a null struct.
        with suppress(pa.ArrowInvalid):
            (batch := pa.record_batch(columns, schema=schema)).validate(full=True)
            batches.append(batch.slice(start, count))
    return pa.Table.from_batches(batches, schema)
