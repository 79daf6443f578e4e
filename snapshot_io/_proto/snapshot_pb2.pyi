from snapshot_io._proto import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SnapshotRecord(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TensorProto]
    def __init__(self, tensor: _Optional[_Iterable[_Union[_tensor_pb2.TensorProto, _Mapping]]] = ...) -> None: ...

class SnapshotMetadataRecord(_message.Message):
    __slots__ = ("graph_hash", "run_id", "creation_timestamp", "version", "dtype", "num_elements", "finalized", "manifest", "crc32c")
    GRAPH_HASH_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    CREATION_TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NUM_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    FINALIZED_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    CRC32C_FIELD_NUMBER: _ClassVar[int]
    graph_hash: str
    run_id: str
    creation_timestamp: int
    version: int
    dtype: _containers.RepeatedScalarFieldContainer[int]
    num_elements: int
    finalized: bool
    manifest: Manifest
    crc32c: int
    def __init__(self, graph_hash: _Optional[str] = ..., run_id: _Optional[str] = ..., creation_timestamp: _Optional[int] = ..., version: _Optional[int] = ..., dtype: _Optional[_Iterable[int]] = ..., num_elements: _Optional[int] = ..., finalized: bool = ..., manifest: _Optional[_Union[Manifest, _Mapping]] = ..., crc32c: _Optional[int] = ...) -> None: ...

class TensorMetadata(_message.Message):
    __slots__ = ("tensor_shape", "tensor_size_bytes", "column", "role", "offset", "byte_planes", "streams")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        VALUES: _ClassVar[TensorMetadata.Role]
        LENGTHS: _ClassVar[TensorMetadata.Role]
        SHAPES: _ClassVar[TensorMetadata.Role]
    VALUES: TensorMetadata.Role
    LENGTHS: TensorMetadata.Role
    SHAPES: TensorMetadata.Role
    TENSOR_SHAPE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    BYTE_PLANES_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    tensor_shape: _tensor_pb2.TensorShapeProto
    tensor_size_bytes: int
    column: int
    role: TensorMetadata.Role
    offset: int
    byte_planes: bool
    streams: _containers.RepeatedCompositeFieldContainer[Stream]
    def __init__(self, tensor_shape: _Optional[_Union[_tensor_pb2.TensorShapeProto, _Mapping]] = ..., tensor_size_bytes: _Optional[int] = ..., column: _Optional[int] = ..., role: _Optional[_Union[TensorMetadata.Role, str]] = ..., offset: _Optional[int] = ..., byte_planes: bool = ..., streams: _Optional[_Iterable[_Union[Stream, _Mapping]]] = ...) -> None: ...

class SnapshotTensorMetadata(_message.Message):
    __slots__ = ("tensor_metadata", "schema")
    TENSOR_METADATA_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    tensor_metadata: _containers.RepeatedCompositeFieldContainer[TensorMetadata]
    schema: str
    def __init__(self, tensor_metadata: _Optional[_Iterable[_Union[TensorMetadata, _Mapping]]] = ..., schema: _Optional[str] = ...) -> None: ...

class DistributedSnapshotMetadata(_message.Message):
    __slots__ = ("element_spec", "compression")
    ELEMENT_SPEC_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    element_spec: bytes
    compression: str
    def __init__(self, element_spec: _Optional[bytes] = ..., compression: _Optional[str] = ...) -> None: ...

