"""The importer of tars, in which the files that share a name up to its first dot are one element, and its tar reader.

tarfile parses the headers. Left to itself, it takes a cut or a damaged header for the end of the archive.

In most tars a sample's files are neighbours and no links, so the import bets on that and streams. If a member proves it
wrong, the import starts over, once, and gathers each tar's samples from a temporary copy of its members.
"""

import posixpath
import re
import tarfile
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

from snapshot_io._base.errors import IncompleteSnapshotError, Problem, refuse_lfs_pointer
from snapshot_io._base.limits import KIB, MAX_IMPORTED_FILE_BYTES, MAX_OPTIONAL_KEYS, MAX_TAR_HEADER_BYTES, MIB
from snapshot_io._catalog.discovery import kind_by_name
from snapshot_io._interchange.importer import Elements, Importer, Pieces, StartOver
from snapshot_io._interchange.source_file import SourceFile, place_of_offset

_BLOCK = tarfile.BLOCKSIZE
_ZEROS = bytes(_BLOCK)
_CUT = "the tar ends before its end marker, so it has been cut short"
_WITHOUT_DATA = (tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)
_PART_OF_A_FILE = b"M"  # In a tar of several volumes.
_KEY = "__key__"
_PIECE_BYTES, _PIECE_SAMPLES = MIB, 1024
_GATHERED = "gathered"
_BUCKETS = 1024
_MOST_LINKS = 40  # In a chain, as in Linux.
_ABOUT_THE_TAR = re.compile(r"(\./)?(__[^/]*__($|/)|__MACOSX/)")
_NOTE = re.compile(
    r"(README|LICEN[CS]E|NOTICE)(\.(txt|md|rst))?|COPYING|AUTHORS|VERSION|MANIFEST|(MD5|SHA\d+)SUMS|_SUCCESS"
)
_UNPACK = 'unpack the tar for the format "files"'


class TarMember(NamedTuple):
    """A file in a tar.

    `data` is None for a link or a device. A link's `target` is a name in the tar, unless it leads out of that.
    """

    name: str
    data: bytes | None
    place: str
    target: str | None = None


class _ForwardStream:
    """A stream that goes only forward, and in which a read gives all that was asked for or raises."""

    def __init__(self, stream: BinaryIO, file: SourceFile, is_compressed: bool) -> None:
        self._stream, self._file, self._is_compressed = stream, file, is_compressed
        self._position = 0
        self._held = b""  # A block that has been looked at.
        self.header_start: int | None = None

    def place(self, offset: int) -> str:
        return place_of_offset(offset, self._is_compressed)

    def read(self, size: int) -> bytes:
        if self.header_start is not None and not 0 <= size <= self.header_start + MAX_TAR_HEADER_BYTES - self._position:
            reason = f"a member's headers are over the limit of {MAX_TAR_HEADER_BYTES:,} bytes"
            raise self._file.unsupported(self.place(self.header_start), reason)
        if not self._is_compressed and self._position + size > self._file.size:
            raise self._file.damaged(self.place(self._file.size), _CUT)
        data, self._held = self._held[:size], self._held[size:]
        data += self._stream.read(size - len(data))
        self._position += len(data)
        if len(data) < size:
            raise self._file.damaged(self.place(self._position), _CUT)
        return data

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int) -> None:
        if offset < self._position:
            raise self._file.damaged(self.place(self._position), "a member's sizes don't agree")
        while self._position < offset:
            self.read(min(offset - self._position, 64 * KIB))

    def find_header(self) -> bool:
        """Pass any end marker, and say whether a header follows. One does where tars have been joined end to end."""
        start = self._position
        while (block := self._stream.read(_BLOCK)) == _ZEROS:
            self._position += _BLOCK
        zeros = self._position - start
        if len(block) < _BLOCK:
            if not zeros or any(block):
                raise self._file.damaged(self.place(self._position + len(block)), _CUT)
            return False
        if zeros == _BLOCK:
            raise self._file.damaged(self.place(start), "a member's header is blank")
        self._held = block
        return True


def _is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


class _HeaderParser(tarfile.TarFile):
    """The TarFile that `TarInfo.fromtarfile` needs. It reads nothing of its own accord, and lists no members."""

    def next(self) -> None:
        return None


