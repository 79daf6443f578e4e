import copy
import multiprocessing
import pickle

import pytest

from snapshot_io._stream.mailbox import Mailbox

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
METHODS = [
    pytest.param(method, marks=() if method == "fork" else pytest.mark.slow)
    for method in multiprocessing.get_all_start_methods()
]


def is_worker():
    return multiprocessing.current_process().name == "worker"


def answer(mailbox, connection):
    connection.recv()
    mailbox.epoch += mailbox.unread(0)["add"]
    own = Mailbox(is_worker)
    own.epoch = 99
    connection.send("done")


@pytest.mark.parametrize("method", METHODS)
def test_a_running_worker_shares_the_mailbox_and_no_other(method):
    context = multiprocessing.get_context(method)
    mailbox, (ours, theirs) = Mailbox(is_worker), context.Pipe()
    child = context.Process(target=answer, name="worker", args=(mailbox, theirs), daemon=True)
    child.start()
    theirs.close()
    later = Mailbox(is_worker)
    mailbox.epoch = 5
    mailbox.post({"add": 2})
    ours.send("go")
    assert ours.recv() == "done"
    child.join()
    assert (mailbox.epoch, later.epoch) == (7, 0)


def work(mailbox, connection):
    connection.send((mailbox.epoch, mailbox.unread(0)))
    mailbox.mark_read(0, 1)


def be_a_rank(mailbox, connection, method):
    connection.recv()
    worker = multiprocessing.get_context(method).Process(target=work, name="worker", args=(mailbox, connection))
    worker.start()
    worker.join()
    connection.send(mailbox.unread(0))
    mailbox.epoch = 99


@pytest.mark.parametrize("method", METHODS)
def test_a_rank_goes_on_from_the_mailbox_as_it_was_at_its_start_and_shares_it_only_with_its_workers(method):
    context = multiprocessing.get_context(method)
    mailbox, (ours, theirs) = Mailbox(is_worker), context.Pipe()
    mailbox.epoch = 1
    mailbox.post({"a": 1})
    rank = context.Process(target=be_a_rank, args=(mailbox, theirs, method))
    rank.start()
    theirs.close()
    mailbox.epoch = 2
    ours.send("go")
    assert [ours.recv(), ours.recv()] == [(1, {"a": 1}), None]
    rank.join()
    assert (mailbox.epoch, mailbox.unread(0)) == (2, {"a": 1})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda mailbox: pickle.loads(pickle.dumps(mailbox))])
def test_a_copy_starts_the_same_and_goes_its_own_way(duplicate):
    mailbox = Mailbox(is_worker)
    mailbox.epoch = 3
    mailbox.post({"a": 1})
    other = duplicate(mailbox)
    mailbox.epoch = 4
    mailbox.mark_read(0, 1)
    assert (other.epoch, other.unread(0), mailbox.unread(0)) == (3, {"a": 1}, None)


def test_a_message_that_is_too_long_is_refused_and_harms_no_neighbour():
    mailbox, neighbour = Mailbox(is_worker), Mailbox(is_worker)
    mailbox.post({"a": "x" * 65_536})
    with pytest.raises(ValueError, match="too often"):
        mailbox.post({"a": "x" * 100_000})
    assert (len(mailbox.unread(0)["a"]), neighbour.epoch) == (65_536, 0)
