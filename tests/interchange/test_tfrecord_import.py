import gzip
import random
import shutil
import struct
import zlib

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io import ListSpec, NullableSpec, TensorSpec
from tests.support import tfrecords as tfr
from tests.support.optional import need
from tests.support.preemption import Preempted
from tests.support.tfrecords import entry, example, field, floats, in_python, ints, saved, sequence_example, strings

INT, FLOAT, BYTES = TensorSpec((), "int64"), TensorSpec((), "float32"), TensorSpec((), bytes)
COMPRESSORS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


@pytest.fixture(params=[pytest.param("whole", marks=pytest.mark.slow), "in pieces"])
def pieces(request, monkeypatch):
    if request.param == "in pieces":
        tfr.in_small_pieces(monkeypatch)


@pytest.fixture
def converted(tmp_path, path, pieces):
    return lambda records, **options: sio.convert(saved(tmp_path / "a.tfrecord", records), path, **options)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_examples_with_any_compression_and_any_name(tmp_path, path, pieces, compression):
    records = [example(x=floats(n, 0.5), id=ints(-n), name=strings(b"\xff\0" * n * 20)) for n in range(5)]
    (tmp_path / "data").write_bytes(COMPRESSORS[compression](tfr.framed(records)))
    snap = sio.convert(tmp_path / "data", path)
    assert list(snap.spec.items()) == [("id", INT), ("name", BYTES), ("x", TensorSpec((2,), "float32"))]
    assert in_python(snap) == [{"id": -n, "name": b"\xff\0" * n * 20, "x": [n, 0.5]} for n in range(5)]


def test_a_plain_file_that_starts_like_zlib(tmp_path, path):
    record = b"\xff" * 0x9C78
    assert list(sio.convert(saved(tmp_path / "a.tfrecord", [record]), path)) == [record]


@pytest.mark.parametrize(
    ("usual", "last", "spec", "values"),
    [
        ({"a": ints(1)}, {"a": ints(2, 3)}, TensorSpec((None,), "int64"), ([1], [2, 3])),
        ({"a": strings(b"x")}, {"a": strings(b"", b"y")}, TensorSpec((None,), bytes), ([b"x"], [b"", b"y"])),
        ({"a": ints(1)}, {}, NullableSpec(INT), (1, None)),
        ({"a": floats(1)}, {"a": floats()}, NullableSpec(FLOAT), (1, None)),
        ({"a": strings(b"")}, {"a": b""}, NullableSpec(BYTES), (b"", None)),
        ({}, {"a": ints(1)}, NullableSpec(INT), (None, 1)),
        ({"a": floats()}, {"a": strings(b"x")}, NullableSpec(BYTES), (None, b"x")),
        ({"a": ints()}, {"a": floats(1, 2)}, TensorSpec((None,), "float32"), ([], [1, 2])),
        ({"a": ints(1, 2)}, {}, NullableSpec(TensorSpec((2,), "int64")), ([1, 2], None)),
        ({"a": ints(2**24 + 1)}, {"a": floats(0.5)}, TensorSpec((), "float64"), (2**24 + 1, 0.5)),
        ({"a": ints()}, {"a": b""}, None, (None, None)),
    ],
)
@pytest.mark.parametrize("mode", ["create", pytest.param("resume", marks=pytest.mark.slow)])
def test_the_last_record_of_the_last_file_counts(tmp_path, path, pieces, usual, last, spec, values, mode):
    saved(tmp_path / "in/part-9.tfrecord", [example(usual, id=ints(n)) for n in range(4)])
    saved(tmp_path / "in/part-10.tfrecord", [example(usual, id=ints(4)), example(last, id=ints(5))])
    snap = sio.convert(tmp_path / "in", path, mode=mode)
    assert snap.spec == {"a": spec, "id": INT}
    assert in_python(snap) == [{"a": values[n == 5], "id": n} for n in range(6)]


def test_sequence_examples(converted):
    snap = converted(
        [
            example(id=ints(0)),
            example(id=ints(1)),
            sequence_example({"id": ints(2)}, words=[strings(b"a"), b"", strings()], boxes=[floats(1), floats()]),
            sequence_example({}, words=[], boxes=[floats(2, 3)], blank=[b"", b""]),
        ]
    )
    nothing = {"blank": None, "boxes": None, "words": None}
    assert in_python(snap) == [
        {"context": {"id": 0}, "feature_lists": nothing},
        {"context": {"id": 1}, "feature_lists": nothing},
        {"context": {"id": 2}, "feature_lists": {"blank": None, "boxes": [[1], []], "words": [b"a", None, None]}},
        {"context": {"id": None}, "feature_lists": {"blank": [None, None], "boxes": [[2, 3]], "words": []}},
    ]
    assert snap.spec["feature_lists"]["boxes"] == NullableSpec(ListSpec(TensorSpec((None,), "float32")))
    assert type(snap[2]["feature_lists"]["words"]) is list


