"""JAX on two processes, for real, directly and through Grain."""

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.ranks import need_on_ranks, observe_on_ranks

pytestmark = pytest.mark.slow
COUNT = 96
WAYS = pytest.mark.parametrize("way", ["loader", "grain"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    need_on_ranks("jax", "grain")
    folder = tmp_path_factory.mktemp("jax")
    sio.write(folder / "data", ({"id": i, "tokens": np.arange(i % 7, dtype=np.int32)} for i in range(COUNT)))
    return observe_on_ranks("tests.jax.program", folder, 2)[0]


@WAYS
def test_each_epoch_has_its_own_order_and_every_element_once(ranks, way):
    first, second = (np.ravel([rank[way]["epochs"][epoch] for rank in ranks]).tolist() for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(COUNT))
    assert first != second


@WAYS
def test_a_resume_gives_the_same_batches_and_weights_from_a_step_that_is_compiled_once(ranks, way):
    weight = ranks[0][way]["weights"][0]
    for seen in (rank[way] for rank in ranks):
        assert seen["rest"] == seen["epochs"][0][5:] + seen["epochs"][1]
        assert (seen["weights"], seen["compilations"]) == ([weight, weight], 1)
    assert 0 < weight < 0.9


def test_grains_checkpoints_survive_moving_the_data_and_tell_views_apart(ranks):
    assert sorted(ranks[0]["checkpoints"]["seen"]) == list(range(1, COUNT))
    assert "DataSource in checkpoint does not match" in ranks[0]["checkpoints"]["refusal"]


def test_a_loader_asks_for_its_rank(ranks):
    assert all("one of 2 in a group" in str(rank["without rank"]) for rank in ranks)
