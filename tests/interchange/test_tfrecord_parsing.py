"""The columns of parsed records, beside protobuf's messages."""

import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from snapshot_io import _kernels
from snapshot_io._interchange import tfrecord_parsing
from snapshot_io._interchange.tfrecord_parsing import Records
from snapshot_io._proto.example_pb2 import SequenceExample
from tests.support.tfrecords import example, field, framed, ints, random_feature, sequence_example

KINDS = {None: 0, "bytes_list": 0x0A, "float_list": 0x12, "int64_list": 0x1A}
NAMES = ["", "a", "b", "a\0", "\0a", "é" * 20, "x" * 127]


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


def from_columns(records):
    def plain(feature):
        values = {kind: iter(own.tolist()) for kind, own in feature.values.items()}
        pairs = zip(feature.kinds.tolist(), feature.counts, strict=True)
        return iter([(kind, repr([next(values[kind]) for _ in range(count)])) for kind, count in pairs])

    bounds = np.cumsum([0] + [len(record) + 16 for record in records])
    parsed = tfrecord_parsing.parse_examples(Records(framed(records), bounds, None, 0, False))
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
def test_usual_records(count):
    rng = random.Random(count)
    records = [random_record(rng) for _ in range(count)]
    assert from_columns(records) == list(map(by_protobuf, records))


@pytest.mark.skipif(_kernels.compiled is None, reason="needs the compiled kernels")
def test_the_kernel_gets_an_unusual_layout_once_protobuf_has_rewritten_it(monkeypatch):
    monkeypatch.delattr(tfrecord_parsing, "_by_protobuf")
    records = [example(unpacked=field(3, b"\x08\x01\x08\x02")), field(1, field(1, field(1, b"no value")))]
    assert from_columns(records) == list(map(by_protobuf, records))


@pytest.mark.parametrize("rounds", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_changed_record_is_read_as_protobuf_reads_it_or_is_no_example(rounds):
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
            assert from_columns(records) == list(map(by_protobuf, records)) and is_example
        except tfrecord_parsing.NotAnExample as error:
            assert error.row == 1 and (not is_example or any(name[:1] == "\n" for name in message.context.feature))
    assert outcomes == {True, False}
