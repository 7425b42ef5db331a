"""Special tokens, ends of turns, rendered text and thoughts under the makers' own templates."""

import json

import pytest

from jaxrl.config.rewards import LearnedReward
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.data.chat.template import ChatTemplate
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.errors import InputError
from jaxrl.trainer.saved_models import open_model
from tests.data.real_templates import DEEPSEEK, DEEPSEEK_ASSISTANT, DEEPSEEK_USER, SPARE, chat, read, shown

pytestmark = pytest.mark.torch

THOUGHT = "<think>\nbecause\n</think>\n\nYo"
REASONED = {"role": "assistant", "content": "Yo", "reasoning_content": "because"}
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
SYSTEM_IN_THE_LAST_TURN = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
CALL = {"type": "function", "function": {"name": "f", "arguments": {"key": "v"}}}


def count(encoder, row, token, rows="demonstrations", **settings):
    example = read(encoder, row, rows, **settings)
    ids = example.sequences[0].ids if example.sequences else example.ids
    return ids.tolist().count(encoder.tokenizer.control_id(token))


@pytest.mark.parametrize("template", ["auto", "qwen"])
def test_only_a_token_that_marks_turns_stays_text_in_a_message(encoder_with, capsys, template):
    encoder = encoder_with("qwen2_5", special=("<think>",), chat_template=template)
    tokens = (SPARE, "<think>", "<tool_response>", "<|endoftext|>")
    row = chat(" ".join(tokens), " ".join(tokens) + " and on")
    assert [count(encoder, row, token) for token in tokens] == [2] * 4
    assert shown(encoder, row).endswith(" and on|⟧") and "stays text" not in capsys.readouterr().err
    assert count(encoder, chat("a <|im_end|> b", "c <|im_end|> d"), "<|im_end|>") == 3
    assert capsys.readouterr().err.count("stays text") == 1


def test_a_marker_stays_text_in_a_call_and_where_it_is_not_special(encoder_with):
    call = CALL | {"function": {"name": "f", "arguments": {"<|im_end|>": "<|im_end|>"}}}
    assert count(encoder_with("qwen3"), chat("Hi", {"role": "assistant", "tool_calls": [call]}), "<|im_end|>") == 2
    assert count(encoder_with("deepseek_r1_distill"), chat(f"a{DEEPSEEK_USER}b", "Yo"), DEEPSEEK_USER) == 1
    assert count(encoder_with("glm4moe"), chat("a <|observation|> b", "Yo"), "<|observation|>") == 0


def test_a_special_token_beyond_the_embeddings_refuses_only_raw_text_that_has_it(encoder_with):
    encoder = encoder_with("qwen3")
    encoder.tokenizer.size -= 1
    last = encoder.tokenizer.inner.convert_ids_to_tokens(encoder.tokenizer.size)
    with pytest.raises(InputError, match="which the model cannot read"):
        encoder.tokenizer.encode_raw(f"a {last}")


