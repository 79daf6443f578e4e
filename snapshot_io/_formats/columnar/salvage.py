"""Salvage of shards frame by frame, which checks every byte and saves what is intact, even with no metadata."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from snapshot_io._base.errors import Malformed, Problem, SnapshotError, SpecError, UnsupportedError, corrupt, incomplete
from snapshot_io._base.threads import run_ahead
from snapshot_io._catalog.metadata import NewerFormatError, elements_of
from snapshot_io._catalog.runs import RESUMED_FOLDER
from snapshot_io._codecs.checksum import checksum
from snapshot_io._columns.columns import Chunk
from snapshot_io._formats.columnar.block_decoding import BlockOpener
from snapshot_io._formats.columnar.dictionaries import (
    Dictionary,
    dictionary_from,
    id_of,
    no_dictionary,
    read_dictionary,
)
from snapshot_io._formats.columnar.frames import (
    BLOCK,
    BLOCK_1001,
    DICTIONARY,
    FRAME_BYTES,
    INDEX,
    START,
    Frame,
    is_1001,
    parse_summary,
    read_header,
    walk_frames,
)
from snapshot_io._formats.columnar.shards import BlockPlace, ShardDescription, ShardIndex, index_from, read_index
from snapshot_io._formats.format import Layout
from snapshot_io._formats.listed_table import check_size
from snapshot_io._formats.table import Findings, Gap, Salvageable
from snapshot_io._proto.snapshot_pb2 import Shard
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.statistics import NeedsValueScan
from snapshot_io._storage.base import InputFile, Loaded, Storage


class _FoundBlock(NamedTuple):
    """A block that a frame or the index has told of."""

    place: BlockPlace
    header: bytes
    record_crc32c: int | None


@dataclass
class _ShardContents:
    """The blocks, index and dictionaries that a walk through a shard has found."""

    total: int | None  # Its number of elements, if that is known.
    blocks: dict[int, _FoundBlock] = field(default_factory=dict)  # By their first element.
    index: ShardIndex | None = None
    schema_1001: str = ""
    dictionaries: dict[int, Dictionary] = field(default_factory=dict)

    def find_dictionary(self, id: int) -> Dictionary:
        if id not in self.dictionaries:
            raise no_dictionary()
        return self.dictionaries[id]


def salvage_shard(
    storage: Storage, name: str, listed: Shard | None, opener: BlockOpener, findings: Findings, threads: int
) -> Iterator[Chunk | Gap]:
    """`listed` is what the manifest says of the shard, if there is a manifest."""
    contents = _find_blocks(storage, name, listed, findings)
    blocks, total = contents.blocks, contents.total
    order = sorted(blocks)
    tasks = (partial(_salvage_block, storage, name, blocks[first], opener, contents) for first in order)
    position = 0
    with closing(run_ahead(tasks, threads)) as results:
        for first, (items, problem) in zip(order, results, strict=True):
            if problem is not None:
                findings.report(problem)
            if first > position:
                yield Gap(first - position)
            if first >= position:
                yield from items
                position = first + blocks[first].place.num_elements
    if total is None or total > position:
        yield Gap(None if total is None else total - position)


def _find_blocks(storage: Storage, name: str, listed: Shard | None, findings: Findings) -> _ShardContents:
    where = storage.describe(name)
    contents = _ShardContents(elements_of(listed) if listed else None)
    own = Findings()
    try:
        with storage.open(name) as file:
            _walk(file, listed, where, contents, own)
            if contents.index is not None:
                _add_copies(file, contents.index, where, contents.blocks, own)
                _check_listed_dictionaries(file, contents.index, where, contents, own)
            elif not own.problems:
                own.report(incomplete(where, "was never finished: it has no index"))
    except NewerFormatError as error:
        own.report(error)
        contents.blocks.clear()
    except SnapshotError as error:
        own.report(error)
    for problem in own.problems:
        findings.report(problem)
    if (total := contents.total) is not None:
        contents.blocks = {at: found for at, found in contents.blocks.items() if at + found.place.num_elements <= total}
    return contents


def _walk(file: InputFile, listed: Shard | None, where: str, contents: _ShardContents, findings: Findings) -> None:
    if listed:
        try:
            check_size(file, listed, where)
        except SnapshotError as error:
            findings.report(error)
    for offset, frame in walk_frames(file, listed.token if listed else None):
        try:
            if isinstance(frame, Malformed):
                raise frame
            _take_frame(offset, frame, read_header(file, offset, frame), where, contents)
        except Malformed as error:
            findings.report(corrupt(where, offset, error))
    if listed and not findings.problems:
        try:
            contents.index = read_index(file, listed, where)
        except Malformed as error:
            findings.report(corrupt(where, error.offset, error))


def _take_frame(offset: int, frame: Frame, header: bytes, where: str, contents: _ShardContents) -> None:
    if frame.kind in (BLOCK, BLOCK_1001):
        place = BlockPlace(frame.num_elements, offset + FRAME_BYTES + len(header), frame.body_bytes)
        contents.blocks[frame.first_element] = _FoundBlock(place, header, frame.body_crc32c)
    elif frame.kind == DICTIONARY:
        contents.dictionaries[id_of(header)] = dictionary_from(header)
    elif frame.kind == START:
        summary = parse_summary(header, where)
        if is_1001(summary):
            # It has the shapes of the first block only.
            with suppress(Malformed, UnsupportedError):
                contents.schema_1001 = Schema.from_json(summary.schema_1001).admitted().to_json()
    elif frame.kind == INDEX:
        summary = parse_summary(header, where)
        if is_1001(summary):
            contents.schema_1001 = summary.schema_1001
        if contents.total is None:
            contents.total = frame.first_element
        contents.index = index_from(summary, offset, frame)


def _add_copies(
    file: InputFile, index: ShardIndex, where: str, blocks: dict[int, _FoundBlock], findings: Findings
) -> None:
    """The index repeats each block's header, so either can stand in for the other."""
    try:
        file = Loaded(index.body_offset, index.read_body(file))
    except Malformed as error:
        findings.report(corrupt(where, error.offset, error))
    for number in range(index.num_blocks):
        first, place = index.start_list[number], index.place(number)
        try:
            copy = _FoundBlock(place, index.header(file, number), None)
            if not findings.problems and blocks.get(first, ())[:2] != copy[:2]:
                findings.report(corrupt(where, place.record_offset, "a block differs from its entry in the index"))
            blocks.setdefault(first, copy)
        except Malformed as error:
            if not findings.problems:
                findings.report(corrupt(where, error.offset, error))


