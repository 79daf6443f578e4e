import pickle
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snapshot_io as sio
from tests.support import strategies
from tests.support.elements import assert_same, exact, records, row_of

BLOCK_BYTES = st.sampled_from([1, 100, 5000, None])


def check_every_way_to_read(snap, elements, folder):
    assert len(snap) == len(elements)
    assert_same(snap, elements)
    assert_same([snap[i] for i in range(len(snap))], elements)
    batches = list(snap.batches(4))
    assert_same([row_of(batches[i // 4], i % 4) for i in range(len(snap))], elements)
    backwards = snap.take(range(len(snap))[::-1])
    assert_same([row_of(backwards, i) for i in range(len(snap))], elements[::-1])
    assert sio.verify(snap.info.path).problems == []
    with sio.Writer(folder / "again", spec=snap.spec) as writer:
        for batch in batches:
            writer.write_batch(batch)
    assert_same(sio.open(folder / "again"), elements)


@given(
    strategies.datasets(),
    BLOCK_BYTES,
    st.sampled_from([2000, None]),
    st.sampled_from(["zstd", None]),
    st.integers(1, 2),
)
def test_columnar(dataset, block_bytes, shard_bytes, compression, threads):
    spec, elements = dataset
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "block_bytes": block_bytes,
            "shard_bytes": shard_bytes,
            "compression": compression,
            "threads": threads,
        }
        sio.write(f"{folder}/a", elements, spec=spec, **options)
        snap = sio.open(f"{folder}/a", threads=threads)
        assert snap.spec == spec
        check_every_way_to_read(snap, elements, Path(folder))


@given(strategies.datasets(min_size=1), BLOCK_BYTES)
def test_columnar_with_no_spec(dataset, block_bytes):
    with tempfile.TemporaryDirectory() as folder:
        check_every_way_to_read(sio.write(f"{folder}/a", dataset[1], block_bytes=block_bytes), dataset[1], Path(folder))


@given(
    strategies.datasets(strategies.TENSORFLOW),
    BLOCK_BYTES,
    st.sampled_from(["none", "GZIP", "zlib", "Snappy"]),
    st.integers(1, 4),
)
def test_tensorflow_format(dataset, block_bytes, compression, num_shards):
    spec, elements = dataset
    with tempfile.TemporaryDirectory() as folder:
        options = {"block_bytes": block_bytes, "compression": compression, "num_shards": num_shards}
        snap = sio.write(f"{folder}/a", elements, format="tensorflow", spec=spec, **options)
        assert snap.info.compression == compression.lower()
        check_every_way_to_read(snap, elements, Path(folder))


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_every_kind_of_stream_at_every_page_boundary(path, compression):
    random = np.random.default_rng(0)
    count = 3000
    batch = {
        "counter": np.arange(count * 40).reshape(count, 40),
        "noise": random.standard_normal((count, 211), np.float32),
        "repeats": random.choice(random.standard_normal(5), (count, 77)),
        "bytes": random.integers(0, 256, (count, 333), np.uint8),
        "zeros": np.zeros((count, 50), np.int32),
        "rare high byte": np.where(np.arange(count) == 7, 2**62, 1),
    }
    with sio.Writer(path, compression=compression, block_bytes=2**22) as writer:
        writer.write_batch(batch)
    snap = sio.open(path)
    assert exact(snap.to_numpy()) == exact(batch)
    assert_same([snap[i] for i in range(count)], [row_of(batch, i) for i in range(count)])
    assert exact(snap[1234:2345].to_numpy()) == exact({key: column[1234:2345] for key, column in batch.items()})


def test_a_shape_that_first_changes_after_many_blocks(path, format):
    elements = [{"x": np.full((2, 3), i)} for i in range(300)] + [{"x": np.ones((5, 3), np.int64)}]
    snap = sio.write(path, elements, format=format, block_bytes=200, shard_bytes=2000)
    assert snap.spec == {"x": sio.TensorSpec((None, 3), np.int64)}
    assert {type(batch["x"]) for batch in snap.batches(7)} == {sio.VarLen}
    assert_same(snap, elements)


def test_ranks_may_vary_under_a_shape_of_none(path, format):
    elements = [np.float32(1), np.ones((2, 0, 3), np.float32), np.ones(4, np.float32)] * 3
    snap = sio.write(path, elements, format=format, spec=sio.TensorSpec(None, "float32"), block_bytes=20)
    check_every_way_to_read(snap, elements, path.parent)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (3, np.int64(3)),
        (0.1, np.float64(0.1)),
        (True, np.True_),
        (1j, np.complex128(1j)),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ([1, 2.5], np.array([1, 2.5])),
        ([2**63 - 1, -1], np.array([2**63 - 1, -1])),
        (np.arange(12).reshape(3, 4)[::2, ::-1], np.array([[3, 2, 1, 0], [11, 10, 9, 8]])),
        (np.asfortranarray(np.arange(6).reshape(2, 3)), np.arange(6).reshape(2, 3)),
        (np.arange(3, dtype=">f4"), np.arange(3, dtype="<f4")),
        (b"a\0\0", b"a\0\0"),
        (bytearray(b"ab"), b"ab"),
        ("é\0\udc80", "é\0\udc80"),
        ([b"a\0", b""], np.array([b"a\0", b""], object)),
        (np.array(["a", "bc"]), np.array(["a", "bc"], object)),
        (ml_dtypes.bfloat16(1.5), ml_dtypes.bfloat16(1.5)),
    ],
)
def test_what_a_leaf_comes_back_as(path, format, value, expected):
    snap = sio.write(path, [value, value], format=format)
    assert_same(snap, [expected] * 2)
    assert type(snap[0]) is type(next(iter(snap))) is type(expected)


def test_pil_images(path):
    image = pytest.importorskip("PIL.Image").new("RGB", (4, 2), (1, 2, 3))
    assert_same(sio.write(path, [image]), [np.full((2, 4, 3), [1, 2, 3], np.uint8)])


def test_empty_lists_wait_for_a_value_to_give_their_dtype(path, format):
    elements = [{"boxes": [], "tags": []}] * 3 + [{"boxes": [[1, 2, 3, 4]], "tags": ["cat"]}]
    snap = sio.write(path, elements, format=format, block_bytes=1)
    assert snap.spec == {"boxes": sio.TensorSpec((None, 4), "int64"), "tags": sio.TensorSpec((None,), str)}
    assert snap.to_numpy()["boxes"].to_list() == [[], [], [], [[1, 2, 3, 4]]]


def test_structure_and_key_order_come_back(path, format):
    element = {"z": strategies.Pair(1, None), "a": ({"k": 2.0}, (), {})}
    got = pickle.loads(pickle.dumps(sio.write(path, [element], format=format)[0]))
    assert got == element
    assert list(got) == ["z", "a"]
    assert (type(got["z"]).__name__, got["z"].second) == ("Pair", 1)


def test_elements_with_no_array(path):
    assert list(sio.write(path, [{"a": None}] * 3)) == [{"a": None}] * 3


def test_an_empty_snapshot(path, format):
    snap = sio.write(path, [], format=format)
    assert (len(snap), list(snap), list(snap.batches(2)), snap.spec, list(snap.shuffle(0))) == (0, [], [], None, [])
    spec = {"x": sio.TensorSpec((3,), "int8"), "v": sio.TensorSpec((None,), str)}
    batch = sio.write(path, [], format=format, spec=spec, mode="overwrite").to_numpy()
    assert (batch["x"].shape, batch["x"].dtype, batch["v"].to_list()) == ((0, 3), np.int8, [])


def test_the_producer_may_reuse_its_buffer(path, format):
    buffer = np.zeros((2, 3))
    with sio.Writer(path, format=format) as writer:
        for i in range(3):
            buffer[:] = i
            writer.write(buffer[0])
            writer.write_batch(buffer)
    assert sio.open(path).to_numpy()[:, 0].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("options", [{}, {"compression": None}, {"format": "tensorflow"}])
def test_arrays_are_aligned_writable_and_the_readers_own(path, options):
    snap = sio.write(path, records(50), **options)
    for read in (
        lambda: snap[7],
        lambda: list(snap)[7],
        lambda: row_of(snap.take([7]), 0),
        lambda: row_of(next(snap.batches(9)), 7),
    ):
        element = read()
        for key in ("x", "seq"):
            assert element[key].flags.aligned
            element[key][...] = -1
        assert_same([read(), snap[7]], records(1, 7) * 2)
        assert (element["x"] == -1).all()


def test_metadata_info_and_repr(path, format):
    snap = sio.write(path, records(5), format=format, metadata={"classes": ["a", "é"], "mean": np.float32(0.5)})
    snap.metadata["classes"].clear()
    assert sio.open(path).metadata == snap.metadata == {"classes": ["a", "é"], "mean": 0.5}
    assert (snap.info.format, snap.info.num_elements, snap.info.num_shards) == (format, 5, 1)
    assert (path / snap.info.run_id).is_dir()
    assert "5 elements" in repr(snap)
    assert "TensorSpec((2, 3), 'float32')" in repr(snap)


def test_containers():
    ragged = sio.Ragged(sio.Ragged([1, 2, 3], [0, 2, 2, 3]), [0, 2, 3])
    assert (len(ragged), ragged.to_list(), ragged[-1].to_list()) == (2, [[[1, 2], []], [[3]]], [[3]])
    assert ragged[::-1].to_list() == [[[3]], [[1, 2], []]]
    assert ragged.to_padded(-1).tolist() == [[[1, 2], [-1, -1]], [[3, -1], [-1, -1]]]
    assert sio.Sparse([[0, 1], [1, 0]], [5.0, 6.0], [2, 2]).to_dense().tolist() == [[0, 5], [6, 0]]
    for make in (
        lambda: sio.Ragged([1], [0, 2]),
        lambda: sio.Ragged([1], [0, 2, 1]),
        lambda: sio.Sparse([[2]], [1], [2]),
    ):
        with pytest.raises(ValueError, match="must"):
            make()


def test_padding_batches(path):
    elements = [
        {"v": np.ones((i, 3 - i), np.uint8), "s": ["a"] * i, "p": sio.Sparse([[i - 1]], [i], [i])} for i in (1, 2)
    ]
    batch = sio.write(path, elements).to_numpy()
    assert batch["v"].to_padded(9).tolist() == [[[1, 1], [9, 9]], [[1, 9], [1, 9]]]
    assert batch["s"].to_padded("-").tolist() == [["a", "-"], ["a", "a"]]
    assert batch["p"].to_padded(0).tolist() == [[1, 0], [0, 2]]
    with pytest.raises(ValueError, match="fill"):
        batch["v"].to_padded(-1)
