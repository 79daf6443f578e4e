"""What `map` stores, which is the same however it is run, and what it says when it fails."""

import io
import itertools
import random
import sys
import tarfile
import threading
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
import zstandard

import snapshot_io as sio
from snapshot_io._ops import job, tasks
from snapshot_io._write import parts
from tests.interchange.lines import as_text, numbered, saved, text_of
from tests.support import tfrecords
from tests.support.elements import assert_same, ids, noise, records, shard_files
from tests.support.optional import need
from tests.support.record_strategies import random_records
from tests.support.untidy import HINTS, untidy, untidy_as_read
from tests.support.varied import prose


def same(element):
    return element


def mapped_each_way(ways, source, path, function, **options):
    """The one result of all."""
    first, *others = (sio.map(source, f"{path}{n}", function, **way, **options) for n, way in enumerate(ways))
    for other in others:
        assert repr(other.spec) == repr(first.spec)
        assert_same(other, first)
    assert [sio.prune(f"{path}{n}") for n in range(len(ways))] == [[]] * len(ways)
    return first


def test_elements_are_changed_left_out_and_split(tmp_path, path, ways):
    def repeat(element):
        for _ in range(element["id"] % 3 if element["id"] > 20 else 0):
            yield {"id": element["id"], "n": len(element["seq"])}

    source = sio.write(tmp_path / "a", records(50), metadata={"k": 1}, level=5)
    snap = mapped_each_way(ways, source, path, repeat, metadata={"l": 2})
    assert list(snap) == [{"id": i, "n": i % 5} for i in range(21, 50) for _ in range(i % 3)]
    assert (snap.metadata, snap.info.num_shards) == ({"k": 1, "l": 2}, 1)
    assert sio.verify(f"{path}0").ok and len(shard_files(tmp_path / "data.snap0")) == 1


def test_batches_are_the_source_s_own(tmp_path, path, ways):
    def describe(batch):
        yield {"first": batch["id"][:1], "size": [len(batch["id"])], "kind": [type(batch["seq"]).__name__]}
        yield {"first": [], "size": [], "kind": []}

    source = sio.write(tmp_path / "a", records(45), block_bytes=300).shuffle(0)
    expected = [{"first": b["id"][0], "size": len(b["id"]), "kind": "VarLen"} for b in source.batches(7)]
    assert list(mapped_each_way(ways, source, path, describe, batch_size=7)) == expected


@pytest.mark.slow
def test_specs_widen_across_parts_and_json_stays_json(tmp_path, path, ways):
    elements, numbers = untidy(), sio.write(tmp_path / "numbers", range(40))
    snap = mapped_each_way(ways[1:], numbers, path, lambda i: elements[i], hints=HINTS)
    assert_same(snap, untidy_as_read())
    assert repr(snap.spec) == repr(sio.write(tmp_path / "written", elements, hints=HINTS).spec)
    assert_same(sio.map(snap[22:28], tmp_path / "b", same, processes=1), snap[22:28])
    assert_same(sio.map(snap, tmp_path / "c", same, batch_size=15, processes=2), snap)
    assert list(sio.map(snap, tmp_path / "d", lambda e: {"id": e["id"]}, processes=1).spec) == ["id"]


@pytest.mark.slow
@pytest.mark.parametrize("widen", [True, False])
def test_random_records_are_stored_or_refused_as_write_does(tmp_path, elsewhere, widen):
    for seed in range(15):
        elements = random_records(random.Random(seed))
        numbers = sio.write(tmp_path / f"numbers{seed}", range(len(elements)))

        def pick(i, elements=elements):
            yield elements[i]

        try:
            expected = sio.write(tmp_path / f"written{seed}", elements, widen=widen)
        except sio.SpecError as error:
            with pytest.raises(sio.SpecError, match=rf"for element {error.args[0].refusal.element}\b"):
                sio.map(numbers, tmp_path / f"mapped{seed}", pick, processes=3, widen=widen)
        else:
            snap = sio.map(numbers, tmp_path / f"mapped{seed}", pick, processes=3, widen=widen)
            assert snap.spec == expected.spec
            assert_same(snap, expected)