def _check_listed_dictionaries(
    file: InputFile, index: ShardIndex, where: str, contents: _ShardContents, findings: Findings
) -> None:
    """A reader goes by the index, which therefore has to lead to every dictionary that the walk has found."""
    for id in list(contents.dictionaries) if not findings.problems else ():
        try:
            read_dictionary(file, index.summary, id)
        except Malformed as error:
            findings.report(corrupt(where, error.offset, error))


def _salvage_block(
    storage: Storage, name: str, found: _FoundBlock, opener: BlockOpener, contents: _ShardContents
) -> tuple[list[Chunk | Gap], SnapshotError | None]:
    place, header, crc = found
    count, offset, size = place
    with storage.open(name) as file:
        record = file.read(offset, size) if offset < file.size() else b""
    problem = None
    if crc is not None and checksum(record) != crc:
        problem = Malformed(f"the checksum of the block's {size} bytes is wrong", offset)
    items: list[Chunk | Gap] = [Gap(count)]
    try:
        block = opener.open(header, place, contents.schema_1001, contents.find_dictionary)
        read = partial(block.read, Loaded(offset, record), columns=range(len(opener.outline.columns)))
        try:
            items = [read(0, count)]
        except Malformed:
            items = list(_intact_rows(read, count))
            raise
    except Malformed as error:
        problem = error
    return items, corrupt(storage.describe(name), problem.offset or offset, problem) if problem else None


def _intact_rows(read: Callable[[int, int], Chunk], count: int) -> Iterator[Chunk | Gap]:
    """Pages have checksums of their own, so the rows that lie outside the damaged ones can still be read."""
    start, step = 0, 1
    while start < count:
        stop = min(start + step, count)
        try:
            yield read(start, stop)
            start, step = stop, step * 2
        except Malformed:
            if stop - start == 1:
                yield Gap(1)
                start = stop
            step = 1


def _joined(schemas: Iterable[Schema]) -> Schema:
    *earlier, joined = schemas  # The latest gives the order of a dict's keys.
    try:
        for schema in earlier:
            joined = joined.joined(schema, "A shard")
    except SpecError:
        raise UnsupportedError("The shards are those of different snapshots") from None
    return joined


def _schema_with_statistics(storage: Storage, name: str, found: ShardDescription) -> Schema:
    """A shard's schema, once its values have shown which wider dtypes hold them. Version 1001 doesn't store that."""
    schemas = [schema.with_root(schema.root.all_observed()) for schema in found.schemas.values()]
    schema = _joined(schemas).admitted()
    root = schema.root.declared(False)
    for item in salvage_shard(storage, name, None, BlockOpener(schema, found.is_1001), Findings(), threads=1):
        if isinstance(item, Chunk):
            root = root.observing(item.columns)
    return schema.with_root(root)


class UnlistedShards(Salvageable):
    """Shards that no manifest lists.

    `descriptions` are by the shards' names, in order. At least one of them has a schema.
    """

    def __init__(self, storage: Storage, descriptions: dict[str, ShardDescription]) -> None:
        self.storage = storage
        self.stated_length = None
        self._names = list(descriptions)
        readable = [(name, found) for name, found in descriptions.items() if found.schemas]
        texts = [found.metadata_json for _, found in readable if found.metadata_json is not None]
        self.metadata_json = texts[-1] if texts else "{}"
        summaries = [found.summary for _, found in readable if found.summary is not None]
        self.layout = Layout.stored_in(summaries[-1]) if summaries else Layout()
        # An empty shard's inferred schema says nothing about the elements of others.
        telling = [(name, found) for name, found in readable if found.has_elements] or readable[-1:]
        # A shard of version 1001 may state the shapes of its first block only.
        self.knows_shapes = not any(found.is_1001 for found in descriptions.values())
        try:
            joined = _joined({text: schema for _, found in telling for text, schema in found.schemas.items()}.values())
        except NeedsValueScan:
            joined = _joined(_schema_with_statistics(storage, name, found) for name, found in telling)
            self.knows_shapes = False
        self.outline = joined if self.knows_shapes else joined.admitted()
        self._opener = BlockOpener(self.outline, all(found.is_1001 for found in descriptions.values()))

    def salvage(self, findings: Findings, threads: int) -> Iterator[Chunk | Gap]:
        last_folder, expected = "", 0
        for name in self._names:
            folder, _, file = name.rpartition("/")
            number = int(file.partition(".")[0])
            goes_on = folder == last_folder or folder.endswith(f"/{RESUMED_FOLDER:08d}.shard")
            if number and not (goes_on and number == expected):
                findings.report(Problem(f"A shard is missing before {self.storage.describe(name)}."))
                yield Gap(None)
            last_folder, expected = folder, number + 1
            yield from salvage_shard(self.storage, name, None, self._opener, findings, threads)
