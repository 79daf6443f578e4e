"""Each target hands an input straight to a kernel. Whatever that accepts, its twin must read alike."""

import contextlib
import struct
from types import SimpleNamespace
from unittest import mock

import numpy as np
from crc32c import crc32c
from google.protobuf.message import DecodeError

import snapshot_io as sio
from snapshot_io import _kernels
from snapshot_io._base.errors import Malformed
from snapshot_io._codecs import zstd
from snapshot_io._columns.columns import Chunk, as_varlen
from snapshot_io._formats.columnar import block_encoding, encoding_choice
from snapshot_io._formats.columnar.block_decoding import BlockOpener, ItemRanges
from snapshot_io._formats.columnar.dictionaries import DictionaryTrainer, dictionary_from
from snapshot_io._formats.columnar.frames import BLOCK
from snapshot_io._formats.columnar.gather import KernelReader, KernelShard
from snapshot_io._formats.columnar.shards import BlockPlace
from snapshot_io._formats.tensorflow.records import Framing, check_records
from snapshot_io._interchange import tfrecord_parsing
from snapshot_io._interchange.tfrecord_parsing import Records
from snapshot_io._kernels.encoding import Encoding, Patching
from snapshot_io._kernels.pages import decode_pages, encode_pages
from snapshot_io._proto.snapshot_pb2 import SnapshotTensorMetadata, Stream
from snapshot_io._storage.base import Loaded
from snapshot_io._views.snapshot import view_of
from tests.fuzz.targets import with_record_checksums
from tests.support import tfrecords
from tests.support.elements import exact, shard_files
from tests.support.forging import frames_in, repair_pages
from tests.support.varied import prose, varied, way_of

ROWS = 40
PAGES, VALUES, RECORDS, EXAMPLES, FIRST_BLOCK = range(5)
ENCODING = struct.Struct("<BBHIHQB")
# A forged tensor can claim a GiB of zeros in a few bytes, which is slow and no finding.
MOST_BYTES = 1 << 20
PHRASES = DictionaryTrainer("".join(prose(600)).encode(), 1).dictionary(Stream.PHRASES)
SPELLINGS = dictionary_from(PHRASES.stored).spellings
ANY_DICTIONARY = SimpleNamespace(codec=zstd.PLAIN, spellings=SPELLINGS)
AN_EXAMPLE = tfrecords.example(
    i=tfrecords.ints(1, 300, -1), f=tfrecords.floats(0.5, 2), s=tfrecords.strings(b"ab", b"", b"c"), none=b""
)


def inflate_plainly(data, segments, sizes, dictionary):
    return zstd.PLAIN.decompress_segments(data, segments, sizes)


def in_python(function, *arguments):
    with mock.patch.object(_kernels, "compiled", None):
        return function(*arguments)


def outcome(function, *arguments):
    try:
        result = function(*arguments)
    except Malformed:
        return None
    return b"" if result is None else bytes(result)


def with_encoding(data):
    codec, width, page_bytes, parameter, size, *usual = ENCODING.unpack_from(data.ljust(ENCODING.size, b"\0"))
    return (
        Encoding(codec, page_bytes, width, parameter, usual[0] % 256 ** min(width, 8), usual[1]),
        size,
        data[ENCODING.size :],
    )


def decode_a_page(data):
    encoding, size, page = with_encoding(data)
    if not (0 < size <= encoding.page_bytes and encoding.is_sound(size)):
        return False
    arguments = np.frombuffer(page, np.uint8).copy(), [0, len(page)], size, encoding, SPELLINGS
    result = outcome(decode_pages, *arguments)
    assert result == in_python(outcome, decode_pages, *arguments)
    return result is not None


def encode_values(data):
    encoding, _, values = with_encoding(data)
    if not (values and encoding.is_sound(len(values))) or len(values) > 40 * encoding.page_bytes:
        return False
    values = np.frombuffer(values, np.uint8).copy()
    stored, sizes = encode_pages(values, encoding, PHRASES.successors)
    assert bytes(stored) == in_python(encode_pages, values, encoding, PHRASES.successors)[0]
    bounds = [0, *sizes.cumsum().tolist()]
    assert bytes(decode_pages(np.array(stored), bounds, len(values), encoding, SPELLINGS)) == bytes(values)
    return True


def scan_records(data):
    data, framing = with_record_checksums(data[1:]) if data[:1] == b"\1" else data, Framing(True, 1)
    bounds = framing.find_records(data)
    assert bounds.tolist() == in_python(framing.find_records, data).tolist()
    if len(bounds) < 2:
        return False
    result = outcome(check_records, data, bounds)
    assert result == in_python(outcome, check_records, data, bounds)
    return result is not None


def examples_agree(payloads):
    """Whether the kernel takes these records. If so, protobuf must find the same."""

    def column(feature):
        arrays = [exact(array) for array in (feature.rows, feature.kinds, feature.counts)]
        return arrays, {kind: exact(np.asarray(values)) for kind, values in feature.values.items()}

    def plain(context, feature_lists):
        lists = {
            name: (exact(rows), exact(sizes), column(steps)) for name, (rows, sizes, steps) in feature_lists.items()
        }
        return {name: column(feature) for name, feature in context.items()}, lists

    bounds = np.cumsum([0] + [len(payload) + 16 for payload in payloads])
    # Without the last checksum, so that AddressSanitizer sees a read that goes past the record.
    records = Records(tfrecords.framed(payloads)[:-4], bounds, None, 0, False)
    if (found := tfrecord_parsing._by_kernel(records.data, *records.payloads)) is None:
        return False
    assert plain(*found) == plain(*in_python(tfrecord_parsing.parse_examples, records))
    return True


def parse_an_example(data):
    return examples_agree([AN_EXAMPLE, data])


