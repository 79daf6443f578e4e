"""Snapshot, the public face of a view, with `open` and the checks on indices and masks."""

import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, overload

import numpy as np

from snapshot_io._base.arguments import choice, flag, integer, numbers
from snapshot_io._base.limits import GIB, MIB
from snapshot_io._base.threads import thread_count
from snapshot_io._columns import nests
from snapshot_io._columns.containers import is_bool, position_in
from snapshot_io._columns.dtypes import Array
from snapshot_io._columns.libraries import need_pyarrow
from snapshot_io._formats.registry import open_table
from snapshot_io._formats.table import Info
from snapshot_io._ingest.collation import with_originals
from snapshot_io._order.base import Order, sliced
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.selection import Indexed, indexed, masked
from snapshot_io._order.shuffle import DEFAULT_WINDOW_BYTES, Uniform, shard_of, shuffled
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._views.composed import ComposedTable
from snapshot_io._views.projection import Projection
from snapshot_io._views.view import Arrange, Lineage, View, path_of

_LONGEST_SPEC_SHOWN = 1000
_LONGEST_ROW = 2**31 - 1  # Positions are int32.
_MOST_STEPS = 2**48
_FRACTIONS_TOLERANCE = 1e-6
Field = str | int | tuple[str | int, ...]


def open(
    path: PathLike,
    revision: int | str | None = None,
    *,
    structure: Any = None,
    threads: int | None = None,
    storage_options: dict[str, Any] | None = None,
    cache_dir: "PathLike | None" = None,
    cache_bytes: int = 10 * GIB,
) -> "Snapshot":
    """Open a snapshot that this library or TensorFlow wrote. Its format and compression are found from the files.

    Args:
        path: The snapshot's folder, or an fsspec URL such as "s3://bucket/train.snap".
        revision: The number or the tag of a revision. The default is the latest.
        structure: Names for the components of a TensorFlow snapshot that stores none, as a nest whose leaves are
            ignored, such as `{"image": 0, "label": 0}`. A dict's keys are matched in sorted order.
        threads: How many threads read ahead. The default is the number of cores, at most 8, and 8 for a URL.
        storage_options: Arguments for the URL's file system, such as `{"anon": True}`.
        cache_dir: A local folder in which all processes share what they download from a URL.
        cache_bytes: The most that `cache_dir` holds.

    Raises:
        SnapshotNotFoundError: There is no snapshot at the path, or it has no such revision.
        IncompleteSnapshotError: Its write never finished, or files are missing.
        CorruptSnapshotError: Its metadata is damaged.
        UnsupportedError: A later release wrote it, or `revision` was given for TensorFlow's format.
        SpecError: `structure` has the wrong number of leaves.

    Example:
        >>> _ = sio.write("a.snap", [{"id": 1}, {"id": 2}])
        >>> len(sio.open("a.snap"))
        2
    """
    storage = storage_at(path, storage_options, cache_dir, integer("cache_bytes", cache_bytes, MIB))
    threads = thread_count(threads, storage.parallel_reads)
    table = open_table(storage, revision)
    projection = Projection(table) if structure is None else Projection.named(table, structure)
    return Snapshot(View(projection, threads))


def view_of(snapshot: "Snapshot") -> View:
    """For the layers above this one."""
    return snapshot._view  # noqa: SLF001


