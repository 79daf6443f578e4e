"""The file dataset_spec.pb, which is an element's structure as TensorFlow stores it."""

from typing import Any, TypeAlias

from snapshot_io._base.errors import Malformed, TypeMismatch
from snapshot_io._codecs import wire
from snapshot_io._columns import dtypes, nests
from snapshot_io._columns.columns import Shape, TensorSpec
from snapshot_io._proto.structure_pb2 import StructuredValue
from snapshot_io._proto.tensor_pb2 import TensorShapeProto
from snapshot_io._schema.kinds.empty import OpaqueSpec
from snapshot_io._schema.kinds.ragged import RaggedSpec
from snapshot_io._schema.kinds.sparse import SparseSpec
from snapshot_io._schema.schema import Schema

ValueSpec: TypeAlias = TensorSpec | RaggedSpec | SparseSpec
LeafSpec: TypeAlias = ValueSpec | OpaqueSpec
_SPARSE, _RAGGED, _DATASET, _REGISTERED = 1, 3, 5, 12
_NONE_SPEC = "tf.NoneTensorSpec"


def opaque(code: int) -> OpaqueSpec:
    return OpaqueSpec("variant tensor" if code == dtypes.VARIANT_CODE else f"tensor of DataType {code}")


def decode_spec(data: bytes) -> Schema:
    try:
        return Schema(_decode(wire.parse(StructuredValue, data)), declared=True)
    except (ValueError, TypeError, IndexError, TypeMismatch) as error:
        raise Malformed(f"the spec makes no sense ({error})") from None


def _decode(value: StructuredValue) -> Any:
    kind = value.WhichOneof("kind")
    if kind in ("tuple_value", "list_value"):
        return tuple(map(_decode, getattr(value, kind).values))
    if kind == "dict_value":
        return {entry.key: _decode(entry.value) for entry in sorted(value.dict_value.fields, key=lambda e: e.key)}
    if kind == "named_tuple_value":
        entries = value.named_tuple_value.values
        fields = tuple(entry.key for entry in entries)
        return nests.namedtuple_of(value.named_tuple_value.name, fields, [_decode(entry.value) for entry in entries])
    if kind in ("tensor_spec_value", "bounded_tensor_spec_value"):
        spec = getattr(value, kind)
        dtype = dtypes.from_code(spec.dtype)
        return opaque(spec.dtype) if dtype is None else TensorSpec(_decode_shape(spec.shape), dtype)
    if kind == "type_spec_value":
        return _decode_composite(value.type_spec_value)
    if kind == "none_value":
        return None
    raise Malformed("the spec holds something that is neither a structure nor a tensor's spec")


def _decode_composite(spec: StructuredValue.TypeSpec) -> LeafSpec | None:
    if spec.type_spec_class_name == _NONE_SPEC:
        return None
    if spec.type_spec_class == _DATASET:
        return OpaqueSpec("nested dataset")
    if spec.type_spec_class not in (_SPARSE, _RAGGED):
        # TensorFlow's own composites are boxed in one variant, and a user's are stored tensor by tensor.
        components = max(1, spec.num_flat_components) if spec.type_spec_class >= _REGISTERED else 1
        return OpaqueSpec(f"value of {spec.type_spec_class_name or 'an unknown type'}", components)
    state = spec.type_state.tuple_value.values
    shape, dtype = _decode_shape(state[0].tensor_shape_value), dtypes.from_code(state[1].tensor_dtype_value)
    if dtype is None:
        return opaque(state[1].tensor_dtype_value)
    if spec.type_spec_class == _SPARSE:
        return SparseSpec(shape, dtype)
    if not state[2].int64_value:
        return TensorSpec(shape, dtype)
    return RaggedSpec(shape, dtype, state[2].int64_value, dtypes.from_code(state[3].tensor_dtype_value))


def _decode_shape(shape: TensorShapeProto) -> Shape:
    return None if shape.unknown_rank else tuple(None if dim.size == -1 else dim.size for dim in shape.dim)


def loadable(schema: Schema) -> Schema:
    """An empty snapshot may have no spec, and TensorFlow loads nothing without one."""
    return schema if schema.fields else Schema(TensorSpec((), dtypes.INT64))


def component_code(field: LeafSpec) -> int:
    return dtypes.code_of(field.dtype) if isinstance(field, TensorSpec) else dtypes.VARIANT_CODE


def encode_spec(spec: Any) -> bytes:
    return _encode(spec).SerializeToString()


def _encode(node: Any) -> StructuredValue:
    items = nests.children(node)
    if items is None:
        return _encode_leaf(node)
    if not isinstance(node, dict) and not nests.is_namedtuple(node):
        return _tuple_of([_encode(child) for child in node])
    entries = [StructuredValue.Entry(key=key, value=_encode(child)) for key, child in items.items()]
    if isinstance(node, dict):
        return StructuredValue(dict_value=StructuredValue.Dict(fields=entries))
    return StructuredValue(named_tuple_value=StructuredValue.NamedTuple(name=type(node).__name__, values=entries))


def _tuple_of(values: list[StructuredValue]) -> StructuredValue:
    return StructuredValue(tuple_value=StructuredValue.Sequence(values=values))


def _encode_leaf(spec: Any) -> StructuredValue:
    if spec is None:
        return _composite(_REGISTERED, _NONE_SPEC, [], 0)
    shape, code = wire.shape_proto(spec.shape), dtypes.code_of(spec.dtype)
    if isinstance(spec, TensorSpec):
        return StructuredValue(tensor_spec_value=StructuredValue.TensorSpec(shape=shape, dtype=code))
    state = [StructuredValue(tensor_shape_value=shape), StructuredValue(tensor_dtype_value=code)]
    if isinstance(spec, SparseSpec):
        return _composite(_SPARSE, "SparseTensorSpec", state, 3)
    state.append(StructuredValue(int64_value=spec.ragged_rank))
    state.append(StructuredValue(tensor_dtype_value=dtypes.code_of(spec.row_splits_dtype)))
    return _composite(_RAGGED, "RaggedTensorSpec", state, spec.ragged_rank + 1)


def _composite(number: int, name: str, state: list[StructuredValue], components: int) -> StructuredValue:
    spec = StructuredValue.TypeSpec(
        type_spec_class=number, type_state=_tuple_of(state), type_spec_class_name=name, num_flat_components=components
    )
    return StructuredValue(type_spec_value=spec)
