"""The importer of JSON Lines, and of files that are one JSON array or one object around the records.

Which fields need a JsonSpec can show on any line. Most files show it early or never, so the import bets on the first
lines. If a later one proves that wrong, the rest is surveyed without being written, and the import starts over, once.
"""

import codecs
import io
import json
import re
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain, pairwise, starmap
from typing import Any, BinaryIO

import msgspec

from snapshot_io._base.errors import Malformed, Problem, SnapshotError
from snapshot_io._base.limits import KIB, MAX_DEPTH, MAX_JSON_LINE, MIB
from snapshot_io._catalog.discovery import ending_of
from snapshot_io._columns.nests import Path
from snapshot_io._interchange.importer import Elements, Importer, ImportRequest, Pieces, Section, StartOver
from snapshot_io._interchange.json_survey import QuickJsonSurvey
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._schema.kinds.json import JsonSpec
from snapshot_io._schema.schema import Schema
from snapshot_io._schema.selection import branches

# So few values are alive at once that they stay in the processor's cache, and the garbage collector has little to do.
_PIECE_BYTES = 64 * KIB
_LOOKAHEAD = 4 * MIB  # For telling one array or object from lines that are such.
_LONGEST_TOKEN = 12  # An error this near the end of the text may come from where it was cut, as in -Infinit.
_SHOWN_CHARACTERS = 20
_BLANK = " \t\n\ufeff"  # Files that were joined have a byte order mark at the start of each.
_SPACE = re.compile(r"[ \t\n]*")
_BLANKS = re.compile(f"[{_BLANK}]*")
_AFTER_ITEM = re.compile(r"[ \t\n]*(?:(\])|,[ \t\n]*)")
# msgspec is several times as quick as Python's parser, which decides about all that msgspec refuses, such as NaN.
_decode_quickly = msgspec.json.Decoder().decode
_REFUSALS = (msgspec.MsgspecError, ValueError, RecursionError)
_decoder = json.JSONDecoder()
_MEND = "Mend it there, or if the file is cut short, copy it again."
WHOLE = ""  # In place of the key that holds an object's records: the object is an element itself.
Outline = dict[str, Any]  # An object's members. Of a list it has the first item, and the first that is no object.

_USUAL_KEYS = ("data", "records", "rows", "results", "examples")
_CHAT_KEYS = ("messages", "conversation", "conversations", "turns")  # In several files, each has one chat.
# The pages of one data set differ in these.
_PAGING = re.compile(
    r"(.*[-_])?(pages?|offset|count|total|next|prev|previous|cursor|more|part|shard|split|version)([-_].*)?|num[-_].*",
    re.IGNORECASE,
)


