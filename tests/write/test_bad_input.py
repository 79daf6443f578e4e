import threading

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, contents, ids, records

GOOD = records(1)[0]


@pytest.mark.parametrize(
    ("bad", "field", "words"),
    [
        (GOOD | {"id": 0.5}, "id", "expected int64, got the float64 value 0.5"),
        (GOOD | {"id": 2**63}, "id", "int64"),
        (GOOD | {"id": 2**200}, "id", "int64"),
        (GOOD | {"id": np.uint64(2**63)}, "id", "int64"),
        (GOOD | {"id": float("nan")}, "id", "nan"),
        (GOOD | {"id": None}, "id", "None"),
        (GOOD | {"id": "7"}, "id", "str"),
        (GOOD | {"id": np.datetime64("2020")}, "id", "int64"),
        (GOOD | {"x": np.full((2, 3), 0.1)}, "x", "expected float32"),
        (GOOD | {"x": np.zeros(6, np.float32)}, "x", "shape"),
        (GOOD | {"x": object()}, "x", "nothing is pickled"),
        (GOOD | {"x": [[1.0], [2.0, 3.0]]}, "x", "Ragged"),
        (GOOD | {"x": np.ma.masked_equal(np.eye(2, dtype=np.float32), 1)}, "x", "mask"),
        (GOOD | {"seq": [1, "a"]}, "seq", "int32"),
        (GOOD | {"seq": [2**31]}, "seq", "int32"),
        (GOOD | {"name": "text"}, "name", "expected bytes, got str"),
        (GOOD | {"extra": 1}, "extra", "only the keys"),
        ({key: value for key, value in GOOD.items() if key != "seq"}, "seq", "expected this key"),
    ],
)
@pytest.mark.parametrize("block_bytes", [1, None])
def test_a_bad_element_is_named_and_the_writer_goes_on(path, format, bad, field, words, block_bytes):
    with sio.Writer(path, format=format, block_bytes=block_bytes, widen=False) as writer:
        for element in records(3):
            writer.write(element)
        with pytest.raises(sio.SpecError, match=f"Element 3, field '{field}'") as caught:
            writer.write(bad)
        assert words in str(caught.value)
        writer.write(records(1, 3)[0])
        assert writer.num_elements == 4
    assert_same(sio.open(path), records(4))


@pytest.mark.parametrize(
    "bad",
    [
        {1: 2},
        {"a": {2}},
        [2**53 + 1, 0.5],
        [2**63, -1],
        [1, "a"],
        ["a", b"b"],
        np.zeros(2, "i4,i4"),
        [{"a": 1}],
        np.array([1], object),
    ],
)
def test_a_first_element_that_is_refused_settles_nothing(path, bad):
    with sio.Writer(path, widen=False) as writer:
        with pytest.raises(sio.SpecError, match="Element 0"):
            writer.write(bad)
        writer.write(("fine", 1))
    assert list(sio.open(path)) == [("fine", 1)]


@pytest.mark.parametrize(
    ("value", "dtype", "fits"),
    [
        (255, "uint8", True), (256, "uint8", False), (-1, "uint64", False), (2**64 - 1, "uint64", True),
        (2.0, "int8", True), (2.0**63, "int64", False), (2**24, "float32", True), (2**24 + 1, "float32", False),
        (2**63 - 1, "float64", False), (0.1, "float32", False), (np.inf, "float16", True), (1e5, "float16", False),
        (1 + 0j, "float32", True), (1j, "float32", False), (0.1j, "complex64", False), (2, "bool", False),
        (1.5, "bfloat16", True), (257, "bfloat16", False), (7, "int4", True), (8, "int4", False),
        (ml_dtypes.bfloat16(2), "int8", True), (np.int8(-1), "uint8", False),
        (np.datetime64("2020-01-01"), "datetime64[s]", True), (np.datetime64("2020-01-01T01"), "datetime64[D]", False),
    ],
)  # fmt: skip
def test_casts_are_exact_or_refused(path, value, dtype, fits):
    spec = sio.TensorSpec((), dtype)
    if fits:
        got = sio.write(path, [value], spec=spec)[0]
        assert (got.dtype, got) == (spec.dtype, value)
    else:
        with pytest.raises(sio.SpecError):
            sio.write(path, [value], spec=spec)


