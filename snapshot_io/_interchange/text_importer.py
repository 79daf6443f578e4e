"""The importer of plain text, and the reader of decoded lines that it shares with CSV."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from snapshot_io._base.errors import CorruptSnapshotError, SnapshotError
from snapshot_io._base.limits import MAX_ROW_BYTES, MIB
from snapshot_io._columns.columns import JoinedStrings
from snapshot_io._interchange.importer import Importer, Pieces, Section, SourceBatch
from snapshot_io._interchange.source_file import SourceFile
from snapshot_io._interchange.text_options import TextOptions, advised

BLOCK_BYTES = 2 * MIB
BYTE_ORDER_MARK = "\ufeff".encode()
_LINE_END = re.compile(r"\r*\n|\r(?=[^\r])")


class TextBlock(NamedTuple):
    """Whole lines as UTF-8, with the number of the first."""

    data: bytes
    line: int

    def line_at(self, offset: int) -> int:
        return self.line + int(np.count_nonzero(np.frombuffer(self.data, np.uint8, offset) == ord("\n")))


def end_of_lines(block: TextBlock, is_last: bool) -> int:
    return block.data.rfind(b"\n") + 1


def _compression_of(file: SourceFile) -> str | None:
    """Text such as "80" or "HK" starts as zlib does, so for that the name has to agree."""
    compression = file.compression()
    return None if compression == "zlib" and not file.base_name.lower().endswith((".zlib", ".zz")) else compression


class TextReader:
    """A reader of one file's text in blocks, after the lines that the user skips. The last line always has an end."""

    def __init__(self, file: SourceFile, options: TextOptions) -> None:
        self.line_end = ""  # That of the first line.
        self._file = file
        self._held = TextBlock(b"", 1)
        self._has_ended = False
        compression = _compression_of(file)
        self._encoding = options.encoding or json.detect_encoding(file.start(compression)).removesuffix("-sig")
        # With these errors, the place of a wrong byte shows when the text is encoded.
        self._stream = io.TextIOWrapper(file.open_through(compression), self._encoding, "surrogateescape", newline="")
        try:
            self.take(len(BYTE_ORDER_MARK) * self.peek(1).data.startswith(BYTE_ORDER_MARK))
            self.skip_lines(options.skip_lines or 0)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._stream.close()

    def peek(self, size: int, end_of: Callable[[TextBlock, bool], int] = end_of_lines) -> TextBlock:
        """About that many bytes, or one longer row. `end_of` finds where a text's last whole row ends, or gives 0."""
        while True:
            self._fill(size)
            end = end_of(self._held, self._has_ended) if self._held.data else 0
            if end or self._has_ended:
                return TextBlock(self._held.data[:end], self._held.line)
            if len(self._held.data) > MAX_ROW_BYTES:
                reason = f"the row is over the limit of {MAX_ROW_BYTES // MIB} MiB"
                advice = "Split it, or in a CSV file look there for a quote that is never closed."
                raise self._file.unsupported(f"line {self._held.line}", reason, advice)
            size = min(4 * len(self._held.data), MAX_ROW_BYTES + 1)

    def take(self, size: int) -> None:
        self._held = TextBlock(self._held.data[size:], self._held.line_at(size))

    def skip_lines(self, count: int) -> None:
        while count and (data := self.peek(1).data):
            *lines, rest = data.split(b"\n", count)
            self.take(len(data) - len(rest))
            count -= len(lines)

    def blocks(self, size: int, end_of: Callable[[TextBlock, bool], int] = end_of_lines) -> Iterator[TextBlock]:
        while (block := self.peek(size, end_of)).data:
            self.take(len(block.data))
            yield block

    def _fill(self, size: int) -> None:
        data, line = self._held
        if len(data) >= size or self._has_ended:
            return
        wanted = max(size - len(data), BLOCK_BYTES // 32)
        try:
            text = self._stream.read(wanted)
            if not self.line_end and ("\n" in text or "\r" in text) and (found := _LINE_END.search(text)):
                self.line_end = found[0]
            data += text.encode()
        except UnicodeEncodeError as error:
            line = self._held.line_at(len(data)) + text.count(self.line_end[-1:] or "\n", 0, error.start)
            raise self._undecodable(f"line {line}", ord(text[error.start]) & 0xFF) from None
        except UnicodeError as error:
            byte = error.object[error.start] if isinstance(error, UnicodeDecodeError) else None
            raise self._undecodable(f"line {self._held.line_at(len(data))} or later", byte) from None
        self._has_ended = len(text) < wanted
        if self.line_end == "\r":
            data = data.replace(b"\r", b"\n")
        if self._has_ended and data and not data.endswith(b"\n"):
            data += b"\n"
        self._held = TextBlock(data, line)

    def _undecodable(self, where: str, byte: int | None) -> SnapshotError:
        at = "" if byte is None else f", at the byte 0x{byte:02x}"
        what = f"{self._file.at(where)}: it is not valid {self._encoding.upper()}{at}."
        advice = "Name its encoding, such as {encoding} for Excel in Western Europe and America, or save it as UTF-8."
        return CorruptSnapshotError(advised(what, advice, encoding="cp1252"))


class TextImporter(Importer):
    """The importer that makes each line that isn't empty an element."""

    def pieces(self, skip: int) -> Pieces:
        return self._pieces(self.files, skip)

    def sections(self, size: int) -> list[Section]:
        return [Section(file.size, partial(self._pieces, [file], 0)) for file in self.files]

    def _pieces(self, files: Sequence[SourceFile], skip: int) -> Pieces:
        for file in files:
            with closing(TextReader(file, self.request.text)) as reader:
                for block in reader.blocks(BLOCK_BYTES // 8):
                    lines = list(filter(None, block.data.splitlines()))
                    if kept := lines[skip:]:
                        data = np.frombuffer(b"".join(kept), np.uint8)
                        texts = JoinedStrings.of_lengths(data, np.fromiter(map(len, kept), np.int64), is_text=True)
                        yield SourceBatch({"text": texts}, file, partial(_place, block, skip), len(kept))
                    skip = max(0, skip - len(lines))


def _place(block: TextBlock, skipped: int, row: int) -> str:
    numbers = [number for number, line in enumerate(block.data.splitlines(), block.line) if line]
    return f"line {numbers[skipped + row]}"
