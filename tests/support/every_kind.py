"""Three elements with a field of each kind that has an Arrow type."""

import collections
import datetime
from decimal import Decimal
from uuid import UUID

import numpy as np

import snapshot_io as sio

_Span = collections.namedtuple("Span", ["start", "label"])
_NOON = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
_COLUMNS = {
    "id": [0, 1, 2],
    "count": [None, np.int16(3), np.int16(-1)],
    "caption": ["a\0", None, ""],
    "nothing": [None, None, None],
    "empty": [{}, {}, {}],
    "chat": [[], [{"role": "user", "score": None}], [{"role": "bot", "score": 0.5}, {"role": "", "score": 1.0}]],
    "args": [{"a": [1, "b", None]}, None, "text"],
    "price": [Decimal("1.5"), None, Decimal("-100.125")],
    "prices": [[Decimal("1E+3")], [], [Decimal("0.001"), Decimal(2)]],
    "key": [UUID(int=0), None, UUID(int=2**128 - 1)],
    "day": [datetime.date.min, None, datetime.date.max],
    "at": [_NOON, _NOON, None],
    "visits": [[_NOON], [], [_NOON, _NOON]],
    "took": [datetime.timedelta(-1), None, datetime.timedelta(microseconds=1)],
    "ended": list(np.array([1, "NaT", 3], "M8[s]")),
    "boxes": [np.ones((2, 4), np.float32), None, np.ones((0, 4), np.float32)],
    "image": [np.full((2, 2), n, np.uint8) for n in range(3)],
    "words": [[[1], [2, 3]], [], [[4]]],
    "gaps": [[1, None], [None], []],
    "pairs": [[("a", 1)], [("b", None), ("c", 2)], []],
    "span": [_Span(1, "x"), None, _Span(2, "y")],
    "owner": [{"name": "a", "tags": ["x"]}, None, {"name": None, "tags": []}],
}
EVERY_KIND = [dict(zip(_COLUMNS, row, strict=True)) for row in zip(*_COLUMNS.values(), strict=True)]
HINTS = {"args": sio.JsonSpec()}
