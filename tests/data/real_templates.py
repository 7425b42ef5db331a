"""The makers' own templates, as TRL ships them, on small tokenizers with the makers' added tokens."""

import json
import re
from functools import cache, partial
from importlib import resources
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from jaxrl.config.data import DataConfig
from jaxrl.config.loading import build_config
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.examples import READINGS
from jaxrl.data.reader import Reader
from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError
from jaxrl.trainer.saved_models import open_model

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
SPARE = "<|box_start|>"  # special, and in no template
CONTROL = r"<\|[\w]+\|>|<\uff5c[^\uff5c]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
DEEPSEEK_USER, DEEPSEEK_ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"


class Format(NamedTuple):
    """What a family's model card says of its template."""

    header: str  # a pattern for what stands before the assistant's tokens
    ends: tuple[str, ...]  # of a turn. The first is that of the last one
    bos: str | None = None
    has_tools: bool = False


CHATML = Format(r"<\|im_start\|>assistant\n", ("<|im_end|>",))
AGENT = CHATML._replace(has_tools=True)
THINKER = AGENT._replace(header=CHATML.header + "(<think>\n?)?")
LLAMA = Format(r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n", ("<|eot_id|>",), "<|begin_of_text|>")
GEMMA = Format("<start_of_turn>model\n", ("<end_of_turn>",), "<bos>")
MISTRAL = Format(r"\[/(INST|TOOL_RESULTS)\] ?", ("</s>",), "<s>")
DEEPSEEK = Format(DEEPSEEK_ASSISTANT + "(<think>\n?)?", ("<\uff5cend\u2581of\u2581sentence\uff5c>",), "<bos>")
FORMATS = {
    "smollm2": CHATML,
    "qwen2": CHATML,
    "qwen2_5": AGENT,
    "qwen2_5_vl": CHATML,
    "qwen3": AGENT,
    "qwen3_instruct_2507": AGENT,
    "qwen3_thinking_2507": THINKER,
    "qwen3_5_think": THINKER,
    "llama3": LLAMA,
    "llama3_1": LLAMA._replace(has_tools=True),
    "llama3_2": LLAMA._replace(has_tools=True),
    "gemma": GEMMA,
    "gemma3": GEMMA,
    "mistral": MISTRAL,
    "mistral_v2": MISTRAL,
    "mistral_medium_3_5": MISTRAL._replace(has_tools=True),
    "deepseek_r1_distill": DEEPSEEK,
    "glm4moe": Format(r"<\|assistant\|>", ("<|endoftext|>", "<|user|>", "<|observation|>"), has_tools=True),
    "gptoss": Format(r"<\|start\|>assistant", ("<|return|>", "<|end|>", "<|call|>"), has_tools=True),
    "phi3_5": Format(r"<\|assistant\|>\n", ("<|end|>",)),
}
# In the manner of GLM-4-0414's, which TRL does not ship.
GLM4 = (
    "[gMASK]<sop>{% if tools %}<|system|>\n{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'user' %}<|user|>\n{{ m.content }}"
    "{% elif m.role == 'assistant' %}<|assistant|>{{ m.metadata }}\n{{ m.content }}"
    "{% elif m.role == 'observation' %}<|observation|>\n{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TYPES = {"code": "string", "times": "integer", "pin": "string", "flags": "object"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": name} for name, kind in TYPES.items()},
}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs.", "parameters": PARAMETERS}}]


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def source_of(name):
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def save_model(folder, template, eos, bos=None, special=(), stops=()):
    """A model with no weights. Its tokenizer has a token for each byte, and a few that span the start of a turn."""
    merges = [("Ċ", "Ċ"), ("Ġ", "w"), ("Ġ", "Ġ")]
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    plain = [token for token in (*TAGS, DEEPSEEK_USER, DEEPSEEK_ASSISTANT) if token not in special]
    inner.add_tokens(plain)
    found = {*re.findall(CONTROL, template), eos, bos, SPARE, "<|endoftext|>", *special, *stops}
    inner.add_special_tokens(sorted(found - {None, *plain}))
    if bos:
        inner.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, inner.token_to_id(bos))]
        )
    folder.mkdir(exist_ok=True)
    inner.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": eos, "bos_token": bos, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"vocab_size": inner.get_vocab_size(), "eos_token_id": list(map(inner.token_to_id, (eos, *stops)))}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def encoder_of(folder, **data):
    settings = {"algorithm": {"name": "sft"}, "model": {"path": str(folder)}, "output_dir": "unused"}
    config = build_config("test", settings | {"data": {"train": "unused", **data}}, [])
    return PolicyEncoder.of(open_model("model.path", str(folder)), config)


def encoders(tmp_path_factory):
    """Makes a new encoder for a template, which is a name in FORMATS or Jinja text. A base model has another EOS."""

    @cache
    def folder(name, is_base, special):
        template, form = (source_of(name), FORMATS[name]) if name in FORMATS else (name, CHATML)
        is_base = is_base and "eos_token" not in template
        eos = "<|endoftext|>" if is_base else form.ends[0]
        stops = ("<|user|>", "<|observation|>") if name == GLM4 else ()
        return save_model(tmp_path_factory.mktemp("template"), template, eos, form.bos, special, stops)

    return lambda name, is_base=False, special=(), **data: encoder_of(folder(name, is_base, special), **data)


def read(encoder, row, rows="demonstrations", **settings):
    """The row's example, as a job reads it. It names what the job would not use."""
    config, (as_example, parts) = DataConfig(train="rows", **settings), READINGS[rows]
    reader = Reader(config, partial(as_example, config, encoder), bool(encoder.processor), parts)
    reader.unread.name()
    (outcome,) = reader.read([row if isinstance(row, Row) else Row("rows", 1, row)])
    if isinstance(outcome, Row):
        raise InputError(outcome.problem)
    return outcome


def shown(encoder, row, rows="demonstrations", **settings):
    """The text of each of the row's sequences, with what is trained in brackets. ChatML's markers are cut short."""
    example, texts = read(encoder, row, rows, **settings), []
    for ids, loss_mask, *_ in example.sequences or [(example.ids, example.ids < 0, None)]:
        runs = [list(run) for _, run in groupby(zip(ids, loss_mask, strict=True), lambda pair: pair[1])]
        parts = [(encoder.tokenizer.decode([token for token, _ in run], controls=True), run[0][1]) for run in runs]
        texts.append("".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in parts))
    return (
        re.sub(r"<\|im_start\|>(\w+)\n", r"\1:", " / ".join(texts))
        .replace("<|im_end|>\n", "|")
        .replace("<|im_end|>", "|")
    )


def chat(*texts, **columns):
    """A row of alternating turns. A dict in place of a text is the whole message."""
    turns = ({"role": ("user", "assistant")[number % 2], "content": x} for number, x in enumerate(texts))
    return {"messages": [x["content"] if isinstance(x["content"], dict) else x for x in turns], **columns}
