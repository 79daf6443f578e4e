"""Showing values to people and to scripts."""

import base64
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import numpy as np

from snapshot_io._tools.bench import Measurement
from snapshot_io._types import dtypes, nests
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._views.snapshot import format_bytes

_PREVIEW_CHARACTERS = 100


def escaped(text: str) -> str:
    """Stored text could otherwise send commands to the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: object, error: bool = False) -> None:
    click.echo("\n".join(map(escaped, str(text).split("\n"))), err=error)


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def say_table(rows: Iterable[Sequence[object]], right_from: int | None = None) -> None:
    cells = [[escaped(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        aligned = [
            cell.rjust(width) if right_from is not None and number >= right_from else cell.ljust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        click.echo("  ".join(aligned).rstrip())


def previews(field: FieldType, value: Any, path: nests.Path = ()) -> Iterator[tuple[str, str]]:
    """The name of each field that an element has, and its value in a line."""
    if isinstance(field, RecordType):
        for key, member in nests.checked_children(value).items():
            yield from previews(field.members[key], member, (*path, key))
        return
    text = field.preview(value)
    if len(text) > _PREVIEW_CHARACTERS:
        text = text[: _PREVIEW_CHARACTERS - 3] + "..."
    yield nests.path_name(path), text


def plain(value: Any) -> Any:
    """Arrays, scalars and nests as strict JSON. Bytes that aren't UTF-8 are {"base64": ...}, and NaN is "nan"."""
    if (items := nests.children(value)) is not None:
        members = {key: plain(item) for key, item in items.items()}
        return members if isinstance(value, dict) or nests.is_namedtuple(value) else list(members.values())
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return plain((array.astype(str) if array.dtype.kind in "mM" else dtypes.in_numpy_dtype(array)).tolist())
    return (
        str(value) if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)) else value
    )


def say_measurements(results: Iterable[Measurement]) -> None:
    rows = [("data", "format", "compression", "operation", "elements/s", "MB/s", "size", "peak memory")]
    for m in results:
        memory = "" if m.peak_memory_bytes is None else f"+{format_bytes(m.peak_memory_bytes)}"
        rates = f"{m.elements_per_second:,.0f}", f"{m.megabytes_per_second:,.1f}"
        rows.append((m.data, m.format, m.compression, m.operation, *rates, format_bytes(m.stored_bytes), memory))
    say_table(rows, right_from=4)
