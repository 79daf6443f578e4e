"""Finding small leaks. tracemalloc counts every thread, and pytest-xdist has one that takes messages at any moment."""

import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import snapshot_io

_FRAMES = 3  # Enough to reach our code from inside numpy. Each frame makes tracing slower.
_OUR_FOLDERS = (str(Path(snapshot_io.__file__).parent), str(Path(__file__).parents[1]))


@contextmanager
def tracing():
    tracemalloc.start(_FRAMES)
    try:
        yield
    finally:
        tracemalloc.stop()


def kept_bytes():
    """What the package and the tests have allocated since `tracing` began, and not yet freed."""
    tracebacks = tracemalloc.take_snapshot().statistics("traceback")
    return sum(one.size for one in tracebacks if _is_ours([frame.filename for frame in one.traceback]))


def _is_ours(files):
    return __file__ not in files and any(file.startswith(_OUR_FOLDERS) for file in files)
