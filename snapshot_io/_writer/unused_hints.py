"""Telling the user of a hint that was probably mistyped. Only the whole data set can show that."""

import warnings
from collections.abc import Iterable

from snapshot_io._types.nests import Path, path_name
from snapshot_io._types.schema import Schema
from snapshot_io._types.selecting import branches


def warn_of_unused_hints(hinted: Iterable[Path], schema: Schema) -> None:
    for hint in hinted:
        paths = [path for path, _ in branches(schema.root)]
        nested = [path for path in paths if len(path) > len(hint) and path_name(path) == path_name(hint)]
        if nested:
            message = f"The hint for {hint[-1]!r} didn't reach the nested field of that name. Name it {nested[0]}."
        elif hint not in paths:
            names = [path_name(path) for path in paths[:50]]
            message = f"The hint for {hint} had no effect, as no element had that field. The fields are {names}."
        else:
            continue
        warnings.warn(message, stacklevel=1)
