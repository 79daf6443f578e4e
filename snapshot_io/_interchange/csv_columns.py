"""The types of CSV columns, and the conversion of their cells.

Each cell allows some readings, such as int64 and float64 for "7". A column's possible readings are those that all its
cells allow, and it gets the first of them. So its type depends on no order of the rows, and on no division into blocks.
"""

import decimal
import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from snapshot_io._base.errors import Problem
from snapshot_io._columns.batches import Nullable
from snapshot_io._columns.dtypes import EXACT_IN_FLOAT64, Array, DType, name_of, numpy_dtype
from snapshot_io._columns.foreign import from_column
from snapshot_io._interchange.csv_times import DAY_FIRST, MONTH_FIRST, iso_spellings
from snapshot_io._interchange.text_options import TextOptions, advised
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import TensorType

Readings: TypeAlias = frozenset[str]
# A column of the first has no value. The other two are refused, though more rows may settle what is unclear.
EMPTY, UNCLEAR, MISFIT = "empty", "unclear", "misfit"
_TEXT, _HINTED, _EITHER_ORDER = "text", "hinted", "either order"
_NUMBERS = ("int64", "uint64", "float64", UNCLEAR)
_INFERRED = (EMPTY, "bool", *_NUMBERS)
_NONE: Readings = frozenset()
_FLOATS = frozenset(_NUMBERS[2:])
_FIRST_CELLS = 64

_MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "null", "nat"])
_WHOLE = r"(0|[1-9]\d*)"
_EXPONENT = r"[eE][-+]?\d+"
_NOT_FINITE = r"[-+]?(?i:nan|inf|infinity)"
_FLOAT = rf"-?{_WHOLE}|[-+]?(({_WHOLE}\.\d*|\.\d+)({_EXPONENT})?|{_WHOLE}{_EXPONENT})|{_NOT_FINITE}"
_GROUPED = r"[1-9]\d{{0,2}}(([{0}]|\xc2\xa0|\xe2\x80\xaf)\d{{3}})+"  # Also with a space that doesn't break.
_WITH_MARK = rf"[-+]?({_GROUPED}|\d*)([{{1}}]\d*)?({_EXPONENT})?|{_NOT_FINITE}"
_WITH_COMMA = rf"[-+]?(({_WHOLE}|{_GROUPED.format('.')}),\d+({_EXPONENT})?|{_GROUPED.format(',')}(\.\d+)?)"
_FLOAT_DIGITS = 17  # As many as any float64 needs.
_MORE_DIGITS = rf"[-+]?[0.]*[1-9](\.?\d){{{_FLOAT_DIGITS - 1},}}\.?[1-9]\d*"
_TRUE, _FALSE = ["true", "t", "yes", "y", "1"], ["false", "f", "no", "n", "0"]
_FROM_TEXT: dict[str, Callable[[str], Any]] = {"decimal": decimal.Decimal, "uuid": uuid.UUID}


def _joined(cells: pa.Array) -> pa.Array:
    """One match for all the cells is several times as quick as one for each. No text has the byte between them."""
    present = (cells.drop_null() if cells.null_count else cells).view(pa.binary())
    return pc.binary_join(pa.ListArray.from_arrays([0, len(present)], present), b"\xff")


def _all_match(joined: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(joined, rf"^({pattern})(\xff({pattern}))*$")[0].as_py())


def _without_missing(cells: pa.Array) -> pa.Array:
    """With no space around a value, and null for a word that stands for none."""
    cells = pc.ascii_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), _MISSING), None, cells)


def _with_points(cells: pa.Array, mark: str | None) -> pa.Array:
    """Numbers with the user's decimal mark, in the plain spelling. Raises ValueError for any other cell."""
    if mark is None:
        return cells
    other = "." if mark == "," else ","
    if not _all_match(_joined(cells), _WITH_MARK.format(other, mark)):
        raise ValueError
    for old, new in ((other, ""), ("\xa0", ""), ("\u202f", ""), (mark, ".")):
        cells = pc.replace_substring(cells, old, new)
    return cells


