"""convert and merge: new snapshots from the elements of others."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

from snapshot_io._errors import SpecError
from snapshot_io._formats.columnar.salvage import checked_bytes
from snapshot_io._formats.columnar.source import ColumnarSource
from snapshot_io._formats.runs import shard_name
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._reader.snapshot import Snapshot
from snapshot_io._reader.snapshot import open as open_snapshot
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._values import nests
from snapshot_io._values.columns import Chunk
from snapshot_io._values.fields import as_batch
from snapshot_io._values.schema import Schema
from snapshot_io._writer.options import check_options
from snapshot_io._writer.progress import Progress
from snapshot_io._writer.run import Run
from snapshot_io._writer.writer import Writer

_CHANGES_THE_FILES = ("level", "spec", "shard_bytes", "block_bytes")


def convert(source: "PathLike | Snapshot", target: PathLike, *, structure: Any = None, **options: Any) -> Snapshot:
    """Write a snapshot, or a view of one, anew with the Writer's options. `structure` is as in `open`."""
    if isinstance(source, Snapshot) and structure is not None:
        raise ValueError("structure= is for a path. Pass it to open() instead.")
    snapshot = _opened(source, options, structure)
    return _join([snapshot], target, options, may_copy_files=False)


def merge(sources: Iterable["PathLike | Snapshot"], target: PathLike, **options: Any) -> Snapshot:
    """Join snapshots end to end. Columnar files are copied as they are, unless an option asks for other ones."""
    if isinstance(sources, str | bytes | Snapshot) or not isinstance(sources, Iterable):
        raise TypeError("sources must be a list of paths or snapshots")
    snapshots = [_opened(source, options) for source in sources]
    if not snapshots:
        raise ValueError("merge() needs at least one source")
    return _join(snapshots, target, options, may_copy_files=True)


def _opened(source: "PathLike | Snapshot", options: dict[str, Any], structure: Any = None) -> Snapshot:
    if isinstance(source, Snapshot):
        return source
    return open_snapshot(
        source, structure=structure, threads=options.get("threads"), storage_options=options.get("storage_options")
    )


def _join(snapshots: Sequence[Snapshot], target: PathLike, options: dict[str, Any], may_copy_files: bool) -> Snapshot:
    checked = check_options(**options)
    if checked.mode == "resume":
        raise ValueError('mode="resume" is for write() and the Writer. Use "create", "overwrite" or "append" here.')
    if options.get("metadata") is None and checked.mode != "append":
        # The first source to have a key decides its value.
        options = options | {
            "metadata": {k: v for snapshot in reversed(snapshots) for k, v in snapshot.metadata.items()}
        }
    files = [snapshot._source for snapshot in snapshots if snapshot._is_whole and snapshot._projection.is_whole]
    columnar = [source for source in files if isinstance(source, ColumnarSource)]
    compressions = {source.record.manifest.compression for source in columnar}
    copies_files = (
        may_copy_files
        and checked.format == "columnar"
        and len(columnar) == len(snapshots)
        and not any(options.get(name) is not None for name in _CHANGES_THE_FILES)
        and (not checked.compression_given or compressions == {checked.sink.compression})
    )
    if copies_files and compressions == {"none"}:
        options = options | {"compression": "none"}
    schema = _joint_schema(snapshots)
    run = Run(storage_at(target, checked.storage_options), check_options(**options))
    try:
        if run.schema is None:
            run.schema = schema
        elif schema is not None and checked.schema is None:
            joined = run.schema.joined(schema, "The source")
            if run.schema.declared and joined.fields != run.schema.fields:
                raise SpecError(f"The source's spec {schema.spec} doesn't fit the target's, {run.schema.spec}.")
            run.schema = Schema(joined.spec, run.schema.declared)
        return _copy_files(columnar, run) if copies_files else _copy_elements(snapshots, run)
    finally:
        run.abandon()


def _joint_schema(snapshots: Sequence[Snapshot]) -> Schema | None:
    joint = None
    for snapshot in snapshots:
        snapshot._projection.refuse_opaque_fields()
        schema = snapshot._projection.schema
        if schema.fields or len(snapshot):
            joint = joint.joined(schema, snapshot._source.storage.root) if joint else schema
    return joint


def _copy_elements(snapshots: Sequence[Snapshot], run: Run) -> Snapshot:
    with Writer._for_run(run) as writer:
        writer._progress.expect(writer.num_elements + sum(map(len, snapshots)))
        for snapshot in snapshots:
            with closing(snapshot._chunks()) as chunks:
                for chunk in chunks:
                    write_chunk(writer, snapshot._projection.schema, chunk)
    return writer.close()


def write_chunk(writer: Writer, schema: Schema, chunk: Chunk) -> None:
    if chunk.columns:
        fields = zip(schema.fields, schema.spans, strict=True)
        writer.write_batch(nests.fill(schema.spec, [as_batch(field, chunk.columns[span]) for field, span in fields]))
    else:
        # A batch with no array has no length.
        for _ in range(chunk.size):
            writer.write(schema.spec)


def _copy_files(sources: Sequence[ColumnarSource], run: Run) -> Snapshot:
    copies: list[Shard] = []
    done = run.num_elements
    with closing(Progress(run.options.progress, "merge", done)) as progress:
        progress.expect(done + sum(source.length() for source in sources))
        for source in sources:
            for shard in source.shards:
                copy = Shard.FromString(shard.SerializeToString())
                # Not folder 0, where a resume would take these for the start of a write.
                copy.name = shard_name(run.id, 1, len(copies))
                file = run.storage.create(copy.name)
                try:
                    for piece in checked_bytes(source.storage, shard):
                        file.write([piece])
                    file.finish()
                finally:
                    file.discard()
                copies.append(copy)
                done += sum(shard.block_elements)
                progress.report(done)
    return run.commit(copies, run.schema)
