import gc
import os
import shutil
import signal
import tarfile

import pytest
from hypothesis import HealthCheck, settings

from tests.support.azure import running_azure
from tests.support.corpus import CORPUS
from tests.support.ftp import serving_ftp
from tests.support.optional import need
from tests.support.s3 import running_s3
from tests.support.threads import BorrowedThreads
from tests.support.web import serving

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Otherwise gcsfs asks Google what kind a bucket is. It reads this once, when it is imported.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
# Otherwise gcsfs may ask a metadata server what kind of machine this is.
os.environ["GCSFS_NO_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests, and all of Hypothesis's examples")
    parser.addoption("--every-offset", action="store_true", help="let the slow tests damage each byte of a snapshot")


def runs_everything(config):
    return config.getoption("--slow") or bool(os.environ.get("CI"))


def pytest_configure(config):
    # A shell starts a background job with Ctrl-C ignored, and the tests send it to themselves and their children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Some tests run pytest in a child, which would otherwise start workers of its own.
    os.environ.pop("PYTEST_ADDOPTS", None)
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        max_examples=100 if runs_everything(config) else 10,
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not runs_everything(config):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    # Each full collection would otherwise walk through all of TensorFlow and torch.
    gc.freeze()


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(request, monkeypatch):
    """Only a power cut shows what fsync does. The tests of storage and all child processes keep the real one."""
    if request.path.parent.name != "storage":
        monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(params=["columnar", "tensorflow"])
def format(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.snap"


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    with tarfile.open(CORPUS) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def copy_of(corpus, path):
    """Copies one of TensorFlow's snapshots to `path`, where a test may damage it."""
    return lambda case: shutil.copytree(corpus / case / "snapshot", path)


@pytest.fixture
def borrowed_threads(monkeypatch):
    return BorrowedThreads(monkeypatch)


@pytest.fixture(scope="session")
def s3_server():
    with running_s3() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    s3_server.reset()
    return s3_server


@pytest.fixture(scope="session")
def azure_server():
    with running_azure() as server:
        yield server


@pytest.fixture
def azure(azure_server):
    azure_server.reset()
    return azure_server


@pytest.fixture
def web(tmp_path):
    need("fsspec"), need("aiohttp")
    with serving(tmp_path) as server:
        yield server


@pytest.fixture
def ftp(tmp_path):
    need("fsspec")
    with serving_ftp(tmp_path) as server:
        yield server


@pytest.fixture
def no_waiting(monkeypatch):
    """Retries follow each other at once."""
    need("fsspec")
    monkeypatch.setattr("snapshot_io._storage.remote._RETRY_DELAYS", (0, 0, 0, 0))
