"""Links: how each store's client signs the GET of a file for the downloader, and how long a link is used.

A signer gives no links if the client has an option that it doesn't know to be harmless, since a request that left the
option out might go around a proxy or trust the wrong server.
"""

import asyncio
import base64
import contextvars
import datetime
import functools
import inspect
import os
import ssl
import time
import urllib.request
import weakref
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlencode, urlsplit

from fsspec.asyn import sync

from snapshot_io._storage.downloader import IS_AVAILABLE, Link, Route

# S3 wants a request within five minutes of its signature, and clients renew credentials at least that long ahead.
_RENEW_SECONDS = 240
_MAX_PAUSE_SECONDS = 300
_FSSPEC_OPTIONS = "use_listings_cache listings_expiry_time max_paths skip_instance_cache asynchronous loop batch_size"
_is_signing = contextvars.ContextVar("is_signing", default=False)
_azure_tokens: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # By file system.


class _UnknownOption(Exception):
    """The sign that only the store's own client can honour its options."""


def _allow_only(options: Iterable[str], harmless: str) -> None:
    if set(options) - {*harmless.split(), *_FSSPEC_OPTIONS.split()}:
        raise _UnknownOption


def _system_certificates() -> str | bool:
    """Those that Python's own clients trust."""
    paths = ssl.get_default_verify_paths()
    return paths.cafile or paths.capath or True


def _proxy_from_environment(origin: str) -> str | None:
    proxies, parts = urllib.request.getproxies(), urlsplit(origin)
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return proxy if proxy and not urllib.request.proxy_bypass(parts.netloc) else None


def _routes(trust: str | bool, proxy_for: Callable[[str], str | None]) -> Callable[[str], Route]:
    trust = _system_certificates() if trust is True else trust
    return functools.cache(lambda origin: Route(proxy_for(origin) or "", trust))


class _Signed(Exception):
    """The sign that botocore has a request ready to send."""

    def __init__(self, request: Any) -> None:
        super().__init__()
        self.request = request


def _intercept(request: Any, **event: Any) -> None:
    if _is_signing.get():
        raise _Signed(request)


async def _sign_s3(filesystem: Any, paths: list[str]) -> list[Link]:
    """The requests that s3fs itself would send, with their signature in a header.

    Unlike a presigned URL, these have the region that botocore was redirected to, a key for SSE-C and who pays.
    """
    from botocore.httpsession import get_cert_path
    from botocore.utils import get_environ_proxies

    _allow_only(
        filesystem.storage_options,
        "anon key secret token username password profile session endpoint_url use_ssl client_kwargs config_kwargs "
        "requester_pays s3_additional_kwargs version_aware cache_regions default_block_size default_fill_cache "
        "default_cache_type max_concurrency fixed_upload_size local_expiry_check",
    )
    _allow_only(
        filesystem.client_kwargs,
        "aws_access_key_id aws_secret_access_key aws_session_token endpoint_url region_name use_ssl verify",
    )
    _allow_only(
        filesystem.config_kwargs,
        "region_name signature_version s3 proxies retries connect_timeout read_timeout max_pool_connections "
        "tcp_keepalive user_agent user_agent_extra user_agent_appid use_dualstack_endpoint use_fips_endpoint "
        "parameter_validation request_checksum_calculation response_checksum_validation",
    )
    await filesystem.set_session()
    client = await filesystem.get_s3(filesystem.split_path(paths[0])[0])
    client.meta.events.register_last("before-send.s3.GetObject", _intercept, unique_id="snapshot_io")
    config = client.meta.config
    if config.client_cert or config.proxies_config:
        raise _UnknownOption
    proxies = get_environ_proxies(client.meta.endpoint_url) if config.proxies is None else config.proxies
    verify = filesystem.client_kwargs.get("verify")
    if verify is None:
        verify = filesystem.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
    links, routes = (
        [],
        _routes(verify and os.fspath(get_cert_path(verify)), lambda origin: proxies.get(urlsplit(origin).scheme)),
    )
    _is_signing.set(True)  # For this task alone. Others may be using the same client.
    for bucket, key, version in map(filesystem.split_path, paths):
        try:
            await filesystem._call_s3(  # noqa: SLF001
                "get_object", Bucket=bucket, Key=key, **({"VersionId": version} if version else {})
            )
        except _Signed as signed:
            headers = {
                name: value.decode() if isinstance(value, bytes) else value
                for name, value in signed.request.headers.items()
                if not name.startswith("amz-sdk-")  # These count the attempts of one request.
            }
            links.append(Link(signed.request.url, headers, routes))
    return links


