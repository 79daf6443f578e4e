"""Any sequence of changes gives what plain lists of dicts would."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import snapshot_io as sio

KEYS = ["a", "b", "c", "m"]
LAYOUT = {"block_bytes": 64, "shard_bytes": 2500, "threads": 1}


def plain(value):
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else np.asarray(value).tolist()


def value_for(seed, kind):
    return {"a": seed, "b": f"v{seed}", "c": [seed] * (seed % 3 + 1), "m": {"x": seed, "y": -seed}}[kind]


class Revisions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path = self.folder / "data.snap"
        self.revisions, self.tags, self.sides, self.count = {}, {}, {}, 0
        self.kinds = {}  # For each revision and key, the kind of its values, since a renamed field keeps its type.

    def teardown(self):
        shutil.rmtree(self.folder)

    @property
    def number(self):
        return max(self.revisions)

    @property
    def rows(self):
        return self.revisions[self.number]

    def commit(self, rows, kinds=None):
        number = max(self.revisions, default=0) + 1
        self.kinds[number] = self.kinds[number - 1] if kinds is None else kinds
        self.revisions[number] = rows

    def new_rows(self, count, kinds):
        self.count += count
        return [
            {"id": i, **{key: value_for(i, kind) for key, kind in kinds.items()}}
            for i in range(self.count - count, self.count)
        ]

    def keys(self):
        return [key for key in sio.open(self.path).spec if key != "id"]

    @initialize(count=st.integers(1, 40))
    def write(self, count):
        kinds = {key: key for key in ("a", "m")}
        self.commit(self.new_rows(count, kinds), kinds)
        sio.write(self.path, self.rows, mode="overwrite", **LAYOUT)

    @rule(count=st.integers(1, 20))
    def overwrite(self, count):
        self.write(count)
        self.keep(1)

    @rule(count=st.integers(1, 25), keys=st.sets(st.sampled_from(KEYS)))
    def append(self, count, keys):
        kinds = {key: key for key in sorted(keys)} | self.kinds[self.number]
        rows = self.new_rows(count, {key: kinds[key] for key in sorted(keys)})
        sio.write(self.path, rows, mode="append")
        self.commit(self.rows + rows, kinds)

    @rule(random=st.randoms(use_true_random=False), share=st.sampled_from([0.03, 0.5]), cut=st.integers(0, 9))
    def delete(self, random, share, cut):
        stays = np.array([random.random() >= share for _ in self.rows], bool)
        sio.revise(self.path, sio.open(self.path)[stays][cut:])
        self.commit([row for row, own in zip(self.rows, stays, strict=True) if own][cut:])

    @precondition(lambda self: self.rows)
    @rule(key=st.sampled_from(KEYS), kind=st.sampled_from(KEYS))
    def replace_field(self, key, kind):
        values = [{key: value_for(row["id"] + self.number, kind)} for row in self.rows]
        others = sio.open(self.path).select("id", *(own for own in self.keys() if own != key))
        sio.revise(self.path, sio.zip(others, sio.write(self.folder / "side", values, mode="overwrite")))
        self.commit(
            [row | own for row, own in zip(self.rows, values, strict=True)], self.kinds[self.number] | {key: kind}
        )

    @precondition(lambda self: self.rows)
    @rule(key=st.sampled_from(KEYS), is_nested=st.booleans())
    def drop(self, key, is_nested):
        kinds = self.kinds[self.number]
        inner = [(key, "x")] if is_nested and key in self.keys() and kinds[key] == "m" else []
        sio.revise(self.path, sio.open(self.path).select("id", *(own for own in self.keys() if own != key), *inner))
        rows = [{k: {"x": v["x"]} if k == key else v for k, v in row.items() if k != key or inner} for row in self.rows]
        self.commit(rows, kinds if inner else {k: kind for k, kind in kinds.items() if k != key})

    @precondition(lambda self: self.rows)
    @rule(order=st.permutations(KEYS))
    def rename(self, order):
        names = dict(zip(KEYS, order, strict=True))
        sio.revise(self.path, sio.open(self.path).rename({key: names[key] for key in self.keys()}))
        rows = [{names.get(key, key): value for key, value in row.items()} for row in self.rows]
        self.commit(rows, {names[key]: kind for key, kind in self.kinds[self.number].items()})

    @rule(data=st.data())
    def go_back(self, data):
        number = data.draw(st.sampled_from(sorted(self.revisions)))
        sio.revise(self.path, sio.open(self.path, number))
        self.commit(self.revisions[number], self.kinds[number])

    @rule()
    def compact(self):
        sio.compact(self.path, threads=1)
        self.commit(self.rows)

    @rule(data=st.data(), name=st.sampled_from(["v1", "v2"]))
    def toggle_tag(self, data, name):
        if self.tags.pop(name, None):
            sio.tag(self.path, name, delete=True)
        else:
            self.tags[name] = data.draw(st.sampled_from(sorted(self.revisions)))
            sio.tag(self.path, name, self.tags[name])

    @rule(count=st.integers(1, 3))
    def prune(self, count):
        sio.prune(self.path, keep=count, delete=True)
        self.keep(count)

    def keep(self, count):
        kept = {*sorted(self.revisions)[-count:], *self.tags.values()}
        self.revisions = {number: rows for number, rows in self.revisions.items() if number in kept}
        assert sio.verify(self.path).ok and sio.prune(self.path, quiet_hours=0) == []
        for number, rows in self.revisions.items():
            assert list(map(plain, sio.open(self.path, number))) == rows

    @invariant()
    def reads_agree(self):
        found = sio.history(self.path)
        assert [(one.number, one.num_elements) for one in found] == [(n, len(r)) for n, r in self.revisions.items()]
        assert {name: one.number for one in found for name in one.tags} == self.tags
        snap = sio.open(self.path, threads=1)
        assert list(map(plain, snap)) == self.rows
        assert list(map(plain, snap[::-3])) == self.rows[::-3]
        assert sorted(map(plain, snap.shuffle(0, window_bytes=600)), key=lambda row: row["id"]) == self.rows
        for side, part in enumerate(snap.split([0.5, 0.5])):
            assert all(self.sides.setdefault(int(row["id"]), side) == side for row in part)


def test_any_changes_agree_with_lists():
    examples = max(3, settings().max_examples // 4)
    run_state_machine_as_test(Revisions, settings=settings(max_examples=examples, stateful_step_count=20))
