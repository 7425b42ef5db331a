"""From a sampled turn to a message with tool calls."""

import json

import pytest

from jaxrl.data.chat.calls import MOST_PARTS, CallParser
from jaxrl.data.chat.messages import Dialogue, assistant, user
from jaxrl.errors import InputError
from tests.data.real_templates import GLM4, TOOLS, call

pytestmark = pytest.mark.torch  # the templates come with TRL

ARGUMENTS = {"code": '  print("é")\n', "times": 7, "pin": "007", "flags": {"on": [True, None]}}
HERMES = '<tool_call>\n{"name": "run", "arguments": %s}\n</tool_call>'
FAMILIES = [  # a template, its format, and TRL's name for that
    ("qwen2_5", "hermes", "qwen3"),
    ("qwen3", "hermes", "qwen3"),
    ("qwen3_5_think", "qwen3_xml", "qwen3_5"),
    ("llama3_1", "llama3_json", "llama3"),
    ("llama3_2", "llama3_json", "llama3"),
    ("glm4moe", "glm45", "glm4moe"),
    ("gptoss", "openai", "gptoss"),
]
ASKED = Dialogue([user("q")], tools=TOOLS)


@pytest.fixture(scope="module")
def parse(encoder_for):
    def parse(template, text, name="auto"):
        encoder = encoder_for(template)
        ids = encoder.tokenizer.inner.encode(text, add_special_tokens=False)
        return CallParser.of(encoder, name).parse(encoder.prompt_ids(ASKED), ids, TOOLS)

    return parse


def sampled(encoder, turn):
    """The prompt's ids, and those that SFT would teach for the turn."""
    ids, loss_mask, *_ = encoder.sequence(ASKED, [turn])
    if "tool_calls" in turn and "<|observation|>" in encoder.tokenizer.added:  # where SFT has EOS
        ids[-1] = encoder.tokenizer.control_id("<|observation|>")
    return ids[~loss_mask], ids[loss_mask]


@pytest.mark.parametrize(("template", "name"), [family[:2] for family in FAMILIES])
def test_a_call_is_read_back(encoder_for, template, name):
    encoder, turn = encoder_for(template), assistant("") | {"tool_calls": [call("run", ARGUMENTS)]}
    for given in ("auto", name):
        assert CallParser.of(encoder, given).parse(*sampled(encoder, turn), TOOLS) == (turn, None)


@pytest.mark.long
@pytest.mark.parametrize(("template", "name", "of_trl"), FAMILIES)
def test_a_turn_is_read_as_trl_reads_it(encoder_with, template, name, of_trl):
    from trl import chat_template_utils as trl

    encoder, stripped = encoder_with(template), ARGUMENTS | {"code": "x"}
    parser, inner = CallParser.of(encoder, name), encoder.tokenizer.inner
    turns = [assistant("It is 4."), assistant("") | {"tool_calls": [call("run", {})]}]
    if name in ("hermes", "qwen3_xml", "glm45"):
        turns.append(assistant("Both.") | {"tool_calls": [call("run", stripped), call("other", {"a": "b"})]})
    if template not in ("qwen2_5", "llama3_1", "llama3_2"):
        turns += [turn | {"reasoning_content": "Hmm. " * MOST_PARTS + "So."} for turn in turns]
    inner.response_template = getattr(trl, f"{of_trl}_template")
    own = CallParser.of(encoder, "auto")
    for prompt, ids in (sampled(encoder, turn) for turn in turns):
        expected = trl.parse_response(inner, ids.tolist(), prefix=prompt.tolist(), tools=TOOLS)
        assert parser.parse(prompt, ids, TOOLS) == own.parse(prompt, ids, TOOLS) == (expected, None)


@pytest.mark.parametrize(
    ("template", "text", "rest"),
    [
        ("qwen2_5", 'a\n<tool_call>{"name": "run", "arguments": {"times": "2"}}</tool_call>', {"content": "a"}),
        ("qwen2_5", "a " + HERMES % '{"times": 2}' + " b<|im_end|>", {"content": "a b"}),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "run", "parameters": {"times": 2}}<|eot_id|>', {}),
        (
            "gptoss",
            "<|channel|>analysis<|message|>t<|end|><|start|>assistant<|channel|>commentary to=functions.run "
            '<|constrain|>json<|message|>{"times": 2}<|call|>',
            {"thinking": "t"},
        ),
        (GLM4, 'run\n{"times": 2}<|observation|>', {}),
        (GLM4, '\nWait.<|assistant|>run\n{"times": 2}<|observation|>', {"content": "Wait."}),
    ],
    ids=range(6),
)
def test_a_call_is_read_as_models_write_it(parse, template, text, rest):
    assert parse(template, text) == (assistant("") | rest | {"tool_calls": [call("run", {"times": 2})]}, None)


