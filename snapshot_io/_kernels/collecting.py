"""The containers for the values and counts of the collectors and the writer's buffer, which a kernel can add to."""

from array import array
from collections.abc import Callable
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from snapshot_io import _kernels


class Pieces(list[Any]):
    """Byte strings that never change, to be joined. The compiled twin joins them as they come."""

    def truncate(self, count: int) -> None:
        del self[count:]

    def ends(self) -> bytes:
        """Where each piece ends, as int64."""
        return array("q", accumulate(map(len, self))).tobytes()

    def drain(self) -> bytearray:
        joined = bytearray().join(self)
        self.clear()
        return joined


def new_pieces() -> Pieces:
    return Pieces() if _kernels.compiled is None else _kernels.compiled.Pieces()


def kernel_or(add: Callable[[Any], int], kind: str, *parts: Any) -> Callable[[Any], int]:
    """A kernel that appends the usual values to a collector's `parts` and gives the others to `add`; or just `add`."""
    return add if _kernels.compiled is None else _kernels.compiled.Adder(kind, add, *parts)


if TYPE_CHECKING or _kernels.compiled is None:

    class Tally:
        """The counts of an open block. The compiled twin also has `fill`, the loop of `BlockBuffer.add_until_full`."""

        in_collector: int
        bytes: int
        is_sealed: bool
        fill: Any

else:
    Tally = _kernels.compiled.Tally
