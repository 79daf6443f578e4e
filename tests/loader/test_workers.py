import copy
import multiprocessing
import pickle

import pytest

from snapshot_io._loader.state import Extent, Member, Pass
from snapshot_io._loader.workers import WorkerChannel

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def fork_and(other):
    """Spawn and forkserver both pickle the channel, and take a second for each child, so a test tries only one."""
    methods = [method for method in ("fork", other) if method in multiprocessing.get_all_start_methods()]
    marked = [pytest.param(method, marks=() if method == "fork" else pytest.mark.slow) for method in methods]
    return pytest.mark.parametrize("method", marked)


def worker():
    name = multiprocessing.current_process().name
    return Member(int(name), 2) if name.isdigit() else None


def next_epoch(channel):
    return channel.latest().record.following().epoch


def make_pass(channel):
    latest = channel.latest()
    start = latest.record.following()
    channel.begin(latest, start)(Extent.EPOCH)
    return start.epoch, channel.state if start.is_loaded else None


def serve(channel, connection):
    WorkerChannel(worker).choose(Pass(99))
    while connection.recv():
        connection.send(make_pass(channel))


@pytest.fixture
def start_worker():
    """It gives a function that lets the worker make a pass, so that a test decides who comes first."""
    children = []

    def start(channel, number, method="fork"):
        context = multiprocessing.get_context(method)
        ours, theirs = context.Pipe()
        child = context.Process(target=serve, name=str(number), args=(channel, theirs), daemon=True)
        child.start()
        theirs.close()
        children.append((child, ours))
        return lambda: ours.send(True) or ours.recv()

    yield start
    for child, connection in children:
        connection.send(False)
        child.join()


@fork_and("spawn")
def test_a_running_worker_shares_the_channel_and_no_other(start_worker, method):
    channel = WorkerChannel(worker)
    work, later = start_worker(channel, 0, method), WorkerChannel(worker)
    assert work() == (0, None)
    channel.choose(Pass(5, is_loaded=True), {"a": 2})
    assert [work(), work(), make_pass(channel), work()] == [(5, {"a": 2}), (6, None), (7, None), (8, None)]
    assert (next_epoch(channel), next_epoch(later)) == (9, 0)


@fork_and("forkserver")
def test_workers_agree_on_the_epoch_however_they_are_timed(start_worker, method):
    channel = WorkerChannel(worker)
    first = start_worker(channel, 0, method)
    assert first() == (0, None)
    second = start_worker(channel, 1, method)
    assert [second(), second(), first(), first()] == [(0, None), (1, None), (1, None), (2, None)]
    channel.choose(Pass(7))
    assert [second(), second(), first(), first(), second()] == [(2, None), (7, None), (7, None), (8, None), (8, None)]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_late_worker_of_an_old_loader_undoes_no_choice(start_worker):
    channel = WorkerChannel(worker)
    late = start_worker(channel, 0)
    channel.choose(Pass(4))
    assert (late(), next_epoch(channel)) == ((0, None), 4)


def work_once(channel, connection):
    connection.send(make_pass(channel))


def be_a_rank(channel, connection, method):
    connection.recv()
    child = multiprocessing.get_context(method).Process(target=work_once, name="0", args=(channel, connection))
    child.start()
    child.join()
    connection.send(make_pass(channel))
    channel.choose(Pass(99))


@fork_and("forkserver")
def test_a_rank_goes_on_from_the_channel_as_it_was_at_its_start_and_shares_it_only_with_its_workers(method):
    context = multiprocessing.get_context(method)
    channel, (ours, theirs) = WorkerChannel(worker), context.Pipe()
    channel.choose(Pass(1, is_loaded=True), {"a": 1})
    rank = context.Process(target=be_a_rank, args=(channel, theirs, method))
    rank.start()
    theirs.close()
    channel.choose(Pass(5, is_loaded=True))
    ours.send("go")
    assert [ours.recv(), ours.recv()] == [(1, {"a": 1}), (2, None)]
    rank.join()
    assert make_pass(channel) == (5, {"a": 1})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda channel: pickle.loads(pickle.dumps(channel))])
def test_a_copy_starts_the_same_and_goes_its_own_way(duplicate):
    channel = WorkerChannel(worker)
    channel.choose(Pass(3, is_loaded=True), {"a": 1})
    other = duplicate(channel)
    assert [make_pass(channel), make_pass(channel), make_pass(other)] == [(3, {"a": 1}), (4, None), (3, {"a": 1})]


def test_a_state_that_is_too_long_is_refused_and_harms_no_neighbour():
    channel, neighbour = WorkerChannel(worker), WorkerChannel(worker)
    channel.choose(Pass(), {"a": "x" * 65_536})
    with pytest.raises(ValueError, match="too often"):
        channel.choose(Pass(), {"a": "x" * 100_000})
    assert (len(channel.state["a"]), next_epoch(neighbour)) == (65_536, 0)
