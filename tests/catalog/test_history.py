"""Tags, what an overwrite and a prune keep, the size of the history, and commits that meet each other."""

import os
import pickle
import sys
import uuid
from functools import partial

import pytest

import snapshot_io as sio
from snapshot_io._storage.local import LocalStorage
from snapshot_io._storage.locate import storage_at
from tests.support.elements import contents, flip, shard_files
from tests.support.forging import write_record
from tests.support.native import read_record
from tests.support.optional import need
from tests.support.processes import kill, start
from tests.support.revised import numbers, size_of, write_revisions

holds_bytes = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the revisions of a shard apart")


def appended(path, count):
    for value in range(count):
        sio.write(path, [value], mode="append")


def test_the_history(path):
    sio.write(path, range(5), message="First")
    sio.write(path, [5], mode="append")
    sio.revise(path, sio.open(path)[2:], message="Less\udcff")
    sio.tag(path, "v1")
    sio.tag(path, "paper", 1)
    sio.tag(path, "same", "v1")
    sio.compact(path)
    found = sio.history(path)
    assert [(r.number, r.action, r.message, r.num_elements, r.tags) for r in found] == [
        (1, "write", "First", 5, ("paper",)),
        (2, "append", "", 6, ()),
        (3, "revise", "Less\\udcff", 4, ("v1", "same")),
        (4, "compact", "", 4, ()),
    ]
    assert [r.created for r in found] == [sio.open(path, r.number).info.created for r in found]
    assert [bool(r.own_bytes) for r in found] == [False, False, True, True]
    assert sum(r.own_bytes for r in found) == sum(file.stat().st_size for file in shard_files(path))


def test_a_tag_never_moves(path):
    appended(path, 2)
    sio.tag(path, "v1", 1)
    sio.tag(path, "v1", 1)
    with pytest.raises(sio.SnapshotExistsError, match=r"already names revision 1.*delete=True"):
        sio.tag(path, "v1")
    sio.tag(path, "v1", delete=True)
    sio.tag(path, "v1")
    assert sio.open(path, "v1").info.revision == sio.open(path, " 2").info.revision == 2


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda path: sio.open(path, 3), sio.SnapshotNotFoundError, "no revision 3. Its latest is 2"),
        (lambda path: sio.open(path, "V1"), sio.SnapshotNotFoundError, r"no tag 'V1'. Its tags are \['v1'\]"),
        (lambda path: sio.open(path, 0), ValueError, "at least 1"),
        (lambda path: sio.open(path, True), TypeError, "integer"),
        (lambda path: sio.tag(path, "x", 9), sio.SnapshotNotFoundError, "no revision 9"),
        (lambda path: sio.tag(path, "x", delete=True), sio.SnapshotNotFoundError, "no tag 'x'"),
        (lambda path: sio.tag(path, "2", delete=True), ValueError, "can't be a number"),
        (lambda path: sio.tag(path, "v1", 1, delete=True), ValueError, "name alone"),
        *((partial(sio.tag, name=name), ValueError, "printable") for name in ("", "12", " v", "a\x1b", "v" * 201)),
        (lambda path: sio.tag(path, 1), TypeError, "must be a str"),
        (lambda path: sio.prune(path, keep=0), ValueError, "at least 1"),
        (lambda path: sio.write(path, [1], mode="overwrite", format="tensorflow"), sio.SnapshotExistsError, "'v1'"),
    ],
)
def test_what_is_refused_changes_nothing(path, call, error, words):
    appended(path, 2)
    sio.tag(path, "v1")
    before = contents(path)
    with pytest.raises(error, match=words):
        call(path)
    assert contents(path) == before


def test_prune_keeps_the_last_and_the_tagged(path):
    appended(path, 3)
    sio.tag(path, "two", 2)
    sio.compact(path)
    appended(path, 2)
    before = contents(path)
    listed = sio.prune(path, keep=2)
    assert ([item.removable for item in listed], contents(path)) == ([True, False, True, True], before)
    assert sio.prune(path, keep=2, delete=True) == listed
    assert (numbers(path), list(sio.open(path, "two")), len(shard_files(path))) == ([2, 5, 6], [0, 1], 5)
    assert sum(len(data) for name, data in before.items() if "run-" in name and name not in contents(path)) == sum(
        item.bytes for item in listed if item.removable
    )
    with pytest.raises(sio.SnapshotNotFoundError, match=r"Revision 3 .* was removed"):
        sio.open(path, 3)
    assert sio.verify(path).ok and sio.prune(path, quiet_hours=0) == []


def test_an_overwrite_frees_all_but_the_tagged(path, format):
    write_revisions(path)
    sio.write(path, [1], mode="overwrite")
    assert (numbers(path), len(sio.open(path, "scored")), sio.history(path)[-1].action) == ([3, 7], 25, "overwrite")
    assert len(sio.revise(path, sio.open(path, "scored"))) == 25
    sio.tag(path, "scored", delete=True)
    sio.convert(path, path, mode="overwrite", format=format)
    assert len(shard_files(path)) == sio.open(path).info.num_shards
    assert not (path / "revisions").exists()


