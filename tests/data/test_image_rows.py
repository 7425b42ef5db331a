"""From rows with images, in any layout, to tokens."""

import io
import json
import re
import shutil
from dataclasses import replace
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import jaxrl
from jaxrl.api import run_on_backend
from jaxrl.data import examples
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.grounding import grounded
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.images.files import ImageFile
from jaxrl.data.images.processors import QwenProcessor
from jaxrl.data.reader import Reader
from jaxrl.data.row_sets import read_data
from jaxrl.engine.sequences import TokenSequence
from jaxrl.errors import InputError
from jaxrl.models.vision import Vision
from jaxrl.trainer.job import prepare
from jaxrl.trainer.models import find_models
from tests import tiny

pytestmark = pytest.mark.torch

IMAGE, TEXT = {"type": "image"}, {"type": "text", "text": "a"}
SHORT = {
    "<|vision_start|>": "[",
    "<|image_pad|>": "#",
    "<|vision_end|>": "]",
    "<image>": "#",
    "<fake_token_around_image>": "|",
}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture
def read(configure, on, tmp_path, monkeypatch):
    """A row's tokens in short, or why it is bad. Those that the loss reads are in capitals."""
    monkeypatch.setattr("jaxrl.data.reader.MAX_BAD_SHARE", 1)

    def read(row, *overrides, name="Qwen2.5-VL", make=examples.as_prompt):
        config = configure(*on(name), *overrides)
        encoder = PolicyEncoder.of(find_models(config).policy, config)
        path = row if isinstance(row, type(tmp_path)) else tiny.write_rows(tmp_path / "row.jsonl", [row])
        data = read_data(
            Reader(
                config.data.model_copy(update={"train": [str(path)]}),
                partial(make, config.data, encoder),
                takes_images=True,
            )
        ).train
        if data.bad_rows:
            return data.bad_rows[0].problem
        example, tokens = data.examples[0], encoder.tokenizer.inner.convert_ids_to_tokens
        ids, loss_mask, *_ = (
            example.sequences[0] if example.sequences else TokenSequence.of(example.ids, example.ids[:0])
        )
        pairs = zip(tokens(ids), loss_mask, strict=True)
        return "".join(token.upper() if is_trained else SHORT.get(token, token) for token, is_trained in pairs)

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "image": "square.png"},
        {"prompt": "<image>a", "images": ["square.png"]},
        {"prompt": [user(IMAGE | {"text": None}, TEXT)], "images": [{"path": "square.png", "bytes": None}]},
        {"messages": [user(IMAGE | {"image": "square.png"}, TEXT)]},
        {"messages": [user({"type": "image_url", "image_url": {"url": "square.png"}}, TEXT)], "images": None},
        {"conversations": [{"from": "human", "value": "<image>\na"}], "image": "square.png"},
        {"instruction": "", "input": "<image> a", "images": "square.png"},
    ],
)
def test_every_layout_gives_the_same_tokens(read, row):
    assert read(row) == "<user>[####]a<end><assistant>"


def test_an_image_embedded_in_parquet_is_read(read, tmp_path):
    Image.new("RGB", (8, 4)).save(file := io.BytesIO(), "JPEG")
    table = pyarrow.Table.from_pylist([{"problem": "a<image>", "images": [{"bytes": file.getvalue(), "path": None}]}])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == "<user>a[##]<end><assistant>"


def test_each_family_places_images_in_its_own_way(read):
    turns = [("user", "a<image>"), ("assistant", "b"), ("user", "<image>c"), ("assistant", "d")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "images": ["square.png", "tall.png"]}
    sft = partial(read, row, make=examples.as_demonstration)
    assert sft() == "<user>a[####]<end><assistant>B<END><user>[####]c<end><assistant>D<END>"
    assert sft(name="PaliGemma") == "########<bos>aB<END>cD<END>"
    tiled = "<user>|<row_1_col_1>####|<row_2_col_1>####|<global-img>####|<end><assistant>"
    assert read({"prompt": "", "image": "tall.png"}, name="Idefics3") == tiled
    assert read({"prompt": "a<image>", "image": "square.png"}, "data.chat_template=none") == "a[####]"
    assert "#" not in read({"prompt": "a <|image_pad|>"})


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "a <image>"}, "marks 1 images, and it has 0. To a vision model each <image> marks"),
        ({"prompt": "<image>", "images": ["tall.png"] * 2}, "marks 1 images, and it has 2"),
        ({"prompt": "a", "completion": "<image>", "image": "tall.png"}, "Images belong to the prompt"),
        ({"prompt": "a", "chosen_images": ["tall.png"], "chosen": "a", "rejected": "b"}, "which a pair shares"),
        (
            {
                side: [user(IMAGE | {"image": f"{side}.png"}), {"role": "assistant", "content": "a"}]
                for side in ("chosen", "rejected")
            },
            "different images",
        ),
        ({"prompt": [user({"type": "video", "video": "x.mp4"})]}, "neither text nor an image"),
        ({"prompt": "a", "image": "rows.jsonl"}, "the image rows.jsonl is empty, damaged"),
    ],
)
def test_a_row_never_loses_an_image_in_silence(read, row, problem):
    assert problem in read(row)


