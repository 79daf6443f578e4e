"""Snapshots with a history, and what they hold."""

from pathlib import Path

import numpy as np

import snapshot_io as sio
from tests.support.elements import contents

REVISED_SAMPLE = Path(__file__).parents[1] / "data" / "samples" / "columnar-1002-revisions"
SMALL = {"block_bytes": 600, "shard_bytes": 3000, "threads": 1}


def docs(count, start=0):
    return [
        {"id": i, "text": f"text {i} " * (i % 4), "meta": {"lang": "en", "n": np.arange(i % 3)}}
        for i in range(start, start + count)
    ]


def side(path, elements, **options):
    """A snapshot beside the one at `path`, to zip in."""
    return sio.write(path.with_name(f"side-{len(list(path.parent.iterdir()))}"), elements, **options)


def numbers(path, **options):
    return [revision.number for revision in sio.history(path, **options)]


def size_of(path):
    return sum(map(len, contents(path).values()))


def expected_revisions():
    """The elements of each revision that `write_revisions` makes."""
    first = docs(40)
    deleted = [element for element in first if element["id"] % 7 and not 10 <= element["id"] < 20]
    scored = [element | {"score": element["id"] / 4} for element in deleted]
    renamed = [{"key": e["id"], "meta": {"count": e["meta"]["n"]}, "score": e["score"]} for e in scored]
    appended = [*renamed, *({"key": i, "meta": {"count": np.arange(2)}, "text": "new"} for i in range(40, 46))]
    return [first, deleted, scored, renamed, appended, appended[1:-1]]


def write_revisions(path):
    """Six revisions, of which the third has a tag, and the last has every kind of fragment."""
    first, deleted, scored, _, appended, _ = expected_revisions()
    snap = sio.write(path, first, metadata={"sample": True}, **SMALL)
    snap = sio.revise(path, snap[[element["id"] for element in deleted]], message="Delete some")
    snap = sio.revise(path, sio.zip(snap, side(path, [{"score": element["score"]} for element in scored])))
    sio.tag(path, "scored")
    sio.revise(path, snap.select("id", ("meta", "n"), "score").rename({"id": "key", ("meta", "n"): "count"}))
    snap = sio.write(path, appended[-6:], mode="append")
    return sio.revise(path, snap[1:-1])
