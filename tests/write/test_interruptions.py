"""A Ctrl-C, or a handler that calls the writer, at every line of a write."""

import contextlib
import itertools
import signal
import threading

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.elements import assert_same
from tests.support.injection import at_every_line, handling

TOTAL = 16
# The files that hold a writer's state. A second call from anywhere else meets what it would at the line that led there.
STATEFUL = ("_write/", "_base/threads.py", "_schema/collectors.py", "_formats/columnar/sink.py")
STORING = ("_catalog/", "_storage/")
EVERYWHERE = ("",)
slow = pytest.mark.slow


def element(i):
    return {"id": i, "x": np.full(2, i, np.int32), "name": b"%02d" % i}


def batch(start, count):
    elements = [element(i) for i in range(start, start + count)]
    return {key: [e[key] for e in elements] for key in elements[0]}


def assert_prefix(snap, count):
    assert_same(snap, map(element, range(count)))


def write(writer, count=4):
    for _ in range(count):
        writer.write(element(writer.num_elements))


def write_batch(writer):
    for count in (1, 4):
        writer.write_batch(batch(writer.num_elements, count))


# Each is called with a block on its way, a batch in the open block, and an element after it.
CALLS = {"write": write, "write_batch": write_batch, "checkpoint": sio.Writer.checkpoint, "close": sio.Writer.close}
# These are called on a writer that has seen nothing yet.
FIRST_CALLS = {"first write": write, "first batch": write_batch}
ALL_CALLS = CALLS | FIRST_CALLS


def started(path, call, **options):
    writer = sio.Writer(path, block_bytes=100, compression=None, **options)
    if call in CALLS:
        write(writer, 3)
        writer.write_batch(batch(3, 1))
        write(writer, 1)
    return writer


def resume(path, at_least, at_most):
    with sio.Writer(path, mode="resume", threads=1) as writer:
        assert at_least <= writer.num_elements <= at_most
        write(writer, TOTAL - writer.num_elements)
    assert_prefix(writer.close(), TOTAL)


def ctrl_c():
    raise KeyboardInterrupt


@pytest.fixture
def paths(tmp_path):
    return (tmp_path / str(number) for number in itertools.count())


def ctrl_c_trial(paths, call, format, threads):
    def trial(injection):
        path = next(paths)
        mode = "resume" if format == "columnar" else "create"
        writer = started(path, call, format=format, threads=threads, mode=mode)
        before = writer.num_elements
        with contextlib.suppress(KeyboardInterrupt), injection.calling(ctrl_c):
            ALL_CALLS[call](writer)
        accepted = writer.num_elements
        assert accepted >= before
        try:
            write(writer, 1)
            writer.write_batch(batch(accepted + 1, 2))
            if format == "columnar":
                writer.checkpoint()
            assert_prefix(writer.close(), accepted + 3)
        except (sio.SnapshotError, ValueError) as error:
            assert "failed earlier, with KeyboardInterrupt" in str(error) or (
                call == "close" and "closed" in str(error)
            )
            writer.abort()
            if (path / "snapshot.metadata").exists():
                assert call == "close"
                assert_prefix(sio.open(path), accepted)
            elif format == "columnar":
                resume(path, 0, accepted)

    return trial


@pytest.mark.slow
def test_ctrl_c_in_the_buffer(paths):
    at_every_line(ctrl_c_trial(paths, "write", "columnar", 1), ["_write/buffer.py"], visits=1)


# Every call is interrupted in the files with state. The calls share the other files, so a few of them cover those.
@slow
@pytest.mark.parametrize(
    ("call", "format", "threads", "files", "visits"),
    [
        ("write", "columnar", 1, STATEFUL, 2),
        ("write_batch", "columnar", 2, EVERYWHERE, 1),
        ("checkpoint", "columnar", 2, STATEFUL + STORING, 1),
        ("close", "columnar", 1, EVERYWHERE, 1),
        ("first write", "columnar", 2, EVERYWHERE, 1),
        ("first batch", "columnar", 1, STATEFUL, 2),
        ("write", "tensorflow", 1, (*STATEFUL, "_formats/"), 1),
        ("write_batch", "tensorflow", 1, STATEFUL, 1),
        ("close", "tensorflow", 2, (*STATEFUL, "_formats/"), 1),
    ],
)
def test_a_caught_ctrl_c_leaves_a_prefix_or_an_error(paths, call, format, threads, files, visits):
    at_every_line(ctrl_c_trial(paths, call, format, threads), files, visits)


@slow
@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_in_a_program_that_handles_signals(paths, call):
    with handling(signal.SIGTERM, lambda *_: None):
        at_every_line(ctrl_c_trial(paths, call, "columnar", 2), STATEFUL, visits=1)


