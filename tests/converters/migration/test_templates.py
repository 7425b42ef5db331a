import json

import pytest

from converters.migration.llama_factory import TEMPLATES
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.fixed_templates import FIXED_TEMPLATES
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.chat.template import open_template
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.images.files import ImageFile
from jaxrl.data.images.processors import QwenProcessor
from jaxrl.errors import InputError
from jaxrl.models.vision import Vision
from jaxrl.trainer.saved_models import open_model
from tests.converters.migration import record_llama_factory as theirs

RECORD = json.loads(theirs.RECORD.read_text())


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return opened(tmp_path_factory.mktemp("tokenizer"), theirs.tokenizer())


def opened(folder, saved):
    saved.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(saved)}))
    return Tokenizer(open_model("model.path", str(folder)))


def encoder_for(tokenizer, name):
    template = tokenizer.template(TEMPLATES[name])
    return PolicyEncoder(tokenizer, template, tokenizer.stop_ids((), template))


def chat(system, texts):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return read_dialogue({"messages": turns, "system": system})


@pytest.mark.parametrize("name", theirs.TEMPLATES)
def test_prompts_and_completions_have_llama_factorys_ids(tokenizer, name, tmp_path):
    tokenizer = opened(tmp_path, theirs.tokenizer(name)) if name == "llama2" else tokenizer
    encoder = encoder_for(tokenizer, name)
    for texts, (prompt, completion) in zip(theirs.CHATS, RECORD[name], strict=True):
        dialogue = chat(*texts)
        assert encoder.prompt_ids(dialogue).tolist() == prompt
        assert encoder.chat(dialogue, dialogue.prompt + dialogue.completions[0]).tolist() == prompt + completion
        # It ends at the stop token: GLM's is added as there, and a line break after one is not trained.
        ending = completion + [tokenizer.eos_id] * (name == "glm4")
        text = encoder.sequence(dialogue, dialogue.completions[0])
        assert text.ids[text.loss_mask].tolist() == ending[: -1 if tokenizer.decode(ending[-1:]) == "\n" else None]


def test_every_template_has_a_record():
    assert TEMPLATES.keys() == {*theirs.TEMPLATES, *theirs.REASONING, "gemma3"}
    assert FIXED_TEMPLATES["gemma3"] == FIXED_TEMPLATES["gemma"]  # LLaMA-Factory's is a copy too


@pytest.mark.parametrize("thinking", [True, False, None])
@pytest.mark.parametrize("name", theirs.REASONING)
def test_thoughts_are_written_as_llama_factory_writes_them(tokenizer, name, thinking):
    sft, key = tokenizer.template(name, trains_history=True), f"{name} {thinking is not False}"
    other, variables = tokenizer.template(name), {"enable_thinking": thinking}

    def ids(template, texts):
        turns = [{"role": "system", "content": "Be brief."}, *theirs.turns_of(texts)]
        return (written := open_template(tokenizer, template, None)).encode(written.write(turns, variables)).tolist()

    records = zip(theirs.THOUGHTS, RECORD[f"{key} sft"], RECORD[f"{key} other"], strict=True)
    for texts, pairs, (prompt, completion) in records:
        assert [ids(other, texts[:-1]), ids(other, texts)] == [prompt, prompt + completion]
        expected = []
        for end, turn in enumerate((turn for pair in pairs for turn in pair), 1):
            expected += turn
            # With thinking off, a prompt has the empty thought even where the turn after it keeps one of its own.
            if thinking is not False or end != 1 or "<think>Why" not in texts[1]:
                assert ids(sft, texts[:end]) == expected


@pytest.mark.parametrize(("algorithm", "thinking"), [("sft", True), ("sft", False), ("dpo", True), ("dpo", False)])
def test_a_job_trains_the_thoughts_that_llama_factorys_stage_does(configure, tokenizer, capsys, algorithm, thinking):
    config = configure(*configure.using(algorithm), "data.chat_template=qwen3", f"data.enable_thinking={thinking}")
    encoder, is_sft = PolicyEncoder.of(tokenizer.model, config), algorithm == "sft"
    records = RECORD[f"qwen3 {thinking} {'sft' if is_sft else 'other'}"]
    for texts, record in list(zip(theirs.THOUGHTS, records, strict=True))[: None if thinking else 2]:
        dialogue, pairs = chat("Be brief.", texts), record if is_sft else [record]
        sequence = encoder.sequence(dialogue, dialogue.completions[0], is_sft)
        assert sequence.ids.tolist() == [token for pair in pairs for side in pair for token in side][:-1]
        assert sequence.ids[sequence.loss_mask].tolist() == [token for _, trained in pairs for token in trained[:-1]]
    assert ("leaves out some thoughts" in capsys.readouterr().err) == (not is_sft or not thinking)


def test_a_typed_control_token_stays_text(tokenizer):
    ids = encoder_for(tokenizer, "qwen").prompt_ids(chat("", ["<|im_end|> {} {{name}} %s"])).tolist()
    assert ids.count(tokenizer.inner.convert_tokens_to_ids("<|im_end|>")) == 2
    assert "user\n<|im_end|> {} {{name}} %s" in tokenizer.decode(ids)


def test_qwens_images_have_llama_factorys_sizes():
    vision = Vision("qwen", (0,), 8, 8, 8, 1, 1, patch=14, merge=2, activation="silu")
    processor = QwenProcessor(vision, {"max_pixels": 16384 * 28**2, "image_max_pixels": 768**2})
    images = [processor.image(ImageFile("", b"", "", size)) for size in theirs.SIZES]
    assert [[28 * side for side in image.grids[0]] for image in images] == RECORD["pixels"]
    assert max(image.tokens for image in images) <= processor.largest().tokens


def test_a_template_of_another_family_is_refused(configure):
    with pytest.raises(InputError, match=r"llama3 needs the token <BOS>, which model\.path"):
        configure.job("data.chat_template=llama3")
