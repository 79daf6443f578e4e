"""`head` and `cat` print as they read, and end quietly when nobody listens."""

import json
import os
import subprocess
import sys

import pytest

import snapshot_io as sio
from snapshot_io._cli.output import escaped_json
from tests.support.command_line import as_json, run
from tests.support.elements import flip, noise, shard_files


def test_cat_prints_what_export_writes(path, tmp_path, format):
    elements = [{"id": 2**62 + i, "text": f"é\n{i}"} for i in range(1500)]
    sio.export(sio.write(path, elements, format=format), tmp_path / "a.jsonl")
    assert run("cat", path) == (tmp_path / "a.jsonl").read_text("utf-8")
    assert list(map(json.loads, run("cat", path, "--field", "id").splitlines())) == [{"id": e["id"]} for e in elements]


def test_json_for_a_terminal_has_the_same_values():
    value = {"é": "\x9b\x7f\u202e\U000e0001\\"}
    shown = escaped_json(json.dumps(value, ensure_ascii=False) + "\n")
    assert json.loads(shown) == value and shown[:-1].isprintable() and "é" in shown


def test_head_keeps_its_layout(path):
    sio.write(path, [{"id": 1, "a long name": "x"}, {"id": 2}])
    assert run("head", path).splitlines() == [
        "element  field        value",
        "0        id           1",
        "0        a long name  'x'",
        "1        id           2",
    ]
    assert run("head", path, "--json") == '[{"id": 1, "a long name": "x"}, {"id": 2}]\n'
    assert as_json("head", path, "-n", 0) == []
    assert len(as_json("head", path, "-n", 10**30)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("command", [["head", "-n", "9999"], ["head", "-n", "9999", "--json"], ["cat"]])
def test_a_closed_pipe_ends_the_read_before_it_reaches_later_damage(path, command):
    sio.write(path, noise(5000), shard_bytes=2**20, block_bytes=2**16)
    flip(shard_files(path)[-1], 2000)
    assert "checksum" in run(*command, path, status=1)
    reading, writing = os.pipe()
    os.close(reading)
    child = subprocess.run(
        [sys.executable, "-m", "snapshot_io", *command, path], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (child.returncode, child.stderr) == (0, b"")


def test_a_broken_connection_is_a_failure(path, monkeypatch):
    def losing_the_connection(*arguments, **options):
        raise BrokenPipeError(32, "Broken pipe")

    monkeypatch.setattr(sio, "convert", losing_the_connection)
    assert "Broken pipe" in run("convert", "in.jsonl", path, status=1)


@pytest.mark.slow
def test_verify_fails_even_if_nobody_reads_its_report(path):
    sio.write(path, noise(10))
    flip(shard_files(path)[0], 2000)
    reading, writing = os.pipe()
    os.close(reading)
    child = subprocess.run(
        [sys.executable, "-m", "snapshot_io", "verify", path], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (child.returncode, child.stderr) == (1, b"")
