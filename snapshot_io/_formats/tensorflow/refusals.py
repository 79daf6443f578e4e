"""What TensorFlow's files can't hold, and what to do about it."""

from snapshot_io._errors import Problem, UnsupportedError
from snapshot_io._formats.tensorflow.field_specs import ValueSpec
from snapshot_io._formats.tensorflow.ragged_lists import lists_and_item
from snapshot_io._limits import MAX_RANK
from snapshot_io._types import dtypes, nests
from snapshot_io._types.field_type import FieldType
from snapshot_io._types.kinds.json import JsonType
from snapshot_io._types.kinds.none import NoneType, UnknownType
from snapshot_io._types.kinds.nullable import NullableType
from snapshot_io._types.kinds.record import RecordType
from snapshot_io._types.kinds.tensor import TensorType
from snapshot_io._types.schema import Schema

# Protobuf parsers stop at 100 levels of messages, and a level of dicts takes three.
_MAX_DEPTH = 30


def beyond_tensorflow(what: str, remedy: str, command_remedy: str = "") -> UnsupportedError:
    return UnsupportedError(
        Problem(what, f'{remedy}, or use format="columnar".', f"{command_remedy or remedy}, or use --format columnar.")
    )


def refuse_what_tensorflow_lacks(schema: Schema) -> None:
    if not schema.fields:
        raise beyond_tensorflow("TensorFlow can't hold elements with no tensor in them.", "Add a field")
    for path, field in zip(schema.paths, schema.types, strict=True):
        if (lack := _lack(field)) is not None:
            what, remedy = lack
            command_remedy = "Name the other fields with `convert --field`" if path else ""
            raise beyond_tensorflow(
                f"TensorFlow has no {what}, as in {nests.field_name(path)}.", remedy, command_remedy
            )
        if len(path) > _MAX_DEPTH:
            raise beyond_tensorflow(f"TensorFlow can't load a structure nested over {_MAX_DEPTH} deep.", "Flatten it")
        if _axes_of_lists(field) > MAX_RANK:
            what = f"As a ragged tensor, {nests.field_name(path)} would be over the limit of {MAX_RANK} axes."
            raise beyond_tensorflow(what, "Flatten it")


def _lack(field: FieldType) -> tuple[str, str] | None:
    """What TensorFlow would need for a field, if anything, and the remedy."""
    lists, item = lists_and_item(field)
    if isinstance(item, UnknownType):
        return None
    if isinstance(item, NullableType | NoneType):
        return "missing values (None, or a key that is absent)", "Fill the gaps"
    if isinstance(item, RecordType):
        return "lists of dicts or tuples", "Make a list for each of their fields"
    if isinstance(item, JsonType):
        return "JSON values", "Store them as text with json.dumps"
    if not isinstance(item.spec, ValueSpec):
        return f"type like {item}", "Leave the field out"
    dtype = item.spec.dtype
    if dtype in dtypes.BOXES:
        return dtypes.name_of(dtype), "Convert it to text"
    if dtype.kind in "mM":
        return dtypes.name_of(dtype), "Cast it to int64"
    if not lists:
        return None
    if not isinstance(item, TensorType):
        return f"lists of {item.kind} tensors", "Join each list into one tensor"
    if dtypes.is_ml_dtype(dtype) and dtype.itemsize == 1:
        return f"ragged tensors of {dtypes.name_of(dtype)}", "Cast it to a wider dtype"
    if item.spec.shape is None:
        return "lists whose items differ in their number of axes", "Give them all the same number"
    return None


def _axes_of_lists(field: FieldType) -> int:
    lists, item = lists_and_item(field)
    return len(lists) + len(getattr(item.spec, "shape", ())) if lists else 0
