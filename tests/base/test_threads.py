"""The pool of threads and its queues."""

import _thread
import contextlib
import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest

from snapshot_io._base import threads
from snapshot_io._base.threads import TaskQueue, in_background, run_ahead, run_together

HUNG = 30  # Seconds. Only a failing test waits for them.


def numbers(count):
    return (partial(int, number) for number in range(count))


def test_as_many_tasks_run_at_once_as_were_asked_for(borrowed_threads):
    barrier = threading.Barrier(40, timeout=HUNG)
    assert sorted(run_ahead([barrier.wait] * 120, 40)) == sorted([*range(40)] * 3)
    assert borrowed_threads.count == 40 and borrowed_threads.are_back
    assert sorted(run_together([barrier.wait] * 40)) == list(range(40))


def test_tasks_can_run_tasks():
    def total(depth):
        return sum(run_ahead([partial(total, depth - 1)] * 3, 2)) if depth else 1

    assert total(4) == 81


def test_idle_threads_are_used_again(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", HUNG)
    barrier = threading.Barrier(3, timeout=HUNG)
    run_together([barrier.wait] * 3)
    monkeypatch.setattr(_thread, "start_new_thread", lambda *_: pytest.fail("a thread was started"))
    for _ in range(20):
        assert run_together(list(numbers(3))) == [0, 1, 2]
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
    run_together([barrier.wait] * 3)  # So that they don't stay for as long as that.


@pytest.mark.timeout(HUNG)
def test_idle_threads_end_and_no_task_is_lost_to_one_that_does(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
    used = {run_together([int, threading.get_ident])[1] for _ in range(300)}
    while used & set(sys._current_frames()):
        time.sleep(0.001)


def test_with_no_thread_to_spare_the_caller_does_the_work(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads._POOL, "idle", [])
    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    assert list(run_ahead(numbers(9), 3)) == list(in_background((n for n in range(9)), 3)) == list(range(9))


def test_a_thread_keeps_nothing_of_its_last_task():
    def task():
        np.seterr(all="raise")
        return np.zeros(1)

    result = weakref.ref(run_together([int, task])[1])
    assert result() is None
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0":  # Before that, the state belongs to the thread.
        assert run_together([int, np.geterr])[1] == np.geterr()


def test_close_drops_what_has_not_begun_and_waits_for_the_rest():
    queue, has_begun, may_end, ran = TaskQueue(1), threading.Event(), threading.Event(), []
    first = queue.submit(lambda: (has_begun.set(), may_end.wait(HUNG)))
    second = queue.submit(partial(ran.append, "second"))
    assert has_begun.wait(HUNG)
    queue.close(0)
    may_end.set()
    queue.close()
    assert first.is_done and not ran
    with pytest.raises(threads.Cancelled):
        second.result()


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_running_task_can_learn_that_it_was_cancelled(is_nested):
    queue, has_begun = TaskQueue(1), threading.Event()

    def waiting():
        threads.raise_if_cancelled()
        has_begun.set()
        for _ in range(1000 * HUNG):
            time.sleep(0.001)
            threads.raise_if_cancelled()

    task = queue.submit(partial(run_together, [int, waiting]) if is_nested else waiting)
    assert has_begun.wait(HUNG)
    queue.close()
    with pytest.raises(threads.Cancelled):
        task.result()
    assert run_together([threads.raise_if_cancelled] * 3) == [None] * 3


def test_a_background_iterator_closes_its_source():
    source = (number for number in range(9))
    with contextlib.closing(in_background(source, 2)) as items:
        assert next(items) == 0
    assert list(source) == []


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_iterator_can_be_collected_on_a_thread_that_it_waits_for(monkeypatch, borrowed_threads, is_nested):
    monkeypatch.setattr(threads, "CLOSING_SECONDS", 0.01 if is_nested else 10 * HUNG)
    has_begun, is_garbage = threading.Event(), threading.Event()

    def collect():
        has_begun.set()
        is_garbage.wait(HUNG)
        gc.collect()

    cycle = [run_ahead([int, partial(run_together, [int, collect]) if is_nested else collect], 2)]
    cycle.append(cycle)
    assert next(cycle[0]) == 0 and has_begun.wait(HUNG)
    iterator = weakref.ref(cycle[0])
    del cycle
    is_garbage.set()
    assert borrowed_threads.come_back() and iterator() is None


@pytest.mark.slow
@pytest.mark.timeout(4 * HUNG)
def test_ctrl_c_at_any_instruction_neither_hangs_nor_keeps_a_thread(monkeypatch):
    def work():
        return list(run_ahead(numbers(3), 2)), run_together(list(numbers(2))), list(in_background(numbers(0), 2))

    def trace(frame, event, argument):
        nonlocal countdown
        if frame.f_code.co_filename != threads.__file__:
            return None
        frame.f_trace_opcodes = True
        countdown -= event == "opcode"
        if event == "opcode" and not countdown:
            raise KeyboardInterrupt
        return trace

    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0.05)
    before, previous, place, countdown = set(sys._current_frames()), sys.gettrace(), 0, 0
    while countdown <= 0:
        countdown = place = place + 1
        sys.settrace(trace)
        with contextlib.suppress(KeyboardInterrupt):
            work()
        sys.settrace(previous)
    assert place > 500 and work() == ([0, 1, 2], [0, 1], [])
    gc.collect()
    while set(sys._current_frames()) - before:
        time.sleep(0.001)


def output_of(script):
    start = "import os, time\nfrom snapshot_io._base import threads\nfrom snapshot_io._base.threads import *\n"
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script.replace("START\n", start)],
        capture_output=True,
        text=True,
        timeout=2 * HUNG,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_exit_waits_for_tasks_and_what_comes_later_still_works():
    script = """
import atexit
atexit.register(lambda: print(sum(unfinished), sum(ahead), sum(run_together([int, lambda: 5]))))
START
threads._EXIT_GRACE_SECONDS = 30
unfinished, ahead = run_ahead([lambda: 1] * 20, 2), in_background((1 for _ in range(20)), 2)
dropped, dropped_too = run_ahead([int] * 20, 2), in_background((1 for _ in range(20)), 2)
for iterator in unfinished, ahead, dropped, dropped_too:
    next(iterator)
TaskQueue(1).submit(lambda: (time.sleep(0.1), print("ended")))
"""
    assert output_of(script) == ["ended", "19", "19", "5"]


@pytest.mark.parametrize("heeds_it", [True, False])
def test_exit_cancels_slow_reads_and_does_not_wait_for_ever(heeds_it):
    script = f"""START
import threading
threads._EXIT_GRACE_SECONDS, threads.CLOSING_SECONDS = 0, {HUNG if heeds_it else 0}
has_begun = threading.Event()
def endless():
    has_begun.set()
    try:
        while True:
            time.sleep(0.001)
            {"raise_if_cancelled()" if heeds_it else "pass"}
    except Cancelled:
        os.write(1, b" cancelled ")
unfinished = run_ahead([int, endless], 2)
next(unfinished), has_begun.wait()
TaskQueue(1).submit(lambda: (time.sleep(0.1), os.write(1, b" written ")))
"""
    assert sorted(output_of(script)) == ["cancelled"] * heeds_it + ["written"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_a_pool_of_its_own():
    script = """START
unfinished = run_ahead([int] * 20, 2)
next(unfinished), run_together([int] * 4)
if os.fork():
    print(os.wait()[1], len(list(unfinished)))
else:
    try:
        next(unfinished)
    except RuntimeError as error:
        print("before a fork" in str(error), len(run_together([int] * 4)))
"""
    assert output_of(script) == ["True", "4", "0", "19"]
