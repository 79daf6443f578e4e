import datetime
import decimal
import gzip

import ml_dtypes
import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._proto.example_pb2 import SequenceExample
from tests.support.optional import need
from tests.support.tfrecords import example, floats, in_python, ints, records_of, saved, sequence_example, strings


@pytest.fixture
def exported(tmp_path, path):
    """The features of each record, as protobuf reads them."""

    def export(elements, hints=None, **options):
        sio.export(sio.write(path, elements, hints=hints), tmp_path / "out.tfrecord", **options)
        messages = map(SequenceExample.FromString, records_of((tmp_path / "out.tfrecord").read_bytes()))
        return [
            {name: list(getattr(f, f.WhichOneof("kind")).value) for name, f in message.context.feature.items()}
            for message in messages
        ]

    return export


@pytest.mark.parametrize(
    ("value", "features"),
    [
        (True, {"a": [1]}),
        (np.array([[-(2**63), 2**63 - 1], [127, 128]]), {"a": [-(2**63), 2**63 - 1, 127, 128]}),
        (np.array([-3], ml_dtypes.int4), {"a": [-3]}),
        (np.array([0.5, np.inf]), {"a": [0.5, np.inf]}),
        (np.array([1.5], ml_dtypes.bfloat16), {"a": [1.5]}),
        (["é", "", "\udcff"], {"a": [b"\xc3\xa9", b"", b"\xff"]}),
        (datetime.date(1970, 1, 3), {"a": [2]}),
        (decimal.Decimal("1.10"), {"a": [b"1.10"]}),
        (None, {}),
        ([], {"a": []}),
        ({"b": (1, {"c": b"x"})}, {"a/b/0": [1], "a/b/1/c": [b"x"]}),
        ([{"b": 1, "c": [1, 2]}, {"b": 2, "c": [3, 4]}], {"a/b": [1, 2], "a/c": [1, 2, 3, 4]}),
        ([[1], [], [2, 3]], {"a": [1, 2, 3], "a/shape": [1, 0, 2]}),
        ([1, None, 2], {"a": [1, 2], "a/valid": [1, 0, 1]}),
        ([None, None], {"a/lengths": [2]}),
        ([[{"b": 1}], [{"b": 2}, {}]], {"a/b": [1, 2], "a/b/valid_2": [1, 1, 0], "a/lengths": [1, 2]}),
        (sio.Ragged([1, 2, 3], [0, 2, 3]), {"a/values": [1, 2, 3], "a/row_splits_0": [0, 2, 3]}),
        (sio.Sparse([[0, 1]], [7], [2, 2]), {"a/indices": [0, 1], "a/values": [7], "a/dense_shape": [2, 2]}),
    ],
)
def test_the_features_of_a_field(exported, value, features):
    assert exported([{"a": value}] * 2) == [features] * 2


def test_a_shape_is_stored_where_the_number_of_values_does_not_tell_it(exported):
    elements = [
        {"rows": np.ones((1, 2), int), "both": np.ones((1, 2), int), "rank": 1},
        {"rows": np.ones((2, 2), int), "both": np.ones((2, 1), int), "rank": [1]},
    ]
    assert exported(elements) == [
        {"rows": [1] * 2, "both": [1, 1], "both/shape": [1, 2], "rank": [1], "rank/shape": []},
        {"rows": [1] * 4, "both": [1, 1], "both/shape": [2, 1], "rank": [1], "rank/shape": [1]},
    ]


def test_gaps_and_json(exported):
    elements = [{"a": {"b": 1}, "j": {"x": [1]}}, {"a": None, "j": 2}, {"j": None}]
    wanted = [{"a/b": [1], "j": [b'{"x":[1]}']}, {"j": [b"2"]}, {"j": [b"null"]}]
    assert exported(elements, hints={"j": sio.JsonSpec()}) == wanted


def test_an_element_that_is_no_dict(exported):
    assert exported([1, 2]) == [{"value": [1]}, {"value": [2]}]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0.5, 0.1], r"Element 1: the feature 'a' has .*0\.1.*round_floats=True"),
        ([[0.5, 1], [], [1e300]], "Element 2: .* outside the range"),
        ([1, 2**63], "Element 1: .* too large for an Example's int64"),
        (["a", "\ud800"], "Element 1: .* no UTF-8"),
        ([1j], "can't hold the field 'a', which is complex128"),
    ],
)
def test_nothing_is_cast_with_loss(exported, tmp_path, values, message):
    with pytest.raises(sio.UnsupportedError, match=message):
        exported([{"a": value} for value in values])
    assert [file.name for file in tmp_path.iterdir()] == ["data.snap"]


