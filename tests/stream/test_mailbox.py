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


def answer(mailbox, connection):
    connection.recv()
    mailbox.epoch += mailbox.unread(0)["add"]
    own = Mailbox()
    own.epoch = 99
    connection.send("done")


@pytest.mark.parametrize("method", METHODS)
def test_a_running_child_shares_the_mailbox_and_no_other(method):
    context = multiprocessing.get_context(method)
    mailbox, (ours, theirs) = Mailbox(), context.Pipe()
    child = context.Process(target=answer, args=(mailbox, theirs), daemon=True)
    child.start()
    theirs.close()
    later = Mailbox()
    mailbox.epoch = 5
    mailbox.post({"add": 2})
    ours.send("go")
    assert ours.recv() == "done"
    child.join()
    assert (mailbox.epoch, later.epoch) == (7, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda mailbox: pickle.loads(pickle.dumps(mailbox))])
def test_a_copy_starts_the_same_and_goes_its_own_way(duplicate):
    mailbox = Mailbox()
    mailbox.epoch = 3
    mailbox.post({"a": 1})
    other = duplicate(mailbox)
    mailbox.epoch = 4
    mailbox.mark_read(0, 1)
    assert (other.epoch, other.unread(0), mailbox.unread(0)) == (3, {"a": 1}, None)


def test_a_message_that_is_too_long_is_refused_and_harms_no_neighbour():
    mailbox, neighbour = Mailbox(), Mailbox()
    mailbox.post({"a": "x" * 65_536})
    with pytest.raises(ValueError, match="too often"):
        mailbox.post({"a": "x" * 100_000})
    assert (len(mailbox.unread(0)["a"]), neighbour.epoch) == (65_536, 0)