@pytest.mark.parametrize(
    ("template", "written", "seen"),
    [
        ("qwen3", f"<think>hm</think>{SPARE}7<|im_start|>8", f"<think>hm</think>{SPARE}78"),
        ("glm4moe", "\n<think>hm</think>\n7", "<think>hm</think>\n7"),
        ("gptoss", *["<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>7"] * 2),
    ],
)
def test_a_reward_sees_all_but_the_tokens_that_mark_turns(encoder_with, template, written, seen):
    encoder = encoder_with(template, special=("<think>", "</think>"))
    text = encoder.completion_text(read_dialogue(chat("Hi")), encoder.tokenizer.encode_raw(written).tolist())
    assert text.lstrip("\n") == seen


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("llama3_1", ["<|eot_id|>"]),
        ("gemma", ["<end_of_turn>"]),
        ("glm4moe", ["<|observation|>", "<|user|>"]),
        ("gptoss", ["<|call|>", "<|return|>"]),
    ],
)
def test_a_base_model_stops_where_its_template_ends_a_turn(encoder_with, template, stops):
    encoder = encoder_with(template, is_base=True)
    found = encoder.tokenizer.inner.convert_ids_to_tokens(list(encoder.stop_ids))
    assert sorted(found) == sorted(["<|endoftext|>", *stops])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": RENDERED, "completion": "Yo"},
        {"prompt": RENDERED, "completion": "Yo<|im_end|>\n"},
        {"prompt": RENDERED, "completion": RENDERED + "Yo<|im_end|>"},
        {"prompt": RENDERED, "completion": "<|im_start|>assistant\nYo<|im_end|>\n"},
        {"prompt": "<|im_start|>user\nHi<|im_end|>\n", "completion": "<|im_start|>assistant\nYo<|im_end|>\n"},
        {"prompt": "<|im_start|>user\nHi<|im_end|>\n", "completion": "Yo"},
        {"instruction": RENDERED, "output": "Yo"},
        {"prompt": "Hi", "completion": "Yo<|im_end|>"},
    ],
)
@pytest.mark.parametrize("is_base", [False, True])
def test_rendered_text_has_the_ids_of_its_conversation(encoder_with, capsys, row, is_base):
    encoder = encoder_with("qwen3_instruct_2507", is_base)
    (ours,), (right,) = (read(encoder, x).sequences for x in (row, chat("Hi", "Yo")))
    assert [ours.ids.tolist(), ours.loss_mask.tolist()] == [right.ids.tolist(), right.loss_mask.tolist()]
    assert capsys.readouterr().err.count("warning") == 1


@pytest.mark.parametrize("template", ["llama3", "mistral", "gemma", "deepseek_r1_distill"])
@pytest.mark.parametrize("settings", [{}, {"raw_strings": True}, {"chat_template": "none"}])
def test_rendered_text_gets_no_second_bos_or_eos(encoder_with, template, settings):
    encoder = encoder_with(template, **settings)
    inner, turns = encoder.tokenizer.inner, chat("Hi", "Yo")["messages"]
    prompt = inner.apply_chat_template(turns[:1], add_generation_prompt=True, tokenize=False)
    assert shown(encoder, {"prompt": prompt}, "prompts", **settings) == prompt
    whole = inner.apply_chat_template(turns, tokenize=False)
    for text in (whole, "\n" + whole, whole.removeprefix(inner.bos_token)):
        assert (
            shown(encoder, {"text": text}, **settings)
            == f"{inner.bos_token}⟦{whole.removeprefix(inner.bos_token).rstrip()}⟧"
        )


def test_a_thought_that_a_rendered_prompt_opens_is_opened_once(encoder_with):
    encoder, row = encoder_with("qwen3_thinking_2507"), {"prompt": RENDERED + "<think>\n", "completion": THOUGHT}
    assert shown(encoder, row) == shown(encoder, chat("Hi", THOUGHT))


def test_a_question_that_quotes_a_chat_in_plain_words_is_not_taken_for_rendered(encoder_with):
    template = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n{% endfor %}"
    encoder = encoder_with(template + "{{ 'Assistant:' if add_generation_prompt }}")
    quoted = "User: late\nAssistant: sorry\nSum this up."
    assert shown(encoder, {"prompt": quoted}, "prompts") == f"User: {quoted}\nAssistant:"
    assert shown(encoder, {"prompt": "User: late\nAssistant:"}, "prompts") == "User: late\nAssistant:"


def test_a_rendered_pair_is_read_as_it_stands(encoder_with):
    row = {"prompt": RENDERED, "chosen": "A<|im_end|>\n", "rejected": "B"}
    assert shown(encoder_with("qwen2_5"), row, "pairs") == "user:Hi|assistant:⟦A|⟧ / user:Hi|assistant:⟦B|⟧"


