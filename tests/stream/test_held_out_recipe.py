"""The manual's recipe for held-out data, run as it is printed."""

import re

import pytest

import snapshot_io as sio
from tests.support.elements import ids
from tests.support.pages import ROOT

CLASSES, PER_CLASS = 50, 100


def sorted_by_class(first, last):
    return ({"id": i, "label": i // PER_CLASS} for i in range(first, last))


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs/training.md").read_text().partition("## Holding data out")[2]
    names = {"sio": sio, "snap": sio.write("all.snap", sorted_by_class(0, CLASSES * PER_CLASS), block_bytes=800)}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names


def test_both_sides_hold_every_class_of_sorted_data(recipe):
    for side in ("train", "held_out"):
        assert set(recipe[side].to_numpy()["label"]) == set(range(CLASSES))
    assert len(recipe["held_out"]) == pytest.approx(len(recipe["snap"]) / 10, rel=0.15)


def test_no_element_changes_sides_when_the_data_grows(recipe):
    count = len(recipe["snap"])
    before = [set(ids(recipe[side])) for side in ("train", "held_out")]
    appended = [ids(side) for side in recipe["split"](sorted_by_class(count, count + 500), mode="append")]
    assert sorted(appended[0] + appended[1]) == list(range(count + 500))
    assert before[0] < set(appended[0]) and before[1] < set(appended[1])
    made_anew = [ids(side) for side in recipe["split"](sorted_by_class(0, count + 500), mode="overwrite")]
    assert made_anew == appended
