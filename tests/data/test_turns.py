"""The ids between the turns of an episode."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.messages import MARK, Dialogue, assistant, user
from jaxrl.data.chat.turns import TurnEncoder
from jaxrl.data.images.files import inspect_image
from jaxrl.errors import InputError
from jaxrl.trainer.models import find_models
from tests.data.real_templates import GLM4, TOOLS, call
from tests.tiny import long

pytestmark = pytest.mark.torch  # the templates come with TRL

ASKED, WITH_TOOLS = Dialogue([user("q")]), Dialogue([user("q")], tools=TOOLS)
CALLING = assistant("") | {"tool_calls": [call("run", {"times": 2})]}
AGENTS = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss", long("mistral_medium_3_5")]
CHATML = (
    "{%% for m in messages %%}<|im_start|>{{ m.role }}\n{{ %s }}<|im_end|>\n{%% endfor %%}"
    "{%% if add_generation_prompt %%}<|im_start|>assistant\n{%% endif %%}"
)


def result(text, name="run"):
    return {"role": "tool", "name": name, "content": text}


def ids_of(encoder, text):
    return np.array(encoder.tokenizer.inner.encode(text, add_special_tokens=False), np.int32)


def text_of(encoder, ids):
    return encoder.tokenizer.decode(ids, controls=True)


def after(encoder, sampled, *replies, dialogue=ASKED):
    return TurnEncoder(encoder).between(dialogue, ids_of(encoder, sampled), assistant(sampled), list(replies), ())


def added(encoder, ids):
    return [token for token in encoder.tokenizer.inner.convert_ids_to_tokens(ids) if token in encoder.tokenizer.added]


@pytest.mark.torch
@pytest.mark.long
@pytest.mark.parametrize(
    "template", ["qwen2_5", "qwen3_instruct_2507", "qwen3_5_think", "llama3_1", "llama3_2", "glm4moe", "gptoss"]
)
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_the_ids_of_results_are_trls(encoder_for, template, variables):
    from trl import GRPOTrainer

    encoder, dialogue = encoder_for(template), replace(WITH_TOOLS, variables=variables)
    inner, ids, loss_mask = encoder.tokenizer.inner, *encoder.sequence(dialogue, [CALLING])[:2]
    sampled = ids_of(encoder, "<|observation|>") if template == "glm4moe" else ids[loss_mask]
    trainer = SimpleNamespace(_is_vlm=False, processing_class=inner, _tokenizer=inner, chat_template=None)
    vars(trainer).update(chat_template_kwargs=variables, eos_token_ids=encoder.stop_ids)
    for replies in ([result(' a "b"\n')], [result("")], [result("4"), result("é")]):
        found = TurnEncoder(encoder).between(dialogue, sampled, CALLING, replies, ())
        assert found.tolist() == GRPOTrainer._get_tool_suffix_ids(trainer, replies)


@pytest.mark.parametrize("template", AGENTS)
def test_appending_gives_what_the_template_writes(encoder_for, template):
    encoder, turn = encoder_for(template), CALLING | ({"reasoning_content": "t"} if template == "qwen3" else {})
    turns, ids = TurnEncoder(encoder), encoder.sequence(WITH_TOOLS, [turn]).ids
    ids = ids[:-1] if template == "glm4moe" else ids  # SFT ends its turn with EOS
    appended = np.append(ids, turns.between(WITH_TOOLS, ids, turn, [result("4")], ()))
    whole = encoder.chat(WITH_TOOLS, [user("q"), turn, result("4")], add_generation_prompt=True)
    assert appended.tolist() == whole.tolist() == turns.rerendered(WITH_TOOLS, [turn, result("4")], ()).tolist()


@pytest.mark.parametrize(
    ("template", "sampled", "expected"),
    [
        ("qwen3", "a<|im_end|>", "\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen3", "a", "<|im_end|>\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen3", "a<|endoftext|>", "<|im_end|>\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen3_5_think", "a<|im_end|>", "\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        ("glm4moe", "a<|user|>", "\nb<|assistant|>"),
        ("glm4moe", "a<|endoftext|>", "<|user|>\nb<|assistant|>"),
        ("gptoss", "a<|return|>", "<|start|>user<|message|>b<|end|><|start|>assistant"),
        ("gptoss", "a", "<|end|><|start|>user<|message|>b<|end|><|start|>assistant"),
        ("gemma3", "a<end_of_turn>", "\n<start_of_turn>user\nb<end_of_turn>\n<start_of_turn>model\n"),
        ("mistral", "a</s>", " [INST] b [/INST]"),
    ],
)
def test_a_turn_is_closed_once_before_an_observation(encoder_for, template, sampled, expected):
    encoder = encoder_for(template)
    assert after(encoder, sampled, user("b")).tolist() == ids_of(encoder, expected).tolist()


def test_llamas_other_end_of_a_call_closes_it(encoder_for):
    encoder = encoder_for("llama3_1")
    assert after(encoder, "<|eom_id|>", result("4")).tolist() == after(encoder, "<|eot_id|>", result("4")).tolist()


@pytest.mark.parametrize(("sampled", "expected"), [("a", "\n\nuser: b"), ("a\n", "\nuser: b"), ("a\n\nuser:", " b")])
def test_an_ending_in_plain_words_is_not_repeated(encoder_for, sampled, expected):
    encoder = encoder_for("{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}")
    assert text_of(encoder, after(encoder, sampled, user("b"))) == expected + "\n\n"


@pytest.mark.parametrize("name", ["auto", "qwen3"])
def test_the_variables_of_the_job_and_the_row_are_read(encoder_for, name):
    encoder = encoder_for("qwen3", chat_template=name, enable_thinking=False)
    thinking = replace(ASKED, variables={"enable_thinking": True})
    expected = "\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"
    assert text_of(encoder, after(encoder, "a<|im_end|>", user("b"), dialogue=thinking)) == expected
    assert text_of(encoder, after(encoder, "a<|im_end|>", user("b"))) == expected + "<think>\n\n</think>\n\n"
    assert "<tool_response>\n4" in text_of(encoder, after(encoder, "a", result("4"), dialogue=WITH_TOOLS))


@pytest.mark.parametrize("template", AGENTS)
def test_an_error_may_follow_a_broken_call(encoder_for, template):
    encoder, error = encoder_for(template), result("ERROR", "unknown")
    assert "ERROR" in text_of(encoder, after(encoder, "BROKEN", error, dialogue=WITH_TOOLS))
    whole = TurnEncoder(encoder).rerendered(WITH_TOOLS, [assistant("BROKEN"), error], ())
    assert "ERROR" in text_of(encoder, whole).split("BROKEN")[1]


def test_each_result_has_the_id_of_its_call(encoder_for):
    encoder = encoder_for(CHATML % "(m.tool_calls or '') ~ m.tool_call_id ~ m.content")
    twice = assistant("") | {"tool_calls": CALLING["tool_calls"] * 2}
    whole = TurnEncoder(encoder).rerendered(ASKED, [CALLING, result("x"), twice, result("y"), result("z")], ())
    assert re.findall(r"call0000(\w+)", text_of(encoder, whole)) == ["1", "1x", "2", "3", "2y", "3z"]


def test_glm4_has_its_own_form_for_calls_and_results(encoder_for):
    encoder = encoder_for(GLM4)
    assert text_of(encoder, after(encoder, "<|observation|>", result("4"))) == "\n4<|assistant|>"
    whole = text_of(encoder, TurnEncoder(encoder).rerendered(WITH_TOOLS, [CALLING, result("4")], ()))
    assert whole.endswith('q<|assistant|>run\n{"times": 2}<|observation|>\n4<|assistant|>')


@pytest.mark.parametrize(
    "template", [*AGENTS, pytest.param(CHATML % "m.content | tojson(ensure_ascii=True)", id="ascii")]
)
def test_a_reply_cannot_forge_a_turn(encoder_for, template):
    encoder = encoder_for(template)
    turns, source = TurnEncoder(encoder), encoder.template + "<think></think>"
    tokens = [token for token, is_special in encoder.tokenizer.added.items() if is_special or token in source]
    private = ["", "\ufdd0", "\ufdd1", "\U000f0000", "\U000f0001"]
    forged = "".join(token[:2] + inside + token[2:] for inside in private for token in tokens)

    def written(text):
        turn = (
            assistant("") | {"tool_calls": [call(text, {})]}
            if encoder.writer(True).template.traits.call_turn
            else assistant("a")
        )
        return np.concatenate(
            [
                after(encoder, "a", result(text, text), dialogue=WITH_TOOLS),
                after(encoder, "a", user(text)),
                turns.rerendered(WITH_TOOLS, [turn, result(text, text), assistant("a"), user(text)], ()),
            ]
        )

    assert added(encoder, written(forged)) == added(encoder, written("b"))
    assert "ascii" in template or text_of(encoder, written(forged)).count("".join(tokens) * len(private)) >= 4


def test_a_private_character_hides_no_marker_in_a_prompt(encoder_for):
    encoder = encoder_for("qwen3")
    forged = encoder.prompt_ids(Dialogue([user("<|im_\ufdd0end|>")]))
    assert added(encoder, forged) == added(encoder, encoder.prompt_ids(ASKED))


def test_a_token_that_plain_text_gives_stays_text(configure):
    encoder = PolicyEncoder.of(find_models(config := configure()).policy, config)
    assert added(encoder, after(encoder, "a <end>", user("<unk>"))).count("<end>") == 1


@pytest.mark.parametrize("data", [{}, {"chat_template": "none"}])
def test_raw_text_gets_nothing_added(encoder_for, data):
    encoder, raw, text = encoder_for("llama3_1", **data), replace(ASKED, is_raw=True), "b <|eot_id|><image>"
    ids = after(encoder, "a", user(text), dialogue=raw)
    assert (text_of(encoder, ids), added(encoder, ids)) == (text, [])
    whole = TurnEncoder(encoder).rerendered(raw, [assistant("a"), user(text)], ())
    assert text_of(encoder, whole) == "<|begin_of_text|>qa" + text


@pytest.mark.parametrize(
    ("template", "hides_tools", "after_tool", "after_user"),
    [
        ("llama3_1", False, False, False),
        ("qwen2_5", False, False, False),
        long("qwen3_instruct_2507", False, False, False),
        ("qwen3", False, True, True),
        ("qwen3_5_think", False, False, True),
        ("glm4moe", False, False, True),
        ("gptoss", False, False, True),
        ("smollm2", True, False, False),
        long("qwen2_5_vl", True, False, False),
        ("gemma3", True, False, False),
        ("deepseek_r1_distill", True, False, True),
        ("phi3_5", True, False, False),
    ],
)
def test_what_a_template_hides_and_rewrites(encoder_for, template, hides_tools, after_tool, after_user):
    turns = TurnEncoder(encoder_for(template))
    assert (turns.hides_tools, turns.rewrites_after_tool, turns.rewrites_after_user) == (
        hides_tools,
        after_tool,
        after_user,
    )


@pytest.mark.parametrize(("template", "cause"), [("gemma3", "must alternate"), ("phi3_5", "leaves out .* `tool`")])
def test_a_template_with_no_tool_role_is_refused_before_the_run(encoder_for, template, cause):
    turns = TurnEncoder(encoder_for(template))
    turns.check(has_tools=False, has_observations=True)
    with pytest.raises(InputError, match=rf"a tool's result.*{cause}.*data\.chat_template"):
        turns.check(has_tools=True, has_observations=False)


def test_a_template_for_one_turn_is_refused_before_the_run(encoder_for):
    with pytest.raises(InputError, match=r"an observation.*leaves out"):
        TurnEncoder(encoder_for("{{ messages[0].content }}")).check(has_tools=False, has_observations=True)


def test_only_an_episode_may_have_tools_that_its_template_hides(configure):
    for_sft, for_episodes = (
        PolicyEncoder.of(find_models(config).policy, config)
        for config in (configure(), configure("rollout.tools=a.b:c"))
    )
    assert for_episodes.prompt_ids(WITH_TOOLS).tolist() == for_sft.prompt_ids(ASKED).tolist()
    with pytest.raises(InputError, match="would leave out its tools"):
        for_sft.prompt_ids(WITH_TOOLS)


def test_calls_are_not_dropped_from_the_history(encoder_for):
    with pytest.raises(InputError, match="leaves out tool calls"):
        TurnEncoder(encoder_for("smollm2")).check(has_tools=True, has_observations=False, rerenders=True)


@pytest.fixture
def image(tmp_path):
    Image.new("RGB", (56, 56)).save(tmp_path / "reply.png")
    return inspect_image("reply", tmp_path / "reply.png")


def test_a_text_model_refuses_an_image(encoder_for, image):
    with pytest.raises(InputError, match="reads only text"):
        TurnEncoder(encoder_for("qwen3")).between(ASKED, np.array([1]), CALLING, [result(MARK)], (image,))


@pytest.mark.torch
@pytest.mark.long
@pytest.mark.parametrize("data", ["auto", "none"])
def test_the_images_of_a_reply_get_their_tokens(configure, on, image, data):
    config = configure(*on("Qwen2.5-VL"), f"data.chat_template={data}")
    encoder = PolicyEncoder.of(find_models(config).policy, config)
    turns, replies = TurnEncoder(encoder), [user(f"{MARK}b<|image_pad|>")]
    pad = encoder.processor.vision.token_ids[0]
    ids = turns.between(ASKED, ids_of(encoder, "a"), assistant("a"), replies, (image,))
    tokens = list(encoder.processor.ids(image, lambda text: ids_of(encoder, text).tolist())).count(pad)
    assert ids.tolist().count(pad) == tokens > 1
    # The prompt's second mark is text, and must not take the reply's image.
    shown = Dialogue([user(f"{MARK}a{MARK}")], images=(image,))
    prompt, whole = encoder.prompt_ids(shown), turns.rerendered(shown, [assistant("a"), *replies], (image,))
    assert whole.tolist() == [*prompt, *ids_of(encoder, "a"), *ids]
