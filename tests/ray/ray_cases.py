"""Run by test_ray.py."""

import datetime
import os
import pickle
import signal
from decimal import Decimal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import ray

import snapshot_io as sio
from snapshot_io.ray import read_snapshot, write_snapshot
from tests.support.docstrings import faults_in, run_example, with_examples
from tests.support.elements import assert_same, flip, ids, noise, records, shard_files
from tests.support.every_kind import EVERY_KIND, HINTS
from tests.support.loopback import has_only_loopback
from tests.support.pages import run_page
from tests.support.plain import plain
from tests.support.revised import expected_revisions, write_revisions
from tests.support.web import Reply

ARROW_TYPES = {
    "count": pa.int16(),
    "caption": pa.large_string(),
    "chat": pa.large_list(pa.struct({"role": pa.large_string(), "score": pa.float64()})),
    "args": pa.json_(pa.large_string()),
    "price": pa.decimal128(6, 3),
    "key": pa.uuid(),
    "day": pa.date32(),
    "at": pa.timestamp("us", "UTC"),
    "took": pa.duration("us"),
    "boxes": pa.large_list(pa.list_(pa.float32(), 4)),
}


@pytest.fixture(scope="module", autouse=True)
def cluster(s3_server):
    assert has_only_loopback()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    context = ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**28)
    os.environ["RAY_ADDRESS"] = context.address_info["address"]
    ray.data.DataContext.get_current().enable_progress_bars = False
    yield
    ray.shutdown()


def test_there_and_back(path, format):
    elements = [e | {"text": str(i), "grid": np.ones((i % 3 + 1, 2), np.float32)} for i, e in enumerate(records(300))]
    sio.write(path, elements, format=format, block_bytes=1000)
    dataset = read_snapshot(path, override_num_blocks=4)
    assert (dataset.count(), dataset.materialize().num_blocks()) == (300, 4)
    assert_same(write_snapshot(dataset, path.with_name("copy")), elements)


def test_a_revised_snapshot(path):
    rows = read_snapshot(write_revisions(path), columns=["key", "score"]).take_all()
    assert sorted(row["key"] for row in rows) == [element["key"] for element in expected_revisions()[-1]]


def test_views_of_several_snapshots(path):
    snap = sio.write(path, records(40), block_bytes=1000)
    mixed = sio.mix([snap.split([0.5, 0.5])[0], sio.concat([snap[[3, 1]], snap])], [1, 2], length=90)
    view = sio.zip(mixed.pack("seq", 4)[:30], mixed.select("id")[:30])
    assert_same(write_snapshot(read_snapshot(view, override_num_blocks=3), path.with_name("copy")), view)


def test_other_structures_and_dtypes(path):
    sio.write(path, [({"b": ml_dtypes.bfloat16(1.5)}, ["a", "b"], sio.Ragged([1, 2], [0, 0, 2]))])
    (row,) = read_snapshot(path).take_all()
    assert (row["0/b"], list(row["1"]), [list(r) for r in row["2"]]) == (1.5, ["a", "b"], [[], [1, 2]])


def test_columns_are_pushed_down(path):
    sio.write(path, noise(100))
    flip(shard_files(path)[0], 50_000)
    for dataset in (read_snapshot(path, columns=["id"]), read_snapshot(path).select_columns(["id"])):
        assert sorted(ids(dataset.take_all())) == list(range(100))
    with pytest.raises(Exception, match="damaged"):
        read_snapshot(path).take_all()


def test_a_worker_killed_in_the_middle_of_a_write(path, tmp_path, monkeypatch):
    marker = tmp_path / "killed"

    class Dying(sio.ray._SnapshotDatasink):
        def write(self, blocks, ctx):
            def then_die():
                yield from blocks
                if ctx.task_idx == 2 and not marker.exists():
                    marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

            return super().write(then_die(), ctx)

    monkeypatch.setattr(sio.ray, "_SnapshotDatasink", Dying)
    snap = write_snapshot(ray.data.range(4000, override_num_blocks=4), path, block_bytes=800, shard_bytes=1000)
    assert marker.exists()
    assert ids(snap) == list(range(4000))
    assert len(shard_files(path)) == snap.info.num_shards


def test_what_is_refused_is_named_and_nothing_is_published(path):
    with pytest.raises(Exception, match=r"'at'.*time of day"):
        write_snapshot(ray.data.from_arrow(pa.table({"at": [datetime.time(12)]})), path)
    assert not path.exists()


def test_every_kind_goes_there_and_back(path):
    snap = sio.write(path, EVERY_KIND, hints=HINTS, block_bytes=1)
    dataset = read_snapshot(path, override_num_blocks=len(snap)).materialize()
    for number, moved in enumerate([dataset, dataset.repartition(1)]):
        copy = write_snapshot(moved, path.with_name(f"copy{number}"))
        in_order = sorted(map(plain, copy), key=lambda element: element["id"])
        assert in_order == plain(list(snap))
        assert copy.spec == snap.spec


