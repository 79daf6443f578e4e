"""The workers of a job: the caller itself, a pool of processes, or the user's executor.

A task names its job by a token. A process that doesn't know the token says so, and gets the task again with the job,
which it then keeps. So a function is sent and unpickled once for each process, whatever the executor.
"""

import functools
import io
import marshal
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import suppress
from multiprocessing import Pipe, current_process
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from snapshot_io._base.errors import Problem, SnapshotError
from snapshot_io._ops.fingerprint import CACHED
from snapshot_io._storage.secrets import Credentials

Job = Callable[[Any], Any]

_MOST_WORKERS = 1024
# Each of these libraries would otherwise start a thread for every core in every process.
_THREAD_LIMITS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "RAYON")
_own_jobs: dict[str, Job] = {}  # Those that this process has begun.
_latest_job: dict[str, Job] = {}  # The one that it has last been sent.
_receiving = threading.Lock()


def default_processes() -> int:
    from loky import cpu_count  # It knows a container's quota.

    return 1 if current_process().daemon else int(cpu_count())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler for what is sent to workers, and never stored."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Credentials):  # Another machine lacks the key that they are otherwise sealed with.
            return Credentials, tuple(value)
        if isinstance(value, CodeType):  # cloudpickle may leave out its file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        # By itself, such a function is pickled as its name, which a worker can't find in a script or a notebook.
        if isinstance(value, CACHED):
            unnamed = ("__main__", *cloudpickle.list_registry_pickle_by_value())
            if value.__module__ in unnamed or "<locals>" in value.__qualname__:
                return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def _pickled_with(module: ModuleType | None, value: Any) -> bytes:
    """A module is sent like a script if it can be. Imported anew, it would lack what the program has set in it."""
    if module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
        try:
            with suppress(Exception):
                return pickled(value)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    return pickled(value)


class WorkerTraceback(Exception):
    """The traceback that an exception had in a worker, as its cause."""


class _Raised(NamedTuple):
    """An exception on its way from a worker. Pickle alone calls its class with its `args`, which may not be right."""

    kind: type[BaseException]
    whole: bytes
    arguments: list[bytes]
    attributes: dict[str, bytes]
    text: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "_Raised":
        def sendable(value: Any) -> bytes:
            try:
                cloudpickle.loads(data := pickled(value))
                return data
            except Exception:
                return pickled(repr(value))

        attributes = {name: sendable(value) for name, value in vars(error).items()}
        trace = "".join(traceback.format_exception(error))
        return cls(type(error), sendable(error), list(map(sendable, error.args)), attributes, str(error), trace)

    def rebuilt(self) -> BaseException:
        error = cloudpickle.loads(self.whole)
        if type(error) is not self.kind or str(error) != self.text:
            error = self.kind.__new__(self.kind)
            error.args = tuple(map(cloudpickle.loads, self.arguments))
        vars(error).update({name: cloudpickle.loads(value) for name, value in self.attributes.items()})
        error.__cause__ = WorkerTraceback(f"\n{self.trace.rstrip()}")
        return error


def _run(token: str, sent_job: bytes | None, task: bytes) -> tuple[str, bytes | None]:
    """In a worker. Returns its name, and the pickled result unless it needs the job."""
    name = f"{hash(current_process())} {os.getpid()} {threading.get_ident()}"
    try:
        with _receiving:
            job = _own_jobs.get(token) or _latest_job.get(token)
            if job is None and sent_job is not None:
                _latest_job.clear()
                job = _latest_job[token] = cloudpickle.loads(sent_job)
        return name, None if job is None else pickled(job(cloudpickle.loads(task)))
    except BaseException as error:
        return name, pickled(_Raised.of(error))
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()


def _start_worker(lifeline: Any) -> None:
    def end_with_the_caller() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    threading.Thread(target=end_with_the_caller, daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: None)  # A Ctrl-C is the caller's to deal with.
    # loky replaces a process that has grown by 300 MB, as if it leaked. A model would be loaded again and again.
    vars(sys.modules["loky.process_executor"])["_MAX_MEMORY_LEAK_SIZE"] = sys.maxsize


