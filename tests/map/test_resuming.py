"""A resumed job does only what is left, and never mixes two sources or two functions."""

import io
import json
import os
import sys
from types import SimpleNamespace

import pytest

import snapshot_io as sio
from snapshot_io._interchange import importing
from snapshot_io._ops import job
from snapshot_io._ops.fingerprint import fingerprint
from snapshot_io._write.run import Run
from tests.interchange.lines import as_text, numbered, saved, text_of
from tests.support import tfrecords
from tests.support.elements import assert_same, flip, ids
from tests.support.optional import need
from tests.support.preemption import Preempted, stop_after


def scaled(factor, log):
    def scale(element):
        with open(log, "a") as file:
            print(element["id"], file=file)
        return {"id": element["id"] * factor}

    return scale


def calls_in(log):
    calls = list(map(int, log.read_text().split()))
    log.write_text("")
    return calls


def interrupt(call, count, *arguments, mode="resume", **options):
    """In any other mode, only a process that is killed leaves its files."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Preempted):
        patch.setattr(Run, "abandon", lambda run: run._commit.release())
        call(*arguments, mode=mode, progress=stop_after(count), **options)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.mark.parametrize(
    ("mode", "is_file"), [("resume", True), ("create", False), ("overwrite", True), ("append", False)]
)
def test_finished_parts_are_kept(tmp_path, path, log, elsewhere, small_sections, monkeypatch, mode, is_file):
    monkeypatch.setattr(job, "_JOINED_PARTS", 4)
    before = numbered(-3, 0) if mode in ("append", "overwrite") else []
    if before:
        sio.write(path, before)
    source = saved(tmp_path / "in.jsonl", numbered(0, 100)) if is_file else sio.write(tmp_path / "a", numbered(0, 100))
    interrupt(sio.map, 30, source, path, scaled(2, log), mode=mode, processes=3)
    interrupt(sio.map, 70, source, path, scaled(2, log), processes=1)
    assert any('mode="resume"' in leftover.kind for leftover in sio.prune(path))
    for _ in range(2):
        snap = sio.map(source, path, scaled(2, log), mode="resume", processes=2)
        assert ids(snap) == ids(before if mode == "append" else []) + list(range(0, 200, 2))
    assert sorted(calls_in(log)) == list(range(100))
    assert sio.verify(path).ok and sio.prune(path) == [] and not list(path.rglob("*.receipt"))


def test_a_part_whose_files_are_damaged_or_missing_is_done_again(tmp_path, path, log):
    source = sio.write(tmp_path / "a", numbered(0, 100))
    interrupt(sio.map, 60, source, path, scaled(1, log), processes=1)
    receipts = sorted(path.rglob("*.receipt"))
    flip(receipts[0], 11)
    receipts[1].write_bytes(b"")
    next(path.rglob("*.snapshot")).unlink()
    assert ids(sio.map(source, path, scaled(1, log), mode="resume", processes=1)) == list(range(100))
    assert len(calls_in(log)) > 100 and sio.prune(path) == []


@pytest.mark.parametrize("is_finished", [False, True])
def test_any_change_is_refused(tmp_path, path, log, is_finished):
    file, function = saved(tmp_path / "in.jsonl", numbered(0, 40)), scaled(2, log)

    def resume(source=file, function=function, **options):
        return sio.map(source, path, function, mode="resume", processes=1, **options)

    resume() if is_finished else interrupt(sio.map, 20, file, path, function, processes=1)
    for words, changes in [
        ("function", {"function": lambda element: element}),
        ("a value that it uses" if is_finished else "`factor` changed", {"function": scaled(3, log)}),
        ("batch_size", {"batch_size": 4, "keep_parts": True}),
        ("hints", {"hints": {"id": sio.TensorSpec((), "int8")}}),
        ("the source", {"source": saved(tmp_path / "other.jsonl", numbered(0, 40)), "keep_parts": True}),
    ]:
        with pytest.raises(sio.SnapshotExistsError, match=words):
            resume(**changes)
    for other in (lambda: sio.write(path, [1], mode="resume"), lambda: sio.convert(file, path, mode="resume")):
        with pytest.raises((sio.SnapshotExistsError, sio.SpecError)):
            other()
    os.utime(file, (1, 1))
    with pytest.raises(sio.SnapshotExistsError, match=r"source file's.*keep_parts=True"):
        resume()
    assert ids(resume(function=lambda e: function(e), keep_parts=True)) == list(range(0, 80, 2))
    assert sorted(calls_in(log)) == list(range(40))


def test_a_finished_job_gives_the_latest_revision(tmp_path, path, log):
    source = sio.write(tmp_path / "a", numbered(0, 5))
    sio.revise(path, sio.map(source, path, scaled(1, log), mode="resume", processes=1)[1:])
    interrupt(sio.write, 1, path, numbered(5, 9), mode="append")
    assert ids(sio.map(source, path, scaled(1, log), mode="resume", processes=1)) == [1, 2, 3, 4]


def test_a_snapshot_as_the_source_may_be_committed_again_but_not_changed(tmp_path, path, log):
    def source():
        return sio.write(tmp_path / "a", numbered(0, 40), mode="resume")

    def resume(view):
        return sio.map(view, path, scaled(1, log), mode="resume", processes=1)

    interrupt(sio.map, 20, source(), path, scaled(1, log), processes=1)
    assert ids(resume(source())) == calls_in(log) == list(range(40))
    snap = source()
    other_ids = sio.zip(snap.rename({"id": "old"}), sio.write(tmp_path / "b", numbered(1, 41))).select("id")
    for other in (snap.shuffle(0), snap[1:], sio.revise(tmp_path / "a", other_ids)):
        with pytest.raises(sio.SnapshotExistsError, match="source"):
            resume(other)


def test_another_write_is_not_resumed(tmp_path, path):
    source = sio.write(tmp_path / "a", numbered(0, 50))
    interrupt(sio.convert, 20, source, path, shard_bytes=1, block_bytes=32, threads=1)
    with pytest.raises(sio.SnapshotExistsError, match="not written by this map"):
        sio.map(source, path, dict, mode="resume", processes=1)


def test_a_pipe_is_known_by_its_content(path, log, monkeypatch):
    def pipe(elements):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(text_of(elements).encode())))
        return "-"

    interrupt(sio.map, 20, pipe(numbered(0, 40)), path, scaled(1, log), processes=1)
    with pytest.raises(sio.SnapshotExistsError, match="content"):
        sio.map(pipe(numbered(1, 41)), path, scaled(1, log), mode="resume", processes=1)
    assert ids(sio.map(pipe(numbered(0, 40)), path, scaled(1, log), mode="resume", processes=1)) == calls_in(log)


def test_what_the_function_itself_changes_is_no_change(tmp_path, path):
    source, calls, model = sio.write(tmp_path / "a", numbered(0, 40)), [], None

    def function(element):
        nonlocal model
        model = model or "loaded"
        calls.append(int(element["id"]))
        return element

    interrupt(sio.map, 20, source, path, function, processes=1)
    assert ids(sio.map(source, path, function, mode="resume", processes=1)) == calls == list(range(40))


SCRIPT = """
import argparse, dataclasses, functools, re, threading, numpy as np
args, unused = argparse.Namespace(length=8, processes=2), 1
WORDS, PATTERN, TABLE, LOCK = {"a", "b", "c"}, re.compile("x+"), np.arange(5), threading.Lock()

