"""The makers' own templates, as TRL ships them, on a tokenizer with a token for each byte."""

import json
from dataclasses import replace
from importlib import resources

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxrl.config.rewards import LearnedReward
from jaxrl.data.chat import tokenizer
from jaxrl.data.chat.encoding import PolicyEncoder, ScoreEncoder
from jaxrl.data.chat.fixed_templates import FIXED_TEMPLATES
from jaxrl.data.chat.layouts import read_dialogue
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
        opened = tokenizer.Tokenizer(open_model("model.path", str(folder)))
        return PolicyEncoder(opened, opened.template(), [opened.eos_id], **options)

    return build


def shown(encoder, dialogue, only_trained=True):
    sequence = encoder.sequence(dialogue, dialogue.completions[0], with_history=True)
    return encoder.tokenizer.decode(sequence.ids[sequence.loss_mask] if only_trained else sequence.ids, controls=True)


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
    with pytest.raises(InputError, match="leaves out part of a completion"):
        shown(encoder, chat("Hi", THOUGHT))


@pytest.mark.parametrize(
    ("template", "eos", "cause"),
    [
        ("gemma", "<end_of_turn>", "refuses a system turn (System role not supported)"),
        (SYSTEM_IN_THE_LAST_TURN, "<|im_end|>", "leaves out a system turn"),
    ],
    ids=range(2),
)
def test_a_system_turn_that_has_no_place_joins_the_users_with_one_warning(encoder_with, capsys, template, eos, cause):
    encoder, dialogue = encoder_with(template, eos), chat("Hi", "A", "And?", "B", system="Be brief.")
    shown(encoder, chat("Hi", "A"))
    assert "system turn" not in capsys.readouterr().err
    assert "Be brief.\n\nHi" in shown(encoder, dialogue, only_trained=False)
    assert shown(encoder, dialogue).replace(" ", "") == f"A{eos}B{eos}"
    assert capsys.readouterr().err.count(f"{cause}, so its text goes at the start of the first user turn") == 1


def test_a_template_whose_space_before_a_completion_cannot_be_found_says_so_once(encoder_with, capsys):
    needs_system = "{{ raise_exception('no system turn') if messages[0].role != 'system' }}"
    encoder = encoder_with(needs_system + "{% for m in messages %} {{ m.content }}<|im_end|>{% endfor %}")
    ids = encoder.tokenizer.encode_raw(" Yo")
    assert [encoder.completion_text(chat("Hi", system="Be brief."), ids) for _ in range(2)] == [" Yo"] * 2
    assert capsys.readouterr().err.count("(no system turn), so completions keep any space") == 1


def test_rows_with_tools_leave_a_fixed_template_for_the_models_with_one_warning(encoder_with, capsys):
    encoder, dialogue = encoder_with("qwen3"), chat("Hi", "Yo", tools=[{"name": "f"}])
    fixed = replace(encoder, template=FIXED_TEMPLATES["qwen"])
    assert shown(fixed, dialogue, only_trained=False) == shown(encoder, dialogue, only_trained=False)
    assert capsys.readouterr().err.count("is used for rows with tools") == 1


def test_a_special_token_beyond_the_embeddings_refuses_only_the_row_that_has_it(encoder_with):
    with pytest.raises(InputError, match="<beyond>, which the model cannot read"):
        encoder_with("qwen3").tokenizer.encode_raw("a <beyond>")


def test_glm_is_scored_at_an_ending_and_not_at_the_users_header(family):
    model, dialogue = open_model("rewards.0", str(family("chatglm"))), chat("Hi", "Yo")
    opened = tokenizer.Tokenizer(model)
    ids = ScoreEncoder(model, opened, LearnedReward(score_at="eos"), "auto").ids(dialogue, dialogue.completions[0])
    assert opened.decode(ids, controls=True).endswith("<|assistant|>\nYo<|endoftext|>")
