"""compact: what is rewritten, what stays, and that nothing deleted is left."""

import numpy as np
import pytest
import zstandard

import snapshot_io as sio
from snapshot_io._formats.columnar.frames import DICTIONARY
from tests.support.elements import assert_same, contents, noise, shard_files
from tests.support.forging import frames_in
from tests.support.native import read_record
from tests.support.optional import need
from tests.support.revised import expected_revisions, side, write_revisions
from tests.support.varied import prose

FULL = {"block_bytes": 2000, "shard_bytes": 20_000}


def listed(path):
    return [shard.name for shard in read_record(path).manifest.shards]


def test_small_shards_are_joined_with_the_same_settings(path):
    for day in range(6):
        sio.write(path, [{"day": day}], mode="append", compression="none", metadata={"a": 1}, shard_bytes=10**6)
    snap = sio.compact(path, message="Join")
    assert (snap.info.num_shards, snap.info.compression, snap.metadata) == (1, "none", {"a": 1})
    assert read_record(path).manifest.layout.shard_bytes == 10**6
    assert snap.to_numpy()["day"].tolist() == list(range(6))
    before = listed(path)
    assert (sio.compact(path).info.revision, listed(path)) == (8, before)


def test_every_kind_of_fragment_becomes_plain_shards(path):
    write_revisions(path)
    assert_same(sio.compact(path), expected_revisions()[-1])
    assert not read_record(path).manifest.fragments
    assert sio.verify(path).ok


def test_sound_full_shards_stay(path):
    snap = sio.write(path, noise(100), **FULL)
    first = listed(path)
    snap = sio.revise(path, snap[np.arange(100) != 50].rename({"data": "noise"}))
    snap = sio.revise(path, sio.zip(snap, side(path, [{"score": i} for i in range(99)])))
    assert_same(sio.compact(path), snap)
    assert len(first) > 4 and len(set(first) - set(listed(path))) == 1
    second = listed(path)
    sio.compact(path)
    assert listed(path) == second


def test_a_dropped_field_goes_and_the_shards_beside_it_stay(path):
    snap = sio.write(path, noise(100), **FULL)
    first = listed(path)
    snap = sio.revise(path, sio.zip(snap, side(path, [{"a": i, "b": -i} for i in range(100)])))
    sio.revise(path, snap.select("id", "data"))
    assert_same(sio.compact(path), noise(100))
    assert (listed(path), len(read_record(path).manifest.fragments)) == (first, 0)
    sio.revise(path, sio.open(path).select("id"))
    assert sio.compact(path).info.stored_bytes < 3000


def test_with_everything_deleted(path):
    sio.revise(path, sio.write(path, noise(5))[:0])
    assert len(sio.compact(path)) == len(sio.compact(path)) == 0
    assert_same(sio.write(path, noise(2), mode="append"), noise(2))


def dictionaries_in(path):
    frames = [own for file in shard_files(path) for own in frames_in(file)]
    return {zstandard.decompress(header) for frame, header, _ in frames if frame.kind == DICTIONARY}


@pytest.mark.parametrize("deleted", [3, 1500])
def test_a_dictionary_goes_with_the_elements_that_it_was_made_of(path, deleted):
    elements = prose(1600)
    sio.write(path, elements, level=2, block_bytes=2**18, shard_bytes=1)
    first, made = listed(path), dictionaries_in(path)
    sio.revise(path, sio.open(path)[np.arange(1600) != deleted])
    sio.compact(path)
    sio.prune(path, keep=1, delete=True)
    assert len(first) > 2 and made
    if deleted == 3:
        assert not made & dictionaries_in(path)
    else:
        assert len(set(first) - set(listed(path))) == 1
    assert_same(sio.open(path), elements[:deleted] + elements[deleted + 1 :])


def test_a_deleted_element_is_gone_unless_a_tag_holds_it(path):
    secret = noise(1, start=50)[0]["data"].tobytes()[:40]

    def is_there():
        return any(secret in data for data in contents(path).values())

    sio.write(path, noise(100), **FULL)
    sio.tag(path, "v1")
    sio.revise(path, sio.open(path)[np.arange(100) != 50])
    sio.compact(path)
    held, removed = sio.prune(path, keep=1, delete=True)
    assert (held.kind, held.removable, removed.removable) == ("revision 1, which is kept by the tag 'v1'", False, True)
    assert is_there() and held.bytes > 10_000
    sio.tag(path, "v1", delete=True)
    sio.prune(path, keep=1, delete=True)
    assert not is_there()
    assert {name.partition("/")[0] for name in contents(path) if "run-" not in name} == {
        "snapshot.metadata",
        "revisions",
    }
    assert len(contents(path / "revisions")) == 1


def test_the_categories_of_deleted_elements_go_too(path):
    pa = need("pyarrow")
    names = pa.DictionaryArray.from_arrays(pa.array([2, 1, 0], pa.int8()), ["zoe", "secret", "al"], ordered=True)
    sio.revise(path, sio.write(path, pa.table({"name": names}))[::2])
    column = sio.compact(path).to_arrow()["name"].chunk(0)
    assert (column.dictionary.to_pylist(), column.to_pylist(), column.type) == (
        ["zoe", "al"],
        ["al", "zoe"],
        names.type,
    )


@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: file.write_bytes(b"damaged")])
def test_a_lost_shard_goes_once_its_elements_are_deleted(path, harm):
    sio.write(path, noise(100), **FULL)
    harm(shard_files(path)[1])
    ((start, stop),) = sio.verify(path).lost
    sio.revise(path, sio.open(path)[[*range(start), *range(stop, 100)]])
    assert_same(sio.compact(path), noise(100)[:start] + noise(100)[stop:])
    sio.prune(path, keep=1, delete=True)
    assert sio.verify(path).ok
