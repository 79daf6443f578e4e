"""What every kind of field does. A new kind adds a line or more to CASES."""

import pickle
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._schema import field_type
from snapshot_io._schema.kinds.empty import OpaqueSpec
from tests.support.command_line import as_json, run
from tests.support.elements import assert_same, flip, ids, row_of, shard_files
from tests.support.fraction_kind import FractionSpec, FractionType
from tests.support.subclasses import concrete_subclasses


class Case(NamedTuple):
    kind: str
    values: list  # At least three, which come back as they are.
    spec: Any  # What all of them together imply.
    refused: Any  # A value that can't follow them.
    first_as_list: Any  # The first value in a batch's `to_list()`, or an array's `tolist()`.
    first_as_json: Any  # The first value in `snapshot-io head --json`.
    first_as_text: str  # And in `snapshot-io head`.
    fits_tensorflow: bool = True
    options: Any = None  # What a Writer needs to take the values.

    def writing(self, **options):
        return (self.options or {}) | options


CASES = {
    "numbers": Case(
        "tensor", [np.float32(1.5), np.float32("nan"), np.float32(-0.0)], sio.TensorSpec((), "float32"),
        refused=0.1, first_as_list=1.5, first_as_json=1.5, first_as_text="1.5",
    ),
    "arrays": Case(
        "tensor", [np.int16([[7, 8]]), np.zeros((0, 2), np.int16), np.ones((3, 2), np.int16)],
        sio.TensorSpec((None, 2), "int16"),
        refused=np.int16([1]), first_as_list=[[7, 8]], first_as_json=[[7, 8]], first_as_text="int16[1, 2] [7, 8]",
    ),
    "text": Case(
        "tensor", ["one", "", "drei\0 ü"], sio.TensorSpec((), str),
        refused=b"bytes", first_as_list="one", first_as_json="one", first_as_text="'one'",
    ),
    "ragged": Case(
        "ragged", [sio.Ragged([7, 8, 9], [0, 2, 3]), sio.Ragged(np.int64([]), [0]), sio.Ragged([4], [0, 0, 1, 1])],
        sio.RaggedSpec((None, None), "int64"),
        refused=sio.Ragged([0.5], [0, 1]), first_as_list=[[7, 8], [9]], first_as_json=[[7, 8], [9]],
        first_as_text="ragged",
    ),
    "sparse": Case(
        "sparse",
        [sio.Sparse([[1]], [7], [2]), sio.Sparse(np.zeros((0, 1), int), np.int64([]), [0]),
         sio.Sparse([[0], [4]], [1, 2], [5])],
        sio.SparseSpec((None,), "int64"),
        refused=sio.Sparse([[0]], [0.5], [1]), first_as_list=[0, 7],
        first_as_json={"indices": [[1]], "values": [7], "dense_shape": [2]}, first_as_text="sparse[2]",
    ),
    "decimals": Case(
        "tensor", [Decimal("0.10"), Decimal("-1E+40"), Decimal(0)], sio.TensorSpec((), Decimal),
        refused=0.5, first_as_list=Decimal("0.10"), first_as_json="0.10", first_as_text="0.10", fits_tensorflow=False,
    ),
    "nullable": Case(
        "nullable", [np.int16([7, 8]), None, np.int16([1])], sio.NullableSpec(sio.TensorSpec((None,), "int16")),
        refused="text", first_as_list=[7, 8], first_as_json=[7, 8], first_as_text="int16[2] [7, 8]",
        fits_tensorflow=False, options={"widen": True},
    ),
    "list": Case(
        "list", [[{"role": "user"}, {"role": "tool"}], [], [{"role": ""}]],
        sio.ListSpec({"role": sio.TensorSpec((), str)}),
        refused=[{"role": 1}], first_as_list=[{"role": "user"}, {"role": "tool"}],
        first_as_json=[{"role": "user"}, {"role": "tool"}], first_as_text="user",
        fits_tensorflow=False, options={"widen": True},
    ),
    "json": Case(
        "json", [[1, "a"], {"b": None}, 2**70], sio.JsonSpec(),
        refused=b"bytes", first_as_list=[1, "a"], first_as_json=[1, "a"], first_as_text='[1,"a"]',
        fits_tensorflow=False, options={"hints": {"it": sio.JsonSpec()}},
    ),
    "toy": Case(
        "fraction", [Fraction(1, 3), Fraction(0), Fraction(-(2**62), 7)], FractionSpec(),
        refused=Fraction(1, 2**70), first_as_list=Fraction(1, 3), first_as_json="1/3", first_as_text="1/3",
        fits_tensorflow=False,
    ),
}  # fmt: skip
COUNT = 12
SMALL = {"block_bytes": 60, "shard_bytes": 150}


