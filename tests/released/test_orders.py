"""A seed gives the order that it gave in commit b34acd6."""

import pytest

import snapshot_io as sio
from tests.released.observe import VIEWS, order_of, recorded, summary

ORDERS = recorded("orders")
NAMES = [pytest.param(name, marks=[pytest.mark.slow] if name == "tensorflow-save" else []) for name in ORDERS]


@pytest.mark.parametrize("name", NAMES)
def test_every_view_has_its_recorded_order(released, name):
    snap = sio.open(released / name)
    assert {title: order_of(view(snap)) for title, view in VIEWS.items()} == ORDERS[name]


@pytest.mark.parametrize("name", ["large-blocks", "uneven-elements", "tensorflow-save-three-shards"])
def test_the_order_is_the_same_by_iteration_and_by_index(released, name):
    view = VIEWS["shard of a shuffle"](sio.open(released / name))
    assert summary([element["id"] for element in view]) == ORDERS[name]["shard of a shuffle"]
    assert summary(view.take(range(len(view)))["id"]) == ORDERS[name]["shard of a shuffle"]
