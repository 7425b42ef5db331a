"""From a set's own names for its columns and roles to those that the layouts know."""

import logging
from dataclasses import replace
from typing import Any

from jaxrl.config.data import Source
from jaxrl.data.chat.layouts import LAYOUTS, MEDIA_COLUMNS
from jaxrl.data.sources.row import Row
from jaxrl.data.sources.table_rows import LIST_COLUMNS, as_list

log = logging.getLogger(__name__)

SHARED = ("system", "tools", "images", "chosen", "rejected")
# Each layout's columns, and the key that each has in a row that declares nothing.
DEFAULTS: dict[str, dict[str, str]] = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output", "history": "history"},
    "sharegpt": {"messages": "conversations"},
    "text": {"response": "text"},
}
ALWAYS_READ = ("image", "margin", "label", "chat_template_kwargs", *MEDIA_COLUMNS)
KNOWN = frozenset(
    {*LAYOUTS, *(key for keys in LAYOUTS.values() for key in keys), *SHARED, *ALWAYS_READ, "history", "text"}
)
ROLE_TAGS = {
    "user": "human",
    "assistant": "gpt",
    "observation": "observation",
    "function": "function_call",
    "system": "system",
}


class Columns:
    def __init__(self, source: Source) -> None:
        self._source, self._warned = source, set[str]()
        declared, tags = ({str(key): own for key, own in each.items()} for each in (source.columns, source.tags))
        given = {name: own for name, own in declared.items() if own}
        self._spellings = {name: name for name in KNOWN} | {own.lower(): own for own in given.values()}
        layout = source.layout
        if layout == "auto" and (source.tags or given.keys() & {"prompt", "messages"}):
            layout = "alpaca" if "prompt" in given else "sharegpt"
        self._is_declared = layout != "auto"
        ours = DEFAULTS.get(layout, {}) | {name: name for name in SHARED}
        # dataset_info.json names every column that is read.
        self._others = () if declared.keys() >= set(SHARED) else ALWAYS_READ
        # Our key for each column, and the set's own. None leaves it out.
        self._keys = {key: declared.get(name, key) for name, key in ours.items()}
        self._roles = {own: role for tag, role in ROLE_TAGS.items() if (own := tags.get(f"{tag}_tag"))}

    @property
    def known(self) -> set[str]:
        return set(self._spellings)

    def read(self, row: Row) -> Row:
        content = row.content
        if not isinstance(content, dict):
            return row
        content = {self._spelt(str(key), content): value for key, value in content.items()}
        if not self._is_declared and not self._source.columns:
            return replace(row, content=content)
        fields = {key: x for key, x in content.items() if key in self._others or not self._is_declared}
        cells = {key: content.get(own) if own else None for key, own in self._keys.items()}
        fields |= {key: self._turns(as_list(cell) if key in LIST_COLUMNS else cell) for key, cell in cells.items()}
        main = next(iter(self._keys))
        if self._is_declared and fields[main] is None and "conversations" in fields and "messages" in content:
            fields[main] = self._turns(content["messages"])
        elif self._is_declared and self._keys[main] not in content:
            found = ", ".join(content) or "none"
            return replace(
                row, problem=f"it has no `{self._keys[main]}`, which its set's `columns` call for (found: {found})"
            )
        self._warn_of_unread(row, content)
        return replace(row, content=content, declared=fields)

    def _spelt(self, key: str, content: dict[str, Any]) -> str:
        """A known column may be in any case, with spaces around it."""
        known = self._spellings.get(key.strip().lower(), key)
        return key if known in content else known

    def _turns(self, value: Any) -> Any:
        """Messages under sharegpt's tags, and any other value as it is."""
        tags = self._source.tags
        if isinstance(value, list) and tags:
            return [self._turns(item) if isinstance(item, dict) else item for item in value]
        role, text = tags.get("role_tag", "from"), tags.get("content_tag", "value")
        if not tags or not isinstance(value, dict) or not isinstance(value.get(role), str):
            return value
        rest = {key: x for key, x in value.items() if key not in (role, text)}
        return rest | {"role": self._roles.get(value[role], value[role]), "content": value.get(text)}

    def _warn_of_unread(self, row: Row, content: dict[str, Any]) -> None:
        for key, own in (self._keys | {"image": self._keys["images"]}).items():
            if not own and content.get(key) and key not in (*self._keys.values(), *self._warned):
                self._warned.add(key)
                log.warning(f"{row.file} has `{key}`, which is not read, because its set's `columns` leave it out.")