def register_toy(monkeypatch):
    monkeypatch.setattr(field_type, "_KINDS", dict(field_type._KINDS))
    field_type.register(FractionType)


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    if request.param == "toy":
        register_toy(monkeypatch)
    return CASES[request.param]


@pytest.fixture
def elements(case):
    """The field lies between two others, whose columns a mistake in its own would shift."""
    return [{"id": i, "it": case.values[i % len(case.values)], "last": b"%d" % i} for i in range(COUNT)]


@pytest.fixture
def snap(case, path, elements):
    snap = sio.write(path, elements, **case.writing(**SMALL))
    assert snap.info.num_shards > 1
    return snap


def rows(batch):
    return [row_of(batch, i) for i in range(len(batch["it"]))]


def test_every_kind_has_a_case():
    kinds = {cls.kind for cls in concrete_subclasses(field_type.FieldType)}
    # Those with no columns have no batch of their own, and every case lies in a dict.
    assert kinds - {"opaque", "none", "unknown", "dict"} == {case.kind for case in CASES.values()} - {"fraction"}


def test_an_opaque_field_has_no_values_and_cannot_be_declared(path):
    with pytest.raises(TypeError, match="field 'it'"):
        sio.write(path, [], spec={"it": OpaqueSpec("nested dataset")})


def test_the_toy_is_unknown_unless_it_is_registered(path, monkeypatch):
    with monkeypatch.context() as patch:
        register_toy(patch)
        sio.write(path, [Fraction(1, 3)])
    with pytest.raises(sio.UnsupportedError, match="unknown kind 'fraction'"):
        sio.open(path)
    with pytest.raises(sio.SpecError, match="Fraction"):
        sio.write(path.with_name("other"), [Fraction(1, 3)])


def test_elements_come_back_in_order_and_by_index(case, snap, elements, path):
    for reader in (snap, sio.open(path), pickle.loads(pickle.dumps(snap))):
        assert reader.spec["it"] == case.spec
        assert_same(reader, elements)
        assert_same([reader[i] for i in range(COUNT)], elements)
    assert_same(snap[::-5], elements[::-5])
    assert_same(sorted(snap.shuffle(0), key=lambda element: element["id"]), elements)


def test_a_bare_value_under_a_declared_spec(case, path):
    snap = sio.write(path, case.values, spec=case.spec)
    assert snap.spec == case.spec
    assert_same(snap, case.values)
    empty = sio.write(path, [], spec=case.spec, mode="overwrite")
    assert (empty.spec, len(empty.to_numpy())) == (case.spec, 0)


def test_batches_have_one_type_whatever_they_hold(case, snap, elements):
    batches = list(snap.batches(5))
    assert_same([row for batch in batches for row in rows(batch)], elements)
    assert_same(rows(snap.take([7, -1, 7, 0])), [elements[i] for i in (7, -1, 7, 0)])
    whole = snap.to_numpy()["it"]
    values = [element["it"] for element in elements]
    assert_same(whole, values)
    assert_same(whole[2:7], values[2:7])
    assert_same(pickle.loads(pickle.dumps(whole)), values)
    assert {type(batch["it"]) for batch in [*batches, snap.take([0]), snap.take([])]} == {type(whole)}
    assert (whole.tolist() if isinstance(whole, np.ndarray) else whole.to_list())[0] == case.first_as_list


def test_write_batch_takes_what_batches_gives(case, snap, elements, path):
    with sio.Writer(path.with_name("copy"), **case.writing(widen=False)) as writer:
        for batch in snap.batches(5):
            writer.write_batch(batch)
    assert_same(writer.close(), elements)
    assert writer.close().spec == snap.spec


def test_inside_lists_and_nullables(case, path):
    first, second, third = case.values[:3]
    elements = [{"deep": [[{"it": first}, None], [], [{"it": second}]]}, {"deep": [[{"it": third}]]}, {}]
    hints = {("deep", "it"): case.spec} if case.kind == "json" else None
    snap = sio.write(path, elements, hints=hints, block_bytes=1)
    assert snap.spec == {"deep": sio.NullableSpec(sio.ListSpec(sio.ListSpec(sio.NullableSpec({"it": case.spec}))))}
    assert_same(snap, elements)
    assert_same([snap[i] for i in range(3)], elements)
    assert_same(snap.to_numpy()["deep"], [element.get("deep") for element in elements])
    assert_same(sio.convert(snap, path.with_name("copy")), elements)


