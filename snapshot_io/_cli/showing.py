"""The commands that show what a snapshot holds."""

import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import click

import snapshot_io as sio
from snapshot_io._base.errors import escaped
from snapshot_io._cli import arguments
from snapshot_io._cli.display import escaped_json, plain, previews, say, say_as_it_comes, say_json, say_table, stream
from snapshot_io._columns import nests
from snapshot_io._display.field_sizes import FieldSizes, field_sizes
from snapshot_io._display.preview import HEADINGS, first_elements, listed_fields, table_row
from snapshot_io._interchange.jsonl_exporter import json_lines
from snapshot_io._schema.field_type import FieldType
from snapshot_io._views.snapshot import format_bytes, view_of

# The table leaves out an encoding that has less than this share of a field's bytes.
_NOTABLE_SHARE = 0.1


def open_fields(path: str, names: tuple[str, ...] = (), **options: Any) -> sio.Snapshot:
    snap = sio.open(path, **options)
    return snap.select(*names) if names else snap


def say_info(snap: sio.Snapshot, as_json: bool) -> None:
    facts, fields = snap.info, listed_fields(snap.spec)
    sizes = field_sizes(view_of(snap), facts)
    if as_json:
        created = facts.created and facts.created.isoformat()
        more = {"created": created, "fields": [entry for _, entry in fields], "metadata": snap.metadata}
        say_json(dataclasses.asdict(facts) | more | {"field_sizes": _sizes_as_json(fields, sizes)})
        return
    rows = {
        "path": facts.path,
        "format": f"{facts.format}, version {facts.version}",
        "compression": facts.compression,
        "elements": f"{facts.num_elements:,}",
        "shards": f"{facts.num_shards:,}",
        "size": format_bytes(facts.stored_bytes),
        "run id": facts.run_id,
        "created": facts.created and f"{facts.created:%Y-%m-%d %H:%M:%S} UTC",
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


@click.command()
@click.argument("path")
@arguments.structure
@arguments.common
def info(path: str, as_json: bool, **options: Any) -> None:
    """Show a snapshot's format and size, and each field's type, size and encoding."""
    say_info(sio.open(path, **options), as_json)


@click.command()
@click.argument("path")
@click.option("-n", "--count", type=click.IntRange(0), default=5, show_default=True, help="Elements to show.")
@arguments.fields
@arguments.structure
@arguments.common
def head(path: str, count: int, as_json: bool, **options: Any) -> None:
    """Show the first elements."""
    view = view_of(open_fields(path, **options))
    root, elements = view.projection.outline.root, first_elements(view, count)
    most = count if view.table.stated_length is None else min(count, view.table.stated_length)
    say_as_it_comes(_json_array(root, elements) if as_json else _table_lines(root, elements, most))


def _json_array(root: FieldType, elements: Iterable[Any]) -> Iterator[str]:
    yield "["
    for number, element in enumerate(elements):
        yield ", " * bool(number) + json.dumps(plain(root.plain(element)))
    yield "]\n"


def _table_lines(root: FieldType, elements: Iterable[Any], most: int) -> Iterator[str]:
    """The widths come from the spec, so that no line has to wait for a later element."""
    names = [escaped(nests.path_name(path)) for path, field in root.leaves_as_written() if field.spec not in ({}, ())]
    number_width, name_width = max(len("element"), len(str(most - 1))), max(map(len, ["field", *names]))

    def line(number: object, name: str, value: str) -> str:
        return f"{number:<{number_width}}  {escaped(name):<{name_width}}  {escaped(value)}".rstrip() + "\n"

    yield line("element", "field", "value")
    for number, element in enumerate(elements):
        for name, value in previews(root, element):
            yield line(number, name, value)


@click.command()
@click.argument("path")
@arguments.fields
@arguments.structure
@arguments.common
def cat(path: str, as_json: bool, **options: Any) -> None:
    """Print every element as a line of JSON."""
    is_terminal = sys.stdout.isatty()
    with closing(json_lines(open_fields(path, **options))) as pieces:
        for _, lines in pieces:
            stream(escaped_json(lines.decode()) if is_terminal else lines)
