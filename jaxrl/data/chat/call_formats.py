"""The formats in which models write tool calls, as response templates for transformers' parser.

A model's text is searched with these patterns, so each of them takes linear time.
"""

from typing import Any, NamedTuple

from jaxrl.data.chat.thoughts import CLOSE, OPEN

Field = dict[str, Any]
NAME = r"(?P<name>[^\s<>]{1,256}+)"
TEXT = {"repeats": True, "join": "", "content_args": {"strip": False}}  # text on either side of a call is kept
THOUGHT = {"repeats": True, "join": "\n"}
TAGGED = {"reasoning_content": THOUGHT | {"open_pattern": rf"\n?{OPEN}", "close_pattern": rf"{CLOSE}\s*"}}
CLOSING_TAG = r"</tool_call>\s*"


class CallFormat(NamedTuple):
    fields: dict[str, Field]  # of a response template
    attempt: str  # a pattern for what is left in the text of a call that no field takes
    strips: bool = True  # whether the content loses the white space around it, as in TRL


def _calls(opening: str, closing: str | None, function: Any = None, argument: str | None = None) -> dict[str, Field]:
    """The field of the calls. They hold JSON, or else tags that each match `argument`."""
    transform = {"type": "function", "function": function or {"name": "{name}", "arguments": "{content}"}}
    field: Field = {"open_pattern": opening, "repeats": True, "content": "json", "transform": transform}
    if argument:  # The parser would skip any other text. This makes it an argument with no name, which is refused.
        field |= {"content": "xml-inline", "content_args": {"tag_pattern": rf"{argument}|(?P<key>)(?P<value>\S.*)"}}
    return {"tool_calls": field | ({"close_pattern": closing} if closing else {})}


FORMATS = {
    "hermes": CallFormat(
        TAGGED | {"content": TEXT} | _calls(r"\n?<tool_call>", CLOSING_TAG, "{content}"), "</tool_call>", strips=False
    ),
    "qwen3_xml": CallFormat(
        TAGGED
        | {"content": TEXT}
        | _calls(
            rf"<tool_call>\s*+<function={NAME}>",
            rf"(?:</function>\s*+)?{CLOSING_TAG}",
            argument=r"<parameter=(?P<key>[^>\n]++)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        "</?tool_call>|<function=",
    ),
    "llama3_json": CallFormat(
        {"content": TEXT}
        | _calls(
            r'<\|python_tag\|>|(?=\{\s*+(?:"type": ?"function", ?)?"name":\s*+"[^"]*+",\s*+"(?:parameters|arguments)")',
            None,
            {"name": "{content.name}", "arguments": "{content.parameters}"},
        ),
        r'\A\s*+\{.*"parameters":',
    ),
    "glm45": CallFormat(
        TAGGED
        | {"content": TEXT}
        | _calls(
            f"<tool_call>{NAME}",
            CLOSING_TAG,
            argument=r"<arg_key>(?P<key>[^<]++)</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>",
        ),
        "</?tool_call>",
    ),
    # GLM-4 starts a line for its answer. A word on the header's own line names a tool.
    "glm4": CallFormat(
        TAGGED | {"content": TEXT} | _calls(rf"(?:\A|<\|assistant\|>){NAME} ?\n(?=\{{)", r"(?=<\|assistant\|>)|\Z"),
        r"<\|observation\|>",
    ),
    # gpt-oss's template names the tool before the channel, and the model often after it.
    "openai": CallFormat(
        {
            "thinking": THOUGHT | {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
            "content": THOUGHT
            | {"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": "<|end|>"},
            "headers": TEXT,
        }
        | _calls(rf"to=(?:functions\.)?{NAME}(?:[ \w]|<\|channel\|>|<\|constrain\|>){{0,64}}+<\|message\|>", None),
        r"<\|call\|>",
    ),
}
