import importlib.util
import json
import os
import zlib

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io import ListSpec, NullableSpec, TensorSpec
from snapshot_io._interchange.tfds_importer import FeatureDecoder
from tests.support import tfrecords as tfr
from tests.support.isolation import run_isolated
from tests.support.preemption import Preempted
from tests.support.tfrecords import example, floats, in_python, ints, saved, strings


def new(class_name, kind, **content):
    return {"pythonClassName": f"tensorflow_datasets.core.features.x.{class_name}", kind: content}


def old(class_name, content):
    return {"type": f"tensorflow_datasets.core.features.x.{class_name}", "content": content}


def tensor(dtype, *shape, **more):
    return new("Tensor", "tensor", dtype=dtype, shape={"dimensions": list(map(str, shape))} if shape else {}, **more)


def sequence(item, length=-1):
    return new("Sequence", "sequence", feature=item, length=str(length))


def record(**members):
    return new("FeaturesDict", "featuresDict", features=members)


TEXT = new("Text", "text")


def dataset(folder, features, shards, split=None, **info):
    for index, records in enumerate(shards):
        saved(folder / f"toy-train.tfrecord-{index:05}-of-{len(shards):05}", records)
    train = {"name": "train", "shardLengths": [str(len(records)) for records in shards]} | (split or {})
    folder.mkdir(exist_ok=True)
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": [train]} | info))
    (folder / "features.json").write_text(json.dumps(features))
    return folder


@pytest.fixture
def converted(tmp_path, path):
    return lambda features, *shards, **info: sio.convert(dataset(tmp_path / "toy", features, shards, **info), path)


def test_the_old_form(tmp_path, path):
    features = {
        "image": old("Image", {"shape": [None, None, 3], "dtype": "uint8", "encoding_format": "png"}),
        "objects": old(
            "Sequence",
            {
                "feature": old(
                    "FeaturesDict", {"box": old("BBoxFeature", {}), "label": old("ClassLabel", {"num_classes": 2})}
                ),
                "length": None,
            },
        ),
        "pair": old("Translation", {"languages": ["en"]}),
        "sound": old("Audio", {"shape": [None], "dtype": "int64", "file_format": "wav", "sample_rate": None}),
        "tokens": old("Text", {"use_encoder": True}),
        "video": old("Video", {"shape": [None, 2, 2, 3], "encoding_format": "png"}),
        "x": old("Tensor", {"shape": [None, 2], "dtype": "float64"}),
    }
    stored = {
        "image": strings(b"png"),
        "objects/box": floats(0, 0, 1, 1),
        "objects/label": ints(1),
        "pair/en": strings(b"caf\xc3\xa9 \xff"),
        "sound": ints(5),
        "tokens": ints(),
        "video": strings(b"1", b"2"),
        "x": floats(1, 2, 3, 4),
    }
    folder = dataset(tmp_path / "toy", old("FeaturesDict", features), [[example(stored)]], version="1.0.0")
    (folder / "objects-label.labels.txt").write_text("cat\r\ndog\n")
    snap = sio.convert(folder, path)
    assert in_python(snap[0]) == {
        "image": b"png",
        "objects": [{"box": [0, 0, 1, 1], "label": 1}],
        "pair": {"en": "café \udcff"},
        "sound": [5],
        "tokens": [],
        "video": [b"1", b"2"],
        "x": [[1, 2], [3, 4]],
    }
    assert snap.spec["x"] == TensorSpec((None, 2), "float64") and snap.spec["video"] == ListSpec(TensorSpec((), bytes))
    assert snap.metadata == {
        "tfds": {"name": "toy", "version": "1.0.0", "split": "train"},
        "label_names": {"objects/label": ["cat", "dog"]},
    }


def ragged(values, *levels):
    return {"a/ragged_flat_values": values} | {f"a/ragged_row_lengths_{n}": ints(*own) for n, own in enumerate(levels)}


@pytest.mark.parametrize(
    ("feature", "stored", "value"),
    [
        (tensor("uint64"), {"a": ints(-1)}, 2**64 - 1),
        (tensor("bool", 2), {"a": ints(1, 0)}, [True, False]),
        (tensor("bfloat16"), {"a": floats(1.5)}, 1.5),
        (tensor("string", -1), {"a": strings(b"\xff")}, [b"\xff"]),
        (tensor("int8", -1), {}, []),
        (tensor("int16", 2, -1, encoding="bytes"), {"a": strings(b"\1\0\2\0")}, [[1], [2]]),
        (
            tensor("uint8", -1, -1, encoding="zlib"),
            {"a/value": strings(zlib.compress(b"\1\2")), "a/shape": ints(1, 2)},
            [[1, 2]],
        ),
        (new("Audio", "audio", lazyDecode=True, dtype="int64"), {"a": strings(b"flac")}, b"flac"),
        (new("Mine", "tensor", dtype="int32", shape={}), {"a": ints(3)}, 3),
        (sequence(TEXT), {"a": strings()}, []),
        (sequence(tensor("int64", -1), length=2), {"a": ints(1, 2, 3, 4)}, [[1, 2], [3, 4]]),
        (sequence(sequence(tensor("int64", 2))), ragged(ints(1, 2), [0, 1]), [[], [[1, 2]]]),
        (sequence(sequence(sequence(TEXT))), ragged(strings(b"x"), [2, 0], [0, 1]), [[[], ["x"]], []]),
    ],
)
def test_a_feature(converted, feature, stored, value):
    assert in_python(converted(record(a=feature), [example(stored)] * 2)) == [{"a": value}] * 2


