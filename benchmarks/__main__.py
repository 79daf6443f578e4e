"""Run the suites, save the results as JSON, and draw the chart."""

import argparse
import datetime
import importlib.metadata
import json
import os
import platform
import tempfile
from pathlib import Path

from benchmarks import data, growth, scale, suites
from benchmarks.method import Session

PER_WORKLOAD = {
    "peers": suites.peers,
    "training": suites.training,
    "disk": suites.disk,
    "tensorflow-write": suites.tensorflow_writes,
    "tensorflow-read": suites.tensorflow_reads,
}
SUITES = [*PER_WORKLOAD, "processes", "growth", "scale", "imports"]
PACKAGES = "numpy zstandard pyarrow pylance array-record litdata granular webdataset tensorflow-cpu"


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--suite", action="append", choices=[*SUITES, "arrow"], help="default: all; arrow is a quick part of peers"
    )
    parser.add_argument("--workload", action="append", choices=data.NAMES)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--tmpfs", default="/dev/shm", help="where files go")
    parser.add_argument("--disk", default=tempfile.gettempdir(), help="where the files of the disk suite go")
    parser.add_argument("--out", type=Path, help="write this JSON file, and leave the published figures alone")
    options = parser.parse_args()
    chosen = options.suite or SUITES
    with tempfile.TemporaryDirectory(dir=options.tmpfs) as fast, tempfile.TemporaryDirectory(dir=options.disk) as slow:
        session = Session(Path(fast), options.repeats)
        for name, suite in ({"arrow": suites.arrow} | PER_WORKLOAD).items():
            session.folder = Path(slow if name == "disk" else fast)
            for workload in (options.workload or data.NAMES) if name in chosen else ():
                suite(session, data.load(workload, options.scale))
                session.clear()
        if "processes" in chosen:
            suites.processes(session)
        if "growth" in chosen:
            growth.growth(session, options.scale)
        if "scale" in chosen:
            scale.scale(session, options.scale)
        if "imports" in chosen:
            growth.imports(session)
    report = {"machine": describe_machine(), "repeats": options.repeats, "results": session.results}
    if options.out:
        options.out.write_text(json.dumps(report, indent=1) + "\n")
    elif not options.workload and options.scale == 1 and options.repeats >= 5 and "arrow" not in chosen:
        from benchmarks.publish import publish

        publish(report)


if __name__ == "__main__":
    main()
