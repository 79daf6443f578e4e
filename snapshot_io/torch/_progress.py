"""How far an epoch has got: as a state dict, and as a message from the main process to its loader's workers."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from snapshot_io._order.epochs import Lane, Leg, Stage

_MARKER = "snapshot_io"
_STATE_VERSION = 1
_MAX_WORKERS = 1024
_MESSAGE_BYTES = 64 * 1024


@dataclass
class Progress:
    """The finished stages, and what is known of the lanes of the current one; a worker knows only its own."""

    epoch: int
    stages: list[Stage] = field(default_factory=list)
    workers: int = 0
    lanes: dict[int, Lane] = field(default_factory=dict)

    @property
    def is_complete(self) -> bool:
        return len(self.lanes) == self.workers

    def to_state(self, identity: dict[str, int]) -> dict[str, Any]:
        return {
            _MARKER: _STATE_VERSION,
            **identity,
            "epoch": self.epoch,
            "stages": [[[list(leg) for leg in lane] for lane in stage] for stage in self.stages],
            "workers": self.workers,
            "lanes": [[number, [list(leg) for leg in lane]] for number, lane in self.lanes.items()],
        }


def _find_states(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        if _MARKER in value:
            yield value
            return
        if value.get("_steps_since_snapshot"):
            raise ValueError("The loader's state is older than its last batch. Use snapshot_every_n_steps=1.")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _find_states(item)


def read_state(saved: Any, identity: dict[str, int]) -> Progress:
    """From a dataset's state, or from a loader's, which holds one for each of its workers."""
    merged = None
    for state in _find_states(saved):
        if state[_MARKER] != _STATE_VERSION:
            raise ValueError("This state is from a newer snapshot_io. Upgrade it.")
        for name, value in identity.items():
            if state.get(name) != value:
                why = (
                    "another snapshot, or another view of it"
                    if name == "snapshot"
                    else f"a dataset with another {name}"
                )
                raise ValueError(f"This state is from {why}, so it can't say what is left. Start the epoch afresh.")
        stages = [[[Leg(*leg) for leg in lane] for lane in stage] for stage in state["stages"]]
        progress = Progress(state["epoch"], stages, state["workers"])
        merged = merged or progress
        lanes = {number: [Leg(*leg) for leg in lane] for number, lane in state["lanes"]}
        if (merged.epoch, merged.stages, merged.workers) != (progress.epoch, stages, progress.workers) or any(
            merged.lanes.setdefault(number, lane) != lane for number, lane in lanes.items()
        ):
            raise ValueError("These states were saved at different steps. Pass those of one step, from any one rank.")
    if merged is None:
        raise ValueError("This is not the state of a SnapshotDataset, or of a StatefulDataLoader around one.")
    return merged


class Mailbox:
    """Shared memory, which reaches workers that are already running, under fork and under spawn."""

    _EPOCH, _MESSAGE_NUMBER, _MESSAGE_LENGTH, _EPOCH_IN_WORKERS, _FIRST_RECEIPT = range(5)

    def __init__(self) -> None:
        self._numbers = torch.zeros(self._FIRST_RECEIPT + _MAX_WORKERS, dtype=torch.int64)
        self._message = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8)
        self._numbers[self._EPOCH_IN_WORKERS] = -1
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for tensor in (self._numbers, self._message):
            tensor.share_memory_()  # type: ignore[no-untyped-call]

    @property
    def epoch(self) -> int:
        return int(self._numbers[self._EPOCH])

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._numbers[self._EPOCH] = epoch

    @property
    def workers_have_begun(self) -> bool:
        return int(self._numbers[self._EPOCH_IN_WORKERS]) == self.epoch

    @workers_have_begun.setter
    def workers_have_begun(self, begun: bool) -> None:
        self._numbers[self._EPOCH_IN_WORKERS] = self.epoch if begun else -1

    def post(self, state: dict[str, Any] | None) -> None:
        message = json.dumps(state, separators=(",", ":")).encode()
        if len(message) > _MESSAGE_BYTES:
            raise ValueError("This epoch has been divided anew too often. Start the next one.")
        self._message[: len(message)] = torch.tensor(list(message), dtype=torch.uint8)
        self._numbers[self._MESSAGE_LENGTH] = len(message)
        self._numbers[self._MESSAGE_NUMBER] += 1

    def collect(self, worker: int, workers: int) -> Any:
        """The posted state, the first time that a worker of this number asks for it."""
        number = int(self._numbers[self._MESSAGE_NUMBER])
        if self._numbers[self._FIRST_RECEIPT + worker] == number:
            return None
        # Also for the numbers that only a later loader, with more workers, would have.
        self._numbers[self._FIRST_RECEIPT + worker :: workers] = number
        return json.loads(self._message[: int(self._numbers[self._MESSAGE_LENGTH])].numpy().tobytes())
