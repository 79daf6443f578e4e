"""Lists, widening and the kinds that TensorFlow lacks, in its format."""

import datetime
import decimal
import shutil
import uuid

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snapshot_io as sio
from snapshot_io._storage.local import LocalStorage
from tests.support.elements import flip, shard_files
from tests.support.optional import need

# The elements of one field, and the spec that they are stored in.
HELD = {
    "fraction": ([1, 2, 3, 0.5], sio.TensorSpec((), "float64")),
    "twice": ([True, False, 7, 8, 0.5], sio.TensorSpec((), "float64")),
    "hash": ([5, 6, 2**64 - 1], sio.TensorSpec((), "uint64")),
    "late text": ([[], [], ["a"]], sio.TensorSpec((None,), "str")),
    "late boxes": ([[], [], [[1, 2]]], sio.TensorSpec((None, 2), "int64")),
    "ranks": ([[1], [2, 3], [[4]], 0.5], sio.TensorSpec(None, "float64")),
    "unequal": ([[[1, 2], [3, 4]], [], [[5], [], [6, 7]], [[0.5]]], sio.RaggedSpec((None, None), "float64")),
    "words": ([[[], []], [["a"], ["b", "é"]], []], sio.RaggedSpec((None, None), "str")),
    "deep": (
        [[[[1], [2]], [[3]]], [[[4, 5]], []], [[[6], [7, 8]], [[]]], [[[0.5]]]],
        sio.RaggedSpec((None, None, None), "float64"),
    ),
    "pictures": (
        [[np.ones((2, 1, 3), "u1"), np.zeros((1, 2, 3), "u1")], [], [np.full((1, 1, 3), 300, "u2")]],
        sio.RaggedSpec((None, None, None, 3), "uint16", 2),
    ),
    "empty arrays": (
        [[np.ones((0, 2, 3)), np.ones((1, 2, 1))], [np.ones((2, 2, 0)), np.full((1, 2, 2), 1j)]],
        sio.RaggedSpec((None, None, None, None), "complex128"),
    ),
}
LACKED = {
    "missing values": [None, 1],
    "missing values ": [[1, None]],
    "lists of dicts or tuples": [[{"role": "user"}]],
    "lists whose items differ": [[np.ones(2), np.ones((1, 2))]],
    "lists of sparse tensors": [[sio.Sparse([[0]], [1], [2])]],
    "ragged tensors of int4": [[np.ones(1, ml_dtypes.int4), np.ones(2, ml_dtypes.int4)]],
    "datetime64": [[[datetime.date(2024, 1, 1)], []]],
    "decimal": [decimal.Decimal(1)],
    "uuid": [uuid.UUID(int=1)],
}


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    return plain(value.to_list()) if hasattr(value, "to_list") else value


def elements(values):
    return [{"id": number, "x": value} for number, value in enumerate(values)]


def values_in(snap):
    return [plain(element["x"]) for element in sorted(snap, key=lambda element: element["id"])]


def write(path, values, **options):
    return sio.write(path, elements(values), format="tensorflow", threads=1, **options)


@pytest.mark.parametrize("case", HELD)
def test_the_result_depends_on_neither_order_nor_blocks(tmp_path, case):
    values, spec = HELD[case]
    for number, ordered in enumerate([values, values[::-1]]):
        whole = write(tmp_path / f"whole{number}", ordered)
        cut = write(tmp_path / f"cut{number}", ordered, block_bytes=1)
        assert whole.spec["x"] == cut.spec["x"] == spec
        assert values_in(whole) == values_in(cut) == plain(ordered)
        (file,) = shard_files(tmp_path / f"cut{number}")
        assert file.name == "00000000.snapshot"


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "GZIP", "ZLIB", "SNAPPY"])
@pytest.mark.parametrize("case", HELD)
def test_tensorflow_loads_them(path, case, compression):
    tf = need("tensorflow")
    values = HELD[case][0] * 2
    write(path, values, block_bytes=1, num_shards=2, compression=compression)
    assert sio.verify(path).ok
    loaded = tf.data.Dataset.load(str(path), compression=compression)
    assert isinstance(loaded.element_spec["x"], tf.RaggedTensorSpec) == isinstance(HELD[case][1], sio.RaggedSpec)
    found = {int(e["id"]): e["x"] if isinstance(e["x"], tf.RaggedTensor) else e["x"].numpy() for e in loaded}
    assert [plain(found[number]) for number in range(len(values))] == plain(values)


def nested(depth):
    return st.lists(nested(depth - 1), max_size=3) if depth else st.sampled_from([0, 1, 2, 3, 4, 5, 0.5])


@pytest.mark.slow
@given(st.integers(1, 4).flatmap(lambda depth: st.lists(nested(depth), min_size=1, max_size=8)), st.integers(1, 200))
def test_random_lists(tmp_path_factory, values, block_bytes):
    folder = tmp_path_factory.mktemp("lists")
    cut, whole = write(folder / "cut", values, block_bytes=block_bytes, num_shards=2), write(folder / "whole", values)
    assert values_in(cut) == values_in(whole) == values
    assert cut.spec == whole.spec


@pytest.mark.slow
@pytest.mark.parametrize("last", [["a"], [[1, 2]], [[1], [2, 3]]])
def test_a_first_value_after_many_empties(path, last):
    values = [[]] * 20_000 + [last]
    assert values_in(write(path, values)) == values


