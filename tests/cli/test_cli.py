import json
import os
import subprocess
import sys

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io import _kernels
from tests.support.command_line import as_json, run
from tests.support.elements import assert_same, flip, noise, records, shard_files


def test_info_and_head(path, format):
    sio.write(path, records(12), format=format, metadata={"a": 1})
    info = as_json("info", path)
    assert (info["format"], info["num_elements"], info["metadata"]) == (format, 12, {"a": 1})
    assert info["fields"][2] == {"name": "seq", "kind": "tensor", "dtype": "int32", "shape": [None]}
    assert "float32  (2, 3)" in run("info", path)
    assert as_json("head", path, "-n", 2, "--field", "name", "--field", "seq") == [
        {"name": "item-0", "seq": []},
        {"name": "item-1", "seq": [0]},
    ]
    assert "item-4" in run("head", path)
    assert "item-5" not in run("head", path)


def test_odd_values_make_strict_json(path):
    sio.write(
        path,
        [
            (
                np.nan,
                b"\xff",
                1j,
                np.datetime64("2020-01-02"),
                sio.Ragged([1], [0, 1]),
                sio.Sparse([[0]], [1], [2]),
                None,
            )
        ],
    )
    sparse = {"indices": [[0]], "values": [1], "dense_shape": [2]}
    assert as_json("head", path) == [["nan", {"base64": "/w=="}, "1j", "2020-01-02", [[1]], sparse, None]]
    assert "ragged" in run("head", path)


def test_stored_text_is_escaped(path):
    evil = "\x1b]0;owned\x07\u202e"
    sio.write(path, [{evil: evil, "list": [evil]}], metadata={evil: evil})
    for output in (run("info", path), run("head", path), run("head", path, "--field", "no", status=2)):
        assert "owned" in output
        assert not set(output) & set("\x1b\x07\u202e")


def test_convert_and_merge(corpus, tmp_path):
    source = corpus / "tf2.21.0-snapshot-default" / "snapshot"
    run("convert", source, tmp_path / "a", "--keys", "id,name,seq,x", "--shard-bytes", "1.5 MiB")
    assert (
        as_json("convert", tmp_path / "a", tmp_path / "b", "--format", "tensorflow", "--compression", "GZIP")[
            "compression"
        ]
        == "gzip"
    )
    assert "--overwrite" in run("merge", tmp_path / "a", tmp_path / "b", status=1)
    run("merge", tmp_path / "a", tmp_path / "b", tmp_path / "b", "--overwrite")
    assert_same(sio.open(tmp_path / "b"), list(sio.open(tmp_path / "a")) * 2)


def test_verify_recover_and_prune(path):
    sio.write(path, noise(100))
    assert "No problems" in run("verify", path)
    flip(shard_files(path)[0], 50_000)
    assert "offset" in run("verify", path, status=1)
    out = path.with_name("out")
    assert as_json("recover", path, out, status=1)["lost"] == as_json("verify", path, status=1)["lost"] != []
    assert as_json("recover", out, path.with_name("again"))["lost"] == []
    writer = sio.Writer(path, mode="overwrite")
    writer.write(1), writer.checkpoint(), writer.abort()
    assert "--delete" in run("prune", path)
    assert [item["removed"] for item in as_json("prune", path, "--delete")] == [True]
    assert "Nothing to remove" in run("prune", path)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["info", "nowhere"], 1),
        (["prune", "nowhere"], 1),
        (["info"], 2),
        (["head", "{}", "-n", "-1"], 2),
        (["convert", "{}", "{}.new", "--compression", "gzip"], 2),
        (["convert", "{}", "{}.new", "--block-bytes", "1,5MB"], 2),
        (["info", "{}", "--storage-options", "{"], 2),
    ],
)
def test_mistakes_get_a_message_and_a_status(path, arguments, status):
    sio.write(path, [1])
    assert "Error" in run(*[argument.replace("{}", str(path)) for argument in arguments], status=status)


def test_as_a_module_with_no_progress_bar_in_a_pipe(path):
    sio.write(path, [1])
    result = subprocess.run([sys.executable, "-m", "snapshot_io", "convert", path, f"{path}2"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.slow
def test_bench_on_built_in_data_cleans_up(tmp_path):
    report = as_json("bench", "--scale", 0.002, "--repeats", 1, "--dir", tmp_path)
    results = report["results"]
    assert report["kernels"] == _kernels.DESCRIPTION
    assert len({(result["data"], result["operation"]) for result in results}) == 30
    assert all(result["elements_per_second"] > 0 and result["stored_bytes"] > 0 for result in results)
    assert list(tmp_path.iterdir()) == []


def test_the_version_says_which_path_runs():
    assert run("--version") == f"snapshot-io, version {sio.__version__} ({_kernels.DESCRIPTION})\n"


@pytest.mark.slow
def test_the_environment_chooses_the_python_path():
    command = [sys.executable, "-m", "snapshot_io", "--version"]
    output = subprocess.check_output(command, env=os.environ | {"SNAPSHOT_IO_PURE_PYTHON": "1"}, text=True)
    assert output.endswith("(pure Python, as SNAPSHOT_IO_PURE_PYTHON is set)\n")


def test_bench_on_a_snapshot_tries_each_format(path, tmp_path, monkeypatch):
    monkeypatch.setattr("snapshot_io._ops.bench._RANDOM_READS", 20)
    sio.write(path, records(50))
    output = run("bench", path, "--repeats", 1, "--trace", tmp_path / "trace.json")
    assert all(word in output for word in ("snapshot ", "snappy", "zlib", "zstd", "peak memory", "checksum", " take "))
    assert f"Measured with {_kernels.DESCRIPTION}." in output
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_recover_keeps_the_settings_and_adds_to_the_metadata(path):
    first = sio.write(path, range(5000), compression="none", shard_bytes=9000, metadata={"a": 1})
    sio.recover(path, out := path.with_name("out"), metadata={"b": 2})
    copy = sio.open(out)
    assert (copy.info.compression, copy.metadata) == ("none", {"a": 1, "b": 2})
    assert copy.info.num_shards == first.info.num_shards > 1


def test_a_recovery_of_nothing_replaces_nothing(path):
    sio.write(path, range(5))
    sio.write(good := path.with_name("good"), range(3))
    next(path.rglob("*.snapshot")).unlink()
    assert "stays as it is" in run("recover", path, good, "--overwrite", status=1)
    assert list(sio.open(good)) == [0, 1, 2]
