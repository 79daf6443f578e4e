"""Plain PyTorch on two gloo ranks, for real."""

import pytest

from tests.support.ranks import need_on_ranks, observe_on_ranks
from tests.torch.programs.common import COUNT, flat, plain_epoch, write_data

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need_on_ranks("torchdata")
    folder = tmp_path_factory.mktemp("distributed")
    write_data(folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return observe_on_ranks("tests.torch.programs.distributed", folder, 2)[0]


def test_each_epoch_has_its_own_order_and_every_row_once(ranks, folder):
    from tests.torch.programs.distributed import rows_of

    first, second = (flat(flat(rank["epochs"][epoch] for rank in ranks)) for epoch in range(2))
    assert sorted(first) == sorted(second) == sorted(rows_of(folder).to_numpy()["tokens"].tolist())
    assert first != second


def test_one_ranks_state_resumes_both_to_the_same_weights(ranks):
    for rank in ranks:
        whole, resumed, stopped = rank["weights"]
        assert rank["resumed"] == [rank["epochs"][0][3:], rank["epochs"][1]]
        assert whole == resumed == ranks[0]["weights"][0] != stopped


def test_ranks_that_share_a_model_get_the_same_batches(ranks, folder):
    assert [rank["tensor parallel"] for rank in ranks] == [plain_epoch(folder, 0)] * 2
    assert [rank["data parallel"] for rank in ranks] == [plain_epoch(folder, 0, rank=r, ranks=2) for r in range(2)]


def test_forked_and_spawned_workers_know_their_rank_and_give_as_many_batches(ranks):
    assert [len(rank["short"]) for rank in ranks] == [2, 2]
    assert sorted(flat(flat(rank["short"] for rank in ranks))) == list(range(COUNT))


def test_a_loader_asks_for_its_rank(ranks):
    assert all("one of 2 in a group" in error for rank in ranks for error in rank["no rank"])


def test_one_rank_may_look_at_a_batch(ranks, folder):
    assert [rank["looked at"] for rank in ranks] == [plain_epoch(folder, 0, 2, rank, 2) for rank in range(2)]
    assert [rank["all looked at"] for rank in ranks] == [plain_epoch(folder, 0)] * 2
