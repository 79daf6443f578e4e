"""A view as Arrow's record batches, all of one schema, and as its C stream. Importing this needs pyarrow."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from snapshot_io._arrow import annotations
from snapshot_io._arrow.encoding import encode, encode_members, in_categories
from snapshot_io._arrow.origins import Origin
from snapshot_io._arrow.types import FieldPlace, TypeChooser, values_at
from snapshot_io._base.errors import Problem, SnapshotError, TypeMismatch, UnsupportedError
from snapshot_io._base.limits import MIB
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.columns import Chunk, flat_values, with_values
from snapshot_io._columns.dtypes import UncutStrings
from snapshot_io._formats.table import Table
from snapshot_io._order.base import INDEX_BYTES
from snapshot_io._read.batching import without_large_gaps
from snapshot_io._read.fetching import Fetcher
from snapshot_io._schema.field_type import FieldType
from snapshot_io._schema.kinds import UNKNOWN, JsonType, RaggedType
from snapshot_io._views.composed import is_cheap_in_pieces
from snapshot_io._views.view import View, origins_of

_BATCH_BYTES = 3.5 * MIB
_LONGEST_WAIT_SECONDS = 30
_SECONDS_TO_LEAVE = 0.1


def _chunks_for_arrow(view: View, batch_size: int) -> Generator[Chunk, None, None]:
    """The view's chunks. Where it goes straight through local files, their strings are UncutStrings."""
    table, root = view.table, view.projection.schema.root
    if any(map(_needs_objects, root.walk())):
        return view.chunks(batch_size)
    # A chunk with large gaps is cut into pieces, which UncutStrings can't be.
    if root.may_have_large_gaps or not is_cheap_in_pieces(table, view.order):
        return view.chunks(batch_size)
    uncut: Any = _UncutTable(table)
    return Fetcher(uncut, view.projection.columns, view.threads).chunks(view.order, batch_size)


def _needs_objects(field: FieldType) -> bool:
    """Whether its own strings are parsed, or go into a container, on their way to Arrow."""
    if isinstance(field, RaggedType):
        return dtypes.is_string(field.spec.dtype)
    return isinstance(field, JsonType) or getattr(field.spec, "dtype", None) in dtypes.BOXES


class _UncutTable:
    """A proxy for a table, whose reads give strings as UncutStrings."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def read(self, starts: Any, stops: Any, columns: Sequence[int], in_a_pass: bool) -> Chunk:
        return _as_chunk(self._table.read_uncut(starts, stops, columns))


def _as_chunk(read: Any) -> Chunk:
    if isinstance(read, Chunk):
        return read
    chunk: Chunk = read.chunk
    for number, (data, bounds, _) in read.strings.items():
        strings = flat_values(chunk.columns[number]).view(UncutStrings)
        strings.stored = data, bounds
        chunk.columns[number] = with_values(chunk.columns[number], strings)
    return chunk


class ArrowConverter:
    """The Arrow schema of a view, and the conversion of its chunks to record batches.

    The columns of a dict or a tuple are its members. Any other element is the one column "value".
    """

    def __init__(self, view: View, for_parquet: bool = False) -> None:
        view.projection.refuse_opaque_fields()
        self._root = root = view.projection.schema.root
        self.categories: dict[str, pa.Array] = {}
        chooser, origins = TypeChooser(partial(_scan, view), for_parquet), origins_of(view)
        element = None
        if root.members:
            members = root.members.items()
            fields = [self._column(chooser, str(k), f, origins.get(k), FieldPlace((k,), 1)) for k, f in members]
            fields = [_with_type(f, own, for_parquet) for f, own in zip(fields, root.members.values(), strict=True)]
            fields = chooser.with_absences(root, fields, FieldPlace())
            if not root.is_dict:
                element = f"namedtuple {type(root.spec).__name__}" if nests.is_namedtuple(root.spec) else "tuple"
        elif root.spec is None and origins:
            fields = [self._column(chooser, name, UNKNOWN, own, FieldPlace()) for name, own in origins.items()]
            fields = list(map(annotations.unmarked, fields))
        else:
            element = "value"
            fields = [_with_type(self._column(chooser, annotations.VALUE, root, None, FieldPlace()), root, for_parquet)]
        self._is_bare = element == "value"
        self.schema = pa.schema(fields, {annotations.ELEMENT: element} if element else None)
        # A column of categories is made as its values first.
        self._targets = [f.with_type(f.type.value_type) if f.name in self.categories else f for f in fields]

    def _column(
        self, chooser: TypeChooser, name: str, field: FieldType, origin: Origin | None, place: FieldPlace
    ) -> pa.Field:
        if origin is None or (hint := annotations.field_from(origin.field)) is None:
            return chooser.field(name, field, None, place)
        hint, place = hint.with_name(name), place._replace(is_exact=origin.is_exact)
        chosen = None
        categories = annotations.array_from(origin.categories)
        if categories is not None and pa.types.is_dictionary(hint.type) and categories.type == hint.type.value_type:
            plain = chooser.field(name, field, hint.with_type(categories.type), place)
            if (categories := chooser.categories(categories, plain.type)) is not None:
                kind = pa.dictionary(hint.type.index_type, plain.type, hint.type.ordered)
                if origin.is_exact or _are_among(categories, kind, field, plain, chooser.scan(place)):
                    self.categories[name], chosen = categories, plain.with_type(kind)
        if chosen is None:
            chosen = chooser.field(name, field, hint, place)
        return annotations.with_marks(chosen, {annotations.HAS_ORIGIN: "true"})

    def record_batch(self, chunk: Chunk) -> pa.RecordBatch:
        root = self._root
        try:
            if self._is_bare:
                arrays = [encode(root, chunk.columns, chunk.size, self._targets[0])]
            else:
                arrays = encode_members(root, chunk.columns, chunk.size, self._targets, None)
            for name, categories in self.categories.items():
                number = self.schema.get_field_index(name)
                arrays[number] = in_categories(arrays[number], categories, self.schema.field(number).type)
        except TypeMismatch as error:
            what = f"Arrow can't hold {nests.field_name(error.path)}, which has {error}."
            advice = "Use select() to leave the field out.", "Name the other fields with --field."
            raise UnsupportedError(Problem(what, *advice)) from None
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def record_batches(self, view: View) -> Generator[pa.RecordBatch, None, None]:
        # pyarrow lets go of the GIL several times for each batch, so batches are as large as one read can make them.
        size = int(_BATCH_BYTES / (view.order.element_bytes + INDEX_BYTES)) if view.table.costs.gathers else 1
        with closing(_chunks_for_arrow(view, max(1, size))) as chunks:
            for chunk in chunks:
                yield from map(self.record_batch, without_large_gaps(self._root, chunk))


def _with_type(column: pa.Field, field: FieldType, for_parquet: bool) -> pa.Field:
    """The column with a note of its field's type. One that came from Arrow goes out as it came, unless to a file."""
    if annotations.mark(column, annotations.HAS_ORIGIN) and not for_parquet:
        return annotations.unmarked(column)
    if field.spec is None and not for_parquet:
        return column
    return annotations.with_type_noted(column, field)


