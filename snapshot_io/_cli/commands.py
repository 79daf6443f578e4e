"""The commands. Exit status: 0 for success, 1 for a bad snapshot or a failure of the disk, 2 for bad usage."""

import contextlib
import dataclasses
import json
import os
import sys
from itertools import islice
from typing import Any

import click

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._cli import arguments
from snapshot_io._cli.display import (
    plain,
    previews,
    say,
    say_json,
    say_measurements,
    say_table,
)
from snapshot_io._cli.fields import describe_fields, table_row
from snapshot_io._errors import RECOVERY_ADVICE, UnsupportedOptionError, problem_of
from snapshot_io._store import pruning
from snapshot_io._tools.bench import Bench
from snapshot_io._tools.workloads import WORKLOADS
from snapshot_io._views.snapshot import format_bytes, view_of
from snapshot_io._writer.progress import Progress


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # The reader, such as `head`, has had enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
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
    """Inspect, check, convert and measure snapshots, ours and TensorFlow's. A path may be an fsspec URL."""


fields = click.option("--field", "names", multiple=True, metavar="NAME", help="Only this field; may be repeated.")


def _open(path: str, names: tuple[str, ...] = (), **options: Any) -> sio.Snapshot:
    snap = sio.open(path, **options)
    return snap.select(*names) if names else snap


def _say_info(snap: sio.Snapshot, as_json: bool) -> None:
    facts, described = snap.info, describe_fields(snap.spec)
    if as_json:
        created = facts.created and facts.created.isoformat()
        say_json(dataclasses.asdict(facts) | {"created": created, "fields": described, "metadata": snap.metadata})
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
    say_table([("field", "kind", "dtype", "shape"), *map(table_row, described)])
    for note in facts.notes:
        say(f"\n{note}")


@main.command()
@click.argument("path")
@arguments.structure
@arguments.common
def info(path: str, as_json: bool, **options: Any) -> None:
    """Show a snapshot's format, size and fields."""
    _say_info(sio.open(path, **options), as_json)


@main.command()
@click.argument("path")
@click.option("-n", "--count", type=click.IntRange(0), default=5, show_default=True, help="Elements to show.")
@fields
@arguments.structure
@arguments.common
def head(path: str, count: int, as_json: bool, **options: Any) -> None:
    """Show the first elements."""
    snap = _open(path, **options)
    elements, schema = list(islice(snap, count)), view_of(snap).projection.outline
    if as_json:
        click.echo(json.dumps([plain(schema.root.plain(element)) for element in elements]))
        return
    rows = [(number, *line) for number, element in enumerate(elements) for line in previews(schema.root, element)]
    say_table([("element", "field", "value"), *rows])


def _say_report(report: sio.Report, as_json: bool) -> None:
    if as_json:
        say_json({"ok": report.ok, **dataclasses.asdict(report)})
    else:
        say(report)


@main.command()
@click.argument("path")
@arguments.threads
@arguments.common
def verify(path: str, as_json: bool, **options: Any) -> None:
    """Check every byte, and list every problem."""
    report = sio.verify(path, progress=arguments.shows_progress(), **options)
    _say_report(report, as_json)
    if not report.ok and not as_json:
        say(RECOVERY_ADVICE)
    sys.exit(0 if report.ok else 1)


@main.command()
@click.argument("source")
@click.argument("target")
@arguments.writing
@arguments.common
def recover(source: str, target: str, as_json: bool, **options: Any) -> None:
    """Copy every intact element to a new snapshot, and list what was lost."""
    _say_report(sio.recover(source, target, **arguments.write_options(options)), as_json)
    if not as_json:
        say(f"They are now in {target}.")


@main.command()
@click.argument("source")
@click.argument("target")
@fields
@arguments.structure
@arguments.writing
@arguments.common
def convert(source: str, target: str, names: tuple[str, ...], structure: Any, as_json: bool, **options: Any) -> None:
    """Write a snapshot anew, in another format or compression."""
    snap = _open(
        source, names, structure=structure, threads=options["threads"], storage_options=options["storage_options"]
    )
    _say_info(sio.convert(snap, target, **arguments.write_options(options)), as_json)


@main.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("target")
@arguments.writing
@arguments.common
def merge(sources: tuple[str, ...], target: str, as_json: bool, **options: Any) -> None:
    """Join snapshots end to end, without recompressing where that is possible."""
    _say_info(sio.merge(sources, target, **arguments.write_options(options)), as_json)


@main.command()
@click.argument("path")
@click.option("--delete", is_flag=True, help="Remove what is listed.")
@click.option(
    "--quiet-hours",
    type=click.FloatRange(0),
    default=pruning.DEFAULT_QUIET_HOURS,
    show_default=True,
    help="Where writers hold no lock, how long a run must have been still.",
)
@arguments.common
def prune(path: str, delete: bool, quiet_hours: float, as_json: bool, storage_options: Any) -> None:
    """List what dead writers and TensorFlow's stale runs have left."""
    leftovers = sio.prune(path, delete=delete, quiet_hours=quiet_hours, storage_options=storage_options)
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
@arguments.threads
@arguments.common
def bench(path: str | None, as_json: bool, **given: Any) -> None:
    """Measure built-in workloads, or a snapshot's reads and each format on a sample of it."""
    runner = Bench(given["repeats"], given["threads"], given["folder"])
    if path is None:
        runs = runner.built_in(given["workloads"] or WORKLOADS, given["scale"])
    else:
        snap = sio.open(path, threads=given["threads"], storage_options=given["storage_options"])
        runs = runner.own(snap, lambda reason: say(reason, error=True))
    with contextlib.ExitStack() as stack:
        profile = stack.enter_context(sio.profile()) if given["profiled"] or given["trace"] or given["tfprof"] else None
        stack.enter_context(contextlib.closing(runs))
        bar = stack.enter_context(contextlib.closing(Progress(arguments.shows_progress(), "bench", unit="results")))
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
