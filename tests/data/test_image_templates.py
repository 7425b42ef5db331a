"""With the makers' own templates and image settings, Qwen3-VL, Qwen3.5 and Gemma 3 get transformers' tokens."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxrl.data.chat.messages import MARK, Dialogue, assistant, user
from jaxrl.data.chat.turns import TurnEncoder
from jaxrl.data.images.files import inspect_image
from jaxrl.data.images.processors import within_pixels
from jaxrl.engine.tiles import lay_out
from jaxrl.errors import InputError
from jaxrl.trainer.saved_models import open_model
from tests.data import real_templates as real
from tests.data.real_templates import chat, encoder_of, read, shown
from tests.models import small

pytestmark = pytest.mark.torch

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN3 = HALVES | {"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "patch_size": 16, "merge_size": 2}
GEMMA3 = HALVES | {"size": {"height": 896, "width": 896}, "resample": 2, "do_pan_and_scan": None}
GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
MODEL_TYPES = {"gemma3": "gemma3", "qwen3_vl": "qwen3_vl", "qwen3_5_think": "qwen3_5"}  # by template
TEXT_TEMPLATE = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
TEXT_TEMPLATE += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


@pytest.fixture
def model(tmp_path):
    """Saves a model with no weights, whose vision encoder has its real size."""

    def save(name, **settings):
        if name == "gemma3":
            folder = real.save_model(tmp_path / name, real.source_of(name), "<eos>", "<bos>", GEMMA3_TOKENS.values())
            text, images, placeholder = small.GEMMA3, GEMMA3, "<image_soft_token>"
            encoder = {"image_size": 896, "patch_size": 14}
        else:
            folder = real.save_model(tmp_path / name, real.source_of(name), "<|im_end|>")
            text, images, placeholder, encoder = small.QWEN3_5, QWEN3, "<|image_pad|>", {}
        added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
        config = json.loads((folder / "config.json").read_text())
        config = {"model_type": MODEL_TYPES[name], "text_config": text | config, "vision_config": encoder}
        config["image_token_id"] = next(token["id"] for token in added if token["content"] == placeholder)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "preprocessor_config.json").write_text(json.dumps(images | settings))
        return folder

    return save


@pytest.fixture
def images(tmp_path):
    """One that Qwen3 enlarges, and one that it only rounds."""
    paths = [tmp_path / "small.png", tmp_path / "wide.png"]
    for path, shape in zip(paths, [(40, 30, 3), (250, 410, 3)], strict=True):
        Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)).save(path)
    return list(map(str, paths))


def their_inputs(folder, messages, images, **variables):
    import transformers

    opened = list(map(Image.open, images))
    if folder.name == "gemma3":
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=GEMMA3_TOKENS)
        processor = transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(**GEMMA3), tokenizer)
        text = tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        return processor(images=[opened], text=text, add_special_tokens=False)
    # Qwen's whole processor needs torchvision, for videos. All that it adds is to repeat each placeholder.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    inputs = dict(transformers.Qwen2VLImageProcessorPil(**QWEN3)(opened))
    first, *rest = tokenizer.apply_chat_template(messages, tokenize=False, **variables).split("<|image_pad|>")
    counts = np.prod(inputs["image_grid_thw"], axis=-1) // 4
    text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
    return inputs | {"input_ids": [tokenizer.encode(text, add_special_tokens=False)]}


def parts(*texts):
    return [{"type": "image"} if text == MARK else {"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("name", MODEL_TYPES)
def test_a_prompt_has_transformers_tokens_and_pixels(model, images, name):
    """Gemma 3's line breaks join the header's, and those of the next image."""
    messages = chat(parts(MARK, MARK, "Which?"), "Both.", parts("And\n", MARK))["messages"]
    folder, images = model(name), [*images, images[0]]
    expected = their_inputs(folder, messages, images, add_generation_prompt=True)
    encoder = encoder_of(folder)
    example = read(encoder, {"prompt": messages, "images": images}, "prompts")
    assert example.ids.tolist() == list(expected["input_ids"][0])

    tiles, pixels = [image.tiles()[0] for image in example.prompt_images.images], np.array(expected["pixel_values"])
    if name == "gemma3":
        found = np.stack(tiles).transpose(0, 3, 1, 2)
    else:
        laid_out = lay_out(encoder.processor.vision, tiles, (3, 512))
        found, pixels = laid_out.patches[laid_out.is_real], pixels.reshape(-1, 3, 2, 16 * 16)[:, :, 0]
    np.testing.assert_allclose(found.ravel(), pixels.ravel(), atol=1e-6)


@pytest.mark.parametrize("template", ["auto", "gemma3"])
def test_gemma_3_learns_to_end_its_turn_and_its_mark_stays_text(model, images, template):
    encoder = encoder_of(model("gemma3"), chat_template=template)
    text = shown(encoder, chat(f"{MARK}a <start_of_image>", "b", images=images[:1]))
    image = f"\n\n<start_of_image>{'<image_soft_token>' * 256}<end_of_image>\n\n"
    assert (
        text
        == f"<bos><start_of_turn>user\n{image}a <start_of_image><end_of_turn>\n<start_of_turn>model\n⟦b<end_of_turn>⟧"
    )
    to_id = encoder.tokenizer.inner.convert_tokens_to_ids
    ids = read(encoder, chat(f"{MARK}a <start_of_image>", "b", images=images[:1])).ids.tolist()
    assert to_id("<end_of_turn>") in encoder.stop_ids and ids.count(to_id("<start_of_image>")) == 1
    assert ids[ids.index(to_id("<start_of_image>")) - 2 :][:2] == to_id(["ĊĊ", "Ċ"])


@pytest.mark.parametrize("name", MODEL_TYPES)
def test_a_prompt_that_the_template_has_rendered_keeps_its_tokens(model, images, name):
    encoder, messages = encoder_of(model(name)), [user(parts("a", MARK, "b"))]
    text = encoder.tokenizer.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    found, expected = (read(encoder, {"prompt": x, "images": images[:1]}, "prompts").ids for x in (text, messages))
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("name", MODEL_TYPES)
def test_an_image_in_an_episode_has_transformers_tokens(model, images, name):
    """Qwen's comes from a tool. Gemma 3's template has no tools, so it is an observation."""
    folder, turn, role = model(name), assistant("a"), "user"
    if name != "gemma3":
        turn, role = assistant("") | {"tool_calls": [real.call("run", {"code": "1"})]}, "tool"
    messages = [user("Look."), turn, {"role": role, "content": parts(MARK, "Here.")}]
    expected = list(their_inputs(folder, messages, images[:1], add_generation_prompt=True)["input_ids"][0])
    turns, asked = TurnEncoder(encoder_of(folder)), Dialogue(messages[:1])
    reply, shown_images = {"role": role, "content": f"{MARK}Here."}, (inspect_image("reply", Path(images[0])),)
    assert turns.rerendered(asked, [turn, reply], shown_images).tolist() == expected
    between = turns.between(asked, np.array([0]), turn, [reply], shown_images).tolist()
    assert between == expected[-len(between) :] and len(between) > 64


def test_qwen3s_limit_is_lowered_like_qwen2s(model):
    opened = open_model("model.path", str(model("qwen3_vl")))
    assert within_pixels(opened, "auto")["size"] == {"shortest_edge": 65536, "longest_edge": 768 * 768}
    assert within_pixels(opened, 4096)["size"] == {"shortest_edge": 4096, "longest_edge": 4096}


def test_a_template_for_text_serves_a_vision_model(model, tmp_path):
    (tmp_path / "text.jinja").write_text(TEXT_TEMPLATE)
    encoder = encoder_of(model("qwen3_5_think"), chat_template=str(tmp_path / "text.jinja"))
    assert shown(encoder, chat("a", "b")) == "user:a|assistant:⟦b|⟧"


def test_a_model_whose_images_cannot_be_sized_still_reads_text(model, images):
    bare = model("qwen3_5_think")
    (bare / "preprocessor_config.json").unlink()
    cropping = model("gemma3", do_pan_and_scan=True)
    for folder, problem in ((bare, "has no preprocessor_config.json"), (cropping, "sets do_pan_and_scan")):
        encoder = encoder_of(folder)
        assert read(encoder, chat("a", "b")).sequences
        with pytest.raises(InputError, match=problem):
            read(encoder, chat("a", "b", images=images))
