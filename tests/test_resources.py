"""Threads, files, forks and imports."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import snapshot_io as sio
from tests.support.elements import assert_same, ids, noise, records
from tests.support.native import write_native

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


def in_use():
    """A set, not a count, since the threads and connections of earlier tests may end at any time."""
    return {*threading.enumerate(), *os.listdir("/proc/self/fd")}


@pytest.fixture(params=["columnar", "tensorflow", "native"])
def large(request, path):
    elements = noise(300, 50_000)
    if request.param == "native":
        return write_native(path, elements, compression="snappy")
    compression = {"columnar": "zstd", "tensorflow": "gzip"}[request.param]
    return sio.write(path, elements, format=request.param, compression=compression).info.path


@pytest.mark.parametrize("start", [iter, lambda s: s.batches(3), lambda s: iter(s.shuffle(0, window_bytes=2**21))])
def test_an_abandoned_iterator_leaves_nothing_open(large, start, borrowed_threads):
    before = in_use()
    iterator = start(sio.open(large, threads=3))
    next(iterator)
    assert borrowed_threads.count
    del iterator
    assert in_use() <= before and borrowed_threads.are_back


def test_ctrl_c_while_waiting_for_a_thread_leaves_nothing_open(large, monkeypatch, borrowed_threads):
    def interrupt(task):
        raise KeyboardInterrupt

    snap = sio.open(large, threads=3)
    before = in_use()
    monkeypatch.setattr("snapshot_io._base.threads.Task.result", interrupt)
    with pytest.raises(KeyboardInterrupt) as held:
        list(snap.batches(5))
    assert held.traceback
    assert in_use() <= before and borrowed_threads.are_back


def test_one_thread_starts_none(large, path, monkeypatch, borrowed_threads):
    monkeypatch.setattr(threading.Thread, "start", lambda self: pytest.fail("a thread was started"))
    assert len(sio.write(path.with_name("copy"), sio.open(large, threads=1), threads=1)) == 300
    assert borrowed_threads.count == 0


def test_a_forgotten_writer_lets_go(path, borrowed_threads):
    before = in_use()
    writer = sio.Writer(path, block_bytes=10, threads=2)
    for element in records(20):
        writer.write(element)
    del writer
    assert in_use() <= before
    assert not path.exists()
    assert borrowed_threads.count and borrowed_threads.are_back


def test_threads_share_a_snapshot(large):
    snap = sio.open(large)
    with ThreadPoolExecutor(6) as pool:
        assert_same(pool.map(snap.__getitem__, range(300)), noise(300, 50_000))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_a_snapshot_works_after_a_fork_in_the_middle_of_a_read(large):
    snap = sio.open(large, threads=2)
    running = iter(snap)
    next(running)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(ids(snap) != list(range(300))))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert ids(running) == list(range(1, 300))


def test_the_import_is_light(path):
    script = f"""
import sys, snapshot_io as sio
assert "importlib.metadata" not in sys.modules
list(sio.write({str(path)!r}, range(9)))
heavy = "tensorflow click tqdm torch fsspec ray ml_dtypes isal"
if hasattr(sio._kernels.compiled, "crc32c"):
    heavy += " importlib.metadata"  # The crc32c package imports it.
print(sorted(set(sys.modules) & set(heavy.split())))
unfinished = iter(sio.open({str(path)!r}))
next(unfinished)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "[]\n"


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["none", "gzip", "snappy"])
def test_five_thousand_shards_with_few_files_and_little_memory(path, compression):
    script = f"""
import pathlib, re, resource
import numpy as np
import snapshot_io as sio
from tests.support.native import write_native
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
path = pathlib.Path({str(path)!r})
write_native(path, ((i, np.full(500, i)) for i in range(20_011)), num_shards=5000, compression={compression!r})
pathlib.Path("/proc/self/clear_refs").write_text("5")
snap = sio.open(path)
assert [int(i) for i, _ in snap] == list(range(20_011))
assert snap[12_345][0] == 12_345
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 400 * 1024
