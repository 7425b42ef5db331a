"""What a chat template does, found by trying it on a few short conversations."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from jaxrl.data.chat.messages import Message, assistant, user
from jaxrl.data.chat.thoughts import CLOSE, OPEN, THOUGHT_KEYS, in_content
from jaxrl.errors import InputError

QUESTION, REPLY, AGAIN, THOUGHT, RESULT = "QUESTION", "REPLY", "AGAIN", "THOUGHT", "RESULT"
SYSTEM = {"role": "system", "content": "INSTRUCTIONS"}
REASONED = assistant(REPLY) | {THOUGHT_KEYS[0]: THOUGHT}
NAME, ARGUMENT = "lookup", "ARGUMENT"
ARGUMENTS = {"key": ARGUMENT}
HEADED_CALL = assistant(json.dumps(ARGUMENTS)) | {"metadata": NAME}
CALL_ID = "call00001"  # Mistral's templates take nine characters
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": "Looks up.", "parameters": PARAMETERS}}]


@dataclass
class Traits:
    """How a template marks turns, and what it makes of roles, thoughts and tool calls."""

    write: Callable[[Sequence[Message], Mapping[str, Any]], str]  # the text of some turns, given variables
    added: Mapping[str, bool]  # the tokenizer's added tokens, and whether each is special
    eos_tokens: Collection[str]  # those at which the model's own configs stop
    start: str  # the BOS that the tokenizer puts before a text, if any

    @cached_property
    def markers(self) -> frozenset[str]:
        """The tokens that mark turns. They include those that are not special, as DeepSeek's headers are not."""
        last, between = self._tried(user(QUESTION), assistant(REPLY)), self._lead + self.between_rounds
        around = self._tried(SYSTEM, user(QUESTION)) + self._tried(user(QUESTION)) + last.partition(REPLY)[2]
        found = {*self._tokens(between), *self._special(around), *self.ends, *self._result_start, *self._result_end}
        return frozenset(found if last else filter(self.added.get, self.added))

    @cached_property
    def inner_markers(self) -> frozenset[str]:
        """The markers that also part one turn of the assistant, as those around gpt-oss's channels do."""
        turn = self._tried(user(QUESTION), REASONED).partition(QUESTION)[2].removeprefix(self._lead)
        return self.markers.intersection(self._tokens(turn.rpartition(REPLY)[0]))

    @cached_property
    def end(self) -> str | None:
        """The token after the assistant's last turn. GLM writes none."""
        tokens = self._tokens(self.after_last_turn)
        # Phi-3 writes EOS after the whole conversation, and Cohere a token of its own before its EOS.
        of_turn = (token for token in tokens if token in self.eos_tokens and token in self._after_reply)
        return next(of_turn, next(iter(tokens), None))

    @cached_property
    def history_end(self) -> str | None:
        """The first token after an earlier turn of the assistant. gpt-oss has one for that, and GLM the user's."""
        return self.end if self.end in self._after_reply else next(iter(self._after_reply), None)

    @cached_property
    def ends(self) -> tuple[str, ...]:
        """The tokens at which a sampled turn is over."""
        if not self.end:  # the next turn's header ends it
            return tuple(filter(None, (self.history_end, *self._result_start)))
        return (self.end, *([] if self.end in self._in_call else self._in_call[-1:]))  # such as gpt-oss's <|call|>

    @cached_property
    def header(self) -> str:
        """The text that opens the assistant's turn, without any thought that a prompt goes on to open."""
        ending = self._shared(self._tried(user(QUESTION)).partition(QUESTION)[2], self._lead)
        return self._lead.removeprefix(ending) or self._lead

    @cached_property
    def openings(self) -> tuple[str, ...]:
        """The first token or words of a system's turn and of a user's, after any BOS."""
        between = self.between_rounds
        headers = (
            self._tried(SYSTEM, user(QUESTION)).partition(SYSTEM["content"])[0],
            self._tried(user(QUESTION)).partition(QUESTION)[0],
            between.rpartition(self.end)[2] if self.end else between,
        )
        pieces = (map(str.strip, self._split(header.removeprefix(self.start))) for header in headers)
        return tuple({next(filter(None, of_header), "") for of_header in pieces} - {""})

    @cached_property
    def after_last_turn(self) -> str:
        """The text that follows the assistant's last words."""
        return self._tried(user(QUESTION), assistant(REPLY)).partition(REPLY)[2]

    @cached_property
    def writes_replies(self) -> bool:
        """Whether a plain question and reply come out at all. If not, the other traits say nothing."""
        return REPLY in self._tried(user(QUESTION), assistant(REPLY))

    @cached_property
    def writes_dialogue(self) -> bool:
        """Whether the question comes out too."""
        return self.writes_replies and QUESTION in self._tried(user(QUESTION), assistant(REPLY))

    @cached_property
    def completion_start(self) -> str:
        """The space that the template puts before a completion, and leaves to the model. GLM's is a line break."""
        prompt = self._tried(user(QUESTION), add_generation_prompt=True)
        between = self._tried(user(QUESTION), assistant(REPLY)).removeprefix(prompt).partition(REPLY)[0]
        return between if between.isspace() else ""

    @cached_property
    def system_problem(self) -> str | None:
        """Why there is no system turn. Gemma's template refuses one, and Mistral's drops it once a reply follows."""
        try:
            text = self.write([SYSTEM, user(QUESTION), assistant(REPLY)], {})
        except InputError as error:
            return f"refuses a system turn ({error.__cause__})"
        return None if SYSTEM["content"] in text else "leaves out a system turn"

    @cached_property
    def roles(self) -> dict[str, str]:
        """The role to write in place of each one that the template does not know."""
        instructed = self._tried(SYSTEM | {"role": "developer"}, user(QUESTION), assistant(REPLY))
        unknown = {} if SYSTEM["content"] in instructed else {"developer": "system"}
        return unknown | ({} if RESULT in self._tried_call(with_result=True, role="ipython") else {"ipython": "tool"})

    @cached_property
    def reads_thought_key(self) -> bool:
        return THOUGHT in self._tried(user(QUESTION), REASONED)

    @cached_property
    def needs_thought_key(self) -> bool:
        """Whether a thought in the content would be written unlike one under its key, as gpt-oss would."""
        texts = (self._tried(user(QUESTION), turn) for turn in (REASONED, in_content(REASONED)))
        return self.reads_thought_key and len({"".join(text.split()) for text in texts}) > 1

    @cached_property
    def drops_last_thought(self) -> bool:
        text = self._tried(user(QUESTION), in_content(REASONED))
        return not self.reads_thought_key and REPLY in text and THOUGHT not in text

    @cached_property
    def thinks_beside_calls(self) -> bool:
        """Whether the text beside a tool call is written as a thought, as gpt-oss writes it."""
        as_text = self._tried_call(content=THOUGHT)
        return THOUGHT in as_text and as_text == self._tried_call(reasoning_content=THOUGHT)

    @cached_property
    def generation_prompt(self) -> str:
        """The header, with any thought that a prompt opens."""
        prompt = self._tried(user(QUESTION), add_generation_prompt=True)
        return self.header + prompt.partition(QUESTION)[2].removeprefix(self._lead)

    @cached_property
    def needs_arguments_as_text(self) -> bool:
        """Whether a call's arguments must be JSON text, as for DeepSeek-V3, and not an object."""
        return not self._tried_call(arguments=ARGUMENTS) and bool(self._tried_call(arguments=json.dumps(ARGUMENTS)))

    @cached_property
    def names_calls_in_header(self) -> bool:
        """Whether a call has the tool's name as its `metadata`, and a result is an `observation`, as in GLM-4."""
        return NAME in self._tried(user(QUESTION), HEADED_CALL) and ARGUMENT not in self._tried_call()

    @cached_property
    def call_turn(self) -> str:
        """A turn that calls the tool of `TOOLS`, from after its header. It is empty if the template writes no calls."""
        text = self._tried(user(QUESTION), HEADED_CALL) if self.names_calls_in_header else self._tried_call()
        return text.partition(QUESTION)[2].removeprefix(self._lead) if ARGUMENT in text else ""

    @cached_property
    def shows_tools(self) -> bool:
        return NAME in self._tried(user(QUESTION), tools=TOOLS, add_generation_prompt=True)

    @cached_property
    def takes_lone_result(self) -> bool:
        """Whether a tool's result may follow a turn that has no call."""
        result = {"role": "tool", "name": NAME, "content": RESULT, "tool_call_id": CALL_ID}
        return RESULT in self._tried(user(QUESTION), assistant(REPLY), result)

    @cached_property
    def _history(self) -> str:
        return self._tried(user(QUESTION), assistant(REPLY), user(AGAIN))

    @cached_property
    def _after_reply(self) -> list[str]:
        return self._tokens(self.between_rounds)

    @cached_property
    def between_rounds(self) -> str:
        """The text from the end of a reply to the next question."""
        return self._history.partition(REPLY)[2].partition(AGAIN)[0]

    @cached_property
    def _lead(self) -> str:
        """The text from the end of a question to the start of its reply, or of that one's thought."""
        prompt = self._tried(user(QUESTION), add_generation_prompt=True)
        shared = self._shared(prompt.partition(QUESTION)[2], self._history.partition(QUESTION)[2])
        return shared.partition(OPEN)[0].partition(CLOSE)[0]

    @cached_property
    def _in_call(self) -> list[str]:
        """The special tokens from a call's arguments to the end of its turn."""
        return self._special(self._tried_call().partition(ARGUMENT)[2])

    @cached_property
    def _result_start(self) -> list[str]:
        """The special token that opens a tool's turn, if there is one."""
        before_result = self._tried_call(with_result=True).partition(RESULT)[0].partition(ARGUMENT)[2]
        return self._special(before_result)[len(self._in_call) :][:1]

    @cached_property
    def _result_end(self) -> list[str]:
        return self._special(self._tried_call(with_result=True).partition(RESULT)[2])[-1:]

    def _tried(self, *turns: Message, **variables: Any) -> str:
        """The text of the turns, after a system turn if the template insists on one. A refusal gives none."""
        for attempt in (turns, (SYSTEM, *turns)):
            try:
                return self.write(attempt, variables)
            except InputError:
                continue
        return ""

    def _tried_call(self, with_result: bool = False, role: str = "tool", arguments: object = None, **keys: str) -> str:
        arguments = arguments or (json.dumps(ARGUMENTS) if self.needs_arguments_as_text else ARGUMENTS)
        call = {"id": CALL_ID, "type": "function", "function": {"name": NAME, "arguments": arguments}}
        result = [{"role": role, "content": RESULT, "tool_call_id": CALL_ID}] * with_result
        return self._tried(user(QUESTION), assistant("") | {"tool_calls": [call], **keys}, *result, tools=TOOLS)

    def _split(self, text: str) -> list[str]:
        """The text as its added tokens and thought tags, and the runs between them."""
        tokens = sorted((token for token in (*self.added, OPEN, CLOSE) if token in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]

    def _tokens(self, text: str) -> list[str]:
        return [token for token in self._split(text)[1::2] if token not in (OPEN, CLOSE)]

    def _special(self, text: str) -> list[str]:
        return list(filter(self.added.get, self._tokens(text)))

    def _shared(self, first: str, second: str) -> str:
        """The start that two texts share, with no token cut in two."""
        ours, theirs = self._split(first), self._split(second)
        same = [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))]
        differing = [pieces[len(same)] if len(same) < len(pieces) else "" for pieces in (ours, theirs)]
        return "".join(same) + ("" if len(same) % 2 else os.path.commonprefix(differing))  # noqa: RUF071  (not paths)