def test_declared_lists(path):
    spec = {
        "flat": sio.ListSpec(sio.TensorSpec((2,), "int8")),
        "deep": sio.ListSpec(sio.ListSpec(sio.TensorSpec((), str))),
    }
    snap = sio.write(path, [{"flat": [[1, 2]], "deep": [["a"], []]}], format="tensorflow", spec=spec)
    assert snap.spec == {"flat": sio.TensorSpec((None, 2), "int8"), "deep": sio.RaggedSpec((None, None), str)}
    assert {key: plain(value) for key, value in snap[0].items()} == {"flat": [[1, 2]], "deep": [["a"], []]}


def test_convert_merge_and_recover_take_lists(tmp_path):
    values, spec = HELD["unequal"]
    first, second = sio.write(tmp_path / "a", elements(values)[:2]), sio.write(tmp_path / "b", elements(values)[2:])
    both = sio.merge([first, second], tmp_path / "both")
    sio.merge([first, second], tmp_path / "merged", format="tensorflow")
    sio.convert(both, tmp_path / "converted", format="tensorflow")
    sio.recover(tmp_path / "both", tmp_path / "recovered", format="tensorflow")
    for name in ("merged", "converted", "recovered"):
        snap = sio.open(tmp_path / name)
        assert (snap.spec["x"], values_in(snap)) == (spec, values)


@pytest.mark.parametrize("what", [*LACKED, "JSON values"])
def test_the_rest_is_refused_by_name(tmp_path, what):
    rows, hints = elements(LACKED.get(what, [1])), None if what in LACKED else {"x": sio.JsonSpec()}
    source, target = sio.write(tmp_path / "source", rows, hints=hints), tmp_path / "target"
    for attempt in (
        lambda: sio.write(target, rows, format="tensorflow", hints=hints),
        lambda: sio.convert(source, target, format="tensorflow"),
        lambda: sio.merge([source, source], target, format="tensorflow"),
        lambda: sio.recover(tmp_path / "source", target, format="tensorflow"),
    ):
        with pytest.raises(sio.UnsupportedError, match=f"TensorFlow has no {what}.*field 'x'.*format=\"columnar\""):
            attempt()
        assert not shard_files(target)


def test_the_deepest_lists(tmp_path):
    value = [[1], [2, 3]]
    for _ in range(28):
        value = [value, []]
    assert values_in(write(tmp_path / "a", [value])) == [value]
    with pytest.raises(sio.UnsupportedError, match="field 'x' would be over the limit of 30 axes"):
        write(tmp_path / "b", [[value]])


def test_a_writer_goes_on_without_what_is_refused(path):
    with sio.Writer(path, format="tensorflow", widen=True, block_bytes=1) as writer:
        writer.write({"x": 1})
        for element in ({"x": None}, {}, {"x": 2, "y": 3}):
            with pytest.raises(sio.UnsupportedError, match="Element 1: TensorFlow has no missing values"):
                writer.write(element)
        writer.write({"x": 0.5})
    assert list(sio.open(path)) == [{"x": 1}, {"x": 0.5}]


@pytest.mark.parametrize("case", ["fraction", *(pytest.param(c, marks=pytest.mark.slow) for c in ("ranks", "unequal"))])
def test_a_crash_at_any_step_leaves_every_written_element_to_recover(tmp_path, monkeypatch, case):
    values, path, crashes, written = HELD[case][0], tmp_path / "data", [], [0]

    def copying_before(method):
        def copy_and_call(*arguments):
            if written[-1]:
                crashes.append((shutil.copytree(path, tmp_path / f"crash{len(crashes)}"), written[-1]))
            return method(*arguments)

        return copy_and_call

    with monkeypatch.context() as patch:
        for name in ("create", "open", "publish", "remove", "swap"):
            patch.setattr(LocalStorage, name, copying_before(getattr(LocalStorage, name)))
        write(path, values, block_bytes=1, num_shards=2, progress=written.append)
    assert any(len(shard_files(folder)) == 4 for folder, _ in crashes)
    for folder, count in crashes:
        sio.recover(folder, f"{folder}.saved")
        assert values_in(sio.open(f"{folder}.saved")) == values[:count]


def test_damage_is_not_copied_into_the_wider_records(path):
    writer = sio.Writer(path, format="tensorflow", widen=True, block_bytes=1, threads=1)
    writer.write(1)
    flip(shard_files(path)[0], 20)
    with pytest.raises(sio.CorruptSnapshotError, match="has changed at offset 0 since it was written"):
        writer.write(0.5)
    assert not shard_files(path)


@pytest.mark.slow
def test_widening_on_an_object_store(s3):
    values = [True, 2, 3, 0.5, 1j]
    snap = write(s3.url, values, block_bytes=1, num_shards=2, storage_options=s3.options)
    assert values_in(snap) == values
    assert sio.verify(s3.url, storage_options=s3.options).notes == []


def test_verify_checks_the_records_inside_a_block_that_is_intact(path, monkeypatch):
    monkeypatch.setattr("snapshot_io._formats.tensorflow.sink.mask", lambda crcs: crcs)
    sio.write(path, range(5), format="tensorflow")
    assert "a record's checksum is wrong" in sio.verify(path).problems[0]
