"""Every call that commit b34acd6 accepted is still accepted, with the same defaults."""

import builtins
import importlib

import pytest

import snapshot_io as sio
from tests.released import observe
from tests.support.optional import need

PROMISED = observe.recorded("signatures")
NEEDS = {"snapshot_io.torch": "torch", "snapshot_io.ray": "ray.data"}
BY_KEYWORD = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
# These functions took these options only to refuse them.
NEVER_TAKEN = {"cached": ["mode"]} | dict.fromkeys(["begin", "write_snapshot"], ("format", "num_shards", "progress"))


def assert_still_accepted(name, promised, present):
    now = {parameter: (position, kind, default) for position, (parameter, kind, default) in enumerate(present)}
    kinds = {kind for _, kind, _ in present}
    for position, (parameter, kind, default) in enumerate(promised):
        if kind == "VAR_KEYWORD" and parameter == "options" and kind not in kinds:
            options = [option for option in PROMISED["writer options"] if option[0] not in NEVER_TAKEN.get(name, ())]
            for option, _, option_default in options:
                assert option in now and now[option][1] in BY_KEYWORD, f"{name} has lost {option}"
                assert now[option][2] == option_default, f"{name} has another default for {option}"
        elif kind.startswith("VAR_"):
            assert kind in kinds, f"{name} has lost *{parameter}"
        else:
            assert parameter in now, f"{name} has lost {parameter}"
            assert default in (None, now[parameter][2]), f"{name} has another default for {parameter}"
            assert now[parameter][1] in (kind, "POSITIONAL_OR_KEYWORD"), f"{name} takes {parameter} in fewer ways"
            assert kind == "KEYWORD_ONLY" or now[parameter][0] == position, f"{name} has moved {parameter}"
    required = {parameter for parameter, kind, default in present if default is None and not kind.startswith("VAR_")}
    assert required <= {parameter for parameter, _, _ in promised}, f"{name} needs a new argument"


@pytest.mark.parametrize("module", PROMISED["modules"])
def test_exported_names(module):
    need(NEEDS.get(module, module))
    present = observe.exports(importlib.import_module(module))
    for name, promised in PROMISED["modules"][module].items():
        if isinstance(promised, dict):
            assert set(promised["bases"]) <= set(present[name]["bases"])
        elif name == "Snapshot":
            assert name in present  # Its constructor takes private types, so no program calls it.
        else:
            assert_still_accepted(name, promised, present[name])


@pytest.mark.parametrize("make", [observe.received_objects, observe.torch_objects])
def test_members_of_what_users_receive(tmp_path, make):
    if make is observe.torch_objects:
        need("torch")
    for title, value in make(tmp_path).items():
        for name, promised in PROMISED["objects"][title].items():
            assert hasattr(value, name), f"the {title} has lost {name}"
            if promised is not None:
                assert_still_accepted(name, promised, observe.parameters(getattr(value, name)))


def test_every_option_of_the_writer_is_taken(path):
    options = {"format": "columnar", "compression": "zstd", "level": 2, "spec": sio.TensorSpec((), "int8")}
    options |= {"mode": "create", "shard_bytes": 99, "block_bytes": 9, "num_shards": 1, "metadata": {"a": 1}}
    options |= {"threads": 1, "progress": None, "storage_options": {}}
    assert list(options) == [name for name, _, _ in PROMISED["writer options"]]
    assert list(sio.write(path, [1], **options)) == [1]


def test_the_command_line():
    present = observe.command_line()
    for name, promised in PROMISED["command line"].items():
        assert len(present[name]["arguments"]) == len(promised["arguments"])
        assert present[name]["flags"].items() >= promised["flags"].items()


def test_importing_everything_hides_no_more_builtins_than_it_did():
    assert set(sio.__all__) & set(dir(builtins)) == {"open"}
