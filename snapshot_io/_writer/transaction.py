"""Writing one snapshot from many processes or machines: begin, write parts, commit."""

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

from snapshot_io._errors import IncompleteSnapshotError
from snapshot_io._formats.runs import RunListing
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._reader.snapshot import Snapshot
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._values.iterables import check_iterable
from snapshot_io._values.schema import Schema
from snapshot_io._writer.options import UnsupportedOptionError, check_options
from snapshot_io._writer.run import Run
from snapshot_io._writer.shard_writer import ShardWriter


@dataclass(frozen=True)
class Part:
    """The receipt for the shards that one `write_part` has written. It is small, and can be pickled."""

    num_elements: int
    _run_id: str = field(repr=False)
    _shards: tuple[bytes, ...] = field(repr=False)
    _schema: Schema | None = field(repr=False)


def begin(path: PathLike, **options: Any) -> "Transaction":
    """Claim `path` for a columnar snapshot that several workers write. The options are the Writer's."""
    checked = check_options(**options)
    if checked.format != "columnar":
        raise UnsupportedOptionError("Parts can only be written in the columnar format. `convert` it afterwards.")
    if checked.mode == "resume" or checked.progress:
        raise ValueError('begin() takes neither mode="resume" nor progress. Retry and count the parts instead.')
    return Transaction(Run(storage_at(path, checked.storage_options), checked))


class Transaction:
    """Pickle it to the workers, which call `write_part`; then `commit` in the process that began it.

    Leaving its `with` block without a commit aborts it.
    """

    def __init__(self, run: Run) -> None:
        self._run: Run | None = run
        self._process = os.getpid()
        self._storage, self._run_id, self._schema = run.storage, run.id, run.schema
        # The workers are the parallelism, so each uses one thread unless told otherwise.
        self._options = dataclasses.replace(run.options, threads=run.options.threads or 1)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_run": None}

    def write_part(self, elements: Iterable[Any], *, batched: bool = False) -> Part:
        """Write elements, or with `batched` batches. Every call has its own files, so a retry is always safe."""
        check_iterable(elements)
        # Folder 0 is for single writers, which is what a resume looks for.
        folder = 10**8 + int.from_bytes(os.urandom(7), "little")
        writer = ShardWriter(self._storage, self._run_id, self._options, self._schema, folder=folder)
        try:
            if batched:
                for batch in elements:
                    writer.buffer.add_batch(batch)
                    writer.submit_blocks()
            else:
                writer.write_all(elements)
            shards = tuple(shard.SerializeToString() for shard in writer.finish_shards())
        finally:
            writer.close()
        return Part(writer.buffer.num_elements, self._run_id, shards, writer.schema)

    def commit(self, parts: Iterable[Part]) -> Snapshot:
        """Publish these parts' elements, in this order. The files of any other part are removed."""
        run = self._run
        if run is None or self._process != os.getpid():
            raise ValueError("Only the process that began a transaction can commit it, and only once.")
        schema = run.schema
        shards: list[Shard] = []
        for number, part in enumerate(parts):
            if not isinstance(part, Part) or part._run_id != run.id:
                raise ValueError(f"Part {number} is not what write_part of this transaction returned: {part!r}")
            if part._schema is not None:
                schema = schema.joined(part._schema, f"Part {number}") if schema else part._schema
            shards += map(Shard.FromString, part._shards)
        if len({shard.name for shard in shards}) < len(shards):
            raise ValueError("A part was passed twice, which would repeat its elements.")
        sizes = RunListing(run.storage, run.id).sizes
        for shard in shards:
            if sizes.get(shard.name) != shard.stored_bytes:
                raise IncompleteSnapshotError(
                    f"{run.storage.describe(shard.name)} is not there as its worker wrote it. "
                    "All workers must write to one shared file system or object store."
                )
        if not shards and not run.shards:
            shards = ShardWriter(run.storage, run.id, self._options, schema).finish_shards(at_least_one=True)
        try:
            return run.commit(shards, schema)
        finally:
            self.abort()

    def abort(self) -> None:
        """Publish nothing, and remove the parts. Stop the workers first."""
        run, self._run = self._run, None
        if run is not None:
            run.abandon()

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.abort()
