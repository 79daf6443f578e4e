"""The sizes and encodings that `info` shows."""

import collections

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.command_line import as_json, run
from tests.support.elements import flip, shard_files
from tests.support.varied import stored_as, varied
from tests.support.version_1001 import put_1001

Pair = collections.namedtuple("Pair", "z a")


def sizes_of(path, *arguments):
    found = as_json("info", path, *arguments)["field_sizes"]
    return {field["name"]: field["stored_bytes"] for field in found["fields"]}, found


def unequal(count):
    """A quarter of the bytes are in `a`, and the rest in `b`."""
    random = np.random.default_rng(0)
    return ({"a": random.bytes(250), "b": random.integers(0, 256, 750, np.uint8)} for _ in range(count))


def test_exact_sizes_follow_a_field_through_widening(path):
    early = [{"x": np.int16(1), "pair": Pair(np.int8(1), 2.0)}] * 10
    late = [{"added": [{"n": np.int32(1)}] * 2, "x": 1.5, "pair": Pair(np.int8(1), 2.0)}] * 10
    sio.write(path, early, compression="none")
    sio.write(path, late, compression="none", mode="append")
    sizes, found = sizes_of(path)
    assert (sizes["pair/z"], sizes["pair/a"], sizes["x"]) == (20, 160, 10 * 2 + 10 * 8)
    assert sizes["added"] > sizes["added/n"] >= 80
    assert (found["estimated"], found["note"], found["fields"][-1]["encodings"]) == (False, None, {"raw": 100})
    assert run("info", path).splitlines()[-1].split()[-3:] == ["100", "B", "raw"]


def test_encodings_are_those_that_are_stored(path):
    snap = sio.write(path, varied(2000))
    sizes, found = sizes_of(path)
    assert 0.9 * snap.info.stored_bytes < sum(sizes.values()) < snap.info.stored_bytes
    ways = {name: {"planes": "zstd", "dictionary": "zstd+dictionary"}.get(w, w) for name, w in stored_as(path).items()}
    assert all(ways[field["name"]] in field["encodings"] for field in found["fields"])
    assert len(set(ways.values())) > 4


def test_a_large_snapshot_is_sampled_with_few_requests(tmp_path, web, monkeypatch):
    path = tmp_path / "a"
    sio.write(path, unequal(1500), block_bytes=4000, shard_bytes=100_000)
    sio.write(path, ({"b": e["b"], "c": e["a"]} for e in unequal(1500)), mode="append", block_bytes=40_000)
    exact, found = sizes_of(path)
    assert not found["estimated"]
    monkeypatch.setattr("snapshot_io._formats.columnar.sizes.SAMPLED_BLOCKS", 12)
    estimate, found = sizes_of(f"{web.url}/a")
    assert estimate == pytest.approx(exact, rel=0.2) and found["estimated"] and "sample of 12" in found["note"]
    assert len(web.requests) <= 2 + 3 * 12 and web.bytes_sent < 50_000
    assert "  ~" in run("info", path)


def test_version_1001(path):
    snap = sio.open(put_1001(path, "thirty"))
    sizes, found = sizes_of(path)
    assert set(sizes) == set(snap.spec) and min(sizes.values()) > 0 and not found["estimated"]
    assert sum(sizes.values()) < snap.info.stored_bytes
    sio.write(path, [snap[0] | {"a": 1}], mode="append")
    after = sizes_of(path)[0]
    assert {name: after[name] - sizes[name] for name in ("id", "seq")} == {"id": 8, "seq": 0}


@pytest.mark.parametrize(("compression", "encoding"), [("none", "raw"), ("gzip", "gzip"), ("snappy", "snappy")])
def test_tensorflows_format_gets_an_estimate(path, compression, encoding):
    total = sio.write(path, unequal(300), format="tensorflow", compression=compression).info.stored_bytes
    sizes, found = sizes_of(path)
    assert sizes == pytest.approx({"a": total / 4, "b": 3 * total / 4}, rel=0.1)
    assert found["estimated"] and list(found["fields"][0]["encodings"]) == [encoding]


def test_keys_rename_the_sizes(corpus):
    source = corpus / "tf2.21.0-snapshot-default" / "snapshot"
    assert list(sizes_of(source, "--keys", "id,name,seq,x")[0].values()) == list(sizes_of(source)[0].values())[1:]


def test_info_still_answers_for_a_damaged_or_empty_snapshot(path, tmp_path, format):
    sio.write(path, unequal(10), format=format)
    shard = shard_files(path)[0]
    flip(shard, shard.stat().st_size - 20)
    assert sizes_of(path)[0] == {} and "sizes are unknown" in run("info", path)
    sio.write(tmp_path / "empty", [], spec={"a": sio.TensorSpec((), "int64")}, format=format)
    assert sizes_of(tmp_path / "empty")[0] == {"a": 0}
