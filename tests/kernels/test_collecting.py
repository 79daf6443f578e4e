"""The kernels that collect elements, against the collectors that they stand in for."""

import _thread
import collections
import copy
import dataclasses
import gc
import itertools
import signal
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._base.errors import TypeMismatch
from snapshot_io._base.limits import MAX_BLOCK_ELEMENTS, MIB
from snapshot_io._columns.containers import VarLen
from snapshot_io._formats.registry import FORMATS
from snapshot_io._ingest.inference import TypeInferrer
from snapshot_io._kernels.collecting import Pieces
from snapshot_io._schema.collectors import ArrayCollector
from snapshot_io._schema.field_type import Collecting, type_of, type_to_json
from snapshot_io._schema.schema import Schema
from snapshot_io._views.value_scan import ValueScanner
from snapshot_io._write.buffer import BlockBuffer
from tests.support.elements import exact
from tests.support.injection import at_every_line
from tests.support.memory import kept_bytes, tracing
from tests.support.record_strategies import random_records, randoms

pytestmark = pytest.mark.skipif(_kernels.compiled is None, reason="needs the compiled kernels")

Point = collections.namedtuple("Point", "x y")
Row = dataclasses.make_dataclass("Row", ["a", "b"])


def new_buffer(spec=None, block_bytes=None, widen=True, rounds=False):
    schema = None if spec is None else Schema(type_of(spec, is_declared=True))
    fitter = TypeInferrer(Collecting(round_floats=rounds), {}, widen)
    return BlockBuffer(schema, 0, block_bytes, FORMATS["columnar"], fitter, ValueScanner())


def blocks_of(buffer):
    buffer.end_block()
    return list(iter(buffer.take_block, None))


def described(block):
    parts = [(c.values, c.shapes) if isinstance(c, VarLen) else c for c in block.joined().columns]
    return type_to_json(block.schema.root, False), block.size, list(map(exact, parts))


def values_in(buffer):
    return [value for b in blocks_of(buffer) for value in b.schema.root.elements(b.joined().columns, b.size)]


def add_all(buffer, elements):
    elements = iter(elements)
    while buffer.add_until_full(elements):
        buffer.end_block()


def add_each(buffer, elements):
    for element in elements:
        if buffer.add(element):
            buffer.end_block()


def outcome(add, elements, **options):
    """The blocks and the errors of a write that skips what is refused."""
    buffer, errors = new_buffer(**options), []
    while True:
        try:
            add(buffer, elements)
        except sio.SnapshotError as error:
            errors.append((type(error), str(error)))
        else:
            return list(map(described, blocks_of(buffer))), errors


def assert_twins_agree(make_elements, **options):
    with mock.patch.object(_kernels, "compiled", None):
        expected = outcome(add_all, iter(make_elements()), **options)
    for add in (add_all, add_each):
        assert outcome(add, iter(make_elements()), **options) == expected
    return expected


def check_random_records(random):
    # A kernel takes a value only once its type and shape are known, so each comes several times.
    elements = random.choices(random_records(random), k=24)
    assert_twins_agree(lambda: elements, block_bytes=random.choice([20, 200, None]), widen=random.random() < 0.7)


@settings(max_examples=10)
@given(random=randoms)
def test_a_few_random_records(random):
    check_random_records(random)


@pytest.mark.slow
@settings(max_examples=150)
@given(random=randoms)
def test_many_random_records(random):
    check_random_records(random)


class Int(int):
    pass


class Text(str):
    pass


DTYPES = [*"?bhilBHILefdF", "m8[s]", "M8[s]", ml_dtypes.bfloat16]
EDGES = [
    sign * 2**power + step
    for power in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64)
    for sign in (1, -1)
    for step in (-1, 0, 1)
]
NUMBERS = [0, 1, -1, *EDGES, 10**30, True, False, Int(3), 0.5, 0.1, -0.0, 3.0, 1e300, 1e-300, np.nan, -np.inf, 1j]
NUMBERS += [np.ones((), dtype)[()] for dtype in DTYPES] + [np.longlong(5), np.uint64(2**64 - 1), None, "1"]
NUMBERS += [np.uint32(0x7FC00123).view(np.float32), float(np.uint64(0xFFF8000000000123).view(np.float64))]


@pytest.mark.parametrize("dtype", DTYPES)
def test_numbers_at_the_edges_of_each_dtype(dtype):
    blocks, errors = assert_twins_agree(lambda: NUMBERS, spec=sio.TensorSpec((), dtype))
    assert blocks and errors


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_lists_of_numbers_at_the_edges_of_each_dtype(dtype, rounds):
    lists = [np.ones(2, dtype), [], [], *([a, b] for a in NUMBERS for b in (a, 1, 0.5))]
    blocks, errors = assert_twins_agree(lambda: lists, spec=sio.TensorSpec((None,), dtype), rounds=rounds)
    assert blocks and errors