def test_select(snap, elements):
    for names in (["it"], ["last"], ["id", "last"]):
        expected = [{name: element[name] for name in names} for element in elements]
        assert_same(snap.select(*names), expected)
        assert_same([snap.select(*names)[4]], [expected[4]])


def test_a_value_that_does_not_fit_is_named_and_leaves_no_trace(case, elements, path):
    with sio.Writer(path, **{"widen": False} | case.writing()) as writer:
        writer.write(elements[0])
        with pytest.raises(sio.SpecError, match=r"Element 1, field 'it['/]"):
            writer.write(elements[1] | {"it": case.refused})
        with pytest.raises(sio.SpecError, match="Element 1, field 'last'"):
            writer.write(elements[1] | {"last": 0.5})
        with pytest.raises(sio.SpecError, match=r"Element 2, field 'it['/]"):
            writer.write_batch({"id": [1, 2], "it": [case.values[1], case.refused], "last": [b"1", b"2"]})
        writer.write(elements[2])
    assert_same(sio.open(path), [elements[0], elements[2]])


def test_append_and_merge_widen_the_spec(case, elements, tmp_path):
    first, rest = tmp_path / "first", tmp_path / "rest"
    sio.write(first, elements[:1], **case.writing())
    sio.write(rest, elements[1:], **case.writing())
    for grown in (sio.merge([first, rest], tmp_path / "merged"), sio.write(first, elements[1:], mode="append")):
        assert grown.spec["it"] == case.spec
        assert_same(grown, elements)


def test_no_other_kind_can_be_appended_or_merged(case, snap, elements, path):
    stranger = CASES["numbers" if case.kind == "ragged" else "ragged"].values[0]
    others = [elements[0] | {"it": stranger}]
    with pytest.raises(sio.SpecError, match="field 'it'"):
        sio.write(path, others, mode="append")
    with pytest.raises(sio.SpecError, match="field 'it'"):
        sio.merge([snap, sio.write(path.with_name("others"), others)], path.with_name("merged"))
    assert_same(sio.open(path), elements)


def test_verify_and_recover(snap, elements, path):
    assert sio.verify(path).ok
    shard_files(path)[0].unlink()
    assert not sio.verify(path).ok
    ((start, stop),) = sio.recover(path, path.with_name("out")).lost
    assert 0 == start < stop < COUNT
    assert_same(sio.open(path.with_name("out")), elements[stop:])


def test_the_shards_alone_know_the_kind(case, snap, elements, path):
    flip(path / "snapshot.metadata", 60)
    sio.recover(path, path.with_name("out"))
    assert sio.open(path.with_name("out")).spec["it"] == case.spec
    assert_same(sio.open(path.with_name("out")), elements)


def test_the_command_line(case, snap, elements, path):
    assert [field["kind"] for field in as_json("info", path)["fields"] if field["name"] == "it"] == [case.kind]
    assert "last" in run("info", path)
    assert as_json("head", path)[0] == {"id": 0, "it": case.first_as_json, "last": "0"}
    assert case.first_as_text in run("head", path, "--field", "it")
    run("convert", path, path.with_name("copy"), "--compression", "none")
    assert "No problems" in run("verify", path.with_name("copy"))
    assert_same(sio.open(path.with_name("copy")), elements)


def test_arrow_and_parquet_give_it_back(case, snap, elements, path):
    pytest.importorskip("pyarrow")
    sio.export(snap, path.with_name("out.parquet"))
    copies = (
        sio.write(path.with_name("a"), snap.to_arrow()),
        sio.convert(path.with_name("out.parquet"), path.with_name("b")),
    )
    for copy in copies:
        assert copy.spec["it"] == case.spec
        assert_same(copy, elements)


def test_a_new_kind_is_exported_as_its_columns(path, monkeypatch):
    register_toy(monkeypatch)
    sio.export(sio.write(path, [{"it": Fraction(1, 3)}]), path.with_name("out.tfrecord"))
    assert list(sio.convert(path.with_name("out.tfrecord"), path.with_name("copy"))) == [
        {"it/column_0": 1, "it/column_1": 3}
    ]


def test_the_tensorflow_format_holds_it_or_refuses_it_by_name(case, snap, elements, path):
    target = path.with_name("tensorflow")
    for store in (
        lambda: sio.write(target, elements, **case.writing(format="tensorflow", mode="overwrite")),
        lambda: sio.convert(path, target, format="tensorflow", mode="overwrite"),
    ):
        if case.fits_tensorflow:
            assert_same(store(), elements)
        else:
            with pytest.raises(sio.UnsupportedError, match="field 'it'"):
                store()
            assert not target.exists()
    assert ids(sio.convert(snap.select("id"), target, format="tensorflow", mode="overwrite")) == list(range(COUNT))
