"""RunWriter, which the public Writer and the operations on whole snapshots share.

A call can be interrupted at any point, by an exception or by another call. Three rules keep the stored elements exact.
One call has the turn at a time, and only `checkpoint` and `abort` may come inside it, from the same thread. The buffer
accepts an element or a batch by a single assignment. Every other change is a step, which ends whole or ends the write.

Python runs a signal handler on the main thread, between any two instructions. A handler that finds a step half done
there can neither finish it nor wait for it. So in a program that has such handlers, the steps run on a thread of their
own, one after the other. The main thread only waits for them, and a handler's checkpoint is simply the next step.
"""

import os
import signal
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sized
from functools import partial
from threading import get_ident
from types import TracebackType
from typing import Any, NoReturn

from snapshot_io._base.errors import Problem, SnapshotError
from snapshot_io._base.profiling import from_user
from snapshot_io._base.threads import TaskQueue
from snapshot_io._catalog.runs import FIRST_FOLDER, RESUMED_FOLDER
from snapshot_io._columns.libraries import is_from
from snapshot_io._schema.schema import Schema
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.view import origins_of
from snapshot_io._write.options import Progress, classes_of
from snapshot_io._write.run import Run
from snapshot_io._write.shard_writer import ShardWriter
from snapshot_io._write.tables import PIECE_BYTES, WHOLE_BYTES, TableBatches, as_table, is_table

# What schedulers and terminals send to end a job, or to warn of that.
_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def _program_handles_signals() -> bool:
    handlers = map(signal.getsignal, _SIGNALS)
    return any(callable(handler) and handler is not signal.default_int_handler for handler in handlers)


class StepRunner:
    """The runner of one writer's steps. After one has raised, what it was changing is unsound, and no other runs."""

    def __init__(self, root: str, expect_handlers: bool) -> None:
        self.are_allowed = True
        self.failure: str | None = None
        self._root = root
        self._expect_handlers = expect_handlers
        self._own_thread = TaskQueue(0)
        self._running_on: int | None = None

    @property
    def run_on_this_thread(self) -> bool:
        return self._own_thread.runs_on_this_thread

    def run(self, step: Callable[[], object]) -> None:
        self.refuse_inside_step()
        has_thread = self._own_thread.has_threads
        if self._expect_handlers and not has_thread and self.are_allowed and _program_handles_signals():
            # A handler that interrupts this starts one too, and is done with it by the time that ours replaces it.
            own_thread = TaskQueue(1)
            own_thread.submit(lambda: None)
            self._own_thread = own_thread
        if not self._own_thread.has_threads:
            self._run_here(step)
            return
        try:
            self._own_thread.submit(partial(self._run_here, step)).result()
        except BaseException:
            # If only the wait was interrupted, the step goes on, and the caller must not touch the buffer meanwhile.
            try:
                self._own_thread.submit(lambda: None).result()
            except BaseException as error:
                self.fail(error)
                raise
            raise

    def _run_here(self, step: Callable[[], object]) -> None:
        self.refuse_if_over()
        try:
            self._running_on = get_ident()
            step()
            self._running_on = None
        except BaseException as error:
            # In this order, a second interruption still leaves the writer refusing.
            self.fail(error)
            self._running_on = None
            raise

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or repr(error)
        self.are_allowed = False

    def refuse_if_over(self) -> None:
        if self.failure is not None:
            raise SnapshotError(f"The write to {self._root} failed earlier, with {self.failure}. Start a new Writer.")
        if not self.are_allowed:
            raise ValueError(Problem(f"The Writer of {self._root} is closed.", "Start a new one."))

    def refuse_inside_step(self) -> None:
        running_on = self._running_on
        if running_on == get_ident() or (running_on is not None and not self._own_thread.has_threads):
            raise SnapshotError(
                f"The Writer of {self._root} was called while it was storing a block, and this call did nothing. "
                "Set a flag here, and make the call from the loop that writes."
            )

    def close(self) -> None:
        """Allow no more steps, and wait for the one under way."""
        self.are_allowed = False
        self._own_thread.finish()


def _release(process: int, steps: StepRunner, shards: ShardWriter, progress: Progress, run: Run) -> None:
    # A forked child has a copy of the writer, and must leave the parent's files alone.
    if process == os.getpid():
        # Files are not removed under a step that may still be committing them.
        steps.close()
        try:
            shards.close()
            progress.close()
        finally:
            run.abandon()


