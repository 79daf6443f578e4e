"""The fingerprint of a user's function, by which a resume knows that it would give the same results as before.

It covers the function's code and the values that it refers to, and so on through the user's other functions, classes
and modules. An installed library's count by their names. Comments, line numbers and file names don't count. A pickle
wouldn't do: it names an importable function without its code, and its bytes differ between processes.
"""

import argparse
import copyreg
import dis
import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from snapshot_io._columns.libraries import is_from
from snapshot_io._views.snapshot import Snapshot, view_of

CODE = "the function's code"
CACHED: Any = type(functools.cache(len))
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen")
# From the digest of a value that a job has changed here, such as a global that it loads a model into, to the old one.
_before_use: dict[tuple[str, str], str] = {}


def fingerprint(function: Any) -> dict[str, str]:
    """The digests of the function's code and of each value that it names, by what to call them in a message."""
    values: dict[str, Any] = {CODE: function}
    if isinstance(function, FunctionType):
        values = {CODE: _code_of(function)} | {f"`{name}`": value for name, value in _named_by(function).items()}
    names: set[str] = set()
    while True:
        walk = _Walk(names)
        digests = {name: walk.digest(value).hex() for name, value in values.items()}
        if not walk.depends_on_names or walk.names_seen <= names:
            return {name: _before_use.get((name, digest), digest) for name, digest in digests.items()}
        names = names | walk.names_seen


@contextmanager
def changing_its_own_values(function: Any, digests: dict[str, str]) -> Iterator[None]:
    """For calls of the function in this process. What they change is no change to the function."""
    try:
        yield
    finally:
        for name, digest in fingerprint(function).items():
            if digests.get(name, digest) != digest:
                _before_use[name, digest] = digests[name]


def users_module_of(function: Any) -> ModuleType | None:
    """The module that defines a function, unless that is a library's."""
    while isinstance(function, functools.partial):
        function = function.func
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    return module if _is_users(module) else None


def _is_library(file: str | None) -> bool:
    return file is None or file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file


def _is_users(module: ModuleType | None) -> bool:
    return module is not None and (module.__name__ == "__main__" or not _is_library(vars(module).get("__file__")))


def _code_of(function: FunctionType) -> Any:
    if _is_library(function.__code__.co_filename):
        return function.__module__, function.__qualname__
    return function.__code__, function.__defaults__, function.__kwdefaults__


def _named_by(function: FunctionType) -> dict[str, Any]:
    """A library's function may be a decorator's, which has the user's in its closure."""
    code, values = function.__code__, {}
    if not _is_library(code.co_filename):
        values = {name: function.__globals__[name] for name in _globals_in(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values


def _globals_in(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)


class _Walk:
    """One pass over some values. Of a module or a script's arguments, only the attributes in `names` count."""

    def __init__(self, names: set[str]) -> None:
        self.names_seen: set[str] = set()  # All those that the code has mentioned.
        self.depends_on_names = False
        self._names = names
        self._known: dict[int, tuple[bytes, Any]] = {}  # By id, with the value so that no other gets that id.

    def digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            return _hashed(value if type(value) is bytes else ascii(value).encode(), type(value).__name__)
        if id(value) not in self._known:
            self._known[id(value)] = b"", value  # It may contain itself.
            try:
                digest = self._digest_of_object(value)
            except Exception:  # Such as a lock or an open file.
                digest = _hashed(b"", type(value).__name__)
            self._known[id(value)] = digest, value
        return self._known[id(value)][0]

    def _digest_of_object(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (list, tuple):
            is_plain = set(map(type, value)) <= _PLAIN
            return _hashed(ascii(value).encode() if is_plain else b"".join(map(self.digest, value)), kind.__name__)
        if kind in (set, frozenset, dict):  # A dict that was made from a set has its order, which differs by process.
            items = value.items() if kind is dict else value
            if set(map(type, [*value, *value.values()] if kind is dict else value)) <= _PLAIN:
                return _hashed("".join(sorted(map(ascii, items))).encode(), kind.__name__)
            return _hashed(b"".join(sorted(map(self.digest, items))), kind.__name__)
        if kind is np.ndarray and not value.dtype.hasobject:
            return _hashed(value.ravel().view(np.uint8).data, f"{value.dtype} {value.shape}")
        return self.digest(self._state_of(value))

    def _state_of(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return _code_of(value), _named_by(value)
        if isinstance(value, CodeType):
            self.names_seen.update(value.co_names, (own for own in value.co_consts if isinstance(own, str)))
            return value.co_code, value.co_consts, value.co_names, getattr(value, "co_exceptiontable", b"")
        if isinstance(value, CACHED | staticmethod | classmethod):
            return value.__wrapped__
        if isinstance(value, property | functools.cached_property):  # noqa: TID251
            return value.fget if isinstance(value, property) else value.func
        if isinstance(value, type):
            if not _is_users(sys.modules.get(value.__module__)):
                return value.__module__, value.__qualname__
            members = vars(value).items()
            return value.__bases__, {name: own for name, own in members if callable(own) or name[:2] != "__"}
        if isinstance(value, ModuleType) and not _is_users(value):
            return value.__name__
        if isinstance(value, ModuleType | argparse.Namespace | SimpleNamespace):
            self.depends_on_names = True
            return {name: own for name, own in vars(value).items() if name in self._names}
        if isinstance(value, Snapshot):
            return view_of(value).fingerprint
        if isinstance(value, np.memmap) and value.filename:
            return os.fspath(value.filename), value.offset, value.shape, value.dtype
        if is_from("torch", value, "Tensor"):  # Its pickle has its address.
            flat = value.detach().cpu().contiguous().reshape(-1)
            return str(value.dtype), tuple(value.shape), flat.view(sys.modules["torch"].uint8).numpy()
        if value is os.environ:
            return None
        reduced = copyreg.dispatch_table.get(type(value), lambda own: own.__reduce_ex__(4))(value)
        return reduced if isinstance(reduced, str) else [list(x) if isinstance(x, Iterator) else x for x in reduced]


def _hashed(data: Any, kind: str) -> bytes:
    digest = hashlib.sha256(kind.encode())
    digest.update(data)
    return digest.digest()[:10]
