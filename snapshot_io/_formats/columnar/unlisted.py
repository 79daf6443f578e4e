"""The shards of a snapshot that has no metadata, whose schema is the join of their own."""

from collections.abc import Iterable, Iterator

from snapshot_io._errors import Problem, SpecError, UnsupportedError
from snapshot_io._formats.columnar.block_schemas import BlockOpener
from snapshot_io._formats.columnar.salvage import salvage_shard
from snapshot_io._formats.columnar.shard_files import Description
from snapshot_io._formats.format import Layout
from snapshot_io._formats.salvaging import Findings, Gap, Salvageable
from snapshot_io._storage.base import Storage
from snapshot_io._store.runs import RESUMED_FOLDER
from snapshot_io._types.columns import Chunk
from snapshot_io._types.schema import Schema
from snapshot_io._types.seen_values import NeedsExamining


def _joined(schemas: Iterable[Schema]) -> Schema:
    *earlier, joined = schemas  # The latest gives the order of a dict's keys.
    try:
        for schema in earlier:
            joined = joined.joined(schema, "A shard")
    except SpecError:
        raise UnsupportedError("The shards are those of different snapshots") from None
    return joined


def _examined(storage: Storage, name: str, found: Description) -> Schema:
    """A shard's schema, once its values have shown which wider dtypes hold them. Version 1001 doesn't store that."""
    schemas = [schema.with_root(schema.root.examined()) for schema in found.schemas.values()]
    schema = _joined(schemas).admitted()
    root = schema.root.declared(False)
    for item in salvage_shard(storage, name, None, BlockOpener(schema, found.is_1001), Findings(), threads=1):
        if isinstance(item, Chunk):
            root = root.observing(item.columns)
    return schema.with_root(root)


class UnlistedShards(Salvageable):
    """`descriptions` are by the shards' names, in order. At least one of them has a schema."""

    def __init__(self, storage: Storage, descriptions: dict[str, Description]) -> None:
        self.storage = storage
        self.stated_length = None
        self._names = list(descriptions)
        readable = [(name, found) for name, found in descriptions.items() if found.schemas]
        texts = [found.metadata_json for _, found in readable if found.metadata_json is not None]
        self.metadata_json = texts[-1] if texts else "{}"
        summaries = [found.summary for _, found in readable if found.summary is not None]
        self.layout = Layout.stored_in(summaries[-1]) if summaries else Layout()
        # An empty shard's inferred schema says nothing about the elements of others.
        telling = [(name, found) for name, found in readable if found.has_elements] or readable[-1:]
        # A shard of version 1001 may state the shapes of its first block only.
        self.knows_shapes = not any(found.is_1001 for found in descriptions.values())
        try:
            joined = _joined({text: schema for _, found in telling for text, schema in found.schemas.items()}.values())
        except NeedsExamining:
            joined = _joined(_examined(storage, name, found) for name, found in telling)
            self.knows_shapes = False
        self.outline = joined if self.knows_shapes else joined.admitted()
        self._opener = BlockOpener(self.outline, all(found.is_1001 for found in descriptions.values()))

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        last_folder, expected = "", 0
        for name in self._names:
            folder, _, file = name.rpartition("/")
            number = int(file.partition(".")[0])
            goes_on = folder == last_folder or folder.endswith(f"/{RESUMED_FOLDER:08d}.shard")
            if number and not (goes_on and number == expected):
                findings.report(Problem(f"A shard is missing before {self.storage.describe(name)}."))
                yield Gap(None)
            last_folder, expected = folder, number + 1
            yield from salvage_shard(self.storage, name, None, self._opener, findings, threads)