@holds_bytes
@pytest.mark.parametrize(
    "remove", [partial(sio.prune, keep=1, delete=True), partial(sio.write, elements=[9], mode="overwrite")]
)
def test_an_open_revision_stays_until_it_is_closed(path, remove):
    appended(path, 3)
    reader = pickle.loads(pickle.dumps(sio.open(path, 2)[1:]))
    sio.compact(path)
    remove(path)
    assert (list(reader), numbers(path)[:-1]) == ([1], [2])
    assert [item.kind for item in sio.prune(path, keep=1)] == ["revision 2, which a process has open"]
    del reader
    remove(path)
    assert len(numbers(path)) == len(shard_files(path)) == 1


@holds_bytes
@pytest.mark.slow
def test_another_process_holds_its_revision_until_it_dies(path, format):
    sio.write(path, [1])
    child, _ = start("snap = sio.open(path)\nprint(flush=True)\ntime.sleep(60)", path)
    try:
        sio.write(path, [2], mode="overwrite", format=format)
        sio.prune(path, delete=True, quiet_hours=0)
        assert len(shard_files(path)) == 2
    finally:
        kill(child)
    sio.prune(path, delete=True, **({"keep": 1} if format == "columnar" else {}))
    assert len(shard_files(path)) == 1


@holds_bytes
def test_a_reader_that_comes_during_a_removal_keeps_its_files(path, monkeypatch):
    sio.write(path, [1])
    swap, readers = LocalStorage.swap, []
    monkeypatch.setattr(LocalStorage, "swap", lambda *arguments: (readers.append(sio.open(path)), swap(*arguments)))
    sio.write(path, [2], mode="overwrite")
    assert [item.removable for item in sio.prune(path, delete=True)] == [False]
    assert (list(readers.pop()), numbers(path)) == ([1], [2])
    sio.prune(path, delete=True)
    assert len(contents(path)) == 2


@holds_bytes
def test_such_a_reader_keeps_them_also_when_later_revisions_let_go_of_them(path, monkeypatch):
    appended(path, 2)
    swap, readers = LocalStorage.swap, []
    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "swap", lambda *arguments: (readers.append(sio.open(path, 1)), swap(*arguments)))
        sio.prune(path, keep=1, delete=True)
    sio.compact(path)
    sio.prune(path, keep=1, delete=True)
    assert (list(readers.pop()), numbers(path)) == ([0], [3])
    sio.prune(path, delete=True)
    assert len(contents(path)) == 3


@holds_bytes
def test_a_removal_that_comes_before_the_hold_is_noticed(path, monkeypatch):
    sio.write(path, [1])
    hold = LocalStorage.hold

    def overwrite_first(*arguments):
        monkeypatch.setattr(LocalStorage, "hold", hold)
        sio.write(path, [2], mode="overwrite")
        return hold(*arguments)

    monkeypatch.setattr(LocalStorage, "hold", overwrite_first)
    assert list(sio.open(path)) == [2]


@holds_bytes
def test_readers_of_one_revision_share_a_handle(path):
    first = sio.write(path, [1])
    before = set(os.listdir("/proc/self/fd"))
    readers = [first, *(sio.open(path) for _ in range(50))]
    assert set(os.listdir("/proc/self/fd")) <= before and len(readers) == 51


def test_the_history_grows_in_step_with_the_commits(path):
    sizes = []
    for _ in range(3):
        appended(path, 25)
        sizes.append(size_of(path / "revisions"))
    assert sizes[2] - sizes[1] < 1.05 * (sizes[1] - sizes[0])
    assert list(sio.open(path, 30)) == [*range(25), *range(5)]
    heads = []
    for count in range(20):
        sio.revise(path, sio.open(path), metadata={"count": count + 10})
        heads.append((path / "snapshot.metadata").stat().st_size)
    assert heads[0] == heads[-1] and size_of(path / "revisions") - sizes[2] < heads[0] + 20 * 600


def test_verify_finds_damage_in_any_file_of_the_history(path):
    write_revisions(path)
    sio.compact(path)
    for name in contents(path):
        flip(path / name, 60 % (path / name).stat().st_size)
        report = sio.verify(path)
        assert any(name.rpartition("/")[2] in problem for problem in report.problems), name
        flip(path / name, 60 % (path / name).stat().st_size)
    assert str(sio.verify(path)).startswith("No problems")


def test_a_damaged_revision_stops_nothing_but_itself_and_can_be_pruned(path):
    appended(path, 3)
    flip(min((path / "revisions").iterdir()), 5)
    with pytest.raises(sio.CorruptSnapshotError, match=r"00000001\.revision"):
        sio.open(path, 1)
    assert list(sio.write(path, [3], mode="append")) == [0, 1, 2, 3]
    sio.prune(path, keep=1, delete=True)
    assert sio.verify(path).ok


