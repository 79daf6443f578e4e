"""Round trips against TensorFlow itself, in one process with it."""

import subprocess
import sys
import tempfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import snapshot_io as sio
from tests.support import strategies
from tests.support.elements import assert_same, noise, records
from tests.support.optional import need

tf = need("tensorflow")

COMPRESSIONS = [None, "GZIP", "ZLIB", "SNAPPY"]
DTYPES = [dtype for dtype in strategies.COMMON if dtype is not str]


def from_tf(value):
    if isinstance(value, tf.SparseTensor):
        return sio.Sparse(value.indices.numpy(), value.values.numpy(), value.dense_shape.numpy())
    if isinstance(value, tf.RaggedTensor):
        return sio.Ragged(from_tf(value.values), value.row_splits.numpy())
    return None if value is None else value.numpy()


def elements_of(dataset):
    return [tf.nest.map_structure(from_tf, element) for element in dataset]


def tf_spec(spec):
    if spec is None:
        return tf.data.experimental.get_structure(tf.data.Dataset.from_tensors((0, None)))[1]
    dtype = tf.string if spec.dtype.kind == "S" else tf.as_dtype(spec.dtype)
    if isinstance(spec, sio.RaggedSpec):
        return tf.RaggedTensorSpec(spec.shape, dtype, spec.ragged_rank, spec.row_splits_dtype)
    return (tf.SparseTensorSpec if isinstance(spec, sio.SparseSpec) else tf.TensorSpec)(spec.shape, dtype)


def in_turn(shards):
    return shards.interleave(lambda shard: shard, cycle_length=16)


@settings(max_examples=60)
@given(strategies.datasets(DTYPES), st.sampled_from(COMPRESSIONS), st.sampled_from(COMPRESSIONS), st.integers(1, 4))
def test_random_round_trips_in_both_directions(dataset, ours, theirs, num_shards):
    spec, elements = dataset
    with tempfile.TemporaryDirectory() as folder:
        sio.write(
            f"{folder}/a",
            elements,
            format="tensorflow",
            spec=spec,
            compression=ours,
            num_shards=num_shards,
            block_bytes=999,
        )
        loaded = tf.data.Dataset.load(f"{folder}/a", compression=ours, reader_func=in_turn)
        assert tf.nest.flatten(loaded.element_spec) == [tf_spec(leaf) for leaf in tf.nest.flatten(spec)]
        assert not elements or loaded.cardinality() == len(elements)
        assert_same(elements_of(loaded), elements)
        # Mapping makes TensorFlow box ragged and sparse values again, in its own way.
        loaded.map(lambda *parts: parts if isinstance(spec, tuple) and not hasattr(spec, "_fields") else parts[0]).save(
            f"{folder}/b", compression=theirs
        )
        snap = sio.open(f"{folder}/b")
        assert snap.spec == spec
        assert_same(snap, elements)
        assert_same(snap[::-1], elements[::-1])


# TensorFlow's graph optimizer fails on any dataset of float8_e5m2, also one that it makes itself.
@pytest.mark.parametrize("dtype", [name for name in strategies.ML.split() if name != "float8_e5m2"])
def test_small_dtypes(tmp_path, dtype):
    elements = [np.array([0, 1, 1], np.float32).astype(getattr(ml_dtypes, dtype))]
    sio.write(tmp_path / "a", elements, format="tensorflow")
    loaded = tf.data.Dataset.load(str(tmp_path / "a"))
    assert_same(elements_of(loaded), elements)
    loaded.save(str(tmp_path / "b"))
    assert_same(sio.open(tmp_path / "b"), elements)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_tensors_of_many_megabytes(tmp_path, compression):
    elements = noise(3, 5_000_000)
    sio.write(tmp_path / "a", elements, format="tensorflow", compression=compression)
    loaded = tf.data.Dataset.load(str(tmp_path / "a"), compression=compression)
    assert_same(elements_of(loaded), elements)
    loaded.save(str(tmp_path / "b"), compression=compression)
    assert_same(sio.open(tmp_path / "b"), elements)


def ragged_rows():
    return tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[[1, 2], []], [[3]], [], [[4], [5, 6, 7]], [[]]]))


