"""Seeded permutations that are computed for any position on its own.

Shuffles must stay the same in every release, so nothing here may change, and nothing relies on numpy's generators.
"""

import hashlib
from collections.abc import Callable

import numpy as np

from snapshot_io._columns.dtypes import INT64, Array
from snapshot_io._kernels import compiled

_ROUNDS = 6
_SORTED_UP_TO = 1024  # A Feistel network over very few bits is visibly uneven.


def derive_key(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def golden_steps(values: Array, key: int) -> Array:
    """Steps of the golden ratio from `key` around a circle of 2**64, of which any few in a row lie far apart."""
    return np.asarray(values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key))


def scramble(values: Array, key: int) -> Array:
    """SplitMix64's outputs at the given steps from `key`."""
    mixed = golden_steps(values, key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


def permute(positions: "Array | range", length: int, key: int) -> Array:
    """Where `positions` go under the permutation of range(length) that `key` picks."""
    if isinstance(positions, range):
        places = np.arange(positions.start, positions.stop, positions.step, dtype=INT64)
    else:
        places = np.array(positions, INT64)
    if length <= _SORTED_UP_TO:
        return _short_permutation(length, key)[places]
    if compiled is None:
        return _walk(_feistel, places, length, key)
    compiled.permute_in_place(places, length, _low_bits(length), _round_keys(key))
    return places


def unpermute(places: Array, length: int, key: int) -> Array:
    """The positions that `permute` takes to `places`."""
    if length <= _SORTED_UP_TO:
        return np.argsort(_short_permutation(length, key))[places]
    return _walk(_feistel_backwards, places, length, key)


def _short_permutation(length: int, key: int) -> Array:
    return np.argsort(scramble(np.arange(length), key), kind="stable")


def _low_bits(length: int) -> int:
    return (length - 1).bit_length() // 2


def _round_keys(key: int) -> list[int]:
    return [derive_key(key, number) for number in range(_ROUNDS)]


def _walk(network: Callable[[Array, int, int, list[int]], Array], positions: Array, length: int, key: int) -> Array:
    """The network permutes a rectangle just larger than `length`, and is applied again to what lands outside."""
    low_bits, keys = _low_bits(length), _round_keys(key)
    height = -(-length >> low_bits)
    result = network(positions, height, low_bits, keys)
    outside = np.flatnonzero(result >= length)
    while len(outside):
        result[outside] = network(result[outside], height, low_bits, keys)
        outside = outside[result[outside] >= length]
    return result


def _feistel(positions: Array, height: int, low_bits: int, keys: list[int]) -> Array:
    width = 1 << low_bits
    high, low = positions >> low_bits, positions & (width - 1)
    for high_key, low_key in zip(keys[::2], keys[1::2], strict=True):
        high += _round(low, width, high_key, height)
        # The sum is below twice the height, so this is `% height` at a fraction of its cost.
        high = np.minimum(high.view(np.uint64), (high - height).view(np.uint64)).view(INT64)
        low ^= _round(high, height, low_key, width)
    return np.asarray(high << low_bits | low)


def _feistel_backwards(places: Array, height: int, low_bits: int, keys: list[int]) -> Array:
    width = 1 << low_bits
    high, low = places >> low_bits, places & (width - 1)
    for high_key, low_key in zip(keys[-2::-2], keys[::-2], strict=True):
        low ^= _round(high, height, low_key, width)
        high = (high - _round(low, width, high_key, height)) % height
    return np.asarray(high << low_bits | low)


def _round(values: Array, domain: int, key: int, modulus: int) -> Array:
    if len(values) > domain:
        return _round(np.arange(domain), domain, key, modulus).take(values)
    return (scramble(values, key) % np.uint64(modulus)).astype(INT64)
