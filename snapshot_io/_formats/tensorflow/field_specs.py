"""The kinds of field that TensorFlow's files can hold."""

from typing import TypeAlias

from snapshot_io._types.kinds.opaque import OpaqueSpec
from snapshot_io._types.kinds.ragged import RaggedSpec
from snapshot_io._types.kinds.sparse import SparseSpec
from snapshot_io._types.specs import TensorSpec

ValueSpec: TypeAlias = TensorSpec | RaggedSpec | SparseSpec
LeafSpec: TypeAlias = ValueSpec | OpaqueSpec
