"""Accelerate's prepared loaders and the Hugging Face Trainer, for real, against the batches of a plain loader."""

import functools

import pytest

from tests.support.ranks import need_on_ranks, observe_on_ranks
from tests.torch.programs.common import (
    COUNT,
    ONE_PROCESS,
    STEPS,
    TRAINERS,
    flat,
    plain_epoch,
    result_of,
    text_of,
    write_data,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork"),
]
MODES = pytest.mark.parametrize("mode", ["dispatch", "shard"])
WORKERS = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need_on_ranks("torchdata", "accelerate", "transformers")
    folder = tmp_path_factory.mktemp("accelerate")
    write_data(folder)
    return folder


@pytest.fixture(scope="module")
def groups(folder):
    return observe_on_ranks("tests.torch.programs.accelerated", folder, 1, 2)


@pytest.fixture
def one(groups):
    return groups[0]


@pytest.fixture
def two(groups):
    return groups[1]


def as_steps(ranks):
    """The elements of each step, over all ranks."""
    return [flat(batches) for batches in zip(*ranks, strict=True)]


def passes(results):
    return [as_steps(ranks) for ranks in zip(*results, strict=True)]


@functools.cache
def expected(folder, mode, workers, epoch):
    """The steps of an epoch on two ranks."""
    if mode == "shard":
        steps = as_steps([plain_epoch(folder, epoch, workers, rank, 2) for rank in range(2)])
    else:
        batches = plain_epoch(folder, epoch, workers)
        steps = [flat(batches[first : first + 2]) for first in range(0, len(batches), 2)]
    assert (len(steps), sorted(flat(steps))) == (STEPS, list(range(COUNT)))
    return steps


def assert_three_epochs(two, name, folder, mode, workers):
    results = result_of(two, name)
    assert [result["len"] for result in results] == [STEPS, STEPS]
    epochs = passes(result["epochs"] for result in results)
    assert epochs == [expected(folder, mode, workers, epoch) for epoch in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]


def rest_of_saved_epoch(folder):
    """What is left of epoch 1 after five steps on two ranks."""
    return sorted(flat(expected(folder, "shard", 0, 1)[5:]))


@MODES
@WORKERS
def test_each_epoch_has_every_element_once(two, folder, mode, workers):
    assert_three_epochs(two, f"epochs {mode} {workers}", folder, mode, workers)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("length first shard", "shard"), ("drop_last", "shard"), ("told shard", "shard"), ("told dispatch", "dispatch")],
)
def test_the_length_before_the_first_pass(two, folder, name, mode):
    assert_three_epochs(two, name, folder, mode, 0)


@MODES
def test_a_plain_loader_reads_the_same_dataset_between_two_passes(two, folder, mode):
    for name, workers, steps in [("between {}", 0, STEPS), ("after break {} 0", 0, 11), ("after break {} 2", 2, 11)]:
        first, plain, last = passes(result_of(two, "plain " + name.format(mode)))
        assert first == expected(folder, mode, workers, 0)[:steps]
        assert (plain, last) == (expected(folder, "shard", workers, 1), expected(folder, mode, workers, 2))


def test_spawned_persistent_workers(two, folder):
    assert_three_epochs(two, "spawned shard", folder, "shard", 0)


def test_ranks_that_were_given_and_a_loader_that_was_left_out(two, folder):
    assert_three_epochs(two, "given ranks", folder, "dispatch", 0)
    assert as_steps(result_of(two, "left out")) == expected(folder, "shard", 0, 0)


def test_split_batches(two, folder):
    epochs = passes(result["epochs"] for result in result_of(two, "split"))
    assert epochs == [plain_epoch(folder, epoch) for epoch in range(3)]


@MODES
@pytest.mark.parametrize("receiver", ["dataset", "loader"])
def test_passes_go_on_from_the_epoch_that_was_set(two, folder, mode, receiver):
    got = passes(result_of(two, f"{receiver}.set_epoch {mode} 0"))
    assert got == [expected(folder, mode, 0, epoch) for epoch in (1, 2)]


@MODES
@WORKERS
def test_passes_go_on_from_a_loaded_state(two, folder, mode, workers):
    rest, following = passes(result_of(two, f"loaded {mode} {workers}"))
    assert (sorted(flat(rest)), following) == (rest_of_saved_epoch(folder), expected(folder, mode, workers, 2))


