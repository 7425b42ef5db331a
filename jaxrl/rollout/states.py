"""The rows of one shard's table of recurrent states: who uses each, and after which tokens it was kept."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from jaxrl.rollout.pages import Mark


class Leg(NamedTuple):
    """Tokens that a prefill takes a state through, from one row to another."""

    start: int
    end: int
    source: int
    target: int


class StateAllocator:
    """Hands out rows, and finds those that hold the state after a start of a sequence. Row 0 is that of no tokens.

    Unlike pages, a state cannot be cut short, so a sequence can go on only from where one was kept. Like pages, a row
    that nobody uses keeps its state until it is needed again. Those that await an episode's next turn go last.
    """

    def __init__(self, rows: int) -> None:
        self._free = OrderedDict.fromkeys(range(1, rows))
        self._users, self._awaited = Counter[int](), Counter[int]()
        self._rows: dict[int, int] = {}  # by serial number
        self._serials: dict[int, int] = {}  # by row
        self._held_for_prefill: list[int] = []

    @property
    def can_admit(self) -> bool:
        return len(self._free) >= 3  # a row to start from, one for a branch, and one for the end

    def admit(self, marks: Sequence[Mark], cached: int) -> tuple[int, list[Leg]]:
        """A row with the state at the last of a sequence's marks, and the prefill that it takes.

        The state after `cached` tokens is kept too, since the sequence branches off from another there.
        """
        found = [mark for mark in marks if mark.serial in self._rows]
        start, source = (found[-1].tokens, self._rows[found[-1].serial]) if found else (0, 0)
        was_awaited = bool(self._awaited[source])
        self._awaited -= Counter(self._rows[mark.serial] for mark in found)
        ends = [mark for mark in marks if mark.tokens > start and mark.tokens in (cached, marks[-1].tokens)]
        if ends and was_awaited and not (self._awaited[source] or self._users[source]):
            self._forget(source)  # the turn that it waited for has come, and writes over it
        else:
            self._held_for_prefill.append(self._share(source))
        stops = [(start, source)]
        for mark in ends:
            self._held_for_prefill.append(row := self._allocate())
            self._remember(mark, row)
            stops.append((mark.tokens, row))
        return self._share(stops[-1][1]), [Leg(a[0], b[0], a[1], b[1]) for a, b in pairwise(stops)]

    def end_prefill(self) -> None:
        """Until now no row that a prefill uses was handed out again, since roles are not prefilled in their order."""
        while self._held_for_prefill:
            self.release(self._held_for_prefill.pop(0))

    def advance(self, row: int) -> int:
        """The row for a user's next state. It is the same one, unless others use it or may come to."""
        self.release(row)
        return self._allocate()

    def release(self, row: int, mark: Mark | None = None, is_awaited: bool = False) -> None:
        """Gives a row up. With a `mark`, later sequences can go on from its state."""
        if mark:
            self._remember(mark, row)
            self._awaited[self._rows[mark.serial]] += is_awaited
        self._users[row] -= 1
        if row and not self._users[row]:
            self._free[row] = None
            self._free.move_to_end(row, last=row in self._serials)

    def _share(self, row: int) -> int:
        self._free.pop(row, None)
        self._users[row] += 1
        return row

    def _allocate(self) -> int:
        row = next((row for row in self._free if not self._awaited[row]), next(iter(self._free)))
        self._forget(row)
        return self._share(row)

    def _remember(self, mark: Mark, row: int) -> None:
        if mark.serial not in self._rows:
            self._rows[mark.serial], self._serials[row] = row, mark.serial

    def _forget(self, row: int) -> None:
        """Empties a free row, which is then the next to be handed out."""
        self._rows.pop(self._serials.pop(row, -1), None)
        self._free.move_to_end(row, last=False)
        del self._awaited[row]