class JsonFile:
    """A reader of one JSON file's values.

    `to_skip` counts down as values are passed over. Lines are passed over without being parsed.
    """

    def __init__(self, file: SourceFile, to_skip: int = 0) -> None:
        self.to_skip = to_skip
        self._file = file
        self._line = 1  # Of the first text that hasn't been dealt with.
        self._offset = 0  # Of the line that counts as the first.
        self._pieces: Iterator[str | Malformed] = iter(())
        # Outside lines: what has been taken from the pieces, and the place in it that `_line` is of.
        self._text, self._at, self._has_ended = "", 0, False

    def values(
        self, field: str | None = None, field_of: Callable[[SourceFile], str] = lambda file: WHOLE
    ) -> Generator[Elements, None, None]:
        """`field` is the key that holds the records. Without it, `field_of` is asked if the file is one object."""
        with self._opened(is_object=bool(field)) as form:
            if form == "object":
                field = field_of(self._file) if field is None else field
                yield from self._records(field) if field else self._objects()
            elif field and self._next():
                what = f"{self._file.name} is no JSON object, so it has no key {field!r} that holds its records."
                raise ValueError(Problem(what, "Leave field= out.", "Leave --field out."))
            elif form == "array":
                yield from self._items()
                self._expect_end("array", "If each line is an array of its own, give the file the ending .jsonl.")
            else:
                yield from self._lines(self._pieces)

    def has_plain_lines(self) -> bool:
        """Whether `lines_between` can read it."""
        start = self._file.read(0, _LOOKAHEAD // 4)
        is_utf8 = json.detect_encoding(start).startswith("utf-8")
        if not self._file.has_ranges or self._compression() or not is_utf8 or b"\n" not in start:
            return False
        with self._opened() as form:
            return form == "lines"

    def lines_between(self, start: int, stop: int | None) -> Generator[Elements, None, None]:
        """The values of the lines that begin in a range of bytes."""
        self._offset, end = self._next_line(start), None if stop is None else self._next_line(stop)
        with self._file.open() as stream:
            stream.seek(self._offset)
            yield from self._lines(_text_pieces(stream, sys.maxsize if end is None else end - self._offset))

    def _next_line(self, offset: int) -> int:
        """The first offset from this one on at which a line begins."""
        if not offset:
            return 0
        while (data := self._file.read(offset - 1, _PIECE_BYTES)) and b"\n" not in data:
            offset += len(data)
        return offset + data.find(b"\n")

    def _place(self, line: int) -> str:
        """The lines before a range are counted only here, for an error."""
        if self._offset:
            with self._file.open() as stream:
                line += sum(piece.count("\n") for piece in _text_pieces(stream, self._offset) if isinstance(piece, str))
        return f"line {line}"

    def outline(self) -> Outline | None:
        """None unless the file is one object."""
        with self._opened() as form:
            if form != "object":
                return None
            outline = {key: self._sample() if self._next() == "[" else self._value() for key in self._keys()}
            return None if self._next() else outline

    @contextmanager
    def _opened(self, is_object: bool = False) -> Iterator[str]:
        """Gives the file's form: "lines", "array" or "object"."""
        with self._file.open_through(self._compression()) as stream:
            pieces = _text_pieces(stream)
            start = self._start(pieces)
            self._pieces = chain(start, pieces)
            text = "".join(piece for piece in start if isinstance(piece, str))
            yield "object" if is_object and text.startswith("{") else self._form_of(text)

    def _compression(self) -> str | None:
        compression = self._file.compression()
        # A line may be a number such as 80, which looks like the start of zlib.
        return None if compression == "zlib" and self._file.read(0, 1) == b"8" else compression

    def _start(self, pieces: Iterator[str | Malformed]) -> list[str | Malformed]:
        """The first pieces: up to the first value, and for an array or object, up to the next line with something."""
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
            if not str(start[0]).startswith(("[", "{")) or rest.strip(_BLANK) or size > _LOOKAHEAD:
                break
        return start

    def _form_of(self, start: str) -> str:
        form = {"[": "array", "{": "object"}.get(start[:1], "lines")
        is_named_lines = ending_of(self._file.base_name) in ("jsonl", "ndjson", "jsonlines")
        first_line, _, rest = start.partition("\n")
        if form == "lines" or not rest.strip(_BLANK):
            return "lines" if is_named_lines else form
        if form == "object" and is_named_lines:
            return form if first_line.strip() == "{" else "lines"
        try:
            _decoder.decode(first_line)
        except json.JSONDecodeError as error:
            return form if error.pos >= len(first_line.rstrip()) else "lines"
        except (ValueError, RecursionError):
            pass
        return "lines"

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
            with suppress(*_REFUSALS):
                values = list(map(_decode_quickly, lines))
        if values is None:
            pairs = zip(text.split("\n")[:-1], numbers, strict=True)
            numbered = self._after_skipping([pair for pair in pairs if pair[0].strip(_BLANK)])
            values, numbers = list(starmap(self._value_of_line, numbered)), [number for _, number in numbered]
        if values:
            yield Elements(values, self._file, lambda row: self._place(numbers[row]))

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
            raise self._invalid(error, f"{self._place(number)}, column {error.colno}", advice) from None
        except (ValueError, RecursionError) as error:
            raise self._past_limit(error, self._place(number)) from None

    def _objects(self) -> Iterator[Elements]:
        """One, or several after each other as `jq` prints them."""
        while self._next():
            place = f"line {self._line}"
            if values := self._after_skipping([self._value()]):
                yield Elements(values, self._file, [place].__getitem__)

    def _records(self, field: str) -> Iterator[Elements]:
        yield from self._items_under(field)
        self._expect_end("object", "A key for the records is for a file that is one object, so leave that option out.")

    def _items_under(self, field: str) -> Iterator[Elements]:
        """A field such as "result/items" leads into an inner object."""
        keys, is_found = [], False
        for key in self._keys():
            keys.append(key)
            if key == field and self._next() == "[":
                yield from self._items()
                is_found = True
            elif field.startswith(f"{key}/") and self._next() == "{":
                yield from self._items_under(field.removeprefix(f"{key}/"))
                is_found = True
            elif self._next() == "[":
                self._sample()
            else:
                self._value()
        if not is_found:
            what = f"{self._file.name} has no list under {field!r}. The keys are {', '.join(map(repr, keys[:20]))}."
            raise ValueError(Problem(what, "Name one that holds the records."))

    def _keys(self) -> Iterator[str]:
        """Of the object that comes next. The caller reads each one's value."""
        self._expect("{")
        if self._next() == "}":
            self._expect("}")
            return
        while True:
            if self._next() != '"':
                self._expect('"')
            key = self._value()
            self._expect(":")
            yield key
            if self._expect(",}") == "}":
                return

    def _sample(self) -> list[Any]:
        """Passes over the array that comes next, and gives what an Outline has of it."""
        to_skip, self.to_skip = self.to_skip, 0
        sample: list[Any] = []
        for piece in self._items():
            sample = sample or [piece.elements[0]]
            if isinstance(sample[-1], dict):
                sample += [item for item in piece.elements if not isinstance(item, dict | None)][:1]
        self.to_skip = to_skip
        return sample

    def _items(self) -> Iterator[Elements]:
        """Of the array that comes next."""
        self._expect("[")
        count = 0
        while True:
            text, line = self._text[self._at :], self._line
            values, starts, end, is_closed = self._items_in(text, count, self._has_ended)
            self._advance(self._at + end)
            count += len(values)
            values, starts = values[self.to_skip :], self._after_skipping(starts)
            if values:
                yield Elements(values, self._file, partial(_place_of_item, text, starts, line, count - len(values)))
            if is_closed:
                return
            self._read_more("item")

    def _value(self) -> Any:
        """The one that comes next."""
        self._next()
        while True:
            try:
                value, end = _decoder.raw_decode(self._text, self._at)
                # A number may go on in the next piece.
                if self._has_ended or end < len(self._text) - _LONGEST_TOKEN:
                    self._advance(end)
                    return value
            except json.JSONDecodeError as error:
                if self._has_ended or not _may_be_cut(error):
                    raise self._invalid_here(error) from None
            except (ValueError, RecursionError) as error:
                raise self._past_limit(error, f"line {self._line}") from None
            self._read_more("value")

    def _next(self) -> str:
        """The next character that isn't blank, or nothing at the end of the file."""
        while True:
            self._advance(_after(_BLANKS, self._text, self._at))
            if self._at < len(self._text) or self._has_ended:
                return self._text[self._at : self._at + 1]
            self._read_more("value")

    def _expect(self, characters: str) -> str:
        if not (found := self._next()) or found not in characters:
            expected = " or ".join(map(repr, characters))
            raise self._invalid_here(json.JSONDecodeError(f"Expecting {expected}", self._text, self._at))
        self._at += 1
        return found

    def _expect_end(self, what: str, advice: str) -> None:
        if self._next():
            raise self._file.damaged(f"line {self._line}", f"there is more after the end of its {what}", advice)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self, what: str) -> None:
        """At least twice the text that is left, so that a long value isn't parsed over and over."""
        held = [self._text[self._at :]]
        size = len(held[0])
        if size > MAX_JSON_LINE:
            raise self._too_long(what)
        for piece in self._pieces:
            if isinstance(piece, Malformed):
                self._line += sum(part.count("\n") for part in held)
                raise self._undecodable(piece)
            held.append(piece)
            size += len(piece)
            if size > min(2 * len(held[0]), MAX_JSON_LINE):
                break
        else:
            self._has_ended = True
        self._text, self._at = "".join(held), 0

    def _items_in(self, text: str, count: int, has_ended: bool) -> tuple[list[Any], list[int], int, bool]:
        """The whole items, where each starts, where the rest of the text starts, and whether the array has ended."""
        values: list[Any] = []
        starts: list[int] = []
        at = _after(_SPACE, text, 0)
        if not count and text.startswith("]", at):
            return values, starts, at + 1, True
        try:
            while True:
                value, end = _decoder.raw_decode(text, at)
                if (after := _AFTER_ITEM.match(text, end)) is None:
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, _after(_SPACE, text, end))
                values.append(value)
                starts.append(at)
                at = after.end()
                if after[1]:
                    return values, starts, at, True
        except json.JSONDecodeError as error:
            if _may_be_cut(error) and not has_ended:
                return values, starts, at, False
            where = _place_of_item(text, [error.pos], self._line, count + len(values), 0)
            raise self._invalid(error, where, _MEND) from None
        except (ValueError, RecursionError) as error:
            raise self._past_limit(error, _place_of_item(text, [at], self._line, count + len(values), 0)) from None

    def _invalid_here(self, error: json.JSONDecodeError) -> SnapshotError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        return self._invalid(error, f"line {line}", _MEND)

    def _invalid(self, error: json.JSONDecodeError, where: str, advice: str) -> SnapshotError:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        found = error.doc[error.pos : error.pos + _SHOWN_CHARACTERS].partition("\n")[0]
        place = repr(found) if found else "its end"
        return self._file.damaged(where, f"it is not valid JSON at {place}: {reason[0].lower()}{reason[1:]}", advice)

    def _undecodable(self, error: Malformed) -> SnapshotError:
        return self._file.damaged(self._place(self._line), error, "Save the file as UTF-8.")

    def _too_long(self, what: str) -> SnapshotError:
        reason = f"the {what} is over the limit of {MAX_JSON_LINE:,} characters"
        advice = "JSON Lines has one value on each line. For one array or object, use the ending .json."
        return self._file.unsupported(self._place(self._line), reason, advice if what == "line" else "Split it.")

    def _past_limit(self, error: Exception, where: str) -> SnapshotError:
        if isinstance(error, RecursionError):
            return self._file.unsupported(
                where, f"it is nested over {MAX_DEPTH} deep, which is the limit", "Flatten it."
            )
        reason = f"an integer is over Python's limit of {sys.get_int_max_str_digits():,} digits"
        return self._file.unsupported(where, reason, "Put it in quotes.")


