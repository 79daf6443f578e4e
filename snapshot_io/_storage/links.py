"""Links: how each store's client signs the GET of a file for the downloader, and how long a link is used.

A signer gives no links if the client has an option that it doesn't know to be harmless, since a request that left the
option out might go around a proxy or trust the wrong server.
"""

import base64
import contextvars
import functools
import os
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterable
from typing import Any

from fsspec.asyn import sync
from yarl import URL

from snapshot_io._storage.downloader import Link

# S3 wants a request within five minutes of its signature, and clients renew credentials at least that long ahead.
_RENEW_SECONDS = 240
_MAX_PAUSE_SECONDS = 300
_FSSPEC_OPTIONS = "use_listings_cache listings_expiry_time max_paths skip_instance_cache asynchronous loop batch_size"
_is_signing = contextvars.ContextVar("is_signing", default=False)


class _UnknownOption(Exception):
    """The sign that only the store's own client can honour its options."""


def _allow_only(options: Iterable[str], harmless: str) -> None:
    if set(options) - {*harmless.split(), *_FSSPEC_OPTIONS.split()}:
        raise _UnknownOption


@functools.cache
def _trusting(certificates: str | None) -> ssl.SSLContext | bool:
    if not certificates:
        return True
    return ssl.create_default_context(**{"capath" if os.path.isdir(certificates) else "cafile": certificates})  # type: ignore[arg-type]


def _proxy_from_environment(url: URL) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return _with_scheme(proxy)


def _with_scheme(proxy: str | None) -> str | None:
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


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
    links = []
    _is_signing.set(True)  # For this task alone. Others may be using the same client.
    for bucket, key, version in map(filesystem.split_path, paths):
        try:
            await filesystem._call_s3(  # noqa: SLF001
                "get_object", Bucket=bucket, Key=key, **({"VersionId": version} if version else {})
            )
        except _Signed as signed:
            url = URL(signed.request.url, encoded=True)
            headers = {
                name: value.decode() if isinstance(value, bytes) else value
                for name, value in signed.request.headers.items()
                if not name.startswith("amz-sdk-")  # These count the attempts of one request.
            }
            tls = url.scheme == "http" or (bool(verify) and _trusting(get_cert_path(verify)))
            links.append(Link(url, headers, tls, lambda url: _with_scheme(proxies.get(url.scheme))))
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
    given = {**(session_options.get("headers") or {}), **options.get("headers", {})}
    headers = {name.title(): value for name, value in given.items() if name.lower() != "accept-encoding"}
    urls = list(map(filesystem.encode_url, paths))
    if auth := options.get("auth") or session_options.get("auth"):
        headers["Authorization"] = auth.encode()
    if urls[0].user or urls[0].password:
        login = f"{urls[0].user or ''}:{urls[0].password or ''}".encode("latin1")
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def proxy_for(url: URL) -> str | None:
        return options.get("proxy") or (_proxy_from_environment(url) if session_options.get("trust_env") else None)

    return [Link(url.with_user(None), headers, options.get("ssl", True), proxy_for) for url in urls]


# By the package that a file system comes from.
_SIGNERS: dict[str, Callable[[Any, list[str]], list[Link]]] = {
    "s3fs.core": _s3_links,
    "fsspec.implementations.http": _web_links,
}


def sign(filesystem: Any, paths: list[str]) -> list[Link]:
    """A link for each path, or none at all."""
    signer = _SIGNERS.get(type(filesystem).__module__)
    try:
        return signer(filesystem, paths) if signer else []
    except Exception:
        # The store's own client is asked next, and says what is wrong.
        return []


class Links:
    """The links of one connection that are still fresh. After refusals it has none for a while."""

    def __init__(self) -> None:
        self._links: dict[str, Link] = {}
        self._refusals = 0
        self._paused_until = 0.0

    def get(self, paths: dict[str, str], make: Callable[[list[str]], list[Link]]) -> dict[str, Link]:
        """By name, a link for each of the paths, or none at all."""
        if time.monotonic() < self._paused_until:
            return {}
        now = time.time()
        links = {
            name: link
            for name, path in paths.items()
            if (link := self._links.get(path)) and abs(now - link.made_at) < _RENEW_SECONDS
        }
        if lacking := [name for name in paths if name not in links]:
            made = make([paths[name] for name in lacking])
            if len(made) != len(lacking):
                return {}
            links.update(zip(lacking, made, strict=True))
            self._links.update((paths[name], links[name]) for name in lacking)
        return links

    def forget(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._links.pop(path, None)

    def note_success(self) -> None:
        self._refusals = 0

    def note_refusal(self, link: Link) -> None:
        """The store's own client got what the link did not. One refusal may only mean that a credential has expired."""
        self._links = {}
        if not link.is_answered:
            self._refusals += 1
        if self._refusals > 1:
            self._paused_until = time.monotonic() + min(2 ** (self._refusals - 1), _MAX_PAUSE_SECONDS)