@slow
@pytest.mark.parametrize(("format", "threads", "files"), [("columnar", 2, STATEFUL), ("tensorflow", 1, STORING)])
def test_ctrl_c_in_write_leaves_the_old_snapshot_or_the_new(paths, format, threads, files):
    def trial(injection):
        path = next(paths)
        sio.write(path, map(element, range(2)), format=format, threads=1)
        options = {"format": format, "threads": threads, "block_bytes": 100, "mode": "overwrite"}
        with contextlib.suppress(KeyboardInterrupt), injection.calling(ctrl_c):
            sio.write(path, map(element, range(7)), **options)
        snap = sio.open(path)
        assert_prefix(snap, 2 if len(snap) == 2 else 7)

    at_every_line(trial, files, visits=1)


@slow
@pytest.mark.parametrize(("batched", "threads", "files"), [(False, 1, STORING), (True, 2, STATEFUL)])
def test_a_part_can_be_retried_after_ctrl_c(paths, batched, threads, files):
    def trial(injection):
        items = [batch(0, 1), batch(1, 6)] if batched else [element(i) for i in range(7)]
        with sio.begin(next(paths), block_bytes=100, threads=threads) as transaction:
            try:
                with injection.calling(ctrl_c):
                    part = transaction.write_part(items, batched=batched)
            except KeyboardInterrupt:
                part = transaction.write_part(items, batched=batched)
            assert_prefix(transaction.commit([part]), 7)

    at_every_line(trial, files, visits=1)


def preemption_trial(paths, call, threads, exits):
    def trial(injection):
        path, durable = next(paths), [0]

        def on_term(*_):
            before = writer.num_elements
            writer.checkpoint()
            assert writer.num_elements >= before
            durable.append(writer.num_elements)
            if exits:
                raise SystemExit(143)

        with handling(signal.SIGTERM, on_term), contextlib.suppress(SystemExit):
            with started(path, call, threads=threads, mode="resume") as writer:
                expected = writer.num_elements + {write: 4, write_batch: 5}.get(ALL_CALLS[call], 0)
                with injection.calling(lambda: signal.raise_signal(signal.SIGTERM)):
                    ALL_CALLS[call](writer)
            assert_prefix(writer.close(), expected)
            return
        resume(path, durable[-1], durable[-1])

    return trial


def test_a_checkpoint_in_the_middle_of_an_element(paths):
    at_every_line(preemption_trial(paths, "write", 1, exits=False), ["_write/buffer.py"], visits=1)


@slow
@pytest.mark.parametrize(("threads", "exits", "visits"), [(2, True, 1), (1, False, 2)])
@pytest.mark.parametrize("call", ALL_CALLS)
def test_a_checkpoint_in_a_sigterm_handler_keeps_all_that_was_accepted(paths, call, threads, exits, visits):
    at_every_line(preemption_trial(paths, call, threads, exits), STATEFUL, visits)


def on_another_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


# Whichever of `close` and `abort` succeeds ends the write, so only one of them can be the last call of a trial.
@slow
@pytest.mark.parametrize(
    ("call", "format", "caller", "last"),
    [
        *((call, "columnar", "signal handler", "close") for call in CALLS),
        ("write", "tensorflow", "signal handler", "abort"),
        ("close", "columnar", "signal handler", "abort"),
        ("write", "columnar", "same thread", "abort"),
        ("write", "tensorflow", "same thread", "close"),
        ("write_batch", "columnar", "same thread", "close"),
        ("close", "columnar", "same thread", "abort"),
        ("write", "columnar", "another thread", "abort"),
        ("checkpoint", "columnar", "another thread", "close"),
        ("close", "columnar", "another thread", "close"),
    ],
)
def test_a_second_call_is_safe_or_refused(paths, call, format, caller, last):
    def trial(injection):
        path, outcomes = next(paths), []
        # The loop would not know of an element from here, so these two have one of their own.
        extra = {"write": lambda: writer.write(element(99)), "write_batch": lambda: writer.write_batch(batch(99, 1))}

        def intrude():
            for name in ("write", "write_batch", "checkpoint", last):
                try:
                    assert writer.num_elements >= 5
                    extra.get(name, getattr(writer, name))()
                    outcomes.append(name)
                except (sio.SnapshotError, ValueError):
                    pass
                except BaseException as error:
                    outcomes.append(error)

        with handling(signal.SIGTERM, (lambda *_: None) if caller == "signal handler" else signal.SIG_DFL):
            writer = started(path, call, format=format, threads=2)
            try:
                with injection.calling(lambda: on_another_thread(intrude) if caller == "another thread" else intrude()):
                    if call == "write":
                        writer.write(element(5))
                    elif call == "write_batch":
                        writer.write_batch(batch(5, 4))
                    else:
                        CALLS[call](writer)
                writer.close()
            except ValueError as error:
                assert "closed" in str(error) and last in outcomes
        assert all(isinstance(outcome, str) for outcome in outcomes), outcomes
        if (path / "snapshot.metadata").exists():
            got = list(sio.open(path))
            own = [e for e in got if e["id"] != 99]
            assert len(got) == writer.num_elements == len(own) + sum(name in outcomes for name in extra)
            assert_prefix(own, len(own))
            assert "close" in outcomes or len(own) == {"write": 6, "write_batch": 9}.get(call, 5)
        else:
            assert "abort" in outcomes

    at_every_line(trial, STATEFUL, visits=1)
