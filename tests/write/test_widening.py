"""When a spec widens, when it doesn't, and what the refusals say."""

import datetime
import itertools

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._base.limits import MAX_OPTIONAL_KEYS
from snapshot_io._schema.kinds.nullable import NullableType
from snapshot_io._schema.kinds.tensor import TensorType
from tests.support.elements import assert_same, contents, records, shard_files
from tests.support.untidy import HINTS, untidy, untidy_as_read
from tests.support.version_1001 import put_1001

FLOAT32 = sio.TensorSpec((), "float32")
UTC = datetime.timezone.utc


def in_parts(path, elements, **options):
    with sio.begin(path, **options) as transaction:
        return transaction.commit([transaction.write_part([element]) for element in elements])


def in_appends(path, elements, **options):
    sio.write(path, [], **options)
    return [sio.write(path, [element], mode="append", **options) for element in elements][-1]


def in_resumes(path, elements, **options):
    for element in elements:
        writer = sio.Writer(path, mode="resume", **{"widen": True} | options)
        writer.write(element)
        writer.checkpoint()
        writer.abort()
    return sio.write(path, elements, mode="resume", **options)


def merged(path, elements, **options):
    sources = [sio.write(f"{path}-{i}", [element], hints=options.get("hints")) for i, element in enumerate(elements)]
    return sio.merge(sources, path, widen=options.get("widen", True))


def cached(path, elements, **options):
    return sio.cached(path, "key", lambda: elements, **options)


WAYS = [sio.write, in_parts, in_appends, in_resumes, merged, cached]


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_write_widens_unless_told_not_to(path, way):
    assert_same(way(path, untidy()[20:30], hints=HINTS), untidy_as_read()[20:30])
    with pytest.raises(sio.SpecError, match=r"field 'price'.*widen=True"):
        way(path.with_name("strict"), [{"price": 10}, {"price": 10.5}], widen=False)


@pytest.mark.parametrize("other", [{"a": 0.5}, {"a": None}, {}, {"a": 1, "b": 2}, {"a": 2**63}, {"a": [1]}])
def test_a_writer_that_may_not_widen_skips_what_does_not_fit(path, other):
    with sio.Writer(path, widen=False) as writer:
        writer.write({"a": 1})
        with pytest.raises(sio.SpecError, match=r"Element 1.*widen=True"):
            writer.write(other)
        writer.write({"a": 2})
    assert list(writer.close()) == [{"a": 1}, {"a": 2}]
    with sio.Writer(path, mode="append", widen=True) as writer:
        writer.write(other)
    assert list(writer.close()) == [{"a": 1}, {"a": 2}, other]


def test_a_late_change_rewrites_nothing(path):
    sio.write(path, [{"n": i, "text": "a"} for i in range(50)], block_bytes=100)
    before = contents(path)
    snap = sio.write(path, [{"n": 0.5, "text": None, "new": [{"k": 1}]}], mode="append")
    assert all(contents(path)[name] == data for name, data in before.items() if name.endswith(".snapshot"))
    assert len(shard_files(path)) == 2
    assert_same(snap[49:], [{"n": 49.0, "text": "a"}, {"n": 0.5, "text": None, "new": [{"k": 1}]}])


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (1, "a", ["int64", "str", "hints={'x': sio.JsonSpec()}"]),
        (2**53 + 1, 0.5, ["int64", "float64", "JsonSpec"]),
        (-1, 2**63 + 1, ["int64", "uint64", "JsonSpec"]),
        (b"a", "a", ["bytes", "str", "Convert them to one type"]),
        (datetime.datetime(2024, 1, 1), datetime.datetime(2024, 1, 1, tzinfo=UTC), ["a time zone", "no time zone"]),
    ],
)
def test_what_cannot_be_joined_is_named_and_left_out(tmp_path, first, second, words):
    for number, (kept, refused) in enumerate([(first, second), (second, first)]):
        with sio.Writer(tmp_path / str(number), widen=True) as writer:
            writer.write({"x": kept, "y": 1})
            with pytest.raises(sio.SpecError, match="Element 1, field 'x'") as error:
                writer.write({"x": refused, "y": 0.5, "z": None})
            writer.write({"x": kept, "y": 2})
        assert [word for word in words if word not in str(error.value)] == []
        assert_same(writer.close(), sio.write(tmp_path / f"only {number}", [{"x": kept, "y": y} for y in (1, 2)]))


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_write_names_the_hint_that_would_fit(path, way):
    with pytest.raises(sio.SpecError, match=r"field 'x'.*str after int64.*hints=\{'x': sio.JsonSpec\(\)\}"):
        way(path, [{"x": 1}, {"x": "a"}])