def test_a_limit_inside_an_image_drops_the_row_and_a_smaller_image_keeps_it(read):
    row = {"prompt": "a", "images": ["wide.png", "wide.png"]}
    assert "Its images take 30, which data.max_image_pixels can lower" in read(row, "data.max_prompt_tokens=30")
    assert read(row, "data.max_prompt_tokens=30", "data.max_image_pixels=32") == "<user>[#][#]a<end><assistant>"


def test_a_bad_image_is_named_and_so_is_one_that_changes_later(configure, on, tmp_path):
    settings = [*configure.using("sft"), *on("PaliGemma"), "backend=torch", "train.batch_size=1", "train.steps=8"]
    rows = [*tiny.read_rows(tmp_path / "rows.jsonl"), tiny.PAIRS[0] | {"image": "gone.png"}]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    run = jaxrl.train(configure(*settings, "train.steps=1"))
    (bad,) = tiny.read_rows(run / "bad_rows.jsonl")
    assert (bad["file"], bad["row"]) == (str(tmp_path / "rows.jsonl"), 5) and "gone.png is not found" in bad["reason"]

    job = run_on_backend(configure(*settings), prepare)
    Image.new("RGB", (8, 8)).save(tmp_path / "square.png")
    with pytest.raises(InputError, match=r"row 3: the image square\.png has changed"):
        list(map(job.examples, range(1, 9)))
    with pytest.raises(InputError, match=r"the content of data\.train differs"):
        jaxrl.train(configure(*settings))
    assert json.loads((run / "final" / "preprocessor_config.json").read_text())["size"] == {"height": 8, "width": 8}


def test_a_template_that_knows_only_text_gives_way_to_one_that_takes_images(read, family, tmp_path, capsys):
    """LLaMA-Factory saves such a one with every PaliGemma."""
    folder = shutil.copytree(family("PaliGemma"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + ' ' }}{% endfor %}")
    assert read({"prompt": "a", "image": "tall.png"}, f"model.path={folder}") == "####<bos>a"
    warning = r"chat_template.jinja refuses an image \(.*\), so PaliGemma's own format takes its place"
    assert len(re.findall(warning, capsys.readouterr().err)) == 1


def test_qwens_huge_default_is_lowered_unless_the_job_asks_for_it(configure, on, family, tmp_path):
    folder = shutil.copytree(family("Qwen2-VL"), tmp_path / "model")
    (folder / "preprocessor_config.json").write_text('{"min_pixels": 3136, "max_pixels": 12845056}')
    for limit, expected in (("auto", 768 * 768), (10**6, 10**6)):
        config = configure(f"model.path={folder}", f"data.max_image_pixels={limit}")
        assert find_models(config).policy.image_settings["max_pixels"] == expected


@pytest.mark.parametrize("name", ["Qwen2.5-VL", "PaliGemma", "Idefics3"])
def test_scaling_an_image_down_is_said(read, tmp_path, capsys, name):
    Image.new("RGB", (64, 32)).save(tmp_path / "screen.png")
    read({"prompt": "a", "image": "square.png"}, name=name)
    assert "scaled" not in capsys.readouterr().err
    read({"prompt": "a <image> <image>", "images": ["screen.png"] * 2}, name=name)
    assert capsys.readouterr().err.count("images are scaled down") == 1


def test_a_rendered_prompt_keeps_its_images_place(read):
    rendered = "<user> a <|vision_start|><|image_pad|><|vision_end|> b <end> <assistant>"
    assert read({"prompt": rendered, "image": "square.png"}) == read({"prompt": "a <image> b", "image": "square.png"})


@pytest.mark.parametrize(
    ("family", "objects", "boxes"),
    [
        # The model gets the image at a quarter of each side.
        ("qwen2_5_vl", {"bbox": [[8, 4, 40, 20], [16, 16]]}, ["(2,1),(10,5)", "(4,4)"]),
        ("qwen2_vl", {"bbox": [[8, 4, 40, 20], [16, 16]]}, ["(125,62),(625,312)", "(250,250)"]),
        ("qwen2_5_vl", {"bbox": [[0, 0.5, 1, 1], [0.25, 0]], "bbox_type": "norm1"}, ["(0,8),(16,16)", "(4,0)"]),
    ],
)
def test_ms_swifts_boxes_are_in_the_coordinates_of_each_family(family, objects, boxes):
    processor = QwenProcessor(Vision("qwen", (0,), 8, 8, 8, 1, 1, 2, 2, "silu"), {"min_pixels": 16, "max_pixels": 256})
    row = {"prompt": "Find <ref-object>.", "completion": "<bbox><bbox>", "objects": objects | {"ref": ["the kite"]}}
    dialogue = replace(read_dialogue(row), images=(ImageFile("", b"", "", (64, 64)),))
    turns = [*dialogue.prompt, *dialogue.completions[0]]
    assert [turn["content"] for turn in grounded(turns, dialogue, processor, family)] == [
        "Find <|object_ref_start|>the kite<|object_ref_end|>.",
        "".join(f"<|box_start|>{box}<|box_end|>" for box in boxes),
    ]
    with pytest.raises(InputError, match="a `bbox` in one of its images for each <bbox>"):
        grounded(turns * 2, dialogue, processor, family)