def test_floats_round_when_asked(exported):
    assert exported([{"a": 0.1}], round_floats=True) == [{"a": [float(np.float32(0.1))]}]


def test_two_fields_with_one_name(exported):
    with pytest.raises(sio.UnsupportedError, match="'a/b' would be the name of 2 features"):
        exported([{"a/b": 1, "a": {"b": 2}}])


def test_bytes_are_the_records_themselves(tmp_path, path):
    sio.export(sio.write(path, [b"a", b"", b"c"])[::-1], tmp_path / "out.tfrecord.gz")
    assert records_of(gzip.decompress((tmp_path / "out.tfrecord.gz").read_bytes())) == [b"c", b"", b"a"]


@pytest.mark.parametrize(
    "records",
    [
        [example(a=ints(1), b=floats(), c=strings(b"x", b"")), example(b=floats(1, 2))],
        [sequence_example({}, a=[ints(1), b""], b=[floats(), floats(1, 2)]), sequence_example({}, a=[], c=[b""])],
        [sequence_example({"id": ints(1)}, a=[strings(b"x")]), sequence_example({}, a=[strings(b"y")] * 2)],
    ],
)
def test_what_was_imported_goes_out_as_it_came(tmp_path, path, records):
    sio.export(sio.convert(saved(tmp_path / "in.tfrecord", records), path), tmp_path / "out.tfrecord")
    again = records_of((tmp_path / "out.tfrecord").read_bytes())
    assert list(map(SequenceExample.FromString, again)) == list(map(SequenceExample.FromString, records))


def test_arrays_and_records_as_feature_lists(tmp_path, path):
    lists = {"x": np.array([[1, 2], [3, 4]]), "turn": [{"text": "a", "score": 0.5}]}
    sio.export(sio.write(path, [{"context": {}, "feature_lists": lists}]), tmp_path / "out.tfrecord")
    (element,) = in_python(sio.convert(tmp_path / "out.tfrecord", tmp_path / "again"))
    assert element["feature_lists"] == {"x": [[1, 2], [3, 4]], "turn/text": [b"a"], "turn/score": [0.5]}


def test_a_step_that_would_round_is_named_by_its_element(tmp_path, path):
    snap = sio.write(path, [{"context": {}, "feature_lists": {"x": x}} for x in ([0.5] * 3, [0.5, 0.1])])
    with pytest.raises(sio.UnsupportedError, match="Element 1: "):
        sio.export(snap, tmp_path / "out.tfrecord")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "compression"), [("out.tfrecord", ""), ("out.tfrecord.gz", "GZIP")])
def test_tensorflow_parses_it(tmp_path, path, name, compression):
    tf = need("tensorflow")
    elements = [
        {"id": -n, "x": np.full((2, 2), n, np.float32), "meta": {"text": "é" * n}, "rows": [[n], [], [1, 2]][: n % 4]}
        for n in range(300)
    ]
    sio.export(sio.write(path, elements, block_bytes=10_000), tmp_path / name)
    features = {
        "id": tf.io.FixedLenFeature((), tf.int64),
        "x": tf.io.FixedLenFeature((2, 2), tf.float32),
        "meta/text": tf.io.FixedLenFeature((), tf.string),
        "rows": tf.io.RaggedFeature(tf.int64, partitions=[tf.io.RaggedFeature.RowLengths("rows/shape")]),
    }
    (records,) = tf.data.TFRecordDataset(str(tmp_path / name), compression).batch(300)
    parsed = tf.io.parse_example(records, features)
    assert parsed["id"].numpy().tolist() == [e["id"] for e in elements]
    assert np.array_equal(parsed["x"], [e["x"] for e in elements])
    assert parsed["meta/text"].numpy().tolist() == [e["meta"]["text"].encode() for e in elements]
    assert parsed["rows"].to_list() == [e["rows"] for e in elements]

    sequences = [{"context": {"id": n}, "feature_lists": {"x": np.full((n, 2), n)}} for n in (1, 2)]
    sio.export(sio.write(tmp_path / "sequences", sequences), tmp_path / "sequences.tfrecord")
    (records,) = tf.data.TFRecordDataset(str(tmp_path / "sequences.tfrecord")).batch(2)
    context, lists, _ = tf.io.parse_sequence_example(
        records, {"id": features["id"]}, {"x": tf.io.RaggedFeature(tf.int64)}
    )
    assert context["id"].numpy().tolist() == [1, 2] and lists["x"].to_list() == [[[1, 1]], [[2, 2], [2, 2]]]
