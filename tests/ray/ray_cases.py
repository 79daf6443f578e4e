"""Run by test_ray.py."""

import os
import signal

import ml_dtypes
import numpy as np
import pytest
import ray

import snapshot_io as sio
from snapshot_io.ray import read_snapshot, write_snapshot
from tests.support.docstrings import faults_in, run_example, with_examples
from tests.support.elements import assert_same, flip, ids, noise, records, shard_files
from tests.support.loopback import has_only_loopback
from tests.support.pages import run_page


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
    from snapshot_io.ray import _writing

    marker = tmp_path / "killed"

    class Dying(_writing._SnapshotDatasink):
        def write(self, blocks, ctx):
            def then_die():
                yield from blocks
                if ctx.task_idx == 2 and not marker.exists():
                    marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

            return super().write(then_die(), ctx)

    monkeypatch.setattr(_writing, "_SnapshotDatasink", Dying)
    snap = write_snapshot(ray.data.range(4000, override_num_blocks=4), path, block_bytes=800, shard_bytes=1000)
    assert marker.exists()
    assert ids(snap) == list(range(4000))
    assert len(shard_files(path)) == snap.info.num_shards


def test_nulls_are_refused_and_nothing_is_published(path):
    with pytest.raises(Exception, match="nulls"):
        write_snapshot(ray.data.from_items([{"a": 1}, {"a": None}], override_num_blocks=1), path)
    assert not path.exists()


def test_the_page_on_remote_storage_and_ray(tmp_path):
    assert run_page("docs/remote.md", tmp_path)


def test_everything_public_explains_itself_and_its_parameters():
    assert faults_in(sio.ray) == []


@pytest.mark.parametrize("name", with_examples(sio.ray))
def test_example(name, tmp_path):
    run_example(sio.ray, name, tmp_path, ray=ray, read_snapshot=read_snapshot, write_snapshot=write_snapshot)
