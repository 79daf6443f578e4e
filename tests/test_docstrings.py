"""The public docstrings serve without the manual. Those of torch and Ray are checked with their other tests."""

import pytest

import snapshot_io as sio
from tests.support.docstrings import faults_in, run_example, with_examples


def test_everything_public_explains_itself_and_its_parameters():
    assert faults_in(sio) == []


def test_the_examples_are_found():
    assert {"write", "Snapshot", "Snapshot.take"} <= set(with_examples(sio))


@pytest.mark.parametrize("name", with_examples(sio))
def test_example(name, tmp_path):
    run_example(sio, name, tmp_path)
