"""What `datasets` saves. It may call out, so test_arrow_files.py runs these without a network."""

import subprocess
import sys

import datasets
import numpy as np
import pytest
from PIL import Image

import snapshot_io as sio
from tests.support.plain import plain
from tests.support.preemption import Preempted, stop_after

LABEL = datasets.ClassLabel(names=["cat", "dog"])
FEATURES = datasets.Features(
    {
        "label": LABEL,
        "grid": datasets.Array2D((2, 3), "uint8"),
        "boxes": datasets.Array2D((None, 4), "float32"),
        "objects": datasets.List({"kind": LABEL, "name": datasets.Value("string")}),
        "image": datasets.Image(decode=False),
        "args": datasets.Json(),
    }
)
ROWS = [
    {
        "label": n % 2,
        "grid": [[n] * 3] * 2,
        "boxes": [[0.5] * 4] * (n % 3),
        "objects": [{"kind": 1, "name": "a"}] * (n % 2),
        "image": {"bytes": b"\xff\xd8", "path": None},
        "args": {"a": [n, "b"]},
    }
    for n in range(12)
]


def assert_holds(snap, rows):
    assert list(map(plain, snap)) == rows
    assert snap.metadata == {"label_names": {"label": ["cat", "dog"], "objects/kind": ["cat", "dog"]}}
    assert (snap.spec["grid"], snap.spec["boxes"]) == (sio.TensorSpec((2, 3), "uint8"), sio.TensorSpec((None, 4), "f4"))
    assert snap.to_arrow()["boxes"].to_pylist() == [row["boxes"] for row in rows]


def test_saved_datasets(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS, FEATURES)
    dataset.save_to_disk(tmp_path / "one", num_shards=11)
    datasets.DatasetDict(train=dataset, test=dataset.select([5, 3])).save_to_disk(tmp_path / "both")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert_holds(sio.convert(tmp_path / "one", tmp_path / "a"), ROWS)
    assert_holds(sio.convert(tmp_path / "both", tmp_path / "b", split="test"), [ROWS[5], ROWS[3]])
    rows = [row | {"split": "train"} for row in ROWS] + [ROWS[n] | {"split": "test"} for n in (5, 3)]
    assert_holds(sio.convert(tmp_path / "both", tmp_path / "all", split="all"), rows)
    assert_holds(sio.convert(tmp_path / "a.parquet", tmp_path / "c"), ROWS)
    # There, nobody has told Arrow of Hugging Face's array types.
    subprocess.run([sys.executable, "-m", "snapshot_io", "convert", tmp_path / "one", tmp_path / "d"], check=True)
    assert_holds(sio.open(tmp_path / "d"), ROWS)


def test_it_loads_an_export(tmp_path):
    sio.export(sio.write(tmp_path / "a", [{"x": np.ones((1, 2)), "text": "a"}]), tmp_path / "a.parquet")
    loaded = datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=tmp_path / "cache")
    assert loaded.to_list() == [{"x": [[1, 1]], "text": "a"}]


def test_a_dataset_in_memory(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS * 3, FEATURES)
    assert_holds(sio.convert(dataset, tmp_path / "a"), ROWS * 3)
    assert_holds(sio.convert(dataset.select([5, 3, 4]), tmp_path / "b"), [ROWS[5], ROWS[3], ROWS[4]])
    both = datasets.DatasetDict(train=dataset, test=dataset.select([5]))
    rows = [row | {"split": "train"} for row in ROWS * 3] + [ROWS[5] | {"split": "test"}]
    assert_holds(sio.convert(both, tmp_path / "c", split="all"), rows)
    assert_holds(sio.map(both, tmp_path / "mapped", lambda row: row, split="all", processes=1), rows)
    with pytest.raises(Preempted):
        sio.convert(both, tmp_path / "d", split="all", mode="resume", shard_bytes=300, progress=stop_after(20))
    assert_holds(sio.convert(both, tmp_path / "d", split="all", mode="resume"), rows)
    with pytest.raises(ValueError, match="the splits 'train', 'test'"):
        sio.convert(both, tmp_path / "e")
    with pytest.raises(TypeError, match="Pass one split"):
        sio.write(tmp_path / "e", both)
    with pytest.raises(ValueError, match="has a transform"):
        sio.convert(dataset.with_transform(dict), tmp_path / "e")


def test_write_takes_the_rows_that_a_dataset_gives(tmp_path):
    features = datasets.Features(label=LABEL, n=datasets.Value("int16"))
    dataset = datasets.Dataset.from_dict({"label": [0, 1], "n": [5, 6]}, features)
    for name, source in {"a": dataset, "b": dataset.with_format("numpy"), "c": dataset.to_iterable_dataset()}.items():
        snap = sio.write(tmp_path / name, source)
        assert list(snap) == list(dataset) and snap.metadata == {"label_names": {"label": ["cat", "dog"]}}
    assert sio.open(tmp_path / "a").spec["n"].dtype == np.int16
    snap = sio.write(tmp_path / "d", dataset.with_format(columns=["n"]))
    assert list(snap) == [{"n": 5}, {"n": 6}] and snap.metadata == {}
    doubled = dataset.with_transform(lambda batch: {"n": [2 * n for n in batch["n"]]})
    assert list(sio.write(tmp_path / "e", doubled)) == [{"n": 10}, {"n": 12}]


def test_images_that_a_dataset_has_only_the_paths_of(tmp_path):
    Image.new("L", (3, 2), 7).save(file := tmp_path / "a.png")
    dataset = datasets.Dataset.from_dict({"image": [str(file)]}).cast_column("image", datasets.Image())
    assert sio.convert(dataset, tmp_path / "a")[0]["image"]["bytes"] == file.read_bytes()
    assert sio.write(tmp_path / "b", dataset)[0]["image"].tolist() == [[7] * 3] * 2
