"""map: a new snapshot from what a function makes of a source's elements, on all cores."""

import dataclasses
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from snapshot_io._base.arguments import flag, integer
from snapshot_io._base.errors import Problem, SnapshotExistsError
from snapshot_io._base.limits import KIB, MIB
from snapshot_io._catalog.metadata import read_metadata, record_in
from snapshot_io._columns.nests import Path
from snapshot_io._formats.format import GrowingFormat
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.table import Table
from snapshot_io._interchange.importer import ImportRequest
from snapshot_io._interchange.importing import MakeImporter, apart_from, starting_over
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.sources import FileSource, Source, ViewSource
from snapshot_io._ops.convert import ConvertOptions, opened_source
from snapshot_io._ops.fingerprint import changing_its_own_values, fingerprint
from snapshot_io._ops.job import GUESS, MAP, SECTION_BYTES, Job, digest_of, digest_of_types, guess_of, part_writer_for
from snapshot_io._ops.tasks import Work
from snapshot_io._ops.workers import default_processes
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import JsonType
from snapshot_io._schema.selection import branches
from snapshot_io._storage.base import Storage
from snapshot_io._storage.locate import PathLike
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.snapshot import open as open_snapshot
from snapshot_io._views.view import View
from snapshot_io._write.options import Options, check_options, taking_options
from snapshot_io._write.parts import START, finished_parts
from snapshot_io._write.resume import interrupted_run
from snapshot_io._write.run import Run, target_at

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SECTION_BYTES_FOR_EACH = 16 * KIB  # For each element of a batch, so that few batches end early with their section.
# In a part's identity. If one of these two differs, its key or its types mean something else.
_SOURCE, _OPTIONS = "the source", "batch_size, spec, hints, widen or round_floats"
_FILES = "a source file's place, time or content"


@taking_options(ConvertOptions)
def map(
    source: "PathLike | Snapshot | Iterable[PathLike | Snapshot]",
    target: PathLike,
    function: Callable[[Any], Any],
    *,
    batch_size: int | None = None,
    processes: int | None = None,
    executor: Executor | None = None,
    keep_parts: bool = False,
    **options: "Unpack[ConvertOptions]",
) -> Snapshot:
    """Make a snapshot of what a function gives for each element of a source, on all cores. Return it.

    The result is in the source's order and has its metadata. It is the same for any number of processes.

    Args:
        source: Whatever `convert` takes: a Snapshot, a path, a URL, a pattern, or a list of those.
        target: The folder to make, or an fsspec URL.
        function: It gets an element and returns one. A generator function yields any number. It may be a lambda, a
            closure or a notebook's, and is sent to each process once, with the values that it uses.
        batch_size: With this, the function gets batches of up to so many elements, and gives batches of any length.
        processes: How many run the function. The default is one for each core, and 1 stays in the caller's.
        executor: Any `concurrent.futures.Executor` to run it, such as a Dask cluster's. Its workers must be able to
            reach the source and the target.
        keep_parts: Whether a resume goes on although the function has changed, or the source's files have other times.
            It is for a change that makes no difference to the finished parts.
        spec: The spec of the result. By default it is inferred, and a field that is JSON in the source stays so.
        mode: "create" refuses an existing target, "overwrite" replaces it, and "append" adds to it. "resume" keeps
            the finished parts of the same job if it was interrupted, and returns its result if it has finished.
        metadata: Keys to add to the source's metadata, or for an append to the target's.
        threads: How many threads compress in each process. The default is 1.
        progress: True for a progress bar, or a function that is called with the number of the source's elements done.

    Raises:
        SnapshotExistsError: There is already a snapshot at the target, or a resume has another source or function.
        SpecError: A result doesn't fit the spec. The message names the element that it was made of.
        SnapshotError: A worker has died. An exception of the function keeps its own class, and names the element.

    Example:
        >>> def words(element):
        ...     for word in element["text"].split():
        ...         yield {"word": word}
        >>> snap = sio.write("a.snap", [{"text": "to be"}, {"text": ""}, {"text": "or not"}])
        >>> [element["word"] for element in sio.map(snap, "words.snap", words, processes=1)]
        ['to', 'be', 'or', 'not']
    """
    checked = check_options(**options)  # type: ignore[misc]
    if not callable(function):
        raise TypeError(f"function must be a function of an element, not {type(function).__name__}")
    if executor is not None and not isinstance(executor, Executor):
        what = f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}."
        raise TypeError(Problem(what, "A Dask client's get_executor() gives one."))
    job = _Map(
        function,
        None if batch_size is None else integer("batch_size", batch_size, 1),
        None if processes is None else integer("processes", processes, 1),
        executor,
        flag("keep_parts", keep_parts),
        checked,
        time.time(),
    )
    storage = target_at(target, checked.storage_options)
    opened = opened_source(source, storage, checked, options)
    prepared = cache(partial(job.prepared, opened))
    if checked.mode == "resume" and (done := _finished_job(storage)):
        job.refuse_if_not(done, prepared()[1], storage)
        return open_snapshot(target, threads=checked.threads, storage_options=checked.storage_options)
    run = Run(storage, checked, [] if callable(opened) else [view.table for view in opened], takes_parts=True)
    return starting_over(run, checked, lambda run: job.write(run, *prepared()))