@dataclasses.dataclass
class Model:
    weight: float
    def predict(self, x):
        return x * self.weight

@functools.cache
def load(name="small"):
    return Model(0.5)

def helper(x):
    return helper(x - 1) if x else PATTERN.match("y")

def function(x):
    with LOCK:  # A comment.
        return [load().predict(x) + helper(x) + TABLE[:args.length] for word in WORDS]
"""


def fingerprint_of(script, name="function"):
    names = {"__name__": "__main__"}
    exec(script, names)
    return fingerprint(eval(name, names))


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("# A comment.", "\n\n", None),
        ("processes=2", "processes=4", None),
        ("), 1", "), 2", None),
        ('"a", "b", "c"', '"c", "b", "a"', None),
        ("+ helper(x)", "- helper(x)", "the function's code"),
        ("length=8", "length=9", "`args`"),
        ('"c"}', '"d"}', "`WORDS`"),
        ("x+", "x*", "`helper`"),
        ("x - 1", "x - 2", "`helper`"),
        ("arange(5)", "arange(1, 6)", "`TABLE`"),
        ('"small"', '"large"', "`load`"),
        ("x * self", "x / self", "`load`"),
    ],
)
def test_fingerprints(old, new, changed):
    assert old in SCRIPT
    before, after = fingerprint_of(SCRIPT), fingerprint_of(SCRIPT.replace(old, new))
    assert [name for name in before if before[name] != after[name]] == ([changed] if changed else [])


def test_fingerprints_of_other_callables():
    names = [
        "Model(1).predict",
        "Model(2).predict",
        "functools.partial(helper, 1)",
        "functools.partial(helper, 2)",
        "len",
    ]
    first, second = ([str(fingerprint_of(SCRIPT, name)) for name in names] for _ in range(2))
    assert first == second and len(set(first)) == len(names)


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1)])
@pytest.mark.slow
def test_an_import_goes_on_with_any_processes(tmp_path, path, elsewhere, small_sections, monkeypatch, first, second):
    monkeypatch.delattr(importing, "_compare")
    sio.write(path, numbered(-2, 0))
    monkeypatch.setattr(job, "_MOST_IMPORTED_BYTES", 0)
    file, reports = saved(tmp_path / "in.jsonl", numbered(0, 500)), []
    interrupt(sio.convert, 50, file, path, mode="append", processes=first, block_bytes=128, shard_bytes=1)
    interrupt(sio.convert, 250, file, path, processes=second)
    snap = sio.convert(file, path, mode="resume", processes=first, progress=reports.append)
    assert ids(snap) == list(range(-2, 500)) and reports[0] > 250 and sio.prune(path) == []


@pytest.mark.parametrize("lost", ["*/00000000.shard/00000001.snapshot", "*/*.receipt"])
def test_a_shared_import_does_again_what_is_lost(tmp_path, path, elsewhere, small_sections, lost):
    file = saved(tmp_path / "in.jsonl", numbered(0, 200))
    interrupt(sio.convert, 50, file, path, block_bytes=128, shard_bytes=1, threads=1)
    interrupt(sio.convert, 70, file, path, processes=2, shard_bytes=10**6)
    next(one for one in path.glob(lost) if one.suffix != ".receipt" or b"[[0, 0]," in one.read_bytes()).unlink()
    assert ids(sio.convert(file, path, mode="resume")) == list(range(200))


@pytest.mark.parametrize(
    ("end", "encoding"), [("\r", "utf-8"), ("\r\n", "utf-16"), ("\n", "utf-8-sig"), ("\n" + " " * 700, "utf-8")]
)
def test_a_file_is_divided_however_it_was_saved(tmp_path, path, elsewhere, small_sections, end, encoding):
    elements = [{"id": i, "text": "é\u2028" * i} for i in range(30)]
    lines = [json.dumps(element, ensure_ascii=False) for element in elements]
    (file := tmp_path / "in.jsonl").write_bytes(end.join(lines).encode(encoding))
    assert list(sio.convert(file, path, processes=2)) == elements


def test_a_shared_import_goes_on_after_a_repair_and_refuses_another_source(tmp_path, path, elsewhere, small_sections):
    file, reports = tmp_path / "in.jsonl", []
    file.write_text(text_of(numbered(0, 150)) + "oops\n" + text_of(numbered(150, 200)))
    with pytest.raises(sio.CorruptSnapshotError, match="line 151"):
        sio.convert(file, path, mode="resume", processes=2)
    with pytest.raises(sio.SnapshotExistsError, match="can't be resumed from this source"):
        sio.convert(saved(file, numbered(1, 200)), path, mode="resume", processes=2)
    file.write_text("\n" * 77 + text_of(numbered(0, 200)))
    snap = sio.convert(file, path, mode="resume", processes=2, progress=reports.append)
    assert ids(snap) == list(range(200)) and reports[0] > 120 and sio.prune(path) == []


@pytest.mark.parametrize(
    ("early", "late"), [(1, "a"), (True, 1), (1, True), (1, [1]), ([1], [[1]]), (1, 0.5), (1, 2**70), ({}, None)]
)
@pytest.mark.slow
def test_a_shared_import_finds_the_json_fields_of_one_process(tmp_path, elsewhere, small_sections, early, late):
    for name, rows in [("near", (0, 150)), ("apart", (100, 150))]:
        elements = numbered(0, 200)
        elements[rows[0]]["x"], elements[rows[1]]["x"] = early, late
        if early == {}:
            elements = [{"id": i, "x": {f"key{i}": 1}} for i in range(200)]
        file, path = saved(tmp_path / f"{name}.jsonl", elements), tmp_path / name
        expected = sio.convert(file, tmp_path / f"{name}.expected")
        interrupt(sio.convert, 190, file, path, processes=2)
        snap = sio.convert(file, path, mode="resume", processes=2)
        assert repr(snap.spec) == repr(expected.spec) and as_text(snap) == as_text(expected)


@pytest.mark.parametrize("kind", ["parquet", "tfrecord", "objects", "files"])
def test_a_shared_import_of_other_formats(tmp_path, path, elsewhere, small_sections, kind):
    (folder := tmp_path / "in").mkdir()
    if kind == "parquet":
        pa = need("pyarrow")
        table = pa.table({"id": range(200), "kind": pa.array(["a", "b"] * 100).dictionary_encode()})
        need("pyarrow.parquet").write_table(table, folder / "a.parquet", row_group_size=30)
    for n in range(4 * (kind != "parquet")):
        if kind == "tfrecord":
            examples = [tfrecords.example(id=tfrecords.ints(*[i] * (1 + (n == 3)))) for i in range(30)]
            tfrecords.saved(folder / f"{n}.tfrecord", examples)
        elif kind == "objects":
            (folder / f"{n}.json").write_text(f'{{"page": {n}, "data": {as_text(numbered(n, 40))}}}')
        else:
            for i in range(130):
                (folder / f"{n}-{i}.bin").write_bytes(b"%d" % i)
    options = {"source_format": "files"} if kind == "files" else {}
    snap, expected = sio.convert(folder, path, processes=2, **options), sio.convert(folder, tmp_path / "b", **options)
    assert_same(snap, expected)
    assert snap.spec == expected.spec and snap.info.num_shards == 1 and len(elsewhere.sent) > 2
    if kind == "parquet":
        assert snap.to_arrow().schema == expected.to_arrow().schema


def test_a_small_import_starts_no_processes(tmp_path, path, elsewhere):
    assert len(sio.convert(saved(tmp_path / "in.jsonl", numbered(0, 9)), path, processes=4)) == 9 and not elsewhere.sent
