"""The commands, after the options that they share.

Exit status: 0 for success, 1 for bad data or a failed disk, 2 for bad usage, 130 for Ctrl-C.
"""

import contextlib
import dataclasses
import json
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import click

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._base.errors import RECOVERY_ADVICE, Problem, UnsupportedOptionError, escaped, problem_of
from snapshot_io._catalog.prune import DEFAULT_QUIET_HOURS
from snapshot_io._cli.output import (
    OutputClosed,
    escaped_json,
    json_array,
    say,
    say_as_it_comes,
    say_history,
    say_info,
    say_json,
    say_measurements,
    say_table,
    stream,
    table_lines,
)
from snapshot_io._display.preview import first_elements
from snapshot_io._formats.registry import FORMATS
from snapshot_io._interchange.jsonl_exporter import json_lines
from snapshot_io._interchange.registry import EXPORTED, FILE_FORMATS
from snapshot_io._ops.bench import WORKLOADS, Bench
from snapshot_io._schema.kinds.json import JsonSpec
from snapshot_io._views.snapshot import format_bytes, view_of
from snapshot_io._write.options import Progress, all_compressions

F = TypeVar("F", bound=Callable[..., Any])

_SIZE = re.compile(r"\s*([0-9][0-9_]*(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_UNESCAPED_SLASH = re.compile(r"(?<!\\)/")
_MODE_FLAGS = ("overwrite", "append", "resume")
_INTERRUPTED = 130  # What a shell reports for a program that Ctrl-C has ended.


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


def _dtype_hints(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[Any, Any]:
    hints = {}
    for text in texts:
        name, equals, dtype = text.rpartition("=")
        try:
            spec = sio.TensorSpec((), dtype.removesuffix("?") if equals and dtype != "?" else "")
        except (TypeError, ValueError, sio.UnsupportedError):
            raise click.BadParameter(f"{text!r} is not like zip=str, age=int32? or day=datetime64[D]") from None
        hints[name,] = sio.NullableSpec(spec) if dtype.endswith("?") else spec
    return hints


def _names(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _all(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_common_options = _all(
    click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts."),
    click.option("--storage-options", metavar="JSON", callback=_json_object, help="fsspec options for URLs."),
)
_field_option = click.option(
    "--field", "names", multiple=True, metavar="NAME", help="Only this field; may be repeated."
)
_revision_option = click.option("--revision", metavar="N|TAG", help="A revision's number or tag. Default: the latest.")
_message_option = click.option("-m", "--message", help="A text for the history.")
_threads_option = click.option("--threads", type=click.IntRange(1), help="Default: the cores available.")
_keys_option = click.option(
    "--keys", "structure", metavar="A,B", callback=_structure, help="The dict keys of a snapshot that stores none."
)
_source_option = click.option(
    "--source-storage-options", metavar="JSON", callback=_json_object, help="fsspec options for the source alone."
)
_import_options = _all(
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
    click.option("--processes", type=click.IntRange(1), help="How many share large or many files. Default: 1."),
    click.option(
        "--hint",
        "dtypes",
        multiple=True,
        metavar="NAME=DTYPE",
        callback=_dtype_hints,
        help="A column's dtype, such as zip=str or day=datetime64[D]; a final ? allows gaps. May be repeated.",
    ),
    click.option("--encoding", metavar="NAME", help="Of CSV or text, such as cp1252. Default: UTF-8, or as marked."),
    click.option("--skip-lines", type=click.IntRange(0), help="Lines to pass over at the top of CSV or text files."),
    click.option("--delimiter", metavar="CHARACTER", help="Between CSV cells; \\t is a tab. Default: as it looks."),
    click.option("--quoting/--no-quoting", default=None, help="Whether quotes enclose CSV cells, or are text."),
    click.option("--column-names", metavar="A,B", callback=_names, help="For a CSV file that has no header."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of a CSV file's numbers."),
    click.option("--day-first/--no-day-first", default=None, help="Whether 03/04/2024 is in April, under a hint."),
    click.option("--append", is_flag=True, help="Add to a snapshot that is at the target."),
    click.option("--resume", is_flag=True, help="Carry on where the same command was interrupted."),
)
_write_options = _all(
    click.option("--format", type=click.Choice(list(FORMATS), case_sensitive=False), help="Default: columnar."),
    click.option(
        "--compression", type=click.Choice(all_compressions(), case_sensitive=False), help="Default: the format's."
    ),
    click.option("--level", type=int, help="Compression level."),
    click.option("--shard-bytes", metavar="SIZE", callback=_size, help="Size of columnar shards, such as 256MiB."),
    click.option("--block-bytes", metavar="SIZE", callback=_size, help="Size of blocks, such as 1MiB."),
    click.option("--num-shards", type=click.IntRange(1), help="Shards of the TensorFlow format."),
    click.option("--overwrite", is_flag=True, help="Replace a snapshot that is at the target."),
    _message_option,
    _threads_option,
    _source_option,
)


def _shows_progress() -> bool:
    return sys.stderr.isatty()


def _for_writing(given: dict[str, Any]) -> dict[str, Any]:
    modes = [flag for flag in _MODE_FLAGS if given.get(flag)]
    if len(modes) > 1:
        raise click.UsageError(f"--{modes[0]} and --{modes[1]} exclude each other. Give only one.")
    options = {name: value for name, value in given.items() if value is not None and name not in _MODE_FLAGS}
    return options | {"mode": modes[0] if modes else "create", "progress": _shows_progress()}


def _source_storage_options(given: dict[str, Any]) -> Any:
    own = given["source_storage_options"]
    return given["storage_options"] if own is None else own


def _show_warning(message: Warning | str, *origin: Any, **more: Any) -> None:
    say(f"Warning: {message}", error=True)


class _Commands(click.Group):
    """The group of all commands, which turns warnings and errors into messages and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except KeyboardInterrupt:
            say("\nInterrupted.", error=True)
            ctx.exit(_INTERRUPTED)
        except OutputClosed:
            return None
        except (sio.SnapshotError, OSError, ValueError, ImportError) as error:
            problem = problem_of(error)
            say(f"Error: {problem.what} {problem.command_advice}".rstrip(), error=True)
            is_bad_usage = isinstance(error, UnsupportedOptionError) or not isinstance(
                error, sio.SnapshotError | OSError
            )
            ctx.exit(2 if is_bad_usage else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(f"{sio.__version__} ({_kernels.DESCRIPTION})", prog_name="snapshot-io")
def main() -> None:
    """Inspect, check, convert, export and measure snapshots, ours and TensorFlow's. A path may be an fsspec URL."""


def _open_fields(path: str, names: tuple[str, ...] = (), **options: Any) -> sio.Snapshot:
    snap = sio.open(path, **options)
    return snap.select(*names) if names else snap


@main.command()
@click.argument("path")
@_revision_option
@_keys_option
@_common_options
def info(path: str, as_json: bool, **options: Any) -> None:
    """Show a snapshot's format and size, and each field's type, size and encoding."""
    say_info(sio.open(path, **options), as_json)


@main.command()
@click.argument("path")
@_common_options
def log(path: str, as_json: bool, storage_options: Any) -> None:
    """List a snapshot's revisions, and the space that the earlier ones take."""
    revisions = sio.history(path, storage_options=storage_options)
    if as_json:
        say_json([dataclasses.asdict(one) | {"created": one.created and one.created.isoformat()} for one in revisions])
    else:
        say_history(revisions, sio.open(path, storage_options=storage_options))


@main.command()
@click.argument("path")
@click.argument("name")
@_revision_option
@click.option("--delete", is_flag=True, help="Delete the tag.")
@_common_options
def tag(path: str, name: str, as_json: bool, **options: Any) -> None:
    """Name a revision, which keeps it from removal."""
    sio.tag(path, name, **options)
    number = (
        None if options["delete"] else sio.open(path, name, storage_options=options["storage_options"]).info.revision
    )
    if as_json:
        say_json({"tag": name, "revision": number})
    else:
        say(f"The tag {name!r} is deleted." if number is None else f"The tag {name!r} names revision {number}.")


@main.command()
@click.argument("path")
@_message_option
@_threads_option
@_common_options
def compact(path: str, as_json: bool, **options: Any) -> None:
    """Join small shards, and leave out deleted elements and dropped fields, as a new revision."""
    say_info(sio.compact(path, progress=_shows_progress(), **options), as_json)


@main.command()
@click.argument("path")
@click.option("-n", "--count", type=click.IntRange(0), default=5, show_default=True, help="Elements to show.")
@_revision_option
@_field_option
@_keys_option
@_common_options
def head(path: str, count: int, as_json: bool, **options: Any) -> None:
    """Show the first elements."""
    view = view_of(_open_fields(path, **options))
    root, elements = view.projection.outline.root, first_elements(view, count)
    most = count if view.table.stated_length is None else min(count, view.table.stated_length)
    say_as_it_comes(json_array(root, elements) if as_json else table_lines(root, elements, most))


@main.command()
@click.argument("path")
@_revision_option
@_field_option
@_keys_option
@_common_options
def cat(path: str, as_json: bool, **options: Any) -> None:
    """Print every element as a line of JSON."""
    is_terminal = sys.stdout.isatty()
    with contextlib.closing(json_lines(_open_fields(path, **options))) as pieces:
        for _, lines in pieces:
            stream(escaped_json(lines.decode()) if is_terminal else lines)


def _say_report(report: sio.Report, as_json: bool) -> None:
    if as_json:
        say_json({"ok": report.ok, **dataclasses.asdict(report)})
    else:
        say(report)


@main.command()
@click.argument("path")
@click.option("--revision", metavar="N|TAG", help="Only this revision. Default: all that are kept.")
@_threads_option
@_common_options
def verify(path: str, as_json: bool, **options: Any) -> None:
    """Check every byte, and list every problem."""
    report = sio.verify(path, progress=_shows_progress(), **options)
    _say_report(report, as_json)
    if not report.ok and not as_json:
        say(RECOVERY_ADVICE)
    sys.exit(0 if report.ok else 1)


@main.command()
@click.argument("source")
@click.argument("target")
@_revision_option
@_write_options
@_common_options
def recover(source: str, target: str, as_json: bool, **options: Any) -> None:
    """Copy every intact element to a new snapshot, and list what was lost. The exit status is 1 if any was."""
    report = sio.recover(source, target, **_for_writing(options))
    _say_report(report, as_json)
    if not as_json:
        say(f"They are now in {escaped(target)}.")
    sys.exit(1 if report.lost else 0)


@main.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("target")
@_import_options
@_revision_option
@_field_option
@_keys_option
@_write_options
@_common_options
def convert(sources: tuple[str, ...], target: str, names: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Make a snapshot from other files, or from a snapshot.

    A source is a file, a folder or a quoted pattern of CSV, text, JSON Lines, Parquet, Arrow, numpy, safetensors,
    TFRecord, TFDS or webdataset tars, or a snapshot. With - it is standard input. For a JSON file, --field names the
    key that holds the records.
    """
    given["hints"] = (given["hints"] or {}) | given.pop("dtypes") or None
    revision = given.pop("revision")
    options = _for_writing(given)
    if not names and revision is None:
        say_info(sio.convert(sources, target, **options), as_json)
        return
    reading = {"threads": given["threads"], "storage_options": _source_storage_options(given), "revision": revision}
    try:
        snaps = [_open_fields(source, names, structure=given["structure"], **reading) for source in sources]
    except sio.SnapshotNotFoundError as error:
        if revision is not None:
            raise
        if len(names) > 1:
            advice = "Several --field options pick from a snapshot, so convert other files without them first."
            raise sio.SnapshotNotFoundError(Problem(problem_of(error).what, advice)) from None
        say_info(sio.convert(sources, target, field=names[0], **options), as_json)
    else:
        options.pop("structure", None)
        say_info(sio.convert(snaps, target, **options), as_json)


@main.command()
@click.argument("source")
@click.argument("target")
@click.option("--format", type=click.Choice(EXPORTED, case_sensitive=False), help="Default: as the target is named.")
@click.option("--overwrite", is_flag=True, help="Replace a file that is at the target.")
@click.option("--round-floats", is_flag=True, help="Let float64 values round into a TFRecord's float32.")
@_revision_option
@_field_option
@_keys_option
@_source_option
@_common_options
def export(source: str, target: str, names: tuple[str, ...], structure: Any, as_json: bool, **given: Any) -> None:
    """Write a snapshot as one Parquet, JSON Lines or TFRecord file."""
    if target == "-":
        raise click.UsageError("An export goes to a file. For JSON Lines on standard output, use `snapshot-io cat`.")
    reading = {"revision": given.pop("revision"), "storage_options": _source_storage_options(given)}
    snap = _open_fields(source, names, structure=structure, **reading)
    sio.export(snap, target, **_for_writing(given))
    if as_json:
        say_json({"num_elements": len(snap)})
    else:
        say(f"Exported {len(snap):,} element{'' if len(snap) == 1 else 's'}.")


@main.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("target")
@_write_options
@_common_options
def merge(sources: tuple[str, ...], target: str, as_json: bool, **options: Any) -> None:
    """Join snapshots end to end, without recompressing where that is possible."""
    say_info(sio.merge(sources, target, **_for_writing(options)), as_json)


@main.command()
@click.argument("path")
@click.option("--keep", type=click.IntRange(1), metavar="N", help="Also list all but the last N revisions.")
@click.option("--delete", is_flag=True, help="Remove what is listed.")
@click.option(
    "--quiet-hours",
    type=click.FloatRange(0),
    default=DEFAULT_QUIET_HOURS,
    show_default=True,
    help="Where writers hold no lock, how long a run must have been still.",
)
@_common_options
def prune(path: str, delete: bool, as_json: bool, **options: Any) -> None:
    """List what dead writers and TensorFlow's stale runs have left, and with --keep the earlier revisions."""
    leftovers = sio.prune(path, delete=delete, **options)
    if as_json:
        say_json([dataclasses.asdict(item) | {"removed": delete and item.removable} for item in leftovers])
        return
    verb = "removed" if delete else "removable"
    say_table(
        (verb if item.removable else "kept", format_bytes(item.bytes), item.path, item.kind) for item in leftovers
    )
    if not any(item.removable for item in leftovers):
        say("Nothing to remove.")
    elif not delete:
        say("Nothing was changed. Add --delete to remove them.")


@main.command()
@click.argument("path", required=False)
@click.option("--workload", "workloads", multiple=True, type=click.Choice(list(WORKLOADS)), help="Default: all.")
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies the workloads' sizes.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="Runs to take the median of.")
@click.option("--dir", "folder", type=click.Path(exists=True, file_okay=False), help="Where to write for the while.")
@click.option("--profile", "profiled", is_flag=True, help="Also show where the time and the bytes go.")
@click.option("--trace", type=click.Path(dir_okay=False), help="Save the profile as a Chrome trace.")
@click.option("--tfprof", type=click.Path(dir_okay=False), help="Save the profile as a tfprof ProfileProto.")
@_revision_option
@_threads_option
@_common_options
def bench(path: str | None, as_json: bool, **given: Any) -> None:
    """Measure built-in workloads, or a snapshot's reads and each format on a sample of it."""
    runner = Bench(given["repeats"], given["threads"], given["folder"])
    if path is None:
        runs = runner.built_in(given["workloads"] or WORKLOADS, given["scale"])
    else:
        snap = sio.open(path, given["revision"], threads=given["threads"], storage_options=given["storage_options"])
        runs = runner.own(snap, lambda reason: say(reason, error=True))
    with contextlib.ExitStack() as stack:
        profile = stack.enter_context(sio.profile()) if given["profiled"] or given["trace"] or given["tfprof"] else None
        stack.enter_context(contextlib.closing(runs))
        bar = stack.enter_context(contextlib.closing(Progress(_shows_progress(), "bench", unit="results")))
        results = []
        for result in runs:
            results.append(result)
            bar.report(len(results))
    if as_json:
        stages = profile and {name: stage._asdict() for name, stage in profile.stages.items()}
        say_json(
            {"results": list(map(dataclasses.asdict, results)), "profile": stages, "kernels": _kernels.DESCRIPTION}
        )
    else:
        say_measurements(results)
        say(f"\nMeasured with {_kernels.DESCRIPTION}.")
        if profile:
            say(f"\n{profile}")
    if profile and given["trace"]:
        profile.save_chrome_trace(given["trace"])
    if profile and given["tfprof"]:
        profile.save_tfprof(given["tfprof"])
