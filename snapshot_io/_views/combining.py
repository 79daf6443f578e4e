"""concat, zip and mix: views of several snapshots."""

import builtins
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from itertools import combinations
from typing import Any

from snapshot_io._base.arguments import integer, numbers
from snapshot_io._base.errors import SpecError
from snapshot_io._order.base import average_bytes
from snapshot_io._order.mix import MAX_LENGTH, Mixture, Schedule, repeated
from snapshot_io._order.permutation import derive_key
from snapshot_io._schema.kinds import RecordType
from snapshot_io._views.concat import ConcatTable
from snapshot_io._views.lineage import shuffles_of
from snapshot_io._views.projection import Projection
from snapshot_io._views.snapshot import Snapshot, view_of
from snapshot_io._views.value_scan import joint_schema
from snapshot_io._views.view import Lineage, View
from snapshot_io._views.zip import ZipTable


def concat(snaps: Iterable[Snapshot]) -> Snapshot:
    """A view of some snapshots, one after another. Nothing is copied; `merge` makes one snapshot of them.

    Args:
        snaps: Snapshots or views. Their specs are joined as in an append, so a key that only some have may be absent.

    Raises:
        SpecError: No one spec holds the elements of them all, or their class names clash.
        ValueError: There are none.

    Example:
        >>> first, second = sio.write("a.snap", [1, 2]), sio.write("b.snap", [0.5])
        >>> sio.concat([first, second]).to_numpy().tolist()
        [1.0, 2.0, 0.5]
    """
    table = _concat_table("concat", [source for view in _views("concat", snaps) for source in _sources_in(view)])
    return Snapshot(View(Projection(table), _threads(table.sources), table.order))


def zip(*snaps: Snapshot) -> Snapshot:
    """A view with the fields of some snapshots side by side, which adds a field without a rewrite.

    Args:
        snaps: Equally long snapshots or views of dicts. Elements are matched by their position.

    Raises:
        ValueError: There are none, their lengths differ, two have the same key, or two are in different shuffles.
        SpecError: The elements of one are not dicts, or their class names clash.

    Example:
        >>> texts, labels = sio.write("a.snap", [{"text": "hi"}]), sio.write("b.snap", [{"label": "greeting"}])
        >>> sio.zip(texts, labels)[0]
        {'text': 'hi', 'label': 'greeting'}
    """
    if len(snaps) == 1 and isinstance(snaps[0], list | tuple):
        raise TypeError("Give zip() each snapshot as an argument of its own, as in zip(a, b) or zip(*snaps)")
    views = _views("zip", snaps)
    lengths = [view.length() for view in views]
    if len(set(lengths)) > 1:
        raise ValueError(f"zip() needs equally long snapshots, but their lengths are {lengths}. Slice the longer ones")
    records = [_record_of(number, view) for number, view in enumerate(views)]
    owners: dict[str, int] = {}
    for number, record in enumerate(records):
        for key in record.keys:
            if owners.setdefault(key, number) != number:
                raise ValueError(
                    f"In zip(), snapshots {owners[key]} and {number} both have the key {key!r}. "
                    "Leave it out of one of them with select()"
                )
    _refuse_different_shuffles(views)
    return Snapshot(View(Projection(ZipTable(views, records)), _threads(views)))


def _refuse_different_shuffles(views: Sequence[View]) -> None:
    """A view may lack the first shuffles of another, since it may have been written in that order."""
    for (first, ours), (second, theirs) in combinations(enumerate(map(shuffles_of, views)), 2):
        if any(a != b for a, b in builtins.zip(reversed(ours), reversed(theirs), strict=False)):
            raise ValueError(
                f"In zip(), snapshots {first} and {second} are shuffled differently, so their elements don't match. "
                "Even the same seed can give two orders. Zip first, and shuffle or mix the result. To pair "
                "elements at random, index one snapshot with a permutation"
            )


