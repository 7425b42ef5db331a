"""The makers' own templates, as TRL ships them, on a tokenizer with a token for each byte."""

import json
from importlib import resources

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxrl.config.rewards import LearnedReward
from jaxrl.data.chat import tokenizer
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.chat.rendering import Renderer
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.errors import InputError
from jaxrl.trainer.saved_models import open_model
from tests import tiny

pytestmark = pytest.mark.torch

THOUGHT = "<think>\nbecause\n</think>\n\nYo"
SYSTEM_IN_THE_LAST_TURN = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


def chat(*texts, **others):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return read_dialogue({"messages": turns, **others})


@pytest.fixture
def encoder_with(tmp_path):
    def build(name, eos="<|im_end|>", **options):
        template = name if "{" in name else (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()
        folder = tiny.save_model(tmp_path / "model", template=template, vocab_size=261)
        inner = Tokenizer(models.BPE({x: n for n, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        inner.add_tokens(["<think>", "</think>"])
        inner.add_special_tokens(["<|im_start|>", eos, "<bos>", "<beyond>"])
        inner.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"eos_token": eos, "bos_token": "<bos>", "chat_template": template})
        )
        own = tokenizer.Tokenizer(open_model("model.path", str(folder)))
        return PolicyEncoder(Renderer(own, own.template(), **options), [own.eos_id])

    return build


def shown(encoder, dialogue, only_taught=True):
    text = encoder.sequence(dialogue, dialogue.completions[0], with_history=True)
    return encoder.tokenizer.decode(text.ids[text.loss_mask] if only_taught else text.ids, controls=True)


def test_qwen3_learns_its_last_thought_as_written_and_every_turn(encoder_with):
    encoder = encoder_with("qwen3")
    assert shown(encoder, chat("Hi", THOUGHT, "And?", THOUGHT)) == f"Yo<|im_end|>{THOUGHT}<|im_end|>"
    assert shown(encoder_with("qwen3", enable_thinking=False), chat("Hi", "A", "And?", "B")) == "A<|im_end|>B<|im_end|>"
    prompt = encoder.prompt_ids(chat("Hi", chat_template_kwargs={"enable_thinking": False}))
    assert encoder.tokenizer.decode(prompt).endswith("<think>\n\n</think>\n\n")
    with pytest.raises(InputError, match="may hold only"):
        chat("Hi", chat_template_kwargs={"chat_template": "{{ 1 }}"})


def test_a_template_that_drops_the_thought_is_not_trained_on_in_silence(encoder_with):
    encoder = encoder_with("{% for m in messages %}{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}")
    with pytest.raises(InputError, match="leaves out part of an answer"):
        shown(encoder, chat("Hi", THOUGHT))


@pytest.mark.parametrize(
    ("template", "eos"), [("gemma", "<end_of_turn>"), (SYSTEM_IN_THE_LAST_TURN, "<|im_end|>")], ids=range(2)
)
def test_a_system_turn_that_has_no_place_joins_the_users(encoder_with, template, eos):
    encoder, dialogue = encoder_with(template, eos), chat("Hi", "A", "And?", "B", system="Be brief.")
    assert "Be brief.\n\nHi" in shown(encoder, dialogue, only_taught=False)
    assert shown(encoder, dialogue).replace(" ", "") == f"A{eos}B{eos}"


def test_a_special_token_beyond_the_embeddings_refuses_only_the_row_that_has_it(encoder_with):
    with pytest.raises(InputError, match="<beyond>, which the model cannot read"):
        encoder_with("qwen3").tokenizer.encode_raw("a <beyond>")


def test_glm_is_scored_at_an_ending_and_not_at_the_users_header(family):
    model, dialogue = open_model("rewards.0", str(family("chatglm"))), chat("Hi", "Yo")
    own = tokenizer.Tokenizer(model)
    ids = ScoreEncoder(model, own, LearnedReward(score_at="eos"), "auto").ids(dialogue, dialogue.completions[0])
    assert own.decode(ids, controls=True).endswith("<|assistant|>\nYo<|endoftext|>")
