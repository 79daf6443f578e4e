"""Joining the groups of a plan into one."""

from collections.abc import Iterable

import numpy as np

from snapshot_io._order.base import Spans
from snapshot_io._types.dtypes import Array


def elements_read(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans.stretches)


def joined_spans(groups: Iterable["Spans | Array"]) -> Spans | None:
    """One group that gives the elements of all, or None if any has scattered positions."""
    all_spans = []
    for group in groups:
        if not isinstance(group, Spans):
            return None
        all_spans.append(group)
    if len(all_spans) == 1:
        return all_spans[0]
    stretches = [stretch for spans in all_spans for stretch in spans.stretches]
    if all(spans.picks is None for spans in all_spans):
        return Spans(stretches)
    picks, before = [], 0
    for spans in all_spans:
        count = elements_read(spans)
        picks.append(before + (np.arange(count) if spans.picks is None else spans.picks))
        before += count
    return Spans(stretches, np.concatenate(picks))
