"""The index of a pandas frame that was saved as Parquet or Arrow. It becomes what it would in `write(path, frame)`."""

import json
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from snapshot_io._types.tabular import marks

_UNNAMED = re.compile(r"__index_level_([0-9]+)__")


class PandasIndex:
    """That of one file. A range is only in the metadata, and a level without a name is in a column named for that."""

    def __init__(self, schema: pa.Schema, count_rows: Callable[[], int]) -> None:
        self._range: tuple[str, range] | None = None
        self._names: dict[str, str | None] = {}  # None for a column that only numbers the rows.
        try:
            noted = json.loads(marks.mark(schema, b"pandas") or "")
            levels = list(noted["index_columns"])
            named = {column["field_name"] for column in noted["columns"] if column["name"] is not None}
            ranges = [(str(x["name"]), range(x["start"], x["stop"], x["step"])) for x in levels if _is_named_range(x)]
        except (ValueError, TypeError, LookupError, RecursionError):
            return
        # A tool that has changed the rows may have kept the metadata. pandas then ignores it too.
        if ranges and ranges[0][0] not in schema.names and len(ranges[0][1]) == count_rows():
            self._range = ranges[0]
        for field in schema:
            if field.name in levels and field.name not in named and (level := _UNNAMED.fullmatch(field.name)):
                name = "index" if len(levels) == 1 and "index" not in schema.names else f"level_{level[1]}"
                if len(levels) == 1 and pa.types.is_integer(field.type) and len(schema) > 1:
                    self._names[field.name] = None
                elif name not in schema.names:
                    self._names[field.name] = name

    def applied(self, table: pa.Table, first_row: int) -> pa.Table:
        if self._range is not None:
            values = self._range[1][first_row : first_row + len(table)]
            table = table.append_column(self._range[0], [np.fromiter(values, np.int64, len(values))])
        for stored, name in self._names.items():
            at = table.column_names.index(stored)
            if name is None:
                table = table.remove_column(at)
            else:
                table = table.set_column(at, table.field(at).with_name(name), table.column(at))
        return table


def _is_named_range(level: object) -> bool:
    return isinstance(level, dict) and level.get("kind") == "range" and level.get("name") is not None
