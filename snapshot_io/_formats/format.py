"""The interface of a format: how its snapshots are recognised, opened and written, and what they can hold and do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from snapshot_io._base.errors import SnapshotError, UnsupportedOptionError
from snapshot_io._catalog.runs import RunListing, RunMarker
from snapshot_io._columns.columns import Chunk
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.table import Salvageable, StoredTable, Table
from snapshot_io._proto.snapshot_pb2 import Manifest, Shard, ShardSummary, SnapshotMetadataRecord
from snapshot_io._schema.schema import Schema
from snapshot_io._storage.base import Storage

T = TypeVar("T")


class Levels(NamedTuple):
    """The levels of a compression. One that has no levels allows none."""

    default: int = 0
    allowed: range = range(0)


class Layout(NamedTuple):
    """The options that shape a snapshot's files, which an append, a resume and a rewrite keep. None is the default."""

    compression: str | None = None
    level: int | None = None
    shard_bytes: int | None = None
    block_bytes: int | None = None

    @classmethod
    def stored_in(cls, message: Manifest | ShardSummary) -> "Layout":
        stored = message.layout
        level = stored.level if stored.HasField("level") else None
        return cls(message.compression, level, stored.shard_bytes or None, stored.block_bytes or None)

    def store_in(self, message: Manifest | ShardSummary) -> None:
        message.compression = self.compression or ""
        for name in self._fields[1:]:
            if (value := getattr(self, name)) is not None:
                setattr(message.layout, name, value)
            elif message.HasField("layout"):
                message.layout.ClearField(name)


class SinkOptions(NamedTuple):
    """The options of a write that a sink needs, with the defaults filled in."""

    compression: str
    level: int
    shard_bytes: int
    num_shards: int
    metadata_json: str
    may_start_threads: bool


class Sink(ABC, Generic[T]):
    """The writer of one run's shard files. Once `finish_shards` returns, all that `shards` lists are durable."""

    shards: list[Shard]

    @abstractmethod
    def encoder(self, chunk: Chunk, schema: Schema, first_index: int) -> Callable[[], T]:
        """This is called for each block in turn. Its result runs on any thread, and does no I/O."""

    @abstractmethod
    def put(self, block: T, schema: Schema) -> None:
        """Write the next block. `schema` fits all the elements up to and with it."""

    def sync_early(self) -> None:
        """A hint that another thread may start to make durable what has been put."""

    @abstractmethod
    def finish_shards(self, schema: Schema, at_least_one: bool) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """Close whatever is open, without raising."""


class Format(ABC):
    """One way to store snapshots.

    A `record` is the parsed metadata. It is None for the text that the tf.data service writes in its place.
    """

    name: str  # As in `format=`.
    title: str  # As in "the ... format".
    version: int  # The one that is written.
    compressions: dict[str, Levels]  # The default comes first.
    max_element_bytes: int
    deals_to_shards: bool  # Whether `num_shards` says how many shards there are. Otherwise they end at `shard_bytes`.
    shards_hold_schema: bool  # If they don't, an uncommitted run's marker does.
    joins_strings: bool = False  # Whether it stores a column's strings end to end.
    side_file_names: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # The additions to its version that a reader of what it writes has to know.

    @abstractmethod
    def recognises(self, record: SnapshotMetadataRecord | None) -> bool: ...

    @abstractmethod
    def open(self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None) -> StoredTable: ...

    def open_despite_faults(
        self, storage: Storage, metadata: bytes, record: SnapshotMetadataRecord | None
    ) -> Salvageable | None:
        """What `open` has refused, if its metadata is still of use."""
        return None

    @abstractmethod
    def open_runs(self, storage: Storage, runs: dict[str, RunListing], marker: RunMarker | None) -> Salvageable | None:
        """Runs with no metadata, if they are in this format. `marker` is that of the last."""

    def layout_of(self, source: Table | Salvageable) -> Layout:
        """What a source that is in this format was written with. Of one in another format, nothing applies."""
        if isinstance(source, ListedTable):
            return Layout.stored_in(source.record.manifest) if self.recognises(source.record) else Layout()
        if isinstance(source, StoredTable) and self.recognises(None):  # TensorFlow's own files have no manifest.
            with suppress(SnapshotError):
                return Layout(source.info().compression)
        return Layout()

    def check_schema(self, schema: Schema) -> None:  # noqa: B027
        """Raise UnsupportedError, with the field's name, for what the format can't hold."""

    def stored_schema(self, schema: Schema) -> Schema:
        """The schema that elements of this one are read back in."""
        return schema

    @abstractmethod
    def sink(self, storage: Storage, run_id: str, options: SinkOptions, folder: int, first_file: int) -> Sink[Any]:
        """`folder` and `first_file` number the first shard, in a format that can grow."""

    @abstractmethod
    def dtype_codes(self, schema: Schema) -> list[int]:
        """The `dtype` field of the metadata."""

    def side_files(self, schema: Schema) -> dict[str, bytes]:
        """The files beside the metadata that other readers need."""
        return {}

    def growing(self, action: str) -> "GrowingFormat":
        """This format, if it can grow. `action` is what needs that, such as "append"."""
        raise UnsupportedOptionError(
            f"The {self.title} format can't {action}. Write the columnar format, and `convert` it once it is complete."
        )


class GrowingFormat(Format):
    """A format whose shards stand alone, so that it can append, resume, write in parts and merge by copying."""

    def growing(self, action: str) -> "GrowingFormat":
        return self

    @abstractmethod
    def finished_shards(self, storage: Storage, names: Sequence[str]) -> tuple[list[Shard], Schema | None]:
        """The manifest entries of an interrupted run's shards, up to the first that is not whole, and their schema."""

    @abstractmethod
    def checked_bytes(self, storage: Storage, shard: Shard) -> Iterator[Any]:
        """All of a shard's bytes without decoding them. If any is wrong, this raises before it ends."""
