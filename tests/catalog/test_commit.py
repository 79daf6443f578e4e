"""The commit on object stores, with each of its requests failing in each way."""

import contextlib
import itertools
import json
import os
import signal
import threading
import uuid
from functools import partial
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import pytest

import snapshot_io as sio
from snapshot_io._storage.base import FileChanged
from snapshot_io._storage.locate import storage_at
from tests.support.azure import connection_string
from tests.support.optional import need
from tests.support.relay import Reply, send, serving

METADATA = "snapshot.metadata"
OLD, OURS, THEIRS = [1], [10, 11], [20]
FAILURE = Reply(503)


class Store:
    """The writer under test goes through the relay, where `hook(request, forward)` answers. Others go direct."""

    def __init__(self, protocol, options, send_on, has_conditions):
        self.direct = {"storage_options": options}
        self.has_conditions = has_conditions
        self.hook = None
        self._send_on = send_on
        self._filesystem = need("fsspec").filesystem(protocol, use_listings_cache=False, **options)
        # A bucket of its own, since the servers go through all of a bucket for each listing.
        bucket = uuid.uuid4().hex
        self._filesystem.mkdir(bucket)
        self._urls = (f"{protocol}://{bucket}/{number}" for number in itertools.count())
        self.url = next(self._urls)

    def start_afresh(self):
        self.url, self.hook = next(self._urls), None

    def answer(self, request):
        def forward():
            return Reply(501) if request.is_conditional and not self.has_conditions else self._send_on(request)

        return self.hook(request, forward) if self.hook else forward()

    def is_commit(self, request):
        return request.puts(METADATA) and request.is_conditional == self.has_conditions

    def values(self):
        return values_at(self.url, **self.direct)

    def problems(self):
        return sio.verify(self.url, **self.direct).problems

    def download(self, folder):
        """Checking a copy takes one request for each file, where checking in place takes dozens."""
        top = self.url.partition("://")[2]
        for name in self._filesystem.find(f"{top}/"):
            file = folder / name.removeprefix(f"{top}/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self._filesystem.cat_file(name))
        return folder


def values_at(path, storage_options=None):
    """What the snapshot holds, all of which must be sound."""
    try:
        snap = sio.open(path, storage_options=storage_options)
    except (sio.SnapshotNotFoundError, sio.IncompleteSnapshotError):
        assert not storage_at(path, storage_options).is_file(METADATA)
        return []
    return [int(next(iter(element.values()))) for element in snap]


@pytest.fixture(scope="module")
def relay():
    """One address for all the tests, since each new one costs new clients, which fsspec keeps for good."""
    relay = SimpleNamespace(store=None)
    with serving(lambda request: relay.store.answer(request)) as relay.address:
        yield relay


@pytest.fixture(scope="module")
def s3_address(s3_server):
    """Unlike the server's own address, this one keeps its connections open."""
    with serving(s3_server.answer) as address:
        yield address


STORES = ["S3", "Azure", "S3 without conditions"]


@pytest.fixture(params=STORES)
def store(request, monkeypatch, relay):
    need("fsspec")
    monkeypatch.setattr("snapshot_io._storage.remote._RETRY_DELAYS", (0, 0))
    if "without" in request.param:
        monkeypatch.setenv("SNAPSHOT_IO_LOCKS", "off")
    if request.param == "Azure":
        server = request.getfixturevalue("azure")
        monkeypatch.setattr("azure.storage.blob._shared.policies_async.ExponentialRetry.get_backoff_time", no_wait)
        store = Store("az", server.options, partial(send, server.endpoint), has_conditions=True)
        options = {"connection_string": connection_string(relay.address)}
    else:
        server = request.getfixturevalue("s3")
        direct = server.options | {"endpoint_url": request.getfixturevalue("s3_address")}
        store = Store("s3", direct, server.answer, has_conditions="without" not in request.param)
        options = {"endpoint_url": relay.address}
    # Here the client libraries keep their own retries, as they do for users.
    store.relayed = {"storage_options": options}
    store.quick = {"storage_options": server.options | options}
    relay.store = store
    return store


def no_wait(*arguments):
    return 0


class Scenario:
    """Our write, and a rival's. In the TensorFlow format theirs has another spec, and so another dataset_spec.pb."""

    def __init__(self, store, name):
        self.store = store
        self.mode, _, format = name.partition(" ")
        self.format = format or "columnar"
        self.old = [] if self.mode == "create" else OLD
        self.ours = (self.old if self.mode == "append" else []) + OURS
        if self.mode == "revise":
            self.old = OLD + OURS
        if self.old:
            self.write(self.old, "a", "create")

    def write(self, values, key, mode):
        key = key if self.format == "tensorflow" else "a"
        sio.write(self.store.url, [{key: v} for v in values], mode=mode, format=self.format, **self.store.direct)

    def rival(self):
        self.write(THEIRS, "c", "append" if self.format == "columnar" else "overwrite")

    def after_rival(self, values):
        return values + THEIRS if self.format == "columnar" else THEIRS

    def writer(self, options):
        if self.mode == "revise":
            view = sio.open(self.store.url, **options)[1:]
            return SimpleNamespace(close=lambda: sio.revise(self.store.url, view, **options))
        writer = sio.Writer(self.store.url, mode=self.mode, format=self.format, **options)
        for value in OURS:
            writer.write({"b" if self.format == "tensorflow" else "a": value})
        return writer


SCENARIOS = ["create", "append", "overwrite", "create tensorflow", "overwrite tensorflow"]
FAULTS = ["fails", "fails from then on", "reply lost", "lands late", "rival before", "reply lost, then rival"]


class Fault:
    """Strikes the request with this number."""

    def __init__(self, kind, number, scenario):
        self.kind, self.number, self.scenario = kind, number, scenario
        self.counter = itertools.count()
        self.struck = self.following = self.delayed = None

    def __call__(self, request, forward):
        number = next(self.counter)
        if number == self.number + 1:
            self.following = request
        if number != self.number:
            return FAILURE if self.kind == "fails from then on" and number > self.number else forward()
        self.struck = request
        if self.kind == "rival before":
            self.scenario.rival()
            return forward()
        if self.kind.startswith("reply lost"):
            forward()
        if self.kind.endswith("then rival"):
            self.scenario.rival()
        if self.kind == "lands late":
            self.delayed = forward
        return FAILURE


def is_after_the_last_look(fault, store):
    """Having found no metadata, s3fs asks whether there is a folder of that name. The look was the request before."""
    asks_for_a_folder = f"{METADATA}%2F" in fault.struck.path
    return store.is_commit(fault.following if asks_for_a_folder and fault.following else fault.struck)


def close_under(fault, store, scenario):
    writer = scenario.writer(store.quick)
    store.hook = fault
    try:
        writer.close()
    except OSError as error:
        return error
    finally:
        store.hook = None
    return None


# Each store meets each fault and each scenario, and each fault meets three scenarios.
PAIRWISE = [
    (store, ["append", "overwrite tensorflow", "revise", "create", "create", "append"][(2 * i + j) % 6], kind)
    for i, store in enumerate(STORES)
    for j, kind in enumerate(FAULTS)
]


@pytest.mark.slow
@pytest.mark.parametrize(("store", "name", "kind"), PAIRWISE, indirect=["store"])
def test_a_fault_at_every_request_of_a_commit(store, name, kind, tmp_path):
    for number in itertools.count():
        store.start_afresh()
        scenario = Scenario(store, name)
        fault = Fault(kind, number, scenario)
        error = close_under(fault, store, scenario)
        if fault.struck is None:
            break
        where = f"request {number}: {fault.struck.method} {fault.struck.path}, ending in {error!r}"
        allowed = [scenario.ours]
        if kind == "fails from then on":
            allowed += [scenario.old] if error else []
        elif "rival" in kind:
            assert error is None or isinstance(error, sio.SnapshotExistsError), where
            allowed = [scenario.after_rival(scenario.old if error else scenario.ours)]
            if kind == "rival before" and not store.has_conditions and is_after_the_last_look(fault, store):
                allowed = [scenario.ours]  # The moment that only a condition can close.
        else:
            assert error is None, where
        if fault.delayed:
            # With a condition, a late PUT can't even harm a writer that has come since.
            if store.has_conditions:
                scenario.rival()
                allowed = [scenario.after_rival(scenario.ours)]
            fault.delayed()
        copy = store.download(tmp_path / str(number))
        assert values_at(copy) in allowed, where
        assert kind == "fails from then on" or not sio.verify(copy).problems, where
    assert number > 6


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_loser_of_a_race_leaves_nothing_and_changes_nothing(store, name):
    scenario = Scenario(store, name)
    writer = scenario.writer(store.relayed)

    def race(request, forward):
        if request.puts(METADATA) and request.is_conditional:
            store.hook = None
            scenario.rival()
            reply = forward()
            return Reply(412) if reply.status == 412 else reply  # With no body to say what it means.
        return forward()

    store.hook = race
    with pytest.raises(sio.SnapshotExistsError, match="Another writer"):
        writer.close()
    assert (store.values(), store.problems()) == (scenario.after_rival(scenario.old), [])
    runs = [name for name in storage_at(store.url, store.direct["storage_options"]).list() if name.startswith("run-")]
    assert len(runs) == sio.open(store.url, **store.direct).info.num_shards


@pytest.mark.parametrize("name", ["create", "append"])
def test_no_library_repeats_a_commit_over_the_append_that_followed_it(store, name):
    scenario = Scenario(store, name)
    writer = scenario.writer(store.relayed)

    def lose_reply(request, forward):
        reply = forward()
        if not store.is_commit(request):
            return reply
        store.hook = None
        scenario.rival()
        return Reply(500)

    store.hook = lose_reply
    assert len(writer.close()) == len(scenario.ours)
    assert store.values() == scenario.ours + THEIRS


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
@pytest.mark.parametrize("name", ["create", "append", "overwrite"])
def test_ctrl_c_while_the_commit_is_on_its_way(store, name):
    scenario = Scenario(store, name)
    writer = scenario.writer(store.relayed)
    has_given_up, has_landed = threading.Event(), threading.Event()

    def interrupt(request, forward):
        if not store.is_commit(request):
            return forward()
        os.kill(os.getpid(), signal.SIGINT)
        has_given_up.wait(60)
        reply = forward()
        has_landed.set()
        return reply

    store.hook = interrupt
    with pytest.raises(KeyboardInterrupt):
        writer.close()
    has_given_up.set()
    assert has_landed.wait(60)
    assert (store.values(), store.problems()) == (scenario.ours, [])


def test_a_commit_whose_fate_is_unknown_says_so_and_keeps_its_files(store):
    scenario = Scenario(store, "append")
    writer, delayed = scenario.writer(store.quick), []

    def delay(request, forward):
        if not store.is_commit(request):
            return forward()
        delayed.append(forward)
        return FAILURE

    store.hook = delay
    with pytest.raises(OSError, match="may have arrived all the same") as caught:
        writer.close()
    assert not isinstance(caught.value, sio.SnapshotError)
    assert store.values() == OLD
    delayed[0]()
    assert (store.values(), store.problems()) == (OLD + OURS, [])


class GoogleCloudObject:
    """One object behind the three calls of Google's JSON API that a swap makes."""

    def __init__(self):
        self.data, self.generation = None, 0
        self.before_upload = lambda: None

    def set(self, data):
        self.data, self.generation = data, self.generation + 1

    def answer(self, request):
        url = urlparse(request.path)
        query = {key: value for key, (value,) in parse_qs(url.query).items()}
        if request.method == "POST":
            assert (url.path, query["name"]) == ("/upload/storage/v1/b/bucket/o", "a b/file")
            self.before_upload()
            if int(query["ifGenerationMatch"]) != self.generation:
                return Reply(412)
            self.set(request.body)
        elif url.path.endswith("/o"):
            return Reply(200, body=b'{"kind": "storage#objects"}')
        if self.data is None:
            return Reply(404)
        described = {"name": "a b/file", "size": str(len(self.data)), "generation": str(self.generation)}
        return Reply(200, body=self.data if query.get("alt") == "media" else json.dumps(described).encode())


@pytest.mark.parametrize("is_raced", [False, True])
@pytest.mark.parametrize("before", [None, b"old"])
def test_google_cloud_storage_compares_generations(before, is_raced):
    # Only this class keeps to the endpoint that it is given. conftest.py chooses it.
    assert need("gcsfs").GCSFileSystem.__module__ == "gcsfs.core"
    stored = GoogleCloudObject()
    if before:
        stored.set(before)
    if is_raced:
        stored.before_upload = lambda: stored.set(b"theirs")
    with serving(stored.answer) as endpoint:
        storage = storage_at("gs://bucket/a b", {"token": "anon", "endpoint_url": endpoint, "project": "test"})
        with pytest.raises(FileChanged) if is_raced else contextlib.nullcontext():
            storage.swap("file", before, b"ours", {})
    assert stored.data == (b"theirs" if is_raced else b"ours")
