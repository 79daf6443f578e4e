"""The kinds of field, a module for each. To add one, write its module and import it here, which registers it."""

# ruff: noqa: F401
# mypy: implicit-reexport

from snapshot_io._schema.kinds.base import ShapedType, WrapperType
from snapshot_io._schema.kinds.empty import NONE, UNKNOWN, NoneType, OpaqueType, UnknownType
from snapshot_io._schema.kinds.json import JsonType
from snapshot_io._schema.kinds.list import ListType
from snapshot_io._schema.kinds.nullable import IS_ABSENT, IS_NONE, IS_PRESENT, NullableType
from snapshot_io._schema.kinds.ragged import RaggedType
from snapshot_io._schema.kinds.record import RecordType
from snapshot_io._schema.kinds.sparse import SparseType
from snapshot_io._schema.kinds.tensor import TensorType
