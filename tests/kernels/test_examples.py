"""The kernel that parses Examples, against protobuf."""

import gc
import random

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._base.limits import MAX_FEATURES
from tests.fuzz.kernel_targets import AN_EXAMPLE, examples_agree, in_python
from tests.support.elements import exact
from tests.support.memory import kept_bytes, tracing
from tests.support.tfrecords import (
    entry,
    example,
    field,
    ints,
    random_feature,
    saved,
    sequence_example,
    strings,
)

pytestmark = pytest.mark.skipif(_kernels.compiled is None, reason="needs the compiled kernels")

NAMES = ["", "a", "b", "a\0", "\0a", "é" * 20, "x" * 200]


def random_examples(rng, count):
    """Each name keeps its kind, but may be absent, have no kind, or be an empty list of another."""
    kinds = {name: rng.randrange(4) for name in NAMES}

    def feature(name):
        return random_feature(rng, kinds[name]) if rng.random() < 0.8 else rng.choice([b"", ints(), strings()])

    return [example({name: feature(name) for name in rng.sample(NAMES, rng.randrange(7))}) for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_usual_examples(seed):
    rng = random.Random(seed)
    assert examples_agree([*random_examples(rng, rng.choice([1, 30, 300])), b""])


@pytest.mark.parametrize("seed", range(10))
def test_sequence_examples_and_kinds_that_change(seed):
    rng = random.Random(seed)

    def record():
        context = {name: random_feature(rng) for name in rng.sample(NAMES, rng.randrange(4))}
        steps = {name: [random_feature(rng) for _ in range(rng.randrange(4))] for name in rng.sample("abs", 2)}
        return sequence_example(context, **steps) if rng.random() < 0.8 else example(context)

    assert examples_agree([record() for _ in range(rng.choice([1, 30, 300]))])


@pytest.mark.parametrize("seed", range(5))
def test_an_import_is_the_same_on_both_paths(tmp_path, seed):
    file = saved(tmp_path / "a.tfrecord", random_examples(random.Random(seed), 200))
    ours, twin = sio.convert(file, tmp_path / "ours"), in_python(sio.convert, file, tmp_path / "twin")
    assert (ours.spec, list(map(exact, ours))) == (twin.spec, list(map(exact, twin)))


def test_integers_of_every_length_and_the_bits_of_floats():
    numbers = [2**bits - less for bits in range(63) for less in (0, 1)] + [-1, 2**63 - 1, -(2**63)]
    odd_floats = field(2, field(1, np.array([0x7F800001, 0xFFC12345, 0x80000000], "<u4").tobytes()))
    data = example(i=ints(*numbers), f=odd_floats)
    assert examples_agree([data])
    integers, fractions = _kernels.compiled.parse_examples(data, np.array([0]), np.array([len(data)]))
    assert integers[9].tolist() == numbers
    assert fractions[8].view("<u4").tolist() == [0x7F800001, 0xFFC12345, 0x80000000]


@pytest.mark.parametrize(
    "record",
    [
        field(2, b"") + field(1, b""),
        field(2, entry("twice", b"") + entry("twice", b"")),
        field(2, entry("steps", field(2, ints(1)))),
        example({"\nnested": b""}),
        field(1, entry("twice", ints(1)) + entry("twice", ints(2))),
        field(1, field(1, field(1, b"\xff") + field(2, ints(1)))),
        field(1, field(1, field(2, ints(1)) + field(1, b"late"))),
        example(i=field(3, b"\x08\x01")),
        example(i=field(3, field(1, b"\x01") + field(1, b"\x02"))),
        example(i=field(3, field(1, b"\x01\x80"))),
        example(i=field(3, field(1, b"\x80" * 10 + b"\x01"))),
        example(f=field(2, field(1, b"abcde"))),
        example(other=field(4, b"")),
        example(other=b"\0"),
    ],
)
def test_what_is_unusual_is_handed_back(record):
    assert not examples_agree([AN_EXAMPLE, record])


@pytest.mark.parametrize("count", [MAX_FEATURES, MAX_FEATURES + 1])
def test_many_names(count):
    record = example({f"name {number}": ints(number) for number in range(count)})
    assert examples_agree([record, record]) == (count == MAX_FEATURES)


@pytest.mark.parametrize("record", [AN_EXAMPLE, sequence_example({"a": ints(1)}, a=[ints(2, 300), b"", strings(b"s")])])
def test_every_change_of_one_byte(record):
    verdicts = {
        examples_agree([record, record[:at] + bytes([byte]) + record[at + 1 :]])
        for at in range(len(record))
        for byte in (0, 1, 0x0A, 0x12, 0x1A, 0x7F, 0x80, 0xFF, record[at] ^ 1)
    }
    assert verdicts == {True, False}


@pytest.mark.parametrize(("start", "stop"), [(-1, 0), (1, 0), (0, len(AN_EXAMPLE) + 1), (2**62, 2**63 - 1)])
def test_a_record_outside_the_data(start, stop):
    assert _kernels.compiled.parse_examples(AN_EXAMPLE, np.array([start]), np.array([stop])) is None


def test_parsing_leaks_nothing():
    too_long = example(i=field(3, field(1, b"\x80" * 10 + b"\x01")))  # Only the second walk notices it.

    def parse():
        for data in [AN_EXAMPLE, too_long, b"\xff"] * 100:
            _kernels.compiled.parse_examples(data, np.array([0]), np.array([len(data)]))
        gc.collect()
        return kept_bytes()

    with tracing():
        before, after = [parse() for _ in range(3)][1:]
    assert after - before < 100 * 16