@pytest.mark.parametrize("dtype", ["i4", "f8", "m8[s]"])
def test_arrays_of_every_layout(dtype):
    plain = np.arange(6).astype(dtype).reshape(2, 3)
    unaligned = np.frombuffer(b"\0" + plain.tobytes(), dtype, offset=1).reshape(2, 3)
    arrays = [plain, plain[::-1], np.asfortranarray(plain), np.broadcast_to(plain[0], (2, 3)), unaligned, plain.T]
    arrays += [plain.astype(plain.dtype.newbyteorder()), np.ma.array(plain, mask=plain == plain[0, 1]), plain[:0]]
    arrays += [plain.view(np.recarray), plain.astype("i8").astype("m8[ms]"), plain.astype("u4"), plain.reshape(-1)]
    for spec in (None, sio.TensorSpec((None, 3), dtype)):
        assert_twins_agree(lambda: arrays * 2, spec=spec)


def test_containers_and_strings_of_every_kind():
    missing = collections.defaultdict(lambda: "made up", a=1)
    dicts = [{"a": 1, "b": "x"}, {"b": "\udc80é", "a": 2}, collections.OrderedDict(a=3, b=Text("y")), Row(4, "z")]
    dicts += [missing, {"a": 1, "c": "x"}, {"a": 1, "b": "x", "c": 0}, {"a": 1, "b": b"x"}, {"a": 1, "b": np.ma.masked}]
    tuples = [(1, 2), Point(3, 4), (1,), [1, 2], (1, "x"), None, (1, None)]
    for values, widen in itertools.product((dicts, tuples), (False, True)):
        for elements in (values, [{"items": [values[0], value]} for value in values]):
            assert_twins_agree(lambda elements=elements: elements * 2, widen=widen)
    assert list(missing) == ["a"]


def chat(i):
    turns = [{"role": "user", "content": b"%d" % i, "ids": [i, 1], "x": np.full(2, i / 2)}] * (1 + i % 3)
    return {"id": i, "turns": turns, "pair": (i / 2, np.int8(1)), "score": None if i % 2 else 0.5} | (
        {"rare": True} if i % 3 else {}
    )


def test_the_usual_values_never_reach_python():
    buffer, called = new_buffer(), set()
    add_all(buffer, map(chat, range(20)))
    elements = iter([chat(i) for i in range(600)])
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_name))
    try:
        buffer.add_until_full(elements)
    finally:
        sys.setprofile(None)
    assert called == {"add_until_full"} and buffer.num_elements == 620