def sparse_rows():
    return tf.data.Dataset.range(1, 6).map(lambda i: tf.sparse.from_dense(tf.eye(tf.cast(i, tf.int32))))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ragged_rows().batch(2),
        lambda: ragged_rows().batch(1).batch(2),
        lambda: ragged_rows().map(lambda r: tf.strings.as_string(r.with_row_splits_dtype(tf.int32))).batch(3),
        lambda: tf.data.Dataset.range(5).map(lambda i: tf.ones([i, 2])).ragged_batch(2),
        lambda: tf.data.Dataset.range(5).map(lambda i: tf.ones([i, 5 - i])).ragged_batch(2),
        lambda: sparse_rows().batch(2),
        lambda: sparse_rows().take(4).batch(2).batch(2),
        lambda: tf.data.Dataset.range(3).map(lambda i: tf.reshape(i, tf.ones([i], tf.int32))),
        lambda: tf.data.Dataset.from_tensors(
            tf.RaggedTensor.from_uniform_row_length(tf.ragged.constant([[1], [2, 3]]), 2)
        ),
    ],
)
@pytest.mark.parametrize("with_spec", [True, False])
def test_composites_as_pipelines_leave_them(path, make, with_spec):
    make().save(str(path))
    if not with_spec:
        (path / "dataset_spec.pb").unlink()
    expected = elements_of(make())
    if with_spec:
        assert_same(sio.open(path), expected)
        converted = sio.convert(path, path.with_name("columnar"))
        sio.convert(converted, path.with_name("back"), format="tensorflow")
        assert_same(elements_of(tf.data.Dataset.load(str(path.with_name("back")))), expected)
    else:
        # Without a spec, nothing says how wide the outermost row splits were.
        as_lists = [
            [e.to_list() if isinstance(e, sio.Ragged) else e for e in each] for each in (sio.open(path), expected)
        ]
        assert as_lists[0] == as_lists[1]


def test_a_nested_dataset_is_named_and_the_rest_can_be_selected(path):
    tf.data.Dataset.zip({"id": tf.data.Dataset.range(3), "window": tf.data.Dataset.range(6).window(2)}).save(str(path))
    snap = sio.open(path)
    with pytest.raises(sio.UnsupportedError, match="field 'window' is a nested dataset"):
        list(snap)
    assert list(snap.select("id")) == [{"id": 0}, {"id": 1}, {"id": 2}]


def test_saving_onto_tensorflows_snapshot_while_reading_it(path):
    tf.data.Dataset.range(1000).save(str(path))
    sio.write(path, ({"twice": 2 * i} for i in sio.open(path)), format="tensorflow", mode="overwrite")
    assert [int(e["twice"]) for e in tf.data.Dataset.load(str(path))] == list(range(0, 2000, 2))
    assert len(list(path.iterdir())) == 3


def test_an_empty_dataset_snapshot_is_told_from_one_that_lost_its_run(path):
    list(tf.data.Dataset.range(0).snapshot(str(path)))
    snap = sio.open(path)
    assert (list(snap), len(snap), list(snap.batches(2)), sio.verify(path).ok) == ([], 0, [], True)
    next(path.glob(f"*/{snap.info.run_id}")).rmdir()
    with pytest.raises(sio.IncompleteSnapshotError):
        sio.open(path)


def test_ids_that_look_like_positions_can_be_claimed(path):
    dataset = tf.data.Dataset.range(30).filter(lambda i: (i < 9) | (i % 3 != 1))
    expected = list(dataset.as_numpy_iterator())
    list(dataset.snapshot(str(path), shard_func=lambda i: i % 3))
    with pytest.raises(sio.IncompleteSnapshotError, match="ids of your own"):
        list(sio.open(path))
    assert sorted(element["id"] for element in sio.open(path, structure={"id": 0})) == expected


def test_an_empty_snapshot_with_no_spec_loads(path):
    sio.write(path, [], format="tensorflow")
    assert list(tf.data.Dataset.load(str(path))) == []


def test_tensorflow_refuses_the_columnar_format_by_its_version(path):
    sio.write(path, range(3))
    with pytest.raises(tf.errors.OpError, match="1002"):
        list(tf.data.Dataset.load(str(path), tf.TensorSpec((), tf.int64)))


def test_tensors_can_be_written(path):
    sio.write(path.with_name("source"), records(4), format="tensorflow")
    assert_same(sio.write(path, tf.data.Dataset.load(str(path.with_name("source")))), records(4))
    assert list(sio.write(path, [tf.constant(b"a\0")], mode="overwrite")) == [b"a\0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports", ["import tensorflow; from snapshot_io import *", "from snapshot_io import *; import tensorflow"]
)
def test_both_import_in_either_order(imports, path):
    script = f"""{imports}
write({str(path)!r}, [7], format="tensorflow")
print(*tensorflow.data.Dataset.load({str(path)!r}).as_numpy_iterator())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "7"


@pytest.mark.parametrize("compression", [None, "GZIP", "SNAPPY"])
def test_a_checkpointed_save_of_unknown_cardinality(path, compression):
    dataset = tf.data.Dataset.range(30).filter(lambda i: i % 3 > 0).map(lambda i: {"id": i, "x": tf.range(i % 4)})
    checkpoints = {"directory": f"{path}-checkpoints", "max_to_keep": 1}
    checkpoints |= {"checkpoint_interval": 4, "step_counter": tf.Variable(0)}
    dataset.save(str(path), compression=compression, checkpoint_args=checkpoints)
    assert_same(sio.open(path), elements_of(dataset))
    assert sio.verify(path).ok
