"""pack, end to end and with whole sequences."""

import pickle

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._views.pack import fill_bins
from tests.support.plain import plain
from tests.support.view_model import check_whole_pack, packed_end_to_end


def sequences_of(lengths):
    ends = np.cumsum(lengths).tolist()
    return [list(range(end - length + 1, end + 1)) for end, length in zip(ends, lengths, strict=True)]


def written(path, sequences, **options):
    return sio.write(path, ({"seq": np.array(own, np.int32), "other": 1} for own in sequences), **options)


def assert_holds(view, rows):
    assert len(view) == len(rows)
    assert plain(list(view)) == plain(list(view[::-1]))[::-1] == rows
    assert [plain(view[i]) for i in range(0, len(rows), 1 + len(rows) // 9)] == rows[:: 1 + len(rows) // 9]
    shuffled = view.shuffle(0, window_bytes=3000)
    assert plain(list(shuffled)) == plain(shuffled.__getitems__(range(len(rows))))
    assert plain(list(view[1:-1])) == rows[1:-1]
    assert plain(list(view.select("positions")[2:])) == [{"positions": row["positions"]} for row in rows[2:]]


@pytest.mark.parametrize(
    "lengths",
    [
        [8, 8, 8],
        [3, 3, 3],
        [0, 0, 5, 0, 3, 0, 0, 1, 0],
        [0, 0],
        [100, 1, 30],
        [1] * 600,
        [5] + [0] * 600 + [6],
        pytest.param(np.random.default_rng(0).integers(0, 12, 700).tolist(), marks=pytest.mark.slow),
    ],
)
def test_sequences_run_on_end_to_end(path, format, lengths):
    sequences = sequences_of(lengths)
    view = written(path, sequences, format=format, block_bytes=600).pack("seq", 8, fill=-1)
    assert view.spec == dict.fromkeys(["seq", "segment_ids", "positions"], sio.TensorSpec((8,), "int32"))
    assert_holds(view, packed_end_to_end(sequences, 8, -1))


@pytest.mark.parametrize("lengths", [[0, 0], [8, 8], [0, 8, 1, 0, 7], np.random.default_rng(0).integers(0, 9, 700)])
@pytest.mark.slow
def test_whole_sequences(path, format, lengths):
    sequences = sequences_of(lengths)
    view = written(path, sequences, format=format, block_bytes=600).pack("seq", 8, whole=True, fill=-1)
    rows = plain(list(view))
    check_whole_pack(rows, sequences, 8, -1)
    assert_holds(view, rows)


@pytest.mark.parametrize(("shortest", "longest"), [(1, 8), (16, 128), (64, 128), (100, 170), (16, 512)])
@pytest.mark.slow
def test_the_bins_are_nearly_full(shortest, longest):
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, 5000)
    members, cuts = fill_bins([lengths], 512)
    assert sorted(members) == list(range(5000))
    assert np.add.reduceat(lengths[members], cuts[:-1]).max() <= 512
    assert lengths.sum() / (512 * (len(cuts) - 1)) >= 0.95
    in_pieces = fill_bins(np.array_split(lengths, 77), 512)
    assert (in_pieces[0].tolist(), in_pieces[1].tolist()) == (members.tolist(), cuts.tolist())


@pytest.mark.parametrize("too_long", ["cut", "split"])
@pytest.mark.parametrize("lengths", [[3, 8], [9], [16, 17, 0, 2, 40, 5, 5, 8, 1, 23], [2, 3, 9] * 30])
def test_sequences_that_are_too_long(path, format, lengths, too_long):
    sequences = sequences_of(lengths)
    view = written(path, sequences, format=format, block_bytes=200).pack("seq", 8, whole=True, too_long=too_long)
    pieces = [own[start : start + 8] for own in sequences for start in range(0, len(own), 8)]
    pieces = pieces if too_long == "split" else [own[:8] for own in sequences]
    assert_holds(view, plain(list(written(path.with_name("pieces"), pieces).pack("seq", 8, whole=True))))


@pytest.mark.parametrize("options", [{}, {"whole": True, "too_long": "split"}])
@pytest.mark.parametrize("lengths", [[3, 0, 8, 1, 5, 2], [3, 40_000, 0, 5]])
def test_several_fields_are_packed_as_each_is_alone(path, lengths, options):
    elements = [
        {
            "ids": np.int32(own),
            "in": {"mask": np.uint8(np.int32(own) % 2), "xy": np.float16([own, own]).T} if own else None,
        }
        for own in sequences_of(lengths)
    ]
    snap, fills = sio.write(path, elements), {("in", "xy"): -0.5, "ids": -100, "in/mask": 7}
    view = snap.pack(list(fills), 8, fill=fills, **options)
    alone = [snap.pack(field, 8, fill=fill, **options) for field, fill in fills.items()]
    for read in (lambda own: own[:40].to_numpy(), lambda own: own.take([-1, 1, 0])):
        assert plain(read(view)) == {key: plain(values) for own in alone for key, values in read(own).items()}
    assert plain(view.select("in/mask")[1]) == {"in/mask": plain(alone[2][1]["in/mask"])}
    assert repr(snap.pack(["ids"], 8, fill={"ids": -100}, **options)) == repr(alone[1])


def test_a_pack_of_several_fields_keeps_their_class_names(path):
    names = {"label_names": {"tags": ["O", "B"], "topic": ["a"]}}
    snap = sio.write(path, [{"ids": [5, 6], "tags": [0, 1], "topic": 0}], metadata=names)
    assert snap.pack(["ids", "tags"], 4).metadata == {"label_names": {"tags": ["O", "B"]}}


def test_the_bins_are_pinned(path):
    lengths = [3, 9, 4, 1, 6, 6, 2, 10, 5, 4, 4, 7]
    view = written(path, [[number] * length for number, length in enumerate(lengths)]).pack("seq", 12, whole=True)
    assert [list(dict.fromkeys(row["seq"][row["segment_ids"] > 0].tolist())) for row in view] == [
        [0, 1],
        [2, 9, 10],
        [3],
        [4, 5],
        [6, 7],
        [8, 11],
    ]
    members, cuts = fill_bins([np.arange(20_000) * 7919 % 61 + 20], 200)
    assert [len(cuts) - 1, *members[cuts[1000] : cuts[1001]].tolist()] == [5020, 3521, 3582, 3858, 3919, 3980, 4041]


@pytest.mark.parametrize("whole", [False, True])
def test_gaps_count_as_empty(path, whole):
    snap = sio.write(
        path, [{"a": {"seq": [1, 2]}}, {"a": {"seq": None}}, {"a": {}}, {"a": None}, {"a": {"seq": [3, 4]}}]
    )
    assert plain(list(snap.pack(("a", "seq"), 4, whole=whole))) == [
        {"a/seq": [1, 2, 3, 4], "segment_ids": [1, 1, 2, 2], "positions": [0, 1, 0, 1]}
    ]


@pytest.mark.parametrize("whole", [False, True])
def test_items_with_axes_of_their_own(path, whole):
    snap = sio.write(path, [{"frames": np.full((n, 2), n, np.float16)} for n in (1, 2)])
    (row,) = snap.pack("frames", 4, whole=whole, fill=-0.5)
    assert (row["frames"].dtype, row["frames"].tolist()) == (np.float16, [[1, 1], [2, 2], [2, 2], [-0.5, -0.5]])


@pytest.mark.slow
def test_a_plain_pack_keeps_nothing_for_each_element(path, tmp_path):
    many = sio.mix([written(path, [[1], [2, 3]])], [1], length=200_000).pack("seq", 100)
    assert len(many) == 3000
    assert len(pickle.dumps(many)) < 20_000
    endless = sio.mix([written(tmp_path / "even", [[1, 2, 3]])], [1], length=10**13).pack("seq", 4)
    assert (len(endless), endless[-1]["seq"].tolist()) == (3 * 10**13 // 4, [3, 1, 2, 3])


def test_a_plain_pack_is_counted_once_and_only_when_needed(path):
    snap = written(path, sequences_of([1, 2, 3]))
    with sio.profile() as making:
        view = snap.pack("seq", 4)
    copy = pickle.loads(pickle.dumps(view))
    with sio.profile() as counting:
        assert len(copy) == len(view) == 2
    assert making.stages["storage"].calls == counting.stages["storage"].calls == 0


@pytest.fixture(scope="module")
def many_fields(tmp_path_factory):
    elements = [
        {"id": n, "seq": np.ones(n, np.uint8), "words": ["w"] * n, "image": np.ones((n, n)), "positions": [0] * n}
        | {"two": [0, 0], "gap": [0] if n == 1 else None}
        for n in (1, 3)
    ]
    return sio.write(tmp_path_factory.mktemp("pack") / "s", elements)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("nope", 4), {}, ValueError, "no field 'nope'"),
        (([["seq"]], 4), {}, TypeError, "must name one field"),
        ((("seq", "gap"), 4), {}, ValueError, "pass a list"),
        (([], 4), {}, ValueError, "at least one field"),
        ((["seq", ("seq",)], 4), {}, ValueError, "each only once"),
        ((["seq", "id"], 4), {}, sio.SpecError, "field 'id' is TensorSpec"),
        ((["seq", "two"], 4), {}, ValueError, "In element 0, field 'seq' has the length 1 but field 'two' has 2"),
        ((["seq", "gap"], 4), {"whole": True}, ValueError, "In element 1, .* field 'gap' has 0"),
        ((["seq", "gap"], 4), {"fill": {"seq": 0}}, ValueError, "a value for each of the fields"),
        ((["gap", "seq"], 4), {"fill": -100}, ValueError, "For field 'seq', fill"),
        (("seq", 4), {"fill": {"seq": 0, "label": 0}}, ValueError, "a value for each of the fields"),
        (("seq", 4), {"whole": True, "too_long": "drop"}, ValueError, "too_long"),
        (("seq", 4), {"too_long": "cut"}, ValueError, "needs whole=True"),
        (("id", 4), {}, sio.SpecError, "field 'id' is TensorSpec"),
        (("words", 4), {}, sio.SpecError, "number arrays"),
        (("image", 4), {}, sio.SpecError, "only the first axis"),
        (("positions", 4), {}, ValueError, "adds a field named 'positions'"),
        (("seq", 0), {}, ValueError, "length"),
        (("seq", 4.0), {}, TypeError, "length"),
        (("seq", 4), {"fill": -1}, ValueError, "fill"),
        (("seq", 4), {"fill": "x"}, ValueError, "fill"),
        (("seq", 4), {"fill": [0, 1]}, ValueError, "single number"),
        (("seq", 4), {"whole": "yes"}, TypeError, "whole"),
        (("seq", 2), {"whole": True}, ValueError, "In element 1, field 'seq' has 3 items"),
    ],
)
def test_wrong_arguments(many_fields, arguments, options, error, message):
    with pytest.raises(error, match=message):
        many_fields.pack(*arguments, **options)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.slow
