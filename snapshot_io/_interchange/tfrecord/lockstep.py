"""Protobuf's wire format in numpy. Each step reads one field of thousands of messages, with a cursor for each.

Only length-delimited fields with one-byte tags are read. Anything else raises IrregularMessage, and goes to protobuf.
"""

from typing import NamedTuple

import numpy as np

from snapshot_io._base.errors import Malformed
from snapshot_io._base.limits import KIB
from snapshot_io._codecs.wire import read_varint
from snapshot_io._columns.columns import object_array
from snapshot_io._columns.containers import offsets_of, ranges_joined
from snapshot_io._columns.dtypes import INT64, UINT8, Array

FIELD_1, FIELD_2, FIELD_3 = 0x0A, 0x12, 0x1A  # As tags.

_FEW_CURSORS = 32  # A step in numpy costs as much as this many in Python.
_LONG_SPAN = 64
_LONGEST_HASHED = 128
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_VARINT_PIECE = 128 * KIB
_LONGEST_VARINT = 10


class IrregularMessage(Exception):
    """The error for a message that is damaged, or is not laid out as the usual writers do it."""


class ByteSpans(NamedTuple):
    """Some byte ranges of a buffer."""

    starts: Array
    stops: Array

    def take(self, index: Array) -> "ByteSpans":
        return ByteSpans(self.starts[index], self.stops[index])


