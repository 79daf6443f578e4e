"""A second reader, from docs/format.md, the .proto files and zstandard alone."""

import collections
import decimal
import functools
import hashlib
import itertools
import json
import math
import struct
import tempfile
import uuid
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import snapshot_io as sio
from snapshot_io._proto import snapshot_pb2 as pb
from tests.support import strategies
from tests.support.elements import assert_same, records
from tests.support.revised import REVISED_SAMPLE, expected_revisions
from tests.support.untidy import HINTS, untidy, untidy_as_read
from tests.support.varied import (
    ENCODINGS_SAMPLE,
    PATCHES_SAMPLE,
    PHRASES_SAMPLE,
    SAMPLE_LENGTH,
    prose,
    tokenized,
    varied,
)
from tests.support.version_1001 import put_1001

FEATURES = {"light encodings", "dictionaries", "phrases", "patches"}
Frame = collections.namedtuple("Frame", "offset token kind count header body")


def _table_entry(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


TABLE = [_table_entry(byte) for byte in range(256)]


def crc32c(data, value=0):
    value ^= 0xFFFFFFFF
    for byte in data:
        value = value >> 8 ^ TABLE[(value ^ byte) & 255]
    return value ^ 0xFFFFFFFF


def frames(data):
    offset = 0
    while offset < len(data):
        magic, token, kind, count, _, header_size, header_crc, body_size, body_crc, crc = struct.unpack_from(
            "<8sQIIQIIQII", data, offset
        )
        assert (magic, crc) == (b"\x89SIOfr\r\n", crc32c(data[offset : offset + 52]))
        header = data[offset + 56 : offset + 56 + header_size]
        body = data[offset + 56 + header_size : offset + 56 + header_size + body_size]
        assert (crc32c(header), crc32c(body)) == (header_crc, body_crc)
        yield Frame(offset, token, kind, count, header, body)
        offset += 56 + header_size + body_size


def numbers_in(data, width):
    return [int.from_bytes(data[at : at + width], "little") for at in range(0, len(data), width)]


def signed(value, width):
    return value - 256**width if value >= 256**width // 2 else value


def read_packed(page, stream, n):
    w, bits, count = stream.value_bytes, page[0], int.from_bytes(page[1:3], "little")
    at = 3 + w * (2 if stream.codec == 3 else 1)
    base, *first = numbers_in(page[3:at], w)
    offsets, low = [0] * n, 0
    for k in [8] * (bits // 8) + [k for k in (4, 2, 1) if bits & k]:
        m = n if k == 8 else 8 * math.ceil(n * k / 64)
        offsets = [offset | (page[at + i % m] >> k * (i // m)) % 2**k << low for i, offset in enumerate(offsets)]
        at, low = at + m, low + k
    values = [(base + offset) % 256**w for offset in offsets]
    if stream.codec == 4:
        floats = np.array([signed(lane, w) for lane in values]).astype(f"f{w}")
        values = numbers_in((floats / floats.dtype.type(10.0**stream.parameter)).tobytes(), w)
    elif stream.codec == 5:
        values = [lane >> 1 | lane % 2 << 8 * w - 1 for lane in values]
    positions, exceptions = numbers_in(page[at : at + 2 * count], 2), numbers_in(page[at + 2 * count :], w)
    for position, exception in zip(positions, exceptions, strict=True):
        values[position] = exception
    return list(itertools.accumulate(first + values[1:])) if stream.codec == 3 else values


def read_bitmap(page, n):
    size = 8 * math.ceil(n / 64)
    return [i for i in range(8 * size) if page[i // 8] >> i % 8 & 1], page[size:]


def read_patched(page, stream, n):
    shift, p, bias = stream.parameter % 256, stream.parameter // 256 % 256, stream.parameter // 65536
    repeats, page = read_bitmap(page, n // 32)
    kept = n - 32 * len(repeats)
    marks, page = read_bitmap(page, kept)
    values = read_packed(page[p * len(marks) :], stream, kept)
    for position, patch in zip(marks, numbers_in(page[: p * len(marks)], p), strict=True):
        values[position] += (patch - bias) * 2**shift
    for group in repeats:
        values[32 * group : 32 * group] = [values[32 * group - 1]] * 32
    return values


def read_differences(page, stream, n):
    w, distance = stream.value_bytes, stream.parameter
    at = math.ceil(n / 16) * w
    values = [0] * (math.ceil(n / 16) * 16)
    for word, length in enumerate(half for pair in page[:at] for half in (pair & 15, pair >> 4)):
        for j, i in itertools.product(range(length), range(8)):
            values[word // w * 8 + i] |= (page[at + j] >> i & 1) << 8 * (word % w) + j
        at += length
    assert at == len(page)
    values = [-(value + 1) // 2 if value % 2 else value // 2 for value in values[:n]]
    for i in range(distance, n):
        values[i] += values[i - distance]
    return values


def read_phrases(page, dictionary):
    count = len(dictionary) // 3
    phrases = [bytes([byte]) for byte in range(256)]
    for parent, byte in zip(struct.unpack_from(f"<{count}H", dictionary), dictionary[2 * count :], strict=True):
        phrases.append(phrases[parent] + bytes([byte]))
    phrases += [b""] * (4096 - len(phrases))
    pairs = [int.from_bytes(page[at : at + 3], "little") for at in range(0, len(page), 3)]
    return b"".join(phrases[pair % 4096] + phrases[pair // 4096] for pair in pairs)


def read_page(page, stream, size, dictionaries):
    if stream.codec == 0:
        return page
    if stream.codec == 1:
        content = dictionaries[stream.dictionary]
        return zstandard.ZstdDecompressor(content and zstandard.ZstdCompressionDict(content)).decompress(page)
    if stream.codec == 7:
        return read_phrases(page, dictionaries[stream.dictionary])
    w = stream.value_bytes
    values = {6: read_differences, 8: read_patched}.get(stream.codec, read_packed)(page, stream, size // w)
    return b"".join((value % 256**w).to_bytes(w, "little") for value in values)


def read_tensor(metadata, proto, dictionaries, body, dtype):
    content, shape = proto.tensor_content, [dim.size for dim in metadata.tensor_shape.dim]
    assert body[metadata.offset : metadata.offset + len(content)] == content
    size = math.prod(shape) if metadata.byte_planes else metadata.tensor_size_bytes
    streams = []
    for stream in metadata.streams:
        plain, running = b"", 0
        for page, (expected,) in enumerate(struct.iter_unpack("<I", stream.running_crc32c)):
            page_bytes = min(stream.page_bytes, size - len(plain))
            length = stream.stored_page_bytes[page] if stream.codec else page_bytes
            stored, content = content[:length], content[length:]
            running = crc32c(stored, running)
            assert running == expected
            plain += read_page(stored, stream, page_bytes, dictionaries)
        streams.append(plain)
    data = bytearray(b"".join(streams))
    if metadata.byte_planes:
        data = bytearray(metadata.tensor_size_bytes)
        for byte, plane in enumerate(streams):
            data[byte :: np.dtype(dtype).itemsize] = plane
    return np.frombuffer(data, dtype).reshape(shape)


def read_column(tensors, body, number, dtype, count):
    def tensor(role, dtype):
        return read_tensor(*tensors[number, role], body, dtype)

    if dtype in ("bytes", "str", *BOXES):
        lengths, data = tensor(1, "<i8"), tensor(0, "u1").tobytes()
        strings = [data[end - length : end] for length, end in zip(lengths.flat, lengths.cumsum(), strict=True)]
        items = np.empty(len(strings), object)
        items[:] = [s.decode("utf-8", "surrogatepass") for s in strings] if dtype == "str" else strings
        if dtype in BOXES:
            items[:] = list(map(BOXES[dtype], strings))
        items = items.reshape(lengths.shape)
    else:
        items = tensor(0, getattr(ml_dtypes, dtype, dtype))
    if (number, 2) not in tensors:
        return [items[row] for row in range(count)]
    shapes = [[size for size in row if size >= 0] for row in tensor(2, "<i8").tolist()]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [items[end - math.prod(shape) : end].reshape(shape)[()] for shape, end in zip(shapes, ends, strict=True)]


ABSENT = object()
BOXES = {"decimal": lambda data: decimal.Decimal(data.decode()), "uuid": lambda data: uuid.UUID(bytes=data)}


def array_reader(next_column, dtype, rank, is_pooled):
    """A function that gives one element's arrays of a column, one at each call."""
    if not is_pooled:
        array = next_column(dtype)
        return lambda: array
    ranks = iter(next_column("int64")) if rank is None else itertools.repeat(rank)
    dimensions = iter(next_column("int64") if rank != 0 else ())
    items, start = next_column(dtype), 0

    def read():
        nonlocal start
        shape = list(itertools.islice(dimensions, next(ranks)))
        start += math.prod(shape)
        return items[start - math.prod(shape) : start].reshape(shape)[()]

    return read


def value_reader(node, next_column, is_pooled=False):
    """A function that gives one element's values of a node, one at each call."""

    def arrays(dtype, rank):
        return array_reader(next_column, dtype, rank, is_pooled)

    kind = "unknown" if node is None else node["kind"]
    if kind == "unknown":
        return lambda: None
    rank = None if node.get("shape") is None else len(node["shape"])
    if kind == "tensor":
        return arrays(node["dtype"], None if node.get("empty_vector") and (rank or 0) > 1 else rank)
    if kind == "json":
        text = arrays("str", 0)
        return lambda: json.loads(text())
    if kind == "sparse":
        parts = [arrays("int64", 2), arrays(node["dtype"], 1), arrays("int64", 1)]
        return lambda: sio.Sparse(*(part() for part in parts))
    if kind == "ragged":
        levels = [arrays(node["row_splits_dtype"], 1) for _ in range(node["ragged_rank"])]
        values = arrays(node["dtype"], rank and rank - len(levels))
        return lambda: functools.reduce(sio.Ragged, [level() for level in reversed(levels)], values())
    if kind == "nullable":
        state, inner = arrays("uint8", 0), value_reader(node["inner"], next_column, is_pooled=True)
        return lambda: (lambda: None, inner, lambda: ABSENT)[state()]()
    if kind == "list":
        length, item = arrays("int64", 0), value_reader(node["item"], next_column, is_pooled=True)
        return lambda: [item() for _ in range(length())]
    if kind == "dict":
        nodes = sorted(zip(node["keys"], node["items"], strict=True))
        members = {key: value_reader(item, next_column, is_pooled) for key, item in nodes}
        return lambda: {key: member() for key, member in members.items()}
    items = [value_reader(item, next_column, is_pooled) for item in node["items"]]
    return lambda: tuple(item() for item in items)


def cast(values, dtype):
    if dtype not in ("bytes", "str", *BOXES):
        dtype = getattr(ml_dtypes, dtype, dtype)
        return np.asarray(values).astype(dtype)[()] if np.size(values) else np.empty(values.shape, dtype)
    return values.astype(object) if isinstance(values, np.ndarray) else values


def as_type(value, node):
    """A block's value in the snapshot's type."""
    if value is None or node["kind"] == "json":
        return value
    if node["kind"] == "nullable":
        return as_type(value, node["inner"])
    if node["kind"] == "list":
        return [as_type(item, node["item"]) for item in value]
    if node["kind"] == "sparse":
        return sio.Sparse(value.indices, cast(value.values, node["dtype"]), value.dense_shape)
    if node["kind"] == "ragged" and isinstance(value, sio.Ragged):
        return sio.Ragged(as_type(value.values, node), value.row_splits.astype(node["row_splits_dtype"]))
    if node["kind"] == "tensor" and np.shape(value) == (0,) and node["shape"]:
        value = value.reshape(0, *(size or 0 for size in node["shape"][1:]))
    if "dtype" in node:
        return cast(value, node["dtype"])
    if node["kind"] == "dict":
        nodes = zip(node["keys"], node["items"], strict=True)
        return {key: as_type(value[key], item) for key, item in nodes if value.get(key, ABSENT) is not ABSENT}
    items = [as_type(*pair) for pair in zip(value, node["items"], strict=True)]
    return collections.namedtuple(node["name"], node["keys"])(*items) if node["kind"] == "namedtuple" else tuple(items)


def read_block(spec, header, body, count, dictionaries):
    described, protos = (
        pb.SnapshotTensorMetadata.FromString(header).tensor_metadata,
        pb.SnapshotRecord.FromString(body).tensor,
    )
    tensors = {
        (metadata.column, metadata.role): (metadata, proto, dictionaries)
        for metadata, proto in zip(described, protos, strict=True)
    }
    columns = {}
    for row in range(count):
        numbers = iter(range(len(tensors)))

        def next_column(dtype, row=row, numbers=numbers):
            number = next(numbers)
            if number not in columns:
                columns[number] = read_column(tensors, body, number, dtype, count)
            return columns[number][row]

        yield value_reader(spec, next_column)()


def read_snapshot(folder):
    data = (folder / "snapshot.metadata").read_bytes()
    record = pb.SnapshotMetadataRecord.FromString(data)
    assert (record.finalized, record.crc32c) == (True, crc32c(data[:-6]))
    assert record.version in (1001, 1002)
    assert set(record.manifest.features.to_read) <= {*FEATURES, "fragments"}
    manifest, elements, done = record.manifest, [], 0
    for fragment in manifest.fragments:
        rows = list(read_shards(folder, record, manifest.shards[done : (done := done + fragment.num_shards)]))
        runs, at = manifest.deletions[fragment.deleted - 1].runs if fragment.deleted else [], 0
        for stay, deleted in zip(runs[::2], runs[1::2], strict=True):
            at += stay
            del rows[at : at + deleted]
        assert len(rows) == fragment.num_elements
        elements += [{} for _ in range(fragment.first_element + len(rows) - len(elements))]
        edits = {tuple(path): name for *path, name in json.loads(fragment.fields or "[]")}
        for position, row in enumerate(rows, start=fragment.first_element):
            elements[position] = elements[position] | with_names(row, edits) if fragment.fields else row
    elements += read_shards(folder, record, manifest.shards[done:])
    return [as_type(element, json.loads(manifest.schema)["spec"]) for element in elements]


def with_names(value, edits, path=()):
    if isinstance(value, list):
        return [with_names(item, edits, path) for item in value]
    if not isinstance(value, dict):
        return value
    names = {key: edits.get((*path, key), key if path else None) for key in value}
    return {name: with_names(value[key], edits, (*path, key)) for key, name in names.items() if name is not None}


def read_shards(folder, record, shards):
    for shard in shards:
        start, *others, index = frames((folder / shard.name).read_bytes())
        blocks = [frame for frame in others if frame.kind != 5]
        assert (start.kind, index.kind, index.offset, index.token) == (1, 3, shard.index_offset, shard.token)
        assert (crc32c(index.header), len(index.body)) == (shard.index_crc32c, shard.index_body_bytes)
        counts = [block.count for block in blocks]
        if record.version == 1001:
            assert counts == list(shard.block_elements)
        else:
            assert (sum(counts), list(shard.block_elements)) == (shard.num_elements, [])
        summary = pb.ShardSummary.FromString(index.header)
        (check_index if summary.version == 1002 else check_index_1001)(summary, index.body, blocks)
        dictionaries = read_dictionaries(summary, [frame for frame in others if frame.kind == 5])
        for block in blocks:
            header = pb.SnapshotTensorMetadata.FromString(block.header)
            schema = header.schema if block.kind == 4 else summary.schema_1001
            yield from read_block(json.loads(schema)["spec"], block.header, block.body, block.count, dictionaries)


def read_dictionaries(summary, copies):
    found, offsets = {0: None}, collections.defaultdict(list)
    for copy in copies:
        id = int.from_bytes(hashlib.sha256(copy.header).digest()[:8], "little") or 1
        found[id] = zstandard.decompress(copy.header)
        offsets[id].append(copy.offset)
    assert {entry.id: list(entry.frame_offsets) for entry in summary.dictionaries} == offsets
    assert all(len(pair) == 2 for pair in offsets.values())
    return found


def check_index(summary, copies, blocks):
    directory = summary.directory
    assert set(summary.features.to_read) <= FEATURES
    assert copies == b"".join(block.header for block in blocks)
    lists = (directory.num_elements, directory.record_offset, directory.record_bytes)
    listed = zip(*lists, directory.header_bytes, directory.header_crc32c, directory.raw_bytes, strict=True)
    for block, entry in zip(blocks, listed, strict=True):
        tensors = pb.SnapshotTensorMetadata.FromString(block.header).tensor_metadata
        assert (block.kind, block.count, block.offset + 56 + len(block.header), len(block.body)) == (4, *entry[:3])
        assert (len(block.header), crc32c(block.header), sum(t.tensor_size_bytes for t in tensors)) == entry[3:]


def check_index_1001(summary, body, blocks):
    assert (summary.version, body) == (0, b"")
    assert [(block.kind, block.header) for block in blocks] == [(2, entry.tensor_metadata) for entry in summary.blocks]


@given(strategies.datasets(), st.sampled_from([100, None]), st.sampled_from(["zstd", None]))
def test_the_page_is_enough_to_write_a_reader(dataset, block_bytes, compression):
    spec, elements = dataset[0], dataset[1][:6]
    with tempfile.TemporaryDirectory() as folder:
        sio.write(folder, elements, spec=spec, block_bytes=block_bytes, shard_bytes=3000, compression=compression)
        assert_same(read_snapshot(Path(folder)), elements)


@pytest.mark.parametrize("block_bytes", [1, 2000, None])
def test_it_reads_every_kind_and_blocks_that_are_narrower_than_the_snapshot(path, block_bytes):
    sio.write(path, untidy(), hints=HINTS, block_bytes=block_bytes)
    assert_same(read_snapshot(path), untidy_as_read())


def test_it_reads_every_encoding():
    assert_same(read_snapshot(ENCODINGS_SAMPLE), varied(SAMPLE_LENGTH))
    assert_same(read_snapshot(PHRASES_SAMPLE), prose(SAMPLE_LENGTH))
    assert_same(read_snapshot(PATCHES_SAMPLE), tokenized(40))


def test_it_reads_fragments():
    assert_same(read_snapshot(REVISED_SAMPLE), expected_revisions()[-1])


def test_it_reads_version_1001_and_both_versions_together(path):
    assert_same(read_snapshot(put_1001(path, "thirty")), records(30))
    sio.write(path, records(5, 30), mode="append")
    assert_same(read_snapshot(path), records(35))