def test_blocks_and_sources_of_narrower_types(path, tmp_path, whole):
    parts = [[np.uint8([1, 2])] * 3, [[], []], [np.int32([300]), np.int32([4, 5, 6])]]
    for part in parts:
        appended = sio.write(path, [{"seq": own} for own in part], mode="append")
    joined = sio.concat(sio.write(tmp_path / str(n), [{"seq": own} for own in part]) for n, part in enumerate(parts))
    expected = written(tmp_path / "plain", [own for part in parts for own in part]).pack("seq", 4, whole=whole)
    for snap in (appended, joined):
        assert_holds(snap.pack("seq", 4, whole=whole), plain(list(expected)))


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_many_chunks_and_windows(path, whole):
    lengths = np.random.default_rng(0).integers(0, 900, 3000)
    lengths[[700, 2999]] = 1000 if whole else 300_000
    sequences = sequences_of(lengths.tolist())
    view = written(path, sequences, block_bytes=200_000).pack("seq", 1000, whole=whole)
    rows = {key: np.concatenate([batch[key] for batch in view.batches(7)]) for key in view.spec}
    is_item = rows["segment_ids"] > 0
    items = rows["seq"][is_item]
    assert np.array_equal(np.sort(items) if whole else items, np.arange(1, lengths.sum() + 1))
    first_items = np.isin(rows["seq"], [own[0] for own in sequences if own]) | (np.arange(1000) == 0)
    assert np.array_equal(rows["segment_ids"], first_items.cumsum(axis=1) * is_item)
    assert np.array_equal(rows["positions"] == 0, first_items | ~is_item)
    for part in (view[301:], view.shuffle(0, window_bytes=2**22)[5:]):
        got = part.to_numpy()
        places = np.argsort(rows["seq"][:, 0])
        places = places[rows["seq"][places, 0].searchsorted(got["seq"][:, 0])]
        assert len(set(places)) == len(part) and all(np.array_equal(got[key], rows[key][places]) for key in rows)