@pytest.mark.parametrize("turn", [THOUGHT, REASONED, REASONED | {"reasoning_content": None, "thinking": "because"}])
def test_a_thought_is_trained_in_the_form_of_each_template(encoder_with, turn):
    row, end = chat("Hi", turn), DEEPSEEK.ends[0]
    assert shown(encoder_with("qwen3"), row) == f"user:Hi|assistant:⟦{THOUGHT}|⟧"
    assert shown(encoder_with("qwen2_5"), row).endswith(f"user:Hi|assistant:⟦{THOUGHT}|⟧")
    assert shown(encoder_with("qwen3", chat_template="qwen3"), row) == f"user:Hi|assistant:⟦{THOUGHT}|⟧"
    opened = "<think>\n⟦because\n</think>\n\nYo"
    assert shown(encoder_with("qwen3_5_think"), row) == f"user:Hi|assistant:{opened}|⟧"
    assert shown(encoder_with("deepseek_r1_distill"), row).endswith(f"{DEEPSEEK_ASSISTANT}{opened}{end}⟧")
    channels = "<|channel|>analysis<|message|>because<|end|><|start|>assistant<|channel|>final<|message|>Yo"
    assert shown(encoder_with("gptoss"), row).endswith(f"<|start|>assistant⟦{channels}<|return|>⟧")


def test_a_thought_under_its_key_is_trained_beside_a_stray_tag(encoder_with):
    assert shown(encoder_with("qwen2_5"), chat("Hi", REASONED | {"content": "Yo</think>"})).endswith(
        f"⟦{THOUGHT}</think>|⟧"
    )


def test_r1_learns_both_sides_of_a_pair_and_a_thought_that_its_prompt_opened(encoder_with):
    row = {"prompt": "Hi", "chosen": THOUGHT, "rejected": "why\n</think>\n\nYo"}
    sides = shown(encoder_with("deepseek_r1_distill"), row, "pairs").split(" / ")
    assert [side.partition(f"{DEEPSEEK_ASSISTANT}<think>\n⟦")[2][:7] for side in sides] == ["because", "why\n</t"]


def test_an_earlier_thought_is_named_once_or_else_kept(encoder_with, capsys):
    row, encoder = chat("Hi", THOUGHT, "And?", THOUGHT), encoder_with("qwen3")
    for _ in range(2):
        assert shown(encoder, row) == f"user:Hi|assistant:⟦Yo|⟧\nuser:And?|assistant:⟦{THOUGHT}|⟧"
    assert capsys.readouterr().err.count("data.keep_thoughts") == 1
    kept = f"user:Hi|assistant:⟦{THOUGHT}|⟧\nuser:And?|assistant:⟦{THOUGHT}|⟧"
    assert shown(encoder_with("qwen3", keep_thoughts=True), row) == kept
    assert shown(encoder_with("deepseek_r1_distill", keep_thoughts=True), row).count("<think>\n⟦because") == 2
    assert shown(encoder_with("gptoss", keep_thoughts=True), row).count("⟦<|channel|>analysis<|message|>because") == 2
    assert not capsys.readouterr().err
    shown(encoder_with("qwen2_5"), chat("Hi", REASONED, "And?"), "prompts")
    assert "reasoning_content" in capsys.readouterr().err


def test_a_dropped_thought_is_noticed_where_its_text_is_in_an_answer_too(encoder_with, capsys):
    row = chat("Hi", REASONED | {"content": "It is 4", "reasoning_content": "4"}, "And?", "No")
    shown(encoder_with("qwen3"), row)
    assert "leaves out some thoughts" in capsys.readouterr().err
    assert "⟦<think>\n4\n</think>" in shown(encoder_with("qwen3", keep_thoughts=True), row)


def test_gpt_oss_takes_the_text_beside_a_call_for_a_thought(encoder_with, capsys):
    call = {"role": "assistant", "content": "Looking.", "tool_calls": [CALL]}
    row = chat("Hi", call, {"role": "tool", "content": "7"}, "Yo")
    assert "Looking." not in shown(encoder_with("gptoss"), row) and "keep_thoughts" in capsys.readouterr().err
    assert "⟦<|channel|>analysis<|message|>Looking.<|end|>" in shown(encoder_with("gptoss", keep_thoughts=True), row)


