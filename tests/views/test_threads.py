"""Views are shared by threads and forks, while some of their state is still being computed."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import snapshot_io as sio
from snapshot_io._views import split
from snapshot_io._views.pack import Sequences
from snapshot_io._views.view import View
from tests.support.elements import records
from tests.support.optional import need
from tests.support.plain import plain

HUNG = 30  # Seconds. Only a failing test waits for them.

# A view that is finished on first use, and a function that is called in the midst of that.
LAZY = {
    "split": (lambda snap: snap.split([0.8, 0.2], key="id")[0].split([0.5, 0.5])[0], split, "_batch_words"),
    "pack": (lambda snap: snap.pack("seq", 4), Sequences, "all_lengths"),
}


@contextmanager
def paused_in(monkeypatch, owner, name, work):
    """Another thread does `work`, and stands still in its first call of a function for as long as this is open."""
    original, has_arrived, may_go_on = getattr(owner, name), threading.Event(), threading.Event()

    def pausing(*arguments):
        if not has_arrived.is_set():
            has_arrived.set()
            may_go_on.wait()
        return original(*arguments)

    monkeypatch.setattr(owner, name, pausing)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        try:
            assert has_arrived.wait(HUNG)
            yield future
        finally:
            may_go_on.set()


def use(view):
    return repr(view), plain(list(view)), len(sio.Loader(view, 2)), len(pickle.loads(pickle.dumps(view)))


def on_a_thread(check):
    results = []
    thread = threading.Thread(target=lambda: results.append(check()), daemon=True)
    thread.start()
    thread.join(HUNG)
    return results == [True]


def in_a_fork(check):
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("There is no fork here.")

    def run():
        assert check()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(HUNG)
    child.kill()
    return child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", LAZY)
@pytest.mark.parametrize("holds", [on_a_thread, in_a_fork])
def test_nobody_waits_for_a_thread_that_is_finishing_a_view(path, monkeypatch, name, holds):
    make, owner, function = LAZY[name]
    snap = sio.write(path, records(50))
    expected, view = use(make(snap)), make(snap)
    with paused_in(monkeypatch, owner, function, lambda: use(view)) as first:
        assert holds(lambda: use(view) == use(make(snap)) == expected)
    assert first.result() == expected


def test_a_view_is_pickled_while_another_thread_uses_it(path, monkeypatch):
    part = sio.write(path, records(50)).split([0.8, 0.2], key="id")[0]
    with paused_in(monkeypatch, split, "_batch_words", lambda: pickle.dumps(part)) as pickling:
        expected = use(part)
    assert use(pickle.loads(pickling.result())) == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_refused_an_arrow_stream_that_a_thread_is_reading(path, monkeypatch):
    pa = need("pyarrow")
    snap = sio.write(path, records(50)).shuffle(0)
    reader = pa.RecordBatchReader.from_stream(snap)

    def check():
        with pytest.raises(pa.ArrowException, match="before a fork"):
            reader.read_next_batch()
        return pa.table(snap).num_rows == 50

    with paused_in(monkeypatch, View, "chunks", reader.read_all) as reading:
        assert in_a_fork(check)
    assert reading.result().num_rows == 50