def _text_pieces(stream: BinaryIO, size: int = sys.maxsize) -> Iterator[str | Malformed]:
    """The text, with any line end as \\n. A failure to decode comes in its turn, so that its line is known."""
    data = stream.read(min(max(_PIECE_BYTES, 4), size))
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        while data:
            yield newlines.decode(decoder.decode(data))
            size -= len(data)
            data = stream.read(min(_PIECE_BYTES, size))
        yield newlines.decode(decoder.decode(b"", final=True))
    except UnicodeDecodeError as error:
        sound = data[: max(0, len(data) - len(error.object) + error.start)]
        yield newlines.decode(decoder.decode(sound) if sound else "", final=True)
        yield Malformed(f"it is not valid {error.encoding.upper()}, at the byte 0x{error.object[error.start]:02x}")


def _may_be_cut(error: json.JSONDecodeError) -> bool:
    return error.pos >= len(error.doc) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")


def _after(blanks: re.Pattern[str], text: str, at: int) -> int:
    space = blanks.match(text, at)
    return space.end() if space else at


def _place_of_item(text: str, starts: list[int], first_line: int, first_item: int, row: int) -> str:
    line = first_line + text.count("\n", 0, starts[row])
    return f"line {line} (item {first_item + row} of the array)"


class _RecordKeyFinder:
    """The finder of the key that holds the records, in files that are one JSON object.

    One answer holds for all the files of a source. The first object decides it, with a few other files.
    """

    def __init__(self, files: Sequence[SourceFile]) -> None:
        self._files = files
        self._first: tuple[SourceFile, Outline, str] | None = None  # With its field.

    def field_of(self, file: SourceFile) -> str:
        """The key of its records, or WHOLE. Raises ValueError if that is unclear."""
        if self._first is not None and (self._first[0] is file or self._first[2] == WHOLE):
            return self._first[2]
        if (outline := JsonFile(file).outline()) is None:
            return WHOLE
        first, first_outline, field = self._first = self._first or (file, outline, self._decide(file, outline))
        if _around(outline, field) != _around(first_outline, field):
            raise _unclear(file, f"has other values around its {field!r} than {first.name}", field)
        return field

    def field_out_of_turn(self, file: SourceFile) -> str:
        """The same, for a reader that hasn't read the files before this one."""
        for earlier in self._files:
            if self._first is not None or earlier is file:
                break
            self.field_of(earlier)
        return self.field_of(file)

    def _decide(self, file: SourceFile, outline: Outline) -> str:
        others = [other for other in self._files if other is not file and other.size]
        peers = {other: JsonFile(other).outline() for other in others[:1] + others[1:][-1:]}
        outlines = [outline, *(each for each in peers.values() if each is not None)]
        keys = list(dict.fromkeys(key for each in outlines for key, value in each.items() if _is_records(value)))
        for peer in (peer for peer, each in peers.items() if each is None):
            known = _first_keys(peer)
            if 2 * len(outline.keys() & known) > len(outline):
                return WHOLE  # A part that happens to have one record.
            if not any(known & outline[key][0].keys() for key in keys if _is_records(outline.get(key))):
                what = f"{file.name} is one JSON object, unlike the records in {peer.name}."
                raise _refusal(what, "Leave it out with a pattern, or pass {whole} to make it an element.")
        if len(outlines) == 1:
            if len(keys) == 1:
                return keys[0]
            _refuse_other_records(file, outline)
        elif len(keys) == 1 and keys[0] not in _CHAT_KEYS and len({_around(each, keys[0]) for each in outlines}) == 1:
            return keys[0]
        elif usual := [key for key in keys if key in _USUAL_KEYS]:
            raise _unclear(file, f"has other values around its {usual[0]!r}, which may matter", usual[0])
        _refuse_table(file, outline, is_alone=len(outlines) == 1)
        return WHOLE