def make_source(kind, folder, monkeypatch):
    """With the elements {"id": i}, and perhaps more fields."""
    folder.mkdir()
    elements = numbered(0, 120)
    if kind == "lines":
        (folder / "a.jsonl").write_bytes(
            b"\xef\xbb\xbf" + text_of(elements).replace("\n", "\r\n\r\n").encode().rstrip()
        )
    elif kind == "many":
        for start in range(0, 120, 15):
            saved(folder / f"year={start}" / "a.jsonl", elements[start : start + 15])
    elif kind == "zstd":
        (folder / "a.jsonl.zst").write_bytes(zstandard.compress(text_of(elements).encode()))
    elif kind == "pipe":
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(text_of(elements).encode())))
        return "-"
    elif kind == "parquet":
        table = need("pyarrow").Table.from_pylist(elements)
        need("pyarrow.parquet").write_table(table, folder / "a.parquet", row_group_size=25)
    elif kind == "tfrecord":
        for start in (0, 40, 80):
            examples = [tfrecords.example(id=tfrecords.ints(i)) for i in range(start, start + 40)]
            tfrecords.saved(folder / f"{start}.tfrecord", examples)
    elif kind == "tar":
        with tarfile.open(folder / "a.tar", "w") as tar:
            for i in range(120):
                info = tarfile.TarInfo(f"{i}.id")
                info.size = 3
                tar.addfile(info, io.BytesIO(b"%03d" % i))
    return folder


@pytest.mark.parametrize("kind", ["lines", "many", "zstd", "pipe", "parquet", "tfrecord", "tar"])
def test_files_give_the_same_elements_and_batches_to_any_workers(tmp_path, ways, small_sections, monkeypatch, kind):
    def with_size(batch):
        return batch | {"size": np.full(len(batch["id"]), len(batch["id"]))}

    expected, sizes = sio.convert(make_source(kind, tmp_path / "in", monkeypatch), tmp_path / "expected"), []
    for n, way in enumerate(ways[:2]):
        source = make_source(kind, tmp_path / f"in{n}", monkeypatch)
        assert_same(sio.map(source, tmp_path / f"elements{n}", same, **way), expected)
        source = make_source(kind, tmp_path / f"again{n}", monkeypatch)
        snap = sio.map(source, tmp_path / f"batches{n}", with_size, batch_size=7, **way)
        assert_same(snap.select(*expected.spec), expected)
        sizes.append(snap.to_numpy()["size"].tolist())
    assert sizes[0] == sizes[1] and max(sizes[0]) == 7


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zstd", "parquet"])
def test_tasks_that_run_out_of_time_leave_the_rest_to_others(tmp_path, path, ways, small_sections, monkeypatch, kind):
    monkeypatch.setattr(tasks, "time", SimpleNamespace(monotonic=itertools.count(0, 0.1).__next__))
    monkeypatch.setattr(tasks, "_WORK_FOR_SKIPPING", 0)
    source = make_source(kind, tmp_path / "in", monkeypatch)
    assert ids(mapped_each_way(ways[:2], source, path, same)) == list(range(120))


def test_workers_read_a_divided_file_for_themselves(tmp_path, path, elsewhere, monkeypatch):
    monkeypatch.setattr("snapshot_io._ops.map.SECTION_BYTES", 20_000)
    file = saved(tmp_path / "in.jsonl", ({"id": i, "text": f"{i:01000}"} for i in range(1000)))
    assert ids(sio.map(file, path, same, processes=2)) == list(range(1000))
    assert sum(elsewhere.sent) < file.stat().st_size / 10


@pytest.mark.parametrize("batch_size", [None, 7])
def test_untidy_json_passes_through(tmp_path, path, ways, small_sections, batch_size):
    elements = [{"id": i, "x": i if i < 40 else [{"a": i}, "b"][i % 2]} for i in range(50)]
    snap = mapped_each_way(ways[:2], saved(tmp_path / "in.jsonl", elements), path, same, batch_size=batch_size)
    assert as_text(snap) == as_text(elements)


def test_views_several_sources_and_no_results(tmp_path, path, ways):
    a, b = sio.write(tmp_path / "a", numbered(0, 9)), sio.write(tmp_path / "b", numbered(9, 20), format="tensorflow")
    assert ids(mapped_each_way(ways, [a[::-1], a[:0], tmp_path / "b"], path, same)) == [*ids(a)[::-1], *ids(b)]
    assert len(sio.map(a, tmp_path / "c", lambda e: (x for x in ()), processes=2)) == 0
    assert len(sio.map(a[:0], tmp_path / "d", same)) == 0


def test_the_tensorflow_format(tmp_path, path, ways):
    source = sio.write(tmp_path / "a", records(20))
    snap = mapped_each_way(ways[:2], source, path, same, format="tensorflow", compression="gzip", num_shards=3)
    assert_same(snap, source)
    assert (snap.info.format, len(shard_files(tmp_path / "data.snap0"))) == ("tensorflow", 3)