def test_an_integer_that_no_dtype_holds_is_refused_and_the_advice_works(path):
    with pytest.raises(sio.SpecError, match=r"100 bits.*hints=\{'x': sio.JsonSpec\(\)\}"):
        sio.write(path, [{"x": 10**30}])
    assert sio.write(path, [{"x": 10**30}], hints={"x": sio.JsonSpec()})[0] == {"x": 10**30}


@pytest.mark.slow
def test_ever_new_keys_are_stopped_early_and_the_advice_works(path):
    def elements():
        return ({"counts": {f"word {i}": i}} for i in itertools.count())

    source = elements()
    with pytest.raises(sio.SpecError, match=r"keys keep changing.*hints=\{'counts': sio.JsonSpec\(\)\}"):
        sio.write(path, source)
    assert next(source) == {"counts": {f"word {MAX_OPTIONAL_KEYS + 1}": MAX_OPTIONAL_KEYS + 1}}
    snap = sio.write(path, itertools.islice(elements(), 2000), hints={"counts": sio.JsonSpec()})
    assert snap[-1] == {"counts": {"word 1999": 1999}}


@pytest.mark.parametrize("options", [{"spec": {"a": FLOAT32}}, {"hints": {"a": FLOAT32}}])
@pytest.mark.parametrize("other", [{"a": None}, {"a": 0.1}, {"a": [1]}, {}])
def test_a_spec_that_was_given_never_widens(path, options, other):
    with pytest.raises(sio.SpecError):
        sio.write(path, [{"a": 1}, other], **options)
    sio.write(path, [{"a": 1}], **options)
    with pytest.raises(sio.SpecError):
        sio.write(path, [other], mode="append")
    assert sio.open(path).spec == {"a": FLOAT32}


def test_hints_reach_into_records_and_lists_and_leave_the_rest_inferred(path):
    hints = {("meta", "args"): sio.JsonSpec(), ("turns", "score"): FLOAT32, "mask": sio.NullableSpec(FLOAT32)}
    elements = [
        {"meta": {"args": 1, "n": 1}, "turns": []},
        {"meta": {"args": ["a"], "n": 0.5}, "turns": [{"score": 2}], "mask": 1},
    ]
    snap = sio.write(path, elements, hints=hints)
    assert list(snap) == elements
    assert snap.spec == {
        "meta": {"args": sio.JsonSpec(), "n": sio.TensorSpec((), "float64")},
        "turns": sio.ListSpec({"score": FLOAT32}),
        "mask": sio.NullableSpec(FLOAT32),
    }


@pytest.mark.parametrize(
    ("hints", "error", "words"),
    [
        ({"b": FLOAT32}, sio.SpecError, "field 'b'.*has a hint"),
        ({"a": "float32"}, TypeError, r"hints\['a'\]"),
        ([FLOAT32], TypeError, "hints must be a dict"),
        ({"a": sio.JsonSpec(), ("a", "b"): FLOAT32}, ValueError, "inside another"),
    ],
)
def test_a_wrong_hint_is_refused(path, hints, error, words):
    with pytest.raises(error, match=words):
        sio.write(path, [{"a": 1}], hints=hints)


@pytest.mark.parametrize(
    ("field", "words"), [(("mta", "id"), r"no element had that field.*'meta/id'"), ("meta/id", r"\('meta', 'id'\)")]
)
def test_a_hint_that_reaches_no_field_warns_once_the_snapshot_is_safe(path, field, words):
    with pytest.warns(UserWarning, match=words):
        assert list(sio.write(path, [{"meta": {"id": 1}}], hints={field: sio.JsonSpec()})) == [{"meta": {"id": 1}}]


@pytest.mark.parametrize("hint", [sio.JsonSpec(), sio.NullableSpec(FLOAT32)])
@pytest.mark.parametrize("field", ["scor", ("turns", "scor")])
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_hint_for_a_key_that_is_always_absent_warns(tmp_path, hint, field, in_parts):
    def write(name, elements, **options):
        options |= {"hints": {field: hint}, "block_bytes": 1}
        if not in_parts:
            return sio.write(tmp_path / name, elements, **options)
        with sio.begin(tmp_path / name, **options) as transaction:
            return transaction.commit([transaction.write_part([element]) for element in elements])

    usual, rare = (
        {"score": 1, "turns": [{"score": 2}]},
        {"score": 1, "scor": None, "turns": [{"score": 2, "scor": None}]},
    )
    with pytest.warns(UserWarning, match=r"scor'.*no element had.*'turns/score'"):
        assert list(write("mistyped", [usual] * 3)) == [usual] * 3
    assert list(write("right", [usual, rare, usual])) == [usual, rare, usual]
    assert len(write("right", [usual], mode="append")) == 4
    assert list(sio.convert(sio.open(tmp_path / "right")[:1], tmp_path / "copy")) == [usual]