def members_of(file: SourceFile) -> Iterator[TarMember]:
    """All but the folders. A name that isn't UTF-8 has the escapes of `os.fsdecode`."""
    compression = None if _is_header(file.read(0, _BLOCK)) else file.compression()
    with file.open_through(compression) as plain:
        stream = _ForwardStream(plain, file, compression is not None)
        tar = _HeaderParser(fileobj=stream, encoding="utf-8", errors="surrogateescape")  # type: ignore[arg-type]
        while stream.find_header():
            stream.header_start = stream.tell()
            place = stream.place(stream.tell())
            try:
                info = tarfile.TarInfo.fromtarfile(tar)
            except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
                raise file.damaged(place, f"a member's header can't be read ({error})") from None
            stream.header_start = None
            if info.isreg():
                yield TarMember(info.name, _data_of(info, stream, file, place), place)
            elif info.type in _WITHOUT_DATA:
                folder = posixpath.dirname(info.name) if info.issym() else ""
                target = posixpath.join(folder, info.linkname) if info.issym() or info.islnk() else None
                yield TarMember(info.name, None, place, target)
            elif info.type == _PART_OF_A_FILE:
                raise file.unsupported(place, "the tar is one of several volumes", "Unpack them, and make one tar.")
            stream.seek(tar.offset)


def _data_of(info: tarfile.TarInfo, stream: _ForwardStream, file: SourceFile, place: str) -> bytes:
    if info.size > MAX_IMPORTED_FILE_BYTES:
        raise file.unsupported(place, f"{info.name!r} has {info.size:,} bytes, over the limit of 2 GiB", "Split it.")
    stretches: Any = [(0, info.size)] if info.sparse is None else info.sparse
    if any(start < 0 or not 0 <= size <= info.size - start for start, size in stretches):
        raise file.damaged(place, f"the sizes of {info.name!r} don't agree")
    if info.sparse is None:
        whole = stream.read(info.size)
        if whole.startswith(b"version"):
            refuse_lfs_pointer(f"{info.name!r} in {file.name}", whole)
        return whole
    data = bytearray(info.size)
    for start, size in stretches:
        data[start : start + size] = stream.read(size)
    return bytes(data)


class _Sample(NamedTuple):
    """The files of one element."""

    key: str
    members: dict[str, TarMember]  # By ending.

    @property
    def place(self) -> str:
        return next(iter(self.members.values())).place


class WebDatasetImporter(Importer):
    """The importer of tars in WebDataset's layout."""

    def prepare(self) -> None:
        # A resume keeps the stored samples only if they were read as this source needs.
        if self.request.stored is not self.request.appended_to:
            with suppress(StartOver):
                deque(self.pieces(0), maxlen=0)

    def pieces(self, skip: int) -> Pieces:
        seen = _SeenEndings()
        for file in self.files:
            samples: list[_Sample] = []
            size = 0
            for sample in _gathered(file) if self.form == _GATHERED else _adjacent_samples(members_of(file), file):
                is_apart = seen.is_apart(sample, file)
                own = [member.data for member in sample.members.values()]
                if self.form != _GATHERED and (is_apart or None in own):
                    self.form = _GATHERED
                    raise StartOver
                if skip:
                    skip -= 1
                    continue
                samples.append(sample)
                size += sum(map(len, filter(None, own)))
                if size >= _PIECE_BYTES or len(samples) >= _PIECE_SAMPLES:
                    yield _piece(samples, file)
                    samples, size = [], 0
            if samples:
                yield _piece(samples, file)


def _piece(samples: list[_Sample], file: SourceFile) -> Elements:
    elements = [{_KEY: key, **{ending: member.data for ending, member in members.items()}} for key, members in samples]
    return Elements(elements, file, lambda row: samples[row].place)


