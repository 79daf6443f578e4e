"""Stream elements from any iterator into compressed, checksummed shards, and read them back as numpy arrays."""

import importlib
from typing import TYPE_CHECKING, Any

from snapshot_io._base.errors import (
    CorruptSnapshotError,
    IncompleteSnapshotError,
    SnapshotError,
    SnapshotExistsError,
    SnapshotNotFoundError,
    SpecError,
    UnsupportedError,
)
from snapshot_io._columns.batches import Nullable
from snapshot_io._columns.columns import TensorSpec
from snapshot_io._columns.containers import Ragged, Sparse, VarLen
from snapshot_io._schema.field_type import CompositeBatch
from snapshot_io._schema.kinds.json import JsonSpec
from snapshot_io._schema.kinds.list import ListSpec
from snapshot_io._schema.kinds.nullable import NullableSpec
from snapshot_io._schema.kinds.ragged import RaggedSpec
from snapshot_io._schema.kinds.sparse import SparseSpec

if TYPE_CHECKING:
    from snapshot_io._base.profiling import Profile, profile
    from snapshot_io._catalog.prune import Leftover, prune
    from snapshot_io._catalog.revisions import Revision, history, tag
    from snapshot_io._formats.table import Info
    from snapshot_io._interchange.exporting import export
    from snapshot_io._loader.loader import Loader
    from snapshot_io._ops.cached import cached
    from snapshot_io._ops.compact import compact
    from snapshot_io._ops.convert import convert, merge
    from snapshot_io._ops.map import map as map
    from snapshot_io._ops.revise import revise
    from snapshot_io._ops.verify import Report, recover, verify
    from snapshot_io._views.combining import concat, mix
    from snapshot_io._views.combining import zip as zip
    from snapshot_io._views.snapshot import Snapshot, open
    from snapshot_io._write.transaction import Part, Transaction, begin
    from snapshot_io._write.writer import Writer, write

__version__ = "0.1.0"

# `map` and `zip` are left out, or they would hide Python's own in a program that imports *.
__all__ = [
    "CompositeBatch",
    "CorruptSnapshotError",
    "IncompleteSnapshotError",
    "Info",
    "JsonSpec",
    "Leftover",
    "ListSpec",
    "Loader",
    "Nullable",
    "NullableSpec",
    "Part",
    "Profile",
    "Ragged",
    "RaggedSpec",
    "Report",
    "Revision",
    "Snapshot",
    "SnapshotError",
    "SnapshotExistsError",
    "SnapshotNotFoundError",
    "Sparse",
    "SparseSpec",
    "SpecError",
    "TensorSpec",
    "Transaction",
    "UnsupportedError",
    "VarLen",
    "Writer",
    "begin",
    "cached",
    "compact",
    "concat",
    "convert",
    "export",
    "history",
    "merge",
    "mix",
    "open",
    "profile",
    "prune",
    "recover",
    "revise",
    "tag",
    "verify",
    "write",
]

# Each is imported on first use, so that a loader's worker, which only reads, doesn't pay for the rest.
_MODULES = {
    "_formats.table": ("Info",),
    "_interchange.exporting": ("export",),
    "_base.profiling": ("Profile", "profile"),
    "_views.combining": ("concat", "mix", "zip"),
    "_views.snapshot": ("Snapshot", "open"),
    "_loader.loader": ("Loader",),
    "_ops.cached": ("cached",),
    "_ops.verify": ("Report", "recover", "verify"),
    "_ops.convert": ("convert", "merge"),
    "_catalog.prune": ("Leftover", "prune"),
    "_catalog.revisions": ("Revision", "history", "tag"),
    "_ops.map": ("map",),
    "_ops.revise": ("revise",),
    "_ops.compact": ("compact",),
    "_write.transaction": ("Part", "Transaction", "begin"),
    "_write.writer": ("Writer", "write"),
}


def _load(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    if name in ("torch", "ray"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "map", "zip"]