def test_floats_round_only_on_request_and_only_into_a_dtype_that_was_given(path):
    elements = [{"given": 0.1, "inferred": np.float32(1)}, {"given": 0.2, "inferred": 0.1}]
    snap = sio.write(path, elements, hints={"given": FLOAT32}, round_floats=True)
    assert_same(snap, [{"given": np.float32(0.1), "inferred": 1.0}, {"given": np.float32(0.2), "inferred": 0.1}])
    for value, spec in [(1e300, FLOAT32), (0.5, sio.TensorSpec((), "int8")), (2**24 + 1, FLOAT32)]:
        with pytest.raises(sio.SpecError):
            sio.write(path.with_name("refused"), [value], spec=spec, round_floats=True)


def test_empty_values_decide_nothing(path):
    elements = [{"ids": [], "boxes": [], "n": np.empty(0)}, {"ids": [2**53 + 1], "boxes": [[1, 2, 3, 4]], "n": [1]}]
    vector = sio.TensorSpec((None,), "int64")
    for number, ordered in enumerate([elements, elements[::-1]]):
        snap = in_appends(path / str(number), ordered, widen=False)
        assert snap.spec == {"ids": vector, "boxes": sio.TensorSpec((None, 4), "int64"), "n": vector}
        assert snap[number]["boxes"].shape == (0, 4)


def test_an_append_to_version_1001_looks_at_the_stored_integers(path):
    put_1001(path, "thirty")
    snap = sio.write(path, [records(1)[0] | {"id": 0.5, "name": None}], mode="append")
    assert snap.to_numpy()["id"].tolist() == [*range(30), 0.5]
    assert (snap[29]["name"], snap[30]["name"]) == (b"item-29", None)


def test_write_batch_takes_object_arrays_of_arrays(path):
    def objects(*rows):
        array = np.empty(len(rows), object)
        for number, row in enumerate(rows):
            array[number] = np.array(row, np.int32)
        return array

    with sio.Writer(path) as writer:
        for batch in ({"x": objects([1, 2])}, {"x": objects([3], [4, 5, 6])}, {"x": objects([7], [8])}):
            writer.write_batch(batch)
    assert_same(writer.close(), [{"x": np.array(row, np.int32)} for row in ([1, 2], [3], [4, 5, 6], [7], [8])])


ONE_FIELD_AT_A_TIME = {
    "None": lambda row, width: {f"f{n}": None if n == row else 0.5 for n in range(width)},
    "fraction": lambda row, width: {f"f{n}": 0.5 if n == row else 1 for n in range(width)},
    "absent key": lambda row, width: {f"f{n}": 1 for n in range(width) if n != row},
    "new key": lambda row, width: {f"f{n}": 1 for n in range(row + 1)},
}


@pytest.mark.parametrize("change", ONE_FIELD_AT_A_TIME)
@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: ({"deep": [row, None]}, 1)], ids=["flat", "nested"])
@pytest.mark.parametrize("as_batch", [False, True])
def test_a_widening_leaves_the_other_fields_alone(path, monkeypatch, change, wrap, as_batch):
    width, work = 60, []
    rows = [wrap(ONE_FIELD_AT_A_TIME[change](row, width)) for row in range(width)]
    for kind, name in [(TensorType, "collector"), (TensorType, "observing"), (NullableType, "collector")]:
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given, do=method: work.append(1) or do(*given))
    with sio.Writer(path) as writer:
        for piece in [rows] if as_batch else rows:
            (writer.write_batch if as_batch else writer.write)(piece)
    assert width < len(work) < 15 * width
    assert list(writer.close()) == rows


def test_a_refused_element_takes_back_the_widenings_before_its_bad_field(path):
    first, last = {"a": 1, "l": [{"x": 1}], "z": 1}, {"a": 2, "l": [{"x": 2}, {"x": 3}], "z": 2}
    with sio.Writer(path) as writer:
        writer.write(first)
        with pytest.raises(sio.SpecError, match="Element 1, field 'z'"):
            writer.write({"a": 0.5, "l": [{"x": 1}, {"x": None, "y": 1}], "new": 1, "z": "text"})
        writer.write(last)
    assert list(writer.close()) == [first, last]
    assert writer.close().spec == sio.write(path.with_name("clean"), [first, last]).spec
