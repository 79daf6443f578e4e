"""The values in a JSON Lines file, or in a file that is one JSON array, some at a time."""

import contextlib
import io
import json
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any

import msgspec

from snapshot_io._errors import Malformed, SnapshotError
from snapshot_io._interchange.importer import Elements
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.text import text_pieces
from snapshot_io._limits import KIB, MAX_DEPTH, MAX_JSON_LINE, MIB
from snapshot_io._store.foreign import ending_of

# So few values are alive at once that they stay in the processor's cache, and the garbage collector has little to do.
_PIECE_BYTES = 64 * KIB
_LOOKAHEAD = 4 * MIB  # For telling one array from lines that are arrays.
_LONGEST_TOKEN = 12  # An error this near the end of the text may come from where it was cut, as in -Infinit.
_SHOWN_CHARACTERS = 20
_BLANK = " \t\n\ufeff"  # Files that were joined have a byte order mark at the start of each.
_SPACE = re.compile(r"[ \t\n]*")
_AFTER_ITEM = re.compile(r"[ \t\n]*(?:(\])|,[ \t\n]*)")
# msgspec is several times as quick as Python's parser, which decides about all that msgspec refuses, such as NaN.
_decode_quickly = msgspec.json.Decoder().decode
_REFUSALS = (msgspec.MsgspecError, ValueError, RecursionError)
_decoder = json.JSONDecoder()


