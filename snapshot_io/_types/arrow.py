"""What is needed of Arrow's arrays in both directions. Only call this with such an array, since it imports pyarrow."""

from typing import Any

import numpy as np

# A mark in a field's metadata says what its values were in a snapshot, where the Arrow type doesn't.
MARK_KEY = b"snapshot_io"
JSON = "json"  # The texts are those of JSON values.
NAT = "NaT"  # A null is NaT, not None.
TUPLE = "tuple"  # The struct is a tuple. A namedtuple's name follows.


def mark_of(field: Any) -> str:
    mark: bytes = (field.metadata or {}).get(MARK_KEY, b"")
    return mark.decode(errors="replace")


def combined(chunked: Any) -> Any:
    """A chunked array as one array."""
    import pyarrow as pa

    if chunked.num_chunks == 1:
        return chunked.chunk(0)
    if not chunked.num_chunks:
        return pa.nulls(0, chunked.type)  # Arrow's own way fails for a type with an extension inside.
    if (wide := _with_wide_indices(chunked.type)) != chunked.type:
        chunked = chunked.cast(wide)
    # The offsets of the others end at 2 GiB.
    large = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
    is_small = not isinstance(chunked.type, pa.BaseExtensionType) and chunked.type in large
    return (chunked.cast(large[chunked.type]) if is_small else chunked).combine_chunks()


def _with_wide_indices(kind: Any) -> Any:
    """The dictionaries of several chunks may together have more values than the indices of each can count."""
    import pyarrow as pa

    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if isinstance(kind, pa.BaseExtensionType) or not kind.num_fields:
        return kind
    members = [kind.field(n).with_type(_with_wide_indices(kind.field(n).type)) for n in range(kind.num_fields)]
    if pa.types.is_struct(kind):
        return pa.struct(members)
    if pa.types.is_map(kind):
        return pa.map_(*members[0].type, keys_sorted=kind.keys_sorted)
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(members[0], getattr(kind, "list_size", -1))
    return pa.large_list(members[0]) if pa.types.is_large_list(kind) else kind


def without_nulls(array: Any) -> Any:
    import pyarrow as pa

    try:
        return array.drop_null()
    except pa.ArrowNotImplementedError:
        # Arrow can't filter views of strings or run-end encodings, at any depth.
        edges = np.flatnonzero(np.diff(np.asarray(array.is_valid()), prepend=False, append=False)).reshape(-1, 2)
        return pa.concat_arrays([array[start:stop] for start, stop in edges.tolist()] or [array[:0]])


def decoded(array: Any) -> Any:
    """An array or a chunked array without its dictionary or run-end encoding, behind which `null_count` can't see."""
    import pyarrow as pa

    if not (pa.types.is_dictionary(array.type) or pa.types.is_run_end_encoded(array.type)):
        return array
    if isinstance(array, pa.ChunkedArray):
        chunks = [decoded(chunk) for chunk in array.chunks]
        return pa.chunked_array(chunks, chunks[0].type if chunks else array.type.value_type)
    if pa.types.is_dictionary(array.type):
        values, indices = decoded(array.dictionary), array.indices
    else:
        # Arrow's own decoding has no kernel for many types of values.
        rows = np.arange(array.offset, array.offset + len(array))
        values, indices = decoded(array.values), np.searchsorted(np.asarray(array.run_ends), rows, "right")
    # Arrow can't take from views of strings, which polars' categories are.
    plain = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(values.type))
    return (values if plain is None else values.cast(plain)).take(indices)


def lengths_and_items(array: Any) -> tuple[Any, Any]:
    """Of lists or maps, none of which is null."""
    import pyarrow as pa

    if pa.types.is_map(array.type):
        offsets = np.asarray(array.offsets) if len(array) else np.zeros(1, int)
        return np.diff(offsets).astype(np.int64), array.values[offsets[0] : offsets[-1]]
    if pa.types.is_fixed_size_list(array.type):
        return np.full(len(array), array.type.list_size, np.int64), array.flatten()
    return np.asarray(array.value_lengths()).astype(np.int64), array.flatten()


def has_nulls(array: Any) -> bool:
    """Whether any value is null, at any depth."""
    import pyarrow as pa

    array = decoded(array)
    if array.null_count:
        return True
    if isinstance(array, pa.ChunkedArray):
        return any(map(has_nulls, array.chunks))
    if isinstance(array, pa.ExtensionArray):
        return has_nulls(array.storage)
    if isinstance(array, pa.StructArray):
        return any(map(has_nulls, array.flatten()))
    if isinstance(array, pa.MapArray):
        return bool(len(array)) and has_nulls(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()])
    return hasattr(array, "flatten") and has_nulls(array.flatten())