class BlockTarget:
    """An input is the size of a block's header as a u16, that header, and the block's body."""

    def __init__(self, path, values):
        self._outline = view_of(sio.write(path, values, mode="overwrite")).table.outline
        (self._file,) = shard_files(path)
        ((_, header, body),) = (found for found in frames_in(self._file) if found[0].kind == BLOCK)
        header = SnapshotTensorMetadata.FromString(header)
        header.ClearField("schema")  # Python parses that, and the other fuzzer reaches it.
        self.values = header.tensor_metadata[-1]
        self.seed = struct.pack("<H", header.ByteSize()) + header.SerializeToString() + body

    def __call__(self, data):
        size = int.from_bytes(data[:2], "little")
        header, body = data[2 : 2 + size], data[2 + size :]
        with contextlib.suppress(DecodeError):
            parsed = SnapshotTensorMetadata.FromString(header)
            if any(tensor.tensor_size_bytes > MOST_BYTES for tensor in parsed.tensor_metadata):
                return False
            # An odd header that protobuf would write differently reaches the kernel as it is.
            if parsed.SerializeToString() == header:
                repair_pages(parsed, body)
                header = parsed.SerializeToString()
        self._file.write_bytes(header + body)
        entries = struct.pack("7Q", 0, ROWS, len(header), len(body), 0, len(header), crc32c(header))
        opener, columns = BlockOpener(self._outline, is_all_1001=True), range(len(self._outline.columns))
        # Half of the inputs are read in place, and the others from fetched buffers.
        path = b"" if len(data) % 2 else bytes(self._file)
        stored = header + body
        files = SimpleNamespace(fetch=lambda needs, _: [stored[start : start + size] for _, start, size, _ in needs])
        gathering = KernelReader(opener, files, struct.pack("2q", 0, ROWS), paths_are_fixed=True)
        gathering._describe = lambda shard: KernelShard(path, entries, inflate_plainly, lambda id: SPELLINGS)
        starts, stops = np.array([[7, 0, ROWS - 1, 7], [9, ROWS, ROWS, 8]])
        one = gathering.read_one(5, columns)
        chunk = gathering.read(starts, stops, columns, in_a_pass=False)
        if not isinstance(chunk, Chunk):
            return False
        block = opener.open(header, BlockPlace(ROWS, len(header), len(body)), "", lambda id: ANY_DICTIONARY)
        twin = in_python(block.read, Loaded(len(header), body), 0, ROWS, columns)
        rows = [7, 8, *range(ROWS), ROWS - 1, 7]
        uncut = gathering.read_uncut(starts, stops, columns, None).take(np.arange(len(rows)))
        assert [list(map(exact, own)) for own in uncut.columns] == [list(map(exact, own)) for own in chunk.columns]
        for number, arrays in enumerate(map(as_varlen, twin.columns)):
            sizes, picks = np.diff(arrays.offsets)[rows], np.array(rows)
            wanted = ItemRanges(number, picks, sizes // 3, sizes - sizes // 3)
            (items,) = gathering.read_items([number], np.array(wanted[1:]))
            assert exact(items) == exact(in_python(block.read_items, Loaded(len(header), body), wanted))
        for ours, theirs, value in zip(chunk.columns, twin.columns, one, strict=True):
            assert [exact(row) for row in (*ours, value)] == [exact(theirs[row]) for row in (*rows, 5)]
        return True


class KernelTargets:
    def __init__(self, folder):
        elements = varied(ROWS)
        columns = {key: [element[key] for element in elements] for key in elements[0] if key != "text"}
        columns["text"] = [element["text"][:30] for element in elements]
        columns["strings"] = [np.array([b"ab" * row, b""] * (row % 3), object).reshape(-1, 2) for row in range(ROWS)]
        columns["ranks"] = [np.full((2,) * (row % 3), row) for row in range(ROWS)]
        self._blocks = [BlockTarget(folder / key, values) for key, values in columns.items()]
        # A block as small as this would get no dictionary of its own.
        with (
            mock.patch.object(
                block_encoding, "trainer_for", lambda *arguments: DictionaryTrainer("".join(prose(600)).encode(), 1)
            ),
            mock.patch.object(encoding_choice, "_WORTH_A_DICTIONARY", 0),
        ):
            self._blocks.append(BlockTarget(folder / "prose", [text[:40] for text in prose(ROWS)]))
        assert way_of(self._blocks[-1].values) == "phrases"
        self._targets = [decode_a_page, encode_values, scan_records, parse_an_example, *self._blocks]

    def seeds(self):
        seeds = [bytes([FIRST_BLOCK + number]) + block.seed for number, block in enumerate(self._blocks)]
        seeds.append(bytes([RECORDS, 1]) + (struct.pack("<Q4x", 3) + b"abc\0\0\0\0") * 9)
        seeds.append(bytes([EXAMPLES]) + AN_EXAMPLE)
        for codec in range(2, 9):
            for width in {4: (4, 8), 7: (1,)}.get(codec, (1, 2, 4, 8)):
                values = (
                    np.append(np.arange(70) % 11, 200).astype(f"{'f' if codec == 4 else 'u'}{width}").view(np.uint8)
                )
                parameter = Patching(0, 1, 3).parameter if codec == Stream.PATCHED else 2
                start = ENCODING.pack(codec, width, 1024, parameter, len(values), 0, 4)
                stored, _ = encode_pages(values, with_encoding(start)[0], PHRASES.successors)
                seeds += [bytes([PAGES]) + start + bytes(stored), bytes([VALUES]) + start + bytes(values)]
        return seeds

    def run(self, data):
        """Whether the kernel took the input."""
        return bool(data) and data[0] < len(self._targets) and self._targets[data[0]](data[1:])