def _are_among(
    categories: pa.Array, kind: pa.DataType, field: FieldType, plain: pa.Field, chunks: Iterator[Chunk]
) -> bool:
    try:
        for chunk in chunks:
            in_categories(encode(field, chunk.columns, chunk.size, plain), categories, kind)
    except TypeMismatch:
        return False
    return True


def _scan(view: View, place: FieldPlace) -> Iterator[Chunk]:
    """All the values at one place, with no other field read."""
    narrow = view.projected(view.projection.select([place.path])) if place.path else view
    with closing(narrow.chunks()) as chunks:
        for chunk in chunks:
            yield values_at(narrow.projection.schema.root, chunk, place)


# DuckDB asks for the stream several times for one query, and choosing the types may have read some fields through.
_CONVERTERS: "weakref.WeakKeyDictionary[View, ArrowConverter]" = weakref.WeakKeyDictionary()


def converter_of(view: View) -> ArrowConverter:
    if (converter := _CONVERTERS.get(view)) is None:
        converter = _CONVERTERS[view] = ArrowConverter(view)
    return converter


def to_table(view: View) -> pa.Table:
    converter = converter_of(view)
    return pa.Table.from_batches(list(converter.record_batches(view)), converter.schema)


def used_categories(view: View, name: str) -> str:
    """Those of a column's categories that its values have, as an Origin holds them."""
    column = view.projected(view.projection.select([(name,)]))
    categories = annotations.array_from(origins_of(column)[name].categories)
    converter = ArrowConverter(column)
    if categories is None or name not in converter.categories:
        return ""
    is_used = np.zeros(len(categories), bool)
    for batch in converter.record_batches(column):
        is_used[batch[name].indices.drop_null().to_numpy()] = True
    return annotations.array_text(categories.filter(pa.array(is_used)))


class _StreamBatches:
    """The iterator behind a C stream, which a consumer may call from any of its threads."""

    def __init__(self, view: View) -> None:
        self._batches = converter_of(view).record_batches(view)
        self._turn = threading.Lock()
        self._failure: str | None = None
        self._only_thread: int | None = None
        self.process = os.getpid()

    def __iter__(self) -> "_StreamBatches":
        return self

    def __next__(self) -> pa.RecordBatch:
        # Checked first, since the thread that held the lock at a fork isn't there to release it.
        if self.process != os.getpid():
            raise RuntimeError("This stream was made before a fork. Make a new one in this process.")
        with self._turn:
            if self._only_thread not in (None, threading.get_ident()):
                raise SnapshotError("Python is exiting, so this stream can't be read to its end.")
            # A generator that has raised just ends, which a second call would take for the end of the rows.
            if self._failure is not None:
                raise SnapshotError(self._failure)
            try:
                return next(self._batches)
            except StopIteration:
                raise
            except BaseException as error:
                self._failure = f"This stream has failed earlier: {error}"
                raise

    def refuse_other_threads(self) -> None:
        """Returns once the call that is under way has ended."""
        self._only_thread = threading.get_ident()
        if self._turn.acquire(timeout=_LONGEST_WAIT_SECONDS):
            self._turn.release()


# Adding to a set and copying it are atomic, so there is no lock that a fork could copy while it is held.
_STREAMS: "set[weakref.ref[_StreamBatches]]" = set()


@atexit.register
def _send_readers_away() -> None:
    """A consumer's thread that is still reading ahead when the interpreter ends would abort the process, or hang it."""
    streams = [own for ref in _STREAMS.copy() if (own := ref()) is not None and own.process == os.getpid()]
    for stream in streams:
        stream.refuse_other_threads()
    if streams:
        # Such a thread needs the GIL a few more times, in pyarrow's code, where nothing tells when it is done.
        del streams, stream
        time.sleep(_SECONDS_TO_LEAVE)


def c_stream(view: View, requested_schema: Any) -> Any:
    batches = _StreamBatches(view)
    _STREAMS.add(weakref.ref(batches, _STREAMS.discard))
    return pa.RecordBatchReader.from_batches(converter_of(view).schema, batches).__arrow_c_stream__(requested_schema)
