"""compact: a revision without what earlier ones have deleted and dropped, in which small shards are joined.

Each shard either stays or is rewritten. The ends of those that stay cut the elements into stretches, and for each the
fields of the others are written anew, together. So a field that was added to large shards never has those rewritten.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._arrow.origins import Origins
from snapshot_io._base.errors import Malformed, corrupt
from snapshot_io._base.threads import run_ahead
from snapshot_io._catalog.metadata import elements_of, raw_bytes_of
from snapshot_io._codecs import wire
from snapshot_io._columns.containers import offsets_of
from snapshot_io._formats.columnar.fragments import Fields, Fragment, fragments_in
from snapshot_io._formats.columnar.frames import schema_text
from snapshot_io._formats.columnar.shards import read_index
from snapshot_io._formats.columnar.sink import MAX_INDEX_BYTES
from snapshot_io._formats.listed_table import ListedTable, check_size
from snapshot_io._proto.snapshot_pb2 import Shard, SnapshotTensorMetadata
from snapshot_io._schema.kinds import RecordType
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.selection import branches
from snapshot_io._storage.base import Loaded, Storage
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._views.composed import part_of
from snapshot_io._views.snapshot import Snapshot
from snapshot_io._views.view import View, origins_of
from snapshot_io._write.options import ProgressOption, check_options
from snapshot_io._write.revision_run import RevisionRun

# Shuffles keep the size that they go by, and so loaders their states, unless it is this far off.
_TOLERATED_RATIO = 1.5
_Keys = frozenset[str] | None  # Some keys of the elements, or with None all of each.
_Contents = tuple[bool, list[dict[tuple[int, int], int]]]


def compact(
    path: PathLike,
    *,
    message: str | None = None,
    threads: int | None = None,
    progress: ProgressOption = False,
    storage_options: dict[str, Any] | None = None,
) -> Snapshot:
    """Commit a revision with the same elements, in whose files nothing deleted or dropped is left, and return it.

    Small shards are joined, and sound, full ones stay as they are. Earlier revisions keep their files until `prune`.

    Args:
        path: The snapshot's folder, or an fsspec URL.
        message: A text for the history.
        threads: How many threads read and compress. The default is the number of cores, at most 8.
        progress: True for a progress bar, or a function that is called with the number of elements copied so far.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.

    Raises:
        SnapshotExistsError: Another writer is at work there, or has committed meanwhile.
        UnsupportedError: The snapshot is in TensorFlow's format, which has no revisions.
        CorruptSnapshotError: A shard that it has to read is damaged.

    Example:
        >>> for day in range(3):
        ...     _ = sio.write("a.snap", [day], mode="append")
        >>> sio.compact("a.snap").info.num_shards
        1
    """
    options = check_options(message=message, threads=threads, progress=progress)
    with RevisionRun(storage_at(path, storage_options), options, "compact") as run:
        table = run.latest
        view, schema = View.whole(table, options.threads), table.outline
        shards = _surveyed(table, run.options.sink.shard_bytes)
        stretches = _plan(shards)
        run.progress.expect(sum(stretch.stop - stretch.start for stretch in stretches))
        fragments = [Fragment([one.shard], one.start, fields=one.fields) for one in shards if one.stays]
        if not fragments and not stretches:
            stretches = [_Stretch(0, 0, None)]
        for start, stop, keys in stretches:
            part = view.in_order(part_of(view.order, start, stop))
            names = [key for key in schema.root.members if key in (keys or ())]
            written, own = run.write(
                part.projected(part.projection.select([(key,) for key in names])) if keys else part
            )
            fragments.append(Fragment(written, start, fields=Fields.named(names) if keys else None))
            if keys:
                own = Schema(RecordType({}, {**schema.root.members, **own.root.members}, schema.declared))
            schema = own if own.spec != schema.spec else schema
        fragments = sorted(_simplified(fragments), key=lambda own: (own.fields.json if own.fields else "~", own.first))
        origins = _with_used_categories(view) if any(one.has_deleted for one in shards) else origins_of(view)
        record = run.record(table, fragments, table.gaps, schema, origins)
        sizes = sorted([record.manifest.revision.raw_bytes, raw_bytes_of(record)])
        if sizes[1] > _TOLERATED_RATIO * sizes[0]:
            record.manifest.revision.ClearField("raw_bytes")
        return run.commit(record, table)


@dataclass
class _Stored:
    """A shard, which holds some fields of the elements [start, stop)."""

    shard: Shard
    start: int
    stop: int
    fields: Fields | None
    has_deleted: bool
    is_clean: bool  # Whether it holds nothing that has to go.
    stays: bool
    # For each dictionary that it uses, the shards that this may have been trained on.
    trained_on: Sequence[Sequence["_Stored"]] = ()


class _Stretch(NamedTuple):
    """Some fields of some elements, which are written anew."""

    start: int
    stop: int
    keys: _Keys


def _surveyed(table: ListedTable, shard_bytes: int) -> list[_Stored]:
    found = []
    for fragment in fragments_in(table.record):
        cuts = fragment.first + fragment.deleted.positions(offsets_of(list(map(elements_of, fragment.shards))))
        for shard, (start, stop) in zip(fragment.shards, pairwise(cuts.tolist()), strict=True):
            has_deleted = stop - start < elements_of(shard)
            is_full = 2 * shard.stored_bytes >= shard_bytes or 2 * shard.index_body_bytes >= MAX_INDEX_BYTES
            is_clean = fragment.is_used and start < stop and not has_deleted
            found.append(_Stored(shard, start, stop, fragment.fields, has_deleted, is_clean, is_full))
    # A writer's shards share a folder.
    by_name = sorted(found, key=lambda one: one.shard.name)
    by_writer = (list(own) for _, own in groupby(by_name, lambda one: one.shard.name.rpartition("/")[0]))
    writers = [own for own in by_writer if any(one.is_clean for one in own)]
    tasks = (partial(_contents, table.storage, one) for own in writers for one in own)
    with closing(run_ahead(tasks, table.storage.parallel_reads)) as contents:
        for own in writers:
            _look_into(own, contents)
    return found


def _look_into(shards: list[_Stored], contents: Iterator[_Contents]) -> None:
    """Find the dropped fields and the dictionaries of one writer's shards.

    A dictionary holds bytes of the one block that it was trained on, and is copied into later shards. That block lies
    after the last that uses the column's previous dictionary, and no later than the first that uses this one.
    """
    since: dict[tuple[int, int], int] = defaultdict(int)
    trained_on: dict[int, Sequence[_Stored]] = {}
    for number, (one, (has_dropped, blocks)) in enumerate(zip(shards, contents, strict=False)):
        one.is_clean &= not has_dropped
        for place, uses in enumerate(blocks):
            for column, id in uses.items():
                if id not in trained_on:
                    trained_on[id] = shards[since[column] : number + 1]
                since[column] = number + (place == len(blocks) - 1)
        one.trained_on = [trained_on[id] for id in {id for uses in blocks for id in uses.values()}]


def _contents(storage: Storage, one: _Stored) -> _Contents:
    """Whether a shard has a dropped field, and for each block the dictionary of each column and codec that has one."""
    shard, where = one.shard, storage.describe(one.shard.name)
    if one.start == one.stop:
        return False, []  # It may be damaged. Without its blocks, a later dictionary only has more shards to suspect.
    with storage.open(shard.name) as file:
        check_size(file, shard, where)
        try:
            index = read_index(file, shard, where)
            copies = Loaded(index.body_offset, index.read_body(file)) if index.summary.dictionaries else None
            headers = (index.header(copies, block) for block in range(index.num_blocks)) if copies else ()
            blocks = [
                {
                    (tensor.column, int(stream.codec)): stream.dictionary
                    for tensor in wire.parse(SnapshotTensorMetadata, header).tensor_metadata
                    for stream in tensor.streams
                    if stream.dictionary
                }
                for header in headers
            ]
            if not one.is_clean or one.fields is None:
                return False, blocks
            root = Schema.from_json(schema_text(index.summary)).root
            return len(list(branches(one.fields.shown(root)[0]))) < len(list(branches(root))), blocks
        except Malformed as error:
            raise corrupt(where, error.offset or shard.index_offset, error) from None


def _plan(shards: Sequence[_Stored]) -> list[_Stretch]:
    """Decide which shards stay, and return what has to be written in place of the others."""
    while True:
        for one in shards:
            one.stays &= one.is_clean
        # A small shard with no other to join would only be written again as it is.
        for stretch, (one, *others) in list(_stretches(shards)):
            one.stays = one.is_clean and not others and stretch[:2] == (one.start, one.stop)
        # Once a shard's elements have moved, nothing would tell which dictionaries were made of them.
        tainted = [one for one in shards if one.stays and not all(o.stays for own in one.trained_on for o in own)]
        for one in tainted:
            one.is_clean = False
        if not tainted:
            return [stretch for stretch, _ in _stretches(shards)]


def _pieces(shards: Sequence[_Stored]) -> Iterator[tuple[int, int, list[_Stored]]]:
    """The runs of elements in which no shard that is in use begins or ends, each with those that hold it."""
    beginning = defaultdict(list)
    for one in shards:
        if one.start < one.stop and (one.fields is None or one.fields.names):
            beginning[one.start].append(one)
    holders: list[_Stored] = []
    for start, stop in pairwise(sorted({*beginning, *(one.stop for own in beginning.values() for one in own)})):
        holders = [one for one in holders if one.stop > start] + beginning.get(start, [])
        yield start, stop, holders


def _stretches(shards: Sequence[_Stored]) -> Iterator[tuple[_Stretch, list[_Stored]]]:
    """Each stretch to write, with the shards that it is made of."""

    def keys_to_write(piece: tuple[int, int, list[_Stored]]) -> _Keys:
        if not any(one.stays for one in piece[2]):
            return None
        return frozenset(name for one in piece[2] if one.fields and not one.stays for name in one.fields.names)

    for keys, group in groupby(_pieces(shards), keys_to_write):
        own = list(group)
        if moved := {id(one): one for _, _, holders in own for one in holders if not one.stays}:
            yield _Stretch(own[0][0], own[-1][1], keys), list(moved.values())


def _simplified(fragments: Sequence[Fragment]) -> Iterator[Fragment]:
    """A fragment with no other beside it, and its keys under their own names, holds whole elements."""
    firsts = np.sort([own.first for own in fragments])
    ends = np.sort([own.first + own.length for own in fragments])
    for own in fragments:
        is_alone = firsts.searchsorted(own.first + own.length) - ends.searchsorted(own.first, "right") == 1
        has_own_names = own.fields is not None and all(path[-1] == name for path, name in own.fields.edits.items())
        yield own._replace(fields=None) if is_alone and has_own_names else own


def _with_used_categories(view: View) -> Origins:
    """A column that came from Arrow remembers its categories, and some may be those of deleted elements alone."""
    origins = origins_of(view)
    for name in [name for name, origin in origins.items() if origin.categories]:
        try:
            from snapshot_io._views.arrow import used_categories
        except ImportError:
            origins[name] = origins[name]._replace(categories="")
        else:
            origins[name] = origins[name]._replace(categories=used_categories(view, name))
    return origins
