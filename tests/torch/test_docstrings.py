import pytest

from tests.support.docstrings import faults_in, run_example, with_examples
from tests.support.optional import need

torch = need("torch")
module = need("snapshot_io.torch")


def test_everything_public_explains_itself_and_its_parameters():
    assert faults_in(module) == []


@pytest.mark.parametrize("name", with_examples(module))
def test_example(name, tmp_path):
    run_example(module, name, tmp_path, torch=torch, SnapshotDataset=module.SnapshotDataset, collate=module.collate)