def _first_keys(file: SourceFile) -> set[str]:
    with closing(JsonFile(file).values()) as pieces:
        records = next((piece.elements for piece in pieces), [])
    return {key for record in records if isinstance(record, dict) for key in record}


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _around(outline: Outline, field: str) -> str:
    return repr(
        sorted((key, repr(value)) for key, value in outline.items() if key != field and not _PAGING.fullmatch(key))
    )


def _record_keys(members: dict[str, Any], depth: int = 0) -> Iterator[str]:
    for key, value in members.items():
        if _is_records(value) or (key in _USUAL_KEYS and isinstance(value, list)):
            yield key
        elif isinstance(value, dict) and depth < 3:
            yield from (f"{key}/{inner}" for inner in _record_keys(value, depth + 1))


def _refuse_other_records(file: SourceFile, outline: Outline) -> None:
    if keys := list(_record_keys(outline)):
        raise _unclear(file, f"has lists under {', '.join(map(repr, keys[:20]))}", keys[0])


def _refuse_table(file: SourceFile, outline: Outline, is_alone: bool) -> None:
    """Such as pandas' `to_json` writes, whose columns can't be told from records under their keys."""
    values = list(outline.values())
    is_numbered = all(isinstance(value, dict) and value and all(map(str.isdecimal, value)) for value in values)
    is_uniform = any(all(isinstance(value, kind) for value in values) for kind in (list, dict))
    has_usual_key = any(isinstance(outline.get(key), dict) for key in _USUAL_KEYS)
    if values and (is_numbered or (is_alone and (is_uniform or has_usual_key))):
        what = f"{file.name} is one JSON object, which looks like a table of columns, or of records under their keys."
        advice = (
            'Save it as a list of objects, as to_json(orient="records") does, or pass {whole} to make it one element.'
        )
        raise _refusal(what, advice)


