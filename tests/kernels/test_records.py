"""The kernels that scan TFRecords, against their Python twins."""

import gc
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import given
from hypothesis import strategies as st

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._base.errors import Malformed
from snapshot_io._codecs import wire
from snapshot_io._codecs.wire import varint
from snapshot_io._columns import dtypes
from snapshot_io._columns.containers import VarLen
from snapshot_io._formats.tensorflow.decoding import RecordDecoder, RecordEncoding
from snapshot_io._formats.tensorflow.records import Framing, check_records, mask, record_header
from snapshot_io._schema.schema import Schema
from tests.support.elements import exact
from tests.support.memory import kept_bytes, tracing
from tests.support.record_strategies import randoms

pytestmark = pytest.mark.skipif(_kernels.compiled is None, reason="needs the compiled kernels")

DTYPES = [*map(np.dtype, "?bHifdD"), np.dtype(ml_dtypes.bfloat16), dtypes.BYTES]
LENGTHS = [0, 1, 7, 2**31, 2**32, 2**63 - 1, 2**63, *(2**64 - short for short in (1, 8, 15, 16, 17, 32))]


def framed(payloads):
    return b"".join(record_header(len(p)) + p + mask(crc32c(p)).to_bytes(4, "little") for p in payloads)


def tight(data):
    """With no spare byte after its end, so that AddressSanitizer sees a read of one."""
    return np.frombuffer(data, np.uint8).copy()


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Malformed as error:
        return str(error), error.offset


def on_both_paths(function, *arguments):
    with mock.patch.object(_kernels, "compiled", None):
        expected = outcome(function, *arguments)
    assert outcome(function, *arguments) == expected
    return expected


@given(random=randoms, checksummed=st.booleans())
def test_finding_records_with_forged_lengths_and_cut_ends(random, checksummed):
    framing, sizes = Framing(checksummed, random.randint(1, 3)), random.choice([[0], [5], [0, 1, 30], [3000]])
    data = b""
    for size in random.choices(sizes, k=random.choice([0, 1, 2, 40, 1100 if sizes == [5] else 9])):
        stated = random.choice(LENGTHS) if random.random() < 0.02 else size
        data += stated.to_bytes(8, "little") + random.randbytes(size + framing.overhead - 8)
    for end in range(max(0, len(data) - 20), len(data) + 1):
        bounds = on_both_paths(lambda cut: framing.find_records(cut).tolist(), data[:end])
        assert _kernels.compiled.find_records(tight(data[:end]), checksummed).tolist() == bounds


@pytest.mark.parametrize("length", LENGTHS[3:])
def test_a_length_that_would_wrap_around_ends_the_records(length):
    data = framed([b"first"]) + record_header(length) + bytes(40)
    assert on_both_paths(lambda: Framing(True, 1).find_records(data).tolist()) == [0, 21]


@given(random=randoms)
def test_checking_records(random):
    data = framed(random.randbytes(random.choice([0, 1, 8, 77, 30_000])) for _ in range(random.randint(1, 14)))
    bounds = Framing(True, 1).find_records(data)
    bounds = bounds[random.randrange(len(bounds) - 1) :]
    period = random.randint(1, len(bounds) - 1)
    assert _kernels.compiled.records_are_intact(tight(data), bounds, period)
    for start, stop in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
        for place in (start + random.randrange(12), random.randrange(start, stop), stop - random.randint(1, 4)):
            damaged = bytearray(data)
            damaged[place] ^= 1 << random.randrange(8)
            error = on_both_paths(check_records, bytes(damaged), bounds, period)
            assert error == ("a record's checksum is wrong", start)


def random_payload(random, dtype, shape):
    if dtype == dtypes.BYTES:
        strings = [random.randbytes(random.choice([0, 1, 127, 128, 20_000])) for _ in range(int(np.prod(shape)))]
        content = b"".join([*map(varint, map(len, strings)), *strings])
    else:
        content = random.randbytes(int(np.prod(shape)) * dtype.itemsize)
    return wire.tensor_start(dtypes.code_of(dtype), shape, len(content)) + content


def random_elements(random):
    """Specs, and the payloads of some elements that fit them."""
    specs = []
    for dtype in random.choices(DTYPES, k=random.randint(1, 3)):
        shapes = [()] if dtype == dtypes.BYTES else []
        shapes += [(), (0,), (3,), (None,), (None, 2), (None, None), (130, 0), None]
        specs.append(sio.TensorSpec(random.choice(shapes), dtype))
    payloads = []
    for spec in specs * random.randint(1, 5):
        shape = (None,) * random.randint(0, 2) if spec.shape is None else spec.shape
        sizes = [0, 1, 2] if spec.dtype == dtypes.BYTES else [0, 1, 2, 130]
        shape = tuple(random.choice(sizes) if size is None else size for size in shape)
        payloads.append(random_payload(random, spec.dtype, shape))
    return specs, payloads


