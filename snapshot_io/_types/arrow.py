"""Finding the nulls in Arrow's arrays. Only call this with such an array, since it imports pyarrow."""

from typing import Any


def decoded(array: Any) -> Any:
    """An array or a chunked array without its dictionary or run-end encoding, behind which `null_count` can't see."""
    import pyarrow as pa

    if not (pa.types.is_dictionary(array.type) or pa.types.is_run_end_encoded(array.type)):
        return array
    if isinstance(array, pa.ChunkedArray):
        chunks = [decoded(chunk) for chunk in array.chunks]
        return pa.chunked_array(chunks, chunks[0].type if chunks else array.type.value_type)
    if pa.types.is_dictionary(array.type):
        return decoded(array.dictionary_decode())
    from pyarrow.compute import run_end_decode

    return decoded(run_end_decode(array))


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
