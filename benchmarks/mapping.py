"""`map` beside that of Hugging Face's datasets and beside one process, and its peak memory at ten times the size.

Beside datasets, each run is a script in a fresh process, with nothing cached but the tokenizer's file. Every time
includes the start of the workers.
"""

import collections
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import snapshot_io as sio
from benchmarks import interchange_growth
from benchmarks.method import Session
from benchmarks.suites import OURS
from snapshot_io._ops import bench

TOKENIZING, SLOW, IMPORTING = "map of a tokenizer", "map of a slow function", "import by processes"
DATASETS, ONE, TWO = "datasets", "one", "two"
_DOCUMENTS, _SLOW_ELEMENTS, _ROWS, _DISTINCT = 8000, 2800, 1_500_000, 5000
_REPEATS = 2  # Each run takes seconds.

_TOKENIZE = """
import sys
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")

def tokenize(batch):
    return {"id": batch["id"], "ids": [each.ids for each in tokenizer.encode_batch_fast(list(batch["text"]))]}

source, target, contender = sys.argv[1:]
if contender == "datasets":
    import datasets
    datasets.disable_progress_bars()
    texts = datasets.load_dataset("json", data_files=source, split="train", cache_dir=target)
    texts.map(tokenize, batched=True, num_proc=2, remove_columns=["text"])
else:
    import snapshot_io as sio
    sio.map(source, target, tokenize, batch_size=1000, processes=2)
"""
_PEAK = """
import re, resource, sys
import snapshot_io as sio
sio.map(sys.argv[1], sys.argv[2], lambda element: element | {"size": len(element["text"])}, processes=2)
own = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024)
"""


def _script(code: str, *arguments: object) -> bytes:
    # One thread in each of two processes, which is also what the peer does best with.
    environment = os.environ | {"RAYON_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    return subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)], env=environment)


def _repetition(element: dict[str, Any]) -> dict[str, Any]:
    """A usual measure of a text's quality, in plain Python."""
    text = element["text"]
    counts = [collections.Counter(text[at : at + n] for at in range(len(text))) for n in range(2, 10)]
    return {"id": element["id"], "repetition": [len(own) / len(text) for own in counts]}


def _save(file: Path, texts: list[str], count: int) -> Path:
    with file.open("w") as lines:
        lines.writelines(json.dumps({"id": i, "text": texts[i % len(texts)]}) + "\n" for i in range(count))
    return file


def mapping(session: Session) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    texts = [each["text"].decode(errors="replace") for each in bench.tokens(_DISTINCT)]
    (folder := session.path("map")).mkdir()
    file, target, repeats = folder / "in.jsonl", folder / "out", session.repeats

    def race(measure: str, count: int, run: Callable[[Any], object], contenders: dict[str, object]) -> sio.Snapshot:
        runs = {name: partial(run, argument) for name, argument in contenders.items()}
        session.race(measure, "text", count, runs, lambda _: shutil.rmtree(target, ignore_errors=True))
        if len(snap := sio.open(target)) != count:
            raise AssertionError(f"{measure} has lost elements")
        return snap

    session.repeats = min(repeats, _REPEATS)
    _save(file, texts, count := max(1, round(_DOCUMENTS * session.scale)))
    snap = race(TOKENIZING, count, partial(_script, _TOKENIZE, file, target), {DATASETS: DATASETS, OURS: OURS})
    if snap[-1]["ids"].tolist() != tokenizer.encode(texts[(count - 1) % len(texts)]).ids:
        raise AssertionError("the ids are wrong")
    _save(file, texts, count := max(1, round(_SLOW_ELEMENTS * session.scale)))
    race(SLOW, count, lambda processes: sio.map(file, target, _repetition, processes=processes), {ONE: 1, TWO: 2})
    _save(file, [text[:60] for text in texts], count := max(1, round(_ROWS * session.scale)))
    race(IMPORTING, count, lambda processes: sio.convert(file, target, processes=processes), {ONE: 1, TWO: 2})
    session.repeats = repeats
    for label, full_count in ((interchange_growth.SMALL, 40_000), (interchange_growth.LARGE, 400_000)):
        _save(file, [text[:1000] for text in texts], max(1, round(full_count * session.scale)))
        shutil.rmtree(target)
        session.record(interchange_growth.MEASURE, "map, JSON Lines", {label: float(_script(_PEAK, file, target))})
