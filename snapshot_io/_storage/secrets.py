"""The secrets in URLs and storage options, which are kept out of messages and out of saved pickles.

Nothing tells an object what it is pickled for. Grain and Ray send it with the same calls that save a checkpoint. So
every pickle holds the secrets encrypted, and the key takes another way. It follows from multiprocessing's `authkey`,
which is random and which every child process inherits. Ray's workers find it in the memory of their cluster.
"""

import hashlib
import multiprocessing
import os
import pickle
import re
import sys
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

_HIDDEN = "***"
_WEB = ("http", "https")
# The second form is a password with a character in it that should have been escaped.
_LOGIN = re.compile(r"([^/?#]*)@|([\w.%+-]*:(?!\d*(?:[/?#]|$))[^@]+)@")
_LOGIN_IN_TEXT = re.compile(r"(?<=://)[^/\s:]*:[^/\s]*@")
_QUERY_IN_TEXT = re.compile(r"(://[^\s?'\"]*\?)[^\s'\"]+")
_SHORTEST_TOKEN = 6
# The options whose text says only where the data is, or where to look for credentials.
_PLAIN_OPTIONS = {"account_name", "addressing_style", "endpoint", "endpoint_url", "fo", "host", "profile", "project"}
_PLAIN_OPTIONS |= {"region_name", "signature_version", "target_protocol"}
_KEY_BYTES = 32
_RAY_NAMESPACE = "snapshot_io"
_own_secret = os.urandom(_KEY_BYTES)


class _Link(NamedTuple):
    """One URL of a chain such as zip://folder::https://host/archive.zip."""

    protocol: str
    login: str
    location: str
    query: str  # With its question mark.

    @property
    def shown(self) -> str:
        start = f"{self.protocol}://" if self.protocol else ""
        return f"{start}{_HIDDEN}@{self.location}" if self.login else start + self.location


def _parse_link(text: str) -> _Link:
    protocol, found, location = text.partition("://")
    if not found:
        return _Link("", "", text, "")
    is_web, login = protocol.lower() in _WEB, ""
    # Elsewhere a bare name before the @ is no secret: on Azure it is the container.
    if (match := _LOGIN.match(location)) and (is_web or ":" in match[0]):
        login, location = match[1] or match[2] or "", location[match.end() :]
    # Elsewhere a question mark can be part of a name.
    query = re.search(r"[?#].*" if is_web else r"\?[^/]*=.*", location)
    return _Link(protocol, login, location[: query.start()] if query else location, query[0] if query else "")


class ShownUrl(NamedTuple):
    """The URL of a folder, in the three parts that names go between."""

    start: str
    path: str
    end: str

    def __str__(self) -> str:
        return "".join(self)

    @property
    def is_web(self) -> bool:
        return self.start.lower().removesuffix("://") in _WEB

    def spelt(self, name: str) -> str:
        """A name as it stands in the URL. Only the web has escapes."""
        return quote(name, safe="/=", errors="surrogateescape") if self.is_web else name

    def _read(self, spelt: str) -> str:
        return unquote(spelt, errors="surrogateescape") if self.is_web else spelt

    def joined(self, name: str) -> "ShownUrl":
        name = self.spelt(name)
        return self._replace(path=f"{self.path.rstrip('/')}/{name}" if self.path else name) if name else self

    def name_of(self, url: str) -> str | None:
        """The name that gives `url` when it is joined to this one, if there is one."""
        start = self.start + self.joined("/").path[:-1]
        if url.startswith(start) and url.endswith(self.end):
            return self._read(url[len(start) : len(url) - len(self.end)])
        return None

    def parent(self) -> "tuple[ShownUrl, str] | None":
        above, _, name = self.path.rpartition("/")
        # The first name of a path is a host or a bucket, except in an archive.
        return (self._replace(path=above), self._read(name)) if above or (name and self.end) else None


def shown_url(url: str) -> ShownUrl:
    own, *others = (_parse_link(text).shown for text in url.split("::"))
    protocol, found, path = own.partition("://")
    if not found and others:
        found = "://"
    elif not found:
        protocol, path = "", protocol
    return ShownUrl(protocol + found, path.rstrip("/"), "".join(f"::{link}" for link in others))


def _without_login_and_query(url: str) -> str:
    return "::".join(_parse_link(text)._replace(login="").shown for text in url.split("::"))


