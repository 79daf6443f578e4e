from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProfileProto(_message.Message):
    __slots__ = ("nodes", "has_trace", "steps")
    class NodesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: ProfileNode
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[ProfileNode, _Mapping]] = ...) -> None: ...
    NODES_FIELD_NUMBER: _ClassVar[int]
    HAS_TRACE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.MessageMap[int, ProfileNode]
    has_trace: bool
    steps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, nodes: _Optional[_Mapping[int, ProfileNode]] = ..., has_trace: bool = ..., steps: _Optional[_Iterable[int]] = ...) -> None: ...

class ProfileNode(_message.Message):
    __slots__ = ("name", "op_types", "canonical_device", "host_device", "op", "execs", "id")
    class ExecsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: ExecProfile
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[ExecProfile, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_TYPES_FIELD_NUMBER: _ClassVar[int]
    CANONICAL_DEVICE_FIELD_NUMBER: _ClassVar[int]
    HOST_DEVICE_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    EXECS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    op_types: _containers.RepeatedScalarFieldContainer[str]
    canonical_device: str
    host_device: str
    op: str
    execs: _containers.MessageMap[int, ExecProfile]
    id: int
    def __init__(self, name: _Optional[str] = ..., op_types: _Optional[_Iterable[str]] = ..., canonical_device: _Optional[str] = ..., host_device: _Optional[str] = ..., op: _Optional[str] = ..., execs: _Optional[_Mapping[int, ExecProfile]] = ..., id: _Optional[int] = ...) -> None: ...

class ExecProfile(_message.Message):
    __slots__ = ("run_count", "all_start_micros", "latest_end_micros", "cpu_execs", "devices", "memory_execs")
    class Interval(_message.Message):
        __slots__ = ("int64_values",)
        INT64_VALUES_FIELD_NUMBER: _ClassVar[int]
        int64_values: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, int64_values: _Optional[_Iterable[int]] = ...) -> None: ...
    class Intervals(_message.Message):
        __slots__ = ("times",)
        TIMES_FIELD_NUMBER: _ClassVar[int]
        times: _containers.RepeatedCompositeFieldContainer[ExecProfile.Interval]
        def __init__(self, times: _Optional[_Iterable[_Union[ExecProfile.Interval, _Mapping]]] = ...) -> None: ...
    class Memory(_message.Message):
        __slots__ = ("memory_micros", "requested_bytes", "output_bytes")
        MEMORY_MICROS_FIELD_NUMBER: _ClassVar[int]
        REQUESTED_BYTES_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
        memory_micros: int
        requested_bytes: int
        output_bytes: int
        def __init__(self, memory_micros: _Optional[int] = ..., requested_bytes: _Optional[int] = ..., output_bytes: _Optional[int] = ...) -> None: ...
    class CpuExecsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ExecProfile.Intervals
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ExecProfile.Intervals, _Mapping]] = ...) -> None: ...
    RUN_COUNT_FIELD_NUMBER: _ClassVar[int]
    ALL_START_MICROS_FIELD_NUMBER: _ClassVar[int]
    LATEST_END_MICROS_FIELD_NUMBER: _ClassVar[int]
    CPU_EXECS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_EXECS_FIELD_NUMBER: _ClassVar[int]
    run_count: int
    all_start_micros: int
    latest_end_micros: int
    cpu_execs: _containers.MessageMap[str, ExecProfile.Intervals]
    devices: _containers.RepeatedScalarFieldContainer[str]
    memory_execs: _containers.RepeatedCompositeFieldContainer[ExecProfile.Memory]
    def __init__(self, run_count: _Optional[int] = ..., all_start_micros: _Optional[int] = ..., latest_end_micros: _Optional[int] = ..., cpu_execs: _Optional[_Mapping[str, ExecProfile.Intervals]] = ..., devices: _Optional[_Iterable[str]] = ..., memory_execs: _Optional[_Iterable[_Union[ExecProfile.Memory, _Mapping]]] = ...) -> None: ...
