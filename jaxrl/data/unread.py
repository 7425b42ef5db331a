"""Names, once, each column of the rows that is neither read into tokens nor passed to a reward."""

from collections.abc import Callable, Collection
from functools import partial

from jaxrl.data.chat.layouts import IMAGE_COLUMNS, is_absent
from jaxrl.data.chat.messages import COMPLETION, Dialogue
from jaxrl.data.sources.columns import LAYOUTS
from jaxrl.data.sources.row import Row
from jaxrl.errors import log

MOST_NAMED = 100
UNUSED = "the job does not use all that its rows hold"
ADVICE = " A set's `columns` can add a column to the prompt, as in {prompt: question, query: context}."


class UnreadColumns:
    """Collects them as rows are read. They are named once it is known which of them the rewards take."""

    def __init__(self, parts: Collection[str]) -> None:
        self._parts = parts
        self._name: Callable[[], None] | None = None
        self._waiting: dict[str, str | None] = {}  # the words for each, and the column that a reward might take
        self._seen: set[str] = set()

    def add(self, row: Row, dialogue: Dialogue) -> None:
        parts = {row.origins.get(column, column): part for column, part in dialogue.parts.items()}
        found: dict[str, str | None] = {
            f"the key `{key}` within a message or `input`": None for key in dialogue.unread_keys
        }
        for column, cell in row.content.items():
            if parts.get(column) not in self._parts and not _is_empty(cell):
                found[self._words(row, column, dialogue, is_read=column in parts)] = (
                    None if column in IMAGE_COLUMNS else column
                )
        if len(self._seen) < MOST_NAMED:
            self._waiting |= {words: column for words, column in found.items() if words not in self._seen}
            self._seen |= found.keys()
        if self._waiting and self._name:
            self._name()

    def name(self, is_passed: Callable[[str], bool] = lambda column: False, lead: str = UNUSED) -> None:
        """Names those found so far, and from now on each that a later row brings."""
        unread = [words for words, column in self._waiting.items() if column is None or not is_passed(column)]
        self._name, self._waiting = partial(self.name, is_passed, lead), {}
        if unread:
            advice = ADVICE if any(words.startswith("`") for words in unread) else ""
            log.warning(f"{lead}: {', '.join(unread)}.{advice}")

    @staticmethod
    def _words(row: Row, column: str, dialogue: Dialogue, is_read: bool) -> str:
        standard = next((name for name, origin in row.origins.items() if origin == column), column)
        if is_read and LAYOUTS.get(standard) == ():
            return f"the assistant's last turn in `{column}`"
        return f"the completion in `{column}`" if is_read and dialogue.parts[standard] == COMPLETION else f"`{column}`"


def _is_empty(cell: object) -> bool:
    return is_absent(cell) or (isinstance(cell, str | list | dict) and not cell)
