"""The progress of a long operation."""

from collections.abc import Callable
from typing import Any


class Progress:
    """A report of how many elements are done, to a bar or to the user's function."""

    def __init__(
        self, wanted: bool | Callable[[int], object], label: str, done: int = 0, unit: str = "elements"
    ) -> None:
        self._callback = None if isinstance(wanted, bool) else wanted
        self._bar: Any = None
        if wanted is True:
            from tqdm.auto import tqdm

            # By default a bar starts a thread that outlives it.
            bar_type = type("Bar", (tqdm,), {"monitor_interval": 0})
            self._bar = bar_type(desc=label, initial=done, unit=f" {unit}", unit_scale=True)

    def expect(self, total: int | None) -> None:
        if self._bar is not None:
            self._bar.total = total

    def report(self, done: int) -> None:
        if self._callback is not None:
            self._callback(done)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
