"""Tars in which the neighbouring files that share a name, up to its first dot, are one sample."""

import re
import warnings
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from snapshot_io._interchange.importer import Elements, Importer, Pieces
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.tars import Member, members_of
from snapshot_io._limits import MAX_OPTIONAL_KEYS, MIB

_KEY = "__key__"
_PIECE_BYTES, _PIECE_SAMPLES = MIB, 1024
_WATCHED_KEYS = 1024  # The first of each tar, which bounds the memory.
_ABOUT_THE_TAR = re.compile(r"__[^/]*__($|/)|__MACOSX/")


class _Sample(NamedTuple):
    element: dict[str, Any]
    place: str
    size: int


class WebDatasetImporter(Importer):
    def read(self, skip: int) -> Pieces:
        left_out, scattered = _LeftOut(), _Scattered()
        for file in self.files:
            samples: list[_Sample] = []
            size = 0
            for sample in scattered.watched(_samples_in(file, left_out), file):
                if skip:
                    skip -= 1
                    continue
                samples.append(sample)
                size += sample.size
                if size >= _PIECE_BYTES or len(samples) >= _PIECE_SAMPLES:
                    yield _piece(samples, file)
                    samples, size = [], 0
            if samples:
                yield _piece(samples, file)
        left_out.warn()


def _piece(samples: list[_Sample], file: SourceFile) -> Elements:
    return Elements([sample.element for sample in samples], file, lambda row: samples[row].place)


class _LeftOut:
    """The members that a user may have meant as data, but that belong to no sample."""

    def __init__(self) -> None:
        self._count = 0
        self._first = ""

    def add(self, member: Member, file: SourceFile, reason: str) -> None:
        self._count += 1
        self._first = self._first or f"{member.name!r} in {file.name}, which {reason}"

    def warn(self) -> None:
        if self._count:
            warnings.warn(
                f"Left out {self._count:,} of the tars' members. The first is {self._first}. To keep links, make the "
                "tar with --dereference and --hard-dereference.",
                stacklevel=2,
            )


class _Scattered:
    """Warns once if a sample's files aren't neighbours, as when `tar` has taken a folder's files in any order."""

    def __init__(self) -> None:
        self._has_warned = False

    def watched(self, samples: Iterator[_Sample], file: SourceFile) -> Iterator[_Sample]:
        endings: dict[str, tuple[str, ...]] = {}
        for sample in samples:
            key, own = sample.element[_KEY], tuple(sample.element)[1:]
            if not self._has_warned and key in endings and set(own).isdisjoint(endings[key]):
                self._has_warned = True
                warnings.warn(
                    f"{file.at(sample.place)}: the files of {key!r} are not neighbours, so they become separate "
                    "samples. To keep each sample's files together, make the tar with --sort=name.",
                    stacklevel=2,
                )
            if len(endings) < _WATCHED_KEYS:
                endings[key] = own
            yield sample


def _keyed_members(file: SourceFile, left_out: _LeftOut) -> Iterator[tuple[str, str, Member]]:
    for member in members_of(file):
        folder, slash, base_name = member.name.rpartition("/")
        stem, dot, ending = base_name.partition(".")
        if not stem or _ABOUT_THE_TAR.match(member.name):
            continue
        if member.data is None:
            left_out.add(member, file, "is a link or a device")
        elif not dot:
            left_out.add(member, file, "has no ending")
        else:
            yield folder + slash + stem, ending.lower(), member


def _samples_in(file: SourceFile, left_out: _LeftOut) -> Iterator[_Sample]:
    for key, members in groupby(_keyed_members(file, left_out), lambda keyed: keyed[0]):
        element: dict[str, Any] = {_KEY: key}
        place, size = "", 0
        for _, ending, member in members:
            if ending in element:
                reason = f"{member.name!r} gives the sample {key!r} a second {ending!r}"
                raise file.damaged(member.place, reason, "Give each file of a sample an ending of its own.")
            if len(element) > MAX_OPTIONAL_KEYS:
                reason = f"the sample {key!r} has over {MAX_OPTIONAL_KEYS:,} files, which is the limit"
                advice = (
                    'A key ends at the first dot of a name. Rename the files, or unpack them for the format "files".'
                )
                raise file.unsupported(member.place, reason, advice)
            element[ending] = member.data
            place, size = place or member.place, size + len(member.data or b"")
        yield _Sample(element, place, size)
