"""Features: what a later release adds within a format version, and earlier ones must not pass over."""

from collections.abc import Iterable

from snapshot_io._errors import UnsupportedError
from snapshot_io._proto.snapshot_pb2 import Features

# What the columnar blocks of this release may use.
COLUMNAR_FEATURES = ("light encodings", "dictionaries", "phrases")
KNOWN_FEATURES = frozenset(COLUMNAR_FEATURES)


class NewerFormatError(UnsupportedError):
    """Sound files that only a later release understands. Unlike damage, this leaves nothing to salvage."""


def check_readable(features: Features, where: str) -> None:
    _refuse_unknown(features.to_read, f"{where} can't be read without", "")


def check_changeable(features: Features, where: str) -> None:
    """For whoever adds to a snapshot, copies its files or removes some."""
    check_readable(features, where)
    advice = ", or `convert` the snapshot, which this release can read"
    _refuse_unknown(features.to_change, f"The files of {where} can't be added to, copied or pruned without", advice)


def _refuse_unknown(names: Iterable[str], what: str, advice: str) -> None:
    if unknown := sorted(set(names) - KNOWN_FEATURES):
        listed = f"feature{'s' * (len(unknown) > 1)} {', '.join(map(repr, unknown))}"
        raise NewerFormatError(f"{what} the {listed}, which this release lacks. Upgrade snapshot_io{advice}.")