def _s3_links(filesystem: Any, paths: list[str]) -> list[Link]:
    return list(sync(filesystem.loop, _sign_s3, filesystem, paths))


def _web_links(filesystem: Any, paths: list[str]) -> list[Link]:
    _allow_only(
        filesystem.storage_options,
        "headers auth ssl proxy client_kwargs encoded simple_links same_scheme block_size cache_type cache_options",
    )
    _allow_only(filesystem.client_kwargs, "headers auth trust_env")
    options, session_options = filesystem.kwargs, filesystem.client_kwargs
    headers = {**(session_options.get("headers") or {}), **options.get("headers", {})}
    if auth := options.get("auth") or session_options.get("auth"):
        headers["Authorization"] = auth.encode()
    urls = list(map(filesystem.encode_url, paths))
    if urls[0].user or urls[0].password:
        # As a header, it follows a redirect only within its server.
        login = f"{urls[0].user or ''}:{urls[0].password or ''}".encode("latin1")
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    if not isinstance(verify := options.get("ssl", True), bool):
        raise _UnknownOption

    def proxy_for(origin: str) -> str | None:
        from_environment = _proxy_from_environment(origin) if session_options.get("trust_env") else None
        return str(options.get("proxy") or from_environment or "")

    routes = _routes(verify, proxy_for)
    return [Link(str(url.with_user(None)), headers, routes) for url in urls]


def _azure_links(filesystem: Any, paths: list[str]) -> list[Link]:
    """With an account's key each gets a shared access signature. One that was given is in the client's URLs already."""
    from azure.storage.blob import generate_blob_sas

    _allow_only(
        filesystem.storage_options,
        "account_name account_key account_host connection_string credential sas_token client_id client_secret "
        "tenant_id anon blocksize default_fill_cache default_cache_type assume_container_exists max_concurrency "
        "timeout connection_timeout read_timeout",
    )
    service = filesystem.service_client
    credential, headers = service.credential, {"x-ms-version": service.api_version}
    if hasattr(credential, "get_token") and service.scheme == "https":
        headers["Authorization"] = f"Bearer {_azure_token(filesystem, credential)}"
    elif credential is not None and not hasattr(credential, "account_key"):
        raise _UnknownOption
    links, routes = [], _routes(True, _proxy_from_environment)
    expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=1)
    for container, blob, _ in map(filesystem.split_path, paths):
        url = service.get_blob_client(container, blob).url
        if key := getattr(credential, "account_key", None):
            name = credential.account_name
            url += "?" + generate_blob_sas(name, container, blob, account_key=key, permission="r", expiry=expiry)
        links.append(Link(url, headers, routes))
    return links


def _azure_token(filesystem: Any, credential: Any) -> str:
    # Some credentials run a program each time that they are asked.
    token = _azure_tokens.get(filesystem)
    if token is None or token.expires_on < time.time() + _RENEW_SECONDS:
        token = credential.get_token("https://storage.azure.com/.default")
        if inspect.isawaitable(token):
            token = sync(filesystem.loop, asyncio.wait_for, token, None)
        _azure_tokens[filesystem] = token
    return str(token.token)