class Snapshot:
    """An immutable sequence of elements, from `open` or `write`. It can be pickled, forked and shared by threads.

    Slices, indices, masks and methods such as `select`, `shuffle` and `split` give views, which are Snapshots too.
    Any read raises CorruptSnapshotError or IncompleteSnapshotError if the bytes that it needs are damaged or missing.

    Example:
        >>> snap = sio.write("a.snap", ({"id": i} for i in range(10)))
        >>> [int(element["id"]) for element in snap[::4]]
        [0, 4, 8]
    """

    def __init__(self, view: View) -> None:
        self._view = view

    def _arranged(self, arrange: Arrange, is_shuffle: bool, may_repeat: bool = False) -> "Snapshot":
        order = self._view.order
        step = Lineage(((order, arrange),) if is_shuffle else (), may_repeat=may_repeat)
        return Snapshot(self._view.in_order(arrange(order), step))

    @property
    def spec(self) -> Any:
        """The structure of an element, with a spec such as a TensorSpec at each leaf."""
        return nests.map_leaves(lambda path, leaf: leaf, self._view.projection.schema.spec)

    @property
    def info(self) -> Info:
        """The format, size and other facts of the stored snapshot, or of all those that a view draws on."""
        return self._view.table.info()

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the dict that was given to the writer."""
        view = self._view
        return view.metadata() if view.projection.renames else dict(json.loads(view.table.metadata_json))

    def __len__(self) -> int:
        return self._view.length()

    def __repr__(self) -> str:
        """Grain compares this with what a checkpoint saved, so it has no path and doesn't change once it is known."""
        view, table = self._view, self._view.table
        spec = repr(view.projection.outline.spec)
        if len(spec) >= _LONGEST_SPEC_SHOWN:
            spec = spec[:_LONGEST_SPEC_SHOWN] + "..."
        if isinstance(table, ComposedTable):
            what = table.kind if table.kind == "windows" else f"elements from a {table.kind}"
            return f"<Snapshot {view.fingerprint}: {len(self):,} {what}, {spec}>"
        if view.is_as_written and table.stated_length is None:
            return f"<Snapshot {view.fingerprint}: tensorflow, with no stored count, {spec}>"
        info = self.info
        count = f"{len(self):,}" if view.is_as_written else f"a view of {len(self):,} of {info.num_elements:,}"
        size = format_bytes(info.stored_bytes)
        return f"<Snapshot {view.fingerprint}: {count} elements, {info.format}, {info.compression}, {size}, {spec}>"

    def _repr_html_(self) -> str:
        """Notebooks call this to show the fields and the first elements."""
        from snapshot_io._display.notebook import html_of

        return html_of(self._view)

    def __iter__(self) -> Iterator[Any]:
        return self._view.elements()

    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> "Snapshot": ...

    @overload
    def __getitem__(self, index: Any) -> Any: ...

    def __getitem__(self, index: Any) -> Any:
        """The element at an index, or a view: for a slice, a list or array of indices, or a mask of bools.

        Raises IndexError if there is no such element, or if a mask has another length.
        """
        # This is the path of every random read, so it makes as few calls as it can.
        view = self._view
        order = view.known_order or view.order
        if type(index) is not int or not 0 <= index < order.length:
            if _picks_several(index):
                order = _picked(order, index)
                return Snapshot(view.in_order(order, Lineage(may_repeat=isinstance(order, Indexed))))
            index = _checked_index(index, order.length)
        projection = view.projection
        return projection.element(view.table.read_one(order.locate_one(index), projection.columns))

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """The elements at `indices`, read together. PyTorch's DataLoader calls this."""
        view = self._view
        positions = _checked_indices(indices, view.order.length)
        elements = list(view.projection.elements(view.gather(positions))) if len(positions) else []
        return with_originals(view.projection.schema, elements)

    def _getitems(self, indices: Iterable[int]) -> list[Any]:
        """The same under the name that Grain looks for."""
        return list(self.__getitems__(indices))

    def take(self, indices: Iterable[int]) -> Any:
        """Read some elements as one batch.

        Args:
            indices: Their positions, in the order wanted. They may repeat, and negative ones count from the end.

        Raises:
            IndexError: An index is out of range.
            TypeError: `indices` is not a flat sequence of integers.

        Example:
            >>> sio.write("a.snap", range(10, 20)).take([3, -1, 3])
            array([13, 19, 13])
        """
        view = self._view
        positions = _checked_indices(indices, view.order.length)
        return view.projection.batch(view.gather(positions)) if len(positions) else view.projection.empty_batch()

    def batches(self, size: int, drop_remainder: bool = False) -> Iterator[Any]:
        """Iterate in batches, which is the fastest way to read.

        A batch has the structure of an element. A field of one shape is an array with a leading axis, and any other
        is a container, such as a VarLen, that has `len`, `[i]`, `to_list()` and `to_padded(fill)`.

        Args:
            size: The number of elements in a batch.
            drop_remainder: Whether to leave out a last batch that would be smaller.

        Raises:
            ValueError: `size` is less than 1.

        Example:
            >>> list(sio.write("a.snap", range(5)).batches(3))
            [array([0, 1, 2]), array([3, 4])]
        """
        return self._view.batches(integer("size", size, 1), drop_remainder)

    def to_numpy(self) -> Any:
        """Read all the elements as one batch, which has to fit in memory.

        Example:
            >>> sio.write("a.snap", [{"id": 1}, {"id": 2}]).to_numpy()
            {'id': array([1, 2])}
        """
        return self._view.one_batch()

    def to_arrow(self) -> Any:
        """Read all the elements as a `pyarrow.Table`, which has to fit in memory.

        Each key of a dict, or member of a tuple, is a column, and any other element is the one column "value". A
        column that came from Arrow has the type that it came with. An array is nested lists, a level for each axis.

        Raises:
            ImportError: pyarrow is not installed. The `arrow` extra has it.
            UnsupportedError: Arrow can't hold a value, such as text with a lone surrogate.

        Example:
            >>> sio.write("a.snap", [{"id": 1}, {"id": 2}]).to_arrow().to_pydict()  # doctest: +SKIP
            {'id': [1, 2]}
        """
        need_pyarrow("to_arrow()")
        from snapshot_io._views.arrow import to_table

        return to_table(self._view)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """The rows of `to_arrow` as a new stream in bounded memory, for pyarrow, polars, DuckDB and others."""
        need_pyarrow("Reading a snapshot as an Arrow stream")
        from snapshot_io._views.arrow import c_stream

        return c_stream(self._view, requested_schema)

    def select(self, *fields: Field) -> "Snapshot":
        """A view with only some fields, in the same structure. In the columnar format the others aren't read.

        Args:
            fields: Dict keys, positions in a tuple, or tuples of those that lead to a nested field.

        Raises:
            ValueError: There is no such field.

        Example:
            >>> snap = sio.write("a.snap", [{"text": "hi", "meta": {"lang": "en", "id": 7}}])
            >>> snap.select("text", ("meta", "lang"))[0]
            {'text': 'hi', 'meta': {'lang': 'en'}}
        """
        if not fields:
            raise ValueError("select() needs at least one field")
        try:
            paths = list(map(path_of, fields))
        except TypeError:
            raise TypeError(
                f"Give each field as an argument of its own, such as select('a', 'b'), not {fields}"
            ) from None
        return Snapshot(self._view.projected(self._view.projection.select(paths)))

    def rename(self, names: Mapping[Any, str]) -> "Snapshot":
        """A view in which some fields have other names. Their class names follow them.

        Args:
            names: From each field, as in `select`, to its new key. A nested field stays where it is.

        Raises:
            ValueError: There is no such field, it is no key of a dict, or two fields would have the same name.

        Example:
            >>> sio.write("a.snap", [{"txt": "hi", "id": 7}]).rename({"txt": "text"})[0]["text"]
            'hi'
        """
        try:
            if not isinstance(names, Mapping) or not all(isinstance(name, str) for name in names.values()):
                raise TypeError
            paths = {path_of(field): str(name) for field, name in names.items()}
        except TypeError:
            raise TypeError(
                f"rename() needs a dict from fields to new names, such as {{'a': 'b'}}, not {names!r}"
            ) from None
        return Snapshot(self._view.projected(self._view.projection.renamed(paths)))

    def shuffle(
        self,
        seed: int,
        *,
        uniform: bool = False,
        window_bytes: int = DEFAULT_WINDOW_BYTES,
        segment_bytes: int | None = None,
    ) -> "Snapshot":
        """A view in an order that depends only on the arguments and the snapshot, and is the same in every release.

        Args:
            seed: Any integer. Use another for each epoch.
            uniform: Whether any element may follow any other. That reads each element at random, which is slower.
                Otherwise runs of neighbours are shuffled, and their elements are mixed within windows.
            window_bytes: The size of those windows. A read holds about four times as much in memory.
            segment_bytes: The size of those runs: by default 96 KiB, and at most a 32nd of a window. Longer ones take
                fewer requests, and mix sorted data less. In TensorFlow's format and version 1001 they follow blocks.

        Raises:
            TypeError: `seed` is not an integer.

        Example:
            >>> shuffled = sio.write("a.snap", range(5)).shuffle(seed=0)
            >>> sorted(shuffled.to_numpy().tolist())
            [0, 1, 2, 3, 4]
        """
        key = derive_key(integer("seed", seed))
        window_bytes = integer("window_bytes", window_bytes, 1)
        segment_bytes = None if segment_bytes is None else integer("segment_bytes", segment_bytes, 1)
        in_windows = partial(shuffled, key=key, window_bytes=window_bytes, segment_bytes=segment_bytes)
        return self._arranged(partial(Uniform, key=key) if uniform else in_windows, is_shuffle=True)

    def shard(self, index: int, count: int, *, remainder: str = "spread") -> "Snapshot":
        """A view of one of `count` parts, which together hold every element once.

        Args:
            index: Which part, from 0 to `count - 1`.
            count: The number of parts.
            remainder: What to do if the parts can't be equally long. With "spread" their lengths differ by one,
                "drop" leaves elements out, and "pad" repeats some.

        Raises:
            ValueError: `index` is out of range, or `remainder` is none of the three.

        Example:
            >>> sio.write("a.snap", range(5)).shard(1, 2).to_numpy()
            array([3, 4])
        """
        count = integer("count", count, 1)
        index = integer("index", index, 0, count - 1)
        remainder = choice("remainder", remainder, ("spread", "drop", "pad"))
        arrange = partial(shard_of, index=index, count=count, remainder=remainder)
        # A shard of a windowed shuffle is mixed again.
        return self._arranged(arrange, is_shuffle=self._view.order.mixing is not None, may_repeat=remainder == "pad")

    def split(self, fractions: Iterable[float], *, key: Field | None = None, seed: int = 0) -> list["Snapshot"]:
        """A view for each fraction. Each element is in one of them, and stays there through every revision.

        A hash decides, so the sizes are close to the fractions but not exact. The elements keep their order, and all
        the copies of a repeated one are in the same part. A part can be split again. Windows are split as the
        elements that they come from.

        Args:
            fractions: The share of each view. They add up to 1.
            key: A field, as in `select`, whose value is hashed, so that equal values end up together. By default the
                element's position is hashed, as it would be if none had been deleted.
            seed: Any integer. Another gives an unrelated split.

        Raises:
            ValueError: A fraction is negative, they don't add up to 1, `key` is not a single field, or the parts would
                share data, as the rows of a pack with copies would, or windows that have been rearranged.

        Example:
            >>> snap = sio.write("a.snap", ({"user": i % 100} for i in range(1000)))
            >>> train, test = snap.split([0.9, 0.1], key="user")
            >>> len(train), len(test)
            (870, 130)
        """
        from snapshot_io._views.split import split

        shares = numbers("fractions", fractions)
        if min(shares, default=0) < 0 or abs(sum(shares) - 1) > _FRACTIONS_TOLERANCE:
            raise ValueError(f"fractions must be between 0 and 1 and add up to 1, as [0.9, 0.1] do, not {shares}")
        return list(map(Snapshot, split(self._view, shares, key, integer("seed", seed))))

    def lengths(self, field: Field) -> Array:
        """The length of each element's value in one field, as an array of int64. None and an absent key count as 0.

        In the columnar format the values aren't read, unless they are text, whose length is that in characters.

        Args:
            field: A field, as in `select`, that holds arrays, lists, bytes or text.

        Raises:
            SpecError: The field's values have no length.
            ValueError: There is no such field.

        Example:
            >>> sio.write("a.snap", [{"ids": [1, 2, 3]}, {"ids": [4]}]).lengths("ids")
            array([3, 1])
        """
        from snapshot_io._views.sequences import lengths_of

        return lengths_of(self._view, field)

    def pack(
        self,
        field: Field | list[Any],
        length: int,
        *,
        whole: bool = False,
        fill: Any = 0,
        too_long: str = "error",
    ) -> "Snapshot":
        """A view in which the sequences of some fields fill rows of one length, as language models are trained.

        An element is a dict of those fields, `segment_ids` and `positions`. The segment ids number the sequences in a
        row from 1, and are 0 for padding. The positions count from 0 within each segment.

        Args:
            field: A field, as in `select`, that holds a sequence of numbers, such as token ids. Or a list of such
                fields that are equally long in each element, such as ids and labels.
            length: The number of items in a row.
            whole: Whether to keep each sequence in one piece, and pad the rows. Otherwise sequences run on end to
                end, and only the last row is padded.
            fill: The value of the padding, or a dict with one for each field.
            too_long: With `whole`, what to do with a sequence that is longer than a row: raise an "error", "cut" off
                its end, or "split" it into full rows and a rest.

        Raises:
            SpecError: A field doesn't hold sequences of numbers, or a source of a concat or a mix lacks it.
            ValueError: There is no such field, its dtype can't hold `fill`, the fields' lengths differ, or with
                `whole` a sequence is too long.

        Example:
            >>> rows = sio.write("a.snap", [{"ids": [1, 2, 3]}, {"ids": [4, 5, 6, 7]}]).pack("ids", 4).to_numpy()
            >>> rows["ids"].tolist(), rows["segment_ids"].tolist()
            ([[1, 2, 3, 4], [5, 6, 7, 0]], [[1, 1, 1, 2], [1, 1, 1, 0]])
        """
        from snapshot_io._views.lineage import refuse_sources_without
        from snapshot_io._views.pack import EndToEndTable, Sequences, WholeTable

        length = integer("length", length, 1, _LONGEST_ROW)
        too_long = choice("too_long", too_long, ("error", "cut", "split"))
        if not flag("whole", whole) and too_long == "cut":
            raise ValueError("too_long='cut' needs whole=True. Without that, a long sequence goes on in the next row")
        has = self._view.projection.has
        if isinstance(field, tuple) and all(has((key,)) for key in path_of(field)) and not has(field):
            raise ValueError(f"A tuple names one nested field. For several fields pass a list: {list(field)}")
        sequences = Sequences(self._view, field if isinstance(field, list) else [field])
        refuse_sources_without(self._view, sequences.fields, "pack")
        table = WholeTable(sequences, length, fill, too_long) if whole else EndToEndTable(sequences, length, fill)
        return Snapshot(View(Projection(table), self._view.threads))

    def windows(self, length: int, *fields: Field, step: int = 1) -> "Snapshot":
        """A view of every run of `length` steps in each element, such as the clips of a recording.

        A window has those steps of `fields`, the element's other fields as they are, and the number of its first step
        under `start`. An element that is too short gives none. The columnar format reads only a window's own part.

        Args:
            length: The number of steps in a window.
            fields: Fields, as in `select`, that hold equally long arrays or lists. A dict stands for all its fields.
            step: The distance from one window's start to that of the next.

        Raises:
            SpecError: The elements aren't dicts, a field has no steps, or a source of a concat or a mix lacks it.
            ValueError: There is no such field, the fields' lengths differ, or the elements have a key `start`.

        Example:
            >>> clips = sio.write("a.snap", [{"x": [1, 2, 3, 4, 5]}, {"x": [6]}]).windows(3, "x", step=2).to_numpy()
            >>> clips["x"].tolist(), clips["start"].tolist()
            ([[1, 2, 3], [3, 4, 5]], [0, 2])
        """
        from snapshot_io._views.lineage import refuse_sources_without
        from snapshot_io._views.windows import WindowTable, fields_to_cut

        length, step = integer("length", length, 1, _MOST_STEPS), integer("step", step, 1, _MOST_STEPS)
        if not fields:
            raise ValueError("windows() needs at least one field to cut, as in windows(16, 'action')")
        if not all(isinstance(field, str | tuple) for field in fields):
            raise TypeError(
                "Give each field as an argument of its own, and step by its name, as in "
                f"windows(16, 'a', 'b', step=4), not {fields}"
            )
        cut = fields_to_cut(self._view, fields)
        refuse_sources_without(self._view, cut, "windows")
        return Snapshot(View(Projection(WindowTable(self._view, cut, length, step)), self._view.threads))


