"""An import of JSON Lines beside a loop that only parses them, and an export beside one that only writes them."""

import json
import shutil
from pathlib import Path

import numpy as np

import snapshot_io as sio
from benchmarks.data import Element, Workload
from benchmarks.method import Session
from benchmarks.suites import OURS

WORKLOADS = ["rows", "chat"]
IMPORT, EXPORT = "JSON Lines import", "JSON Lines export"
LOADS, DUMPS = "json.loads", "json.dumps"


def _as_json(element: Element) -> Element:
    """Floats get the few digits that they were drawn with, as a file that people have written has them."""
    arrays = {key: value for key, value in element.items() if isinstance(value, np.ndarray | np.generic)}
    return element | {
        key: (a.astype(float).round(2) if a.dtype.kind == "f" else a).tolist() for key, a in arrays.items()
    }


def _parse(file: Path) -> None:
    with file.open(encoding="utf-8") as lines:
        for line in lines:
            json.loads(line)


def _dump(values: list[Element], file: Path) -> None:
    with file.open("w", encoding="utf-8") as lines:
        for value in values:
            lines.write(json.dumps(value) + "\n")


def json_lines(session: Session, workload: Workload) -> None:
    values, folder = list(map(_as_json, workload.elements)), session.path("json lines")
    folder.mkdir()
    file, path, exported = folder / "in.jsonl", folder / "snap", folder / "out.jsonl"
    _dump(values, file)
    sio.export(sio.convert(file, path), exported)
    with exported.open(encoding="utf-8") as lines:
        if list(map(json.loads, lines)) != values:
            raise AssertionError(f"{workload.name} has changed on its way in and out")
    runs = {LOADS: lambda: _parse(file), OURS: lambda: sio.convert(file, path)}
    session.race(IMPORT, workload.name, len(values), runs, lambda _: shutil.rmtree(path, ignore_errors=True))
    runs = {DUMPS: lambda: _dump(values, exported), OURS: lambda: sio.export(path, exported)}
    session.race(EXPORT, workload.name, len(values), runs, lambda _: exported.unlink())
