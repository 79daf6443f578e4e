"""revise: the commit of a view as a snapshot's next revision, with the tracing of that view back to what is stored."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from snapshot_io._base.errors import Problem, SnapshotExistsError
from snapshot_io._catalog.deletions import Deletions
from snapshot_io._catalog.labels import LABEL_NAMES, classes_in
from snapshot_io._catalog.metadata import check_changeable
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._columns.nests import Path
from snapshot_io._formats.columnar.fragments import Fields, Fragment, fragments_in
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._order.base import group_by_piece
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import RecordType
from snapshot_io._schema.selection import Edits, branches, column_paths
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._views.composed import part_of
from snapshot_io._views.concat import ConcatTable
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.view import View, origins_of
from snapshot_io._views.zip import ZipTable
from snapshot_io._write.options import ProgressOption, check_options
from snapshot_io._write.revision_run import RevisionRun

_CONVERT = 'To store any view, rewrite the snapshot with convert(view, path, mode="overwrite").'


def revise(
    path: PathLike,
    view: Snapshot,
    *,
    message: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: ProgressOption = False,
    storage_options: dict[str, Any] | None = None,
) -> Snapshot:
    """Commit a view of a snapshot as its next revision, and return that. Only what is new is written.

    Args:
        path: The snapshot's folder, or an fsspec URL.
        view: A view of the snapshot's latest revision, or of an earlier one to go back to. It may leave out elements,
            and select, rename or zip fields. What it zips in is copied.
        message: A text for the history.
        metadata: A dict that replaces the whole metadata. By default that stays, and class names follow their fields.
        threads: How many threads compress. The default is the number of cores, at most 8.
        progress: True for a progress bar, or a function that is called with the number of elements copied so far.
        storage_options: Arguments for a URL's file system, such as `{"anon": True}`.

    Raises:
        SnapshotExistsError: The view was opened before the latest commit, or another writer is at work there.
        UnsupportedError: The snapshot is in TensorFlow's format, which has no revisions.
        ValueError: The view is not one of this snapshot, or it reorders or repeats elements.

    Example:
        >>> docs = sio.write("a.snap", [{"text": "hi"}, {"text": "spam"}, {"text": "bye"}])
        >>> docs = sio.revise("a.snap", docs[[True, False, True]], message="Remove spam")
        >>> docs = sio.revise("a.snap", sio.zip(docs, sio.write("b.snap", [{"score": 1}, {"score": 2}])))
        >>> docs.info.revision, docs.to_numpy()["score"].tolist(), len(sio.open("a.snap", revision=1))
        (3, [1, 2], 3)
    """
    if not isinstance(view, Snapshot):
        raise TypeError(
            f"view must be a Snapshot, such as snap[mask] or snap.select('text'), not {type(view).__name__}"
        )
    options = check_options(message=message, metadata=metadata, threads=threads, progress=progress)
    wanted = view_of(view)
    wanted.projection.refuse_opaque_fields()
    with RevisionRun(storage_at(path, storage_options), options, "revise") as run:
        base = _base_of(wanted, run)
        stays, paths = _traced(wanted, base)
        schema = wanted.projection.schema
        edits, copied = _edits(base.outline.root, schema.root, paths)
        gone = Deletions.of(stays)
        fragments = [_revised(fragment, stays, gone, edits, base) for fragment in fragments_in(base.record)]
        if copied and wanted.length():
            run.progress.expect(wanted.length())
            shards, written = run.write(wanted.projected(wanted.projection.select([(key,) for key in copied])))
            fragments.append(Fragment(shards, 0, fields=Fields.named(copied)))
            schema = schema.with_root(RecordType({}, {**schema.root.members, **written.root.members}, schema.declared))
        elif uncovered := list(_uncovered(fragments, wanted.length())):
            run.progress.expect(sum(stop - start for start, stop in uncovered))
            for start, stop in uncovered:
                shards, schema = run.write(wanted.in_order(part_of(wanted.order, start, stop)))
                fragments.append(Fragment(shards, start))
        if base.outline.declared and schema.root.is_dict and not schema.declared:
            # What is zipped in was inferred. The other fields go on binding appends, as hints do.
            members = {key: own if key in copied else own.declared(True) for key, own in schema.root.members.items()}
            schema = schema.with_root(RecordType({}, members, False))
        record = run.record(base, fragments, _gaps(base, stays, run.latest), schema, origins_of(wanted))
        record.manifest.metadata = _metadata_of(wanted, base) if metadata is None else options.metadata_json
        return run.commit(record, base)


def _base_of(view: View, run: RevisionRun) -> ListedTable:
    """The revision that a view is made from."""
    tables = [own.table for own in view.family() if isinstance(own.table, ListedTable)]
    current = [table for table in tables if table.latest == run.latest.fingerprint]
    if current:
        # Fields that come from any other revision are copied.
        base = next((table for table in current if table.fingerprint == table.latest), current[0])
        run.history.find(base.revision)
        check_changeable(base.record.manifest.features, base.name)
        return base
    root, origin = run.storage.root, run.history.origin
    if any(
        table.name == root or origin in (table.fingerprint, table.record.manifest.revision.origin) for table in tables
    ):
        what = f"{root} has had a commit since this view was opened, and to store the view would undo that."
        advice = f"Open the snapshot again, now at revision {run.history.number}, and make the view from that."
        raise SnapshotExistsError(Problem(what, advice))
    raise ValueError(Problem(f"This is no view of {root}, but of {view.table.name}.", _CONVERT))


class _Route(NamedTuple):
    """The way from a table to one use of the base in it."""

    paths: dict[Path, Path]  # From the fields that come this way to those of the base.
    locate: Callable[[Array], Array]  # From the table's positions to those of the base.


def _routes(view: View, base: ListedTable) -> list[_Route]:
    """Those of a view's table, with the paths that the fields have in the view."""
    table, routes = view.table, []
    if isinstance(table, ListedTable) and table.fingerprint == base.fingerprint:
        routes = [_Route({path: path for path, _ in branches(table.outline.root)}, np.asarray)]
    elif isinstance(table, ZipTable):
        found = ((source, route) for source in table.sources for route in _routes(source, base))
        routes = [_Route(route.paths, partial(_through, source, route)) for source, route in found]
    elif isinstance(table, ConcatTable) and all(own := [_routes(source, base) for source in table.sources]):
        firsts = [routes[0] for routes in own]
        shared = {path: old for path, old in firsts[0].paths.items() if all(r.paths.get(path) == old for r in firsts)}
        routes = [_Route(shared, partial(_across, table, firsts))]
    stored = dict(_stored_paths(view))
    return [_Route({path: r.paths[old] for path, old in stored.items() if old in r.paths}, r.locate) for r in routes]


