"""All that this package needs of a Snapshot beyond its public members."""

from snapshot_io._order.base import Order
from snapshot_io._reader.snapshot import Snapshot


def order_of(snap: Snapshot) -> Order:
    return snap._order


def fingerprint_of(snap: Snapshot) -> str:
    return snap._source.fingerprint


def in_order(snap: Snapshot, order: Order) -> Snapshot:
    return snap._in_order(order)
