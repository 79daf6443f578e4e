"""The parser in numpy, beside protobuf's own."""

import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from snapshot_io import _kernels
from snapshot_io._interchange.tfrecord import examples, lockstep
from snapshot_io._interchange.tfrecord.lockstep import ByteSpans, IrregularMessage, WireReader
from snapshot_io._interchange.tfrecord.records import Records
from snapshot_io._proto.example_pb2 import SequenceExample
from tests.support.tfrecords import example, framed, ints, random_feature, sequence_example, varint

KINDS = {None: 0, "bytes_list": 0x0A, "float_list": 0x12, "int64_list": 0x1A}
NAMES = ["", "a", "b", "a\0", "\0a", "seven77", "eight888", "eight889", "nine99999", "é" * 20, "x" * 127]


@pytest.fixture(autouse=True)
def without_the_kernel(monkeypatch):
    """tests/kernels compares that with this parser."""
    monkeypatch.setattr(_kernels, "compiled", None)


def random_record(rng, names=NAMES):
    context = {name: random_feature(rng) for name in rng.sample(names, rng.randrange(5))}
    if rng.random() < 0.5:
        return example(context) if context or rng.random() < 0.5 else b""
    steps = {name: [random_feature(rng) for _ in range(rng.randrange(4))] for name in rng.sample("stu", 2)}
    return sequence_example(context, **steps)


def by_protobuf(record):
    def plain(feature):
        kind = feature.WhichOneof("kind")
        return KINDS[kind], repr(list(getattr(feature, kind).value) if kind else [])

    message = SequenceExample.FromString(record)
    lists = {name: list(map(plain, steps.feature)) for name, steps in message.feature_lists.feature_list.items()}
    return {name: plain(feature) for name, feature in message.context.feature.items()}, lists


def by_numpy(records):
    def plain(feature):
        values = {kind: iter(own.tolist()) for kind, own in feature.values.items()}
        pairs = zip(feature.kinds.tolist(), feature.counts, strict=True)
        return iter([(kind, repr([next(values[kind]) for _ in range(count)])) for kind, count in pairs])

    bounds = np.cumsum([0] + [len(record) + 16 for record in records])
    parsed = examples.parse_examples(Records(framed(records), bounds, None, 0, False))
    results = [({}, {}) for _ in records]
    for name, feature in parsed.context.items():
        for row, value in zip(feature.rows, plain(feature), strict=True):
            results[row][0][name] = value
    for name, lists in parsed.feature_lists.items():
        steps = plain(lists.steps)
        for row, length in zip(lists.rows, lists.lengths, strict=True):
            results[row][1][name] = [next(steps) for _ in range(length)]
    return results


@pytest.mark.parametrize("count", [1, 20, 150])
@pytest.mark.parametrize("names", [NAMES, [*NAMES, "long" * 40]], ids=["hashed", "too long to hash"])
def test_usual_records_need_no_help_from_protobuf(monkeypatch, count, names):
    monkeypatch.delattr(examples, "_rewritten")
    rng = random.Random(count)
    records = [random_record(rng, names) for _ in range(count)]
    assert by_numpy(records) == list(map(by_protobuf, records))


@pytest.mark.parametrize("few_cursors", [0, 32])
@pytest.mark.parametrize("rounds", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_changed_record_is_read_as_protobuf_reads_it_or_is_no_example(monkeypatch, few_cursors, rounds):
    monkeypatch.setattr(lockstep, "_FEW_CURSORS", few_cursors)
    rng, outcomes = random.Random(rounds), set()
    for _ in range(rounds):
        record = bytearray(random_record(rng, NAMES[:4]) or example(a=ints(1)))
        start = rng.randrange(min(len(record), rng.choice([20, 1000])))
        record[start : start + rng.choice([0, 1, 1, 1])] = rng.choice([b"", b"\n", b"\x12", b"\x80", rng.randbytes(1)])
        records = [example(a=ints(1)), bytes(record)]
        try:
            message = SequenceExample.FromString(records[1])
            size = message.ByteSize()
            message.DiscardUnknownFields()
            is_example = message.ByteSize() == size
        except DecodeError:
            is_example = False
        outcomes.add(is_example)
        try:
            assert by_numpy(records) == list(map(by_protobuf, records)) and is_example
        except examples.NotAnExample as error:
            assert error.row == 1 and (not is_example or any(name[:1] == "\n" for name in message.context.feature))
    assert outcomes == {True, False}


def test_names_whose_hashes_collide_are_told_apart(monkeypatch):
    monkeypatch.setattr(lockstep, "_HASH_FACTOR", np.uint64(0))
    records = [example({"first---the same": ints(1)}), example({"second--the same": ints(2)})]
    assert by_numpy(records) == list(map(by_protobuf, records))


def packed(*contents):
    bounds = np.cumsum([8, *map(len, contents)])
    return WireReader(bytes(8) + b"".join(contents)).integers(ByteSpans(bounds[:-1], bounds[1:]))


@pytest.mark.parametrize("piece", [1, 7, 1000])
@pytest.mark.parametrize("bits", [7, 14, 15, 28, 29, 56, 57, 63, 64])
def test_varints_of_every_length(monkeypatch, piece, bits):
    monkeypatch.setattr(lockstep, "_VARINT_PIECE", piece)
    groups = [[], [2**bits - 1], [], [2**n for n in range(bits)], [0, 2**bits - 1, 1], []]
    counts, values = packed(*(b"".join(map(varint, group)) for group in groups))
    assert counts.tolist() == list(map(len, groups))
    assert values.view(np.uint64).tolist() == [value for group in groups for value in group]


@pytest.mark.parametrize("piece", [1, 1000])
@pytest.mark.parametrize("content", [b"\x80", b"\x01\x80", b"\x80" * 10 + b"\x01", b"\x80" * 30 + b"\x01"])
def test_a_varint_that_is_cut_or_too_long(monkeypatch, piece, content):
    monkeypatch.setattr(lockstep, "_VARINT_PIECE", piece)
    with pytest.raises(IrregularMessage):
        packed(content, b"\x01")
