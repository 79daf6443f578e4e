"""Links, against servers that check who asks. `left` holds whatever the downloader did not get by itself."""

import base64
import datetime
import hashlib
import hmac
import logging
import pickle
import re
import time
import traceback
import types
from urllib.parse import parse_qs, unquote

import pytest

from snapshot_io._storage.locate import storage_at
from tests.support.azure import ACCOUNT, KEY
from tests.support.optional import need
from tests.support.ranges import Files, watch_own_client
from tests.support.web import Reply, self_signed, serving

SIGNATURE = "signature=sesame"


@pytest.fixture
def left(monkeypatch):
    need("fsspec"), need("pycurl")
    return watch_own_client(monkeypatch)


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path / "bucket")


@pytest.fixture
def certificate(tmp_path):
    return tmp_path / "server.pem"


@pytest.fixture
def secure(tmp_path, certificate):
    with serving(tmp_path, self_signed(certificate)) as server:
        yield server


@pytest.fixture
def clock(monkeypatch):
    """The links' clocks. `ahead` moves the time of day alone, as a suspend does, and `passed` moves both."""
    fake = types.SimpleNamespace(ahead=0, passed=0)
    fake.time, fake.monotonic = lambda: time.time() + fake.ahead + fake.passed, lambda: time.monotonic() + fake.passed
    monkeypatch.setattr("snapshot_io._storage.links.time", fake)
    return fake


class Bucket:
    """S3's check of a request's signature, in front of a web server."""

    def __init__(self, web):
        need("s3fs")
        self.secrets, self.region, self._web = {"id": "sesame"}, "us-east-1", web
        web.tamper = self.answer

    def storage(self, client_kwargs=None, **options):
        options = {
            "key": "id",
            "secret": "sesame",
            "endpoint_url": self._web.url,
            "skip_instance_cache": True,
        } | options
        return storage_at(
            "s3://bucket", options | {"client_kwargs": {"region_name": "us-east-1", **(client_kwargs or {})}}
        )

    def answer(self, request, reply):
        headers = {name.lower(): value for name, value in request.headers.items()}
        pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        key_id, scope, names, signature = re.fullmatch(pattern, headers["authorization"]).groups()
        if scope.split("/")[1] != self.region:
            error = f"<Error><Code>AuthorizationHeaderMalformed</Code><Region>{self.region}</Region></Error>"
            return Reply(400, error.encode(), [("x-amz-bucket-region", self.region)])
        lines = [request.method, request.path, request.query, *(f"{n}:{headers[n]}" for n in names.split(";"))]
        canonical = "\n".join([*lines, "", names, headers["x-amz-content-sha256"]])
        text = f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        digest = f"AWS4{self.secrets.get(key_id)}".encode()
        for step in (*scope.split("/"), text):
            digest = hmac.digest(digest, step.encode(), "sha256")
        is_all_signed = {name for name in headers if name.startswith("x-amz-")} <= set(names.split(";"))
        return reply if digest.hex() == signature and is_all_signed else Reply(403)


@pytest.fixture(autouse=True)
def no_metadata_servers(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False), monkeypatch.delenv(name.upper(), raising=False)


def test_s3_signs_each_file_once_with_what_its_options_add(web, files, left):
    bucket, extra = Bucket(web), {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "ACL": "private"}
    storage = bucket.storage(token="session", requester_pays=True, s3_additional_kwargs=extra)
    files.check(storage), files.check(storage)
    assert (len(web.requests), left) == (16, [])
    assert len({request.headers["Authorization"] for request in web.requests}) == 2
    wanted = {
        "X-Amz-Security-Token": "session",
        "X-Amz-Request-Payer": "requester",
        "X-Amz-Server-Side-Encryption-Customer-Key": base64.b64encode(b"k" * 32).decode(),
    }
    assert all(request.headers.items() >= wanted.items() for request in web.requests)
    with pytest.raises(PermissionError, match="HTTP 403"):
        files.check(bucket.storage(secret="wrong"))


