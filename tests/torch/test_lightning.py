"""Lightning on two gloo ranks, for real, against the batches of a plain loader with `set_epoch`."""

import functools
import os
import re

import pytest

from tests.support.pages import ROOT
from tests.support.ranks import need_on_ranks, observe_on_ranks
from tests.torch.programs.common import COUNT, flat, plain_epoch, result_of, write_data

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")]
LOADERS = [("no workers", 0), ("workers", 2), ("persistent", 2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need_on_ranks("torchdata", "lightning")
    folder = tmp_path_factory.mktemp("lightning")
    write_data(folder)
    return folder


@pytest.fixture(scope="module")
def observed(folder):
    """The entry points are those of this checkout, whenever it was installed."""
    pattern = r'\[project\.entry-points\."(.+)"\]\nsnapshot_io = "(.+)"'
    points = re.findall(pattern, (ROOT / "pyproject.toml").read_text())
    (metadata := folder / "snapshot_io-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: snapshot-io\n")
    sections = [f"[{group}]\nsnapshot_io = {factory}\n" for group, factory in points]
    (metadata / "entry_points.txt").write_text("".join(sections))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        return observe_on_ranks("tests.torch.programs.lightning_loops", folder, 2)[0]


@functools.cache
def expected(folder, workers, rank):
    return [plain_epoch(folder, epoch, workers, rank, 2) for epoch in range(4)]


def epochs_of(observed, name, kind="training"):
    return [list(result[kind].values()) for result in result_of(observed, name)]


@pytest.mark.parametrize(
    ("name", "workers"),
    [("plain workers", 2), *((f"stateful {name}", count) for name, count in LOADERS)],
)
def test_each_epoch_has_its_own_order_and_every_element_once(observed, folder, name, workers):
    first, second = epochs_of(observed, name)
    assert [first, second] == [expected(folder, workers, rank) for rank in range(2)]
    assert len({tuple(flat(epoch)) for epoch in first}) == 4
    assert all(sorted(flat(ours + theirs)) == list(range(COUNT)) for ours, theirs in zip(first, second, strict=True))


@pytest.mark.parametrize(("name", "workers"), LOADERS)
def test_resuming_from_a_checkpoint(observed, folder, name, workers):
    for rank in range(2):
        epochs = expected(folder, workers, rank)
        assert epochs_of(observed, f"resumed {name} within")[rank] == [epochs[1][5:], *epochs[2:]]
        assert epochs_of(observed, f"resumed {name} epoch end")[rank] == epochs[2:]
        # The loader restores whose turn it was, though a new epoch begins.
        third, fourth = epochs_of(observed, f"resumed {name} last batch")[rank]
        assert (sorted(third), fourth) == (sorted(epochs[2]), epochs[3])
        assert workers or third == epochs[2]


def test_a_spawned_worker_of_a_loader_without_a_state_gets_the_epoch_of_the_checkpoint(observed, folder):
    assert epochs_of(observed, "plain spawned") == [expected(folder, 0, rank)[1:] for rank in range(2)]


def test_both_of_lightnings_packages_get_the_callback(observed):
    assert result_of(observed, "callbacks") == [[True, True]] * 2


def test_each_validation_is_an_epoch_too(observed, folder):
    assert epochs_of(observed, "stateful no workers", "validation")[0] == expected(folder, 0, 0)


def test_epochs_of_very_few_steps(observed, folder):
    assert epochs_of(observed, "short epochs") == [[epoch[:2] for epoch in expected(folder, 2, r)] for r in range(2)]


def test_a_program_that_calls_set_epoch_is_obeyed(observed, folder):
    assert epochs_of(observed, "own epochs")[0] == [expected(folder, 0, 0)[epoch] for epoch in (0, 0, 1, 1)]


@pytest.mark.parametrize("name", ["fabric", "fabric with set_epoch"])
def test_fabric_gets_a_new_epoch_in_each_pass(observed, folder, name):
    assert result_of(observed, name) == [expected(folder, 0, rank) for rank in range(2)]


def test_without_the_entry_point_an_epoch_must_be_chosen(observed):
    assert all("install it again" in rank["unregistered"]["error"] for rank in observed)
    assert result_of(observed, "unregistered with set_epoch") == result_of(observed, "fabric with set_epoch")