@pytest.mark.parametrize(
    "forge",
    [
        lambda manifest: setattr(manifest.fragments[0], "num_shards", 99),
        lambda manifest: setattr(manifest.fragments[0], "num_elements", 2**63),
        lambda manifest: setattr(manifest.fragments[0], "deleted", 9),
        lambda manifest: setattr(manifest.fragments[1], "first_element", 1),
        lambda manifest: setattr(manifest.fragments[1], "fields", '[["score","key"]]'),
        lambda manifest: setattr(manifest.fragments[1], "fields", '[["score","none"]]'),
        lambda manifest: setattr(manifest.fragments[1], "fields", "[[1]]"),
        lambda manifest: manifest.deletions[0].runs.extend([2**64 - 1, 1]),
        lambda manifest: manifest.deletions[0].runs.append(1),
        lambda manifest: setattr(manifest.revision, "origin", "../../x"),
        lambda manifest: manifest.history.also_kept.append(99),
    ],
)
def test_a_forged_manifest_is_damage(path, forge):
    write_revisions(path)
    record = read_record(path)
    forge(record.manifest)
    write_record(path, record)
    with pytest.raises(sio.CorruptSnapshotError):
        list(sio.open(path).split([0.5, 0.5])[0])


def test_earlier_releases_are_told_what_they_lack(path):
    def features():
        named = read_record(path).manifest.features
        return "fragments" in named.to_read, list(named.to_change)

    sio.write(path, [1, 2])
    assert features() == (False, [])
    sio.write(path, [3], mode="append")
    assert features() == (False, ["revisions"])
    sio.revise(path, sio.open(path)[1:])
    assert features() == (True, ["revisions"])


# Commits that meet. Only a store lets one come in the middle of another.


def go_back(url):
    sio.revise(url, sio.open(url, revision=1))


# Each with the revisions that it may leave, as a function of the elements before it.
ACTIONS = {
    "append": (lambda url: sio.write(url, [9], mode="append"), lambda before: [*before, 9]),
    "delete": (lambda url: sio.revise(url, sio.open(url)[1:]), lambda before: before[1:]),
    "go back": (go_back, lambda before: [0, 1]),
    "compact": (sio.compact, lambda before: before),
    "overwrite": (lambda url: sio.write(url, [7, 8], mode="overwrite"), lambda before: [7, 8]),
    "tag": (lambda url: sio.tag(url, f"t{uuid.uuid4().hex}", 1), None),
    "prune": (lambda url: sio.prune(url, keep=1, delete=True), None),
}


def has_worked(name, url):
    try:
        ACTIONS[name][0](url)
    except (sio.SnapshotExistsError, sio.SnapshotNotFoundError):
        return False
    return True


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((ours, theirs) for ours in ("go back", "overwrite") for theirs in ("tag", "prune")),
        *(
            pytest.param(ours, theirs, marks=pytest.mark.slow)
            for ours, others in {
                "append": ("tag", "compact"),
                "delete": ("delete", "prune"),
                "compact": ("append", "overwrite"),
                "tag": ("prune", "overwrite", "tag"),
                "prune": ("go back", "tag", "compact", "prune"),
            }.items()
            for theirs in others
        ),
    ],
)
def test_a_rival_before_any_call_to_the_store(monkeypatch, ours, theirs):
    memory = need("fsspec").filesystem("memory")
    storage = type(storage_at("memory://", None))
    state = {"left": -1}

    def with_rival(method):
        def call(*arguments, **options):
            state["left"] -= 1
            if state["left"] == -1:
                state["theirs"] = has_worked(theirs, url)
            return method(*arguments, **options)

        return call

    monkeypatch.setattr(storage, "parallel_reads", 1)
    for name in ("read_small", "list", "publish", "swap", "remove"):
        monkeypatch.setattr(storage, name, with_rival(getattr(storage, name)))
    for number in range(200):
        url = f"memory://{uuid.uuid4().hex}"
        sio.revise(url, sio.write(url, [0, 1])[1:])
        sio.write(url, [2], mode="append")
        sio.compact(url)
        state.update(left=number, theirs=None)
        worked = [(ours, has_worked(ours, url)), (theirs, state["theirs"])]
        state["left"] = -1
        if state["theirs"] is None:
            break
        done = [name for name, result in worked if result]
        commits = [ACTIONS[name][1] for name in done if ACTIONS[name][1]]
        outcomes = []
        for order in (commits, commits[::-1]):
            outcomes.append([1, 2])
            for commit in order:
                outcomes[-1] = commit(outcomes[-1])
        latest, revisions = sio.open(url), sio.history(url)
        assert done and list(latest) in outcomes and latest.info.revision == 4 + len(commits), number
        assert sum(len(revision.tags) for revision in revisions) == done.count("tag"), number
        sio.prune(url, delete=True, quiet_hours=0)
        assert sio.verify(url).problems == [], number
        assert revisions[0].number > 1 or list(sio.open(url, 1)) == [0, 1]
        memory.rm(url, recursive=True)
    assert 3 < number < 199
