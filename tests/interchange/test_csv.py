"""CSV and TSV files, as programs and people save them."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snapshot_io as sio
from snapshot_io._interchange import text_importer
from tests.interchange.lines import as_text
from tests.support.command_line import run
from tests.support.optional import need
from tests.support.plain import plain
from tests.support.preemption import Preempted, stop_after

CLEAN = 'id,name,score\n1,"Zoë; ""Z"", Jr.",0.5\n2,"two\nlines",\n3,5" disk,-2\n'
ROWS = [
    {"id": 1, "name": 'Zoë; "Z", Jr.', "score": 0.5},
    {"id": 2, "name": "two\nlines", "score": None},
    {"id": 3, "name": '5" disk', "score": -2.0},
]


def written(delimiter=",", end="\n", extra=(), **options):
    stream = io.StringIO()
    rows = [ROWS[0].keys(), *(row.values() for row in ROWS)]
    csv.writer(stream, delimiter=delimiter, lineterminator=end, **options).writerows([*row, *extra] for row in rows)
    return stream.getvalue()


@pytest.fixture(autouse=True)
def _pyarrow():
    need("pyarrow")


@pytest.fixture
def small_blocks(monkeypatch):
    from snapshot_io._interchange import csv_file

    for module in (csv_file, text_importer):
        monkeypatch.setattr(module, "BLOCK_BYTES", 64)
    monkeypatch.setattr(csv_file, "_COLUMN_BYTES", 1)


@pytest.fixture
def converted(tmp_path):
    numbers = itertools.count()

    def convert(data, name="in.csv", target=None, **options):
        (file := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return list(map(plain, sio.convert(file, target or tmp_path / f"out{next(numbers)}", **options)))

    return convert


def column(converted, cells, **options):
    text = "n;x\n" + "".join(f"{number};{cell}\n" for number, cell in enumerate(cells))
    return [row["x"] for row in converted(text, **options)]


FORMS = {
    "clean": CLEAN,
    "semicolons": written(";"),
    "tabs": written("\t"),
    "bars": written("|"),
    "all in quotes": written(quoting=csv.QUOTE_ALL),
    "Windows": CLEAN.replace("\n", "\r\n"),
    "Excel": "\ufeff" + written(";", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "csv.writer in text mode": written(end="\r\r\n"),
    "no last line end": CLEAN[:-1],
    "sep line": "\ufeffsep=;\r\n" + written(";", "\r\n"),
    "Unicode text": written("\t", "\r\n").encode("utf-16"),
    "blank rows": "\n,,\n" + CLEAN.replace("\n2,", "\n\n  \n,,\n,\n2,") + ",,\n\n",
    "empty columns": written(extra=["", ""]),
    "a delimiter after the header": CLEAN.replace("score", "score,"),
    "a delimiter after each row": written(extra=[""]).replace("score,", "score"),
    "joined files": CLEAN.replace("\n3,", "\n\ufeffid,name,score\n3,"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same(converted, form):
    assert as_text(converted(FORMS[form])) == as_text(ROWS)


def test_columns_keep_their_order_and_spaces_after_delimiters_go(converted):
    (row,) = converted("z, a, m\n1, b c, \n")
    assert list(row.items()) == [("z", 1), ("a", "b c"), ("m", None)]
    assert converted("a,b\n 1 , x \n") == [{"a": 1, "b": " x "}]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", ""], [1, -2, None]),
        (["1", "NA", "n/a", "NULL", "#N/A"], [1, None, None, None, None]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["1", "2.50", ".5", "1E-3", "+1.5"], [1.0, 2.5, 0.5, 0.001, 1.5]),
        (["1", "NaN", "-inf", "Infinity", "-0.0"], [1.0, math.nan, -math.inf, math.inf, -0.0]),
        ([str(2**63 - 1), str(-(2**63))], [2**63 - 1, -(2**63)]),
        (["1", str(2**64 - 1)], [1, 2**64 - 1]),
        (["0.30000000000000004", f"{0.1:.18e}", f"{0.1:.25f}", "1e300", "0.000000"], [0.1 + 0.2, 0.1, 0.1, 1e300, 0.0]),
        (["", ""], [None, None]),
        *(
            (cells, cells)
            for cells in (
                ["10115", "02116"],
                ["1", "1" + "0" * 24],
                ["-1", str(2**63)],
                [str(2**53 + 1), "0.5"],
                ["0.5", "12345678901234567.89"],
                ["0.5", "0.1234567890123456789012"],
                ["1", "1e999"],
                ["1", "1e-999"],
                ["1", "+4915112345678"],
                ["1", "0x1F"],
                ["1", "1_000"],
                ["1", "true"],
                ["NA", "NA"],
                ["US", "NA", "NULL"],
                ["2024-03-04", "03/04/2024"],
                ["1,2", "1,2,3"],
            )
        ),
    ],
)
def test_types_are_the_same_in_one_block_and_in_many(converted, request, cells, values):
    assert as_text(column(converted, cells)) == as_text(values)
    request.getfixturevalue("small_blocks")
    for order in (1, -1):
        many = [cell for cell in cells[::order] for _ in range(20)]
        assert as_text(column(converted, many)[::20]) == as_text(values[::order])


def test_blocks_of_blank_rows(converted, small_blocks):
    text = "a,b,c\n" + "1,0.5,x\n" * 20 + "\n" * 200 + ",,\n" * 100 + ",,y\n" * 50
    assert converted(text) == [{"a": 1, "b": 0.5, "c": "x"}] * 20 + [{"a": None, "b": None, "c": "y"}] * 50


def test_columns_that_are_read_together_keep_their_own_types(converted, small_blocks):
    text = "a,b,c,d\n" + "1,1,1,0.5\n" * 30 + f"-1,1,{2**60},\n" * 30 + f"0.5,{2**63},,1\n"
    rows = converted(text)
    assert as_text(rows[29::31]) == as_text(
        [{"a": 1.0, "b": 1, "c": 1, "d": 0.5}, {"a": 0.5, "b": 2**63, "c": None, "d": 1.0}]
    )
    assert rows[45] == {"a": -1, "b": 1, "c": 2**60, "d": None}


@pytest.mark.parametrize(
    ("text", "message", "options", "rows"),
    [
        ("Sales\n\nid;n\n1;2\n3;4\n", "line 1: .* skip_lines=2", {"skip_lines": 2}, [{"id": 1, "n": 2}]),
        ("Sales,,\n,,\nid,n,m\n1,2,3\n", "line 1: .* skip_lines=2", {"skip_lines": 2}, [{"id": 1, "n": 2, "m": 3}]),
        ("Sales, May\nid;n\n1;2\n", "line 1: .* skip_lines=1", {"skip_lines": 1}, [{"id": 1, "n": 2}]),
        ("Sales, May\nid,n\n1,2\n", "line 1: .* skip_lines=1", {"skip_lines": 1}, [{"id": 1, "n": 2}]),
        ("Who,,What\nid,n,m\n1,2,3\n", "line 1: .* skip_lines=1", {"skip_lines": 1}, [{"id": 1, "n": 2, "m": 3}]),
        ("a;b\n1\xa0234,5;x\n", "line 2, column 'a'", {"decimal": ","}, [{"a": 1234.5, "b": "x"}]),
        ("1,a\n2,b\n", "line 1: .* like data.*column_names=", {"column_names": ["n", "t"]}, [{"n": 1, "t": "a"}]),
        ("ham,a\nspam,b\nham,c\n", "since it has 'ham'", {"column_names": ["n", "t"]}, [{"n": "ham", "t": "a"}]),
        ("0,1\n5,6\n", "is the header, pass skip_lines=0", {"skip_lines": 0}, [{"0": 5, "1": 6}]),
        ("a,a\n1,2\n", "2 columns are named 'a'", {"skip_lines": 1, "column_names": ["a", "b"]}, [{"a": 1, "b": 2}]),
        ("a;b,c\nx;y,z\n", "both ',' and ';'.*delimiter=", {"delimiter": ";"}, [{"a": "x", "b,c": "y,z"}]),
        ("a;b\n1;2\n3;1.234,5\n", "line 3, column 'b': .*decimal=", {"decimal": ","}, [{"a": 1, "b": 2.0}]),
        ("a;b\n1.234;0,5\n", "'0,5'", {"decimal": ","}, [{"a": 1234, "b": 0.5}]),
        ('a,b\n"1,234","1,2"\n', "'1,234'", {"decimal": "."}, [{"a": 1234, "b": "1,2"}]),
        (b"a,b\n1,\xe9\n", "line 2: .*0xe9.*encoding='cp1252'", {"encoding": "cp1252"}, [{"a": 1, "b": "é"}]),
        ('a,b\n1,"x\n2,y\n', "line 2: .*never closed.*quoting=False", {"quoting": False}, [{"a": 1, "b": '"x'}]),
        ('a,b\n1,"x" y\n', "line 2: a cell starts with a quote", {"quoting": False}, [{"a": 1, "b": '"x" y'}]),
    ],
)  # fmt: skip
def test_what_is_unclear_is_refused_with_the_option_that_helps(converted, text, message, options, rows):
    with pytest.raises((ValueError, sio.SnapshotError), match=message):
        converted(text)
    assert converted(text, **options)[:1] == rows


def test_headers_that_are_not_refused(converted):
    assert converted(",0,1\n7,5,6\n") == [{"index": 7, "0": 5, "1": 6}]
    assert converted("land,2019,2020\nChad,5,6\n") == [{"land": "Chad", "2019": 5, "2020": 6}]
    assert converted("id,7,b\n1,5,b\n") == [{"id": 1, "7": 5, "b": "b"}]
    assert converted("a,,c\n1,2,3\n") == [{"a": 1, "column_2": 2, "c": 3}]
    assert converted('text\n"a, b"\n""\n\nc\n') == [{"text": "a, b"}, {"text": None}, {"text": "c"}]
    assert converted("text\na, b\nc, d\n", "in.tsv") == [{"text": "a, b"}, {"text": "c, d"}]
    assert converted("a,b\nab,b\n", skip_lines=0) == [{"a": "ab", "b": "b"}]
    assert converted("a,b\n") == converted("a,b\n\n") == converted("a,b\n,\n \n") == converted("") == []


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_errors_count_every_line(converted, small_blocks, end):
    start = ("a,b\n" + '1,"x\ny"\n\n \n,\n' * 30).replace("\n", end)
    with pytest.raises(sio.CorruptSnapshotError, match="line 152: the row has 3 cells, but the file has 2 columns"):
        converted(start + "1,2,3")
    with pytest.raises(sio.SpecError, match="line 152, column 'a': expected int8, got 'x'"):
        converted(start + "x,2", hints={"a": sio.TensorSpec((), "int8")})
    with pytest.raises(sio.SpecError, match=r"line 152, field 'a': expected int8, got .* 300"):
        converted(start + "300,2", hints={"a": sio.TensorSpec((), "int8")})
    with pytest.raises(sio.CorruptSnapshotError, match="line 152: it is not valid UTF-8"):
        converted(start.encode() + b"1,\xff")


@pytest.mark.parametrize(
    "cells",
    [
        ['"open', "b", "c"],
        ['"open', "b", 'shut"'],
        ['"whole"', '"Hi," she said'],
        ['"', '"'],
        ['5"', '"a'],
        ['"a', '"b'],
    ],
)
def test_a_bare_quote_in_a_tsv_is_text(converted, request, cells):
    for before in (0, 40):
        lines = ["x"] * before + cells
        text = "id\ttext\n" + "".join(f"{number}\t{line}\n" for number, line in enumerate(lines))
        assert converted(text, "in.tsv") == [{"id": number, "text": line} for number, line in enumerate(lines)]
        request.getfixturevalue("small_blocks")


def test_quotes_of_a_tsv_that_has_quoted_names_are_never_text(converted):
    with pytest.raises(sio.CorruptSnapshotError, match="line 2: a cell starts with a quote"):
        converted('"id"\t"text"\n1\t"a \\"b\\""\n', "in.tsv")
    assert [row["b"] for row in converted('a\tb\tc\n1\t"x\t2\n3\ty\t4\n', "in.tsv")] == ['"x', "y"]
    assert converted('a\tb\tc\n"\t"\tx\n', "in.tsv") == [{"a": '"', "b": '"', "c": "x"}]


@pytest.mark.slow
def test_what_python_writes_comes_back(converted, small_blocks):
    cells = st.text(',;"\t\n\r é\\', max_size=30)

    @given(st.lists(st.tuples(cells, cells), max_size=8), st.sampled_from(",;"))
    def check(rows, delimiter):
        rows = [(f"{first}x", f"{second}y") for first, second in rows]
        stream = io.StringIO()
        csv.writer(stream, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(rows)
        assert converted(f"a{delimiter}b\n{stream.getvalue()}") == [{"a": a, "b": b} for a, b in rows]

    check()


def test_what_r_writes(converted):
    rows = [{"index": 1, "x": 1e5, "ok": True}, {"index": 2, "x": None, "ok": None}]
    assert converted('"","x","ok"\n"1",1e+05,TRUE\n"2",NA,NA\n') == rows
    assert converted('"x"\t"ok"\n"1"\t1e+05\tTRUE\n"2"\tNA\tNA\n') == rows
    assert converted('"x" "ok"\n"1" 1e+05 TRUE\n"2" NA NA\n', delimiter=" ") == rows


def test_what_pandas_writes(converted):
    frame = need("pandas").DataFrame({"x": [1 / 3, np.inf, np.nan], "ok": [True, False, True], "t": ["a\tb", "", '"']})
    for delimiter in ",\t":
        assert converted(frame.to_csv(sep=delimiter)) == [
            {"index": 0, "x": 1 / 3, "ok": True, "t": "a\tb"},
            {"index": 1, "x": np.inf, "ok": False, "t": None},
            {"index": 2, "x": None, "ok": True, "t": '"'},
        ]


def hint(dtype, shape=()):
    return {"hints": {"x": sio.NullableSpec(sio.TensorSpec(shape, dtype))}}


def test_hints(converted):
    assert column(converted, ["12", "NA", ""], **hint("str")) == ["12", "NA", None]
    assert column(converted, ["12"], **hint("bytes")) == [b"12"]
    assert column(converted, ["007", "+1", "3.0", "NA"], **hint("int8")) == [7, 1, 3, None]
    assert column(converted, ["0.1", "nan"], **hint("float32"))[0] == float(np.float32(0.1))
    assert column(converted, ["yes", "0", ""], **hint("bool")) == [True, False, None]
    assert column(converted, ["1,10"], decimal=",", **hint("decimal")) == [decimal.Decimal("1.10")]
    assert column(converted, ["[1, 2]", "[]"], **hint("int16", (None,))) == [[1, 2], []]
    assert column(converted, ['"{""a"": 1}"', "[]"], hints={"x": sio.JsonSpec()}) == [{"a": 1}, []]
    spec = {"n": sio.TensorSpec((), "str"), "x": sio.TensorSpec((), "uint8")}
    assert converted("n,x\n1,02\n", spec=spec) == [{"n": "1", "x": 2}]
    for cell, options, message in [
        ("", {"hints": {"x": sio.TensorSpec((), "str")}}, "no value.*NullableSpec"),
        ("1.5", hint("int64"), "expected int64, got '1.5'"),
        ("0x10", hint("int64"), "expected int64"),
        ("1e999", hint("float64"), "expected float64"),
        ("0.123456789012", hint("float32"), "expected float32"),
    ]:
        with pytest.raises(sio.SpecError, match=f"line 3, .*{message}"):
            column(converted, ["1", cell], **options)


def test_every_clear_spelling_of_a_time(converted):
    days = ["2024-03-25", "2024/3/25", "20240325", "25.03.2024", "25 March 2024", "25-Mar-2024", "Mon, Mar 25th, 2024"]
    assert column(converted, [*days, "NA"], **hint("datetime64[D]")) == [datetime.date(2024, 3, 25)] * 7 + [None]
    time = datetime.datetime(2024, 3, 25, 15, 4)
    naive = ["2024-03-25T15:04", "3/25/2024 3:04 PM", "Mon Mar 25 15:04:00 2024", "2024-03-25 15:04:00.0000000"]
    zoned = ["2024-03-25T15:04:00Z", "25 Mar 2024 16:04:00 +0100", "2024-03-25 15:04 UTC"]
    for cells in (naive, zoned, zoned[:1]):
        assert column(converted, cells, **hint("datetime64[s]")) == [time] * len(cells)
    assert column(converted, ["", "2024-03-25 15:04"], hints={"x": sio.TensorSpec((), "M8[s]")}) == ["NaT", time]
    assert column(converted, ["3/25/24"], day_first=False, **hint("datetime64[D]")) == [time.date()]
    for cell in ("soon", "2024-02-30", "3/25/24", "March 2024", zoned[0], "2024-03-25 15:04 EST", "9999-01-01"):
        with pytest.raises(sio.SpecError, match="line 3, column 'x'"):
            column(converted, [naive[0], cell], **hint("datetime64[ns]"))


def test_the_order_of_day_and_month_needs_one_cell_that_shows_it(converted, small_blocks):
    unclear, days = ["01/01/2024"] * 20 + ["03/04/2024"] * 20, hint("datetime64[D]")
    with pytest.raises(sio.SpecError, match=r"line 22, column 'x': in '03/04/2024'.*day_first=True"):
        column(converted, unclear, **days)
    assert column(converted, unclear, day_first=True, **days)[20] == datetime.date(2024, 4, 3)
    assert column(converted, [*unclear, "25/04/2024"], **days)[20] == datetime.date(2024, 4, 3)
    assert column(converted, [*unclear, "04/25/2024"], **days)[20] == datetime.date(2024, 3, 4)
    with pytest.raises(sio.SpecError, match=r"line 43, .*order of day and month"):
        column(converted, ["25/04/2024", *unclear, "04/25/2024"], **days)


def test_an_append_keeps_the_stored_types(converted, path):
    converted("zip,n,day\n02116,1,2024-03-25\n", target=path, hints={"day": sio.TensorSpec((), "M8[D]")})
    rows = converted("zip,n,day\n10115,NA,25 Mar 2024\n", target=path, mode="append")
    assert rows[1] == {"zip": "10115", "n": None, "day": datetime.date(2024, 3, 25)}
    with pytest.raises(sio.SpecError, match=r"line 3, column 'n': the snapshot has int64 there.*'007'"):
        converted("zip,n,day\n1,1,\n1,007,\n", target=path, mode="append")


def test_several_files(tmp_path, path):
    (data := tmp_path / "data").mkdir()
    for name, text in {"train.csv": "id,y\n1,a\n", "test.tsv": "id\n007\n", "README.txt": "About"}.items():
        (data / name).write_text(text)
    expected = [{"id": "007", "split": "test"}, {"id": "1", "y": "a", "split": "train"}]
    assert list(sio.convert(data, path, split="all")) == expected
    (data / "val.csv").write_text("ID,y\n1,a\n")
    with pytest.raises(ValueError, match=r"val\.csv has the column 'ID' and lacks 'id', unlike .*train\.csv"):
        sio.convert(data, path, split="all", mode="overwrite")


def test_a_resume_when_a_type_changes_late(tmp_path, path, small_blocks):
    ids = [*map(str, range(200)), "007"]
    (file := tmp_path / "in.csv").write_text("id,x\n" + "".join(f"{one},\n" for one in ids))
    with pytest.raises(Preempted):
        sio.convert(file, path, mode="resume", shard_bytes=64, threads=1, progress=stop_after(100))
    seen = []
    assert list(sio.convert(file, path, mode="resume", progress=seen.append)) == [{"id": n, "x": None} for n in ids]
    assert min(seen) > 50


def test_limits(converted, small_blocks, monkeypatch):
    from snapshot_io._interchange import csv_file

    for module in (csv_file, text_importer):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(csv_file, "MAX_FIELDS", 3)
    with pytest.raises(sio.UnsupportedError, match="line 3: the row is over the limit"):
        converted("a,b\n1,2\n3," + "x" * 2000)
    with pytest.raises(sio.UnsupportedError, match=r"line 2: the row is over the limit.*never closed"):
        converted('a,b\n1,"x\n' + "1,2\n" * 500)
    assert len(converted('a\tb\n1\t"x\n' + "1\t2\n" * 500)) == 501
    with pytest.raises(sio.UnsupportedError, match="4 columns are over the limit of 3"):
        converted("a,b,c,d\n")


def test_bad_options(converted):
    for options in ({"delimiter": "::"}, {"encoding": "hex"}, {"column_names": "ab"}, {"decimal": ";"}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
            converted(CLEAN, **options)
    with pytest.raises(ValueError, match=r"delimiter is for CSV, but .* is read as text.*source_format='csv'"):
        converted(CLEAN, "in.txt", delimiter=",")


def test_the_command_line(tmp_path, path):
    (file := tmp_path / "in.csv").write_bytes('Größen\n1\t0,5\t03/04/2024\t"x\n\t2\t\ty\n'.encode("cp1252"))
    options = ["--hint", "zip=str?", "--hint", "day=datetime64[D]"]
    for advice, more in [
        ("--encoding cp1252", ["--encoding", "cp1252", "--delimiter", r"\t", "--no-quoting"]),
        ("--skip-lines 1", ["--skip-lines", 1, "--column-names", "zip,x,day,text"]),
        ("--decimal ,", ["--decimal", ","]),
        ("--day-first", ["--day-first"]),
    ]:
        assert advice in run("convert", file, path, *options, status=2 if "-l" in advice else 1)
        options += more
    run("convert", file, path, *options)
    assert plain(sio.open(path)[0]) == {"zip": "1", "x": 0.5, "day": datetime.date(2024, 4, 3), "text": '"x'}
    assert "is not like zip=str" in run("convert", file, path, "--hint", "zip", status=2)
