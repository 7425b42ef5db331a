"""Reads a sampled turn as a message with tool calls, or says what is wrong with its calls."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from jaxrl.data.chat.call_formats import FORMATS, CallFormat
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.messages import Message, assistant
from jaxrl.data.chat.template import ChatTemplate
from jaxrl.data.chat.thoughts import CLOSE, OPEN, THOUGHT_KEYS
from jaxrl.data.chat.tools import Call
from jaxrl.data.chat.traits import ARGUMENTS, NAME, TOOLS
from jaxrl.data.chat.wrapping import any_of
from jaxrl.data.sources.limits import MAX_DEPTH, is_too_deep
from jaxrl.engine.arrays import Ints
from jaxrl.errors import InputError
from jaxrl.models.versions import require_transformers

MOST_PARTS = 256  # calls, or thoughts, in a turn. transformers searches the rest of the text again for each
PROMPT_TAIL = 64  # tokens, which hold the assistant's header and any thought that the prompt opens
MALFORMED = "The tool call is not in the expected format."
TOO_DEEP = f"The tool call is nested over {MAX_DEPTH} levels deep."


class ParsedTurn(NamedTuple):
    message: Message  # if there is a problem, it has the raw text and no calls
    problem: str | None = None  # tells the model what is wrong with its call


class BrokenCall(Exception):
    """Its text is for the model."""


class CallParser:
    """Parses turns in one format. `anchor` is a response template's key for where the assistant's turn starts."""

    def __init__(self, encoder: PolicyEncoder, form: CallFormat, anchor: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._tokenizer, self._form = encoder.tokenizer, form
        self._template = load_response_template(anchor | {"fields": form.fields})
        closings = (field.close_re.pattern for field in self._template.fields.values() if field.close_re)
        self._closings = "".join(closings).replace("\\", "")  # a stop token is parsed only if it closes a field
        stops = self._tokenizer.inner.convert_ids_to_tokens(list(encoder.stop_ids))
        # A stop id of the user's may be a word, or a call's closing tag.
        self._stops = {
            x: stop for x, stop in zip(encoder.stop_ids, stops, strict=True) if self._tokenizer.added.get(stop)
        }

    @classmethod
    def of(cls, encoder: PolicyEncoder, name: str) -> "CallParser":
        """The parser that rollout.tool_call_parser names. `auto` is the first that reads the template's call."""
        require_transformers("5.16", "Reading the tool calls of an episode")
        template = encoder.writer(has_tools=True).template if encoder.template else None
        header = template.plain(template.traits.header) if template else ""
        anchor = {"start_anchor_pattern": re.escape(header) or r"\Z"}
        if name != "auto":
            return cls(encoder, FORMATS[name], anchor)
        if template and (turn := template.traits.call_turn):
            ids = template.encode(turn).tolist()
            ids = ids[: next((n + 1 for n, token in enumerate(ids) if token in encoder.stop_ids), None)]
            call = {"type": "function", "function": {"name": NAME, "arguments": ARGUMENTS}}
            for parser in (*cls._of_tokenizer(encoder, template), *(cls(encoder, x, anchor) for x in FORMATS.values())):
                if parser.parse([], ids, TOOLS).message.get("tool_calls") == [call]:
                    return parser
            cause = f"{template} writes tool calls in a format that jaxrl does not know"
        else:
            cause = f"{template} writes no tool calls" if template else "raw text has no format for tool calls"
        raise InputError(
            f"rollout.tool_call_parser is auto, but {cause}. Set data.chat_template to a .jinja file that writes them "
            "in a known format, or set rollout.tool_call_parser to the one that the prompt asks the model for."
        )

    @classmethod
    def _of_tokenizer(cls, encoder: PolicyEncoder, template: ChatTemplate) -> Iterator["CallParser"]:
        """The parser for the tokenizer's `response_template`, if it has one that transformers can load."""
        given = getattr(encoder.tokenizer.inner, "response_template", None)
        if not isinstance(given, dict):
            return
        before_name = template.traits.call_turn.partition(NAME)[0].rpartition(CLOSE)[2]
        tags = {tag for tag in template.controls if tag in before_name} - {OPEN, *template.traits.markers}
        try:
            yield cls(encoder, CallFormat(given.get("fields", {}), any_of(tags), strips=False), given)
        except ValueError:
            return

    def parse(self, prompt: Ints | list[int], ids: Ints | list[int], tools: list[dict[str, Any]]) -> ParsedTurn:
        """Reads the `ids` that were sampled after `prompt`. Arguments are cast to the types that `tools` gives them."""
        stop = self._stops.get(int(ids[-1]), "") if len(ids) else ""
        text = self._tokenizer.decode(ids[:-1] if stop else ids, controls=True)
        tail = self._tokenizer.decode(prompt[-PROMPT_TAIL:], controls=True)
        try:
            return ParsedTurn(
                self._message(tail if self._template.start_anchor_re.search(tail) else "", text, stop, tools)
            )
        except BrokenCall as error:
            return ParsedTurn(assistant(text), str(error))

    def _message(self, prefix: str, text: str, stop: str, tools: list[dict[str, Any]]) -> Message:
        fields = self._fields(prefix, text + stop if stop in self._closings else text, tools)
        calls = fields.get("tool_calls", [])
        calls = list(map(_checked, calls if isinstance(calls, list) else [calls]))
        thought = {key: fields[key].strip() for key in THOUGHT_KEYS if str(fields.get(key, "")).strip()}
        content = str(fields.get("content", ""))
        if re.search(self._form.attempt, content if calls else content + stop, re.DOTALL):
            raise BrokenCall(MALFORMED)
        if fields.keys() == {"headers"}:  # gpt-oss has written in no channel
            content = text
        message = assistant(content.strip() if self._form.strips else content) | thought
        return message | ({"tool_calls": calls} if calls else {})

    def _fields(self, prefix: str, text: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
        from transformers.utils.chat_parsing import parse_response

        for name, field in self._template.fields.items():
            found = list(islice(field.open_re.finditer(text), MOST_PARTS + 1)) if field.open_re else []
            if len(found) > MOST_PARTS and all(tag[0].strip() for tag in found):  # a pattern may match with no tag
                if name == "tool_calls":
                    raise BrokenCall(f"A turn may have at most {MOST_PARTS} tool calls.")
                return {"content": text}
        try:
            fields = parse_response(text, self._template, prefix=prefix, tools=tools)
        except RecursionError:
            raise BrokenCall(TOO_DEEP) from None
        except (ValueError, TypeError, KeyError) as error:
            self._require_closed(text)
            if isinstance(cause := error.__cause__, json.JSONDecodeError):
                raise BrokenCall(f"The tool call is not valid JSON ({cause.msg}: character {cause.pos}).") from None
            raise BrokenCall(MALFORMED) from None
        if "tool_calls" in fields:
            self._require_closed(text)
        return fields

    def _require_closed(self, text: str) -> None:
        field = self._template.fields.get("tool_calls")
        if field and field.open_re and field.close_re:
            starts = [found.end() for found in field.open_re.finditer(text)]
            if starts and not field.close_re.search(text, starts[-1]):
                raise BrokenCall("The tool call has no closing tag.")


def _checked(call: Any) -> Call:
    """The call with only its name and arguments, if they are values that JSON and a tokenizer can take."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise BrokenCall("A tool call must be one object, with a name and arguments.")
    name, arguments = function.get("name"), function.get("arguments")
    if not isinstance(name, str) or not name.strip():
        raise BrokenCall("The tool call has no name.")
    if arguments is None and function.keys() <= {"name", "arguments", "id", "type"}:
        arguments = {}
    if not isinstance(arguments, dict):
        raise BrokenCall('The "arguments" of a tool call must be an object.')
    if "" in arguments:
        raise BrokenCall("An argument of the tool call has no name, or is not closed.")
    if is_too_deep(arguments):
        raise BrokenCall(TOO_DEEP)
    try:
        json.dumps([name, arguments], ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise BrokenCall("The tool call holds half of a surrogate pair.") from None
    except ValueError:
        raise BrokenCall("The tool call holds a number that is not finite.") from None
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
