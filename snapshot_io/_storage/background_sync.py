"""Syncing a local file while it is still being written, so that the sync at its end has little left to wait for."""

import _thread
import os
import sys


def can_sync_early(descriptor: int) -> bool:
    """Only on a disk's own file system. On a mounted bucket, a sync uploads the whole file, and may end it."""
    return sys.platform == "linux" and os.major(os.fstat(descriptor).st_dev) != 0


class BackgroundSync:
    """One sync on a thread of its own. As in the writer's Workers, that is a bare thread, which a signal can't hang."""

    def __init__(self, descriptor: int) -> None:
        self.is_done = False
        self.error: OSError | None = None  # The system reports a failure once, so a later sync may not show it.
        self._process, self._thread = os.getpid(), 0
        self._finished = _thread.allocate_lock()
        self._finished.acquire()
        try:
            self._descriptor = os.dup(descriptor)
        except OSError:
            self.is_done = True
            return
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # The interpreter is shutting down, or has no thread to spare.
            self._run()

    def _run(self) -> None:
        self._thread = _thread.get_ident()
        try:
            try:
                os.fsync(self._descriptor)
            finally:
                os.close(self._descriptor)
        except OSError as error:
            self.error = error.with_traceback(None)
        finally:
            self.is_done = True
            self._finished.release()

    def wait(self) -> None:
        # The thread is gone in a forked child and at exit, and a finalizer may call this on the thread itself.
        can_end = self._process == os.getpid() and self._thread != _thread.get_ident() and not sys.is_finalizing()
        if can_end and not self.is_done:
            self._finished.acquire()
            self._finished.release()
