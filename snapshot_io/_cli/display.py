"""Showing values to people and to scripts."""

import base64
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import click
import numpy as np

from snapshot_io._reader.snapshot import format_bytes
from snapshot_io._tools.bench import Measurement
from snapshot_io._values import dtypes, nests
from snapshot_io._values.containers import Ragged, Sparse
from snapshot_io._values.specs import OpaqueSpec

_PREVIEW_CHARACTERS = 100
_PREVIEW_VALUES = 12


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


def describe_fields(spec: Any) -> list[dict[str, Any]]:
    return [
        {"name": nests.path_name(path), "kind": field.kind, "dtype": None, "shape": None}
        if isinstance(field, OpaqueSpec)
        else {
            "name": nests.path_name(path),
            "kind": type(field).__name__.removesuffix("Spec").lower(),
            "dtype": dtypes.name_of(field.dtype),
            "shape": field.shape,
        }
        for path, field in nests.leaves(spec)
    ]


def preview(value: Any) -> str:
    if isinstance(value, np.ndarray):
        items = ", ".join(preview(item) for item in value.reshape(-1)[:_PREVIEW_VALUES])
        more = ", ..." if value.size > _PREVIEW_VALUES else ""
        text = f"{'strings' if value.dtype == object else value.dtype}{list(value.shape)} [{items}{more}]"
    elif isinstance(value, Sparse):
        text = f"sparse{value.dense_shape.tolist()} {preview(value.values)}"
    elif isinstance(value, Ragged):
        text = f"ragged[{len(value)}] {value[:_PREVIEW_VALUES].to_list()}"
    else:
        text = repr(value[:_PREVIEW_CHARACTERS]) if isinstance(value, str | bytes) else str(value)
    return text if len(text) <= _PREVIEW_CHARACTERS else text[: _PREVIEW_CHARACTERS - 3] + "..."


def plain(value: Any) -> Any:
    """An element as strict JSON. Bytes that aren't UTF-8 are {"base64": ...}, and NaN is "nan"."""
    if (items := nests.children(value)) is not None:
        members = {key: plain(item) for key, item in items.items()}
        return members if isinstance(value, dict) or nests.is_namedtuple(value) else list(members.values())
    if isinstance(value, Sparse):
        return {name: plain(getattr(value, name)) for name in ("indices", "values", "dense_shape")}
    if isinstance(value, Ragged | list):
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
