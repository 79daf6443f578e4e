"""`map` with real processes: scripts, deaths, signals, a store and a cluster."""

import os
import signal
import subprocess
import sys

import pytest

import snapshot_io as sio
from tests.interchange.lines import numbered, saved
from tests.support.elements import ids
from tests.support.isolation import run_isolated
from tests.support.optional import need

pytestmark = pytest.mark.slow

# It has no main guard. Each worker says when it loads the model, and does as the variable AT_60 says.
SCRIPT = """
import functools, os, sys, time
import snapshot_io as sio

class Odd(Exception):
    pass

KINDS = {"one", "two", "three", "four"}

@functools.cache
def model():
    os.write(1, b"loaded\\n")
    return 2

def scale(element):
    os.write(1, b"%d\\n" % element["id"])
    if element["id"] == 60:
        exec(os.environ["AT_60"], {"os": os, "time": time, "Odd": Odd})
    return {"id": element["id"] * model() + len(KINDS) - 4}

try:
    sio.map("in.jsonl", "data.snap", scale, mode="resume", processes=int(sys.argv[1]))
except Odd as error:
    print("caught", error, file=sys.stderr)
"""


def start(folder, processes, at_60="pass"):
    (folder / "script.py").write_text(SCRIPT)
    environment = os.environ | {"AT_60": at_60, "PYTHONHASHSEED": str(processes)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen([sys.executable, "script.py", str(processes)], cwd=folder, env=environment, **pipes)


def test_a_script_is_killed_interrupted_and_resumed(tmp_path, path):
    """`communicate` returns only once every worker has ended, since they all hold the pipes."""
    saved(tmp_path / "in.jsonl", numbered(0, 100))
    output, _ = start(tmp_path, 2, "os.kill(os.getppid(), 9); time.sleep(1000)").communicate()
    assert 1 <= output.count("loaded") <= 2

    script = start(tmp_path, 2, "os.killpg(0, 2); time.sleep(1000)")
    _, errors = script.communicate()
    assert script.returncode == -signal.SIGINT and "KeyboardInterrupt" in errors

    assert "A worker's process has died" in start(tmp_path, 2, "os._exit(1)").communicate()[1]
    assert "caught x\nThe function was given" in start(tmp_path, 2, "raise Odd('x')").communicate()[1]

    output, errors = start(tmp_path, 1).communicate()
    assert not errors and ids(sio.open(path)) == list(range(0, 200, 2)) and sio.prune(path) == []
    assert "60" in output.split() and len(output.split()) < 90


FACTOR = 1


def scale(element):
    return {"id": FACTOR * element["id"]}


def test_from_a_store_to_a_store_with_a_global_that_was_set_later(s3, monkeypatch):
    monkeypatch.setitem(globals(), "FACTOR", -1)
    source = sio.write(f"{s3.url}/a", numbered(0, 6), storage_options=s3.options)
    snap = sio.map(source, f"{s3.url}/b", scale, processes=2, storage_options=s3.options)
    assert ids(snap) == list(range(0, -6, -1)) and snap.info.num_shards == 1
    assert sio.prune(f"{s3.url}/b", storage_options=s3.options) == []


def test_a_dask_cluster_loses_a_worker(tmp_path):
    need("distributed")
    run_isolated("tests.map.on_dask", tmp_path)
    assert (tmp_path / "killed").exists()
    assert ids(sio.open(tmp_path / "out")) == list(range(1, 201)) and sio.open(tmp_path / "out").info.num_shards == 1
