from snapshot_io._proto import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StructuredValue(_message.Message):
    __slots__ = ("none_value", "int64_value", "tensor_shape_value", "tensor_dtype_value", "tensor_spec_value", "type_spec_value", "bounded_tensor_spec_value", "list_value", "tuple_value", "dict_value", "named_tuple_value")
    class Nothing(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Sequence(_message.Message):
        __slots__ = ("values",)
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedCompositeFieldContainer[StructuredValue]
        def __init__(self, values: _Optional[_Iterable[_Union[StructuredValue, _Mapping]]] = ...) -> None: ...
    class Entry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: StructuredValue
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[StructuredValue, _Mapping]] = ...) -> None: ...
    class Dict(_message.Message):
        __slots__ = ("fields",)
        FIELDS_FIELD_NUMBER: _ClassVar[int]
        fields: _containers.RepeatedCompositeFieldContainer[StructuredValue.Entry]
        def __init__(self, fields: _Optional[_Iterable[_Union[StructuredValue.Entry, _Mapping]]] = ...) -> None: ...
    class NamedTuple(_message.Message):
        __slots__ = ("name", "values")
        NAME_FIELD_NUMBER: _ClassVar[int]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        name: str
        values: _containers.RepeatedCompositeFieldContainer[StructuredValue.Entry]
        def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[_Union[StructuredValue.Entry, _Mapping]]] = ...) -> None: ...
    class TensorSpec(_message.Message):
        __slots__ = ("shape", "dtype")
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        shape: _tensor_pb2.TensorShapeProto
        dtype: int
        def __init__(self, shape: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ..., dtype: _Optional[int] = ...) -> None: ...
    class TypeSpec(_message.Message):
        __slots__ = ("type_spec_class", "type_state", "type_spec_class_name", "num_flat_components")
        TYPE_SPEC_CLASS_FIELD_NUMBER: _ClassVar[int]
        TYPE_STATE_FIELD_NUMBER: _ClassVar[int]
        TYPE_SPEC_CLASS_NAME_FIELD_NUMBER: _ClassVar[int]
        NUM_FLAT_COMPONENTS_FIELD_NUMBER: _ClassVar[int]
        type_spec_class: int
        type_state: StructuredValue
        type_spec_class_name: str
        num_flat_components: int
        def __init__(self, type_spec_class: _Optional[int] = ..., type_state: _Optional[_Union[StructuredValue, _Mapping]] = ..., type_spec_class_name: _Optional[str] = ..., num_flat_components: _Optional[int] = ...) -> None: ...
    NONE_VALUE_FIELD_NUMBER: _ClassVar[int]
    INT64_VALUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SHAPE_VALUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_DTYPE_VALUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SPEC_VALUE_FIELD_NUMBER: _ClassVar[int]
    TYPE_SPEC_VALUE_FIELD_NUMBER: _ClassVar[int]
    BOUNDED_TENSOR_SPEC_VALUE_FIELD_NUMBER: _ClassVar[int]
    LIST_VALUE_FIELD_NUMBER: _ClassVar[int]
    TUPLE_VALUE_FIELD_NUMBER: _ClassVar[int]
    DICT_VALUE_FIELD_NUMBER: _ClassVar[int]
    NAMED_TUPLE_VALUE_FIELD_NUMBER: _ClassVar[int]
    none_value: StructuredValue.Nothing
    int64_value: int
    tensor_shape_value: _tensor_pb2.TensorShapeProto
    tensor_dtype_value: int
    tensor_spec_value: StructuredValue.TensorSpec
    type_spec_value: StructuredValue.TypeSpec
    bounded_tensor_spec_value: StructuredValue.TensorSpec
    list_value: StructuredValue.Sequence
    tuple_value: StructuredValue.Sequence
    dict_value: StructuredValue.Dict
    named_tuple_value: StructuredValue.NamedTuple
    def __init__(self, none_value: _Optional[_Union[StructuredValue.Nothing, _Mapping]] = ..., int64_value: _Optional[int] = ..., tensor_shape_value: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ..., tensor_dtype_value: _Optional[int] = ..., tensor_spec_value: _Optional[_Union[StructuredValue.TensorSpec, _Mapping]] = ..., type_spec_value: _Optional[_Union[StructuredValue.TypeSpec, _Mapping]] = ..., bounded_tensor_spec_value: _Optional[_Union[StructuredValue.TensorSpec, _Mapping]] = ..., list_value: _Optional[_Union[StructuredValue.Sequence, _Mapping]] = ..., tuple_value: _Optional[_Union[StructuredValue.Sequence, _Mapping]] = ..., dict_value: _Optional[_Union[StructuredValue.Dict, _Mapping]] = ..., named_tuple_value: _Optional[_Union[StructuredValue.NamedTuple, _Mapping]] = ...) -> None: ...