def test_a_dispatcher_drops_nothing_after_a_state_of_other_batches(two):
    first, second = result_of(two, "from other ranks")
    rest = as_steps([first["rest"], second["rest"]])
    assert set(flat(first["seen"] + rest)) == set(range(COUNT))
    assert len(flat(first["seen"] + rest)) == COUNT + 1  # Accelerate repeats one to fill the last step.


@MODES
@WORKERS
def test_a_pass_that_is_left_early_is_an_epoch(two, folder, mode, workers):
    got = passes(result_of(two, f"left early {mode} {workers}"))
    assert got == [expected(folder, mode, workers, epoch)[:11] for epoch in range(3)]


@WORKERS
def test_one_process_may_look_at_a_batch(two, folder, workers):
    assert as_steps(result_of(two, f"looked at {workers}")) == expected(folder, "shard", workers, 0)


@MODES
def test_the_state_of_a_finished_pass_leaves_the_next_epoch_as_it_was_set(one, two, folder, mode):
    assert passes(result_of(two, f"stateful next epoch {mode}")) == [expected(folder, mode, 0, e) for e in (2, 3)]
    assert result_of(one, f"stateful next epoch {mode}") == [[plain_epoch(folder, epoch) for epoch in (2, 3)]]
    assert result_of(one, "stateful same epoch") == [[[], plain_epoch(folder, 2)]]


@MODES
def test_skipping_the_first_batches(two, folder, mode):
    assert as_steps(result_of(two, f"skipped {mode} 0")) == expected(folder, mode, 0, 1)[5:]


def test_a_stateful_loader_skips_nothing_after_the_skipping_one(two, folder):
    first, second = (expected(folder, "shard", 0, epoch) for epoch in (1, 2))
    assert passes(result_of(two, "skipped and stateful")) == [first[5:], second]


@pytest.mark.parametrize(("mode", "workers"), ONE_PROCESS)
def test_a_stateful_loader_on_one_process(one, folder, mode, workers):
    first, second, third = (plain_epoch(folder, epoch, workers) for epoch in (1, 2, 3))
    assert result_of(one, f"stateful within {mode} {workers}") == [[first[5:], second]]
    assert result_of(one, f"stateful with epoch {mode} {workers}") == [[first[5:], second]]
    assert result_of(one, f"stateful after {mode} {workers}") == [[second, third]]
    assert result_of(one, f"stateful set_epoch {mode} {workers}") == [[first, second]]
    ((rest, following),) = result_of(one, f"stateful loaded {mode} {workers}")
    assert (sorted(flat(rest)), following) == (sorted(flat(plain_epoch(folder, 1)[5:])), second)


@WORKERS
def test_a_stateful_shard_needs_to_be_told_the_epoch(two, folder, workers):
    first, second = (expected(folder, "shard", workers, epoch) for epoch in (1, 2))
    assert passes(result_of(two, f"stateful with epoch shard {workers}")) == [first[5:], second]
    assert passes(result_of(two, f"stateful set_epoch shard {workers}")) == [first, second]
    rest, following = passes(result_of(two, f"stateful loaded shard {workers}"))
    assert (sorted(flat(rest)), following) == (rest_of_saved_epoch(folder), second)
    for where in ("within", "after"):
        assert all("Call loader.set_epoch" in rank[f"stateful {where} shard {workers}"]["error"] for rank in two)


@WORKERS
def test_a_stateful_dispatcher_resumes_only_between_epochs(two, folder, workers):
    got = passes(result_of(two, f"stateful after dispatch {workers}"))
    assert got == [expected(folder, "dispatch", workers, epoch) for epoch in (2, 3)]
    assert all("only read ahead" in rank["state of dispatcher"]["error"] for rank in two)
    for case in ("within", "with epoch"):
        assert all("Leave the loader out" in rank[f"stateful {case} dispatch {workers}"]["error"] for rank in two)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("other ranks", "world_size=3"),
        ("odd split", "a multiple of 2"),
        ("shard of no batch size", "itemgetter(0)"),
        ("batches of batches", "itemgetter(0)"),
    ],
)
def test_settings_that_cannot_work_are_refused_on_several_processes_only(one, two, name, advice):
    assert all(advice in rank[name]["error"] for rank in two)
    assert result_of(one, name)[0]["epochs"]