def bare_path(path: str) -> str:
    """A file system's path without secrets. It has some only on the web, where a path is a whole URL."""
    return _without_login_and_query(path) if _parse_link(path).protocol.lower() in _WEB else path


def with_login_and_query(path: str, url: str) -> str:
    """The reverse of `bare_path`, for a path in the file system of `url`."""
    if _parse_link(path).protocol.lower() not in _WEB:
        return path
    link = _parse_link(url.rpartition("::")[2])
    return path.replace("://", f"://{link.login}@" if link.login else "://", 1) + link.query


def secrets_in(url: str) -> list[str]:
    """The parts of a URL that no message may repeat, the longest first."""
    secrets = set()
    for link in map(_parse_link, url.split("::")):
        password = link.login.partition(":")[2]
        values = [pair.partition("=")[2] for pair in link.query.split("&")]
        secrets |= {link.login, link.query[1:], password, *re.split("[/?#]", password)}
        secrets |= {value for value in values if len(value) >= _SHORTEST_TOKEN}
    return sorted((secrets | set(map(unquote, secrets))) - {""}, key=len, reverse=True)


def without_secrets(text: str, url: str) -> str:
    """A library's message without the secrets of `url`, or those of any URL that it was redirected to."""
    for secret in secrets_in(url):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", _HIDDEN, text)
    return _QUERY_IN_TEXT.sub(rf"\1{_HIDDEN}", _LOGIN_IN_TEXT.sub(f"{_HIDDEN}@", text))


class Credentials(NamedTuple):
    """A URL and its options. `are_lost` says that these are what a pickle shows in the clear, and that it had more."""

    url: str
    options: dict[str, Any]
    are_lost: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        plain = _without_login_and_query(self.url), _plain(self.options)
        if plain == (self.url, self.options):
            return Credentials, tuple(self)
        key, nonce = _key(), os.urandom(_KEY_BYTES)
        if ray_store := _ray_store():
            ray_store._internal_kv_put(_name_of(key), key, namespace=_RAY_NAMESPACE)  # noqa: SLF001
        # Ray and Grain can send options that pickle can't, such as a class of the user's script.
        pickler = sys.modules.get("ray.cloudpickle") or sys.modules.get("cloudpickle") or pickle
        return _unsealed, (*plain, _name_of(key), nonce, _cipher(pickler.dumps(tuple(self)), key, nonce))


def _unsealed(url: str, options: dict[str, Any], key_name: str, nonce: bytes, sealed: bytes) -> Credentials:
    key = _key()
    if _name_of(key) != key_name and (ray_store := _ray_store()):
        key = ray_store._internal_kv_get(key_name, namespace=_RAY_NAMESPACE) or key  # noqa: SLF001
    if _name_of(key) != key_name:
        return Credentials(url, options, are_lost=True)
    return Credentials(*pickle.loads(_cipher(sealed, key, nonce)))


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are known to be no secret."""
    plain: dict[str, Any] = {}
    for name, value in options.items():
        if type(value) is dict and name not in ("headers", "params", "cookies"):
            plain |= {name: inner} if (inner := _plain(value)) else {}
        elif isinstance(value, str) and (name in _PLAIN_OPTIONS or (name, value) == ("token", "anon")):
            plain[name] = _without_login_and_query(value)
        elif value is None or isinstance(value, int | float):
            plain[name] = value
    return plain


def _key() -> bytes:
    authkey = bytes(multiprocessing.current_process().authkey)
    # A program may have set a short one, which could be guessed. Then only forked workers share the key.
    return hashlib.sha256(b"snapshot_io" + (authkey if len(authkey) >= _KEY_BYTES else _own_secret)).digest()


def _name_of(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _cipher(data: bytes, key: bytes, nonce: bytes) -> bytes:
    """Encrypts and decrypts, with SHAKE256 as the stream. A signature is no use: a forged pickle can run code."""
    stream = hashlib.shake_256(key + nonce).digest(len(data))
    return bytes(left ^ right for left, right in zip(data, stream, strict=True))


def _ray_store() -> Any:
    """The key-value store of the Ray cluster that this process is in, or None."""
    ray = sys.modules.get("ray")
    return ray.experimental.internal_kv if ray is not None and ray.is_initialized() else None
