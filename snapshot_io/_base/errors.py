"""The exceptions that the package raises."""

from typing import NamedTuple


def escaped(text: str) -> str:
    """Text that is safe to print. Raw, a value or a file's name could send commands to a terminal or reverse a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Refusal(NamedTuple):
    """The reason why the writer didn't take an element, for a caller that knows where the element came from."""

    element: int
    field: str  # Such as "field 'a'", or empty.
    reason: str
    remedy: str = ""  # A sentence.
    needs_json: bool = False  # Whether that remedy is a JsonSpec.

    def told(self, place: str) -> str:
        where = f"{place}, {self.field}" if self.field else place
        return f"{where}: {self.reason}. {self.remedy}".rstrip()


class Problem(str):
    """An error's message in its parts: what is wrong and where, and then what to do.

    A report lists `what` alone, and the command line gives `command_advice`, which names flags in place of arguments.
    All of it is escaped, so a built-in exception that names a file takes a Problem as its message.
    """

    what: str
    advice: str
    command_advice: str
    refusal: Refusal | None = None

    def __new__(cls, what: str, advice: str = "", command_advice: str = "") -> "Problem":
        what, advice, command_advice = map(escaped, (what, advice, command_advice))
        problem = super().__new__(cls, f"{what} {advice}" if advice else what)
        problem.what, problem.advice, problem.command_advice = what, advice, command_advice or advice
        return problem

    def restated(self, what: str) -> "Problem":
        return Problem(what, self.advice, self.command_advice)


def problem_of(error: BaseException) -> Problem:
    """Of any exception. One that was given a plain message has no separate advice."""
    return next((message for message in error.args if isinstance(message, Problem)), None) or Problem(str(error))


class SnapshotError(Exception):
    """The base of every error about a snapshot or its elements."""

    def __str__(self) -> str:
        return escaped(super().__str__())


class SnapshotNotFoundError(SnapshotError, FileNotFoundError):
    """The error for a path with no snapshot."""


class SnapshotExistsError(SnapshotError, FileExistsError):
    """The error for a target that is taken, or that another writer holds."""


class IncompleteSnapshotError(SnapshotError):
    """The error for a snapshot that was never finalized, or that lacks files or elements."""


class CorruptSnapshotError(SnapshotError):
    """The error for a wrong checksum or structure."""


class UnsupportedError(SnapshotError):
    """The error for a newer version, an unknown type, or a stated limit that was passed."""


class UnsupportedOptionError(UnsupportedError):
    """The error for an option that only another format has. The command line counts it as bad usage."""


class SpecError(SnapshotError, ValueError):
    """The error for a value that doesn't fit the spec."""


class Malformed(Exception):
    """A parser's error for senseless bytes. Parsers know no file names, so their callers turn it into `corrupt`."""

    def __init__(self, reason: str, offset: int = 0) -> None:
        super().__init__(reason)
        self.offset = offset


class TypeMismatch(Exception):
    """The internal error for a value that doesn't fit. The writer adds the element's index and raises a SpecError."""

    def __init__(self, reason: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(reason)
        self.path = path

    def detached(self) -> "TypeMismatch":
        """A copy with no traceback. One that a frame keeps would form a cycle, and keep a forgotten writer alive."""
        copy = TypeMismatch(str(self))
        vars(copy).update(vars(self))
        return copy

    def inside(self, key: str | int) -> "TypeMismatch":
        """The same error, as the record around the value sees it."""
        self.path = (key, *self.path)
        return self


class RowTypeMismatch(TypeMismatch):
    """A TypeMismatch in one element of a batch."""

    def __init__(self, error: TypeMismatch, row: int) -> None:
        super().__init__(str(error), error.path)
        vars(self).update(vars(error))
        self.row = row


def too_large(size: int, max_bytes: int) -> UnsupportedError:
    return UnsupportedError(
        f"its {size:,} bytes are over this format's limit of {max_bytes / 2**30:.0f} GiB for an element. Split it"
    )


RECOVERY_ADVICE = "Restore it from a copy, or save what is intact with `snapshot-io recover`."


def corrupt(file: str, offset: int, reason: object) -> CorruptSnapshotError:
    return CorruptSnapshotError(Problem(f"{file} is damaged at offset {offset}: {reason}.", RECOVERY_ADVICE))


def incomplete(file: str, reason: str) -> IncompleteSnapshotError:
    return IncompleteSnapshotError(Problem(f"{file} {reason}.", RECOVERY_ADVICE))


def missing(file: str) -> IncompleteSnapshotError:
    what = f"{file} is missing. If the snapshot was overwritten since it was opened, open it again."
    return IncompleteSnapshotError(Problem(what, f"Otherwise: {RECOVERY_ADVICE}"))


def refuse_lfs_pointer(file: str, first_bytes: bytes) -> None:
    if first_bytes.startswith(b"version https://git-lfs"):
        raise IncompleteSnapshotError(f"{file} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