class _MaskLengthError(IndexError, ValueError):
    """The error for a mask of the wrong length: a wrong index, as in numpy, and also a wrong argument."""


def _picks_several(index: Any) -> bool:
    if is_bool(index):
        return bool(getattr(index, "ndim", 0))
    try:
        # This goes first because PyTorch lets a tensor of one value stand for an integer, whatever its shape.
        operator.index(index)
    except TypeError:
        if isinstance(index, slice | Sequence):
            return not isinstance(index, str | bytes | bytearray | tuple)
        return hasattr(index, "__array__") and np.ndim(index) > 0
    return False


def _picked(order: Order, index: Any) -> Order:
    """The order for a slice, a sequence of indices or a mask."""
    if isinstance(index, slice):
        if _has_bools([index.start, index.stop, index.step]):
            raise TypeError(f"The bounds of a slice must be integers, and a bool is none: {index}")
        return sliced(order, range(order.length)[index])
    if isinstance(index, range) and (
        not index or 0 <= min(index[0], index[-1]) <= max(index[0], index[-1]) < order.length
    ):
        return sliced(order, index)
    if np.ma.is_masked(index):
        raise TypeError("The indices or the mask have gaps. Say what those mean first, as in mask.filled(False)")
    values = np.asarray(index)
    items = index if isinstance(index, Sequence) else values if values.dtype == object else ()
    if values.ndim == 1 and values.dtype != bool and _has_bools(items):
        # Otherwise True would pass for the index 1.
        if other := next((type(item).__name__ for item in items if not is_bool(item)), None):
            raise TypeError(f"A mask may hold only True and False, but this also has values of type {other}")
        values = values.astype(bool)
    if values.dtype != bool:
        return indexed(order, _checked_indices(values, order.length))
    if values.shape != (order.length,):
        raise _MaskLengthError(
            f"A mask needs one value for each of the {order.length} elements, but its shape is {values.shape}"
        )
    return masked(order, values)