def test_blocks_end_at_the_same_elements():
    blocks, _ = assert_twins_agree(lambda: range(MAX_BLOCK_ELEMENTS + 5))
    assert [size for _, size, _ in blocks] == [MAX_BLOCK_ELEMENTS, 5]
    assert_twins_agree(lambda: (np.full(size, size % 251, np.uint8) for size in [5, 2 * MIB + 1, 0, MIB // 3] * 3))


def test_an_element_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(FORMATS["columnar"], "max_element_bytes", 100)
    blocks, errors = assert_twins_agree(lambda: [b"a", b"b", bytes(93), bytes(92)])
    assert blocks[0][1] == 3 and len(errors) == 1


class Calling:
    """A value that calls `action` when it is converted."""

    def __init__(self, action):
        self.action = action

    def __array__(self, dtype=None, copy=None):
        self.action()
        return np.array(7)


class Colliding:
    """A key that empties its dict when it is compared with "b"."""

    holder = None

    def __hash__(self):
        return hash("b")

    def __eq__(self, other):
        if self.holder:
            self.holder.clear()
        return False


def test_containers_that_change_while_they_are_read():
    def elements():
        yield from [{"a": [{"n": 1}], "b": "first"}] * 2
        element = {"a": [], "b": "only here " + str(len(sys.argv))}
        element["a"] += [{"n": Calling(element["a"].clear)}, {"n": Calling(element.clear)}, {"n": 10**10}]
        yield element
        key = Colliding()
        key.holder = {"a": [{"n": 10**11}], key: 0}
        yield key.holder

    blocks, errors = assert_twins_agree(elements, widen=False, spec=SPEC_OF_CHANGING)
    assert blocks[0][1] == 3 and len(errors) == 1


SPEC_OF_CHANGING = {"a": sio.ListSpec({"n": sio.TensorSpec((), int)}), "b": sio.TensorSpec((), str)}


def test_a_generator_can_reuse_its_values_count_and_end_blocks():
    buffer, element = new_buffer(block_bytes=400), {"x": np.zeros(2, int), "list": [0], "odd": 0}

    def elements():
        for i in range(700):
            assert buffer.num_elements == i
            if i % 97 == 0:
                buffer.end_block()
            element["x"][:] = element["list"][0] = i
            element["odd"] = 7 if i % 89 else Calling(buffer.end_block)
            yield element

    add_all(buffer, elements())
    assert exact(values_in(buffer)) == exact([{"x": [i, i], "list": [i], "odd": 7} for i in range(700)])


@pytest.mark.parametrize("error", [KeyboardInterrupt, TypeMismatch("theirs"), sio.UnsupportedError("theirs")])
def test_an_error_from_the_iterator_comes_through(error):
    def elements():
        yield from range(5)
        raise error

    buffer = new_buffer()
    with pytest.raises(error if isinstance(error, type) else type(error)):
        add_all(buffer, elements())
    add_all(buffer, [5])
    assert values_in(buffer) == list(range(6))


@pytest.mark.parametrize("add", [add_all, add_each])
def test_an_error_from_a_value_leaves_no_part_of_its_element(add):
    buffer = new_buffer()
    with pytest.raises(KeyboardInterrupt):
        add(buffer, [(0, 0), (1, 1), (9, Calling(lambda: signal.default_int_handler(0, None)))])
    add(buffer, [(2, 2)])
    assert values_in(buffer) == [(0, 0), (1, 1), (2, 2)]


def test_ctrl_c_stops_an_iterator_that_runs_no_python():
    buffer = new_buffer(sio.TensorSpec((), int))
    buffer.add(0)
    # Only C runs here, and the Ctrl-C comes just before the fourth element.
    interrupts = filter(None, map(_thread.interrupt_main, [signal.SIGINT]))
    with pytest.raises(KeyboardInterrupt):
        add_all(buffer, itertools.chain([1, 2], interrupts, range(3, 100)))
    assert values_in(buffer) == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("raises", [False, True])
def test_an_interruption_at_every_line_of_the_loop(raises):
    def trial(injection):
        buffer = new_buffer(block_bytes=80)
        elements = [(i, 7 if i % 3 else Calling(int), i if i < 5 else i / 2) for i in range(9)]

        def interrupt():
            buffer.end_block()
            if raises:
                raise KeyboardInterrupt

        def run_step(step):
            tracer = sys.gettrace()
            sys.settrace(None)
            step()
            sys.settrace(tracer)

        while buffer.num_elements < len(elements):
            try:
                with injection.calling(interrupt):
                    buffer.add_until_full(iter(elements[buffer.num_elements :]), run_step)
            except KeyboardInterrupt:
                continue
            buffer.end_block()
        assert values_in(buffer) == [(a, 7, c) for a, _, c in elements]

    at_every_line(trial, ["_write/buffer.py", "_schema/collectors.py", "_schema/kinds/record.py"])


@pytest.mark.slow
def test_no_reference_and_no_memory_is_kept():
    text, number, array = "".join(["some", "text"]), 10**12, np.arange(300)
    turn = {"text": text, "number": number, "array": array, "list": [number] * 3, "pair": (text, None)}
    good = {"turns": [turn, turn], "maybe": turn}
    refused = [good | {"maybe": turn | {"number": text}}, good | {"extra": text}, {"turns": [turn, text]}]
    varied = [good | {"maybe": collections.OrderedDict(turn, array=array[:2])}, {"turns": []}, good | {"maybe": None}]
    inner = {
        "text": sio.TensorSpec((), str),
        "number": sio.TensorSpec((), int),
        "pair": (sio.TensorSpec((), str), None),
    }
    inner |= dict.fromkeys(["array", "list"], sio.TensorSpec((None,), int))
    spec = {"turns": sio.ListSpec(inner), "maybe": sio.NullableSpec(inner)}
    watched = [text, number, array, turn, turn["list"], turn["pair"], good, good["turns"], *refused, *varied]

    def after_writes():
        for add in (add_all, add_each):
            assert len(outcome(add, iter([good, *refused, *varied] * 40), spec=spec)[1]) == 120
        gc.collect()
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        alive = sum(isinstance(found, ArrayCollector) for found in gc.get_objects())
        return list(map(sys.getrefcount, watched)), alive, kept_bytes()

    with tracing():
        *before, memory_before = after_writes()
        *after, memory_after = after_writes()
    assert after == before
    assert memory_after - memory_before < 8000  # The smallest object, left once for each element, makes 17,920.


@settings(max_examples=30)
@given(random=randoms)
def test_pieces(random):
    twins = [Pieces(), _kernels.compiled.Pieces()]
    for _ in range(40):
        action, data, count = random.random(), random.randbytes(random.choice([0, 1, 9, 5000])), random.randrange(8)
        if action < 0.7:
            for twin in twins:
                twin.append(data)
        elif action < 0.8:
            for twin in twins:
                twin.truncate(count)
        elif action < 0.9:
            twins, originals = copy.deepcopy(twins), twins
            assert originals[0].drain() == originals[1].drain()
        else:
            assert twins[0].drain() == twins[1].drain()
    assert twins[0].drain() == twins[1].drain()
