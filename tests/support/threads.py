"""Watching the writer's threads, which `threading` doesn't know of."""

import _thread
import threading

_PATIENCE_SECONDS = 30


class WriterThreads:
    """Notes each as it is started. `sys._current_frames()` would miss one that has yet to get its first turn."""

    def __init__(self, monkeypatch):
        self._ends = []
        self._start = _thread.start_new_thread
        monkeypatch.setattr(_thread, "start_new_thread", self._start_and_note)

    def _start_and_note(self, function, arguments):
        end = threading.Event()

        def run():
            try:
                function(*arguments)
            finally:
                end.set()

        self._ends.append(end)
        return self._start(run, ())

    @property
    def started(self):
        return len(self._ends)

    def all_end(self):
        return all(end.wait(_PATIENCE_SECONDS) for end in self._ends)
