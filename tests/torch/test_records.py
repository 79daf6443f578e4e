"""Nullable fields, lists and JSON in torch's batches."""

import decimal
import uuid

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.optional import need

torch = need("torch")
module = need("snapshot_io.torch")
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")

COLUMNS = {
    "score": [1, None, 3],
    "caption": ["a", None, ""],
    "tokens": [[1, 2], None, [3]],
    "box": [{"x": 1, "tags": ["a", "b"]}, None, {"x": 2, "tags": ["c", "d"]}],
    "spans": [[[1], [2, 3]], [], [[4]]],
    "gaps": [[1, None], [2], []],
    "chat": [[{"role": "u", "n": 1}, {"role": "a", "n": 2, "calls": [{"id": 7}]}], None, [{"role": "s", "n": 3}]],
    "args": [[1, 2], {"a": None}, "x"],
    "sum": [decimal.Decimal("0.10"), None, decimal.Decimal(2)],
    "key": [uuid.UUID(int=number) for number in range(3)],
}
ELEMENTS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]


@pytest.fixture(scope="module")
def snap(tmp_path_factory):
    return sio.write(tmp_path_factory.mktemp("records") / "a.snap", ELEMENTS, hints={"args": sio.JsonSpec()})


@pytest.fixture
def batch(snap):
    (batch,) = module.SnapshotDataset(snap, 3)
    return batch


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if hasattr(value, "to_list"):
        return value.to_list()
    return value.tolist() if hasattr(value, "tolist") else value


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        return [tensor for item in value.values() for tensor in tensors_in(item)]
    parts = [getattr(value, name) for name in ("values", "valid", "absent") if hasattr(value, name)]
    return [tensor for part in parts for tensor in tensors_in(part)]


def test_every_way_to_the_values(batch):
    assert plain(batch) == COLUMNS
    for name, column in COLUMNS.items():
        field = batch[name]
        assert plain(list(field)) == plain([field[row] for row in range(-len(field), 0)]) == column
        assert (plain(field[1:]), plain(field[2:1])) == (column[1:], [])
    with pytest.raises(IndexError):
        batch["spans"][3]
    with pytest.raises(ValueError, match="step"):
        batch["score"][::2]


def test_numbers_are_tensors_and_objects_are_lists(batch):
    assert torch.equal(batch["score"].values, torch.tensor([1, 0, 3]))
    assert torch.equal(batch["score"].valid, torch.tensor([True, False, True]))
    assert isinstance(batch["tokens"].values, module.TensorVarLen)
    turns = batch["chat"].values.values
    assert (turns["role"], turns["calls"].absent.tolist()) == (["u", "a", "s"], [True, False, True])
    assert torch.equal(turns["n"], torch.tensor([1, 2, 3]))
    assert (batch["caption"].values, batch["args"], batch["key"]) == (["a", "", ""], COLUMNS["args"], COLUMNS["key"])


def test_padding(batch):
    assert torch.equal(batch["score"].filled(-1), torch.tensor([1, -1, 3]))
    assert batch["caption"].filled("?") == ["a", "?", ""]
    assert batch["tokens"].filled(-1).tolist() == [[1, 2], [-1, -1], [3, -1]]
    assert plain(batch["box"].filled()) == {"x": [1, 0, 2], "tags": [["a", "b"], ["", ""], ["c", "d"]]}
    assert batch["spans"].to_padded().tolist() == [[[1, 0], [2, 3]], [[0, 0], [0, 0]], [[4, 0], [0, 0]]]
    assert batch["gaps"].to_padded(-1).tolist() == [[1, -1], [2, -1], [-1, -1]]
    assert plain(batch["chat"].to_padded()) == {
        "role": [["u", "a"], ["", ""], ["s", ""]],
        "n": [[1, 2], [0, 0], [3, 0]],
        "calls": {"id": [[[0], [7]], [[0], [0]], [[0], [0]]]},
    }
    with pytest.raises(ValueError, match="can't hold"):
        batch["score"].filled(0.5)


@pytest.mark.parametrize("name", sorted(COLUMNS.keys() - {"args", "key"}))
def test_padding_is_that_of_numpy_batches(snap, name):
    for view in (snap, snap[1:2]):
        (batch,) = module.SnapshotDataset(view, 3)
        assert plain(batch[name].to_padded()) == plain(view.to_numpy()[name].to_padded())


def test_another_dtype_leaves_the_flags_as_bools(path):
    (batch,) = module.SnapshotDataset(sio.write(path, [np.uint16(9), None]), 2)
    wide = batch.to(torch.int64)
    assert (batch.filled(1).tolist(), wide.filled(-100).tolist(), wide.valid.dtype) == ([9, 1], [9, -100], torch.bool)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "function"),
    [("accelerate.utils", "send_to_device"), ("lightning.fabric.utilities", "move_data_to_device")],
)
def test_frameworks_move_every_tensor(batch, library, function):
    moved = getattr(need(library), function)(batch, torch.device("meta"))
    assert [tensor.device.type for tensor in tensors_in(moved)] == ["meta"] * len(tensors_in(batch))
    assert moved["gaps"].to_padded().device.type == "meta"
    assert (moved["caption"].values, moved["args"]) == (["a", "", ""], COLUMNS["args"])


def test_the_loader_pins_every_tensor(batch, monkeypatch):
    # Real pinning needs an accelerator.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: tensor.to("meta"))
    pinned = torch.utils.data._utils.pin_memory.pin_memory(batch)
    assert [tensor.device.type for tensor in tensors_in(pinned)] == ["meta"] * len(tensors_in(batch))


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers(snap, context):
    options = {"num_workers": 1, "multiprocessing_context": context}
    (batch,) = DataLoader(module.SnapshotDataset(snap, 3), batch_size=None, **options)
    assert plain(batch) == COLUMNS
    assert plain(list(DataLoader(snap, batch_size=2, collate_fn=list, **options))) == [ELEMENTS[:2], ELEMENTS[2:]]
