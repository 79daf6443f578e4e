"""The Snapshot: a sequence of elements, and the views of it."""

import json
import operator
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, overload

import numpy as np

from snapshot_io._arguments import choice, integer
from snapshot_io._formats.discovery import open_source
from snapshot_io._formats.interface import Info, Source
from snapshot_io._limits import GIB, MIB
from snapshot_io._order.base import Order, Stored, joined, sliced
from snapshot_io._order.permutation import derive_key
from snapshot_io._order.round_robin import RoundRobin
from snapshot_io._order.shuffles import DEFAULT_WINDOW_BYTES, Uniform, part, shuffled
from snapshot_io._profiling.stages import to_user
from snapshot_io._reader.batching import in_batches
from snapshot_io._reader.fetching import Fetcher
from snapshot_io._reader.projection import Projection
from snapshot_io._storage.locate import PathLike, storage_at
from snapshot_io._threads import thread_count
from snapshot_io._values import nests
from snapshot_io._values.columns import Chunk, join_chunks
from snapshot_io._values.containers import position_in


def open(
    path: PathLike,
    *,
    structure: Any = None,
    threads: int | None = None,
    storage_options: dict[str, Any] | None = None,
    cache_dir: "PathLike | None" = None,
    cache_bytes: int = 10 * GIB,
) -> "Snapshot":
    """Open a snapshot of ours or of TensorFlow's, at a path or an fsspec URL.

    `structure` is a nest whose leaves are ignored; it names the components of a snapshot that stores no names.
    With `cache_dir`, what is downloaded from a URL is kept there, up to `cache_bytes`, for all processes to share.
    """
    storage = storage_at(path, storage_options, cache_dir, integer("cache_bytes", cache_bytes, MIB))
    threads = thread_count(threads, storage.parallel_reads)
    source = open_source(storage)
    return Snapshot(Projection.whole(source) if structure is None else Projection.named(source, structure), threads)


def snapshot_of(source: Source, threads: int | None) -> "Snapshot":
    return Snapshot(Projection.whole(source), thread_count(threads, source.storage.parallel_reads))