def _google_links(filesystem: Any, paths: list[str]) -> list[Link]:
    """With the client's bearer token, since most of Google's credentials can't sign."""
    _allow_only(
        filesystem.storage_options,
        "project access token endpoint_url requester_pays session_kwargs version_aware default_location consistency "
        "block_size cache_type cache_timeout timeout requests_timeout",
    )
    _allow_only(filesystem.session_kwargs, "trust_env")
    if getattr(filesystem, "_use_client_cert", False):
        raise _UnknownOption
    headers: dict[str, str] = {}
    filesystem.credentials.apply(headers)
    payer = filesystem.project if filesystem.requester_pays is True else filesystem.requester_pays
    query = f"&{urlencode({'userProject': payer})}" if payer else ""
    routes = _routes(True, _proxy_from_environment if filesystem.session_kwargs.get("trust_env") else lambda _: None)
    return [Link(filesystem.url(path) + query, headers, routes) for path in paths]


def _hub_links(filesystem: Any, paths: list[str]) -> list[Link]:
    """With the user's token. The Hub redirects each to a signed URL."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    _allow_only(filesystem.storage_options, "endpoint token block_size expand_info max_workers")
    if constants.HF_HUB_OFFLINE:
        raise _UnknownOption

    def url_of(path: str) -> str:
        found = filesystem.resolve_path(path)
        if not hasattr(found, "repo_id"):
            return str(filesystem.url(path))  # It would list the file's folder, so it is only for buckets.
        place = {"repo_type": found.repo_type, "revision": found.revision, "endpoint": filesystem.endpoint}
        return hf_hub_url(found.repo_id, found.path_in_repo, **place)

    headers = build_hf_headers(token=filesystem.token)
    routes = _routes(os.environ.get("REQUESTS_CA_BUNDLE") or True, _proxy_from_environment)
    return [Link(url_of(path), headers, routes) for path in paths]


# By the module of a file system's class. A user's subclass may read in a way of its own.
_SIGNERS: dict[str, Callable[[Any, list[str]], list[Link]]] = {
    "s3fs.core": _s3_links,
    "adlfs.spec": _azure_links,
    "gcsfs.core": _google_links,
    "gcsfs.extended_gcsfs": _google_links,
    "huggingface_hub.hf_file_system": _hub_links,
    "fsspec.implementations.http": _web_links,
}


def sign(filesystem: Any, paths: list[str]) -> list[Link]:
    """A link for each path, or none at all."""
    signer = _SIGNERS.get(type(filesystem).__module__)
    try:
        return signer(filesystem, paths) if signer and IS_AVAILABLE else []
    except Exception:
        # The store's own client is asked next, and says what is wrong.
        return []


class Links:
    """The fresh links of one connection, by path. After repeated refusals it has none for a while."""

    def __init__(self) -> None:
        self._links: dict[str, Link] = {}
        self._renewed_at = self._paused_until = 0.0
        self._refusals = 0

    def get(self, paths: dict[str, str], make: Callable[[list[str]], list[Link]]) -> dict[str, Link]:
        """By name, a link for each of the paths, or none at all."""
        if time.monotonic() < self._paused_until:
            return {}
        # The time of day, since the monotonic clock stands still while a machine is suspended.
        if abs(time.time() - self._renewed_at) > _RENEW_SECONDS:
            self._links, self._renewed_at = {}, time.time()
        known = self._links
        links = {name: link for name, path in paths.items() if (link := known.get(path))}
        if lacking := [name for name in paths if name not in links]:
            if len(made := make([paths[name] for name in lacking])) != len(lacking):
                return {}
            for name, link in zip(lacking, made, strict=True):
                links[name] = known[paths[name]] = link
        return links

    def forget(self, path: str) -> None:
        self._links.pop(path, None)

    def note_success(self) -> None:
        self._refusals = 0

    def note_refusal(self, path: str) -> None:
        """The store's own client got what a link did not. One refusal may only mean that a credential has expired."""
        if path not in self._links:
            return  # Another thread has noted the same.
        self._links = {}
        self._refusals += 1
        if self._refusals > 1:
            self._paused_until = time.monotonic() + min(4 ** (self._refusals - 1), _MAX_PAUSE_SECONDS)