class Workers:
    """The tasks of one job that are under way. `count` is the number of workers, as far as it is known."""

    def __init__(self, job: Job, module: ModuleType | None, processes: int | None, executor: Executor | None) -> None:
        """`module` is the user's one that the job's function comes from."""
        self.count = processes or 1
        self.is_caller = executor is None and self.count == 1
        self.may_run_here = self.is_caller or executor is not None  # That may have threads.
        self._job, self._module, self._token = job, module, os.urandom(16).hex()
        self._sent_job: bytes | None = None
        self._executor = executor
        self._seen: set[str] | None = set() if processes is None else None
        self._lifeline: tuple[Any, ...] = ()  # A pipe that no one writes to, if the processes are our own.
        self._running: dict[Future[Any], tuple[Any, bytes]] = {}

    @property
    def has_room(self) -> bool:
        """Each worker has a task in waiting. That also finds an executor's workers, whose number no call tells."""
        return len(self._running) < (1 if self.is_caller else 2 * self.count)

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def submit(self, task: Any, own: Any) -> None:
        """`own` comes back with the result."""
        if self.is_caller:
            self._running[Future()] = (own, task)
            return
        _own_jobs[self._token] = self._job
        self._send(own, pickled(task), None)

    def _send(self, own: Any, task: bytes, job: bytes | None) -> None:
        if self._executor is None:
            self._pickled_job()  # A function that can't be sent is refused before any process starts.
            self._executor = self._start_processes()
        try:
            self._running[self._executor.submit(_run, self._token, job, task)] = own, task
        except BrokenExecutor as error:
            raise _died() from error

    def _start_processes(self) -> Any:
        from loky import ProcessPoolExecutor

        threads = str(max(1, default_processes() // self.count))
        limits = {name: os.environ.get(name, threads) for name in map("{}_NUM_THREADS".format, _THREAD_LIMITS)}
        self._lifeline = Pipe(duplex=False)
        return ProcessPoolExecutor(self.count, initializer=_start_worker, initargs=self._lifeline[:1], env=limits)

    def _pickled_job(self) -> bytes:
        try:
            self._sent_job = self._sent_job or _pickled_with(self._module, self._job)
        except Exception as error:
            what = f"The function can't be sent to other processes, because of something that it uses: {error}."
            advice = "Make that object inside a function with @functools.cache, and call that. Or pass processes=1."
            raise TypeError(Problem(what, advice)) from error
        return self._sent_job

    def next_result(self) -> tuple[Any, Any]:
        """Wait for any task, and give what was submitted with it and its result or its exception."""
        if self.is_caller:
            own, task = self._running.popitem()[1]
            try:
                return own, self._job(task)
            except Exception as error:
                return own, error
        while True:
            done = wait(self._running, return_when=FIRST_COMPLETED).done
            future = next(one for one in self._running if one in done)
            own, task = self._running.pop(future)
            try:
                worker, data = future.result()
            except BrokenExecutor as error:
                raise _died() from error
            if self._seen is not None and self.count < _MOST_WORKERS:
                self._seen.add(worker)
                self.count = len(self._seen)
            if data is None:
                self._send(own, task, self._pickled_job())
            else:
                result = cloudpickle.loads(data)
                return own, result.rebuilt() if isinstance(result, _Raised) else result

    def close(self, waits: bool = True) -> None:
        """Our own processes end at once. Another executor's tasks can only be waited for."""
        executor: Any = self._executor
        if self._lifeline:
            executor.shutdown(kill_workers=self.is_busy or not waits)
            for end in self._lifeline:
                end.close()
        elif not self.is_caller:
            begun = [future for future in self._running if not future.cancel()]
            wait(begun if waits else [])
        self._lifeline = ()
        self._running.clear()
        _own_jobs.pop(self._token, None)


def _died() -> SnapshotError:
    what = "A worker's process has died, as happens when memory runs out or the function crashes it."
    advice = 'With mode="resume", the finished parts are kept for the next call. Fewer processes need less memory.'
    return SnapshotError(Problem(what, advice, "Fewer --processes need less memory."))
