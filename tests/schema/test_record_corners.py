"""Small cases in which types of different origins meet."""

import datetime
import decimal
import pickle
import uuid

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._schema.kinds.tensor import TensorType
from tests.support.elements import flip, shard_files
from tests.support.record_laws import in_appends, in_lists, in_merged_files, in_parts
from tests.support.record_model import plains

INT = sio.TensorSpec((), "int64")


def batch_of(path, elements):
    return sio.write(path.with_name("source"), elements).to_numpy()


def test_a_part_with_decimals_can_be_pickled(path):
    with sio.begin(path) as transaction:
        part = pickle.loads(pickle.dumps(transaction.write_part([decimal.Decimal("1.50")])))
        assert list(transaction.commit([part])) == [decimal.Decimal("1.50")]


@pytest.mark.parametrize("make", [lambda v: sio.Ragged(v, [0, 1]), lambda v: sio.Sparse([[0]], v, [2])])
def test_a_ragged_or_sparse_of_uuids_is_refused_and_the_writer_goes_on(path, make):
    with sio.Writer(path) as writer:
        with pytest.raises(sio.SpecError, match="can't hold a UUID"):
            writer.write(make(np.array([uuid.UUID(int=1)])))
        writer.write(make([7]))
    assert list(writer.close()) == [make([7])]


def test_a_list_of_ragged_values_stays_one_when_their_rows_are_equally_long(path):
    elements = [[], [sio.Ragged([], [0, 0])], [sio.Ragged([1, 2], [0, 1, 2])], [sio.Ragged([1, 2], [0, 0, 2])]]
    assert plains(sio.write(path, elements)) == plains(elements)


def test_a_list_that_one_dtype_holds_is_an_array_whatever_comes_first_in_it(path):
    snap = sio.write(path, [[1.0, 2**63 + 1]])
    assert snap.spec == sio.TensorSpec((2,), "uint64")
    assert snap[0].tolist() == [1, 2**63 + 1]


def test_a_fraction_in_a_list_of_tuples_widens_only_its_own_member(path):
    snap = sio.write(path, [[(2**53 + 1, None)], [(1, 0.5)]])
    assert list(snap) == [[(2**53 + 1, None)], [(1, 0.5)]]


def test_years_and_then_months_are_months(path):
    snap = sio.write(path, [np.timedelta64(1, "Y"), np.timedelta64(5, "M")])
    assert snap.spec.dtype == "timedelta64[M]"
    assert snap.to_numpy().astype(int).tolist() == [12, 5]


@pytest.mark.parametrize("way", [in_parts, in_merged_files])
def test_a_far_date_takes_nanoseconds_back_to_the_next_unit(path, way):
    times = [datetime.datetime(2020, 1, 1, 12), np.datetime64("2021-01-01", "ns"), datetime.date(9999, 1, 1)]
    snap = way(path, [[time] for time in times])
    assert snap.spec.dtype == "datetime64[us]"
    assert plains(snap) == plains(times)


def test_filled_gives_a_nest_of_arrays_for_lists_of_dicts(path):
    batch = batch_of(path, [[{"n": 1}, {"n": 2}], None, [{"n": 3}]])
    assert batch.filled(-1)["n"].tolist() == [[1, 2], [-1, -1], [3, -1]]


def test_a_batch_of_empty_lists_joins_an_empty_array(path):
    nothing = batch_of(path, [[{"n": 1}], []])[1:]
    with sio.Writer(path, widen=True) as writer:
        writer.write([])
        writer.write_batch(nothing)
    assert list(writer.close()) == [[], []]


@pytest.mark.parametrize(("wrap", "expected"), [(lambda b: b, [1, None]), (lambda b: (b,), [(1,), (None,)])])
def test_an_absent_key_is_none_once_its_batch_is_taken_out_of_the_dict(path, wrap, expected):
    with sio.Writer(path) as writer:
        writer.write_batch(wrap(batch_of(path, [{"n": 1}, {}])["n"]))
    assert list(writer.close()) == expected


def test_an_absent_json_key_stays_absent_in_a_copy(path):
    elements = [{"args": 7}, {}, {"args": None}]
    snap = sio.write(path, elements, hints={"args": sio.JsonSpec()})
    assert list(sio.convert(snap, path.with_name("copy"))) == elements


def test_a_hint_refuses_the_gaps_of_a_first_batch(path):
    with sio.Writer(path, hints={"n": INT}) as writer, pytest.raises(sio.SpecError, match="Element 1, field 'n'"):
        writer.write_batch(batch_of(path, [{"n": 1}, {"n": None}]))


def test_a_hint_for_a_dict_refuses_another_key_in_a_first_batch(path):
    with sio.Writer(path, hints={"meta": {"n": INT}}) as writer, pytest.raises(sio.SpecError, match="meta/more"):
        writer.write_batch({"meta": {"n": np.arange(2), "more": np.arange(2)}})