class WireReader:
    """A reader of many messages in one buffer, in which at least 8 bytes come before the first."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._bytes = np.frombuffer(data, UINT8)

    def first_tags(self, messages: ByteSpans) -> Array:
        """It is 0 for an empty message."""
        return np.asarray(self._bytes.take(messages.starts, mode="clip") * (messages.starts < messages.stops))

    def first(self, messages: ByteSpans, tag: int | None) -> ByteSpans:
        """The content of the field that each message starts with. A `tag` of None has been checked already."""
        if tag is not None and (self._bytes.take(messages.starts, mode="clip") != tag).any():
            raise IrregularMessage
        byte = self._bytes[1:].take(messages.starts, mode="clip")
        starts, sizes, shift = messages.starts + 2, (byte & 127).astype(INT64), 0
        while (goes_on := byte > 127).any():
            shift += 7
            if shift > 28:
                raise IrregularMessage
            byte = self._bytes.take(starts, mode="clip") * goes_on
            sizes |= (byte & 127).astype(INT64) << shift
            starts += goes_on
        stops = starts + sizes
        if (stops > messages.stops).any():
            raise IrregularMessage
        return ByteSpans(starts, stops)

    def first_if(self, messages: ByteSpans, has_it: Array) -> ByteSpans:
        """Like `first`, with an empty span at the start of each message that is said not to have the field."""
        if has_it.all():
            return self.first(messages, None)
        contents = ByteSpans(messages.starts.copy(), messages.starts.copy())
        if has_it.any():
            contents.starts[has_it], contents.stops[has_it] = self.first(messages.take(has_it), None)
        return contents

    def repeated(self, messages: ByteSpans) -> tuple[Array, ByteSpans]:
        """For messages that have nothing but field 1: how often each has it, and all those contents in order."""
        counts = np.zeros(len(messages.starts), INT64)
        owners = np.flatnonzero(messages.starts < messages.stops)
        left = messages if len(owners) == len(counts) else messages.take(owners)
        steps: list[tuple[Array, ByteSpans]] = []
        while len(owners) > _FEW_CURSORS:
            contents = self.first(left, FIELD_1)
            steps.append((owners, contents))
            left = ByteSpans(contents.stops, left.stops)
            goes_on = left.starts < left.stops
            if not goes_on.all():
                counts[owners] = len(steps)
                owners, left = owners[goes_on], left.take(goes_on)
        if len(steps) == 1 and not len(owners):
            return counts, steps[0][1]
        rests = list(map(self._walk, left.starts.tolist(), left.stops.tolist()))
        counts[owners] = [len(steps) + len(rest) // 2 for rest in rests]
        offsets = offsets_of(counts)
        found = ByteSpans(np.empty(offsets[-1], INT64), np.empty(offsets[-1], INT64))
        for number, (stepped, contents) in enumerate(steps):
            places = offsets[stepped] + number
            found.starts[places], found.stops[places] = contents
        places = ranges_joined(offsets[owners] + len(steps), offsets[owners + 1])
        bounds = np.array([bound for rest in rests for bound in rest], INT64)
        found.starts[places], found.stops[places] = bounds[0::2], bounds[1::2]
        return counts, found

    def _walk(self, position: int, stop: int) -> list[int]:
        """One message of `repeated`: the start and the stop of each content in turn."""
        data, bounds = self._data, []
        try:
            while position < stop and data[position] == FIELD_1:
                size, start = data[position + 1], position + 2
                if size > 127:
                    size, start = read_varint(data, position + 1)
                position = start + size
                bounds += [start, position]
        except (IndexError, Malformed):
            raise IrregularMessage from None
        if position != stop:
            raise IrregularMessage
        return bounds

    def strings(self, spans: ByteSpans) -> Array:
        data = self._data
        return object_array([data[a:b] for a, b in zip(spans.starts.tolist(), spans.stops.tolist(), strict=True)])

    def numbered(self, spans: ByteSpans) -> tuple[list[bytes], Array]:
        """The distinct strings among some short ones, and the number of each span's string among those."""
        sizes = spans.stops - spans.starts
        if 0 < (longest := int(sizes.max(initial=0))) <= _LONGEST_HASHED:
            words = self._words(spans, sizes, longest)
            hashes = sizes.astype(np.uint64)
            for word in words:
                hashes = (hashes * _HASH_FACTOR) ^ word
            ordered = np.sort(hashes)
            distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
            numbers = distinct.searchsorted(hashes)
            samples = np.empty(len(distinct), INT64)
            samples[numbers] = np.arange(len(numbers))
            if all((part[samples].take(numbers) == part).all() for part in (sizes, *words)):
                return self.strings(spans.take(samples)).tolist(), numbers
        known: dict[bytes, int] = {}
        numbers = np.array([known.setdefault(string, len(known)) for string in self.strings(spans)], INT64)
        return list(known), numbers

    def _words(self, spans: ByteSpans, sizes: Array, longest: int) -> list[Array]:
        """Words of 8 bytes that between them cover each span, and hold nothing from outside it."""
        at_every_byte = np.ndarray(len(self._data) - 7, "<u8", self._data, strides=1)
        last = spans.stops - 8
        outside = (np.maximum(8 - sizes, 0) * 8).astype(np.uint64)
        return [at_every_byte[np.minimum(spans.starts + at, last)] >> outside for at in range(0, longest, 8)]

    def _joined(self, spans: ByteSpans, sizes: Array) -> Array:
        """The spans' bytes, end to end."""
        total = int(sizes.sum())
        if not total:
            return np.empty(0, UINT8)
        if total == (size := int(sizes.max())) * len(sizes):
            at_every_byte = np.ndarray(len(self._data) - size + 1, f"V{size}", self._data, strides=1)
            return np.asarray(at_every_byte[spans.starts].view(UINT8))
        if total < _LONG_SPAN * len(sizes):
            return self._bytes.take(ranges_joined(*spans))
        pieces = map(memoryview(self._data).__getitem__, map(slice, spans.starts.tolist(), spans.stops.tolist()))
        return np.frombuffer(b"".join(pieces), UINT8)

    def floats(self, packed: ByteSpans) -> tuple[Array, Array]:
        """How many floats each span has, and all of them with their exact bits."""
        sizes = packed.stops - packed.starts
        if (sizes & 3).any():
            raise IrregularMessage
        return sizes >> 2, self._joined(packed, sizes).view("<f4")

    def integers(self, packed: ByteSpans) -> tuple[Array, Array]:
        """How many varints each span has, and all of them."""
        sizes = packed.stops - packed.starts
        if ((self._bytes.take(packed.stops - 1) > 127) & (sizes > 0)).any():
            raise IrregularMessage
        data = self._joined(packed, sizes)
        is_last = data < 128
        if is_last.all():
            return sizes, data.astype(INT64)
        values = np.empty(np.count_nonzero(is_last), INT64)
        offsets = offsets_of(sizes)
        before = np.full(len(offsets), len(values), INT64)  # How many values come before each span.
        start = done = 0
        while start < len(data):
            stop = min(start + _VARINT_PIECE, len(data))
            stop += int(is_last[stop - 1 : stop + _LONGEST_VARINT].argmax())
            if not is_last[stop - 1]:
                raise IrregularMessage
            firsts = np.flatnonzero(np.append(True, is_last[start : stop - 1]))
            values[done : done + len(firsts)] = _varint_at_every_byte(data[start:stop]).take(firsts)
            inside = slice(*offsets.searchsorted([start, stop]))
            before[inside] = done + firsts.searchsorted(offsets[inside] - start)
            start, done = stop, done + len(firsts)
        return np.diff(before), values


def _varint_at_every_byte(data: Array) -> Array:
    """Item i is the varint that starts at byte i. Each round doubles the number of bytes that are taken in."""
    numbers, goes_on = data & 127, data > 127
    for reach, dtype in ((1, np.uint16), (2, np.uint32), (4, np.uint64), (8, np.uint64)):
        if not goes_on.any():
            break
        if reach == 8 and (goes_on[:-2] & goes_on[2:]).any():
            raise IrregularMessage  # Ten bytes in a row say that more follow.
        upper: Array = (numbers[reach:] * goes_on[:-reach]).astype(dtype, copy=False)
        upper *= dtype(1 << 7 * reach)
        numbers = numbers.astype(dtype, copy=False)
        numbers[:-reach] |= upper
        goes_on[:-reach] = goes_on[:-reach] & goes_on[reach:]
    return np.asarray(numbers)
