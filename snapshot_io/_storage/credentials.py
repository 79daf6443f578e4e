"""Credentials: a URL and its storage_options, kept so that workers get them and a saved pickle doesn't give them away.

Nothing tells an object what it is pickled for. Grain and Ray send it with the same calls that save a checkpoint. So
every pickle holds the secrets encrypted, and the key takes another way. It follows from multiprocessing's `authkey`,
which is random and which every child process inherits. Ray's workers find it in the memory of their cluster.
"""

import hashlib
import multiprocessing
import os
import pickle
import sys
from typing import Any, NamedTuple

from snapshot_io._storage.urls import without_login_and_query

# The options whose text says only where the data is, or where to look for credentials.
_PLAIN_OPTIONS = {"account_name", "addressing_style", "endpoint", "endpoint_url", "fo", "host", "profile", "project"}
_PLAIN_OPTIONS |= {"region_name", "signature_version", "target_protocol"}
_KEY_BYTES = 32
_RAY_NAMESPACE = "snapshot_io"
_own_secret = os.urandom(_KEY_BYTES)


class Credentials(NamedTuple):
    """`are_lost` says that these are what a pickle shows in the clear, and that it had more."""

    url: str
    options: dict[str, Any]
    are_lost: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        plain = without_login_and_query(self.url), _plain(self.options)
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
            plain[name] = without_login_and_query(value)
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