class RunWriter:
    """The writer of one run from one process.

    `expect_handlers` is for a writer that a user holds, and may call from a signal handler. With `from_the_start`, a
    resume is given its stored elements again, and compares them in place of writing them.
    """

    def __init__(self, run: Run, *, expect_handlers: bool = False, from_the_start: bool = False) -> None:
        self._run = run
        self._process = os.getpid()
        self._snapshot: Snapshot | None = None
        # Holds the call under way, as a new tuple of its thread. Unlike a lock, it tells an interrupted call whether
        # it had got the turn: setdefault takes it and records the taker at once.
        self._turn: dict[str, tuple[int]] = {}
        unreported: deque[int] = deque()
        self._unreported = unreported
        needs_marker = not run.options.format.shards_hold_schema

        def on_block(written: int, schema: Schema) -> None:
            nonlocal needs_marker
            if needs_marker:
                needs_marker = False
                run.write_marker(run.options.format.stored_schema(schema).admitted())
            unreported.append(written)

        try:
            if not needs_marker:
                run.write_marker()
            first = run.num_elements
            self._comparison = run.comparison() if from_the_start and run.has_elements_to_compare else None
            self._steps = StepRunner(run.storage.root, expect_handlers)
            self._shards = ShardWriter(
                run.storage,
                run.id,
                run.sink_options(),
                run.schema,
                scanner=run.scanner(),
                first_index=first,
                folder=RESUMED_FOLDER if run.first_file else FIRST_FOLDER,
                first_file=run.first_file,
                comparison=self._comparison,
                on_block=on_block,
            )
            self.progress = Progress(run.options.progress, os.path.basename(run.storage.root), first)
        except BaseException:
            run.abandon()
            raise
        self._buffer = self._shards.buffer
        self._release = partial(_release, self._process, self._steps, self._shards, self.progress, run)
        self._finalizer = weakref.finalize(self, self._release)

    @property
    def num_elements(self) -> int:
        return self._buffer.num_elements

    @property
    def needs_close(self) -> bool:
        """Whether there is something to publish, or a failure for `close` to raise."""
        return self._steps.are_allowed or self._steps.failure is not None

    def write(self, element: Any) -> None:
        # This is _in_turn written out, as it runs for every element.
        turn, call = self._turn, (get_ident(),)
        try:
            if turn.setdefault("call", call) is not call or not self._steps.are_allowed:
                self._refuse("write", call)
            if self._buffer.add(element, self._step):
                self._store_full_blocks()
            del turn["call"]
        except BaseException:
            self._end_turn(call)
            raise

    def write_batch(self, batch: Any) -> None:
        self._in_turn("write_batch", partial(self._write_batch, batch))

    def write_all(self, elements: Iterable[Any]) -> None:
        self._in_turn("write_all", partial(self._write_all, as_table(elements), classes_of(elements)))

    def write_more(self, elements: Iterable[Any]) -> None:
        self._in_turn("write_more", partial(self._write_more, elements))

    def checkpoint(self) -> None:
        self._run.options.format.growing("resume from a checkpoint")
        # A forked worker inherits the signal handlers, and would write into its parent's open shard.
        if self._process != os.getpid():
            raise RuntimeError("This writer was started before a fork. Only that process can make a checkpoint.")
        self._in_turn("checkpoint", self._checkpoint_and_report, inside_another=self._checkpoint)

    def close(self) -> Snapshot:
        if self._snapshot is None:
            self._in_turn("close", self._close)
        self.abort()  # With the run committed, this only ends the threads and the progress bar.
        assert self._snapshot is not None
        return self._snapshot

    def abort(self) -> None:
        if self._finalizer.alive:
            self._in_turn("abort", self._give_up, inside_another=self._give_up)

    def __enter__(self) -> "RunWriter":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None and self.needs_close:
            self.close()
        else:
            self.abort()

    def _in_turn(self, name: str, action: Callable[[], None], inside_another: Callable[[], None] | None = None) -> None:
        """Do `action` as the only call, or `inside_another` if this thread has interrupted a call of its own."""
        call = (get_ident(),)
        self._refuse_own_threads()
        try:
            holder = self._turn.setdefault("call", call)
            if holder is call:
                action()
            elif holder == call and inside_another is not None:
                inside_another()
            else:
                self._refuse(name, call)
            self._end_turn(call)
        except BaseException:
            self._end_turn(call)
            raise

    def _end_turn(self, call: tuple[int]) -> None:
        if self._turn.get("call") is call:
            del self._turn["call"]

    def _refuse_own_threads(self) -> None:
        if self._shards.encodes_on_this_thread or self._steps.run_on_this_thread:
            raise SnapshotError(
                f"The Writer of {self._run.storage.root} was called on one of its own threads, probably by a "
                "finalizer, and would wait for itself. Make the call from the loop that writes."
            )

    def _refuse(self, name: str, call: tuple[int]) -> NoReturn:
        self._steps.refuse_if_over()
        what = f"{name}() did nothing, because the Writer of {self._run.storage.root}"
        if self._turn.get("call") == call:
            raise SnapshotError(
                f"{what} is in the middle of another call. A signal handler or a callback can call checkpoint() or "
                "abort(). For anything else, set a flag there, and make the call from the loop that writes."
            )
        raise SnapshotError(f"{what} is in use on another thread. Hold one lock around all calls to it.")

    def _write_batch(self, batch: Any) -> None:
        self._steps.refuse_if_over()
        if is_table(batch):
            self._write_table(batch)
            return
        self._buffer.add_batch(batch, self._step)
        self._store_full_blocks()

    def _write_table(self, table: Any) -> None:
        """Rows that were stored can't be taken back, so an error after the first piece ends the write."""
        first, decides_spec = self.num_elements, not self._buffer.has_spec
        batches = TableBatches(table, self._buffer, WHOLE_BYTES)
        has_several = batches.has_several()
        try:
            for batch in batches:
                self._buffer.add_batch(batch, self._step, widen=decides_spec)
                self._store_full_blocks()
        except BaseException as error:
            if has_several and self.num_elements > first:
                self._steps.fail(error)
                self._give_up()
            raise

    def _write_all(self, elements: Iterable[Any], classes: dict[str, Any]) -> None:
        self._steps.refuse_if_over()
        self._run.keep_metadata(classes)
        is_query = is_from("duckdb", elements, "DuckDBPyRelation")  # Its len() would run it once more.
        if self._run.options.progress is True and isinstance(elements, Sized) and not is_query:
            try:
                self.progress.expect(len(elements) + self.num_elements)
            except TypeError:  # A tf.data.Dataset of unknown length.
                self.progress.expect(None)
        if is_table(elements):
            decides_spec, batches = not self._buffer.has_spec, TableBatches(elements, self._buffer, PIECE_BYTES)
            for batch in from_user(batches):
                self._buffer.add_batch(batch, self._step, widen=decides_spec)
                self._store_full_blocks()
            return
        first = self.num_elements
        self._write_more(from_user(iter(elements)))
        if type(elements) is Snapshot:
            self._buffer.origins.note(origins_of(view_of(elements)), self.num_elements - first)

    def _write_more(self, elements: Iterable[Any]) -> None:
        self._steps.refuse_if_over()
        remaining = iter(elements)
        while self._buffer.add_until_full(remaining, self._step):
            self._store_full_blocks()

    def _store_full_blocks(self) -> None:
        while self._buffer.has_full_block:
            self._step(self._shards.submit_block)
            self._report()

    def _checkpoint_and_report(self) -> None:
        self._checkpoint()
        self._report()

    def _checkpoint(self) -> None:
        def make_durable() -> None:
            self._shards.finish_shards()
            self._run.resumable = True

        try:
            self._step(make_durable)
        except ValueError:
            # A signal can come during or after the commit, which has made everything durable.
            if self._snapshot is None:
                raise

    def _close(self) -> None:
        def commit() -> None:
            if self._comparison is not None:
                self._comparison.refuse_too_few()
            shards = self._shards.finish_shards(at_least_one=not self._run.shards)
            origins, count = self._buffer.origins.noted
            # The committed elements that were given again are counted already.
            counted = self._run.num_committed - self._run.firsts[0] if self._comparison else 0
            self._run.origins.note(origins, max(0, count - counted))
            self._snapshot = self._run.commit(shards, self._shards.schema, self._shards.unmet_hints)
            self._steps.are_allowed = False

        if self._snapshot is None:
            # An error from the last report comes before anything is published.
            self._step(self._shards.store_all)
            self._report()
            self._step(commit)

    def _step(self, step: Callable[[], object]) -> None:
        self._refuse_own_threads()
        try:
            self._steps.run(step)
        except BaseException:
            if self._steps.failure is not None:
                self._give_up()
            raise

    def _report(self) -> None:
        """Call the user's function between steps and on the user's thread, so that it can make a checkpoint."""
        try:
            while self._unreported:
                self.progress.report(self._unreported.popleft())
        except BaseException as error:
            self._steps.fail(error)
            self._give_up()
            raise

    def _give_up(self) -> None:
        self._steps.refuse_inside_step()
        self._steps.are_allowed = False
        if self._finalizer.alive:
            self._release()
            # Only now, so that the next abort finishes one that was interrupted.
            self._finalizer.detach()