def test_a_resume_that_would_leave_out_or_repeat_batches_is_refused(one, two):
    for report in (one[0]["own state within"], two[0]["own state within"], two[1]["own state after"]):
        assert "reads ahead" in report["error"]
    assert all("reads ahead" in rank["own state of stateful"]["error"] for rank in one + two)
    assert result_of(one, "own state after") == [None]
    for rank in one + two:
        assert "skip batches on top" in rank["skipped twice"]["error"]
        assert "Call loader.set_epoch" in rank["skipped in no epoch"]["error"]
        assert "goes back from a loaded state" in rank["counted from zero"]["error"]


@pytest.mark.parametrize(("mode", "workers"), TRAINERS)
def test_the_trainer_and_its_checkpoints(two, folder, mode, workers):
    epochs = [expected(folder, mode, workers, epoch) for epoch in range(3)]
    assert passes(result_of(two, f"trainer {mode} {workers}")) == epochs
    assert passes(result_of(two, f"trainer resumed {mode} {workers}")) == [epochs[1][5:], epochs[2]]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("length first dispatch", "it is 25. Pass dispatch_batches=True"),
        ("plain after length", "it is 13. Give each loader"),
        ("plain after set_epoch", "unfinished. Give each loader"),
        ("trainer untold", "Pass dispatch_batches=True"),
        ("chained untold", "Pass dispatch_batches=False"),
        ("hidden untold", "pass dispatch_batches=False"),
        ("told otherwise", "Pass dispatch_batches=True"),
        ("told and left out", "leave dispatch_batches out"),
        ("told another rank", "the same place"),
        ("chained shard", "rank=0 and world_size=1"),
        ("shard of several batches", "itemgetter(0)"),
        ("trainer loaded", "resumes by itself"),
    ],
)
def test_what_would_be_divided_twice_or_not_at_all_or_come_again_is_refused(two, name, advice):
    assert all(advice in rank[name]["error"] for rank in two)


def test_a_dataset_within_another_or_beside_another(two, folder):
    for name, mode in [("chained", "dispatch"), ("hidden", "dispatch"), ("beside another", "shard")]:
        assert as_steps(result_of(two, name)) == expected(folder, mode, 0, 0)


@MODES
def test_set_epoch_is_obeyed_after_a_pass_that_was_left_early(two, folder, mode):
    got = passes(result_of(two, f"chosen again {mode}"))
    assert got == [expected(folder, mode, 0, epoch)[:11] for epoch in (0, 0, 1, 1, 2)]


def test_prepare_does_not_use_up_a_chosen_epoch(one, folder):
    assert result_of(one, "chosen before prepare") == [plain_epoch(folder, 1, 2)]


def test_a_look_at_a_batch_leaves_a_loaded_state(one, two, folder):
    assert result_of(one, "looked at state") == [plain_epoch(folder, 1)[5:]]
    assert sorted(flat(flat(result_of(two, "looked at state")))) == rest_of_saved_epoch(folder)


@pytest.mark.parametrize("name", ["texts left out", "texts shard"])
def test_text_and_varying_lengths_reach_each_rank(two, name):
    rows = [row for batch in flat(result_of(two, name)) for row in zip(*batch, strict=True)]
    assert sorted(rows) == [tuple(text_of(number).values()) for number in range(COUNT)]


def test_a_dispatcher_is_refused_what_it_cannot_send_and_takes_it_once_it_is_padded(two):
    assert all("field 'text'" in rank["texts dispatch"]["error"] for rank in two)
    epochs = passes(result["epochs"] for result in result_of(two, "texts padded for dispatch"))
    assert [sorted(flat(epoch)) for epoch in epochs] == [list(range(COUNT))] * 3


@pytest.mark.parametrize("name", ["batches", "elements"])
def test_the_trainer_with_text_and_varying_lengths(two, name):
    """Its model checks the texts and tokens."""
    epochs, resumed = (passes(result_of(two, f"trainer of {name}{how}")) for how in ("", " resumed"))
    assert [sorted(flat(epoch)) for epoch in epochs] == [list(range(COUNT))] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert flat(resumed) == flat(epochs)[18:]


def test_single_elements_from_workers_are_refused_unless_they_fill_their_steps(two):
    assert all("at most one worker" in rank["elements from workers"]["error"] for rank in two)
    epochs = passes(result["epochs"] for result in result_of(two, "even elements from workers"))
    assert [sorted(flat(epoch)) for epoch in epochs] == [list(range(COUNT))]