@pytest.mark.parametrize("template", ["gptoss", "qwen3"])
def test_a_completion_that_gpt_oss_sampled_is_read_as_a_thought_and_an_answer(encoder_with, template):
    sampled = "<|channel|>analysis<|message|>because<|end|><|start|>assistant<|channel|>final<|message|>Yo"
    assert shown(encoder_with(template), chat("Hi", sampled)) == shown(encoder_with(template), chat("Hi", THOUGHT))


def test_a_pair_is_written_a_few_times_however_many_turns_its_prompt_has(encoder_with, monkeypatch):
    encoder, written = encoder_with("qwen3"), []
    monkeypatch.setattr(ChatTemplate, "write", lambda *x, write=ChatTemplate.write: written.append(x) or write(*x))
    read(encoder, chat(*["a"] * 41, chosen="Yo", rejected="No"), "pairs")
    assert len(written) <= 10


def test_a_template_gets_the_jobs_variables_and_the_rows(encoder_with, capsys):
    encoder, empty = encoder_with("qwen3", enable_thinking=False), "<think>\n\n</think>\n\n"
    assert shown(encoder, chat("Hi", "A", "And?", "B")) == f"user:Hi|assistant:⟦A|⟧\nuser:And?|assistant:{empty}⟦B|⟧"
    for columns in ({"enable_thinking": True}, {"chat_template_kwargs": '{"enable_thinking": true}'}):
        assert shown(encoder, chat("Hi", **columns), "prompts") == "user:Hi|assistant:"
    encoder = encoder_with("gptoss", chat_template_kwargs={"reasoning_effort": "low", "mood": "calm"})
    assert "Reasoning: low" in shown(encoder, chat("Hi"), "prompts")
    assert "Reasoning: high" in shown(encoder, chat("Hi", chat_template_kwargs={"reasoning_effort": "high"}), "prompts")
    assert capsys.readouterr().err.count("does not read the variable") == 1
    with pytest.raises(InputError, match="may not set `chat_template`"):
        shown(encoder, chat("Hi", chat_template_kwargs={"chat_template": "{{ 1 }}"}), "prompts")
    with pytest.raises(InputError, match="may not set `eos_token`"):
        encoder_with("qwen3", chat_template_kwargs={"eos_token": ""})


@pytest.mark.parametrize(("template", "date"), [("gptoss", "2024-07-26"), ("llama3_2", "26 Jul 2024")])
def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day(encoder_with, template, date):
    assert date in shown(encoder_with(template), chat("Hi"), "prompts")


@pytest.mark.parametrize(
    ("template", "row", "reason"),
    [
        (
            "deepseek_r1_distill",
            chat(*[{"role": "system", "content": x} for x in "ab"], "Hi", "Yo"),
            "message 1, of the role `system`",
        ),
        ("gptoss", chat("Hi", {"role": "assistant", "tool_calls": [CALL, CALL]}), "a tool call of its message 2"),
        ("qwen2_5_vl", chat("Hi", {"role": "assistant", "tool_calls": [CALL]}), "a tool call"),
        (
            "llama3_1",
            chat("Hi", {"role": "assistant", "content": "Wait.", "tool_calls": [CALL]}),
            "the text of its message 2",
        ),
        ("phi3_5", chat("Hi", "A", {"role": "tool", "content": "7"}, "B"), "of the role `tool`"),
        ("qwen3", chat("Hi", f"First this. {THOUGHT}"), "part of a completion"),
    ],
)
def test_a_row_of_which_the_template_would_lose_a_part_is_refused(encoder_with, template, row, reason):
    with pytest.raises(InputError, match=reason):
        read(encoder_with(template), row)