def _has_bools(items: Iterable[Any]) -> bool:
    # A long list has few types. Only where those are arrays do their dtypes have to be looked at.
    kinds = {kind for kind in set(map(type, items)) if kind is not int and not issubclass(kind, np.integer)}
    return bool(kinds) and any(map(is_bool, items))


def _checked_index(index: Any, length: int) -> int:
    try:
        return position_in(index, length)
    except TypeError:
        if is_bool(index):
            raise
        advice = "select() picks fields" if isinstance(index, str) else "several indices go in a list"
        raise TypeError(
            f"An index must be an integer, a slice, a list of integers or a mask, not {type(index).__name__}; {advice}"
        ) from None


def _checked_indices(indices: Iterable[int], length: int) -> Array:
    if not isinstance(indices, Iterable):
        raise TypeError(f"take() needs a sequence of indices, not {indices!r}. For the first n elements use [:n]")
    items = indices if hasattr(indices, "__array__") else list(indices)
    if is_bool(items) or (isinstance(items, list) and _has_bools(items)):
        raise TypeError("indices must be integers, and a bool is none. For a mask, use snap[mask].to_numpy()")
    positions = np.asarray(items)
    if positions.shape == (0,):
        return np.empty(0, np.int64)
    if positions.dtype == object and positions.ndim == 1:
        positions = np.array([position_in(index, length) for index in positions])
    if positions.ndim != 1 or positions.dtype.kind not in "iu":
        raise TypeError(f"indices must be a flat sequence of integers, not {positions.dtype} in {positions.shape}")
    for extreme in (positions.min(), positions.max()):
        position_in(extreme, length)  # Raises if it is out of range.
    return positions.astype(np.int64) % length


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
