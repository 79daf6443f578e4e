"""The manual's recipe for transformers gives each packed sequence the loss that it has alone."""

import ast
import re

import numpy as np
import pytest

import snapshot_io as sio
from tests.support.optional import need
from tests.support.pages import ROOT

pytestmark = pytest.mark.slow
ROW = 24


@pytest.fixture(scope="module")
def recipe():
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/sequences.md").read_text(), re.DOTALL | re.MULTILINE)
    (function,) = (node for node in ast.parse("".join(blocks)).body if isinstance(node, ast.FunctionDef))
    names = {"torch": need("torch")}
    exec(ast.unparse(function), names)
    return names[function.name]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Each begins with a token of its own. Some have a prompt, which has no labels."""
    random, elements = np.random.default_rng(0), []
    for number, length in enumerate([5, 9, 30, 3, 12, 7, 24, 4, 6, 11]):
        ids = np.append(number, random.integers(10, 50, length - 1))
        elements.append({"ids": ids, "labels": np.where(np.arange(length) < number % 3, -100, ids)})
    return sio.write(tmp_path_factory.mktemp("chats") / "s", elements)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_sequence_has_the_same_loss_packed_as_alone(recipe, chats, attention):
    torch, transformers = need("torch"), need("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, initializer_range=0.5, attn_implementation=attention
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    rows = chats.pack(["ids", "labels"], ROW, whole=True, fill={"ids": 0, "labels": -100}, too_long="cut")
    (batch,) = sio.Loader(rows, len(rows), shuffle=True)
    assert batch["segment_ids"].max() > 2 and batch["segment_ids"].min() == 0

    def summed_loss(inputs):
        return model(**inputs, num_items_in_batch=1).loss.item()

    def packed_losses(inputs):
        losses = {}
        for row, segment in {(row, own) for (row, _), own in np.ndenumerate(batch["segment_ids"]) if own}:
            is_own = (batch["segment_ids"] == segment) & (np.arange(len(rows)) == row)[:, None]
            labels = inputs["labels"].masked_fill(torch.as_tensor(~is_own), -100)
            losses[batch["ids"][is_own][0]] = summed_loss(inputs | {"labels": labels})
        return [losses[number] for number in range(len(chats))]

    cut = [{key: torch.as_tensor(values[None, :ROW]) for key, values in chat.items()} for chat in chats]
    alone = [summed_loss({"input_ids": chat["ids"], "labels": chat["labels"]}) for chat in cut]
    inputs = recipe(batch)
    assert packed_losses(inputs) == pytest.approx(alone, rel=1e-4)
    assert summed_loss(inputs) == pytest.approx(sum(alone), rel=1e-4)

    # Each mistake that the page warns of changes the losses.
    mask = torch.as_tensor(batch["segment_ids"] > 0)
    ignored = {"position_ids": None, "positions": inputs["position_ids"]}
    for mistake in (
        ignored,
        {"attention_mask": mask},
        {"use_cache": True},
        {"labels": torch.as_tensor(batch["labels"])},
    ):
        assert packed_losses(inputs | mistake) != pytest.approx(alone, rel=1e-2)
