"""What a mix and a pack have to hold, said with plain lists."""

from itertools import groupby

import numpy as np


def check_mix(turns, lengths, weights, length):
    """`turns` has the source of each element, and its position there."""
    sources = np.array([source for source, _ in turns], int)
    for number, weight in enumerate(weights):
        shares = np.arange(1, len(turns) + 1) * weight / sum(weights)
        assert np.abs(np.cumsum(sources == number) - shares).max(initial=0) < 2
        own = [position for source, position in turns if source == number]
        assert own[: lengths[number]] == list(range(min(len(own), lengths[number])))
        assert length is not None or len(own) <= lengths[number]
    if length is None:
        assert any((sources == number).sum() == available for number, available in enumerate(lengths))
    else:
        assert len(turns) == length


def row_of(pieces, length, fill):
    padding = length - sum(map(len, pieces))
    return {
        "seq": [item for piece in pieces for item in piece] + [fill] * padding,
        "segment_ids": [number for number, piece in enumerate(pieces, 1) for _ in piece] + [0] * padding,
        "positions": [position for piece in pieces for position in range(len(piece))] + [0] * padding,
    }


def pieces_of(pairs):
    """From pairs of a segment's number and an item."""
    return [[item for _, item in own] for _, own in groupby(pairs, lambda pair: pair[0])]


def packed_end_to_end(sequences, length, fill):
    items = [(number, item) for number, sequence in enumerate(sequences) for item in sequence]
    return [row_of(pieces_of(items[start : start + length]), length, fill) for start in range(0, len(items), length)]


def check_whole_pack(rows, sequences, length, fill):
    found = []
    for row in rows:
        pieces = pieces_of(pair for pair in zip(row["segment_ids"], row["seq"], strict=True) if pair[0])
        assert pieces and row == row_of(pieces, length, fill)
        found += pieces
    assert sorted(found) == sorted(filter(None, sequences))
