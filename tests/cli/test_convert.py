"""convert and export on the command line."""

import json
import os
import signal
import subprocess
import sys

import pytest

import snapshot_io as sio
from snapshot_io._cli.commands import main
from tests.interchange.lines import as_text, numbered, saved, text_of
from tests.support.command_line import as_json, run
from tests.support.elements import ids


def test_in_and_out(tmp_path, path):
    elements = [{"id": i, "meta": {"args": i, "a/b": i}} for i in range(3)]
    first, second = saved(tmp_path / "b.jsonl", elements[:1]), saved(tmp_path / "in/train.txt", elements[1:2])
    marks = "--json-field", "meta/args", "--json-field", r"meta/a\/b"
    assert as_json("convert", first, second, path, *marks)["num_elements"] == 2
    assert sio.open(path).spec["meta"] == {"args": sio.JsonSpec(), "a/b": sio.JsonSpec()}
    saved(tmp_path / "in/test.txt", elements[2:])
    run("convert", tmp_path / "in", path, "--append", "--split", "test", "--source-format", "JSONL")
    assert as_text(sio.open(path)) == as_text(elements)
    out = tmp_path / "out.jsonl"
    assert run("export", path, out) == "Exported 3 elements.\n"
    assert "Pass --overwrite" in run("export", path, out, status=1)
    assert as_json("export", path, out, "--overwrite", "--field", "id") == {"num_elements": 3}
    assert list(map(json.loads, out.read_text().splitlines())) == numbered(0, 3)
    for _ in range(2):
        run("convert", out, tmp_path / "again", "--resume")
    assert ids(sio.open(tmp_path / "again")) == [0, 1, 2]


def test_field_names_the_key_that_holds_the_records(tmp_path, path):
    (file := tmp_path / "a.json").write_text('{"images": [{"id": 1}], "annotations": [{"id": 2}, {"id": 3}]}')
    assert "--field" in run("convert", file, path, status=2)
    run("convert", file, path, "--field", "annotations")
    assert list(sio.open(path)) == [{"id": 2}, {"id": 3}]


@pytest.mark.filterwarnings("default")
def test_mistakes_get_the_command_to_run(tmp_path, path):
    file = saved(tmp_path / "a.jsonl", [1])
    sio.write(path, [1])
    assert "`snapshot-io export`" in run("convert", path, tmp_path / "a.parquet", status=2)
    assert "`snapshot-io convert " in run("info", file, status=1)
    assert "snapshot-io cat" in run("export", path, "-", status=2)
    assert "--format" in run("export", path, tmp_path / "a.csv", status=2)
    assert "exclude each other" in run("convert", file, path, "--append", "--resume", status=2)
    assert "without them first" in run("convert", file, tmp_path / "b", "--field", "a", "--field", "b", status=1)
    (tmp_path / "labels.csv").write_text("a,b")
    assert "Warning: " in run("convert", tmp_path / "[al]*.*", tmp_path / "c", "--source-format", "jsonl")


@pytest.mark.parametrize("name", main.commands)
def test_ctrl_c_exits_130(monkeypatch, name):
    def interrupted(**options):
        raise KeyboardInterrupt

    command = main.commands[name]
    monkeypatch.setattr(command, "callback", interrupted)
    run(name, *["x" for parameter in command.params if parameter.required], status=130)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it sends a signal")
def test_real_pipes_and_signals(path):
    def start(**pipes):
        command = [sys.executable, "-m", "snapshot_io", "convert", "-", path]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, **pipes)

    lines = text_of(numbered(0, 200_000)).encode()
    with start() as child:
        child.stdin.write(lines)  # No pipe holds that much, so the child is now reading.
        child.stdin.flush()
        child.send_signal(signal.SIGINT)
        assert child.stderr.read().strip() == b"Interrupted."
    assert child.returncode == 130 and not path.exists()
    with start(stdout=subprocess.PIPE) as child:
        child.stdout.close()
        child.stdin.write(lines)
        child.stdin.close()
        assert child.stderr.read() == b""
    assert child.returncode == 0 and len(sio.open(path)) == 200_000
