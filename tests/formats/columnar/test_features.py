"""What a later release adds is refused by name, or else kept."""

import pytest

import snapshot_io as sio
from snapshot_io._catalog.runs import RunMarker
from snapshot_io._codecs import wire
from snapshot_io._storage.locate import storage_at
from tests.support.elements import contents, shard_files
from tests.support.forging import forge_index, write_record
from tests.support.native import read_record


def with_feature(path, kind):
    sio.write(path, [1, 2], mode="resume")
    record = read_record(path)
    getattr(record.manifest.features, kind).append("holograms")
    write_record(path, record)


CHANGES = {
    "append": lambda path: sio.write(path, [3], mode="append"),
    "resume": lambda path: sio.write(path, [1, 2, 3], mode="resume"),
    "merge": lambda path: sio.merge([path], path.with_name("out")),
    "prune": lambda path: sio.prune(path, delete=True),
}
READS = {"open": sio.open, "verify": sio.verify, "recover": lambda path: sio.recover(path, path.with_name("out"))}


def assert_refused(path, action, words="feature 'holograms'"):
    before = contents(path)
    with pytest.raises(sio.UnsupportedError, match=f"{path.name}.*{words}.*Upgrade"):
        action(path)
    assert contents(path) == before
    assert not path.with_name("out").exists()


@pytest.mark.parametrize("action", READS | CHANGES)
def test_a_feature_that_readers_need_stops_everything(path, action):
    with_feature(path, "to_read")
    assert_refused(path, (READS | CHANGES)[action])


@pytest.mark.parametrize("action", CHANGES)
def test_a_feature_that_changes_need_stops_only_those(path, action):
    with_feature(path, "to_change")
    assert_refused(path, CHANGES[action])
    assert sio.verify(path).ok
    assert list(sio.convert(path, path.with_name("copy"))) == [1, 2]


def uncommitted(path, change):
    run_id = sio.write(path, [1, 2]).info.run_id
    forge_index(path, change)
    (path / "snapshot.metadata").unlink()
    marker = RunMarker("columnar", "zstd", replaces="", appends=False, metadata="{}", schema="")
    marker.write(storage_at(path, None), run_id)


@pytest.mark.parametrize("action", [CHANGES["resume"], READS["recover"]])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda summary: summary.features.to_read.append("holograms"), "feature 'holograms'"),
        (lambda summary: setattr(summary, "version", 1003), "version 1003"),
        (lambda summary: setattr(summary, "schema", '{"declared":false,"spec":{"kind":"cube"}}'), "kind 'cube'"),
    ],
)
def test_an_interrupted_run_of_a_later_release_is_left_alone(path, action, change, words):
    uncommitted(path, change)
    assert_refused(path, action, words)


def test_a_run_that_only_a_later_release_can_resume_is_still_recovered(path):
    uncommitted(path, lambda summary: summary.features.to_change.append("holograms"))
    assert_refused(path, CHANGES["resume"])
    assert sio.recover(path, path.with_name("out")).num_elements == 2


def test_a_shard_with_a_feature_that_the_manifest_omits_is_not_read(path):
    sio.write(path, [1, 2])
    forge_index(path, lambda summary: summary.features.to_read.append("holograms"))
    assert_refused(path, lambda path: sio.open(path)[0])
    assert sio.verify(path).lost == [(0, 2)]


def test_unknown_fields_survive_an_append_and_those_of_shards_a_merge(path):
    def note(text):
        return wire.field_start(900, len(text)) + text

    sio.write(path, [1])
    record = read_record(path)
    messages = {b"of the record": record, b"of the manifest": record.manifest, b"of a shard": record.manifest.shards[0]}
    for text, message in messages.items():
        message.MergeFromString(note(text))
    write_record(path, record)
    assert list(sio.write(path, [2], mode="append")) == [1, 2]
    record = read_record(path)
    assert record.SerializeToString().endswith(note(b"of the record"))
    assert record.manifest.SerializeToString().endswith(note(b"of the manifest"))
    sio.merge([path], path.with_name("merged"))
    for folder in (path, path.with_name("merged")):
        shards = read_record(folder).manifest.shards
        assert [shard.SerializeToString().endswith(note(b"of a shard")) for shard in shards] == [True, False]
    sio.write(path, [3], mode="overwrite")
    assert b"of the" not in (path / "snapshot.metadata").read_bytes()
    assert len(shard_files(path)) == 1