def _unclear(file: SourceFile, finding: str, key: str) -> ValueError:
    advice = "Name the key that holds the records, as in {key}, or pass {whole} to make the whole object an element."
    return _refusal(f"{file.name} is one JSON object, and {finding}.", advice, key)


def _refusal(what: str, advice: str, key: str = "") -> ValueError:
    in_python = advice.format(key=f"field={key!r}", whole='field=""')
    return ValueError(Problem(what, in_python, advice.format(key=f"--field {key!r}", whole='--field ""')))


class JsonLinesImporter(Importer):
    """The importer of JSON Lines and JSON files."""

    def __init__(self, files: Sequence[SourceFile], request: ImportRequest) -> None:
        super().__init__(files, request)
        self._key_finder = _RecordKeyFinder(files)
        self._json_paths: set[Path] = set()
        self._is_decided = request.has_spec or not request.widen
        self._is_divided = False
        # An append can't change the type of a field that has one. There the writer names the line that doesn't fit.
        self._fixed_paths: set[Path] = set()
        if request.appended_to is not None:
            root = request.appended_to.root
            fields = [((), root), *branches(root)]
            self._fixed_paths = {path for path, field in fields if field.without_gaps().columns}

    def prepare(self) -> None:
        if self._is_decided:
            return
        self._start_survey()
        if self.request.stored is self.request.appended_to:
            with closing(self._values(0)) as pieces:
                if (first := next(pieces, None)) is not None:
                    self._survey.add(first.elements)
        self._update_hints()

    def _start_survey(self) -> None:
        self._survey = QuickJsonSurvey(self.request.hinted)
        if self.request.stored is not None:
            self._survey.whole.recall(self.request.stored.root)

    def pieces(self, skip: int) -> Pieces:
        with closing(self._values(skip)) as pieces:
            for piece in pieces:
                if not self._is_decided and self._survey.add(piece.elements) and self._update_hints():
                    self._decide(pieces)
                    raise StartOver
                yield piece

    def sections(self, size: int) -> list[Section]:
        self._is_divided = True
        sections = []
        for file in self.files:
            if file.known_size >= 2 * size and not self.request.field and JsonFile(file).has_plain_lines():
                cuts: list[Any] = [*range(0, file.size - size + 1, size), None]
                for start, stop in pairwise(cuts):
                    sections.append(Section((stop or file.size) - start, partial(self._section, file, start, stop)))
            else:
                sections.append(Section(file.known_size, partial(self._section, file, 0, None)))
        return sections

    def _section(self, file: SourceFile, start: int, stop: int | None) -> Pieces:
        if start or stop:
            pieces = JsonFile(file).lines_between(start, stop)
        else:
            pieces = JsonFile(file).values(self.request.field, self._key_finder.field_out_of_turn)
        is_surveyed = not self._is_decided and not self.request.is_mapped
        with closing(pieces):
            for piece in pieces:
                if is_surveyed and self._survey.add(piece.elements) and self._needed_paths() != self._json_paths:
                    raise StartOver
                yield piece

    def doubts(self, schema: Schema) -> bool:
        if self._is_decided:
            return False
        self._survey.whole.recall(schema.root)
        return self._survey.whole.is_in_doubt

    def reconsider(self) -> bool:
        """Of the lines that a resume has skipped or others have read, the survey knows the types but not the values."""
        if self._is_decided or (self.request.stored is self.request.appended_to and not self._is_divided):
            return False
        self._start_survey()
        with closing(self._values(0)) as pieces:
            return self._decide(pieces)

    def _decide(self, pieces: Generator[Elements, None, None]) -> bool:
        for piece in pieces:
            self._survey.add(piece.elements)
        self._is_decided = True
        return self._update_hints()

    def _needed_paths(self) -> set[Path]:
        return set(self._survey.whole.json_paths()) - self._fixed_paths

    def _update_hints(self) -> bool:
        """Turn what the survey has found into hints, and say whether they have changed."""
        paths = [path for path in self._survey.whole.json_paths() if path not in self._fixed_paths]
        has_changed, self._json_paths = set(paths) != self._json_paths, set(paths)
        self.spec = JsonSpec() if () in paths else None
        self.hints = {path: JsonSpec() for path in paths if path}
        return has_changed

    def _values(self, skip: int) -> Generator[Elements, None, None]:
        for file in self.files:
            reader = JsonFile(file, skip)
            yield from reader.values(self.request.field, self._key_finder.field_of)
            skip = reader.to_skip
