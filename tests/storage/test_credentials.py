"""A pickle gives its secrets to this program's workers, and to nobody who only has its bytes."""

import copy
import io
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import snapshot_io as sio
from tests.support.elements import ids, records
from tests.support.optional import need
from tests.support.web import Reply

ALL = list(range(6))


@pytest.fixture
def guarded(web, path):
    """Opens a snapshot whose server wants a login, a query and a header, all of which say "sesame"."""

    def check(request, reply):
        has_login = request.headers.get("Authorization") == "Basic dXNlcjpzZXNhbWU="
        return (
            reply if has_login and (request.query, request.headers.get("Key")) == ("sig=sesame", "sesame") else denial
        )

    denial, web.tamper = Reply(403), check
    sio.write(path, records(6))
    url = f"http://user:sesame@{web.host}/{path.name}?sig=sesame"
    return lambda: sio.open(url, storage_options={"headers": {"Key": "sesame"}})


def elsewhere(value, expression, **environment):
    """What another program prints for the expression, or the error that it ends with."""
    script = f"import pickle, sys; value = pickle.load(sys.stdin.buffer); print({expression})"
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, input=pickle.dumps(value), capture_output=True, env=os.environ | environment)
    return (result.stderr if result.returncode else result.stdout).decode().splitlines()[-1]


def test_nothing_that_reads_a_snapshot_shows_a_secret(guarded):
    snap = guarded()
    assert ids(snap) == ALL
    loader = sio.Loader(snap, 2)
    next(iter(loader))
    views = [snap.shuffle(1)[::2], sio.concat([snap, snap]), sio.mix([snap, snap], [1, 1]), snap.pack("seq", 2)]
    views += [snap.split([0.5, 0.5]), sio.zip(snap.select("id"), snap.select("seq"))]
    for value in (snap, snap.info, *views, loader, loader.state_dict()):
        assert "sesame" not in repr(value)
        assert b"sesame" not in pickle.dumps(value)


def test_copies_in_this_process_have_access(guarded):
    saved = pickle.dumps(guarded())
    for snap in (pickle.loads(saved), copy.copy(guarded()), copy.deepcopy(guarded())):
        assert ids(snap) == ALL


@pytest.mark.slow
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_that_started_before_the_snapshot_was_opened(guarded, method):
    context = multiprocessing.get_context(method)
    with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        executor.submit(int).result()
        assert pool.apply(ids, [guarded()]) == executor.submit(ids, guarded()).result() == ALL
        assert ids(executor.submit(copy.copy, guarded()).result()) == ALL


@pytest.mark.slow
def test_torchs_workers_and_checkpoints(guarded):
    torch = need("torch")
    from snapshot_io.torch import SnapshotDataset

    dataset, saved = SnapshotDataset(guarded().select("id"), batch_size=6), io.BytesIO()
    (batch,) = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert sorted(batch["id"].tolist()) == ALL
    torch.save(dataset, saved)
    assert b"sesame" not in saved.getvalue()


@pytest.mark.slow
def test_grains_workers(guarded):
    grain = need("grain")
    need("absl.flags").FLAGS.mark_as_parsed()
    source = grain.MapDataset.source(guarded().select("id")).to_iter_dataset()
    assert b"sesame" not in need("cloudpickle").dumps(source)
    assert ids(source.mp_prefetch(grain.MultiprocessingOptions(num_workers=1))) == ALL


def test_options_that_only_cloudpickle_can_send(web, path):
    sio.write(path, records(6))
    get_client = need("fsspec.implementations.http").get_client
    snap = sio.open(f"{web.url}/{path.name}", storage_options={"get_client": lambda **given: get_client(**given)})
    assert ids(pickle.loads(need("cloudpickle").dumps(snap))) == ALL


@pytest.mark.slow
@pytest.mark.parametrize("status", [403, 404])
def test_another_program_is_told_what_it_lacks(guarded, web, status):
    snap, check = guarded(), web.tamper
    web.tamper = lambda request, reply: reply if check(request, reply) is reply else Reply(status)
    error = elsewhere(snap, "value[0]")
    assert error.startswith("PermissionError")
    assert "Open it again with its URL and storage_options" in error


@pytest.mark.slow
def test_another_program_finds_the_same_store_with_its_own_credentials(s3):
    signatures = []
    snap = sio.write(s3.url, [7], storage_options=s3.options | {"key": "mine", "secret": "sesame"})
    s3.refuse = lambda environ: signatures.append(environ["HTTP_AUTHORIZATION"])
    assert elsewhere(snap, "value[0]", AWS_ACCESS_KEY_ID="theirs", AWS_ENDPOINT_URL="http://127.0.0.1:1") == "7"
    assert {signature.partition("/")[0].rpartition("=")[2] for signature in signatures} == {"theirs"}


@pytest.mark.slow
def test_an_authkey_that_could_be_guessed_opens_nothing(guarded, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "authkey", b"abc")
    guess = "setattr(__import__('multiprocessing').current_process(), 'authkey', b'abc') or pickle.loads(value)[0]"
    assert elsewhere(pickle.dumps(guarded()), guess).startswith("PermissionError")


@pytest.mark.slow
def test_a_transaction_keeps_its_secrets_and_its_snapshot_does_not(ftp):
    with sio.begin(f"{ftp.url}/a") as transaction:
        sent_on = pickle.loads(pickle.dumps(transaction))
        part = elsewhere(sent_on, "pickle.dumps(value.write_part([1, 2])).hex()")
        snap = transaction.commit([pickle.loads(bytes.fromhex(part))])
    assert list(snap) == [1, 2]
    assert b"sesame" not in pickle.dumps(snap) + bytes.fromhex(part)


def test_the_secrets_of_a_chain_and_of_tensorflows_own_files(web, corpus, tmp_path):
    shutil.make_archive(tmp_path / "a", "zip", corpus / "tf2.21.0-save-five-shards", "snapshot")
    options = {"http": {"client_kwargs": {"headers": {"host": web.host, "Key": "sesame"}}}}
    snap = sio.open(f"zip://snapshot::http://user:sesame@{web.host}/a.zip?sig=sesame", storage_options=options)
    count, saved = len(list(snap)), pickle.dumps(snap)
    assert b"sesame" not in saved
    assert len(list(pickle.loads(saved))) == count