def test_s3_without_credentials_and_with_a_version(web, files, left):
    storage = Bucket(web).storage(anon=True, version_aware=True)
    web.tamper = lambda request, reply: reply
    assert storage.read_small("a?versionId=7", 10**6) == files.data["a"]
    assert [(request.query, "Authorization" in request.headers) for request in web.requests] == [("versionId=7", False)]
    assert not left


def test_s3_in_another_region_needs_its_own_client_only_once(web, files, left):
    bucket = Bucket(web)
    bucket.region, storage = "eu-south-1", bucket.storage()
    files.check(storage), files.check(storage)
    assert len(left) == 1


def test_s3_with_credentials_that_expire(web, files, left, clock):
    async def renew():
        return {"access_key": [*bucket.secrets][-1], "secret_key": "sesame", "token": "t", "expiry_time": soon}

    # So soon that botocore asks for new ones whenever it signs.
    soon = (datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=14)).isoformat()
    bucket, session = Bucket(web), need("aiobotocore.session").AioSession()
    session._credentials = need("aiobotocore.credentials").AioDeferredRefreshableCredentials(renew, "test")
    storage = bucket.storage(key=None, secret=None, session=session)
    files.check(storage)
    bucket.secrets, clock.ahead = {"second": "sesame"}, 300
    files.check(storage)
    assert (len(web.requests), left) == (16, [])
    for count, key_id in enumerate(["revoked", "early", "again"], 1):
        bucket.secrets = {key_id: "sesame"}
        files.check(storage)
        assert len(left) == count


def test_a_store_that_refuses_only_links_gets_none_for_a_while(web, files, left, clock):
    def refuse_links(request, reply):
        return bucket.answer(request, reply) if "amz-sdk-request" in request.headers else Reply(403)

    bucket = Bucket(web)
    storage, web.tamper = bucket.storage(), refuse_links
    clock.monotonic = lambda: clock.passed
    files.check(storage)
    left.clear()
    web.tamper = bucket.answer
    files.check(storage)
    assert len(left) == 8
    clock.passed = 5
    files.check(storage)
    assert len(left) == 8


def test_an_option_that_may_matter_is_left_to_the_stores_own_client(web, files, left):
    files.check(Bucket(web).storage(config_kwargs={"inject_host_prefix": False}))
    web.tamper = lambda request, reply: reply
    files.check(storage_at(f"{web.url}/bucket", {"cookies": {"a": "b"}}))
    assert (len(left), len(web.requests)) == (16, 16)


@pytest.mark.parametrize("source", ["options", "environment"])
def test_s3_through_a_proxy_with_its_own_authority(web, secure, certificate, files, left, monkeypatch, source):
    bucket, proxy = Bucket(secure), f"http://user:sesame@{web.host}"
    if source == "options":
        storage = bucket.storage({"verify": str(certificate)}, config_kwargs={"proxies": {"https": proxy}})
    else:
        monkeypatch.setenv("HTTPS_PROXY", proxy), monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        storage = bucket.storage()
    files.check(storage)
    tunnels = [(request.path, request.headers["Proxy-Authorization"]) for request in web.requests]
    assert (set(tunnels), left) == ({(secure.host, "Basic dXNlcjpzZXNhbWU=")}, [])
    assert len(tunnels) >= len(secure.requests) >= 8, "each request has a tunnel, and so does each retry"


def test_a_proxy_for_plain_http_is_not_bypassed(web, tmp_path, files, left):
    with serving(tmp_path) as proxy:
        proxy.tamper = lambda request, reply: Reply(403)
        with pytest.raises(PermissionError):
            files.check(storage_at(f"{web.url}/bucket", {"proxy": proxy.url}))
    assert not web.requests


