"""The exceptions that the package raises."""


class SnapshotError(Exception):
    """The base of every error about a snapshot or its elements."""


class SnapshotNotFoundError(SnapshotError, FileNotFoundError):
    """There is no snapshot at the path."""


class SnapshotExistsError(SnapshotError, FileExistsError):
    """The target is taken, or another writer holds it."""


class IncompleteSnapshotError(SnapshotError):
    """The snapshot was never finalized, or files or elements are missing."""


class CorruptSnapshotError(SnapshotError):
    """A checksum or a structure is wrong."""


class UnsupportedError(SnapshotError):
    """A newer version, an unknown type, or a stated limit passed."""


class SpecError(SnapshotError, ValueError):
    """A value doesn't fit the spec."""


class Malformed(Exception):
    """Stored bytes make no sense. Parsers know no file names, so their callers turn this into `corrupt`."""

    def __init__(self, reason: str, offset: int = 0) -> None:
        super().__init__(reason)
        self.offset = offset


class Misfit(Exception):
    """A value doesn't fit. The writer adds the element's index and raises a SpecError."""

    def __init__(self, reason: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(reason)
        self.path = path


RECOVERY_ADVICE = "Restore it from a copy, or save what is intact with `snapshot-io recover`."


def corrupt(file: str, offset: int, reason: object) -> CorruptSnapshotError:
    return CorruptSnapshotError(f"{file} is damaged at offset {offset}: {reason}. {RECOVERY_ADVICE}")


def incomplete(file: str, reason: str) -> IncompleteSnapshotError:
    return IncompleteSnapshotError(f"{file} {reason}. {RECOVERY_ADVICE}")


def missing(file: str) -> IncompleteSnapshotError:
    return IncompleteSnapshotError(
        f"{file} is missing. If the snapshot was overwritten since it was opened, open it again. "
        f"Otherwise: {RECOVERY_ADVICE}"
    )


def refuse_lfs_pointer(file: str, first_bytes: bytes) -> None:
    if first_bytes.startswith(b"version https://git-lfs"):
        raise IncompleteSnapshotError(f"{file} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
