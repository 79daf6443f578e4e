"""Interrupting the package at a chosen line, as a signal would."""

import os
import signal
import sys
from collections import Counter
from contextlib import contextmanager

import snapshot_io as sio

PACKAGE = os.path.dirname(sio.__file__)


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


class Injection:
    """Counts the lines that this thread runs in `files`, and interrupts at `place`: a file, a line and a visit."""

    def __init__(self, files, place=None):
        self.files = tuple(os.path.join(PACKAGE, name) for name in files)
        self.place = place
        self.visits = Counter()
        self.has_fired = False

    @contextmanager
    def calling(self, interrupt):
        def on_line(frame, event, argument):
            if event == "line" and not self.has_fired:
                line = frame.f_code.co_filename, frame.f_lineno
                self.visits[line] += 1
                if (*line, self.visits[line]) == self.place:
                    self.has_fired = True
                    interrupt()
            return on_line

        previous = sys.gettrace()
        sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(self.files) else None)
        try:
            yield
        finally:
            sys.settrace(previous)


def at_every_line(trial, files=("",), visits=3):
    """Run `trial(injection)` once to see its lines, and then for the first, last and middle visit to each."""
    survey = Injection(files)
    trial(survey)
    fired = 0
    for line, count in survey.visits.items():
        for visit in sorted(set([count, 1, count // 2 + 1][:visits])):
            injection = Injection(files, (*line, visit))
            try:
                trial(injection)
            except BaseException as error:
                raise AssertionError(f"After an interruption at {line[0]}:{line[1]}, visit {visit}") from error
            fired += injection.has_fired
    # Threads make the path vary a little from run to run.
    assert fired > len(survey.visits) / 2 > 5
