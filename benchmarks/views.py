"""concat, zip and mix, each beside a scan of its sources, one after the other."""

from collections.abc import Sequence
from functools import partial

import numpy as np

import snapshot_io as sio
from benchmarks.data import Workload
from benchmarks.method import Session, drain

KINDS = ("concat", "zip", "mix")
VIEW, SOURCES = "view", "sources"
_WEIGHTS = (3, 1)


def _scan(snaps: Sequence[sio.Snapshot], size: int) -> None:
    for snap in snaps:
        drain(snap.batches(size))


def views(session: Session, workload: Workload) -> None:
    elements, (key, *other_keys) = workload.elements, workload.elements[0]
    cut = len(elements) * _WEIGHTS[0] // sum(_WEIGHTS)

    def written(name: str, indices: range, keys: Sequence[str]) -> sio.Snapshot:
        return sio.write(session.path(f"views {name}"), ({own: elements[i][own] for own in keys} for i in indices))

    everything = range(len(elements))
    parts = [
        written("first", everything[:cut], [key, *other_keys]),
        written("rest", everything[cut:], [key, *other_keys]),
    ]
    fields = [written("one field", everything, [key]), written("other fields", everything, other_keys)]
    numbers = sio.write(session.path("views numbers"), everything)
    mixed_order = sio.mix([numbers[:cut], numbers[cut:]], _WEIGHTS).to_numpy()
    assert np.array_equal(np.sort(mixed_order), everything)
    cases = {
        "concat": (sio.concat(parts), parts, everything),
        "zip": (sio.zip(*fields), fields, everything),
        "mix": (sio.mix(parts, _WEIGHTS), parts, mixed_order),
    }
    size = workload.per_mebibyte
    for kind, (view, sources, order) in cases.items():
        workload.check(kind, view, order)
        runs = {VIEW: partial(_scan, [view], size), SOURCES: partial(_scan, sources, size)}
        session.race(kind, workload.name, len(elements), runs)
