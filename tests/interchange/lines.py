"""JSON Lines files for the tests of imports."""

import json

from tests.support.plain import plain


def text_of(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def saved(file, values):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text_of(values))
    return file


def numbered(start, stop):
    return [{"id": i} for i in range(start, stop)]


def as_text(values):
    """Unlike `==`, this tells True from 1, and takes NaN for NaN."""
    return json.dumps([plain(value) for value in values], sort_keys=True)