def _finished_job(storage: Storage) -> str:
    """The name of the map that has made the snapshot, unless another has begun since."""
    if (metadata := read_metadata(storage)) is None or (record := record_in(storage, metadata)) is None:
        return ""
    marker = interrupted_run(storage, metadata)[1]
    has_begun = marker is not None and marker.source.endswith(f" {MAP}")
    return record.graph_hash if record.graph_hash.startswith(f"{MAP}-") and not has_begun else ""


def _contents_of(table: Table) -> object:
    if not isinstance(table, ListedTable):
        return table.elements_key
    manifest = table.record.manifest
    shards = [(shard.name, shard.token, shard.index_crc32c) for shard in manifest.shards]
    return shards, [(own.fields, own.num_elements) for own in manifest.fragments]


def _name_of(identity: dict[str, str]) -> str:
    return f"{MAP}-{digest_of(identity[_SOURCE], identity[_OPTIONS])}-{digest_of(sorted(identity.items()))}"


class _HintsIfPresent(dict[Path, FieldType]):
    """Hints, with some more that only a lookup finds. Those don't add their fields to elements that lack them."""

    optional: dict[Path, FieldType]

    def get(self, path: Path, default: Any = None) -> Any:
        return super().get(path, self.optional.get(path, default))


@dataclasses.dataclass(frozen=True)
class _Map:
    """The checked arguments of one call."""

    function: Callable[[Any], Any]
    batch_size: int | None
    processes: int | None
    executor: Executor | None
    keep_parts: bool
    options: Options
    began: float

    def prepared(self, opened: Sequence[View] | MakeImporter) -> tuple[Source, dict[str, str]]:
        """The source, and the digests of all that decides the result."""
        identity = {_OPTIONS: digest_of_types(self.options, self.batch_size)} | fingerprint(self.function)
        if not callable(opened):
            # Not the views' fingerprints, which change when a script resumes the finished write of its source.
            family = [member for view in opened for member in view.family()]
            identity[_SOURCE] = digest_of([(view.elements_key, view.projection.digest) for view in family])
            identity[_FILES] = digest_of([_contents_of(view.table) for view in family])
            return ViewSource(opened), identity
        importer = opened(ImportRequest(is_resumable=True, is_mapped=True))
        importer.prepare()
        source = FileSource(importer, max(SECTION_BYTES, (self.batch_size or 0) * _SECTION_BYTES_FOR_EACH))
        files = [(file.path, file.known_size) for file in importer.files]
        identity[_SOURCE] = digest_of(importer.description(), files, source.sizes)
        identity[_FILES] = digest_of([self._version_of(file) for file in importer.files] or self._contents(source))
        return source, identity

    def _contents(self, source: Source) -> object:
        """Of a source that has no files."""
        if self.options.mode != "resume":
            return os.urandom(16)
        with closing(source.reading(START, (len(source.sizes), 0), True)) as reading:
            return [fingerprint(list(reading.take().elements())) for _ in iter(reading.peek, None)]

    def _version_of(self, file: SourceFile) -> object:
        """A store that doesn't know when a file was modified says that it was just now. Only the content tells then."""
        if file.modified is not None and (file.local_path or not self.began <= file.modified <= time.time()):
            return file.name, file.modified
        if self.options.mode != "resume":
            return os.urandom(16)
        digest = hashlib.sha256()
        with file.open() as stream:
            while data := stream.read(MIB):
                digest.update(data)
        return digest.digest()

    def refuse_if_not(self, done: str, identity: dict[str, str], storage: Storage) -> None:
        own = _name_of(identity)
        is_same_source = own.rpartition("-")[0] == done.rpartition("-")[0]
        if own != done and not (is_same_source and self.keep_parts):
            changed = f"the function, a value that it uses, or {_FILES}" if is_same_source else f"{_SOURCE}, {_OPTIONS}"
            raise _refusal(f"{storage.root} holds a finished map, and {changed} has changed since.", is_same_source)

    def write(self, run: Run, source: Source, identity: dict[str, str]) -> Snapshot:
        root, parts = run.storage.root, finished_parts(run)
        if run.num_elements > run.firsts[0]:
            raise _refusal(f"{root} can't be resumed, since its elements were not written by this map.", False)
        for other in {tuple(part.identity.items()): part.identity for part in parts}.values():
            changed = [name for name in identity | other if name != GUESS and identity.get(name) != other.get(name)]
            is_same_source = _SOURCE not in changed and _OPTIONS not in changed
            if changed and not (is_same_source and self.keep_parts):
                names = " and ".join(
                    changed[:5] if is_same_source else [n for n in (_SOURCE, _OPTIONS) if n in changed]
                )
                raise _refusal(
                    f"{root} can't be resumed, since {names} changed after its parts were written.", is_same_source
                )
        if not parts:
            run.forget_marked_metadata()
        run.keep_metadata(source.metadata)
        run.source = MAP
        if isinstance(run.options.format, GrowingFormat) and run.options.mode != "append":
            run.graph_hash = _name_of(identity)
        guess = {GUESS: guess_of(source.importer, parts) if source.importer else ""}
        writer = part_writer_for(run).changed(hints=self._hints(run, source))
        work = Work(writer, source, identity | guess, self.function, self.batch_size, source.hints)
        processes = self.processes
        if self.executor is None:
            processes = processes or default_processes()
            if source.count is not None:
                processes = max(1, min(processes, -(-source.count // (self.batch_size or 1))))
        job = Job(run, source, work, parts, processes, self.executor)
        with ExitStack() as stack:
            if job.may_run_here:
                stack.enter_context(changing_its_own_values(self.function, identity))
            return job.run()

    def _hints(self, run: Run, source: Source) -> _HintsIfPresent:
        """Nothing in a value shows that it was JSON, and any other type might change or refuse it."""
        stored = dict(branches(run.schema.root)) if run.schema else {}
        own = {path: field for path, field in source.hints.items() if isinstance(field, JsonType) and path}
        hints = _HintsIfPresent(self.options.hints)
        hints.optional = {path: field for path, field in apart_from(own, hints).items() if path not in stored}
        return hints


def _refusal(what: str, is_same_source: bool) -> SnapshotExistsError:
    advice = 'To start anew, pass mode="overwrite", or remove the folder.'
    if is_same_source:
        advice += " If the change makes no difference to what is stored, pass keep_parts=True."
    return SnapshotExistsError(Problem(what, advice))