def _through(source: View, route: _Route, positions: Array) -> Array:
    return route.locate(source.order.locate(positions))


def _across(table: ConcatTable, routes: list[_Route], positions: Array) -> Array:
    located = np.empty(len(positions), INT64)
    for number, chosen in group_by_piece(table.cuts, positions):
        located[chosen] = routes[number].locate(positions[chosen] - table.cuts[number])
    return located


def _stored_paths(view: View) -> Iterator[tuple[Path, Path]]:
    """Each field of a view with its path in the table, unless it lies beside members of a tuple that have moved."""
    projection = view.projection
    stored = column_paths(view.table.outline.root)
    pairs = zip(column_paths(projection.outline.root), projection.columns, strict=True)
    moved = {path[:1] for path, column in pairs if projection.stored_path(path) != stored[column]}
    for path, _ in branches(projection.outline.root):
        if path[:1] not in moved:
            yield path, projection.stored_path(path)


def _traced(view: View, base: ListedTable) -> tuple[Array, dict[Path, Path]]:
    """Which elements of the base a view has, and which of its fields are those of the base, at which paths there."""
    if not (routes := _routes(view, base)):
        what = f"Only some of the elements of {view.table.name} are elements of {base.name}, or none are."
        raise ValueError(Problem(what, f'To add elements, write them with mode="append". {_CONVERT}'))
    stays, last = np.zeros(base.length(), bool), -1
    for stored in view.stored_positions():
        positions = routes[0].locate(stored)
        if (np.diff(positions, prepend=last) <= 0).any():
            what = f"This view reorders or repeats elements of {base.name}, and a revision can only leave some out."
            raise ValueError(Problem(what, _CONVERT))
        stays[positions], last = True, positions[-1]
        # What comes from other elements of the base is new to these.
        routes[1:] = [route for route in routes[1:] if np.array_equal(route.locate(stored), positions)]
    return stays, {path: old for route in routes for path, old in route.paths.items()}