def test_a_server_gets_a_request_only_if_it_is_trusted_under_its_name(
    secure, certificate, tmp_path, left, no_waiting, monkeypatch
):
    def assert_refused(url):
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            files.check(storage_at(url), files.ranges[:1])

    files = Files(tmp_path)
    files.check(storage_at(secure.url, {"ssl": False}))
    assert_refused(secure.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert_refused(secure.url.replace("127.0.0.1", "localhost"))
    files.check(storage_at(secure.url))
    assert (len(secure.requests), len(left)) == (16, 2)


@pytest.mark.parametrize("fault", [Reply(403), Reply(503), Reply(206, b"?", [("Content-Length", 9)]), None])
def test_a_signed_url_is_shown_nowhere(web, tmp_path, files, no_waiting, caplog, recwarn, fault):
    caplog.set_level(logging.DEBUG)
    with serving(tmp_path) as other:
        web.tamper = lambda request, reply: Reply(302, headers=[("Location", f"{other.url}{request.path}?{SIGNATURE}")])
        storage = storage_at(f"{web.url}/bucket")
        files.check(storage)
        pickled, other.tamper = pickle.dumps(storage), lambda request, reply: fault
        with pytest.raises(OSError) as caught:
            files.check(storage, files.ranges[:1])
    shown, errors = [caplog.text, str(pickled), *map(str, recwarn)], [caught.value]
    for error in errors:
        shown += [repr(error), *traceback.TracebackException.from_exception(error, capture_locals=True).format()]
        errors += filter(None, {error.__cause__, error.__context__})
    assert not [text for text in shown if SIGNATURE in text]


def test_the_options_are_not_among_the_variables_of_a_failed_request(web, files, no_waiting):
    storage = storage_at(f"{web.url}/bucket", {"headers": {"Authorization": SIGNATURE}})
    web.tamper = lambda request, reply: Reply(403)
    with pytest.raises(PermissionError) as caught:
        files.check(storage, files.ranges[:1])
    shown = traceback.TracebackException.from_exception(caught.value, capture_locals=True).format()
    assert not [text for text in shown if SIGNATURE in text]


def test_google_cloud_storage_with_a_token_and_a_payer(web, files, left):
    def answer(request, reply):
        asked = request.headers.get("Authorization", request.headers.get("authorization")), parse_qs(request.query)
        if asked != ("Bearer sesame", {"alt": ["media"], "userProject": ["payer"]}):
            return Reply(403)
        data = files.data[unquote(request.path.removeprefix("/download/storage/v1/b/bucket/o/"))]
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        return Reply(206, data[first : last + 1], [("Content-Range", f"bytes {first}-{last}/{len(data)}")])

    # Only this class keeps to the endpoint that it is given. conftest.py chooses it.
    assert need("gcsfs").GCSFileSystem.__module__ == "gcsfs.core"
    token, web.tamper = need("google.oauth2.credentials").Credentials("sesame"), answer
    options = {"token": token, "endpoint_url": web.url, "project": "test", "requester_pays": "payer"}
    files.check(storage_at("gs://bucket", options))
    assert not left


@pytest.mark.slow
@pytest.mark.parametrize("credential", ["key", "signature"])
def test_azure(azure, files, left, credential):
    storage, options = storage_at(azure.url, azure.options), azure.options
    storage.publish(files.data)
    if credential == "signature":
        expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=1)
        sign = need("azure.storage.blob").generate_container_sas
        signature = sign(ACCOUNT, "container", KEY, permission="r", expiry=expiry)
        options = {"connection_string": f"BlobEndpoint={azure.endpoint}/{ACCOUNT};SharedAccessSignature={signature}"}
    files.check(storage_at(azure.url, options))
    assert storage_at(azure.url, options).read_small("a", 10**6) == files.data["a"]
    assert not left


def test_azure_with_a_token(secure, certificate, files, left, clock, monkeypatch):
    class Credential:
        async def get_token(self, *scopes, **options):
            tokens.append(f"token-{len(tokens)}")
            return need("azure.core.credentials").AccessToken(tokens[-1], int(clock.time()) + 3600)

        async def close(self):
            pass

    need("adlfs")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    tokens = []
    secure.tamper = lambda request, reply: (
        reply if request.headers["Authorization"] == f"Bearer {tokens[-1]}" else Reply(401)
    )
    options = {"account_name": ACCOUNT, "account_host": secure.host, "credential": Credential()}
    storage = storage_at("az://bucket", options)
    for clock.ahead, count in [(0, 1), (300, 1), (3500, 2)]:
        files.check(storage)
        assert (len(tokens), left) == (count, [])