class Snapshot:
    """An immutable sequence of elements, from `open` or `write`. It can be pickled, forked and shared by threads."""

    def __init__(self, projection: Projection, threads: int, order: Order | None = None) -> None:
        self._projection = projection
        self._source = projection.source
        self._threads = threads
        self._is_whole = order is None
        self._known_order = order

    @property
    def _order(self) -> Order:
        # Found late, because TensorFlow's own files have to be read through for it.
        if self._known_order is None:
            blocks = self._source.blocks()
            stored = Stored(blocks.starts, blocks.raw_bytes)
            self._known_order = RoundRobin(stored, blocks.lanes) if len(blocks.lanes) > 1 else stored
        return self._known_order

    def _in_order(self, order: Order) -> "Snapshot":
        return Snapshot(self._projection, self._threads, order)

    def _with(self, projection: Projection) -> "Snapshot":
        return Snapshot(projection, self._threads, None if self._is_whole else self._order)

    @property
    def spec(self) -> Any:
        """The structure of an element, with a TensorSpec, RaggedSpec or SparseSpec at each leaf."""
        return nests.map_leaves(lambda path, leaf: leaf, self._projection.schema.spec)

    @property
    def info(self) -> Info:
        return self._source.info()

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the dict that was given to the writer."""
        return dict(json.loads(self._source.metadata_json))

    def __len__(self) -> int:
        return self._source.length() if self._known_order is None else self._known_order.length

    def __repr__(self) -> str:
        if self._known_order is None and self._source.stated_length is None:
            return f"<Snapshot {self._source.storage.root!r}: not counted yet, {self._projection.outline.spec!r}>"
        info, spec = self.info, repr(self._projection.outline.spec)
        count = f"{len(self):,}" if self._is_whole else f"a view of {len(self):,} of {info.num_elements:,}"
        return (
            f"<Snapshot {info.path!r}: {count} elements, {info.format}, {info.compression}, "
            f"{format_bytes(info.stored_bytes)}, {spec if len(spec) < 1000 else spec[:1000] + '...'}>"
        )

    def __iter__(self) -> Iterator[Any]:
        return self._elements(to_user(self._chunks()))

    def _elements(self, chunks: Generator[Chunk, None, None]) -> Iterator[Any]:
        with closing(chunks):
            for chunk in chunks:
                yield from self._projection.elements(chunk)

    def _chunks(self, batch_size: int = 1) -> Generator[Chunk, None, None]:
        columns = self._projection.columns
        if self._is_whole and (chunks := self._source.scan(columns, self._threads)) is not None:
            return chunks
        return Fetcher(self._source, columns, self._threads).chunks(self._order, batch_size)

    @overload
    def __getitem__(self, index: slice) -> "Snapshot": ...

    @overload
    def __getitem__(self, index: Any) -> Any: ...

    def __getitem__(self, index: Any) -> Any:
        order = self._known_order or self._order
        if type(index) is not int or not 0 <= index < order.length:
            if isinstance(index, slice):
                return self._in_order(sliced(order, range(order.length)[index]))
            try:
                index = position_in(index, order.length)
            except TypeError:
                advice = "select() picks fields" if isinstance(index, str) else "take() reads several elements"
                raise TypeError(
                    f"An index must be an integer or a slice, not {type(index).__name__}; {advice}"
                ) from None
        projection = self._projection
        return projection.element(self._source.read_one(order.locate_one(index), projection.columns))

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """The elements at `indices`, read together. PyTorch's DataLoader calls this."""
        chunk = self._gather(indices)
        return [] if chunk is None else list(self._projection.elements(chunk))

    def take(self, indices: Iterable[int]) -> Any:
        """One batch of the elements at `indices`, in that order."""
        chunk = self._gather(indices)
        return self._projection.empty_batch() if chunk is None else self._projection.batch(chunk)

    def _gather(self, indices: Iterable[int]) -> Chunk | None:
        if not isinstance(indices, Iterable):
            raise TypeError(f"take() needs a sequence of indices, not {indices!r}. For the first n elements use [:n]")
        positions = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
        length = self._order.length
        if positions.shape == (0,):
            return None
        if positions.dtype == object and positions.ndim == 1:
            positions = np.array([position_in(index, length) for index in positions])
        if positions.ndim != 1 or positions.dtype.kind not in "iu":
            raise TypeError(f"indices must be a flat sequence of integers, not {positions.dtype} in {positions.shape}")
        position_in(positions.min(), length), position_in(positions.max(), length)
        located = self._order.locate(positions.astype(np.int64) % length)
        return Fetcher(self._source, self._projection.columns, self._threads).gather(located)

    def batches(self, size: int, drop_remainder: bool = False) -> Iterator[Any]:
        """Batches of `size` elements. The last is smaller, or with `drop_remainder` is left out."""
        size = integer("size", size, 1)
        return self._batches(
            to_user(in_batches(self._chunks(size), size, self._projection.schema.columns, drop_remainder))
        )

    def _batches(self, chunks: Generator[Chunk, None, None]) -> Iterator[Any]:
        with closing(chunks):
            for chunk in chunks:
                yield self._projection.batch(chunk)

    def to_numpy(self) -> Any:
        """One batch of all the elements."""
        chunks = list(self._chunks())
        return self._projection.batch(join_chunks(chunks)) if chunks else self._projection.empty_batch()

    def select(self, *fields: str | int | tuple[str | int, ...]) -> "Snapshot":
        """A view with only these fields: dict keys, tuple positions, or tuples of them that lead to nested ones."""
        if not fields:
            raise ValueError("select() needs at least one field")
        paths = [field if isinstance(field, tuple) else (field,) for field in fields]
        try:
            paths = [tuple(key if isinstance(key, str) else operator.index(key) for key in path) for path in paths]
        except TypeError:
            raise TypeError(
                f"Give each field as an argument of its own, such as select('a', 'b'), not {fields}"
            ) from None
        return self._with(self._projection.select(paths))

    def shuffle(self, seed: int, *, uniform: bool = False, window_bytes: int = DEFAULT_WINDOW_BYTES) -> "Snapshot":
        """A view in an order that depends only on the arguments and the snapshot, in every release.

        Blocks are shuffled, and elements are mixed within windows of `window_bytes`. With `uniform` any element may
        follow any other, and reading is slower.
        """
        key, window_bytes = derive_key(integer("seed", seed)), integer("window_bytes", window_bytes, 1)
        return self._in_order(Uniform(self._order, key) if uniform else shuffled(self._order, key, window_bytes))

    def shard(self, index: int, count: int, *, remainder: str = "spread") -> "Snapshot":
        """Part `index` of `count`. Their lengths differ by at most one, or not at all with "drop" or "pad"."""
        count = integer("count", count, 1)
        index = integer("index", index, 0, count - 1)
        remainder = choice("remainder", remainder, ("spread", "drop", "pad"))
        order = self._order
        size, extra = divmod(order.length, count)
        start = index * size + min(index, extra)
        own = part(order, start, start + size + (index < extra and remainder != "drop"))
        if remainder == "pad" and 0 < extra <= index:
            # A part that is one short repeats an element that it reads anyway, if it has any.
            repeated = sliced(own, range(1)) if size else sliced(order, range(index % extra, index % extra + 1))
            own = joined([own, repeated])
        return self._in_order(own)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