def test_optional_features(converted):
    features = record(n=tensor("int8", 2, optional=True), text=TEXT)
    snap = converted(features, [example(text=strings(b"x"))], [example(n=ints(1, 2)), example(text=strings(b""))])
    assert in_python(snap) == [{"n": None, "text": "x"}, {"n": [1, 2], "text": None}, {"n": None, "text": ""}]
    assert snap.spec == {"n": NullableSpec(TensorSpec((2,), "int8")), "text": NullableSpec(TensorSpec((), str))}


def test_a_sequence_at_the_top(converted):
    assert list(converted(sequence(record(a=TEXT)), [example(a=strings(b"x", b"y"))])) == [[{"a": "x"}, {"a": "y"}]]


@pytest.mark.parametrize("shards", [[], [[]]])
def test_an_empty_split_has_the_spec(converted, shards):
    snap = converted(record(a=TEXT), *shards)
    assert len(snap) == 0 and snap.spec == {"a": TensorSpec((), str)}


@pytest.mark.parametrize(
    ("feature", "sound", "wrong", "message"),
    [
        (tensor("int64"), {"a": ints(1)}, {}, "is missing"),
        (tensor("int64"), {"a": ints(1)}, {"a": floats(1)}, "holds float32"),
        (tensor("uint8"), {"a": ints(1)}, {"a": ints(256)}, "has a value that is no uint8"),
        (tensor("bool"), {"a": ints(1)}, {"a": ints(2)}, "has a value that is no bool"),
        (tensor("int64", optional=True), {}, {"a": ints(1, 2)}, "has values that don't make the shape"),
        (tensor("int64", -1, 2), {}, {"a": ints(1, 2, 3)}, "has values that don't make the shape"),
        (tensor("int16", encoding="bytes"), {"a": strings(b"12")}, {"a": strings(b"123")}, "no whole number"),
        (tensor("int16", encoding="bytes"), {"a": strings(b"12")}, {"a": strings(b"12", b"12")}, "several strings"),
        (sequence(tensor("uint8", encoding="zlib")), {}, {"a": strings(zlib.compress(b"1")[:-1])}, "no zlib stream"),
        (
            tensor("uint8", -1, -1, encoding="bytes"),
            {"a/value": strings(b"1"), "a/shape": ints(1, 1)},
            {"a/value": strings(b"1"), "a/shape": ints(-1, -1)},
            "has another shape",
        ),
        (
            tensor("uint8", -1, -1, encoding="bytes"),
            {"a/value": strings(b"1"), "a/shape": ints(1, 1)},
            {"a/value": strings(b"1"), "a/shape": ints(1, 1, 1, 1)},
            "has another rank",
        ),
        (sequence(record(b=TEXT, c=TEXT)), {}, {"a/b": strings(b"x")}, "has members of different lengths"),
        (sequence(tensor("int64"), length=1), {"a": ints(1)}, {"a": ints(1, 2)}, "the shape"),
        (sequence(sequence(TEXT)), ragged(strings(b"x"), [0, 1]), ragged(strings(b"x"), [2]), "don't add up"),
        (sequence(sequence(TEXT)), ragged(strings(b"x"), [0, 1]), ragged(strings(), [1, -1]), "impossible length"),
    ],
)
def test_a_record_that_is_not_as_described(converted, path, feature, sound, wrong, message):
    offset = len(tfr.framed([example(sound)] * 2))
    with pytest.raises(sio.CorruptSnapshotError, match=f"-00000-of-00001, offset {offset}: the feature 'a.*{message}"):
        converted(record(a=feature), [example(sound), example(sound), example(wrong)])
    assert not path.exists()


def test_a_record_that_is_no_example(converted):
    with pytest.raises(sio.CorruptSnapshotError, match="offset 0: the record is not an Example"):
        converted(record(a=TEXT), [b"text"])


@pytest.mark.parametrize(
    ("feature", "error", "message"),
    [
        (old("Mine", {}), sio.UnsupportedError, "'a' is a .*Mine, which only its own code can read"),
        (new("Mine", "jsonFeature", json="{}"), sio.UnsupportedError, "only its own code"),
        (sequence(tensor("int64", -1)), sio.UnsupportedError, "'a' has sizes that vary and are not stored"),
        (sequence(record()), sio.UnsupportedError, "a sequence of nothing"),
        (tensor("int64", encoding="brotli"), sio.CorruptSnapshotError, "brotli"),
        ([], sio.CorruptSnapshotError, "doesn't describe features"),
    ],
)
def test_features_that_cannot_be_read(converted, feature, error, message):
    with pytest.raises(error, match=rf'features\.json: .*{message}.*source format "tfrecord"'):
        converted(record(a=feature), [])