SIGNALLING_NAN = struct.pack("<I", 0x7FA00001)


@pytest.mark.parametrize(
    ("record", "value"),
    [
        (example(a=field(3, b"\x08\x01\x08" + tfr.varint(-2))), [1, -2]),
        (example(a=field(2, b"\x0d" + struct.pack("<f", 1.5))), 1.5),
        (example(a=field(3, field(1, b"\x01") + b"\x08\x02" + field(1, b"\x03"))), [1, 2, 3]),
        (example(a=field(3, field(1, b""))), None),
        (example(a=floats(1) + ints(7)), 7),
        (field(1, entry("a", ints(1, 2)) + entry("a", ints(3))), 3),
        (example(a=ints(1, 2)) + example(a=ints(3)), 3),
        (field(1, field(1, field(2, ints(4)) + field(1, b"a"))), 4),
        (field(1, field(1, field(1, b"a"))), None),
        (example(a=ints(-(2**63), 2**63 - 1)), [-(2**63), 2**63 - 1]),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_whatever_protobuf_allows(converted, record, value):
    assert in_python(converted([record])) == [{"a": value}]


@pytest.mark.parametrize("packing", [field(1, SIGNALLING_NAN), b"\x0d" + SIGNALLING_NAN])
def test_a_nan_keeps_its_bits(converted, packing):
    assert converted([example(a=field(2, packing))]).to_numpy()["a"].tobytes() == SIGNALLING_NAN


@pytest.mark.parametrize(
    "other",
    [
        b"some text",
        example(a=ints(1)) + b"\x18\x01",
        example(a=ints(1) + field(4, b"x")),
        example(a=field(3, field(2, b"x"))),
        field(1, field(1, field(1, b"a") + field(2, ints(1)) + b"\x18\x01")),
        field(1, field(1, field(1, b"\xff") + field(2, ints(1)))),
        field(1, example(a=ints(1), b=ints(2))),
        example(a=field(2, field(1, b"123"))),
    ],
    ids=range(8),
)
def test_one_record_that_is_no_example_is_refused_unless_bytes_are_asked_for(converted, other):
    records = [example(a=ints(n)) for n in range(4)] + [other, example(a=ints(9))]
    with pytest.raises(sio.UnsupportedError, match=f"offset {len(tfr.framed(records[:4]))}: .* not an Example"):
        converted(records)
    assert list(converted(records, spec=sio.TensorSpec((), bytes))) == records


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("records", [[b"", b""], [b""] * 9 + [b"text"], [b"text", example(a=ints(1))]])
def test_other_records_are_bytes(converted, records):
    assert list(converted(records)) == records


def test_examples_without_features(converted):
    assert list(converted([b""] * 9 + [example()])) == [{}] * 10


def test_a_spec_of_bytes_leaves_examples_unparsed(converted):
    records = [example(a=ints(1)), example(a=strings(b"x"))]
    assert list(converted(records, spec=BYTES)) == records


def test_empty_files(tmp_path, path):
    saved(tmp_path / "in/0.tfrecord", [])
    (tmp_path / "in/1.tfrecord.gz").write_bytes(gzip.compress(b""))
    assert len(sio.convert(tmp_path / "in", path)) == 0
    saved(tmp_path / "in/2.tfrecord", [example(a=ints(1))])
    assert list(sio.convert(tmp_path / "in", path, mode="overwrite")) == [{"a": 1}]


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        (ints(1), strings(b"x"), r"'a' has int64 \(.*offset 0\) and bytes \(.*offset 90\)"),
        (floats(1), ints(1, 2**53 + 1), r"'a' has float32 \(.*offset 0\) and an int64 that no float .*offset 99\)"),
    ],
)
def test_kinds_that_no_type_holds_together(converted, path, first, last, message):
    with pytest.raises(sio.SpecError, match=message):
        converted([example(a=first)] * 3 + [example(a=last)])
    assert not path.exists()