def _integers(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return cells.cast(pa.uint64())


def _spelling(cells: pa.Array) -> tuple[Array, Array, Array]:
    """The bytes of cells that are numbers, and where each starts and how long it is. A null has no length."""
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    return np.frombuffer(data, np.uint8), bounds[:-1], np.diff(bounds)


def _has_codes(cells: pa.Array, are_integers: bool) -> bool:
    """Whether any of some numbers has zeros or a plus before it, as a code or a telephone number does."""
    codes, starts, lengths = _spelling(cells)
    first = codes.take(starts, mode="clip")
    if (first == ord("+")).any():
        return not _all_match(_joined(cells), _FLOAT)
    is_signed = first == ord("-")
    starts = starts + is_signed
    is_zero = (codes.take(starts, mode="clip") == ord("0")) & (lengths > (1 if are_integers else is_signed + 1))
    if is_zero.any() and not are_integers:
        is_zero &= codes.take(starts + 1, mode="clip") - np.uint8(ord("0")) < 10
    return bool(is_zero.any())


def _loses_digits(cells: pa.Array, floats: pa.Array) -> bool:
    sizes, lengths = np.abs(floats.to_numpy(zero_copy_only=False)), _spelling(cells)[2]
    in_doubt = (sizes >= EXACT_IN_FLOAT64) | ((sizes < np.finfo(float).tiny) & (lengths >= len("1e-400")))
    if lengths.max() > _FLOAT_DIGITS + 1:
        found = pc.match_substring_regex(_joined(cells), rf"(^|\xff){_MORE_DIGITS}(\xff|$)")
        in_doubt |= (lengths > _FLOAT_DIGITS + 1) & found[0].as_py()
    return in_doubt.any() and not all(map(_is_kept, cells.filter(in_doubt).unique().to_pylist()))


def _integer_readings(low: int, high: int) -> Readings:
    is_exact = max(-low, high) <= EXACT_IN_FLOAT64
    return frozenset(compress(_NUMBERS, (high < 2**63, low >= 0, is_exact, is_exact)))


def _cast(cells: pa.Array, kind: str) -> "pa.Array | None":
    """A cast is slow to fail, since it goes on to the end. So a few cells go first."""
    try:
        cells[:_FIRST_CELLS].cast(kind)
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def _is_kept(text: str) -> bool:
    """Whether a float64 gives these digits back."""
    if text.lstrip("-").isdigit():
        return abs(decimal.Decimal(text)) <= EXACT_IN_FLOAT64
    try:
        written, number = decimal.Decimal(text), float(text)
    except ArithmeticError:  # The exponent has no end.
        return False
    digits = len(bytes(written.as_tuple().digits).rstrip(b"\0"))
    return written in (decimal.Decimal(repr(number)), decimal.Decimal(f"{number:.{max(digits - 1, 0)}e}"))


class CsvColumn(ABC):
    """The rule for one column's cells. `possible` has the readings that it starts with."""

    possible: Readings

    @abstractmethod
    def examine(self, cells: pa.Array) -> tuple[Readings, Any]:
        """The readings that some cells allow, and what `values` needs of them."""

    def read_together(self, columns: list[pa.Array], reading: str) -> list[tuple[Readings, Any]] | None:
        """The readings and values of several columns of int64 or of float64, which spares each the fixed costs.

        It is None unless all keep that reading.
        """
        return None

    @abstractmethod
    def choose(self, possible: Readings) -> str: ...

    @abstractmethod
    def values(self, cells: pa.Array, examined: Any, reading: str) -> Any:
        """The cells as one field of a batch."""

    @abstractmethod
    def refusal(self, where: str, cell: str | None, reading: str) -> Problem:
        """For the cell with which the column has become UNCLEAR or a MISFIT."""


def column_for(field: FieldType | None, options: TextOptions) -> CsvColumn:
    """`field` is what the user has asked for, or what the snapshot has that is appended to."""
    inner = None if field is None else field.without_gaps()
    if field is None or inner is None or inner.is_blank or inner.spec is None:
        return _Inferred(options.decimal)
    allows_gaps = inner is not field or not field.is_declared
    if not isinstance(inner, TensorType) or inner.spec.shape != ():
        return _Hinted(None, options.decimal, allows_gaps=True)
    dtype = inner.spec.dtype
    if dtype.kind == "M":
        return _Times(dtype, options.day_first, allows_gaps=inner is not field)
    if dtype.kind in "biuf" and not field.is_declared:
        return _Inferred(options.decimal, dtype)
    return _Hinted(dtype, options.decimal, allows_gaps)


class _Inferred(CsvColumn):
    """A column of bools, of numbers or else of text. With `stored`, it has to be of that kind."""

    def __init__(self, mark: str | None, stored: "DType | None" = None) -> None:
        self._mark, self._stored = mark, stored
        self.possible = frozenset(_INFERRED if stored is None else ["bool"] if stored.kind == "b" else _NUMBERS)

    def examine(self, cells: pa.Array) -> tuple[Readings, Any]:
        if cells.null_count == len(cells):
            return frozenset(_INFERRED), cells
        # Most columns need no cleaning.
        if self._mark is None and (found := self._numbers(cells)):
            return found
        cells = _without_missing(cells)
        if cells.null_count == len(cells):
            return frozenset(_INFERRED[1:]), cells
        if _all_match(joined := _joined(cells), "(?i:true|false)"):
            return frozenset(["bool"]), cells
        with suppress(ValueError):
            if found := self._numbers(_with_points(cells, self._mark)):
                return found
        is_unclear = self._mark is None and _all_match(joined, f"{_FLOAT}|{_WITH_COMMA}")
        return frozenset([UNCLEAR]) if is_unclear else _NONE, None

    def _numbers(self, cells: pa.Array) -> tuple[Readings, Any] | None:
        if (integers := _cast(cells, "int64")) is not None and not _has_codes(cells, are_integers=True):
            return _integer_readings(*(end.as_py() for end in pc.min_max(integers).values())), integers
        if (floats := _cast(cells, "float64")) is None or _has_codes(cells, are_integers=False):
            return None
        if not _loses_digits(cells, floats):
            return _FLOATS, floats
        if not _all_match(_joined(cells), _WHOLE) or (integers := _cast(cells, "uint64")) is None:
            return _NONE, None
        return frozenset(["uint64"]), integers

    def read_together(self, columns: list[pa.Array], reading: str) -> list[tuple[Readings, Any]] | None:
        allowed, numbers = self.examine(pa.concat_arrays(columns))
        if reading not in allowed or not pa.types.is_primitive(numbers.type):
            return None
        valid = np.asarray(numbers.is_valid()).reshape(len(columns), -1) if numbers.null_count else None
        table = np.asarray(numbers if valid is None else numbers.fill_null(0)).reshape(len(columns), -1)
        if reading == "float64":
            readings, table = [_FLOATS] * len(columns), table.astype(reading, copy=False)
        else:
            readings = list(map(_integer_readings, table.min(axis=1).tolist(), table.max(axis=1).tolist()))
        return list(zip(readings, table if valid is None else map(_with_gaps, table, valid), strict=True))

    def choose(self, possible: Readings) -> str:
        # Words such as NA stand for no value only among numbers or bools.
        if {"bool", "float64"} <= possible and EMPTY not in possible:
            return _TEXT
        return next((name for name in _INFERRED if name in possible), _TEXT if self._stored is None else MISFIT)

    def values(self, cells: pa.Array, examined: Any, reading: str) -> Any:
        return _as_batch(cells if reading in (_TEXT, EMPTY) else examined.cast(reading))

    def refusal(self, where: str, cell: str | None, reading: str) -> Problem:
        if reading == MISFIT:
            what = f"{where}: the snapshot has {self._stored} there, which can't hold {cell!r:.60} as it is written."
            return Problem(what, "An append can't change the type of a stored field. Convert all the data in one go.")
        what = f"{where}: it isn't clear which number {cell!r:.60} is."
        advice = "Pass {} if a comma is the decimal mark, or {} if it groups thousands. For text, {}."
        return Problem(
            what,
            advice.format('decimal=","', 'decimal="."', 'give `convert` the hint TensorSpec((), "str")'),
            advice.format("--decimal ,", "--decimal .", "pass --hint NAME=str"),
        )


class _Hinted(CsvColumn):
    """A column of one dtype. Without one, as for an array or a JsonSpec, each cell is JSON."""

    possible = frozenset([_HINTED])

    def __init__(self, dtype: "DType | None", mark: str | None, allows_gaps: bool) -> None:
        self._dtype, self._mark, self._allows_gaps = dtype, mark, allows_gaps

    def examine(self, cells: pa.Array) -> tuple[Readings, Any]:
        if self._dtype is None or self._dtype.kind not in "SU":
            cells = _without_missing(cells)
        with suppress(ValueError, ArithmeticError, RecursionError):
            if self._allows_gaps or not cells.null_count:
                return self.possible, self._parsed(cells) if cells.null_count < len(cells) else cells
        return _NONE, None

    def _parsed(self, cells: pa.Array) -> Any:
        dtype = self._dtype
        if dtype is not None and dtype.kind in "SU":
            return cells.view(pa.binary()) if dtype.kind == "S" else cells
        name, kind = ("json", "") if dtype is None else (name_of(dtype), numpy_dtype(dtype).kind)
        if kind == "b":
            if not _all_match(_joined(cells), f"(?i:{'|'.join(_TRUE + _FALSE)})"):
                raise ValueError
            return pc.if_else(cells.is_null(), None, pc.is_in(pc.ascii_lower(cells), pa.array(_TRUE)))
        if kind in ("i", "u", "f") or name == "decimal":
            cells = _with_points(cells, self._mark)
        if kind in ("i", "u"):
            if not _all_match(_joined(cells), r"[-+]?\d+(\.0*)?"):
                raise ValueError
            return _integers(pc.replace_substring_regex(cells, r"^\+|\.0*$", ""))
        if kind == "f":
            floats = cells.cast(pa.float64())
            if not _all_match(_joined(cells.filter(pc.is_inf(floats))), f"{_NOT_FINITE}|"):
                raise ValueError
            # A float32 has lost nothing if it prints as the same number. Anything else is for the writer to judge.
            narrow = floats.cast(pa.float32(), safe=False)
            is_same = pc.equal(narrow.cast(pa.string()).cast(pa.float64()), floats) if name == "float32" else False
            return pc.if_else(is_same, narrow.cast(pa.float64()), floats)
        parse = complex if kind == "c" else _FROM_TEXT.get(name, json.loads)
        return [None if cell is None else parse(cell) for cell in cells.to_pylist()]

    def choose(self, possible: Readings) -> str:
        return _HINTED if possible else MISFIT

    def values(self, cells: pa.Array, examined: Any, reading: str) -> Any:
        return examined if isinstance(examined, list) else _as_batch(examined)

    def refusal(self, where: str, cell: str | None, reading: str) -> Problem:
        name = "JSON" if self._dtype is None else name_of(self._dtype)
        if cell is None or (name not in ("str", "bytes") and _without_missing(pa.array([cell])).null_count):
            what = f"{where}: the cell has no value, but its hint allows no gaps."
            return Problem(
                what, "Put the hint in a NullableSpec.", f"End the hint with ?, as in --hint 'NAME={name}?'."
            )
        advice = "Mend the cell, or change the hint." + " For a decimal comma, pass {decimal}." * ("," in cell)
        return advised(f"{where}: expected {name}, got {cell!r:.60}.", advice, decimal=",")


class _Times(CsvColumn):
    """A column of dates or times. Any one cell that can't be read both ways shows the order of day and month."""

    def __init__(self, dtype: DType, day_first: bool | None, allows_gaps: bool) -> None:
        self._unit = "ns" if np.datetime_data(dtype)[0] in ("ns", "ps", "fs", "as") else "us"
        self._is_order_given, self._allows_gaps = day_first is not None, allows_gaps
        orders = [_EITHER_ORDER, DAY_FIRST, MONTH_FIRST] if day_first is None else [(MONTH_FIRST, DAY_FIRST)[day_first]]
        self.possible = frozenset(orders)

    def examine(self, cells: pa.Array) -> tuple[Readings, Any]:
        cells = _without_missing(cells)
        with suppress(pa.ArrowInvalid):
            return self.possible, dict.fromkeys(self.possible, self._from_iso(cells))
        coded, times = cells.dictionary_encode(), {}
        spellings = [iso_spellings(cell, self._is_order_given) for cell in coded.dictionary.to_pylist()]
        for order in (DAY_FIRST, MONTH_FIRST):
            with suppress(KeyError, pa.ArrowInvalid):
                times[order] = self._from_iso(pa.array([each[order] for each in spellings])).take(coded.indices)
        if len(times) == 2 and times[DAY_FIRST].equals(times[MONTH_FIRST]):
            times[_EITHER_ORDER] = times[DAY_FIRST]
        return frozenset(times), times

    def _from_iso(self, cells: pa.Array) -> pa.Array:
        """Either all have a zone or none has."""
        first = cells.drop_null()[:1]
        has_zone = pc.any(pc.match_substring_regex(first, r"[T ].*[-+Z]")).as_py()
        return cells.cast(pa.timestamp(self._unit, "UTC" if has_zone else None))

    def choose(self, possible: Readings) -> str:
        if _EITHER_ORDER in possible:
            return _EITHER_ORDER
        return UNCLEAR if len(possible) > 1 else next(iter(possible), MISFIT)

    def values(self, cells: pa.Array, examined: Any, reading: str) -> Any:
        times = examined[reading]
        return _as_batch(times if self._allows_gaps else times.fill_null(pa.scalar(-(2**63), times.type)))

    def refusal(self, where: str, cell: str | None, reading: str) -> Problem:
        if reading == UNCLEAR:
            what = f"{where}: in {cell!r:.60}, and in the rest of the column, the day or the month may come first."
            advice = "Pass {} or {}."
        elif iso_spellings(cell or "", self._is_order_given):
            what = f"{where}: {cell!r:.60} is out of range or too fine for the hint, or differs from the other times"
            return Problem(f"{what} in the order of day and month or in having a zone.", "Mend the cell.")
        else:
            what = f"{where}: {cell!r:.60} is no clear date or time."
            advice = "Write it like 2024-03-04 or 2024-03-04 15:30:00. A year of two digits needs {} or {}."
        return Problem(
            what, advice.format("day_first=True", "day_first=False"), advice.format("--day-first", "--no-day-first")
        )


def _with_gaps(values: Array, valid: Array) -> Any:
    return values if valid.all() else Nullable(values, valid)


def _as_batch(values: pa.Array) -> Any:
    return [None] * len(values) if values.null_count == len(values) else from_column(values, in_table=True)
