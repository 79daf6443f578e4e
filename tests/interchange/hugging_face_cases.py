"""What `datasets` saves. It may call out, so test_arrow_files.py runs these without a network."""

import subprocess
import sys

import datasets
import numpy as np

import snapshot_io as sio
from tests.support.plain import plain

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
