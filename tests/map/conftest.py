from concurrent.futures import Executor, Future, ThreadPoolExecutor

import pytest

from snapshot_io._interchange import jsonl_importer
from snapshot_io._ops import convert, shared_import, workers
from snapshot_io._ops import map as mapping


class _Forgetful(dict):
    def __setitem__(self, token, job):
        pass


class Elsewhere(Executor):
    """Runs each task at once, on a pickled copy of its job as another process would. `sent` has the tasks' sizes."""

    def __init__(self):
        self.sent = []

    def submit(self, function, token, job, task):
        self.sent.append(len(task))
        future = Future()
        future.set_result(function(token, job, task))
        return future


@pytest.fixture
def elsewhere(monkeypatch):
    """It also stands in for the processes that a call would start."""
    executor = Elsewhere()
    monkeypatch.setattr(workers, "_own_jobs", _Forgetful())
    monkeypatch.setattr(workers.Workers, "_start_processes", lambda self: executor)
    return executor


@pytest.fixture
def ways(elsewhere):
    """The options for several ways to run one job."""
    with ThreadPoolExecutor(3) as threads:
        yield [{"processes": 1}, {"processes": 2}, {"executor": threads}]


@pytest.fixture
def small_sections(monkeypatch):
    for module in (mapping, shared_import):
        monkeypatch.setattr(module, "SECTION_BYTES", 300)
    monkeypatch.setattr(mapping, "_SECTION_BYTES_FOR_EACH", 1)
    monkeypatch.setattr(convert, "_LEAST_SHARED_BYTES", 0)
    monkeypatch.setattr(jsonl_importer, "_PIECE_BYTES", 128)
