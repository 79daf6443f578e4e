"""Parts of a snapshot that are written apart: what each one's writer reports, its receipt, and the join of small ones.

A transaction's parts get their order from its commit. A keyed part has one already: its key is the range of the source
that it stands for. Its receipt is a file beside its shards, written once those are durable, so a resume does only
the ranges that have none. Every attempt at a part has a folder and a receipt of its own, so none overwrites another.
"""

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from snapshot_io._arrow.origins import Origin, Origins, OriginTracker
from snapshot_io._base.limits import MAX_METADATA_BYTES, MIB
from snapshot_io._base.threads import run_ahead
from snapshot_io._catalog.metadata import encode_metadata
from snapshot_io._catalog.runs import LEAST_PART_FOLDER, receipt_name
from snapshot_io._codecs.checksum import checksum
from snapshot_io._columns.nests import Path
from snapshot_io._formats.registry import table_from
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotMetadataRecord
from snapshot_io._schema.schema import Schema, hints_new_to
from snapshot_io._storage.base import Storage, remove_files
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.value_scan import ValueScanner
from snapshot_io._views.view import View
from snapshot_io._write.options import Options
from snapshot_io._write.run import Run, finish_record
from snapshot_io._write.shard_writer import ElementWriter, ShardWriter, write_chunk

Position = tuple[int, int]  # In a source: the number of a section, and of an element in it.
START: Position = 0, 0
# A shard's last block is short, and it has its own dictionaries. One with fewer blocks than this is encoded anew.
_FEWEST_COPIED_BLOCKS = 4


class Written(NamedTuple):
    """What a commit needs to know of a part."""

    entries: tuple[bytes, ...]  # Those of its shards in the manifest, serialized.
    schema: Schema | None
    origins: tuple[Origins, int]
    unmet_hints: frozenset[Path]

    @classmethod
    def by(cls, writer: ShardWriter) -> "Written":
        entries = tuple(shard.SerializeToString() for shard in writer.finish_shards())
        return cls(entries, writer.schema, writer.buffer.origins.noted, writer.unmet_hints)

    @classmethod
    def together(cls, parts: Iterable["Written"], schema: Schema | None, unmet: frozenset[Path]) -> "Written":
        entries: list[bytes] = []
        origins = OriginTracker()
        for part in parts:
            entries += part.entries
            origins.note(*part.origins)
            unmet &= part.unmet_hints
        return cls(tuple(entries), schema, origins.noted, unmet)

    @property
    def shards(self) -> list[Shard]:
        return list(map(Shard.FromString, self.entries))


class KeyedPart(NamedTuple):
    """The part for the `count` elements of a source from `start` up to `stop`."""

    start: Position
    stop: Position
    count: int  # type: ignore[assignment]
    written: Written
    identity: dict[str, str]  # Digests of all that decides its elements, by name.
    receipt: str = ""


def new_folder() -> int:
    return LEAST_PART_FOLDER + int.from_bytes(os.urandom(7), "little")


