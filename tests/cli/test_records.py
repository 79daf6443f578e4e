"""The commands on nullable fields, lists and JSON."""

import datetime
import decimal
import uuid

import pytest

import snapshot_io as sio
from tests.support.command_line import as_json, run

CHAT = [
    {"id": 1, "args": {"a": [1, None]}, "messages": [{"role": "user"}, {"role": "tool", "calls": [{"name": "f"}]}]},
    {"id": 2, "args": "text", "messages": [], "spans": [[1], [2, 3]]},
]


@pytest.fixture
def chat(path):
    sio.write(path, CHAT, hints={"args": sio.JsonSpec()})
    return path


def test_info_lists_the_fields_inside(chat):
    lines = run("info", chat).split("\n\n")[1].splitlines()
    assert [line[: lines[0].index("size")].rstrip() for line in lines] == [
        "field                kind                     dtype  shape",
        "args                 json",
        "id                   tensor                   int64  ()",
        "messages             list of dict",
        "messages/calls       nullable list of dict",
        "messages/calls/name  tensor                   str    ()",
        "messages/role        tensor                   str    ()",
        "spans                nullable list of tensor  int64  (None,)",
    ]
    assert as_json("info", chat)["fields"][1:5] == [
        {"name": "id", "kind": "tensor", "dtype": "int64", "shape": []},
        {"name": "messages", "kind": "list", "dtype": None, "shape": None, "kinds": ["list", "dict"]},
        {"name": "messages/calls", "kind": "nullable", "dtype": None, "shape": None}
        | {"kinds": ["nullable", "list", "dict"], "inside": "messages"},
        {"name": "messages/calls/name", "kind": "tensor", "dtype": "str", "shape": [], "inside": "messages/calls"},
    ]


def test_field_takes_every_name_that_info_prints(chat):
    for field in as_json("info", chat)["fields"]:
        assert list(as_json("head", chat, "--field", field["name"])[1]) == [field["name"].split("/")[0]]
    assert as_json("head", chat, "--field", "messages/calls/name") == [
        {"messages": [{}, {"calls": [{"name": "f"}]}]},
        {"messages": []},
    ]


def test_head_shows_every_kind_escaped(path):
    evil = "\x1b]0;owned\x07\u202e"
    odd = [decimal.Decimal("0.10"), uuid.UUID(int=7), datetime.date(2024, 2, 29), b"\xff", float("nan")]
    element = {"json": {evil: evil}, "list": [{evil: evil}, None], "odd": tuple([value, None] for value in odd)}
    sio.write(path, [element], hints={"json": sio.JsonSpec()})
    shown = ["0.10", str(uuid.UUID(int=7)), "2024-02-29", {"base64": "/w=="}, "nan"]
    assert as_json("head", path) == [element | {"odd": [[value, None] for value in shown]}]
    assert "list[2] [0.10, None]" in run("head", path)
    for output in (run("info", path), run("head", path)):
        assert "owned" in output
        assert output.replace("\n", "").isprintable()


def test_copies_keep_the_elements(chat, tmp_path):
    run("convert", chat, tmp_path / "converted")
    run("recover", chat, tmp_path / "recovered")
    run("merge", tmp_path / "converted", tmp_path / "recovered", tmp_path / "merged")
    assert as_json("verify", tmp_path / "merged")["ok"]
    assert as_json("head", tmp_path / "merged") == CHAT * 2


def test_the_advice_for_tensorflow_names_flags_and_works(chat, tmp_path):
    command = ("convert", chat, tmp_path / "for_tf", "--format", "tensorflow")
    assert run(*command, status=1) == (
        "Error: TensorFlow has no JSON values, as in field 'args'. "
        "Name the other fields with `convert --field`, or use --format columnar.\n"
    )
    run(*command, "--field", "id")
    assert as_json("head", tmp_path / "for_tf") == [{"id": 1}, {"id": 2}]


@pytest.mark.slow
def test_bench_measures_the_formats_that_hold_the_sample(chat, tmp_path):
    output = run("bench", chat, "--repeats", 1)
    assert "Skipped the tensorflow format. TensorFlow has no JSON values, as in field 'args'.\n" in output
    assert "sample    columnar" in output
    sio.write(tmp_path / "lists", [[[1], [2, 3]], []])
    results = as_json("bench", tmp_path / "lists", "--repeats", 1)["results"]
    assert {result["format"] for result in results if result["data"] == "sample"} == {"columnar", "tensorflow"}