def test_a_role_that_the_template_lacks_takes_its_older_name(encoder_with, capsys):
    row = chat({"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"})
    assert shown(encoder_with("qwen2_5"), row, "prompts", system="Other") == "system:Be brief.|user:Hi|assistant:"
    assert "no role `developer`" in capsys.readouterr().err
    assert shown(encoder_with(PLAIN), row, "prompts") == "developer:Be brief.|user:Hi|assistant:"
    row = chat("Hi", {"role": "assistant", "tool_calls": [CALL]}, {"role": "ipython", "content": "7"})
    assert "<tool_response>\n7\n" in shown(encoder_with("qwen2_5"), row, "prompts")


def test_a_template_that_takes_arguments_as_text_gets_them_so(encoder_with):
    template = PLAIN.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}",
    )
    row = chat("Hi", {"role": "assistant", "tool_calls": [CALL]})
    assert shown(encoder_with(template), row).endswith(f"⟦f{json.dumps(CALL['function']['arguments'])}|⟧")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("gemma", "refuses a system turn (System role not supported)"),
        (SYSTEM_IN_THE_LAST_TURN, "leaves out a system turn"),
    ],
    ids=range(2),
)
def test_a_system_turn_that_has_no_place_joins_the_users_with_one_warning(encoder_with, capsys, template, cause):
    encoder, row = encoder_with(template), chat("Hi", "A", "And?", "B", system="Be brief.")
    shown(encoder, chat("Hi", "A"))
    assert "system turn" not in capsys.readouterr().err
    for text in (shown(encoder, row), shown(encoder, row)):
        assert "Be brief.\n\nHi" in text and [part.strip()[0] for part in text.split("⟦")[1:]] == ["A", "B"]
    assert capsys.readouterr().err.count(f"{cause}, so its text goes at the start of the first user turn") == 1


def test_the_space_before_a_completion_is_found_in_a_template_that_needs_a_system_turn(encoder_with):
    needs_system = "{{ raise_exception('no system turn') if messages[0].role != 'system' }}"
    encoder = encoder_with(needs_system + "{% for m in messages %} {{ m.content }}<|im_end|>{% endfor %}")
    ids = encoder.tokenizer.encode_raw(" Yo").tolist()
    assert encoder.completion_text(read_dialogue(chat("Hi", system="Be brief.")), ids) == "Yo"


def test_rows_with_tools_leave_a_fixed_template_for_the_models_with_one_warning(encoder_with, capsys):
    row, fixed = chat("Hi", "Yo", tools=[{"name": "f"}]), encoder_with("qwen3", chat_template="qwen")
    assert shown(fixed, row) == shown(fixed, row) == shown(encoder_with("qwen3"), row)
    assert capsys.readouterr().err.count("is used for rows with tools") == 1


@pytest.mark.parametrize("completion", ["Yo", "Yo<|im_end|>\n"])
def test_a_reward_model_reads_rendered_text_as_it_reads_the_conversation(encoder_with, completion):
    tokenizer = encoder_with("qwen3_instruct_2507").tokenizer
    encoder = ScoreEncoder(tokenizer.model, tokenizer, LearnedReward(), "auto")
    dialogues = map(read_dialogue, ({"prompt": RENDERED, "completion": completion}, chat("Hi", "Yo")))
    ours, right = (encoder.ids(dialogue, dialogue.completions[0]).tolist() for dialogue in dialogues)
    assert ours == right


def test_glm_is_scored_at_an_ending_and_not_at_the_users_header(family):
    model, dialogue = open_model("rewards.0", str(family("chatglm"))), read_dialogue(chat("Hi", "Yo"))
    opened = Tokenizer(model)
    ids = ScoreEncoder(model, opened, LearnedReward(score_at="eos"), "auto").ids(dialogue, dialogue.completions[0])
    assert opened.decode(ids, controls=True).endswith("<|assistant|>\nYo<|endoftext|>")
