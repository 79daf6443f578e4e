"""Prepares a dataset with TFDS in the folder that is given, and compares its conversion with what went in."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

import snapshot_io as sio
from tests.support.tfrecords import in_python

F = tfds.features
FEATURES = F.FeaturesDict(
    {
        "id": np.int32,
        "flag": np.bool_,
        "huge": np.uint64,
        "half": F.Tensor(shape=(2,), dtype=np.float16),
        "double": F.Scalar(np.float64),
        "blob": np.str_,
        "text": F.Text(),
        "caption": F.Text(optional=True),
        "score": F.Scalar(np.int16, optional=True),
        "label": F.ClassLabel(names=["cat", "dog"]),
        "image": F.Image(),
        "mask": F.LabeledImage(labels=["sky", "sea"], shape=(2, 2, 1)),
        "video": F.Video(shape=(None, 2, 2, 3)),
        "audio": F.Audio(sample_rate=8000),
        "rows": F.Tensor(shape=(2, None), dtype=np.uint8),
        "raw": F.Tensor(shape=(None, 2), dtype=np.float64, encoding="bytes"),
        "packed": F.Tensor(shape=(None, None, 1), dtype=np.bool_, encoding="zlib"),
        "pair": F.Translation(["de", "en"]),
        "many": F.TranslationVariableLanguages(["de", "en"]),
        "fixed": F.Sequence(np.int8, length=2),
        "objects": F.Sequence(
            {"box": F.BBoxFeature(), "a/b": F.ClassLabel(names=["x", "y"]), "words": F.Sequence(F.Text())}
        ),
        "deep": F.Sequence(F.Sequence(F.Sequence(F.Tensor(shape=(2,), dtype=np.int64)))),
        "steps": F.Dataset({"seen": {"depth": F.Tensor(shape=(None, None), dtype=np.int16, encoding="zlib")}}),
    }
)


def png(n, channels=3):
    stream = io.BytesIO()
    Image.fromarray(np.full((2, 2, channels), n % 2, np.uint8).squeeze()).save(stream, "PNG")
    return stream.getvalue()


def element(n):
    return {
        "id": n,
        "flag": bool(n % 2),
        "huge": 2**64 - 1 - n,
        "half": np.array([n, 0.1], np.float16),
        "double": n / 4,
        "blob": b"\xff" * n,
        "text": "é" * n,
        "caption": None if n == 5 else "",
        "score": None if n % 2 else -n,
        "label": n % 2,
        "image": png(n),
        "mask": png(n, 1),
        "video": [png(frame) for frame in range(1 + n % 2)],
        "audio": np.arange(n),
        "rows": np.arange(2 * n, dtype=np.uint8).reshape(2, n),
        "raw": np.full((n, 2), 0.1),
        "packed": np.ones((n, n % 3, 1), bool),
        "pair": {"de": "ja", "en": "yes"},
        "many": [{"language": "de", "translation": "ja"}, {"language": "en", "translation": "yes"}],
        "fixed": [n, -n],
        "objects": [{"box": np.array([0, 0, 0.5, 1]), "a/b": k % 2, "words": ["w"] * k} for k in range(n % 4)],
        "deep": [[[np.array([n, k])] * k for k in range(j)] for j in range(n % 5)],
        "steps": [{"seen": {"depth": np.full((k + 1, 2), n, np.int16)}} for k in range(1 + n % 3)],
    }


def as_tfds_takes_it(n):
    example = element(n) | {"many": {"de": "ja", "en": "yes"}}
    return example | {"video": list(map(io.BytesIO, example["video"]))}


class Everything(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")
    BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="small"),)

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=FEATURES)

    def _split_generators(self, manager):
        return {"train": self._generate_examples(range(8)), "test": self._generate_examples([8, 9])}

    def _generate_examples(self, numbers):
        return ((n, as_tfds_takes_it(n)) for n in numbers)


def check(source, split, numbers, target):
    snap = sio.convert(source, target, split=split)
    assert in_python(sorted(snap, key=lambda e: e["id"])) == [in_python(element(n)) for n in numbers]
    for key in ("id", "flag", "huge", "half", "double", "label", "audio", "rows", "raw", "packed"):
        assert snap.spec[key] == sio.TensorSpec(FEATURES[key].shape, FEATURES[key].np_dtype), key
    names = {"label": ["cat", "dog"], "mask": ["sky", "sea"], "objects/a/b": ["x", "y"]}
    assert snap.metadata["label_names"] == names
    assert snap.metadata["tfds"] == {"name": "everything", "config": "small", "version": "1.2.0", "split": split}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    builder = Everything(data_dir=folder)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False))
    check(folder / "everything", "train", range(8), folder / "train.snap")
    # The form that TFDS wrote between its oldest and its newest.
    (builder.data_path / "features.json").write_text(json.dumps(FEATURES.to_json()))
    check(folder / "everything/small/1.2.0", "test", [8, 9], folder / "test.snap")
