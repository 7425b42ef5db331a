"""The standard names of columns, and the renaming of a set's columns and roles to them."""

from dataclasses import replace
from typing import Any

from jaxrl.config.data import RoleTag, Source
from jaxrl.data.sources.row import Row
from jaxrl.data.sources.table_rows import LIST_COLUMNS, parse_cell

# The column of the prompt in each layout, and the columns that may hold its completion.
LAYOUTS = {
    "prompt": ("completion", "response"),
    "instruction": ("output", "response"),
    "messages": (),
    "conversations": (),
    "question": ("answer", "response"),
    "problem": ("solution", "answer"),
    "query": ("response", "answer"),
    "input": ("output", "response"),
    "conversation": (),
    "context_messages": (),
}
# For each value of a set's `layout`: the keys of its `columns`, and the standard column that each stands for.
DECLARED_LAYOUTS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output", "history": "history"},
    "sharegpt": {"messages": "conversations"},
    "text": {"response": "text"},
}
SHARED = ("system", "tools", "images", "chosen", "rejected")  # by all layouts
MEDIA_COLUMNS = ("video", "videos", "audio", "audios")
ALWAYS_READ = ("image", "margin", "label", "chat_template_kwargs", *MEDIA_COLUMNS)
KNOWN = frozenset(LAYOUTS).union(*LAYOUTS.values(), SHARED, ALWAYS_READ, ("history", "text"))
# These are read too, in this spelling only, since a reward may take one by another.
ALSO_READ = ("system_prompt", "enable_thinking", "objects", "functions", "rejected_response", "rejected_messages")
ROLE_TAGS: dict[RoleTag, str] = {
    "user_tag": "human",
    "assistant_tag": "gpt",
    "observation_tag": "observation",
    "function_tag": "function_call",
    "system_tag": "system",
}


class Columns:
    """Applies a set's `layout`, `columns` and `tags` to its rows."""

    def __init__(self, source: Source) -> None:
        self._source = source
        declared = {str(key): column for key, column in source.columns.items()}
        given = {key: column for key, column in declared.items() if column}
        # From a column's name in lower case to its proper spelling.
        self.known = {name: name for name in KNOWN} | {column.lower(): column for column in given.values()}
        layout = source.layout
        if layout == "auto" and (source.tags or given.keys() & {"prompt", "messages"}):
            layout = "alpaca" if "prompt" in given else "sharegpt"
        self._has_layout = layout != "auto"
        standard = DECLARED_LAYOUTS.get(layout, {}) | {name: name for name in (*SHARED, "kto_tag")}
        # From each standard column to the set's name for it, or to None if it is left out.
        self._names = {name: declared.get(key, name) for key, name in standard.items()}
        # dataset_info.json names every column that is read.
        self._also_read: tuple[str, ...] = () if declared.keys() >= set(SHARED) else (*ALWAYS_READ, *ALSO_READ)
        if self._also_read and "response" not in declared:
            self._also_read += ("response", "answer", "solution", "completion")
        self._origins = {standard: name for standard, name in self._names.items() if name and name != standard}
        self._roles = {source.tags[tag]: role for tag, role in ROLE_TAGS.items() if tag in source.tags}

    def read(self, row: Row) -> Row:
        if not isinstance(row.content, dict):
            return row
        content = {self._respelt(str(key), row.content): value for key, value in row.content.items()}
        if not self._has_layout and not self._source.columns:
            return replace(row, content=content)
        fields = {key: cell for key, cell in content.items() if key in self._also_read or not self._has_layout}
        for standard, name in self._names.items():
            cell = content.get(name) if name else None
            fields[standard] = self._retagged(parse_cell(cell) if standard in LIST_COLUMNS else cell)
        (main, name), origins = next(iter(self._names.items())), self._origins
        if main == "conversations" and fields[main] is None and "messages" in content:
            fields[main], origins = self._retagged(content["messages"]), origins | {main: "messages"}
        elif self._has_layout and name not in content:
            found = ", ".join(content) or "none"
            return replace(row, problem=f"it has no `{name}`, which its set's `columns` call for (found: {found})")
        return replace(row, content=content, declared=fields, origins=origins)

    def _respelt(self, key: str, content: dict[str, Any]) -> str:
        """The proper spelling of a known column, which a file may have in any case and with spaces around it."""
        known = self.known.get(key.strip().lower(), key)
        return key if known in content else known

    def _retagged(self, value: Any) -> Any:
        """Gives the standard keys and roles to messages that use the set's `tags`. Any other value stays as it is."""
        tags = self._source.tags
        if isinstance(value, list) and tags:
            return [self._retagged(item) if isinstance(item, dict) else item for item in value]
        role, text = tags.get("role_tag", "from"), tags.get("content_tag", "value")
        if not tags or not isinstance(value, dict) or not isinstance(value.get(role), str):
            return value
        rest = {key: item for key, item in value.items() if key not in (role, text)}
        return rest | {"role": self._roles.get(value[role], value[role]), "content": value.get(text)}
