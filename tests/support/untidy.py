"""Records with every kind of field, whose spec widens as they go. The stored sample of version 1002 holds them."""

import collections
import datetime
import decimal
import uuid

import numpy as np

import snapshot_io as sio

Span = collections.namedtuple("Span", "start label")
HINTS = {"args": sio.JsonSpec()}
_FIRST_LATE = 25


def untidy(count=40):
    """Each in the types that it has by itself, in order, so that later ones widen what earlier ones set."""
    return [_element(i, late=i >= _FIRST_LATE) for i in range(count)]


def untidy_as_read(count=40):
    """The same in the types of the whole snapshot."""
    elements = untidy(count)
    for i, element in enumerate(elements):
        element["price"] = np.float64(element["price"])
        element["hash"] = np.uint64(element["hash"])
        element["when"] = np.datetime64(element["when"], "us")
        element["boxes"] = np.array(element["boxes"], np.int64).reshape(-1, 4)
        element["spans"] = [Span(np.int64(span.start), span.label) for span in element["spans"]]
        element["rows"] = [np.asarray(row, np.int64) for row in element["rows"]]
        element["graphs"] = [_graph(i, np.float32) for _ in element["graphs"]]
    return elements


def _graph(i, dtype):
    step = 0.5 if i >= _FIRST_LATE else 1
    values, weight = (step * np.arange(i % 3)).astype(dtype), np.array([step], dtype)
    return {"edges": sio.Ragged(values, [0, 0, i % 3]), "weights": sio.Sparse([[i, 0]], weight, [50, 2])}


def _element(i, late):
    messages = [{"role": "user", "text": "é" * i}, {"role": "tool", "text": None, "calls": [{"ids": [i, 1]}] * (i % 3)}]
    element = {
        "id": i,
        "price": i + 0.5 if late else i,
        "hash": 2**63 + i if late else i,
        "when": datetime.datetime(2024, 1, 1, 0, i) if late else datetime.date(2024, 1, 1 + i),
        "caption": None if late and i % 2 else f"caption {i}",
        "source": {"url": b"u", "size": np.int16(i)} if i % 10 > 6 else None,
        "boxes": [[i, 0, 1, 1]] * (i % 3) if late else [],
        "messages": messages[: i % 3 if late else i % 2],
        "spans": [Span(i, "x")] * (i % 2),
        "rows": [[i], [1, 2]] if late else [[i, i], [1, 2]],
        "tiles": [np.zeros((1,) * (i % 3), np.uint8)[()], None],
        "graphs": [_graph(i, np.float32 if late else np.int8)] * (i % 2),
        "amount": decimal.Decimal(i) / 4,
        "key": uuid.UUID(int=i),
        "args": [i, "a", {"b": None}][i % 3],
    }
    return element | {"score": np.float32(i)} if late and i % 3 else element
