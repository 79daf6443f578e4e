"""What a transform returns is batched as if it had been stored."""

import collections
import dataclasses
import threading

import numpy as np
import pytest

import snapshot_io as sio
from snapshot_io._columns import nests
from snapshot_io._columns.batches import rows_of
from tests.support.elements import assert_same, records
from tests.support.every_kind import EVERY_KIND, HINTS

Pair = collections.namedtuple("Pair", ["left", "right"])


def kinds(batch):
    return [(path, type(field), getattr(field, "dtype", None)) for path, field in nests.leaves(batch)]


def transformed(snap, size, transform, **options):
    return list(sio.Loader(snap, size, transform=lambda element, rng: transform(element), **options))


@pytest.mark.parametrize("size", [1, 2, 4])
def test_fields_that_are_left_alone_keep_their_types_in_every_batch(path, size):
    extra = {"sparse": sio.Sparse([[0]], [7], [2]), "ragged": sio.Ragged([1], [0, 1])}
    elements = [each | extra | {"in": Pair(np.arange(n), {})} for n, each in enumerate(EVERY_KIND)]
    elements[1] |= {"rare": np.int8(1), "deep": {"a": 1}}
    snap = sio.write(path, elements, hints=HINTS)
    for got, expected in zip(transformed(snap, size, dict), snap.batches(size), strict=True):
        count = len(expected["id"])
        assert kinds(got) == kinds(expected)
        assert repr(rows_of(got, count)) == repr(rows_of(expected, count))


def test_new_fields_are_batched_as_a_write_would(path):
    elements = [*EVERY_KIND[:2], EVERY_KIND[2] | {"rare": 1}]
    stored = sio.write(path, elements, hints=HINTS).to_numpy()
    numbers = sio.write(path.parent / "numbers", range(3))
    (batch,) = transformed(numbers, 3, elements.__getitem__, hints=HINTS)
    assert kinds(batch) == kinds(stored)
    assert repr(rows_of(batch, 3)) == repr(rows_of(stored, 3))


def test_a_field_that_is_padded_becomes_an_array_and_a_hint_keeps_one_varying(path):
    snap = sio.write(path, records(4))

    def change(element):
        element["x"] += 1
        return (np.resize(element["seq"], 3), {"cut": element["seq"][:2], "x": element["x"], "gap": None})

    hints = {(1, "cut"): sio.TensorSpec((None,), "int32"), (1, "gap"): sio.NullableSpec(sio.TensorSpec((), "int8"))}
    for _ in range(2):
        padded, others = transformed(snap, 2, change, hints=hints)[1]
        assert_same([padded, others["x"][:, 0, 0]], [np.int32([[0, 1, 0], [0, 1, 2]]), np.float32([3, 4])])
        assert (others["cut"].to_list(), others["gap"].values.dtype) == ([[0, 1], [0, 1]], np.int8)
    with pytest.raises(sio.SpecError, match=r"position 0.*'b'"):
        transformed(snap, 2, dict, hints={"b": sio.TensorSpec((), "int8")})


def test_a_list_that_is_changed_in_place_may_outgrow_its_spec(path):
    spec = {"items": sio.ListSpec({"a": sio.TensorSpec((), "int8")})}
    snap = sio.write(path, [{"items": [{"a": 1}]}], spec=spec)
    (batch,) = transformed(snap, 1, lambda element: element["items"].append({"a": 1000}) or element)
    assert batch["items"].to_list() == [[{"a": 1}, {"a": 1000}]]


@dataclasses.dataclass
class Holder:
    x: np.ndarray


def reusing(kind):
    """A transform that puts each number into the same memory, and the field of a batch that has the numbers."""
    array, plain, items, raw = np.zeros(2, int), {}, [0, 0], bytearray(1)
    ordered, holder, ragged = collections.OrderedDict(), Holder(array), sio.Ragged(array, [0, 2])
    threads = set()

    def transform(element, rng):
        threads.add(threading.get_ident())
        array[:] = items[0] = items[1] = raw[0] = int(element["id"])
        plain["x"] = ordered["x"] = array.copy()
        if kind == "in the element":
            element["x"] = array
            return element
        values = {"array": array, "view": array[:], "list": items, "bytes": raw, "ragged": ragged}
        return {"dict": plain, "subclass": ordered, "dataclass": holder}.get(kind) or {"x": values[kind]}

    return transform, threads


@pytest.mark.parametrize(("size", "threads"), [(7, 1), (7, 4), (1, 4), (None, 1)])
@pytest.mark.parametrize(
    "kind", ["array", "view", "list", "bytes", "ragged", "dict", "subclass", "dataclass", "in the element"]
)
def test_a_transform_may_reuse_its_buffer(path, kind, size, threads):
    snap = sio.write(path, ({"id": i} for i in range(50)))
    transform, callers = reusing(kind)
    expected = sio.write(path.parent / "written", (transform(element, None) for element in snap))
    got = list(sio.Loader(snap, size, transform=transform, threads=threads))
    if size is None:
        got = sio.write(path.parent / "loaded", got).batches(1)
    assert [repr(batch["x"]) for batch in got] == [repr(batch["x"]) for batch in expected.batches(size or 1)]
    assert callers == {threading.get_ident()}


def test_a_transform_that_returns_a_constant_keeps_its_threads(path):
    constant, callers = np.ones(3), set()

    def transform(element):
        callers.add(threading.get_ident())
        return {"id": element, "mask": constant, "new": Holder(np.full(2, np.nan)), "rows": sio.Ragged([1], [0, 1])}

    batches = transformed(sio.write(path, range(50)), 5, transform, threads=2)
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(50))
    assert callers - {threading.get_ident()}
