"""The output of the commands: text and tables for people, and JSON for scripts."""

import contextlib
import dataclasses
import datetime
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import numpy as np

import snapshot_io as sio
from snapshot_io._base.errors import escaped
from snapshot_io._catalog.history import History
from snapshot_io._catalog.metadata import read_metadata
from snapshot_io._columns import dtypes, nests
from snapshot_io._display.preview import HEADINGS, FieldSizes, field_sizes, listed_fields, shortened, table_row
from snapshot_io._formats.listed_table import ListedTable
from snapshot_io._interchange.jsonl_exporter import bytes_as_json
from snapshot_io._ops.bench import Measurement
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import RecordType
from snapshot_io._views.snapshot import format_bytes, view_of

_PREVIEW_CHARACTERS = 100
_PIECE_CHARACTERS = 8192
# The table leaves out an encoding that has less than this share of a field's bytes.
_NOTABLE_SHARE = 0.1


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


def _previews(field: FieldType, value: Any, path: nests.Path = ()) -> Iterator[tuple[str, str]]:
    """The name of each field that an element has, and its value in a line."""
    if isinstance(field, RecordType):
        for key, member in nests.checked_children(value).items():
            yield from _previews(field.members[key], member, (*path, key))
        return
    yield nests.path_name(path), shortened(field.preview(value), _PREVIEW_CHARACTERS)


def _plain(value: Any) -> Any:
    """Arrays, scalars and nests as strict JSON. Bytes that aren't UTF-8 are {"base64": ...}, and NaN is "nan"."""
    if (items := nests.children(value)) is not None:
        members = {key: _plain(item) for key, item in items.items()}
        return members if isinstance(value, dict) or nests.is_namedtuple(value) else list(members.values())
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return bytes_as_json(value)
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return _plain((array.astype(str) if array.dtype.kind in "mM" else dtypes.in_numpy_dtype(array)).tolist())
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


def _earlier_bytes(snap: sio.Snapshot) -> int | None:
    """The space that only the earlier revisions of a snapshot take. None if a file that tells is damaged."""
    table = view_of(snap).table
    if not isinstance(table, ListedTable):
        return 0
    with contextlib.suppress(sio.SnapshotError, OSError):
        latest = table.metadata if table.latest == table.fingerprint else read_metadata(table.storage)
        return History(table.storage, latest).earlier_bytes()
    return None


def _time(created: datetime.datetime | None) -> str:
    return f"{created:%Y-%m-%d %H:%M:%S} UTC" if created else ""


def say_history(revisions: Sequence[sio.Revision], latest: sio.Snapshot) -> None:
    rows = [
        (
            r.number,
            _time(r.created),
            r.action,
            f"{r.num_elements:,}",
            format_bytes(r.own_bytes),
            ", ".join(r.tags),
            r.message,
        )
        for r in revisions
    ]
    say_table([("revision", "created", "action", "elements", "own size", "tags", "message"), *rows])
    if len(revisions) > 1 and (size := _earlier_bytes(latest)) is not None:
        say(f"\nEarlier revisions take {format_bytes(size)}. `snapshot-io prune --keep 1` shows what can be freed.")


def say_info(snap: sio.Snapshot, as_json: bool) -> None:
    facts, fields, earlier = snap.info, listed_fields(snap.spec), _earlier_bytes(snap)
    sizes = field_sizes(view_of(snap), facts)
    if as_json:
        created = facts.created and facts.created.isoformat()
        more = {"created": created, "fields": [entry for _, entry in fields], "metadata": snap.metadata}
        in_bytes = {"earlier_revisions_bytes": earlier, "field_sizes": _sizes_as_json(fields, sizes)}
        say_json(dataclasses.asdict(facts) | more | in_bytes)
        return
    rows = {
        "path": facts.path,
        "format": f"{facts.format}, version {facts.version}",
        "revision": facts.revision,
        "compression": facts.compression,
        "elements": f"{facts.num_elements:,}",
        "shards": f"{facts.num_shards:,}",
        "size": format_bytes(facts.stored_bytes),
        "earlier revisions": format_bytes(earlier) if earlier or (earlier == 0 and (facts.revision or 1) > 1) else "",
        "run id": facts.run_id,
        "created": _time(facts.created),
        "graph hash": facts.graph_hash,
        "metadata": snap.metadata and json.dumps(snap.metadata, ensure_ascii=False),
    }
    say_table(row for row in rows.items() if row[1])
    say("")
    lines = [(*table_row(entry), *_size_cells(sizes, path)) for path, entry in fields]
    say_table([(*HEADINGS, "size", "encoding"), *lines])
    for note in filter(None, [sizes.note, *facts.notes]):
        say(f"\n{note}")


def _sizes_as_json(fields: list[tuple[nests.Path, dict[str, Any]]], sizes: FieldSizes) -> dict[str, Any]:
    listed = []
    for path, entry in fields if sizes.encodings is not None else ():
        encodings = _encodings_of(sizes, path)
        listed.append({"name": entry["name"], "stored_bytes": encodings.total(), "encodings": dict(encodings)})
    return {"estimated": sizes.is_estimate, "note": sizes.note, "fields": listed}


def _encodings_of(sizes: FieldSizes, path: nests.Path) -> Counter[str]:
    """The largest first."""
    return Counter(dict((sizes.encodings or {}).get(path, Counter()).most_common()))


def _size_cells(sizes: FieldSizes, path: nests.Path) -> tuple[str, str]:
    if sizes.encodings is None:
        return "", ""
    encodings = _encodings_of(sizes, path)
    notable = [name for name, size in encodings.items() if size >= _NOTABLE_SHARE * encodings.total()]
    return "~" * sizes.is_estimate + format_bytes(encodings.total()), ", ".join(notable)


def json_array(root: FieldType, elements: Iterable[Any]) -> Iterator[str]:
    yield "["
    for number, element in enumerate(elements):
        yield ", " * bool(number) + json.dumps(_plain(root.plain(element)))
    yield "]\n"


def table_lines(root: FieldType, elements: Iterable[Any], most: int) -> Iterator[str]:
    """The widths come from the spec, so that no line has to wait for a later element."""
    names = [escaped(nests.path_name(path)) for path, field in root.leaves_as_written() if field.spec not in ({}, ())]
    number_width, name_width = max(len("element"), len(str(most - 1))), max(map(len, ["field", *names]))

    def line(number: object, name: str, value: str) -> str:
        return f"{number:<{number_width}}  {escaped(name):<{name_width}}  {escaped(value)}".rstrip() + "\n"

    yield line("element", "field", "value")
    for number, element in enumerate(elements):
        for name, value in _previews(root, element):
            yield line(number, name, value)
