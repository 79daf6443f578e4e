"""The Arrow types that a view's columns came with."""

from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._types.tabular.origins import Origins, joined_origins, origins_for, origins_from_json
from snapshot_io._views.composed import ComposedTable
from snapshot_io._views.view import View


def origins_of(view: View) -> Origins:
    table, outline = view.table, view.projection.outline
    known: Origins = {}
    if isinstance(table, ListedTable):
        known = origins_from_json(table.record.manifest.arrow_columns)
    elif isinstance(table, ComposedTable) and table.kind != "pack":
        known = joined_origins(map(origins_of, table.sources))
    if outline.spec is None and table.stated_length == 0:
        return known  # A table with no rows has left no spec.
    return origins_for(outline.root, known if view.projection.keeps_names else {})