@pytest.mark.parametrize("widen", [False, True])
def test_a_hint_reaches_tuples_in_a_list_that_would_make_an_array(path, widen):
    byte = sio.TensorSpec((), "uint8")
    snap = sio.write(path, [{"pairs": []}, {"pairs": [(1, 2)]}], hints={("pairs", 0): byte}, widen=widen)
    assert snap.spec == {"pairs": sio.ListSpec((byte, INT))}


def test_a_key_that_was_declared_as_only_none_joins_another_snapshot(path):
    gaps = sio.write(path.with_name("gaps"), [{"n": None}, {}], spec={"n": sio.NullableSpec(None)})
    numbers = sio.write(path.with_name("numbers"), [{"n": 1}])
    assert list(sio.merge([gaps, numbers], path)) == [{"n": None}, {}, {"n": 1}]


def test_recover_without_the_metadata_keeps_the_axes_of_an_empty_list(path):
    in_appends(path, [[[]], [[[1, 2, 3, 4]]]])
    for file in path.rglob("*.metadata"):
        file.unlink()
    sio.recover(path, target := path.with_name("saved"))
    assert sio.open(target).spec == sio.TensorSpec((None, 4), "int64")


def test_a_decimal_beside_an_integer_in_a_list_does_not_become_a_float(path):
    with pytest.raises(sio.SpecError, match="got decimal after int64"):
        sio.write(path, [[0, decimal.Decimal("1.50")]])


@pytest.mark.parametrize("value", [(1, 2), sio.Ragged([1], [0, 1]), sio.Sparse([[0]], [1], [2])])
def test_json_is_not_advised_for_what_it_would_refuse(path, value):
    with pytest.raises(sio.SpecError, match="Convert them to one type"):
        sio.write(path, [value, "text"])


@pytest.mark.parametrize("index", [[-1, 0], [True, False, True]])
def test_a_nullable_batch_takes_the_indices_that_an_array_does(path, index):
    elements = np.array([[1], None, [2, 3]], object)
    assert batch_of(path, elements.tolist())[np.array(index)].to_list() == elements[index].tolist()


def test_a_new_key_makes_no_collectors_for_the_values_of_other_optional_keys(path, monkeypatch):
    made, make = [], TensorType.collector
    monkeypatch.setattr(TensorType, "collector", lambda *arguments: made.append(1) or make(*arguments))
    elements = [{f"key {i // 2}": i} for i in range(80)]
    assert list(sio.write(path, elements)) == elements
    assert len(made) < 3 * len(elements)


def test_select_reads_only_its_columns_in_blocks_of_a_narrower_type(path):
    def turns(score):
        return [{"score": score, "text": b"a text to damage"}]

    runs = [[{"turns": turns(1)}], [{"turns": turns(0.5) + [None], "id": 7}, None]]
    in_appends(path, runs, compression="none")
    for file in shard_files(path):
        flip(file, file.read_bytes().index(b"to damage"))
    snap = sio.open(path)
    assert list(snap.select("turns/score")) == [{"turns": [{"score": 1}]}, {"turns": [{"score": 0.5}, None]}, None]
    assert snap.select("id")[0] == {}
    for index in (0, 1):
        with pytest.raises(sio.CorruptSnapshotError):
            snap.select("turns/text")[index]


@pytest.mark.parametrize("way", [in_appends, in_lists, in_parts])
def test_floats_round_only_where_a_hint_says_so(path, way):
    hints = {("boxes", "x"): sio.NullableSpec(sio.TensorSpec((), "float16"))}
    runs = [[{"boxes": []}], [{"boxes": [{"x": 0.1, "y": np.float16(1)}]}], [{"boxes": [{"y": 0.1}]}]]
    snap = way(path, runs, hints=hints, round_floats=True)
    assert plains(snap) == plains([*runs[0], {"boxes": [{"x": np.float16(0.1), "y": 1}]}, *runs[2]])
    with pytest.raises(sio.SpecError, match="boxes/x"):
        way(path.with_name("exact"), runs, hints=hints)


def test_decimals_are_not_padded_with_bytes(path):
    one = decimal.Decimal(1)
    assert batch_of(path, [[one], [one, one]]).to_padded().tolist() == [[one, None], [one, one]]


def test_stored_integers_of_unknown_range_join_complex_numbers(path):
    integers = sio.write(path.with_name("integers"), [1, 2], format="tensorflow")
    fractions = sio.write(path.with_name("complex"), [0.5j])
    assert list(sio.merge([fractions, integers], path)) == [0.5j, 1, 2]


@pytest.mark.parametrize("count", [0, 1, 64, 65])
def test_dicts_of_any_size_keep_their_keys_and_their_order(path, count):
    keys = ["value0", "}: __import__('sys').exit() #", "key1", *map(str, range(70, 0, -1))][:count]
    elements = [{key: row + number for number, key in enumerate(keys)} for row in range(2)]
    snap = sio.write(path, elements)
    for read in (list(snap), [snap[0], snap[1]]):
        assert [list(element.items()) for element in read] == [list(element.items()) for element in elements]