class JsonFile:
    """`to_skip` counts down as values are passed over. Lines are passed over without being parsed."""

    def __init__(self, file: SourceFile, to_skip: int = 0) -> None:
        self.to_skip = to_skip
        self._file = file
        self._line = 1  # Of the first text that hasn't been dealt with.

    def values(self) -> Generator[Elements, None, None]:
        with self._file.open_through(self._compression()) as stream:
            pieces = _with_newlines(text_pieces(stream, _PIECE_BYTES))
            start = self._start(pieces)
            pieces = chain(start, pieces)
            yield from self._items(pieces) if self._is_one_array(start) else self._lines(pieces)

    def _compression(self) -> str | None:
        compression = self._file.compression()
        # A line may be a number such as 80, which looks like the start of zlib.
        return None if compression == "zlib" and self._file.read(0, 1) == b"8" else compression

    def _start(self, pieces: Iterator[str | Malformed]) -> list[str | Malformed]:
        """The first pieces: up to the first value, and if that is an array, up to the next line that has something."""
        start: list[str | Malformed] = []
        size, is_past_first_line = 0, False
        for piece in pieces:
            if isinstance(piece, Malformed):
                return [*start, piece]
            if not start:
                blank, piece = piece, piece.lstrip(_BLANK)
                self._line += blank.count("\n", 0, len(blank) - len(piece))
                size += len(blank) - len(piece)
                if size > MAX_JSON_LINE:
                    raise self._too_long("line")
                if not piece:
                    continue
                size = 0
            start.append(piece)
            size += len(piece)
            rest = piece if is_past_first_line else piece.partition("\n")[2]
            is_past_first_line = is_past_first_line or "\n" in piece
            if not str(start[0]).startswith("[") or rest.strip(_BLANK) or size > _LOOKAHEAD:
                break
        return start

    def _is_one_array(self, start: list[str | Malformed]) -> bool:
        text = "".join(piece for piece in start if isinstance(piece, str))
        if not text.startswith("["):
            return False
        first_line, _, rest = text.partition("\n")
        if not rest.strip(_BLANK):
            return ending_of(self._file.base_name) not in ("jsonl", "ndjson", "jsonlines")
        try:
            _decoder.decode(first_line)
        except json.JSONDecodeError as error:
            return error.pos >= len(first_line.rstrip())
        except (ValueError, RecursionError):
            pass
        return False

    def _lines(self, pieces: Iterator[str | Malformed]) -> Iterator[Elements]:
        held: list[str] = []
        held_size = 0
        for piece in chain(pieces, ["\n"]):
            if isinstance(piece, Malformed):
                raise self._undecodable(piece)
            first_end = piece.find("\n")
            held_size += len(piece) if first_end < 0 else first_end
            if held_size > MAX_JSON_LINE:
                raise self._too_long("line")
            if first_end < 0:
                held.append(piece)
                continue
            ended, _, rest = piece.rpartition("\n")
            text = "".join([*held, ended, "\n"])
            held, held_size = [rest], len(rest)
            yield from self._values_of_lines(text)

    def _values_of_lines(self, text: str) -> Iterator[Elements]:
        # BytesIO finds the ends of long lines several times as fast as str.split does.
        lines = io.BytesIO(text.encode()).readlines()
        numbers: Sequence[int] = range(self._line, self._line + len(lines))
        self._line += len(lines)
        values = None
        if not self.to_skip:
            with contextlib.suppress(*_REFUSALS):
                values = list(map(_decode_quickly, lines))
        if values is None:
            pairs = zip(text.split("\n")[:-1], numbers, strict=True)
            numbered = self._after_skipping([pair for pair in pairs if pair[0].strip(_BLANK)])
            values, numbers = list(starmap(self._value_of_line, numbered)), [number for _, number in numbered]
        if values:
            yield Elements(values, self._file, lambda row: f"line {numbers[row]}")

    def _after_skipping(self, items: list[Any]) -> list[Any]:
        skipped = min(self.to_skip, len(items))
        self.to_skip -= skipped
        return items[skipped:]

    def _value_of_line(self, line: str, number: int) -> Any:
        try:
            return _decode_quickly(line)
        except _REFUSALS:
            pass
        try:
            return _decoder.decode(line.lstrip("\ufeff"))
        except json.JSONDecodeError as error:
            advice = "Mend or remove that line."
            if line.strip() == "{":
                advice = "Each value has to be on one line, which `jq -c .` does, or all of them in one array."
            raise self._invalid(error, f"line {number}, column {error.colno}", advice) from None
        except (ValueError, RecursionError) as error:
            raise self._past_limit(error, f"line {number}") from None

    def _items(self, pieces: Iterator[str | Malformed]) -> Iterator[Elements]:
        text, count, is_closed = str(next(pieces))[1:], 0, False
        while not is_closed:
            text, has_ended = self._with_more(text, pieces)
            values, starts, end, is_closed = self._items_in(text, count, has_ended)
            count += len(values)
            values, starts = values[self.to_skip :], self._after_skipping(starts)
            if values:
                yield Elements(
                    values, self._file, partial(_place_of_item, text, starts, self._line, count - len(values))
                )
            self._line += text.count("\n", 0, end)
            text = text[end:]
            if len(text) > MAX_JSON_LINE:
                raise self._too_long("item")
        for piece in chain([text], pieces):
            if isinstance(piece, Malformed):
                raise self._undecodable(piece)
            rest = piece.lstrip(_BLANK)
            self._line += piece.count("\n", 0, len(piece) - len(rest))
            if rest:
                advice = "If each line is an array of its own, give the file the ending .jsonl."
                raise self._file.damaged(f"line {self._line}", "there is more after the end of its array", advice)

    def _with_more(self, text: str, pieces: Iterator[str | Malformed]) -> tuple[str, bool]:
        """At least twice the text, so that a long item isn't parsed over and over. And whether the file has ended."""
        held, size = [text], len(text)
        for piece in pieces:
            if isinstance(piece, Malformed):
                self._line += sum(part.count("\n") for part in held)
                raise self._undecodable(piece)
            held.append(piece)
            size += len(piece)
            if size > min(2 * len(text), MAX_JSON_LINE):
                return "".join(held), False
        return "".join(held), True

    def _items_in(self, text: str, count: int, has_ended: bool) -> tuple[list[Any], list[int], int, bool]:
        """The whole items, where each starts, where the rest of the text starts, and whether the array has ended."""
        values: list[Any] = []
        starts: list[int] = []
        at = _after_space(text, 0)
        if not count and text.startswith("]", at):
            return values, starts, at + 1, True
        try:
            while True:
                value, end = _decoder.raw_decode(text, at)
                if (after := _AFTER_ITEM.match(text, end)) is None:
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, _after_space(text, end))
                values.append(value)
                starts.append(at)
                at = after.end()
                if after[1]:
                    return values, starts, at, True
        except json.JSONDecodeError as error:
            is_cut = error.pos >= len(text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
            if is_cut and not has_ended:
                return values, starts, at, False
            where = _place_of_item(text, [error.pos], self._line, count + len(values), 0)
            raise self._invalid(error, where, "Mend it there, or if the file is cut short, copy it again.") from None
        except (ValueError, RecursionError) as error:
            raise self._past_limit(error, _place_of_item(text, [at], self._line, count + len(values), 0)) from None

    def _invalid(self, error: json.JSONDecodeError, where: str, advice: str) -> SnapshotError:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        found = error.doc[error.pos : error.pos + _SHOWN_CHARACTERS].partition("\n")[0]
        place = repr(found) if found else "its end"
        return self._file.damaged(where, f"it is not valid JSON at {place}: {reason[0].lower()}{reason[1:]}", advice)

    def _undecodable(self, error: Malformed) -> SnapshotError:
        return self._file.damaged(f"line {self._line}", error, "Save the file as UTF-8.")

    def _too_long(self, what: str) -> SnapshotError:
        reason = f"the {what} is over the limit of {MAX_JSON_LINE:,} characters"
        advice = "JSON Lines has one value on each line. For a file that is one array, use the ending .json."
        return self._file.unsupported(f"line {self._line}", reason, advice if what == "line" else "Split it.")

    def _past_limit(self, error: Exception, where: str) -> SnapshotError:
        if isinstance(error, RecursionError):
            return self._file.unsupported(
                where, f"it is nested over {MAX_DEPTH} deep, which is the limit", "Flatten it."
            )
        reason = f"an integer is over Python's limit of {sys.get_int_max_str_digits():,} digits"
        return self._file.unsupported(where, reason, "Put it in quotes.")


def _with_newlines(pieces: Iterator[str]) -> Iterator[str | Malformed]:
    """With any line end as \\n. A failure to decode comes in its turn, so that its line is known."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for piece in pieces:
            yield newlines.decode(piece)
    except Malformed as error:
        yield newlines.decode("", final=True)
        yield Malformed(str(error))


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _place_of_item(text: str, starts: list[int], first_line: int, first_item: int, row: int) -> str:
    line = first_line + text.count("\n", 0, starts[row])
    return f"line {line} (item {first_item + row} of the array)"
