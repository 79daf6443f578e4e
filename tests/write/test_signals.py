"""Real signals, and calls from callbacks, values, other threads and forked children."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._base.limits import MAX_BLOCK_ELEMENTS
from snapshot_io._formats.columnar import sink
from snapshot_io._formats.columnar.frames import BLOCK
from snapshot_io._formats.registry import FORMATS
from snapshot_io._ingest.inference import TypeInferrer
from snapshot_io._schema.field_type import Collecting
from snapshot_io._views.value_scan import ValueScanner
from snapshot_io._write.buffer import BlockBuffer
from tests.support.injection import at_every_line, handling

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
    real_write, handler_runs = sink._ShardFile._write, threading.Event()

    def write(self, kind, block):
        real_write(self, kind, block)
        while kind == BLOCK and not handler_runs.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            handler_runs.wait(1)

    def on_term(*_):
        handler_runs.set()
        writer.checkpoint()
        sys.exit(143)

    monkeypatch.setattr(sink._ShardFile, "_write", write)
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


def test_one_thread_borrows_another_only_with_a_handler(path, borrowed_threads):
    with sio.Writer(path, threads=1, block_bytes=8) as writer:
        with handling(signal.SIGTERM, signal.SIG_DFL):
            writer.write(0)
        assert borrowed_threads.count == 0
        with handling(signal.SIGTERM, lambda *_: None):
            writer.write(1)
        assert borrowed_threads.count == 1


def test_write_on_one_thread_borrows_none_even_with_a_handler(path, borrowed_threads):
    with handling(signal.SIGTERM, lambda *_: None):
        assert len(sio.write(path, range(3), threads=1, block_bytes=8)) == 3
    assert borrowed_threads.count == 0


def test_a_write_that_fails_gives_its_threads_back(path, borrowed_threads):
    with pytest.raises(sio.SpecError) as held:
        sio.write(path, [*range(20), "text"], threads=2, block_bytes=8)
    assert borrowed_threads.count and borrowed_threads.are_back
    assert held.traceback and not path.exists()


@pytest.mark.parametrize("end", [sio.Writer.close, sio.Writer.abort, lambda writer: None])
def test_a_writer_gives_its_threads_back(path, end, borrowed_threads):
    with handling(signal.SIGTERM, lambda *_: None):
        writer = sio.Writer(path, threads=2, block_bytes=8)
        writer.write_batch(np.arange(20))
    assert borrowed_threads.count >= 2
    end(writer)
    del writer
    assert path.exists() == (end is sio.Writer.close)
    assert borrowed_threads.are_back


def test_a_checkpoint_that_interrupts_the_first_step_is_safe_from_a_second_signal(tmp_path, monkeypatch):
    real_write_block, off_main_thread = sink._ShardFile.write_block, []

    def write_block(self, block):
        # Only there can a handler find the block half written.
        off_main_thread.append(threading.get_ident() != threading.main_thread().ident)
        real_write_block(self, block)

    def trial(injection):
        writer = sio.Writer(tmp_path / "s", mode="overwrite", threads=1, block_bytes=8)
        with injection.calling(writer.checkpoint):
            writer.write(0)
        assert list(writer.close()) == [0] and all(off_main_thread)

    monkeypatch.setattr(sink._ShardFile, "write_block", write_block)
    with handling(signal.SIGTERM, lambda *_: None):
        at_every_line(trial, ["_write/run_writer.py", "_base/threads.py"], visits=1)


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
    assert [(a.dtype, a.tolist(), b) for a, b in writer.close()] == [(np.int64, [], 0), (np.int64, [7], 1)]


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
    buffer = BlockBuffer(None, 0, None, FORMATS["columnar"], TypeInferrer(Collecting(), {}, widen=True), ValueScanner())
    for i in range(MAX_BLOCK_ELEMENTS + 2):
        buffer.add(i)
    buffer.add_batch([MAX_BLOCK_ELEMENTS + 2])
    buffer.end_block()
    blocks = [block.joined().columns[0] for block in iter(buffer.take_block, None)]
    assert max(map(len, blocks)) == MAX_BLOCK_ELEMENTS
    assert np.array_equal(np.concatenate(blocks), np.arange(MAX_BLOCK_ELEMENTS + 3))