def test_a_feature_stays_an_array_where_the_target_or_a_hint_has_one(converted):
    converted([example(a=ints(1, 2), b=ints(1))])
    snap = converted([example(a=ints(3), b=ints(2)), example(a=ints(), b=ints(3))], mode="append")
    assert in_python(snap) == [{"a": [1, 2], "b": 1}, {"a": [3], "b": 2}, {"a": [], "b": 3}]
    snap = converted([example(a=ints(3))], hints={"a": TensorSpec((None,), "uint8")}, mode="overwrite")
    assert in_python(snap) == [{"a": [3]}] and snap[0]["a"].dtype == np.uint8


def test_a_spec_that_only_the_later_records_bear_out(converted):
    spec = {"context": {"a": INT}, "feature_lists": {"b": NullableSpec(ListSpec(INT))}}
    snap = converted([example(a=ints(1))] * 4 + [sequence_example({"a": ints(2)}, b=[ints(3)])], spec=spec)
    assert [element["feature_lists"]["b"] for element in snap] == [None] * 4 + [[3]]


def rarely_changing_records(rng):
    """Each feature keeps to one way for a while, so that the first records mislead."""
    makers = {"i": lambda n: ints(*range(n)), "f": lambda n: floats(*range(n)), "s": lambda n: strings(*[b"x"] * n)}
    ways, steps, records = dict.fromkeys(makers), None, []
    for _ in range(12):
        ways |= {name: rng.choice([None, -1, 0, 1, 1, 2]) for name in ways if rng.random() < 0.2}
        steps = rng.choice([None, 0, 2]) if rng.random() < 0.1 else steps
        features = {name: b"" if n < 0 else makers[name](n) for name, n in ways.items() if n is not None}
        lists = {} if steps is None else {name: [feature] * steps for name, feature in features.items()}
        records.append(sequence_example(features, **lists))
    return records


@pytest.mark.slow
def test_neither_values_nor_spec_depend_on_where_pieces_end(tmp_path, monkeypatch):
    for seed in range(60):
        file, results = saved(tmp_path / "a.tfrecord", rarely_changing_records(random.Random(seed))), []
        for size in (1, 150, 10_000):
            tfr.in_small_pieces(monkeypatch, size)
            snap = sio.convert(file, tmp_path / "a.snap", mode="overwrite")
            results.append((repr(snap.spec), repr(list(snap))))
        assert results[0] == results[1] == results[2], seed


def test_a_cut_record_and_a_changed_byte(tmp_path, path):
    data = tfr.framed([example(a=ints(n)) for n in range(3)])
    for damaged, reason in [(data[:-1], "cut short"), (data[:-5] + b"\7" + data[-4:], "checksum is wrong")]:
        (tmp_path / "a.tfrecord").write_bytes(damaged)
        with pytest.raises(sio.CorruptSnapshotError, match=rf"a\.tfrecord, offset 60: .*{reason}"):
            sio.convert(tmp_path / "a.tfrecord", path)


def test_a_value_that_a_hint_refuses_is_named_by_its_offset(converted):
    with pytest.raises(sio.SpecError, match=r"a\.tfrecord, offset 90, field 'a'"):
        converted([example(a=ints(1))] * 3 + [example(a=ints(300))], hints={"a": TensorSpec((), "uint8")})


@pytest.mark.slow
def test_every_cut_and_every_changed_byte_is_found(tmp_path, path, pieces):
    data, file = tfr.framed([example(a=ints(n)) for n in range(3)]), tmp_path / "a.tfrecord"
    for offset in range(30, 90):
        changed = data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]
        for damaged in [changed, data[:offset]] if offset % 30 else [changed]:
            file.write_bytes(damaged)
            with pytest.raises(sio.CorruptSnapshotError, match=rf"a\.tfrecord, offset {offset // 30 * 30}: "):
                sio.convert(file, path)
    assert not path.exists()


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_compressed_files_that_are_cut(tmp_path, path, compression):
    data, file = tfr.framed([example(a=ints(n)) for n in range(3)]), tmp_path / "a.tfrecord"
    file.write_bytes(COMPRESSORS[compression](data)[:-2])
    with pytest.raises(sio.CorruptSnapshotError, match=r"a\.tfrecord, offset \d+: .* cut short"):
        sio.convert(file, path)
    file.write_bytes(COMPRESSORS[compression](data[:-2]))
    with pytest.raises(sio.CorruptSnapshotError, match=r"offset 60 after decompression: .* cut short"):
        sio.convert(file, path)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("length", [2**31, 2**64 - 1])
