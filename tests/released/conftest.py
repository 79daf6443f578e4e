import pytest

from tests.released.observe import unpack_snapshots


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder of snapshots that commit b34acd6 and TensorFlow wrote."""
    return unpack_snapshots(tmp_path_factory.mktemp("released"))
