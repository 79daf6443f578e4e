"""Real signals, and calls from callbacks, values, other threads and forked children."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._formats.columnar import sink
from snapshot_io._limits import MAX_BLOCK_ELEMENTS
from snapshot_io._values.buffer import BlockBuffer
from tests.support.injection import handling

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and POSIX signals")


def forked(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    code = process.exitcode
    process.kill()
    return code


def write_next(writer):
    i = writer.num_elements
    if i % 50 == 49:
        ids = np.arange(i, i + 30)
        writer.write_batch({"id": ids, "x": np.repeat(ids[:, None], 16, axis=1)})
    else:
        writer.write({"id": i, "x": np.full(16, i)})


def endless_job(path, threads, pipe):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with sio.Writer(path, mode="resume", threads=threads, block_bytes=4096) as writer:

        def on_term(*_):
            writer.checkpoint()
            pipe.send(writer.num_elements)
            sys.exit(143)

        if pipe.recv() == signal.SIGTERM:
            signal.signal(signal.SIGTERM, on_term)
        try:
            pipe.send("ready")
            while True:
                write_next(writer)
        except KeyboardInterrupt:
            try:
                write_next(writer)
                writer.checkpoint()
                pipe.send(writer.num_elements)
            except sio.SnapshotError as error:
                assert "KeyboardInterrupt" in str(error)
                pipe.send(None)
            sys.exit(130)


@needs_fork
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_job_that_is_stopped_forty_times(path, number):
    for run, delay in enumerate(np.random.default_rng(0).uniform(0.001, 0.05, 40)):
        ours, theirs = multiprocessing.Pipe()
        job = forked(endless_job, path, 1 + run % 2, theirs)
        ours.send(number)
        assert ours.poll(60) and ours.recv() == "ready"
        timer = threading.Timer(delay, os.kill, (job.pid, number))
        timer.start()
        timer.join()
        assert exit_code(job) == 128 + number
        accepted = ours.recv()
        writer = sio.Writer(path, mode="resume")
        assert writer.num_elements == accepted or (accepted is None and number == signal.SIGINT)
        writer.abort()
    with sio.Writer(path, mode="resume") as writer:
        write_next(writer)
    got = writer.close().to_numpy()
    assert np.array_equal(got["id"], np.arange(writer.num_elements))
    assert (got["x"] == got["id"][:, None]).all() and sio.verify(path).ok


def resumed(path):
    return list(sio.Writer(path, mode="resume").close())


@needs_fork
@pytest.mark.parametrize("threads", [1, 2])
def test_sigterm_while_a_block_is_half_written(path, monkeypatch, threads):
    real_write_block, handler_runs = sink._ShardFile.write_block, threading.Event()

    def write_block(self, block):
        real_write_block(self, block)
        while not handler_runs.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            handler_runs.wait(1)

    def on_term(*_):
        handler_runs.set()
        writer.checkpoint()
        sys.exit(143)

    monkeypatch.setattr(sink._ShardFile, "write_block", write_block)
    writer = sio.Writer(path, threads=threads, block_bytes=80)
    with pytest.raises(SystemExit), handling(signal.SIGTERM, on_term), writer:
        for i in range(400):
            writer.write(i)
    assert writer.num_elements >= 10
    assert resumed(path) == list(range(writer.num_elements))


def test_a_signal_after_the_commit_finds_nothing_to_do(path):
    with sio.Writer(path) as writer:
        writer.write(1)
    writer.checkpoint()
    assert list(sio.open(path)) == [1]


def test_the_thread_for_steps_is_only_there_with_a_handler_and_ends_with_the_writer(path):
    before = set(threading.enumerate())
    with handling(signal.SIGTERM, signal.SIG_DFL):
        writer = sio.Writer(path, threads=1, block_bytes=8)
        writer.write(0)
    assert set(threading.enumerate()) <= before
    with handling(signal.SIGTERM, lambda *_: None):
        writer.write(1)
    assert len(set(threading.enumerate()) - before) == 1
    del writer
    gc.collect()
    assert set(threading.enumerate()) <= before and not path.exists()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_checkpoint_from_the_progress_function(path, threads):
    seen = []

    def progress(done):
        writer.checkpoint()
        seen.append((done, threading.get_ident()))

    with handling(signal.SIGTERM, lambda *_: None):
        with sio.Writer(path, threads=threads, block_bytes=80, progress=progress) as writer:
            writer.write_batch(np.arange(95))
            for i in range(95, 200):
                writer.write(i)
        assert list(writer.close()) == list(range(200))
    assert seen == sorted(set(seen)) and seen[-1] == (200, threading.get_ident())


def test_an_error_from_the_last_progress_report_publishes_nothing(path):
    with pytest.raises(ZeroDivisionError):
        sio.write(path, [1], progress=lambda done: 1 / 0)
    assert not path.exists()


class Calling:
    """A value that calls `action` when it is converted."""

    def __init__(self, action, value):
        self.action, self.value = action, value

    def __array__(self, dtype=None, copy=None):
        self.action()
        return np.asarray(self.value)


def test_a_value_can_make_a_checkpoint_but_not_write_or_close(path):
    with sio.Writer(path) as writer:
        for i in range(3):
            writer.write((i, Calling(writer.checkpoint, [i, i])))
        for call in (lambda: writer.write((9, [9])), lambda: writer.write_batch(([9], [[9]])), writer.close):
            with pytest.raises(sio.SnapshotError, match="middle of another call"):
                writer.write((9, Calling(call, [9])))
    assert [(a, b.tolist()) for a, b in writer.close()] == [(i, [i, i]) for i in range(3)]


def test_a_checkpoint_inside_the_element_that_would_give_a_field_its_dtype(path):
    with sio.Writer(path) as writer:
        writer.write(([], 0))
        writer.write(([7], Calling(writer.checkpoint, 1)))
    assert [(a.dtype, a.tolist(), b) for a, b in writer.close()] == [(float, [], 0), (float, [7], 1)]


def test_threads_can_take_turns_but_not_overlap(path):
    def overlap():
        for call in (lambda: writer.write(9), writer.checkpoint, writer.close, writer.abort):
            with pytest.raises(sio.SnapshotError, match="another thread"):
                pool.submit(call).result()

    with ThreadPoolExecutor(1) as pool:
        writer = sio.Writer(path, block_bytes=8)
        writer.write(0)
        pool.submit(writer.write, 1).result()
        writer.write(Calling(overlap, 2))
        assert list(pool.submit(writer.close).result()) == [0, 1, 2]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_finalizer_that_runs_while_a_block_is_encoded_is_refused(path, monkeypatch, threads):
    real_encode, refusals = sink.encode_block, []

    def encode_block(*arguments):
        try:
            writer.checkpoint()
        except sio.SnapshotError as error:
            refusals.append(str(error))
        return real_encode(*arguments)

    monkeypatch.setattr(sink, "encode_block", encode_block)
    with sio.Writer(path, threads=threads, block_bytes=8) as writer:
        writer.write_batch([0, 1])
    assert list(writer.close()) == [0, 1]
    assert ["from the loop that writes" in refusal for refusal in refusals] == [True, True]


@needs_fork
def test_a_forked_child_cannot_make_a_checkpoint(path):
    def child():
        with pytest.raises(RuntimeError, match="fork"):
            writer.checkpoint()

    with sio.Writer(path, threads=1, block_bytes=16) as writer:
        writer.write_batch([0, 1, 2])
        assert exit_code(forked(child)) == 0
        writer.write(3)
    assert list(writer.close()) == [0, 1, 2, 3] and sio.verify(path).ok


def test_a_block_whose_end_was_interrupted_stays_within_the_limit():
    buffer = BlockBuffer(None, 0, None, 100, lambda schema: None)
    for i in range(MAX_BLOCK_ELEMENTS + 2):
        buffer.add(i)
    buffer.add_batch([MAX_BLOCK_ELEMENTS + 2])
    buffer.end_block()
    blocks = [np.concatenate([chunk.columns[0] for chunk in chunks]) for chunks in iter(buffer.take_block, None)]
    assert max(map(len, blocks)) == MAX_BLOCK_ELEMENTS
    assert np.array_equal(np.concatenate(blocks), np.arange(MAX_BLOCK_ELEMENTS + 3))
