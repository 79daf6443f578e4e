"""The options that say how a CSV or a text file is written, for what the file itself leaves unclear."""

import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from snapshot_io._base.arguments import choice, flag, integer
from snapshot_io._base.errors import Problem


class TextOptions(NamedTuple):
    """The user's options for CSV and text. None leaves one to the file."""

    encoding: str | None = None
    skip_lines: int | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    column_names: Sequence[str] | None = None
    decimal: str | None = None
    day_first: bool | None = None

    @property
    def given(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def checked(self) -> "TextOptions":
        return TextOptions(
            None if self.encoding is None else _encoding(self.encoding),
            None if self.skip_lines is None else integer("skip_lines", self.skip_lines, 0),
            None if self.delimiter is None else _delimiter(self.delimiter),
            None if self.quoting is None else flag("quoting", self.quoting),
            None if self.column_names is None else _names(self.column_names),
            None if self.decimal is None else choice("decimal", self.decimal, (".", ",")),
            None if self.day_first is None else flag("day_first", self.day_first),
        )

    def refuse_unused(self, format: str, source: str) -> None:
        """`format` is the one that the source is read as."""
        # Beside plain files there may be a metadata.csv.
        used = self._fields if format in ("csv", "files") else ("encoding", "skip_lines") if format == "text" else ()
        for name in self.given:
            if name not in used:
                what = f"The option {name} is for CSV, but {source} is read as {format}."
                raise ValueError(advised(what, "Leave it out, or pass {source_format}.", source_format="csv"))


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, TypeError):
        raise ValueError(f"encoding must name one of Python's, such as 'cp1252', not {name!r}") from None
    return name


def _delimiter(text: str) -> str:
    text = "\t" if text == r"\t" else text  # As a shell passes it.
    if not isinstance(text, str) or len(text) != 1 or not text.isascii() or text.isalnum() or text in '"\r\n\0':
        raise ValueError(f"delimiter must be one ASCII character between cells, such as ';' or '\\t', not {text!r}")
    return text


def _names(names: Sequence[str]) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else ()
    if not listed or not all(isinstance(name, str) and name for name in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"column_names must be a list of different names, such as ['id', 'text'], not {names!r}")
    return listed


def advised(what: str, advice: str, **options: object) -> Problem:
    """A problem whose advice has places such as {delimiter}, for options as Python and the command line spell them."""
    keywords = {name: f"{name}={value!r}" for name, value in options.items()}
    flags = {name: _flag(name.replace("_", "-"), value) for name, value in options.items()}
    return Problem(what, advice.format_map(keywords), advice.format_map(flags))


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    value = ",".join(value) if isinstance(value, list) else value
    return f"--{name} {value if str(value).isalnum() else repr(value)}"
