"""The limits that docs/guarantees.md states. Writers refuse to pass them, and readers check them before allocating."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MAX_RANK = 30  # numpy 1 allows 32 axes, and a batch adds one.
MAX_DEPTH = 64
MAX_FIELDS = 100_000
MAX_OPTIONAL_KEYS = 1_000
MAX_HOLLOW_ITEMS = 1 << 20  # In one list, of items that take no space, such as None.
MAX_ELEMENT_BYTES = 16 * GIB
MAX_TARGET_BLOCK_BYTES = GIB
MAX_BLOCK_BYTES = 32 * GIB
MAX_BLOCK_ELEMENTS = 16_384
MAX_PAGE_BYTES = MIB
MAX_JSON_LINE = 128 * MIB  # In characters. An item of an array has the same limit.
MAX_ROW_BYTES = 64 * MIB  # Of a CSV row or a line of text, as UTF-8.
MAX_SLAB_BYTES = 2 * GIB  # Of the rows that share their chunks in another library's array.
MAX_FEATURES = 10_000  # Names, in all the Examples of a source.
MAX_IMPORTED_FILE_BYTES = 2 * GIB  # Of a file that becomes one value.
MAX_TAR_HEADER_BYTES = MIB  # For one member.
MAX_METADATA_BYTES = 512 * MIB
MAX_PROTOBUF_BYTES = 2 * GIB - 1