@dataclasses.dataclass(frozen=True)
class PartWriter:
    """All that a process needs to write the parts of a run."""

    storage: Storage
    run_id: str
    options: Options
    scanner: ValueScanner

    @classmethod
    def of(cls, run: Run) -> "PartWriter":
        # The workers are the parallelism, so each uses one thread unless told otherwise.
        options = dataclasses.replace(run.sink_options(), threads=run.options.threads or 1, progress=False)
        return cls(run.storage, run.id, options, run.scanner())

    def changed(self, **options: Any) -> "PartWriter":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **options))

    def open(self, schema: Schema | None) -> ShardWriter:
        return ShardWriter(self.storage, self.run_id, self.options, schema, scanner=self.scanner, folder=new_folder())

    def joined_schema(self, ours: Schema | None, theirs: Schema | None, what: str) -> Schema | None:
        if ours is None or theirs is None:
            return ours or theirs
        return self.scanner.joining(partial(Schema.joined, what=what, widen=self.options.widen), ours, theirs)

    def with_receipt(self, part: KeyedPart) -> KeyedPart:
        entries, schema, origins, unmet = part.written
        written = [[entry.hex() for entry in entries], schema and schema.to_json(), origins, list(unmet)]
        data = json.dumps([part.start, part.stop, part.count, written, part.identity]).encode()
        file = self.storage.create(name := receipt_name(self.run_id, new_folder()))
        try:
            file.write([b"%08x" % checksum(data), data])
            file.finish()
        finally:
            file.discard()
        return part._replace(receipt=name)

    def remove(self, parts: Iterable[KeyedPart]) -> None:
        files = ([*filter(None, [part.receipt]), *(shard.name for shard in part.written.shards)] for part in parts)
        for _ in run_ahead((partial(remove_files, self.storage, own) for own in files), self.storage.parallel_reads):
            pass

    def copy_elements(self, shards: Sequence[Shard], schema: Schema, writer: ElementWriter) -> None:
        # A few at a time, since a reader keeps the dictionaries of all its shards.
        for start in range(0, len(shards), step := self.storage.parallel_reads):
            with closing(self._view_of(shards[start : start + step], schema).chunks()) as chunks:
                for chunk in chunks:
                    write_chunk(writer, schema, chunk)

    def _view_of(self, shards: Sequence[Shard], schema: Schema) -> View:
        record = SnapshotMetadataRecord()
        record.manifest.shards.extend(shards)
        record.manifest.metadata, record.manifest.compression = "{}", self.options.sink.compression
        finish_record(record, self.options.format, schema, self.run_id)
        return View.whole(table_from(self.storage, encode_metadata(record)), self.storage.parallel_reads)

    def joined(self, part: KeyedPart) -> KeyedPart:
        """The same part in as few shards as hold it."""
        from snapshot_io._formats.columnar.copying import encoded_blocks

        schema, least = part.written.schema, _FEWEST_COPIED_BLOCKS * (self.options.block_bytes or MIB)
        with closing(self.open(schema)) as writer:
            for is_copied, shards in groupby(part.written.shards, lambda shard: shard.raw_bytes >= least):
                assert schema is not None
                if is_copied:
                    writer.copy_blocks((one for shard in shards for one in encoded_blocks(self.storage, shard)), schema)
                else:
                    self.copy_elements(list(shards), schema, writer)
            return self.with_receipt(part._replace(written=part.written._replace(entries=Written.by(writer).entries)))

    def checked(self, run: Run, parts: Iterable[Written], schema: Schema | None) -> Written:
        """All the parts as one, if their files are there. `schema` fits them, and what the run starts from."""
        whole = Written.together(parts, schema, hints_new_to(run.schema, self.options.users_hints))
        run.refuse_missing(whole.shards)
        return whole

    def commit(self, run: Run, checked: Written) -> Snapshot:
        if not (shards := checked.shards) and not run.shards:
            shards = self.open(checked.schema).finish_shards(at_least_one=True)
        run.origins.note(*checked.origins)
        return run.commit(shards, checked.schema, checked.unmet_hints, is_checked=True)


def finished_parts(run: Run) -> list[KeyedPart]:
    """Those of the attempts that a run resumes, the latest attempt's first. One that is damaged counts as not done."""
    listings = run.start.runs_with_parts
    sizes = {name: size for listing in listings for name, size in listing.sizes.items()}
    reads = (partial(_read_receipt, run.storage, name) for listing in reversed(listings) for name in listing.receipts)
    parts = filter(None, run_ahead(reads, run.storage.parallel_reads))
    return [part for part in parts if all(sizes.get(one.name) == one.stored_bytes for one in part.written.shards)]


def _read_receipt(storage: Storage, name: str) -> KeyedPart | None:
    data = storage.read_small(name, MAX_METADATA_BYTES) or b""
    if data[:8] != b"%08x" % checksum(data[8:]) or not data[8:]:
        return None
    start, stop, count, (entries, schema, (origins, covered), unmet), identity = json.loads(data[8:])
    written = Written(
        tuple(map(bytes.fromhex, entries)),
        schema and Schema.from_json(schema),
        ({column: Origin(*origin) for column, origin in origins.items()}, covered),
        frozenset(map(tuple, unmet)),
    )
    return KeyedPart(tuple(start), tuple(stop), count, written, identity, name)


def without_overlaps(parts: Iterable[KeyedPart]) -> list[KeyedPart]:
    """In order. A range may have been done twice, and a joined part may lie beside those that it was made of."""
    kept: list[KeyedPart] = []
    for part in sorted(parts, key=lambda part: (part.start, -part.stop[0], -part.stop[1])):
        if not kept or part.start >= kept[-1].stop:
            kept.append(part)
    return kept