def test_a_batch_is_taken_whole_or_not_at_all(path):
    with sio.Writer(path, spec={"id": sio.TensorSpec((), "int8"), "b": sio.TensorSpec((2,), "int8")}) as writer:
        writer.write_batch({"id": [0, 1], "b": np.zeros((2, 2))})
        with pytest.raises(sio.SpecError, match="Element 3, field 'id'"):
            writer.write_batch({"id": np.array([2, 300]), "b": np.zeros((2, 2))})
        with pytest.raises(sio.SpecError, match="expected a batch of 2"):
            writer.write_batch({"id": [2], "b": np.zeros((2, 2))})
        with pytest.raises(sio.SpecError, match="leading axis"):
            writer.write_batch({"id": 2, "b": np.zeros(2)})
        writer.write({"id": 2, "b": [0, 0]})
    assert ids(sio.open(path)) == [0, 1, 2]


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt(), OSError(5, "mine")])
def test_the_producers_exception_comes_out_unchanged_and_nothing_is_lost(path, format, error, borrowed_threads):
    def produce():
        yield from records(500)
        raise error

    sio.write(path, records(3), format=format)
    before, threads = contents(path), set(threading.enumerate())
    with pytest.raises(type(error)) as caught:
        sio.write(path, produce(), format=format, mode="overwrite", block_bytes=100, shard_bytes=3000, threads=2)
    assert caught.value is error
    assert (contents(path), set(threading.enumerate()) - threads) == (before, set())
    assert borrowed_threads.count and borrowed_threads.are_back
    with pytest.raises(type(error)):
        sio.write(path.with_name("new"), produce(), format=format)
    assert not path.with_name("new").exists()


def test_only_overwrite_replaces(path, format):
    sio.write(path, records(3), format=format)
    with pytest.raises(sio.SnapshotExistsError, match="overwrite"):
        sio.write(path, records(1))
    with pytest.raises(FileExistsError, match="is a file"):
        sio.write(path / "snapshot.metadata", records(1), mode="overwrite")
    snap = sio.write(path, records(2, 7), mode="overwrite")
    assert ids(sio.open(path)) == [7, 8]
    assert sorted(child.name for child in path.iterdir()) == [snap.info.run_id, "snapshot.metadata"]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"compression": "lz4"}, ValueError, "'zstd', 'none'"),
        ({"compression": "gzip"}, sio.UnsupportedError, "'zstd', 'none'"),
        ({"format": "tensorflow", "compression": "zstd"}, sio.UnsupportedError, "no zstd"),
        ({"format": "tensorflow", "mode": "append"}, sio.UnsupportedError, "convert"),
        ({"format": "tensorflow", "mode": "resume"}, sio.UnsupportedError, "convert"),
        ({"format": "parquet"}, ValueError, "'columnar', 'tensorflow'"),
        ({"mode": "w"}, ValueError, "'create'"),
        ({"level": 99}, ValueError, "at most 22"),
        ({"threads": 0}, ValueError, "threads"),
        ({"block_bytes": 1.5}, TypeError, "block_bytes"),
        ({"num_shards": 2}, ValueError, "shard_bytes"),
        ({"metadata": {"a": object()}}, TypeError, "JSON"),
        ({"metadata": {"a": {1: 2}}}, TypeError, "keys"),
        ({"spec": {"a": "int8"}}, TypeError, "TensorSpec"),
        ({"compresion": "zstd"}, TypeError, "compression"),
    ],
)
def test_wrong_options_touch_nothing(path, options, error, words):
    with pytest.raises(error, match=words):
        sio.write(path, records(1), **options)
    assert not path.exists()


@pytest.mark.parametrize(
    ("value", "words"),
    [(np.datetime64("2020"), "datetime64"), (np.broadcast_to(np.uint8(0), 2**31), "2 GiB"), (None, "no tensor")],
)
def test_what_tensorflow_cannot_hold(path, value, words):
    with pytest.raises(sio.UnsupportedError, match=words):
        sio.write(path, [{"a": value}], format="tensorflow")
    assert not path.exists()


def test_a_dict_of_arrays_is_not_taken_for_its_keys(path):
    assert list(sio.write(path, {"a": np.zeros(3)})) == [{"a": 0}] * 3


def test_a_closed_writer(path):
    writer = sio.Writer(path)
    writer.write(1)
    assert writer.close() is writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.write(2)
    with sio.Writer(path, mode="overwrite") as writer:
        writer.write(3)
        writer.abort()
    assert list(sio.open(path)) == [1]


def test_progress(path, capsys):
    seen = []
    sio.write(path, range(10), block_bytes=32, progress=seen.append)
    assert seen == [4, 8, 10]
    sio.write(path, range(10), mode="overwrite", progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("batch", [{}, (), {"a": {}}])
def test_a_batch_that_has_no_length_is_refused(path, batch):
    with sio.Writer(path) as writer, pytest.raises(sio.SpecError, match="gives its length"):
        writer.write_batch(batch)