def mix(snaps: Iterable[Snapshot], weights: Iterable[float], *, length: int | None = None, seed: int = 0) -> Snapshot:
    """A view in which some snapshots take turns, each in its own order, in the proportions of `weights`.

    In every prefix, each source's count is within two elements of its share.

    Args:
        snaps: Snapshots or views. Their specs are joined as in `concat`.
        weights: A positive number for each. They count elements, and need not add up to 1.
        length: The number of elements. A source that runs out then starts again, shuffled anew. By default the mix
            ends where it would need an element that a source doesn't have.
        seed: Any integer. It decides the shuffles of the sources that start again.

    Raises:
        SpecError: No one spec holds the elements of them all, or their class names clash.
        ValueError: There is not one positive weight for each snapshot, or `length` is given and a source is empty.

    Example:
        >>> web, books = sio.write("a.snap", range(100)), sio.write("b.snap", [-1, -2])
        >>> sio.mix([web, books], [2, 1]).to_numpy().tolist()
        [0, -1, 1, 2, -2, 3, 4]
    """
    views = _views("mix", snaps)
    shares = numbers("weights", weights)
    if len(shares) != len(views):
        raise ValueError(f"mix() needs a weight for each snapshot, but has {len(shares)} for {len(views)}")
    if min(shares) <= 0:
        raise ValueError(f"weights must be positive, not {shares}. To use none of a snapshot, leave it out")
    seed = integer("seed", seed)
    schedule = Schedule(shares)
    available = [view.length() for view in views]
    if length is None:
        length = schedule.longest(available)
    elif (length := integer("length", length, 0, MAX_LENGTH)) and 0 in available:
        raise ValueError(f"In mix(), snapshot {available.index(0)} is empty, so it can't fill its share. Leave it out")
    table = _concat_table("mix", views)
    orders, lineage = [], Lineage()
    for number, (view, count) in enumerate(builtins.zip(views, schedule.counts_at(length), strict=True)):
        in_cycles = partial(repeated, length=count, key=derive_key(seed, "mix", number))
        orders.append(table.source_order(number, in_cycles(view.order)))
        if count > view.length():
            lineage |= Lineage(((view.order, in_cycles),), may_repeat=True)
    digest = str(derive_key("mix", *map(tuple, schedule.forks), length, seed))
    order = Mixture(schedule, orders, average_bytes(orders), digest)
    return Snapshot(View(Projection(table), _threads(views), order, lineage))


def _views(function: str, snaps: Any) -> list[View]:
    if isinstance(snaps, str | bytes | Snapshot | Mapping | Set) or not isinstance(snaps, Iterable):
        raise TypeError(f"{function}() needs a list of snapshots, not one {type(snaps).__name__}")
    views = []
    for number, snap in enumerate(snaps):
        if not isinstance(snap, Snapshot):
            raise TypeError(
                f"{function}() needs Snapshots, from snapshot_io.open(), but number {number} is a {type(snap).__name__}"
            )
        views.append(view_of(snap))
        views[-1].projection.refuse_opaque_fields()
    if not views:
        raise ValueError(f"{function}() needs at least one snapshot")
    return views


def _sources_in(view: View) -> Sequence[View]:
    """A concat is taken apart, so that adding to one in a loop doesn't nest them ever deeper."""
    table = view.table
    is_concat = isinstance(table, ConcatTable) and view.known_order is table.order and view.projection.is_whole
    return table.sources if isinstance(table, ConcatTable) and is_concat else [view]


def _concat_table(kind: str, views: Sequence[View]) -> ConcatTable:
    advice = "Leave that field out of one of them with select(), or write it differently."
    try:
        joint = joint_schema(views, advice=advice)
    except SpecError:
        # A spec or a hint that was given binds what is written, and a view writes nothing.
        joint = joint_schema(views, advice=advice, binding=False)
    return ConcatTable(kind, views, joint or views[0].projection.schema)


def _record_of(number: int, view: View) -> RecordType:
    root = view.projection.schema.root
    if isinstance(root, RecordType) and root.is_dict:
        return root
    if not root.columns and not view.length():
        return RecordType({}, {})  # Nothing was written, so there is no spec.
    raise SpecError(
        f"zip() needs snapshots of dicts, but the elements of number {number}, {view.table.name}, are {root.spec}. "
        "Write them as dicts, or for TensorFlow's files name their components with open(structure=...)"
    )


def _threads(views: Sequence[View]) -> int:
    return max(view.threads for view in views)