def test_other_file_formats(converted):
    with pytest.raises(sio.UnsupportedError, match="stored in array_record files"):
        converted(record(a=TEXT), [], fileFormat="array_record")
    assert len(converted(record(a=TEXT), [b""], fileFormat="array_record", alternativeFileFormats=["tfrecord"])) == 1


def test_splits_and_templates(tmp_path, path):
    template = "{SPLIT}/{SHARD_INDEX}_{NUM_SHARDS}.{FILEFORMAT}"
    splits = [
        {"name": "train", "numShards": "1"},
        {"name": "test", "shardLengths": ["1"], "filepathTemplate": template},
    ]
    folder = dataset(tmp_path / "toy", record(a=tensor("int8")), [[example(a=ints(1))]], splits=splits)
    saved(folder / "test/00000_00001.tfrecord", [example(a=ints(2))])
    with pytest.raises(ValueError, match=r"has the splits 'train', 'test'\. Choose one with split="):
        sio.convert(folder, path)
    with pytest.raises(ValueError, match="has no split 'val', only the splits 'train', 'test'"):
        sio.convert(folder, path, split="val")
    assert list(sio.convert(folder, path, split="train")) == [{"a": 1}]
    assert list(sio.convert(folder, path, split="test", mode="append")) == [{"a": 1}, {"a": 2}]
    whole = sio.convert(folder, path, split="all", mode="overwrite")
    assert list(whole) == [{"a": 1, "split": "train"}, {"a": 2, "split": "test"}]


def test_a_template_cannot_lead_out_of_the_folder(converted, tmp_path):
    saved(tmp_path / "outside", [b""])
    with pytest.raises(sio.IncompleteSnapshotError, match="is not beside it"):
        converted(record(a=TEXT), [b""], split={"filepathTemplate": "../outside"})


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        (["3"], sio.CorruptSnapshotError, "offset 32: it ends after 2 records, but dataset_info.json lists 3"),
        (["1"], sio.CorruptSnapshotError, "it ends after 2 records, but dataset_info.json lists 1"),
        (["2", "2"], sio.IncompleteSnapshotError, "'toy-train.tfrecord-00000-of-00002', which is not beside it"),
    ],
)
def test_shards_are_checked_against_the_info(converted, lengths, error, message):
    with pytest.raises(error, match=message):
        converted(record(a=TEXT), [b"", b""], split={"shardLengths": lengths})


def test_without_features(tmp_path, path):
    (dataset(tmp_path / "toy", {}, [[b""]]) / "features.json").unlink()
    with pytest.raises(sio.IncompleteSnapshotError, match=r"no features\.json"):
        sio.convert(tmp_path / "toy", path, source_format="tfds")


def test_tensors_that_inflate_are_decoded_a_few_at_a_time(converted, monkeypatch):
    monkeypatch.setattr("snapshot_io._interchange.tfds_importer._INFLATED_BYTES", 3500)
    sizes, batch = [], FeatureDecoder.batch
    monkeypatch.setattr(FeatureDecoder, "batch", lambda self, root: sizes.append(self._count) or batch(self, root))
    records = [example(a=strings(zlib.compress(bytes([n]) * 1000))) for n in range(20)]
    snap = converted(record(a=tensor("uint8", 1000, encoding="zlib")), records)
    assert np.array_equal(snap.to_numpy()["a"], np.arange(20).repeat(1000).reshape(20, 1000)) and max(sizes) == 3


def test_a_resume(tmp_path, path):
    shards = [[example(a=ints(n)) for n in range(start, start + 20)] for start in (0, 20, 40)]
    folder, counts = dataset(tmp_path / "toy", record(a=tensor("int64")), shards), []
    with pytest.raises(Preempted):
        sio.convert(folder, path, mode="resume", **tfr.stopping_at(30))
    snap = sio.convert(folder, path, mode="resume", progress=counts.append, block_bytes=8)
    assert snap.to_numpy()["a"].tolist() == list(range(60)) and counts[0] > 30


@pytest.mark.slow
def test_from_a_web_server(tmp_path, path, web):
    features = record(a=new("ClassLabel", "classLabel"), b=new("ClassLabel", "classLabel"))
    folder = dataset(tmp_path / "toy", features, [[example(a=ints(n), b=ints(0))] for n in range(2)])
    (folder / "a.labels.txt").write_text("no\nyes\n")
    snap = sio.convert(f"{web.url}/toy/dataset_info.json", path)
    assert [element["a"] for element in snap] == [0, 1] and snap.metadata["label_names"] == {"a": ["no", "yes"]}


@pytest.mark.slow
def test_what_tfds_prepares(tmp_path):
    if not os.environ.get("CI") and importlib.util.find_spec("tensorflow_datasets") is None:
        pytest.skip("needs tensorflow_datasets")
    run_isolated("tests.interchange.tfds_oracle", tmp_path)
