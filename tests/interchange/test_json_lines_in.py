"""Importing JSON Lines, and files that are one JSON array."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
import zlib
from itertools import pairwise

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import snapshot_io as sio
from snapshot_io._interchange import jsonl_importer
from tests.interchange.lines import as_text, numbered, saved, text_of
from tests.support.plain import plain
from tests.support.preemption import Preempted
from tests.support.tfrecords import stopping_at

VALUES = [{"id": i, "text": f"é\u2028😀\x85 {i}", "tags": ["a"] * i} for i in range(4)]
TEXT = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)
JSON = sio.JsonSpec()


@pytest.fixture
def small_pieces(monkeypatch):
    """So that pieces end inside lines, characters and line ends, and what comes late is a few lines away."""
    monkeypatch.setattr(jsonl_importer, "_PIECE_BYTES", 7)


@pytest.fixture
def imported(tmp_path, path):
    def convert(data, name="in.jsonl", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return sio.convert(tmp_path / name, path, mode="overwrite", **options)

    return convert


SAVED = {
    "plain": ("in.jsonl", TEXT.encode()),
    "mark": ("in.ndjson", TEXT.encode("utf-8-sig")),
    "joined files with marks": ("in.jsonl", "".join(f"\ufeff{line}\n" for line in TEXT.split("\n")).encode()),
    "UTF-16": ("IN.JSONL", codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le")),
    "UTF-16, big-endian": ("in.Json", codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be")),
    "UTF-16, no mark": ("in.txt", TEXT.encode("utf-16-le")),
    "UTF-32": ("in", TEXT.encode("utf-32")),
    "CR": ("in.jsonl", TEXT.replace("\n", "\r").encode()),
    "blank lines": ("in.jsonl", ("\n \n" + TEXT.replace("\n", " \r\n\t\r\n")).encode()),
    "no last newline": ("in.jsonl", TEXT.rstrip().encode()),
    "gzip in members": (
        "in.JSONL.GZ",
        gzip.compress(TEXT.encode()[:20]) + gzip.compress(TEXT.encode()[20:]) + bytes(9),
    ),
    "gzip by content": ("in.jsonl", gzip.compress(TEXT.encode("utf-16"))),
    "not gzip after all": ("in.jsonl.gz", TEXT.encode()),
    "zlib": ("in", zlib.compress(TEXT.encode())),
    "zstd in frames": ("in.jsonl.zst", b"".join(zstandard.compress(bytes([byte])) for byte in TEXT.encode())),
    "array": ("in.json", json.dumps(VALUES).encode()),
    "indented array": ("in.jsonl", ("\n" + json.dumps(VALUES, indent=1, ensure_ascii=False) + "\n\n").encode("utf-16")),
    "object": ("in.json", json.dumps({"version": 1.25e10, "tags": ["a"], "data": VALUES, "more": {"a": []}}).encode()),
    "indented object": ("in.json.gz", gzip.compress(json.dumps({"": 1, "rows": VALUES}, indent=2).encode("utf-16"))),
    "objects after each other": ("in.json", "".join(json.dumps(value, indent=1) for value in VALUES).encode()),
    "array with an item on each line": ("in.jsonl", ("[" + ",\n".join(map(json.dumps, VALUES)) + "]").encode()),
}


@pytest.mark.parametrize("case", SAVED)
def test_it_reads_the_same_however_it_was_saved(imported, monkeypatch, case):
    name, data = SAVED[case]
    for size in (5, 2**17):
        monkeypatch.setattr(jsonl_importer, "_PIECE_BYTES", size)
        assert as_text(imported(data, name)) == as_text(VALUES)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_that_cannot_be_decoded_is_placed_in_any_encoding(imported, monkeypatch, mark, encoding):
    data = (mark + '1\r2\r\n3\r"\ud800"\n').encode(encoding, "surrogatepass")
    for size in (5, 7, 2**17):
        monkeypatch.setattr(jsonl_importer, "_PIECE_BYTES", size)
        with pytest.raises(sio.CorruptSnapshotError, match=f"line 4: it is not valid {encoding.upper()},"):
            imported(data)


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("in.jsonl", "[1, 2]\n", [[1, 2]]),
        ("in.json", "[1, 2]\n", [1, 2]),
        ("in.json", "[1, 2]\n\n[3]\n", [[1, 2], [3]]),
        ("in.json", " [ \n ] ", []),
        ("in.json", "[1234567.5e-1, -Infinity, 12345678901234]", [123456.75, float("-inf"), 12345678901234.0]),
        ("in.jsonl", "", []),
        ("in.jsonl", "80\n", [80]),
        ("in.jsonl", '{"a": 1, "a": 2}\n', [{"a": 2}]),
        ("in.jsonl", '{"\\udc80": "\\ud800x"}\n', [{"\udc80": "\ud800x"}]),
        ("in.jsonl", "NaN\n0.1\nInfinity\n", [float("nan"), 0.1, float("inf")]),
    ],
)
def test_corners(imported, small_pieces, name, text, values):
    assert as_text(imported(text, name)) == as_text(values)


@pytest.mark.parametrize(
    ("values", "spec"),
    [
        ([2**53 + 1, -(2**63)], sio.TensorSpec((), "int64")),
        ([1, 2**64 - 1], sio.TensorSpec((), "uint64")),
        ([1, 2**64], JSON),
        ([1, 10**20], JSON),
        ([-1, 2**63], JSON),
        ([2**53 + 1, 0.5], JSON),
        ([0.5, 2**60], JSON),
        ([[0.5], [28446744073709551617]], JSON),
        ([1, "1"], JSON),
        ([json.loads("[" * 40 + "1" + "]" * 40)] * 2, JSON),
        ([1, True], JSON),
        ([[False], [0]], JSON),
        ([1, [1]], JSON),
        ([[], {}], JSON),
        ([["a"], ["a", None, 1]], JSON),
        (["a", [{"type": "text"}]], JSON),
        ([None, True], sio.NullableSpec(sio.TensorSpec((), "bool"))),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_field_is_typed_only_if_that_changes_no_value(imported, small_pieces, values, spec):
    elements = [{"id": 0, "turns": [{"x": value}]} for value in values]
    snap = imported(text_of(elements))
    assert as_text(snap) == as_text(elements)
    assert snap.spec == {"id": sio.TensorSpec((), "int64"), "turns": sio.ListSpec({"x": spec})}
    assert as_text(imported(text_of(values))) == as_text(values)


@pytest.mark.slow
def test_open_ended_keys_are_json_and_optional_ones_are_not(imported):
    elements = [{"counts": {f"word {i}": i}, "flags": {f"flag {i % 5}": True}} for i in range(120)]
    snap = imported(text_of(elements))
    assert as_text(snap) == as_text(elements)
    assert snap.spec["counts"] == JSON and len(snap.spec["flags"]) == 5
    assert imported(text_of([{"words": dict.fromkeys(map(str, range(10_001)), 0)}])).spec == {"words": JSON}
    elements = [{f"own {i}": 1} for i in range(1100)]
    assert imported(text_of(elements)).spec == JSON
    elements = [{"id": i, "tree": {f"a{i % 40}": {f"b{i // 40}": 1}}} for i in range(1600)]
    snap = imported(text_of(elements))
    assert as_text(snap) == as_text(elements) and snap.spec["id"] == sio.TensorSpec((), "int64")


def test_late_findings_cost_one_fresh_start_also_from_a_pipe(monkeypatch, small_pieces, path):
    elements = [{"a": i, "b": {"c": i}} for i in range(40)]
    elements[20]["a"], elements[39]["b"]["c"] = "late", [1]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text_of(elements).encode())))
    reports = []
    snap = sio.convert("-", path, block_bytes=32, threads=1, progress=reports.append)
    assert as_text(snap) == as_text(elements) and snap.spec == {"a": JSON, "b": {"c": JSON}}
    assert sum(later < earlier for earlier, later in pairwise(reports)) == 1
    assert sio.verify(path).ok and sio.prune(path) == []


_LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
_VALUES = st.recursive(
    _LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner), max_leaves=8
)


def _without_wholeness(value):
    """An integer may come back as the float that equals it, but never as a bool."""
    if isinstance(value, dict):
        return {key: _without_wholeness(item) for key, item in value.items()}
    return list(map(_without_wholeness, value)) if isinstance(value, list) else (value, isinstance(value, bool))


@given(st.lists(st.dictionaries(st.sampled_from("xy"), _VALUES) | _VALUES, min_size=2, max_size=6), st.integers(4, 200))
@pytest.mark.slow
def test_any_values_come_back_and_go_out_again(tmp_path_factory, values, piece_bytes):
    folder = tmp_path_factory.mktemp("any")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl_importer, "_PIECE_BYTES", piece_bytes)
        snap = sio.convert(saved(folder / "in.jsonl", values), folder / "snap")
    assert _without_wholeness([plain(element) for element in snap]) == _without_wholeness(values)
    sio.export(snap, folder / "out.jsonl")
    lines = (folder / "out.jsonl").read_bytes().splitlines()
    assert _without_wholeness(list(map(json.loads, lines))) == _without_wholeness(values)


@pytest.mark.parametrize(
    ("value", "field", "expected"),
    [
        ({"images": [{"a": 1}], "annotations": [{"b": 2}]}, "annotations", [{"b": 2}]),
        ({"ok": True, "result": {"items": [{"a": 1}]}}, "result/items", [{"a": 1}]),
        ({"version": 1, "data": ["a", "b"]}, "data", ["a", "b"]),
        ({"id": {"0": 1, "1": 2}}, "", [{"id": {"0": 1, "1": 2}}]),
        ({"id": [1, 2], "n": [3, 4]}, "", [{"id": [1, 2], "n": [3, 4]}]),
    ],
)
def test_an_unclear_object_needs_a_field(imported, small_pieces, value, field, expected):
    with pytest.raises(ValueError, match=rf"in\.json is one JSON object.*{field}.* field="):
        imported(json.dumps(value), "in.json")
    assert as_text(imported(json.dumps(value), "in.json", field=field)) == as_text(expected)


def test_a_field_that_holds_no_records(imported):
    with pytest.raises(ValueError, match=r"no list under 'a'\. The keys are 'a', 'b'"):
        imported('{"a": 1, "b": []}', "in.json", field="a")
    with pytest.raises(ValueError, match="no JSON object"):
        imported("[{}]", "in.json", field="a")
    with pytest.raises(sio.CorruptSnapshotError, match="line 2: there is more after the end of its object"):
        imported('{"a": [1]}\n{"a": [2]}\n', field="a")


def folder_of(tmp_path, values, indent=None):
    (tmp_path / "in").mkdir(exist_ok=True)
    for number, value in enumerate(values):
        (tmp_path / f"in/{number}.json").write_text(json.dumps(value, indent=indent))
    return tmp_path / "in"


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "values",
    [
        [{"id": 1, "tags": ["a"]}],
        [{"tokens": [i], "tags": [i]} for i in range(3)],
        [{"id": i, "boxes": [{"x": i}] * i} for i in range(3)],
        [{"messages": [{"text": str(i)}]} for i in range(2)],
    ],
    ids=["alone", "lists", "lists of objects", "chats"],
)
def test_one_object_to_a_file(tmp_path, path, values, indent):
    assert as_text(sio.convert(folder_of(tmp_path, values, indent), path)) == as_text(values)


def test_several_objects_around_records(tmp_path, path):
    pages = [{"page": i, "name": "x", "data": numbered(2 * i, 2 * i + 2)} for i in range(5)]
    with pytest.raises(Preempted):
        sio.convert(folder_of(tmp_path, pages), path, mode="resume", **stopping_at(5))
    assert list(sio.convert(tmp_path / "in", path, mode="resume")) == numbered(0, 10)
    for number in (2, 1):
        pages[number]["name"] = "y"
        with pytest.raises(ValueError, match="other values around its 'data'"):
            sio.convert(folder_of(tmp_path, pages), path, mode="overwrite")
    assert list(sio.convert(tmp_path / "in", path, mode="overwrite", field="data")) == numbered(0, 10)


def test_an_object_beside_files_of_records(tmp_path, path):
    root = folder_of(tmp_path, [{"id": 0, "boxes": [{"x": 1}]}])
    saved(root / "1.json", [{"id": 1, "boxes": []}, {"id": 2, "boxes": []}])
    assert [element["id"] for element in sio.convert(root, path)] == [0, 1, 2]
    with pytest.raises(ValueError, match=r"0\.json is one JSON object, unlike the records"):
        sio.convert(folder_of(tmp_path, [{"columns": [{"name": "id"}]}]), path, mode="overwrite")


GOOD = '{"a": 1}\n\n{"a": 2}\n'


@pytest.mark.parametrize(
    ("name", "data", "error", "message"),
    [
        ("in.jsonl", GOOD + '{"a": }\n', sio.CorruptSnapshotError, "line 4, column 7: it is not valid JSON at '}'"),
        ("in.jsonl", "\r\n" + GOOD + '{"a": "cu', sio.CorruptSnapshotError, "line 5, column 7"),
        ("in.jsonl", GOOD + "1 2\n", sio.CorruptSnapshotError, "line 4, column 3"),
        ("in.jsonl", GOOD + "[1\n,2]\n", sio.CorruptSnapshotError, "line 4"),
        ("in.json", GOOD + '{\n "a": 1\n}', sio.CorruptSnapshotError, "line 4.*jq -c"),
        ("in.json", '{\n "a": 1,\n "b" 2\n}', sio.CorruptSnapshotError, "line 3: .*expecting ':'"),
        ("in.json", '{\n"data": [{},\n{"a": 1}', sio.CorruptSnapshotError, "line 3.*cut short"),
        ("in.json", '{\n"data": [{}],\n"a": "cu', sio.CorruptSnapshotError, "line 3.*cut short"),
        ("in.jsonl", GOOD.encode() + b'"caf\xe9"\n', sio.CorruptSnapshotError, "line 4: it is not valid UTF-8"),
        ("in.jsonl", GOOD.encode() + b'"\xc3', sio.CorruptSnapshotError, "line 4: it is not valid UTF-8"),
        ("in.json", b'[1,\n2,\n"\xe9"]', sio.CorruptSnapshotError, "line 3: it is not valid UTF-8"),
        ("in.json", "[1,\n2,\n{oops}, 4444444444444444]", sio.CorruptSnapshotError, r"line 3 \(item 2 of the array\)"),
        ("in.json", "[1,\n2", sio.CorruptSnapshotError, "line 2.*cut short"),
        ("in.json", "[1,\n2,]", sio.CorruptSnapshotError, "line 2"),
        ("in.json", "[1,\n2]\n3", sio.CorruptSnapshotError, "line 3: there is more after"),
        ("in.jsonl.gz", gzip.compress(GOOD.encode())[:-3], sio.CorruptSnapshotError, r"offset \d+: .* cut short"),
        ("in.jsonl.gz", gzip.compress(GOOD.encode())[:-8] + bytes(8), sio.CorruptSnapshotError, "can't be decoded"),
        ("in.jsonl.gz", gzip.compress(GOOD.encode()) + b"more" * 9, sio.CorruptSnapshotError, r"offset \d+"),
        ("in.jsonl.zst", zstandard.compress(GOOD.encode())[:-1], sio.CorruptSnapshotError, "cut short"),
        ("in.jsonl", GOOD + "[" * 100_000, sio.UnsupportedError, "line 4: .*nested over 64"),
        ("in.json", "[1,\n" + "[" * 100_000, sio.UnsupportedError, "line 2.*nested over 64"),
        ("in.jsonl", GOOD + '{"a":' * 70 + "1" + "}" * 70, sio.UnsupportedError, "line 4.*nested over 64"),
        ("in.jsonl", '{"a":' * 70 + "1" + "}" * 70, sio.UnsupportedError, "line 1.*nested over 64"),
        ("in.jsonl", "[" * 70 + "1" + "]" * 70, sio.UnsupportedError, "line 1.*nested over 64"),
        ("in.jsonl", GOOD + "1" * 5000, sio.UnsupportedError, "line 4: an integer is over"),
        ("in.jsonl", "version https://git-lfs.github.com/spec/v1\n", sio.IncompleteSnapshotError, "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_input_is_located_and_publishes_nothing(imported, monkeypatch, path, name, data, error, message):
    for size in (7, 2**17):
        monkeypatch.setattr(jsonl_importer, "_PIECE_BYTES", size)
        with pytest.raises(error, match=f"{name}.*{message}"):
            imported(data, name)
        assert not path.exists()


@pytest.mark.parametrize("start", [b'1\n"', b'[1,\n"', b"\n "])
def test_an_endless_line_is_refused_at_the_limit(monkeypatch, path, start):
    class Endless(io.RawIOBase):
        given = 0

        def read(self, size):
            self.given += 1
            return start if self.given == 1 else start[-1:].replace(b'"', b"x") * 2**16

    pipe = Endless()
    monkeypatch.setattr(jsonl_importer, "MAX_JSON_LINE", 2**20)
    monkeypatch.setattr(sys, "stdin", type("Input", (), {"buffer": pipe}))
    with pytest.raises(sio.UnsupportedError, match=r"standard input, line 2: .* over the limit of 1,048,576"):
        sio.convert("-", path)
    assert pipe.given < 40


def test_what_the_user_gives_wins_and_a_refusal_names_the_line(imported):
    text = '{"a": 1, "b": 1}\n\n{"a": 2, "b": "x"}\n{"a": 300, "b": 2}\n'
    assert imported(text, hints={"a": sio.TensorSpec((), "int16")}).spec == {
        "a": sio.TensorSpec((), "int16"),
        "b": JSON,
    }
    with pytest.raises(sio.SpecError, match=r"in\.jsonl, line 4, field 'a': expected int8"):
        imported(text, hints={"a": sio.TensorSpec((), "int8")})
    for options in ({"hints": {"b": sio.TensorSpec((), "int64")}}, {"widen": False}):
        with pytest.raises(sio.SpecError, match=r"in\.jsonl, line 3, field 'b'"):
            imported(text, **options)
    assert as_text(imported("1\n2\n", spec=JSON)) == "[1, 2]"
    with pytest.raises(sio.SpecError, match=r"in\.json, line 2 \(item 1 of the array\)"):
        imported('[1,\n"x"]', "in.json", spec=sio.TensorSpec((), "int64"))


def test_an_append_keeps_the_types_that_are_stored(tmp_path, path, small_pieces):
    first = [{"id": 0, "x": 1, "gap": None}, {"id": 1, "x": "a", "gap": None}]
    second = [{"id": 2, "x": 5, "new": 1, "gap": 1}, {"id": 3, "x": [], "new": "b", "gap": "c"}]
    sio.convert(saved(tmp_path / "a.jsonl", first), path, metadata={"k": 1})
    snap = sio.convert(saved(tmp_path / "b.jsonl", second), path, mode="append")
    assert as_text(snap) == as_text(first + second) and snap.metadata == {"k": 1}
    with pytest.raises(sio.SpecError, match=r"c\.jsonl, line 3, field 'id'.* An append can't change"):
        sio.convert(saved(tmp_path / "c.jsonl", [*numbered(4, 6), {"id": "six"}]), path, mode="append")
    assert len(sio.open(path)) == 4


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_members_that_inflate_greatly_and_cuts_anywhere(imported, compress):
    values = [{"text": letter * 1_500_000} for letter in "ab"]
    assert list(imported(b"".join(compress(text_of([value]).encode()) for value in values), "in")) == values
    data = compress(GOOD.encode())
    for size in range(0, len(data), 5):
        with pytest.raises(sio.CorruptSnapshotError, match=r"in\.jsonl\.gz"):
            imported(data[:size], "in.jsonl.gz")


@pytest.mark.parametrize("count", [30_000, 60_000])
def test_a_file_that_is_cut_or_grows_while_it_is_read(tmp_path, path, count):
    file = tmp_path / "in.jsonl"
    file.write_text("1234567890\n" * 40_000)
    with pytest.raises(OSError, match=r"in\.jsonl has changed while it was read"):
        sio.convert(file, path, threads=1, progress=lambda _: file.write_text("1234567890\n" * count))
    assert not path.exists()