def test_the_new_kinds_have_arrows_own_types(path):
    sio.write(path, EVERY_KIND, hints=HINTS)
    dataset = read_snapshot(path, override_num_blocks=1)
    schema = dataset.schema().base_schema
    assert {name: schema.field(name).type for name in ARROW_TYPES} == ARROW_TYPES
    assert [row["chat"] for row in dataset.take_all()] == [element["chat"] for element in EVERY_KIND]


def test_only_a_field_that_is_always_none(path):
    sio.write(path, [{"id": 1, "v": None}] * 2)
    assert read_snapshot(path, columns=["v"]).take_all() == [{"v": None}] * 2


def test_blocks_whose_types_differ(path):
    blocks = [
        [{"n": None, "chat": [], "price": None, "meta": None}],
        [{"n": 2**53 + 1, "chat": [{"role": None}], "price": Decimal("1.5"), "meta": {"a": 1}}],
        [{"n": 1, "chat": [{"role": "user"}], "price": Decimal("100.125"), "meta": {"a": None}}],
    ]
    for number, ordered in enumerate([blocks, blocks[::-1]]):
        dataset = ray.data.from_arrow(list(map(pa.Table.from_pylist, ordered)))
        snap = write_snapshot(dataset, path / str(number))
        assert plain(list(snap)) == [row for block in ordered for row in block]


def test_complex_and_sparse_fields_and_varying_ranks_go_there_and_back(path):
    sparse = sio.Sparse([[0, 1], [2, 0]], np.array([1.5, 2], np.float32), [3, 2])
    elements = [
        {"z": np.complex64(1 + 2j), "wave": np.full((2, 2), 1j), "nested": [{"z": 1j}], "s": sparse, "rank": 1},
        {"z": np.complex64(-1j), "wave": np.full((2, 2), 2 + 0j), "nested": [], "s": None, "rank": [1, 2]},
    ]
    snap = sio.write(path, elements)
    dataset = read_snapshot(path, override_num_blocks=1).materialize()
    row = dataset.take_all()[0]
    assert row["z"] == {"real": 1, "imag": 2}
    assert row["s"] == {"indices": [[0, 1], [2, 0]], "values": [1.5, 2], "dense_shape": [3, 2]}
    assert row["rank"] == {"shape": [], "values": [1]}
    copy = write_snapshot(dataset, path.with_name("copy"))
    assert copy.spec == snap.spec
    assert_same(copy, snap)


def test_arrays_of_numbers_reach_map_batches_as_arrays(path):
    sio.write(path, [{"image": np.full((2, 3), n, np.uint8), "seq": np.arange(n + 1)} for n in range(2)])
    (batch,) = read_snapshot(path, override_num_blocks=1).map_batches(lambda batch: batch).iter_batches()
    assert (batch["image"].shape, batch["image"].dtype) == ((2, 2, 3), np.uint8)
    assert [seq.tolist() for seq in batch["seq"]] == [[0], [0, 1]]


@pytest.mark.parametrize(
    "values", [[Decimal("NaN")], [Decimal("1E+80")], [np.datetime64(1, "ps")], ["\udc80"]], ids=str
)
def test_a_field_that_arrow_cannot_hold_is_named(path, values):
    sio.write(path, [{"v": value} for value in values])
    with pytest.raises(Exception, match="no type for field 'v'"):
        read_snapshot(path).take_all()


def test_workers_get_the_secrets_and_a_checkpoint_does_not(web, path):
    @ray.remote
    def count(snap, saved):
        return len(list(snap)), len(list(pickle.loads(saved))), len(list(enclosed)), snap

    sio.write(path, records(9))
    web.tamper = lambda request, reply: reply if request.headers.get("Key") == "sesame" else Reply(403)
    url, options = f"{web.url}/{path.name}", {"headers": {"Key": "sesame"}}
    enclosed = sio.open(url, storage_options=options)
    saved = ray.cloudpickle.dumps(enclosed)
    assert b"sesame" not in saved
    *counts, returned = ray.get(count.remote(ray.put(enclosed), saved))
    assert [*counts, len(list(returned))] == [9] * 4
    assert sorted(ids(read_snapshot(url, storage_options=options).take_all())) == list(range(9))


def test_workers_write_with_the_secrets(ftp):
    assert ids(write_snapshot(ray.data.range(9), f"{ftp.url}/a")) == list(range(9))


def test_the_page_on_remote_storage_and_ray(tmp_path):
    assert run_page("docs/remote.md", tmp_path)


def test_everything_public_explains_itself_and_its_parameters():
    assert faults_in(sio.ray) == []


@pytest.mark.parametrize("name", with_examples(sio.ray))
def test_example(name, tmp_path):
    run_example(sio.ray, name, tmp_path, ray=ray, read_snapshot=read_snapshot, write_snapshot=write_snapshot)
