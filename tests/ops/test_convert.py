"""Merge and convert."""

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, flip, ids, records, shard_files


def test_merge_copies_columnar_files_as_they_are(tmp_path, path):
    a = sio.write(tmp_path / "a", records(30), shard_bytes=900, metadata={"k": 1})
    reordered = [dict(reversed(element.items())) | {"x": np.ones((1, 3), np.float32)} for element in records(5, 30)]
    sio.write(tmp_path / "b", reordered, metadata={"k": 2, "l": 3})
    sio.write(tmp_path / "empty", [])
    with sio.profile() as profile:
        merged = sio.merge([a, tmp_path / "empty", tmp_path / "b"], path)
    assert profile.stages["codec"].calls == 0
    assert_same(merged, records(30) + reordered)
    assert (merged.spec["x"].shape, merged.metadata) == ((None, 3), {"k": 1, "l": 3})
    assert sio.verify(path).ok
    assert ids(sio.merge([path, a], path, mode="overwrite")) == [*range(35), *range(30)]
    assert ids(sio.merge([a[:2]], path, mode="append"))[-3:] == [29, 0, 1]


def test_merge_recodes_where_it_must_and_refuses_what_does_not_fit(tmp_path, path):
    a, b = sio.write(tmp_path / "a", records(5)), sio.write(tmp_path / "b", records(5, 5), format="tensorflow")
    assert_same(sio.merge([a, b], path, format="tensorflow", compression="gzip"), records(10))
    fraction = sio.write(tmp_path / "c", [records(1)[0] | {"id": 0.5}])
    assert sio.merge([a, fraction], tmp_path / "widened").to_numpy()["id"].tolist() == [0, 1, 2, 3, 4, 0.5]
    with pytest.raises(sio.SpecError, match="field 'id'"):
        sio.merge([a, fraction], tmp_path / "out", widen=False)
    with pytest.raises(sio.SpecError, match="field 'id'"):
        sio.merge([a, sio.write(tmp_path / "d", [records(1)[0] | {"id": "text"}])], tmp_path / "out")
    file = shard_files(tmp_path / "a")[0]
    flip(file, file.read_bytes().index(b"item-"))
    with pytest.raises(sio.CorruptSnapshotError):
        sio.merge([tmp_path / "a"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_convert_both_ways_and_in_place(path):
    spec, seen = sio.write(path, records(50), metadata={"a": 1}).spec, []
    snap = sio.convert(path, path, format="tensorflow", compression="snappy", mode="overwrite", progress=seen.append)
    assert (snap.info.format, snap.spec, snap.metadata, seen[-1]) == ("tensorflow", spec, {"a": 1}, 50)
    assert_same(sio.convert(snap.shuffle(0), path.with_name("back")), snap.shuffle(0))
