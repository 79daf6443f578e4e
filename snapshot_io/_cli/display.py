"""The output of the commands: text and tables for people, and JSON for scripts."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import numpy as np

from snapshot_io._base.errors import escaped
from snapshot_io._columns import dtypes, nests
from snapshot_io._display.preview import shortened
from snapshot_io._interchange.jsonl_exporter import bytes_as_json
from snapshot_io._ops.bench import Measurement
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import RecordType
from snapshot_io._views.snapshot import format_bytes

_PREVIEW_CHARACTERS = 100
_PIECE_CHARACTERS = 8192


class OutputClosed(Exception):
    """The sign that the reader of the output, such as `head`, has had enough. Any other broken pipe is a failure."""


def stream(data: str | bytes, error: bool = False) -> None:
    """For output that is all that a command is for, so that it should stop with its reader."""
    try:
        click.echo(data, nl=False, err=error)
    except BrokenPipeError:
        # Or the flush at exit would report it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if error else sys.stdout).fileno())
        raise OutputClosed from None


def _echo(line: str, err: bool = False) -> None:
    """Without a reader, the command still goes on to its end and its exit status."""
    with contextlib.suppress(OutputClosed):
        stream(line + "\n", err)


def escaped_json(lines: str) -> str:
    """The same values, with JSON's escapes for whatever a terminal might act on."""
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in lines)


def say(text: object, error: bool = False) -> None:
    _echo("\n".join(map(escaped, str(text).split("\n"))), err=error)


def say_as_it_comes(texts: Iterable[str]) -> None:
    """Prints texts that are already escaped, a few at a time, since a write for each would be slow.

    If the very first few can't be made, nothing is printed, so that an error isn't preceded by a heading.
    """
    held: list[str] = []
    size = 0
    for text in texts:
        held.append(text)
        size += len(text)
        if size >= _PIECE_CHARACTERS:
            stream("".join(held))
            held, size = [], 0
    stream("".join(held))


def say_json(value: Any) -> None:
    _echo(json.dumps(value, indent=2, default=str))


def say_table(rows: Iterable[Sequence[object]], right_from: int | None = None) -> None:
    cells = [[escaped(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        aligned = [
            cell.rjust(width) if right_from is not None and number >= right_from else cell.ljust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        _echo("  ".join(aligned).rstrip())


def previews(field: FieldType, value: Any, path: nests.Path = ()) -> Iterator[tuple[str, str]]:
    """The name of each field that an element has, and its value in a line."""
    if isinstance(field, RecordType):
        for key, member in nests.checked_children(value).items():
            yield from previews(field.members[key], member, (*path, key))
        return
    yield nests.path_name(path), shortened(field.preview(value), _PREVIEW_CHARACTERS)


def plain(value: Any) -> Any:
    """Arrays, scalars and nests as strict JSON. Bytes that aren't UTF-8 are {"base64": ...}, and NaN is "nan"."""
    if (items := nests.children(value)) is not None:
        members = {key: plain(item) for key, item in items.items()}
        return members if isinstance(value, dict) or nests.is_namedtuple(value) else list(members.values())
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return bytes_as_json(value)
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
