"""Writing the rows of arrays."""

from collections import Counter

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._ingest import arrays as slabs
from tests.support.optional import need
from tests.support.plain import plain
from tests.support.preemption import Preempted, stop_after

X, Y = np.arange(600, dtype=np.float32).reshape(100, 6), np.arange(100, dtype=np.uint8)
ROWS = [{"x": x, "y": y} for x, y in zip(X.tolist(), Y.tolist(), strict=True)]
SPEC = {"x": sio.TensorSpec((6,), "float32"), "y": sio.TensorSpec((), "uint8")}


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "BATCH_BYTES", 320)


def assert_holds_both(snap):
    assert list(map(plain, snap)) == ROWS and snap.spec == SPEC


class Chunked:
    """An array on disk that counts how often each chunk is read."""

    def __init__(self, array, rows):
        self._array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, (rows, *array.shape[1:])
        self.reads, self.longest = Counter(), 0

    def __getitem__(self, rows):
        self.reads.update({row // self.chunks[0] for row in range(len(self._array))[rows]})
        self.longest = max(self.longest, len(self._array[rows]))
        return self._array[rows]


@pytest.mark.parametrize("chunks", [(1, 100), (7, 3), (33, 16)])
def test_each_chunk_is_read_once_and_in_a_bounded_slab(path, chunks):
    arrays = {"x": Chunked(X, chunks[0]), "y": Chunked(Y, chunks[1])}
    assert_holds_both(sio.write(path, arrays))
    for array in arrays.values():
        assert set(array.reads.values()) == {1} and array.longest < 10 + array.chunks[0]


def test_chunks_that_no_slab_holds_are_refused_unread(path):
    array = Chunked(np.broadcast_to(np.float32(0), (10**6, 1000)), 10**6)
    with pytest.raises(sio.UnsupportedError, match=r"'x' has chunks so long that 3\.7 GiB .* limit of 2 GiB"):
        sio.write(path, {"x": array})
    assert not array.reads


def test_every_way_to_write(tmp_path):
    arrays = {"x": X, "y": Y}
    structured = np.empty(100, [("x", "f4", 6), ("y", "u1")])
    structured["x"], structured["y"] = X, Y
    assert_holds_both(sio.write(tmp_path / "a", structured))
    with sio.Writer(tmp_path / "b") as writer:
        writer.write_batch(structured)
    with sio.begin(tmp_path / "c") as transaction:
        transaction.commit([transaction.write_part(arrays)])
    with pytest.raises(Preempted):
        sio.write(tmp_path / "d", arrays, mode="resume", shard_bytes=100, threads=1, progress=stop_after(50))
    sio.write(tmp_path / "d", arrays, mode="resume")
    for name in "bcd":
        assert_holds_both(sio.open(tmp_path / name))


def test_lists_nests_and_the_batches_of_a_snapshot(tmp_path):
    columns = {"text": ["a", None, "c"] * 30, "inner": {"ids": [[1], [2, 3], []] * 30, "n": range(90)}}
    snap = sio.write(tmp_path / "a", columns)
    assert plain(snap[88]) == {"text": None, "inner": {"ids": [2, 3], "n": 88}}
    assert list(map(plain, sio.write(tmp_path / "b", snap.to_numpy()))) == list(map(plain, snap))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:99], "z": {"a": [1]}}, "'x' has 100, 'y' has 99, 'z/a' has 1"),
        ({"x": X, "name": "a" * 100}, "'name' is a single value.*put it in a list"),
        ({"x": X, "n": np.int8(1)}, "'n' is a single value"),
        ({}, "no arrays"),
        ({1: X}, "keys of type str"),
        ({"x": [1] * 70 + ["a"]}, "Element 70, field 'x'"),
    ],
)
def test_what_has_no_rows_is_refused(path, arrays, message):
    with pytest.raises(TypeError if "single" in message else sio.SpecError, match=message):
        sio.write(path, arrays)
    assert not path.exists()


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_memory_map_keeps_its_changes(tmp_path, path, mode):
    np.save(tmp_path / "x.npy", np.zeros_like(X))
    mapped = np.load(tmp_path / "x.npy", mode)
    mapped[:] = X
    assert_holds_both(sio.write(path, {"x": mapped, "y": Y}))
    assert np.array_equal(mapped, X) and np.array_equal(sio.write(tmp_path / "bare", mapped).to_numpy(), X)


@pytest.mark.slow
def test_h5py(tmp_path, path):
    h5py = need("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(7, 2), compression="gzip")
        file["y"] = Y
        assert_holds_both(sio.write(path, file))
        assert np.array_equal(sio.write(tmp_path / "bare", file["x"]).to_numpy(), X)
        file["more/text"] = [str(n) for n in range(100)]
        file["more/pair"] = np.ones(100, [("a", "i1"), ("b", "f4")])
        assert sio.write(tmp_path / "all", file)[99]["more"] == {"text": b"99", "pair": {"a": 1, "b": 1.0}}


@pytest.mark.slow
def test_zarr_and_xarray_fetch_each_chunk_once(tmp_path):
    zarr, xarray, reads = need("zarr"), need("xarray"), Counter()

    class Counting(zarr.storage.MemoryStore):
        async def get(self, key, *arguments, **options):
            reads[key] += "/c/" in key
            return await super().get(key, *arguments, **options)

    store = Counting({})
    dataset = xarray.Dataset({"x": (("row", "column"), X), "y": ("row", Y)})
    dataset.to_zarr(store, encoding={"x": {"chunks": (7, 4)}, "y": {"chunks": (16,)}}, consolidated=False)
    lazy, group = xarray.open_zarr(store, chunks=None, consolidated=False), zarr.open(store)
    for number, source in enumerate([group, lazy, lazy["x"], group["x"]]):
        reads.clear()
        batch = sio.write(tmp_path / str(number), source).to_numpy()
        assert max(reads.values()) == 1 and np.array_equal(batch if number == 3 else batch["x"], X)


@pytest.mark.slow
def test_torch_pandas_and_xarray(tmp_path):
    torch, pandas, xarray = need("torch"), need("pandas"), need("xarray")
    series = pandas.Series(Y, index=np.arange(100.0)[::-1])
    assert_holds_both(sio.write(tmp_path / "a", {"x": torch.tensor(X, requires_grad=True), "y": series}))
    dataset = xarray.Dataset({"y": ("t", Y), "x": (("t", "c"), X), "unit": "m"}, {"t": Y + 1, "c": list("abcdef")})
    expected = ROWS[5] | {"unit": "m", "t": 6, "c": list("abcdef")}
    assert plain(sio.write(tmp_path / "b", dataset)[5]) == expected
    with pytest.raises(sio.SpecError, match=r"'z': it has the sizes {'u': 3}, but the rows are the 100 along 't'"):
        sio.write(tmp_path / "c", dataset.assign(z=("u", [1, 2, 3])))
