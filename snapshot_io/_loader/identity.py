"""ViewIdentity: what a saved state says about its view, and whether that holds in another revision of the data.

The state has a key, which depends on the elements and their order but not on their fields. Where any source is past
revision 1, the key comes in a list: then the length and the size of the snapshot, if there is only one, and then each
source's revision. The length and the size give the order of an epoch that began before an append. The revisions only
serve the error for a state that doesn't fit.
"""

from typing import Any

import numpy as np

from snapshot_io._base.arguments import integer
from snapshot_io._base.errors import Problem
from snapshot_io._catalog.metadata import order_bytes_of
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._order.base import Order
from snapshot_io._order.permutation import derive_key
from snapshot_io._views.split import changed_split, in_written_order
from snapshot_io._views.view import View, written_order

_SAMPLED_POSITIONS = 64
_SOURCES_SHOWN = 8
Saved = tuple[int, ...]


def _keys(view: View, table_key: str) -> list[int]:
    """Numbers that tell views apart, and fit in an int64. The last is saved, and states of releases have the first."""
    order = view.order
    positions = np.linspace(0, order.length - 1, min(order.length, _SAMPLED_POSITIONS)).astype(np.int64)
    digest = [order.digest] if order.digest else []
    keys = [derive_key(table_key, order.length, order.locate(positions).tolist(), *digest) >> 1]
    return [*keys, derive_key(table_key, view.digest_of_positions) >> 1] if view.has_keyed_split else keys


class ViewIdentity:
    """The identity of one loader's view."""

    def __init__(self, view: View) -> None:
        self._view = view
        table, tables = view.table, (own.table for own in view.family())
        self._sources = [own for own in tables if isinstance(own, ListedTable) and own.revision]
        keys = _keys(view, table.elements_key)
        self._accepted = {*keys, *_keys(view, table.fingerprint)}
        revisions = [source.revision or 1 for source in self._sources]
        size = [table.length(), order_bytes_of(table.record)] if isinstance(table, ListedTable) else [0, 0]
        self.saved: int | list[int] = keys[-1] if set(revisions) <= {1} else [keys[-1], *size, *revisions]
        self._earlier: dict[Saved, Order] = {}

    def earlier(self, value: Any) -> Saved | None:
        """None if a state's value stands for this view, and else one for `order`. Raises ValueError if it can't."""
        try:
            saved = tuple(integer("key", item, 0, 2**63 - 1) for item in np.ravel(np.array(value, object)))
        except (TypeError, ValueError):
            saved = ()
        if saved[:1] and saved[0] in self._accepted:
            return None
        if saved not in self._earlier:
            self._earlier[saved] = self._order_of(saved)
        return saved

    def order(self, saved: Saved | None) -> Order:
        return self._view.order if saved is None else self._earlier[saved]

    def _order_of(self, saved: Saved) -> Order:
        table = self._view.table
        if saved and isinstance(table, ListedTable) and table.revision:
            length, size = saved[1:3] if len(saved) > 3 else (table.base.num_elements, table.base.raw_bytes)
            key, placement = table.as_it_was(length, size)
            view = in_written_order(self._view, written_order(placement)) if length <= table.length() else None
            if view is not None and saved[0] in _keys(view, key):
                return view.order
        raise ValueError(self._refusal(saved))

    def _refusal(self, saved: Saved) -> Problem:
        revisions = saved[3:] if len(saved) > 1 else [1] * len(self._sources)
        pairs = zip(self._sources, revisions, strict=True) if len(revisions) == len(self._sources) else ()
        changed = list(dict.fromkeys((own.name, own.revision, then) for own, then in pairs if own.revision != then))
        if saved and changed:
            changed = changed[:_SOURCES_SHOWN]
            what = "; ".join(f"with revision {then} of {name}, which is open at {now}" for name, now, then in changed)
            calls = " and ".join(f"sio.open({name!r}, revision={then})" for name, _, then in changed)
            return Problem(
                f"This state was saved {what}. It is from another view, so it can't say what is left of this one.",
                f"To resume, make the same view from {calls}. Otherwise start the epoch afresh.",
            )
        if change := changed_split(self._view):
            return Problem(
                "This state is from another view, or from an earlier release, whose split() gave this view other "
                f"elements. In this release {change}, so the state can't say what is left. Start the epoch afresh."
            )
        return Problem(
            "This state is from another snapshot, or another view of it, so it can't say what is left. "
            "Start the epoch afresh."
        )