class Stream(_message.Message):
    __slots__ = ("codec", "page_bytes", "stored_page_bytes", "running_crc32c", "value_bytes", "parameter", "dictionary")
    class Codec(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RAW: _ClassVar[Stream.Codec]
        ZSTD: _ClassVar[Stream.Codec]
        PACKED: _ClassVar[Stream.Codec]
        DELTAS: _ClassVar[Stream.Codec]
        DECIMALS: _ClassVar[Stream.Codec]
        EXPONENTS: _ClassVar[Stream.Codec]
        DIFFERENCES: _ClassVar[Stream.Codec]
        PHRASES: _ClassVar[Stream.Codec]
        PATCHED: _ClassVar[Stream.Codec]
    RAW: Stream.Codec
    ZSTD: Stream.Codec
    PACKED: Stream.Codec
    DELTAS: Stream.Codec
    DECIMALS: Stream.Codec
    EXPONENTS: Stream.Codec
    DIFFERENCES: Stream.Codec
    PHRASES: Stream.Codec
    PATCHED: Stream.Codec
    CODEC_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RUNNING_CRC32C_FIELD_NUMBER: _ClassVar[int]
    VALUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    DICTIONARY_FIELD_NUMBER: _ClassVar[int]
    codec: Stream.Codec
    page_bytes: int
    stored_page_bytes: _containers.RepeatedScalarFieldContainer[int]
    running_crc32c: bytes
    value_bytes: int
    parameter: int
    dictionary: int
    def __init__(self, codec: _Optional[_Union[Stream.Codec, str]] = ..., page_bytes: _Optional[int] = ..., stored_page_bytes: _Optional[_Iterable[int]] = ..., running_crc32c: _Optional[bytes] = ..., value_bytes: _Optional[int] = ..., parameter: _Optional[int] = ..., dictionary: _Optional[int] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("schema", "metadata", "compression", "shards", "build_seconds", "resumable", "features", "arrow_columns", "layout", "resumes_from", "revision", "history", "fragments", "deletions")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    BUILD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESUMABLE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    ARROW_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    RESUMES_FROM_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    DELETIONS_FIELD_NUMBER: _ClassVar[int]
    schema: str
    metadata: str
    compression: str
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    build_seconds: float
    resumable: bool
    features: Features
    arrow_columns: str
    layout: Layout
    resumes_from: int
    revision: Revision
    history: History
    fragments: _containers.RepeatedCompositeFieldContainer[Fragment]
    deletions: _containers.RepeatedCompositeFieldContainer[Deletions]
    def __init__(self, schema: _Optional[str] = ..., metadata: _Optional[str] = ..., compression: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., build_seconds: _Optional[float] = ..., resumable: bool = ..., features: _Optional[_Union[Features, _Mapping]] = ..., arrow_columns: _Optional[str] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., resumes_from: _Optional[int] = ..., revision: _Optional[_Union[Revision, _Mapping]] = ..., history: _Optional[_Union[History, _Mapping]] = ..., fragments: _Optional[_Iterable[_Union[Fragment, _Mapping]]] = ..., deletions: _Optional[_Iterable[_Union[Deletions, _Mapping]]] = ...) -> None: ...

class Revision(_message.Message):
    __slots__ = ("number", "action", "message", "origin", "base", "raw_bytes", "gaps", "has_backup")
    class Base(_message.Message):
        __slots__ = ("fingerprint", "num_elements", "raw_bytes", "block_elements")
        FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
        NUM_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
        RAW_BYTES_FIELD_NUMBER: _ClassVar[int]
        BLOCK_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
        fingerprint: str
        num_elements: int
        raw_bytes: int
        block_elements: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, fingerprint: _Optional[str] = ..., num_elements: _Optional[int] = ..., raw_bytes: _Optional[int] = ..., block_elements: _Optional[_Iterable[int]] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    RAW_BYTES_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    HAS_BACKUP_FIELD_NUMBER: _ClassVar[int]
    number: int
    action: str
    message: str
    origin: str
    base: Revision.Base
    raw_bytes: int
    gaps: int
    has_backup: bool
    def __init__(self, number: _Optional[int] = ..., action: _Optional[str] = ..., message: _Optional[str] = ..., origin: _Optional[str] = ..., base: _Optional[_Union[Revision.Base, _Mapping]] = ..., raw_bytes: _Optional[int] = ..., gaps: _Optional[int] = ..., has_backup: bool = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("first_kept", "also_kept", "tags", "shard_lists", "deletion_lists", "fingerprint", "metadata_bytes", "num_shards", "num_deletions", "num_elements")
    class Tag(_message.Message):
        __slots__ = ("name", "number")
        NAME_FIELD_NUMBER: _ClassVar[int]
        NUMBER_FIELD_NUMBER: _ClassVar[int]
        name: str
        number: int
        def __init__(self, name: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...
    FIRST_KEPT_FIELD_NUMBER: _ClassVar[int]
    ALSO_KEPT_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    SHARD_LISTS_FIELD_NUMBER: _ClassVar[int]
    DELETION_LISTS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    METADATA_BYTES_FIELD_NUMBER: _ClassVar[int]
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    NUM_DELETIONS_FIELD_NUMBER: _ClassVar[int]
    NUM_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    first_kept: int
    also_kept: _containers.RepeatedScalarFieldContainer[int]
    tags: _containers.RepeatedCompositeFieldContainer[History.Tag]
    shard_lists: _containers.RepeatedScalarFieldContainer[int]
    deletion_lists: _containers.RepeatedScalarFieldContainer[int]
    fingerprint: str
    metadata_bytes: int
    num_shards: int
    num_deletions: int
    num_elements: int
    def __init__(self, first_kept: _Optional[int] = ..., also_kept: _Optional[_Iterable[int]] = ..., tags: _Optional[_Iterable[_Union[History.Tag, _Mapping]]] = ..., shard_lists: _Optional[_Iterable[int]] = ..., deletion_lists: _Optional[_Iterable[int]] = ..., fingerprint: _Optional[str] = ..., metadata_bytes: _Optional[int] = ..., num_shards: _Optional[int] = ..., num_deletions: _Optional[int] = ..., num_elements: _Optional[int] = ...) -> None: ...

class Fragment(_message.Message):
    __slots__ = ("num_shards", "first_element", "num_elements", "deleted", "fields")
    NUM_SHARDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ELEMENT_FIELD_NUMBER: _ClassVar[int]
    NUM_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    num_shards: int
    first_element: int
    num_elements: int
    deleted: int
    fields: str
    def __init__(self, num_shards: _Optional[int] = ..., first_element: _Optional[int] = ..., num_elements: _Optional[int] = ..., deleted: _Optional[int] = ..., fields: _Optional[str] = ...) -> None: ...

class Deletions(_message.Message):
    __slots__ = ("runs",)
    RUNS_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, runs: _Optional[_Iterable[int]] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("level", "shard_bytes", "block_bytes")
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    SHARD_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    level: int
    shard_bytes: int
    block_bytes: int
    def __init__(self, level: _Optional[int] = ..., shard_bytes: _Optional[int] = ..., block_bytes: _Optional[int] = ...) -> None: ...

class Features(_message.Message):
    __slots__ = ("to_read", "to_change")
    TO_READ_FIELD_NUMBER: _ClassVar[int]
    TO_CHANGE_FIELD_NUMBER: _ClassVar[int]
    to_read: _containers.RepeatedScalarFieldContainer[str]
    to_change: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, to_read: _Optional[_Iterable[str]] = ..., to_change: _Optional[_Iterable[str]] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("name", "stored_bytes", "raw_bytes", "block_elements", "num_elements", "token", "index_offset", "index_crc32c", "index_body_bytes", "features", "block_stored_bytes", "block_raw_bytes", "block_crc32c")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RAW_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    NUM_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    INDEX_OFFSET_FIELD_NUMBER: _ClassVar[int]
    INDEX_CRC32C_FIELD_NUMBER: _ClassVar[int]
    INDEX_BODY_BYTES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_RAW_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_CRC32C_FIELD_NUMBER: _ClassVar[int]
    name: str
    stored_bytes: int
    raw_bytes: int
    block_elements: _containers.RepeatedScalarFieldContainer[int]
    num_elements: int
    token: int
    index_offset: int
    index_crc32c: int
    index_body_bytes: int
    features: _containers.RepeatedScalarFieldContainer[str]
    block_stored_bytes: _containers.RepeatedScalarFieldContainer[int]
    block_raw_bytes: _containers.RepeatedScalarFieldContainer[int]
    block_crc32c: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., stored_bytes: _Optional[int] = ..., raw_bytes: _Optional[int] = ..., block_elements: _Optional[_Iterable[int]] = ..., num_elements: _Optional[int] = ..., token: _Optional[int] = ..., index_offset: _Optional[int] = ..., index_crc32c: _Optional[int] = ..., index_body_bytes: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., block_stored_bytes: _Optional[_Iterable[int]] = ..., block_raw_bytes: _Optional[_Iterable[int]] = ..., block_crc32c: _Optional[_Iterable[int]] = ...) -> None: ...

class ShardSummary(_message.Message):
    __slots__ = ("metadata", "compression", "raw_bytes", "schema_1001", "blocks", "version", "schema", "directory", "features", "dictionaries", "layout")
    class Block(_message.Message):
        __slots__ = ("num_elements", "record_offset", "record_bytes", "tensor_metadata")
        NUM_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
        RECORD_OFFSET_FIELD_NUMBER: _ClassVar[int]
        RECORD_BYTES_FIELD_NUMBER: _ClassVar[int]
        TENSOR_METADATA_FIELD_NUMBER: _ClassVar[int]
        num_elements: int
        record_offset: int
        record_bytes: int
        tensor_metadata: bytes
        def __init__(self, num_elements: _Optional[int] = ..., record_offset: _Optional[int] = ..., record_bytes: _Optional[int] = ..., tensor_metadata: _Optional[bytes] = ...) -> None: ...
    class Directory(_message.Message):
        __slots__ = ("num_elements", "record_offset", "record_bytes", "raw_bytes", "header_bytes", "header_crc32c")
        NUM_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
        RECORD_OFFSET_FIELD_NUMBER: _ClassVar[int]
        RECORD_BYTES_FIELD_NUMBER: _ClassVar[int]
        RAW_BYTES_FIELD_NUMBER: _ClassVar[int]
        HEADER_BYTES_FIELD_NUMBER: _ClassVar[int]
        HEADER_CRC32C_FIELD_NUMBER: _ClassVar[int]
        num_elements: _containers.RepeatedScalarFieldContainer[int]
        record_offset: _containers.RepeatedScalarFieldContainer[int]
        record_bytes: _containers.RepeatedScalarFieldContainer[int]
        raw_bytes: _containers.RepeatedScalarFieldContainer[int]
        header_bytes: _containers.RepeatedScalarFieldContainer[int]
        header_crc32c: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, num_elements: _Optional[_Iterable[int]] = ..., record_offset: _Optional[_Iterable[int]] = ..., record_bytes: _Optional[_Iterable[int]] = ..., raw_bytes: _Optional[_Iterable[int]] = ..., header_bytes: _Optional[_Iterable[int]] = ..., header_crc32c: _Optional[_Iterable[int]] = ...) -> None: ...
    class Dictionary(_message.Message):
        __slots__ = ("id", "frame_offsets")
        ID_FIELD_NUMBER: _ClassVar[int]
        FRAME_OFFSETS_FIELD_NUMBER: _ClassVar[int]
        id: int
        frame_offsets: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, id: _Optional[int] = ..., frame_offsets: _Optional[_Iterable[int]] = ...) -> None: ...
    METADATA_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    RAW_BYTES_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_1001_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    DICTIONARIES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    metadata: str
    compression: str
    raw_bytes: int
    schema_1001: str
    blocks: _containers.RepeatedCompositeFieldContainer[ShardSummary.Block]
    version: int
    schema: str
    directory: ShardSummary.Directory
    features: Features
    dictionaries: _containers.RepeatedCompositeFieldContainer[ShardSummary.Dictionary]
    layout: Layout
    def __init__(self, metadata: _Optional[str] = ..., compression: _Optional[str] = ..., raw_bytes: _Optional[int] = ..., schema_1001: _Optional[str] = ..., blocks: _Optional[_Iterable[_Union[ShardSummary.Block, _Mapping]]] = ..., version: _Optional[int] = ..., schema: _Optional[str] = ..., directory: _Optional[_Union[ShardSummary.Directory, _Mapping]] = ..., features: _Optional[_Union[Features, _Mapping]] = ..., dictionaries: _Optional[_Iterable[_Union[ShardSummary.Dictionary, _Mapping]]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ...) -> None: ...