@pytest.mark.parametrize("whole", [False, True])
def test_a_source_without_the_field_is_refused(tmp_path, whole):
    good = sio.write(tmp_path / "good", [{"seq": [1, 2]}, {"seq": None}, {}])
    other = sio.write(tmp_path / "other", [{"input_ids": [3, 4]}] * 3)
    rows = sio.write(tmp_path / "rows", [{"row": 0}] * 6)
    both = sio.concat([good, other])
    for view in (both, sio.mix([good, other], [1, 1]).shuffle(0), sio.concat([good, both[2:]]), sio.zip(rows, both)):
        with pytest.raises(sio.SpecError, match=r"other, which has no field 'seq'"):
            view.pack("seq", 2, whole=whole)
    for view in (good, both[:3], sio.concat([good, other[:0]]), sio.zip(rows, both)[[0, 1]]):
        assert view.pack("seq", 2, whole=whole).to_numpy()["seq"].tolist() == [[1, 2]]


LONG = {
    "columnar": lambda path, arrays: sio.write(path, arrays),
    "tensorflow": lambda path, arrays: sio.write(path, arrays, format="tensorflow"),
    "one length": lambda path, arrays: sio.write(path, [own[:70_000] for own in arrays if len(own) > 70_000]),
    "with gaps": lambda path, arrays: sio.write(path, [None, *arrays[:2], None, *arrays[2:]]),
    "widened": lambda path, arrays: sio.write(path, [*arrays, np.array([2**40])], block_bytes=10_000),
    "frames": lambda path, arrays: sio.write(path, [np.stack([own, -own], axis=1) for own in arrays]),
    "concat": lambda path, arrays: sio.concat(
        [sio.write(path / "a", arrays).shuffle(0), sio.write(path / "b", [None, arrays[0] / 2])]
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_rows_from_sequences_far_longer_than_a_row(path, name):
    lengths = [90_000, 3, 0, 50, 100_001, 80_000, 7]
    arrays = np.split(np.arange(sum(lengths), dtype=np.int32), np.cumsum(lengths)[:-1])
    snap = LONG[name](path, arrays)
    view = snap.pack((), 100, fill=-1)
    everything = view.to_numpy()
    edges = [0, 899, 900, 901, 1900, 1901, len(view) - 1]
    for rows in (edges, [900], np.random.default_rng(0).integers(0, len(view), 300)):
        assert plain(view.take(rows)) == plain({key: values[rows] for key, values in everything.items()})
    order = sio.write(path.with_name("rows"), range(len(view))).shuffle(1, uniform=True)[:50].to_numpy()
    assert plain(view.shuffle(1, uniform=True)[:50].to_numpy()) == plain(view.take(order))


def test_a_row_of_a_long_sequence_reads_only_its_own_pages(path, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (2, 2**20), np.uint8)
    snap = sio.write(path, ({"seq": own} for own in noise))
    view = sio.concat([sio.zip(snap, sio.write(tmp_path / "ids", [{"id": 0}] * 2))]).pack("seq", 1024)
    with sio.profile() as profile:
        assert np.array_equal(view.take([5, 1500])["seq"], noise.reshape(-1, 1024)[[5, 1500]])
    assert profile.stages["storage"].bytes < 2**17
