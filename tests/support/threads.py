"""Watching the pool's threads, which `threading` doesn't know of."""

from snapshot_io._base import threads

_PATIENCE_SECONDS = 30


class BorrowedThreads:
    """The threads that queues have borrowed since this was made."""

    def __init__(self, monkeypatch):
        self._loans = []
        start = threads._POOL.start

        def note_and_start(loan):
            self._loans.append(loan)
            return start(loan)

        monkeypatch.setattr(threads._POOL, "start", note_and_start)

    @property
    def count(self):
        return len(self._loans)

    @property
    def are_back(self):
        return all(loan.is_done for loan in self._loans)

    def come_back(self):
        for loan in self._loans:
            loan.wait(_PATIENCE_SECONDS)
        return self.are_back
