"""Finding our states inside that of torchdata's StatefulDataLoader."""

from collections.abc import Mapping
from typing import Any

from snapshot_io._stream.bookmarks import State, is_state


def states_in(saved: Any) -> list[State]:
    """A dataset's state itself, or those in a loader's state, which holds one for each of its workers."""
    if is_state(saved):
        return [saved]
    if isinstance(saved, Mapping):
        if saved.get("_steps_since_snapshot"):
            raise ValueError("The loader's state is older than its last batch. Use snapshot_every_n_steps=1.")
        saved = list(saved.values())
    if isinstance(saved, list | tuple):
        return [state for item in saved for state in states_in(item)]
    return []
