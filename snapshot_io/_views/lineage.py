"""The lineage of a view's elements: which stored ones they are, and which shuffles they went through."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from snapshot_io._base.errors import SpecError
from snapshot_io._catalog.metadata import elements_of
from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._columns.nests import Path, field_name
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._formats.table import Table
from snapshot_io._order.base import Positions
from snapshot_io._order.selection import Indexed
from snapshot_io._views.concat import ConcatTable
from snapshot_io._views.pack import PackTable
from snapshot_io._views.view import OneField, View
from snapshot_io._views.zip import ZipTable

_SAMPLED_POSITIONS = 1024


def _pieces_of(tables: Sequence[Table]) -> list[list[tuple[str, int]]]:
    """For each table, the names and lengths of the runs of elements that it draws on.

    A shard's name has a random part, and stays the same through an append or a move. Through other revisions only the
    elements' numbers do, so those are one run.
    """
    listed = [table for table in tables if isinstance(table, ListedTable)]
    numbered = {table.base.fingerprint: 0 for table in listed if table.record.manifest.revision.has_backup}
    for table in listed if numbered else ():
        if (name := table.base.fingerprint) in numbered:
            numbered[name] = max(numbered[name], table.length() + table.gaps.count)

    def pieces(table: Table) -> list[tuple[str, int]]:
        if not isinstance(table, ListedTable):
            return [(table.fingerprint, table.length())]
        if numbered and (name := table.base.fingerprint) in numbered:
            return [(name, numbered[name])]
        return [(shard.name, elements_of(shard)) for shard in table.shards]

    return list(map(pieces, tables))


def _leaves(view: View) -> Iterator[Table]:
    """The tables under any concats, mixes and zips, each as often as it is used."""
    if isinstance(view.table, ConcatTable | ZipTable):
        for source in view.table.sources:
            yield from _leaves(source)
    else:
        yield view.table


def may_repeat(views: Sequence[View]) -> bool:
    """False if the way that they were made rules out that some views hold an element twice between them."""
    pieces = [piece for own in _pieces_of([table for view in views for table in _leaves(view)]) for piece in own]
    return len(set(pieces)) < len(pieces) or any(own.lineage.may_repeat for view in views for own in view.family())


class Identities:
    """Numbers below `count` for the elements of some views, which are equal just for the copies of one element."""

    def __init__(self, views: Sequence[View]) -> None:
        self.count = 0
        self._cuts_and_shifts: dict[Table, tuple[Array, Array]] = {}
        self._leaders: dict[ZipTable, View] = {}
        firsts: dict[tuple[str, int], int] = {}
        tables = list(dict.fromkeys(table for view in views for table in _leaves(view)))
        for table, pieces in zip(tables, _pieces_of(tables), strict=True):
            for name, length in pieces:
                if (name, length) not in firsts:
                    firsts[name, length] = self.count
                    self.count += length
            cuts = np.cumsum([0, *(length for _, length in pieces)])
            self._cuts_and_shifts[table] = cuts, np.array([firsts[piece] for piece in pieces], INT64) - cuts[:-1]

    def at(self, table: Table, positions: Array) -> Array:
        """For some positions in storage."""
        if isinstance(table, ZipTable):
            if table not in self._leaders:
                self._leaders[table] = _leader_of(table)
            leader = self._leaders[table]
            return self.at(leader.table, leader.order.locate(positions))
        if isinstance(table, ConcatTable):
            numbers = np.empty(len(positions), INT64)
            for source, chosen, own in table.sources_at(positions):
                numbers[chosen] = self.at(source.table, own)
            return numbers
        cuts, shifts = self._cuts_and_shifts[table]
        if isinstance(table, ListedTable) and table.gaps.count:
            positions = table.gaps.rows(positions)
        return np.asarray(positions + shifts[cuts.searchsorted(positions, "right") - 1])


def _leader_of(table: ZipTable) -> View:
    """The source whose elements a zip's rows stand for, while the others add fields to them."""
    first, *others = table.sources
    # Indices into a later source look something up, such as each element's class, and make no copies of the row.
    candidates = [first, *(source for source in others if not isinstance(source.order, Indexed))]
    return next((source for source in candidates if repeats([source])), first)


def repeats(views: Sequence[View]) -> bool:
    """Whether some views hold an element twice between them."""
    if not may_repeat(views):
        return False
    identities = Identities(views)
    is_seen = np.zeros(identities.count, bool)
    for view in views:
        for positions in view.stored_positions():
            numbers = np.sort(identities.at(view.table, positions))
            if is_seen[numbers].any() or not np.diff(numbers).all():
                return True
            is_seen[numbers] = True
    return False


def packs_a_sequence_twice(view: View) -> bool:
    """Whether different rows of the packs under a view hold copies of one sequence."""
    packs = {own.table.fingerprint: own.table for own in view.family() if isinstance(own.table, PackTable)}
    by_field = defaultdict(list)
    for pack in packs.values():
        for key in pack.keys:
            by_field[key].append(pack.sources[0])
    return any(map(repeats, by_field.values()))


def refuse_sources_without(view: View, fields: Sequence[OneField], function: str) -> None:
    for field in fields:
        if (source := _source_without(view, field.path)) is not None:
            raise SpecError(
                f"{function}() would lose every element of {source.table.name}, which has no "
                f"{field_name(field.path)}. Leave that source out, or write it with this field"
            )


def _source_without(view: View, path: Path) -> View | None:
    """A source of a concat or a mix that lacks a field of the view, and gives it some elements."""
    mixed = (own.table for own in view.family() if isinstance(own.table, ConcatTable))
    is_renamed = any(own.projection.renames for own in view.family())
    if not is_renamed and all(source.projection.has(path) for table in mixed for source in table.sources):
        return None
    return next((own for positions in view.stored_positions() for own in _lacking(view, path, positions)), None)


def _lacking(view: View, path: Path, positions: Array) -> Iterator[View]:
    table = view.table
    if not view.projection.has(path):
        yield view
        return
    path = view.projection.stored_path(path)
    if isinstance(table, ConcatTable):
        for source, _, own in table.sources_at(positions):
            yield from _lacking(source, path, own)
    elif isinstance(table, ZipTable):
        owner = next(source for source in table.sources if source.projection.has(path))
        yield from _lacking(owner, path, owner.order.locate(positions))


def shuffles_of(view: View) -> list[list[int]]:
    """For each shuffle that its elements went through, earliest first: the length, and where some elements came from.

    A seed says too little, since a windowed shuffle also depends on the size of the elements.
    """
    found = []
    for own in view.family():
        for base, arrange in own.lineage.shuffles:
            order = arrange(Positions(base))
            sample = np.linspace(0, order.length - 1, min(order.length, _SAMPLED_POSITIONS)).astype(INT64)
            found.append([order.length, *order.locate(sample).tolist()])
    return found