def _edits(old: FieldType, new: FieldType, paths: dict[Path, Path]) -> tuple[Edits | None, list[str]]:
    """The edits to the stored fields, or None if they stay as they are. And the keys to copy."""
    new_paths = [path for path, _ in branches(new)]
    if new.spec == old.spec and all(paths.get(path) == path for path in new_paths):
        return None, []
    edits: dict[Path, str | None] = {(key,): None for key in old.keys} if old.is_dict else {}
    if not (old.is_dict and new.is_dict):
        return edits, []
    copied = []
    for key, member in new.members.items():
        own = [(key,), *(path for path, _ in branches(member, (key,)))]
        source = paths.get((key,))
        # A stored field has one name, so a second use of it is a copy.
        if source is None or edits[source] is not None or not all(path in paths for path in own):
            copied.append(key)
            continue
        stored = old.members[source[0]]
        inside: dict[Path, Any] = dict.fromkeys(path for path, _ in branches(stored, source))
        inside |= {paths[path]: path[-1] for path in own[1:]}
        inside = {path: name for path, name in inside.items() if name != path[-1]}
        # Blocks may hold a tuple in other forms, so it is never edited.
        if inside and any(field.members and not field.is_dict for field in stored.walk()):
            copied.append(key)
        else:
            edits |= {source: key, **inside}
    return edits, copied


def _revised(fragment: Fragment, stays: Array, gone: Deletions, edits: Edits | None, base: ListedTable) -> Fragment:
    own = stays[fragment.first : fragment.first + fragment.length]
    fields = fragment.fields
    if edits is not None:
        root = base.outline.root
        fields = (fields or Fields.named(root.keys if root.is_dict else ())).then(edits)
    deleted = fragment.deleted if own.all() else fragment.deleted.after(own)
    return Fragment(fragment.shards, int(gone.positions(np.array([fragment.first]))[0]), deleted, fields)


def _uncovered(fragments: list[Fragment], length: int) -> Iterator[tuple[int, int]]:
    """The ranges of elements of which no stored field is left. They are no dicts, or lack all the fields that stay."""
    done = 0
    for start, stop in [*sorted((own.first, own.first + own.length) for own in fragments if own.is_used), (length, 0)]:
        if done < start:
            yield done, start
        done = max(done, stop)


def _gaps(base: ListedTable, stays: Array, latest: ListedTable) -> Deletions:
    """After going back, the numbers of the elements that came later stay used."""
    used_since = latest.length() + latest.gaps.count - base.length() - base.gaps.count
    if used_since > 0 and latest.base.fingerprint == base.base.fingerprint:
        stays = np.append(stays, np.zeros(used_since, bool))
    return base.gaps if stays.all() else base.gaps.after(stays)


def _metadata_of(view: View, base: ListedTable) -> str:
    """What is zipped in brings only its class names."""
    stored, classes = json.loads(base.metadata_json), classes_in(view.metadata())
    if classes_in(stored):
        del stored[LABEL_NAMES]
    return json.dumps(stored | {LABEL_NAMES: classes} if classes else stored)