@pytest.mark.parametrize(
    ("template", "text", "message"),
    [
        ("qwen3", "", assistant("")),
        ("qwen3", "<think>I could <tool_call> it", assistant("") | {"reasoning_content": "I could <tool_call> it"}),
        ("qwen3_5_think", "t\n</think>\n\na<|im_end|>", assistant("a") | {"reasoning_content": "t"}),
        ("llama3_1", '{"name": "Bo", "age": 3}<|eot_id|>', assistant('{"name": "Bo", "age": 3}')),
        ("gptoss", "no channel<|return|>", assistant("no channel")),
        (GLM4, '\nSee\n{"a": 1}<|user|>', assistant('See\n{"a": 1}')),
    ],
    ids=range(6),
)
def test_a_turn_that_tries_no_call_has_no_problem(parse, template, text, message):
    assert parse(template, text) == (message, None)


BROKEN = [
    ("qwen3", HERMES % "{'a': 1}", "not valid JSON"),
    ("qwen3", '<tool_call>[{"name": "run"}]</tool_call>', "one object"),
    ("qwen3", '<tool_call>{"arguments": {}}</tool_call>', "no name"),
    ("qwen3", '<tool_call>{"name": ["run"]}</tool_call>', "no name"),
    ("qwen3", '<tool_call>{"name": "run", "args": {"times": 1}}</tool_call>', "must be an object"),
    ("qwen3", HERMES % "[1]", "must be an object"),
    ("qwen3", HERMES % "{}" + '<tool_call>{"name": "run"}', "no closing tag"),
    ("qwen3", "<tool_call>", "no closing tag"),
    ("qwen3", '{"name": "run"}</tool_call>', "expected format"),
    ("qwen3", HERMES % ('{"a": ' + "[" * 99 + "]" * 99 + "}"), "nested"),
    ("qwen3", HERMES % ("[" * 20_000), "nested"),
    ("qwen3", HERMES % '{"a": NaN}', "not finite"),
    ("qwen3", HERMES % '{"a": 1e999}', "not finite"),
    ("qwen3", HERMES % f'{{"a": {"9" * 5000}}}', "expected format"),
    ("qwen3", HERMES % r'{"a": "\ud83d"}', "surrogate"),
    ("qwen3", HERMES % "{}" * (MOST_PARTS + 1), "at most"),
    ("qwen3_5_think", "</think>" + HERMES % "{}", "expected format"),
    ("qwen3_5_think", "</think><tool_call><function=run><parameter=pin>1</function></tool_call>", "not closed"),
    ("qwen3_5_think", "</think><tool_call><function=run>", "no closing tag"),
    ("glm4moe", "<tool_call>run\n<arg_key>pin</arg_key></tool_call>", "not closed"),
    ("glm4moe", "<tool_call></tool_call>", "expected format"),
    ("llama3_1", '{"name": "run", "parameters": {"a": ', "not valid JSON"),
    ("llama3_1", '{"parameters": {}}', "expected format"),
    ("gptoss", " to=functions.run<|channel|>commentary json<|message|>1", "must be an object"),
]


@pytest.mark.parametrize(("template", "text", "problem"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_call_is_named_and_keeps_its_text(parse, template, text, problem):
    message, found = parse(template, text)
    assert problem in found
    assert message == assistant(text)


def test_a_stop_token_that_asks_for_a_result_needs_a_call(parse):
    assert parse("gptoss", "<|channel|>commentary<|message|>{}<|call|>").problem
    assert parse(GLM4, "run {}<|observation|>").problem


def test_the_tokenizers_response_template_is_used_if_it_fits(encoder_with):
    encoder = encoder_with(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>"
        "{{ c.function.name }}:{{ c.function.arguments | tojson }};{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    inner, function = encoder.tokenizer.inner, {"name": "{name}", "arguments": "{content}"}
    calls = {"open_pattern": r"<tool_call>(?P<name>\w+):", "close": ";", "content": "json", "transform": function}
    for unfit in (None, {"start_anchor": "a", "fields": {"content": {}}}, {"fields": "damaged"}):
        inner.response_template = unfit
        with pytest.raises(InputError, match=r"tool_call_parser is auto.*does not know.*data\.chat_template"):
            CallParser.of(encoder, "auto")
    inner.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    good, bad = (
        CallParser.of(encoder, "auto").parse([], inner.encode(text), TOOLS)
        for text in (f"<tool_call>run:{json.dumps(ARGUMENTS)};<|im_end|>", "<tool_call>run()<|im_end|>")
    )
    assert good == (assistant("") | {"tool_calls": [call("run", ARGUMENTS)]}, None)
    assert bad.problem


@pytest.mark.parametrize("data", [{}, {"chat_template": "none"}])
def test_a_template_that_writes_no_calls_needs_a_named_parser(encoder_with, data):
    encoder = encoder_with("smollm2", **data)
    with pytest.raises(InputError, match=r"rollout\.tool_call_parser is auto.*data\.chat_template"):
        CallParser.of(encoder, "auto")
    parsed = CallParser.of(encoder, "hermes").parse([], encoder.tokenizer.inner.encode(HERMES % "null"), TOOLS)
    assert parsed.message["tool_calls"] == [call("run", {})]
