"""The options that several commands share, and the parsing of what people type into them."""

import json
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from snapshot_io._formats.registry import FORMATS
from snapshot_io._interchange.registry import FILE_FORMATS
from snapshot_io._schema.kinds.json import JsonSpec
from snapshot_io._write.options import all_compressions

F = TypeVar("F", bound=Callable[..., Any])

_SIZE = re.compile(r"\s*([0-9][0-9_]*(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_UNESCAPED_SLASH = re.compile(r"(?<!\\)/")
_MODE_FLAGS = ("overwrite", "append", "resume")


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := _SIZE.fullmatch(text)):
        raise click.BadParameter(f"{text!r} is not a size such as 1048576, 64MB or 1.5GiB")
    power = " kmgt".index((match[2] or " ").lower())
    return round(float(match[1].replace("_", "")) * float(1024 if match[3] else 1000) ** power)


def _json_object(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        value = None if text is None else json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON ({error})") from None
    if not isinstance(value, dict | None):
        raise click.BadParameter('it must be a JSON object, such as {"anon": true}')
    return value


def _structure(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, int] | None:
    """Components are matched to keys in sorted order, which is how TensorFlow stored a dict."""
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise click.BadParameter("it must be different names between commas, such as image,label")
    if names != sorted(names):
        raise click.BadParameter(
            f"a dict's components are stored by sorted key, so list them so: {','.join(sorted(names))}"
        )
    return dict.fromkeys(names, 0)


def _json_fields(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> dict[Any, Any] | None:
    paths = [tuple(key.replace("\\/", "/") for key in _UNESCAPED_SLASH.split(name)) for name in names]
    return dict.fromkeys(paths, JsonSpec()) or None


def _all(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


common = _all(
    click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts."),
    click.option("--storage-options", metavar="JSON", callback=_json_object, help="fsspec options for URLs."),
)
fields = click.option("--field", "names", multiple=True, metavar="NAME", help="Only this field; may be repeated.")
threads = click.option("--threads", type=click.IntRange(1), help="Default: the cores available.")
structure = click.option(
    "--keys", "structure", metavar="A,B", callback=_structure, help="The dict keys of a snapshot that stores none."
)
source_options = click.option(
    "--source-storage-options", metavar="JSON", callback=_json_object, help="fsspec options for the source alone."
)
importing = _all(
    click.option(
        "--source-format", type=click.Choice(list(FILE_FORMATS), case_sensitive=False), help="Default: as it looks."
    ),
    click.option("--split", metavar="NAME", help="The split to take, such as train, or all."),
    click.option(
        "--json-field",
        "hints",
        multiple=True,
        metavar="NAME",
        callback=_json_fields,
        help="Store this field as JSON; a/b is a nested one, and a\\/b has a slash. May be repeated.",
    ),
    click.option("--append", is_flag=True, help="Add to a snapshot that is at the target."),
    click.option("--resume", is_flag=True, help="Carry on where the same command was interrupted."),
)
writing = _all(
    click.option("--format", type=click.Choice(list(FORMATS), case_sensitive=False), help="Default: columnar."),
    click.option(
        "--compression", type=click.Choice(all_compressions(), case_sensitive=False), help="Default: the format's."
    ),
    click.option("--level", type=int, help="Compression level."),
    click.option("--shard-bytes", metavar="SIZE", callback=_size, help="Size of columnar shards, such as 256MiB."),
    click.option("--block-bytes", metavar="SIZE", callback=_size, help="Size of blocks, such as 1MiB."),
    click.option("--num-shards", type=click.IntRange(1), help="Shards of the TensorFlow format."),
    click.option("--overwrite", is_flag=True, help="Replace a snapshot that is at the target."),
    threads,
    source_options,
)


def shows_progress() -> bool:
    return sys.stderr.isatty()


def write_options(given: dict[str, Any]) -> dict[str, Any]:
    modes = [flag for flag in _MODE_FLAGS if given.get(flag)]
    if len(modes) > 1:
        raise click.UsageError(f"--{modes[0]} and --{modes[1]} exclude each other. Give only one.")
    options = {name: value for name, value in given.items() if value is not None and name not in _MODE_FLAGS}
    return options | {"mode": modes[0] if modes else "create", "progress": shows_progress()}


def source_storage_options(given: dict[str, Any]) -> Any:
    own = given["source_storage_options"]
    return given["storage_options"] if own is None else own
