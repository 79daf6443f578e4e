"""Run the suites, print each ratio beside its target, and publish the results of a run at full size."""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import (
    arrow_tables,
    columns,
    csv_import,
    data,
    gil,
    growth,
    interchange_growth,
    json_lines,
    loaders,
    mapping,
    processes,
    python_path,
    revisions,
    scale,
    shuffling,
    stores,
    suites,
    targets,
    tensorflow_format,
    tfrecords,
    views,
    windows,
)
from benchmarks.method import Session
from snapshot_io import _kernels

# Those that share a workload's files come first.
PER_WORKLOAD = {
    "write": (suites.write, data.ALL),
    "size": (suites.size, data.ALL),
    "scan": (suites.scan, [*data.FLAT, data.T5]),
    "elements": (suites.elements, data.NAMES),
    "take": (suites.take, [*data.FLAT, data.T5]),
    "index": (suites.index, [*data.FLAT, data.T5]),
    "epoch": (suites.epoch, data.FLAT),
    "views": (views.views, data.FLAT),
    "revised": (revisions.revised, data.FLAT),
    "json-lines": (json_lines.json_lines, json_lines.WORKLOADS),
    "csv": (csv_import.csv_import, csv_import.WORKLOADS),
    "parquet": (arrow_tables.parquet_import, data.NAMES),
    "arrow-stream": (arrow_tables.arrow_stream, data.NAMES),
    "gil": (gil.gil, data.FLAT),
    "disk": (suites.disk, data.FLAT),
    "python-path": (python_path.python_path, data.FLAT),
    "tensorflow-write": (tensorflow_format.writes, list(tensorflow_format.WRITTEN)),
    "tensorflow-import": (tfrecords.imports, data.FLAT),
    "tensorflow-read": (tensorflow_format.reads, list(tensorflow_format.WRITTEN)),
}
ON_THEIR_OWN = {
    "columns": columns.columns,
    "history": revisions.history,
    "windows": windows.windows,
    "processes": processes.processes,
    "map": mapping.mapping,
    "large-take": growth.large_take,
    "growth": growth.growth,
    "interchange-growth": interchange_growth.interchange_growth,
    "scale": scale.scale,
    "loaders": loaders.loaders,
    "shuffle-quality": shuffling.shuffle_quality,
    "first-batch": shuffling.first_batch,
    "imports": growth.imports,
}
SUITES = [*PER_WORKLOAD, *ON_THEIR_OWN, "stores"]
GROUPS = {
    "peers": ["write", "size", "scan", "elements", "take", "index", "epoch"],
    "tensorflow": [name for name in SUITES if name.startswith("tensorflow")],
    "all-but-tensorflow": [name for name in SUITES if not name.startswith("tensorflow")],
}
PACKAGES = "numpy zstandard pyarrow vortex-data pylance s3fs pycurl array-record tensorflow-cpu grain litdata datasets"
PACKAGES += " h5py"


def describe_machine() -> dict[str, object]:
    installed = {d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {
        "date": str(datetime.date.today()),
        "processor": next(
            (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
        ),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "packages": {name: installed[name] for name in PACKAGES.split() if name in installed},
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", action="extend", nargs="+", choices=[*SUITES, *GROUPS], help="default: all")
    parser.add_argument("--workload", action="extend", nargs="+", choices=data.ALL, help="default: all")
    parser.add_argument(
        "--row", action="extend", nargs="+", choices=stores.ROWS, help="the parts of the stores suite; default: all"
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="run only the peers that have targets, keep their files in snapshot-io-benchmarks under --tmpfs for the "
        "next run, and publish nothing",
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--tmpfs", default="/dev/shm", help="where files go")
    parser.add_argument("--disk", default=tempfile.gettempdir(), help="where the files of the disk suite go")
    parser.add_argument("--out", type=Path, help="write this JSON file, and leave the published figures alone")
    return parser.parse_args()


def measure(options: argparse.Namespace) -> dict[str, object]:
    chosen = {name for given in options.suite or SUITES for name in GROUPS.get(given, [given])}
    with contextlib.ExitStack() as stack:
        fast, slow, cache = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
            for parent in (options.tmpfs, options.disk, options.tmpfs)
        )
        if options.quick:
            cache = Path(options.tmpfs) / "snapshot-io-benchmarks"
            cache.mkdir(mode=0o700, exist_ok=True)
        session = Session(fast, cache, options.repeats, options.scale, options.quick)
        for name in options.workload or data.ALL:
            wanted = {key: suite for key, (suite, names) in PER_WORKLOAD.items() if key in chosen and name in names}
            workload = data.load(name, options.scale, cache) if wanted else None
            for key, suite in wanted.items():
                session.folder = slow if key == "disk" else fast
                suite(session, workload)
            for session.folder in (slow, fast):
                session.clear()
        workload = None
        for key, suite in ON_THEIR_OWN.items():
            if key in chosen:
                suite(session)
                session.clear()
        if "stores" in chosen:
            stores.stores(session, options.workload or data.NAMES, options.row or stores.ROWS)
    return session.results


def main() -> None:
    options, start = parse_options(), time.monotonic()
    is_whole = not (options.out or options.quick or options.row) and options.scale == 1 and options.repeats >= 5
    if is_whole and _kernels.compiled is None:
        sys.exit(f"The published figures are of the compiled kernels, and this is {_kernels.DESCRIPTION}. Pass --out.")
    report = {"machine": describe_machine(), "repeats": options.repeats, "results": measure(options)}
    print(f"\nMeasured in {time.monotonic() - start:.0f} s, with {_kernels.DESCRIPTION}.")
    print(*targets.summary(report["results"]), sep="\n")
    if options.out:
        options.out.write_text(json.dumps(report, indent=1) + "\n")
    if is_whole:
        from benchmarks.publish import publish

        publish(report)


if __name__ == "__main__":
    main()
