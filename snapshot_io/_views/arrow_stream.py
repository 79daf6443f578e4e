"""A view as Arrow's C stream, which its consumer may read on threads of its own, and drop at any point."""

import atexit
import os
import threading
import time
import weakref
from typing import Any

import pyarrow as pa

from snapshot_io._errors import SnapshotError
from snapshot_io._views.arrow_table import layout_of
from snapshot_io._views.view import View

_LONGEST_WAIT_SECONDS = 30
_SECONDS_TO_LEAVE = 0.1


class _Batches:
    def __init__(self, view: View) -> None:
        self._batches = layout_of(view).record_batches(view)
        self._turn = threading.Lock()
        self._failure: str | None = None
        self._only_thread: int | None = None
        self.process = os.getpid()

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> pa.RecordBatch:
        # Checked first, since the thread that held the lock at a fork isn't there to release it.
        if self.process != os.getpid():
            raise RuntimeError("This stream was made before a fork. Make a new one in this process.")
        with self._turn:
            if self._only_thread not in (None, threading.get_ident()):
                raise SnapshotError("Python is exiting, so this stream can't be read to its end.")
            # A generator that has raised just ends, which a second call would take for the end of the rows.
            if self._failure is not None:
                raise SnapshotError(self._failure)
            try:
                return next(self._batches)
            except StopIteration:
                raise
            except BaseException as error:
                self._failure = f"This stream has failed earlier: {error}"
                raise

    def refuse_other_threads(self) -> None:
        """Returns once the call that is under way has ended."""
        self._only_thread = threading.get_ident()
        if self._turn.acquire(timeout=_LONGEST_WAIT_SECONDS):
            self._turn.release()


# Adding to a set and copying it are atomic, so there is no lock that a fork could copy while it is held.
_STREAMS: "set[weakref.ref[_Batches]]" = set()


@atexit.register
def _send_readers_away() -> None:
    """A consumer's thread that is still reading ahead when the interpreter ends would abort the process, or hang it."""
    streams = [own for ref in _STREAMS.copy() if (own := ref()) is not None and own.process == os.getpid()]
    for stream in streams:
        stream.refuse_other_threads()
    if streams:
        # Such a thread needs the GIL a few more times, in pyarrow's code, where nothing tells when it is done.
        del streams, stream
        time.sleep(_SECONDS_TO_LEAVE)


def c_stream(view: View, requested_schema: Any) -> Any:
    batches = _Batches(view)
    _STREAMS.add(weakref.ref(batches, _STREAMS.discard))
    return pa.RecordBatchReader.from_batches(layout_of(view).schema, batches).__arrow_c_stream__(requested_schema)
