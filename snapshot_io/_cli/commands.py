"""The commands. Exit status: 0 for success, 1 for bad data or a failed disk, 2 for bad usage, 130 for Ctrl-C."""

import contextlib
import dataclasses
import sys
import warnings
from typing import Any

import click

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._base.errors import RECOVERY_ADVICE, Problem, UnsupportedOptionError, escaped, problem_of
from snapshot_io._catalog.prune import DEFAULT_QUIET_HOURS
from snapshot_io._cli import arguments, showing
from snapshot_io._cli.display import OutputClosed, say, say_json, say_measurements, say_table
from snapshot_io._cli.showing import open_fields, say_info
from snapshot_io._interchange.registry import EXPORTED
from snapshot_io._ops.bench import WORKLOADS, Bench
from snapshot_io._views.snapshot import format_bytes
from snapshot_io._write.progress import Progress

_INTERRUPTED = 130  # What a shell reports for a program that Ctrl-C has ended.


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


main.add_command(showing.info)
main.add_command(showing.head)
main.add_command(showing.cat)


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
    """Copy every intact element to a new snapshot, and list what was lost. The exit status is 1 if any was."""
    report = sio.recover(source, target, **arguments.write_options(options))
    _say_report(report, as_json)
    if not as_json:
        say(f"They are now in {escaped(target)}.")
    sys.exit(1 if report.lost else 0)


@main.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("target")
@arguments.importing
@arguments.fields
@arguments.structure
@arguments.writing
@arguments.common
def convert(sources: tuple[str, ...], target: str, names: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Make a snapshot from other files, or from a snapshot.

    A source is a file, a folder or a quoted pattern of TFRecord, TFDS, Parquet, Arrow, JSON Lines or webdataset tars,
    or a snapshot. With - it is standard input. For a JSON file, --field names the key that holds the records.
    """
    options = arguments.write_options(given)
    if not names:
        say_info(sio.convert(sources, target, **options), as_json)
        return
    reading = {"threads": given["threads"], "storage_options": arguments.source_storage_options(given)}
    try:
        snaps = [open_fields(source, names, structure=given["structure"], **reading) for source in sources]
    except sio.SnapshotNotFoundError as error:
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
@arguments.fields
@arguments.structure
@arguments.source_options
@arguments.common
def export(source: str, target: str, names: tuple[str, ...], structure: Any, as_json: bool, **given: Any) -> None:
    """Write a snapshot as one Parquet, JSON Lines or TFRecord file."""
    if target == "-":
        raise click.UsageError("An export goes to a file. For JSON Lines on standard output, use `snapshot-io cat`.")
    snap = open_fields(source, names, structure=structure, storage_options=arguments.source_storage_options(given))
    sio.export(snap, target, **arguments.write_options(given))
    if as_json:
        say_json({"num_elements": len(snap)})
    else:
        say(f"Exported {len(snap):,} element{'' if len(snap) == 1 else 's'}.")


@main.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("target")
@arguments.writing
@arguments.common
def merge(sources: tuple[str, ...], target: str, as_json: bool, **options: Any) -> None:
    """Join snapshots end to end, without recompressing where that is possible."""
    say_info(sio.merge(sources, target, **arguments.write_options(options)), as_json)


@main.command()
@click.argument("path")
@click.option("--delete", is_flag=True, help="Remove what is listed.")
@click.option(
    "--quiet-hours",
    type=click.FloatRange(0),
    default=DEFAULT_QUIET_HOURS,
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
