"""A thought in an assistant's turn: between `<think>` tags in its content, or under a key of its own."""

import re

from jaxrl.data.chat.messages import Message

OPEN, CLOSE = "<think>", "</think>"
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
CHANNELS = re.compile(
    r"(<\|channel\|>analysis<\|message\|>(?P<thought>.*?)(<\|end\|><\|start\|>assistant)?)?"
    r"(<\|channel\|>final<\|message\|>(?P<answer>.*))?",
    re.DOTALL,
)
HIDDEN = "\ufdd0"  # a noncharacter, which is taken out of what a template writes


def thought_of(turn: Message) -> str:
    """The turn's thought without its tags, or empty text."""
    keyed = (turn[key] for key in THOUGHT_KEYS if isinstance(turn.get(key), str))
    return next(keyed, "").strip() or turn["content"].rpartition(CLOSE)[0].strip().removeprefix(OPEN).strip()


def answer_of(turn: Message) -> str:
    return turn["content"].rpartition(CLOSE)[2]


def in_content(turn: Message) -> Message:
    """The turn with its thought at the start of its content, as Qwen3 and DeepSeek-R1 write it."""
    if not (thought := thought_of(turn)) or thought in turn["content"].rpartition(CLOSE)[0]:
        return turn
    rest = {key: value for key, value in turn.items() if key not in THOUGHT_KEYS}
    return rest | {"content": f"{OPEN}\n{thought}\n{CLOSE}\n\n{turn['content']}"}


def from_channels(turn: Message) -> Message:
    """The turn with gpt-oss's channels, if its content is a sampled one that has them, as a thought and an answer."""
    if not turn["content"].startswith("<|channel|>") or not (found := CHANNELS.fullmatch(turn["content"])):
        return turn
    thought = f"{OPEN}\n{found['thought']}\n{CLOSE}\n\n" if found["thought"] else ""
    return turn | {"content": thought + (found["answer"] or "")}


def under_key(turn: Message) -> Message:
    """The turn with the thought that starts its content under `reasoning_content`."""
    if not turn["content"].lstrip().startswith(OPEN) or CLOSE not in turn["content"] or turn.keys() & THOUGHT_KEYS:
        return turn
    return turn | {"content": answer_of(turn).lstrip("\n"), THOUGHT_KEYS[0]: thought_of(turn)}


def as_templates_read(turn: Message) -> Message:
    """The turn with a keyed thought under `reasoning_content`, and under gpt-oss's `thinking`.

    New releases of transformers do the same, and the oldest that jaxrl allows do not.
    """
    thought = next((turn[key] for key in THOUGHT_KEYS if turn.get(key) is not None), None)
    return turn if thought is None else {"thinking": thought, **turn, "reasoning_content": thought}


def disguised(turn: Message) -> Message:
    """The turn with a thought that a template takes for any other text, and so cannot drop."""
    content = turn["content"]
    if CLOSE in content and OPEN not in content:  # it was sampled from a prompt that opened the thought
        content = f"{OPEN}\n{content}"
    return turn | {"content": content.replace(CLOSE, CLOSE.replace("/", f"/{HIDDEN}"))}
