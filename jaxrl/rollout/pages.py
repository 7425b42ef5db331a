"""The pages of one shard's KV cache: who uses each, and which tokens it holds."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from itertools import count
from typing import NamedTuple

from jaxrl.engine.arrays import Indices


class Span(NamedTuple):
    """A page, and the tokens of a sequence that it holds."""

    page: int
    start: int
    end: int


class Mark(NamedTuple):
    """The end of a cached page."""

    tokens: int  # up to there
    serial: int  # stands for all of those tokens


class PageAllocator:
    """Hands out pages, and finds those that hold the start of a sequence already.

    A page that nobody uses keeps its tokens until it is needed again, the least recently used first. So the free pages
    are a prefix cache, which serves a group's later members, a preempted request and the next turn of an episode.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self._free = OrderedDict.fromkeys(range(1, pages))
        self._users = Counter[int]()
        # A page's key is what comes before it and its tokens. A serial number stands for all up to its end.
        self._cached: dict[Hashable, tuple[int, int]] = {}  # the page and its serial number, by key
        self._keys: dict[int, Hashable] = {}
        self._serials = count()

    def find(self, root: Hashable, ids: Indices) -> list[Span]:
        """The cached pages that hold a start of `ids`. `root` is all else that their keys and values depend on."""
        spans, before, start = [], root, 0
        while True:
            for end in range(min(start + self.page_size, len(ids)), start, -1):
                if found := self._cached.get((before, ids[start:end].tobytes())):
                    spans.append(Span(found[0], start, end))
                    before, start = found[1], end
                    break
            else:
                return spans

    def marks(self, root: Hashable, ids: Indices) -> list[Mark]:
        """The ends of the pages that `find` returns."""
        return [Mark(end, self._cached[self._keys[page]][1]) for page, _, end in self.find(root, ids)]

    def available(self, beside: Sequence[Span] = ()) -> int:
        """The free pages that would be left if those were in use."""
        return len(self._free) - sum(span.page in self._free for span in beside)

    def share(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self._free.pop(span.page, None)
            self._users[span.page] += 1

    def allocate(self, start: int, end: int) -> list[Span]:
        """New pages for the tokens from `start` to `end`."""
        spans = []
        for first in range(start, end, self.page_size):
            page, _ = self._free.popitem(last=False)
            self._cached.pop(self._keys.pop(page, None), None)
            self._users[page] = 1
            spans.append(Span(page, first, min(first + self.page_size, end)))
        return spans

    def remember(self, root: Hashable, ids: Indices, spans: Sequence[Span]) -> None:
        """Notes that these pages hold `ids`, so that `find` returns them. Nothing may be written to them later."""
        before = root
        for page, start, end in spans:
            key = before, ids[start:end].tobytes()
            if start >= len(ids) or (key not in self._cached and page in self._keys):
                return
            if key not in self._cached:
                self._cached[key], self._keys[page] = (page, next(self._serials)), key
            before = self._cached[key][1]

    def release(self, spans: Sequence[Span]) -> None:
        for page, *_ in reversed(spans):  # a later page is useless without the earlier ones, so it goes first
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)

    def forget(self) -> None:
        """Empties the prefix cache."""
        self._cached.clear()
        self._keys.clear()