def test_the_target_as_its_own_source(path, elsewhere):
    sio.write(path, numbered(0, 10))
    assert ids(sio.map(path, path, lambda e: {"id": e["id"] + 10}, mode="append", processes=2)) == list(range(20))
    assert ids(sio.map(path, path, lambda e: {"id": -e["id"]}, mode="overwrite", processes=2)) == list(
        range(0, -20, -1)
    )
    assert len(shard_files(path)) == 1
    with pytest.raises(ZeroDivisionError):
        sio.map(path, path, lambda e: {"id": 1 // int(e["id"] + 15)}, mode="overwrite", processes=2)
    assert len(sio.open(path)) == 20 and sio.prune(path) == []


@pytest.mark.slow
def test_shards_are_few_and_shuffles_alike(tmp_path, elsewhere, monkeypatch):
    monkeypatch.setattr(job, "_JOINED_PARTS", 5)
    source, orders = sio.write(tmp_path / "a", noise(1000)), []
    for processes in (1, 4):
        snap = sio.map(
            source, tmp_path / f"{processes}", same, processes=processes, shard_bytes=100_000, block_bytes=4000
        )
        assert ids(snap) == list(range(1000)) and 10 <= snap.info.num_shards <= 14
        orders.append(ids(snap.shuffle(0, segment_bytes=100_000)))
    assert orders[0] == orders[1]


def test_blocks_are_copied_with_their_dictionaries(tmp_path, path, monkeypatch):
    monkeypatch.setattr(parts, "_FEWEST_COPIED_BLOCKS", 0)
    texts = prose(3000)
    snap = sio.map(sio.write(tmp_path / "a", range(3)), path, lambda i: (f"{i} {t}" for t in texts), processes=1)
    assert list(snap) == [f"{i} {text}" for i in range(3) for text in texts]
    assert snap.info.num_shards == 1 and sio.verify(path).ok


class Picky(Exception):
    def __init__(self, code, lock):
        super().__init__(f"code {code}")
        self.code, self.lock = code, lock


@pytest.mark.parametrize(
    "make", [lambda: ValueError("bad"), lambda: KeyError("k"), lambda: Picky(3, threading.Lock()), StopIteration]
)
def test_an_exception_keeps_its_class_and_traceback(tmp_path, path, ways, make):
    def fragile(element):
        if element["id"] == 17:
            raise make()
        return element

    source = sio.write(tmp_path / "a", numbered(0, 30))
    for way in ways:
        with pytest.raises(type(make())) as raised:
            sio.map(source, path, fragile, **way)
        shown = "".join(traceback.format_exception(raised.value))
        assert "given element 17." in shown and "raise make()" in shown and str(make()) in str(raised.value)
        assert getattr(raised.value, "code", 3) == 3 and not path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "bad", "place"),
    [
        ("lines", 70, "a.jsonl, line 141"),
        ("pipe", 70, "standard input, line 71"),
        ("parquet", 70, "a.parquet, row 70"),
    ],
)
def test_errors_name_the_file_and_line(tmp_path, path, ways, small_sections, monkeypatch, kind, bad, place):
    for n, way in enumerate(ways[:2]):
        with pytest.raises(ZeroDivisionError, match=f"{place}\\."):
            sio.map(make_source(kind, tmp_path / f"a{n}", monkeypatch), path, lambda e: 1 // int(e["id"] - bad), **way)
        with pytest.raises(sio.SpecError, match=f"result for .*{place}, field 'x'"):
            source = make_source(kind, tmp_path / f"b{n}", monkeypatch)
            sio.map(source, path, lambda e: {"x": 1 if e["id"] < bad else "a"}, **way)


def test_bad_arguments_and_results(tmp_path, path):
    source = sio.write(tmp_path / "a", numbered(0, 5))
    lock = threading.Lock()
    for function, options, error, words in [
        (None, {}, TypeError, "must be a function"),
        (same, {"batch_size": 0}, ValueError, "at least 1"),
        (same, {"processes": 0}, ValueError, "at least 1"),
        (same, {"executor": 4}, TypeError, "get_executor"),
        (same, {"num_proc": 4}, TypeError, "processes"),
        (lambda e: None, {"processes": 1}, TypeError, "returned None.*\n.*element 0"),
        (lambda e: lock and e, {"processes": 2}, TypeError, "can't be sent.*lock.*processes=1"),
        (lambda b: {"a": [1], "b": [1, 2]}, {"processes": 1, "batch_size": 2}, sio.SpecError, "batch that starts at"),
    ]:
        with pytest.raises(error, match=words):
            sio.map(source, path, function, **options)
        assert not path.exists()


def test_progress(tmp_path, path, ways, capsys):
    file, reports = saved(tmp_path / "in.jsonl", numbered(100, 300)), []
    sio.map(file, path, lambda e: (x for x in [e, e]), progress=reports.append, processes=2)
    assert reports == sorted(set(reports)) and len(reports) > 4 and reports[-1] == 200
    sio.map(file, path, same, progress=True, processes=2, mode="overwrite")
    assert "200/200" in capsys.readouterr().err


def test_memory_stays_in_the_caller(tmp_path):
    need("fsspec")
    source = sio.write(f"memory://{tmp_path}/a", numbered(0, 5))
    assert ids(sio.map(sio.map(source, tmp_path / "b", same), f"memory://{tmp_path}/c", same)) == list(range(5))