def decoded(specs, payloads):
    decoder, data = RecordDecoder(Schema(tuple(specs)), RecordEncoding(2, ())), framed(payloads)
    columns = decoder.decode(data, decoder.framing.find_records(data), range(len(specs))).columns
    return [exact((c.values, c.shapes, c.offsets) if isinstance(c, VarLen) else c) for c in columns]


@given(random=randoms)
def test_decoding_tensors_whose_checksums_are_right_whatever_they_hold(random):
    specs, payloads = random_elements(random)
    assert isinstance(on_both_paths(decoded, specs, payloads), list)
    for _ in range(12):
        forged, number = list(payloads), random.randrange(len(payloads))
        place = random.randrange(min(len(payloads[number]), 16))
        new = random.choice([b"", b"\x00", b"\x80", b"\x12", random.randbytes(1), varint(random.choice(LENGTHS))])
        rest = random.choice([payloads[number][place + 1 :]] * 3 + [payloads[number][place:], b""])
        forged[number] = random.choice([payloads[number][:place] + new + rest] * 5 + payloads[:1])
        on_both_paths(decoded, specs, forged)


@pytest.mark.parametrize(
    "shape", [(2**32, 2**32), (2**31 - 1,) * 3, (0, 2**62), (2**16,) * 4 + (1,), (0,) + (2**30,) * 3, (1,) * 31, (-1,)]
)
def test_forged_shapes_are_refused(shape):
    for content in (b"", b"1234"):
        payload = wire.tensor_start(3, shape, len(content)) + content
        assert isinstance(on_both_paths(decoded, [sio.TensorSpec(None, "int32")], [payload]), tuple)


def test_the_usual_tensors_are_not_handed_back():
    arrays = [np.arange(6, dtype=np.int32).reshape(2, 3), np.zeros((0, 200), np.int32), np.ones((200, 100), np.int32)]
    strings = [b"", b"a", bytes(300)]
    payloads = []
    for array, string in zip(arrays, strings, strict=True):
        content = varint(len(string)) + string
        payloads += [wire.tensor_start(3, array.shape, array.nbytes) + array.tobytes()]
        payloads += [wire.tensor_start(7, (), len(content)) + content]
    data = tight(framed(payloads))
    bounds = Framing(True, 2).find_records(data)
    shapes, values = _kernels.compiled.cut_tensors(data, bounds, 0, 2, 3, 4)
    assert exact(list(VarLen(values.view(np.int32), shapes))) == exact(arrays)
    assert _kernels.compiled.cut_tensors(data, bounds, 1, 2, 7, 0)[1].tolist() == strings


def test_bounds_and_steps_outside_the_data_are_handed_back():
    data, kernels = tight(framed([wire.tensor_start(4, (), 1) + b"x"] * 2)), _kernels.compiled
    good = np.array([0, 23, 46])
    assert kernels.records_are_intact(data, good, 1) and kernels.cut_tensors(data, good, 0, 1, 4, 1)
    wrong = [[0, 23, 47], [-23, 0], [23, 0], [0, 15], [0, 2**63 - 1, 46], [-(2**63), 23], []]
    for bounds in [*(np.array(b, np.int64) for b in wrong), good.astype("i4"), good.astype(">i8"), good[::-1]]:
        assert not kernels.records_are_intact(data, bounds, 1)
        assert kernels.cut_tensors(data, bounds, 0, 1, 4, 1) is None
    for step in (0, -1, 2**63 - 1):
        assert not kernels.records_are_intact(data, good, step)
    for first, step in [(-1, 1), (2, 1), (0, 0), (0, -1)]:
        assert kernels.cut_tensors(data, good, first, step, 4, 1) is None


def test_no_reference_and_no_memory_is_kept():
    string, number = wire.tensor_start(7, (), 4) + b"\x03abc", wire.tensor_start(4, (1,), 1) + b"x"
    data, kernels = framed([string, number, string, number, string, string]), _kernels.compiled
    bounds = kernels.find_records(data, True)

    def after_calls():
        for _ in range(300):
            assert kernels.records_are_intact(data, kernels.find_records(data, True), 2)
            assert (
                kernels.cut_tensors(data, bounds, 0, 2, 7, 0) and kernels.cut_tensors(data, bounds, 1, 2, 4, 1) is None
            )
        gc.collect(0)
        return sys.getrefcount(data), sys.getrefcount(bounds), kept_bytes()

    with tracing():
        before, after = after_calls(), after_calls()
    assert after[:2] == before[:2] and after[2] - before[2] < 300 * 8
