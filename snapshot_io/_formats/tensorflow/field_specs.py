"""The kinds of field that TensorFlow's files can hold."""

from typing import TypeAlias

from snapshot_io._values.kinds.opaque import OpaqueSpec
from snapshot_io._values.kinds.ragged import RaggedSpec
from snapshot_io._values.kinds.sparse import SparseSpec
from snapshot_io._values.specs import TensorSpec

ValueSpec: TypeAlias = TensorSpec | RaggedSpec | SparseSpec
LeafSpec: TypeAlias = ValueSpec | OpaqueSpec