class _EndingsByKey:
    """The latest endings of each key of one tar, in 12 bytes a key: its hash, and the number of its set of endings."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._numbers: dict[frozenset[str], int] = {}
        self._sets: list[frozenset[str]] = []

    def _place(self, key: str) -> tuple[bytearray, bytes]:
        return self._buckets[hash(key) % _BUCKETS], hash(key).to_bytes(8, "little", signed=True)

    def get(self, key: str) -> frozenset[str] | None:
        bucket, hashed = self._place(key)
        at = bucket.rfind(hashed)
        return None if at < 0 else self._sets[int.from_bytes(bucket[at + 8 : at + 12], "little")]

    def put(self, key: str, endings: frozenset[str]) -> None:
        if (number := self._numbers.setdefault(endings, len(self._sets))) == len(self._sets):
            self._sets.append(endings)
        bucket, hashed = self._place(key)
        bucket += hashed + number.to_bytes(4, "little")


class _SeenEndings:
    """The endings that each key has had, in the tar that is being read and in the one before it."""

    def __init__(self) -> None:
        self._file: SourceFile | None = None
        self._endings, self._earlier = _EndingsByKey(), _EndingsByKey()

    def is_apart(self, sample: _Sample, file: SourceFile) -> bool:
        """Whether it is more of an earlier sample. A key that comes again with one of its endings is a new one."""
        if file is not self._file:
            self._file, self._earlier, self._endings = file, self._endings, _EndingsByKey()
        own = frozenset(sample.members)
        earlier = self._earlier.get(sample.key)
        # Keys may start anew in each tar, with a JPEG in one and a PNG in the next.
        if earlier and own.isdisjoint(earlier) and not (_has_media(own) and _has_media(earlier)):
            reason = f"the sample {sample.key!r} has other files in the tar before this one"
            advice = "Put each sample's files in one tar, or convert the tars one by one."
            raise file.unsupported(sample.place, reason, advice)
        is_apart = own.isdisjoint(self._endings.get(sample.key) or own)
        self._endings.put(sample.key, own)
        return is_apart


def _has_media(endings: Iterable[str]) -> bool:
    return any(kind_by_name(f".{ending}") == "media" for ending in endings)


def _keyed(members: Iterable[TarMember], file: SourceFile) -> Iterator[tuple[str, str, TarMember]]:
    for member in members:
        folder, slash, base_name = member.name.rpartition("/")
        stem, dot, ending = base_name.partition(".")
        is_device = member.data is None and member.target is None
        if not stem or is_device or _ABOUT_THE_TAR.match(member.name) or _NOTE.fullmatch(base_name):
            continue
        if not dot:
            reason = f"{member.name!r} has no ending, which would name its field in a sample"
            raise file.unsupported(member.place, reason, f"Give it one, or {_UNPACK}.")
        yield folder + slash + stem, ending.lower(), member


def _adjacent_samples(members: Iterable[TarMember], file: SourceFile) -> Iterator[_Sample]:
    """A sample for each group of neighbours with one key."""
    for key, group in groupby(_keyed(members, file), lambda keyed: keyed[0]):
        sample = _Sample(key, {})
        for _, ending, member in group:
            if ending in sample.members or ending == _KEY:
                reason = f"{member.name!r} gives the sample {key!r} a second {ending!r}"
                raise file.damaged(member.place, reason, "Give each file of a sample an ending of its own.")
            _add(sample, ending, member, file)
        yield sample


def _add(sample: _Sample, ending: str, member: TarMember, file: SourceFile) -> None:
    if len(sample.members) >= MAX_OPTIONAL_KEYS:
        reason = f"the sample {sample.key!r} has over {MAX_OPTIONAL_KEYS:,} files, which is the limit"
        advice = f"A key ends at the first dot of a name. Rename the files, or {_UNPACK}."
        raise file.unsupported(member.place, reason, advice)
    sample.members[ending] = member


def _gathered(file: SourceFile) -> Iterator[_Sample]:
    """In the order of their first files."""
    with tempfile.TemporaryFile() as copy:
        members = []
        spans: dict[str, tuple[int, int]] = {}  # In the copy, by the members' places.
        for member in members_of(file):
            if member.data is not None:
                spans[member.place] = copy.tell(), copy.write(member.data)
            members.append(member._replace(data=member.data and b""))
        by_name = {posixpath.normpath(member.name): member for member in members}

        def filled(member: TarMember) -> TarMember:
            offset, size = spans[_followed(member, by_name.get, file).place]
            copy.seek(offset)
            return member._replace(data=copy.read(size))

        for sample in _joined(_adjacent_samples(members, file), file):
            yield _Sample(sample.key, {ending: filled(member) for ending, member in sample.members.items()})


def _joined(groups: Iterable[_Sample], file: SourceFile) -> list[_Sample]:
    samples: list[_Sample] = []
    latest: dict[str, _Sample] = {}
    for group in groups:
        if (sample := latest.get(group.key)) is not None and sample.members.keys().isdisjoint(group.members):
            for ending, member in group.members.items():
                _add(sample, ending, member, file)
        else:
            samples.append(group)
            latest[group.key] = group
    return samples


def _followed(link: TarMember, find: Callable[[str], TarMember | None], file: SourceFile) -> TarMember:
    """The member that has the data. Nothing outside the tar is ever read."""
    member: TarMember | None = link
    for _ in range(_MOST_LINKS):
        if member is not None and member.data is not None:
            return member
        member = find(posixpath.normpath(member.target)) if member is not None and member.target else None
    what = f"{file.at(link.place)}: {link.name!r} is a link to {link.target!r}, which is no file in the tar."
    raise IncompleteSnapshotError(Problem(what, "Make the tar with --dereference."))