def test_a_record_past_the_limit(tmp_path, path, compression, length):
    (tmp_path / "a.tfrecord").write_bytes(COMPRESSORS[compression](tfr.framed([b"x"]) + tfr.header(length)))
    with pytest.raises(sio.UnsupportedError, match=r"offset 17.*over the limit of 2 GiB"):
        sio.convert(tmp_path / "a.tfrecord", path)


def test_names_that_keep_changing(converted, monkeypatch):
    for module in ("tfrecord_parsing", "tfrecord_importer"):
        monkeypatch.setattr(f"snapshot_io._interchange.{module}.MAX_FEATURES", 5)
    with pytest.raises(sio.UnsupportedError, match="over 5 names"):
        converted([example({f"key{n}": ints(n)}) for n in range(6)])


def test_sparse_features_are_made_into_batches_a_few_records_at_a_time(converted, monkeypatch):
    monkeypatch.setattr("snapshot_io._interchange.tfrecord_importer._MOST_CELLS", 6)
    snap = converted([example({"abc"[n % 3]: ints(n)}) for n in range(7)])
    assert list(snap) == [dict.fromkeys("abc") | {"abc"[n % 3]: n} for n in range(7)]


def two_files_with_a_late_array(folder):
    saved(folder / "0.tfrecord", [example(a=ints(n)) for n in range(20)])
    saved(folder / "1.tfrecord", [example(a=ints(n)) for n in range(20, 40)] + [example(a=ints(1, 2))])
    return [{"a": [n]} for n in range(40)] + [{"a": [1, 2]}]


@pytest.mark.parametrize("stop", [5, 30])
def test_a_resume_goes_on_where_it_stopped(tmp_path, path, pieces, stop):
    wanted, counts = two_files_with_a_late_array(tmp_path / "in"), []
    with pytest.raises(Preempted):
        sio.convert(tmp_path / "in", path, mode="resume", **tfr.stopping_at(stop))
    assert in_python(sio.convert(tmp_path / "in", path, mode="resume", progress=counts.append, block_bytes=8)) == wanted
    assert counts[0] > stop


def test_a_resume_discards_what_a_killed_import_stored_on_a_wrong_guess(tmp_path, path, monkeypatch):
    tfr.in_small_pieces(monkeypatch)
    wanted = two_files_with_a_late_array(tmp_path / "in")

    def copy_as_if_killed(done):
        if done > 20:
            shutil.copytree(tmp_path / "first", path)
            raise Preempted

    with pytest.raises(Preempted):
        sio.convert(tmp_path / "in", tmp_path / "first", **tfr.stopping_at(0) | {"progress": copy_as_if_killed})
    with sio.Writer(shutil.copytree(path, tmp_path / "look"), mode="resume") as writer:
        assert writer.num_elements > 0
    assert in_python(sio.convert(tmp_path / "in", path, mode="resume")) == wanted


@pytest.mark.slow
def test_from_a_web_server(tmp_path, path, web, pieces):
    records = [example(a=ints(n), b=strings(b"x" * 30 * n)) for n in range(5)]
    saved(tmp_path / "a.tfrecord", records)
    assert list(sio.convert(f"{web.url}/a.tfrecord", path)) == [{"a": n, "b": b"x" * 30 * n} for n in range(5)]


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_what_tensorflow_writes(tmp_path, path, compression):
    tf, rng, wanted = need("tensorflow"), np.random.default_rng(0), []
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord"), compression) as writer:
        for n in range(3000):
            ids = (rng.integers(-(2**62), 2**62, n % 200) >> n % 63).tolist()
            text, steps = rng.bytes(n % 700), rng.random((n % 4, 3), np.float32).tolist()
            message = tf.train.SequenceExample()
            message.context.feature["ids"].int64_list.value.extend(ids)
            message.context.feature["ids"].int64_list.SetInParent()
            message.context.feature["text"].bytes_list.value.append(text)
            frames = message.feature_lists.feature_list["frames"]
            for step in steps:
                frames.feature.add().float_list.value.extend(step)
            writer.write(message.SerializeToString())
            wanted.append({"context": {"ids": ids, "text": text}, "feature_lists": {"frames": steps}})
    assert in_python(sio.convert(tmp_path / "a.tfrecord", path)) == wanted
