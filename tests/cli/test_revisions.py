"""log, tag, compact, prune --keep and --revision."""

import json

import snapshot_io as sio
from tests.support.command_line import as_json, run
from tests.support.elements import assert_same, shard_files
from tests.support.revised import expected_revisions, size_of, write_revisions


def test_the_life_of_a_history(path):
    write_revisions(path)
    assert run("tag", path, "first", "--revision", 1) == "The tag 'first' names revision 1.\n"
    assert "first delete this tag with --delete" in run("tag", path, "first", status=1)
    assert as_json("compact", path, "-m", "Tidy \x1b[31m")["revision"] == 7
    log = run("log", path)
    assert "Delete some" in log and "Tidy \\x1b[31m" in log and "Earlier revisions take" in log
    assert [(one["number"], one["tags"]) for one in as_json("log", path)][:3] == [
        (1, ["first"]),
        (2, []),
        (3, ["scored"]),
    ]
    info = as_json("info", path)
    assert info["earlier_revisions_bytes"] + info["stored_bytes"] + size_of(path / "revisions") == size_of(path)
    assert "earlier revisions" in run("info", path)
    assert "kept by the tag 'scored'" in run("prune", path, "--keep", 1)
    for name in ("first", "scored"):
        run("tag", path, name, "--delete")
    run("prune", path, "--keep", 1, "--delete")
    assert (as_json("info", path)["earlier_revisions_bytes"], len(shard_files(path))) == (
        0,
        sio.open(path).info.num_shards,
    )
    assert "snapshot-io log" in run("head", path, "--revision", 2, status=1)


def test_every_command_that_reads_takes_a_revision(path):
    write_revisions(path)
    elements, given = expected_revisions()[2], ("--revision", "scored")
    info = as_json("info", path, *given)
    assert (info["revision"], info["num_elements"]) == (3, len(elements))
    assert as_json("head", path, *given)[0]["score"] == 0.25
    assert [json.loads(line)["id"] for line in run("cat", path, *given).splitlines()] == [e["id"] for e in elements]
    assert as_json("verify", path, *given)["num_elements"] == len(elements)
    assert as_json("export", path, path.with_name("a.jsonl"), *given) == {"num_elements": len(elements)}
    for command in ("convert", "recover"):
        run(command, path, path.with_name(command), *given, "-m", "Copy")
        assert_same(sio.open(path.with_name(command)), elements)
        assert sio.history(path.with_name(command))[0].message == "Copy"


def test_the_sizes_of_fields_go_by_their_present_names(path):
    write_revisions(path)
    sizes = {field["name"]: field["stored_bytes"] for field in as_json("info", path)["field_sizes"]["fields"]}
    before = {f["name"]: f["stored_bytes"] for f in as_json("info", path, "--revision", 3)["field_sizes"]["fields"]}
    assert sizes["key"] > before["id"] and sizes["score"] >= before["score"] and 0 < sizes["text"] < before["text"]
