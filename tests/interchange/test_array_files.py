"""numpy's files and safetensors, and the files that another library has to open."""

import gzip
import io
import re

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._ingest import arrays as slabs
from tests.support.optional import need
from tests.support.plain import plain
from tests.support.preemption import Preempted, stop_after

X, Y = np.arange(240, dtype=np.float32).reshape(40, 2, 3), np.arange(40, dtype=np.int16)


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "BATCH_BYTES", 200)


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def assert_holds(snap, **arrays):
    batch = snap.to_numpy()
    assert {name: (a.dtype, a.tolist()) for name, a in batch.items()} == {
        name: (a.dtype, a.tolist()) for name, a in arrays.items()
    }


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f4"), np.array(["a", "bc"] * 20), X[:, :0]])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_npy_also_after_an_interruption(tmp_path, path, array, compress):
    (file := tmp_path / "x").write_bytes(compress(saved(np.save, array)))
    if array.size:
        with pytest.raises(Preempted):
            sio.convert(file, path, mode="resume", shard_bytes=32, threads=1, progress=stop_after(20))
    assert sio.convert(file, path, mode="resume").to_numpy().tolist() == array.tolist()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, path, save):
    for part in range(2):
        save(tmp_path / f"{part}.npz", x=np.asfortranarray(X[20 * part :][:20]), y=Y[20 * part :][:20])
    with pytest.raises(Preempted):
        sio.convert(tmp_path / "*.npz", path, mode="resume", shard_bytes=32, threads=1, progress=stop_after(30))
    assert_holds(sio.convert(tmp_path / "*.npz", path, mode="resume"), x=X, y=Y)


def test_a_structured_array_gives_dicts(tmp_path, path):
    np.save(tmp_path / "a.npy", np.array([(1, [2, 3], (4,))], [("a", "i1"), ("b", "f4", 2), ("c", [("d", "u1")])]))
    assert plain(sio.convert(tmp_path / "a.npy", path)[0]) == {"a": 1, "b": [2, 3], "c": {"d": 4}}


def test_several_npy_files_are_parts_or_fields_by_their_names(tmp_path):
    (data := tmp_path / "data").mkdir()
    for split, rows in {"train": slice(30), "test": slice(30, None)}.items():
        np.save(data / f"x_{split}.npy", X[rows]), np.save(data / f"y_{split}.npy", Y[rows])
    assert_holds(sio.convert(data, tmp_path / "a", split="train"), x=X[:30], y=Y[:30])
    last = sio.convert(data, tmp_path / "b", split="all")[-1]
    assert plain(last) == {"x": X[29].tolist(), "y": 29, "split": "train"}
    np.save(tmp_path / "part-2.npy", Y[:5]), np.save(tmp_path / "part-10.npy", Y[5:])
    assert sio.convert(tmp_path / "*.npy", tmp_path / "c").to_numpy().tolist() == Y.tolist()
    np.save(tmp_path / "labels.npy", Y)
    with pytest.raises(ValueError, match="parts of one array or different fields"):
        sio.convert(tmp_path / "*.npy", tmp_path / "d")


def test_safetensors(tmp_path, path):
    arrays = {"x": X, "ok": Y > 3, "half": Y.astype(ml_dtypes.bfloat16)}
    data = need("safetensors.numpy").save(arrays, {"format": "np"})
    (file := tmp_path / "a.bin").write_bytes(data)
    assert_holds(sio.convert(file, path), **arrays)
    for damaged in (
        data[:-1],
        data[:20],
        data + b"x",
        data.replace(b"[40,2,3]", b"[40,2,4]"),
        data.replace(b"{", b"["),
    ):
        (file := tmp_path / "a.safetensors").write_bytes(damaged)
        with pytest.raises(sio.CorruptSnapshotError, match=r"a\.safetensors"):
            sio.convert(file, path, mode="overwrite")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.npy", saved(np.save, np.array([Trap()])), "nothing is unpickled"),
        ("a.npz", saved(np.savez, x=np.array([Trap()])), "the array 'x': it holds pickled objects"),
        ("a.npz", saved(np.savez, x=X, y=Y[:7]), "'x' has 40, 'y' has 7"),
        ("a.npz", saved(np.savez, x=X, rate=5), "'rate' is a single value"),
        ("a.npy", saved(np.save, X)[:-30], "cut short in row 38 of 40"),
        ("a.npy", saved(np.save, np.asfortranarray(X))[:-30], "its shape needs 960"),
        ("a.npy", saved(np.save, X) * 2, "there is more after its array"),
        ("a.npy", saved(np.save, X).replace(b"(40, 2, 3), }         ", b"(40, 2, 3000000000), }"), "limit of 16 GiB"),
        ("a.npy", b"\x80\x04K\x01.", "no array of numpy's"),
        ("a.npz", saved(np.savez, x=X)[:-30], r"no \.npz file"),
        ("a.npz", saved(np.savez, x=X).replace(X[5].tobytes(), X[6].tobytes()), "Bad CRC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(sio.SnapshotError, match=f"{name}.*{message}"):
        sio.convert(tmp_path / name, path)
    assert not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.h5", "hdf5 by its content", "a.zarr", "zarr 2", "zarr 3"])
def test_the_lines_in_the_error_for_other_files_work(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    if "zarr" in name:
        need("zarr").save_group(name, x=X, y=Y, zarr_format=2 if "2" in name else None)
    else:
        with need("h5py").File(name, "w") as file:
            file["x"], file["y"] = X, Y
    with pytest.raises(ValueError, match="In Python, run") as caught:
        sio.convert(name, "data.snap")
    names = {"sio": sio, "h5py": need("h5py"), "zarr": need("zarr")}
    exec("\n".join(re.findall("`(.*?)`", str(caught.value))), names)
    assert_holds(sio.open("data.snap"), x=X, y=Y)
