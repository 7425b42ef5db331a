"""Prompts with images on a vLLM server: the requests that are written, and whole runs on the real one."""

import asyncio
import base64
import gc
import io
import json
import os
import re
import shutil
from functools import partial
from importlib import resources
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl.engine.sequences import PromptImages, SizedImage
from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_if_present
from jaxrl.rollout.vllm import images
from jaxrl.rollout.vllm.client import Client, ServerError
from jaxrl.rollout.vllm.snapshots import Snapshot
from tests import tiny
from tests.models import listed_models, small
from tests.parity.test_episodes import CALLS, CODE, DRAWING, TEMPLATE
from tests.vllm.conftest import printed_server

GAP = 1e-3
MARK = small.ID["<|image_pad|>"]
QWEN = SimpleNamespace(family="qwen", token_ids=(MARK,))
IN_CI = "Qwen2.5-VL"
# The CPU's plugin has no kernels for experts or delta layers.
FAMILIES = [IN_CI, *map(tiny.long, ("Qwen2-VL", "Qwen3-VL", "Gemma 3", "Idefics3"))]
FOR_THE_SERVER = {
    "Idefics3": {"processor_config.json": {"image_seq_len": 4}},
    "Gemma 3": {  # an image is one token, since vLLM's attention on a CPU cannot let several see each other
        "config.json": {"mm_tokens_per_image": 1},
        "processor_config.json": {"image_seq_length": 1},
        "tokenizer_config.json": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    },
}
MODES = {"LoRA": [], "a trained encoder": ["model.lora=null", "model.vision_tower=full", "model.projector=full"]}


def image_of(*tiles):
    """Each tile is a grey level and its tokens. A token is 4 x 4 pixels, as in the small Qwen models."""
    rgb_tiles = [Image.new("RGB", (4 * tokens, 4), (grey,) * 3) for grey, tokens in tiles]
    return SizedImage(str(tiles), "", tuple((1, tokens) for _, tokens in tiles), rgb_tiles=rgb_tiles.copy)


def request_for(ids, *shown, max_tokens=8):
    return tiny.requests([np.array(ids, np.int32)], max_tokens, images=[PromptImages(shown)])[0]


class Renderer:
    """Renders a tile as its grey level."""

    def __init__(self):
        self.prompts, self.rendered = images.ImagePrompts(QWEN, self.render), []

    async def render(self, url, sizing, tokens):
        await asyncio.sleep(0)
        self.rendered.append(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).getpixel((0, 0))[0])
        return f"grey {self.rendered[-1]}"

    def bodies(self, *requests, **fields):
        async def body(request):
            return json.loads(b"".join([chunk async for chunk in await self.prompts.body(request, fields)]))

        async def together():
            return await asyncio.gather(*map(body, requests))

        return asyncio.run(together())


def test_a_request_has_the_trainers_ids_and_the_place_of_each_tile_that_it_reads(monkeypatch):
    monkeypatch.setattr(images, "CHUNK_BYTES", 3)
    renderer, ids = Renderer(), [2, MARK, MARK, 5, MARK, MARK, 6, MARK, 3]
    shown = image_of((10, 2), (20, 1)), image_of((30, 2)), image_of((40, 1))
    (body,) = renderer.bodies(request_for(ids, *shown), model="base")
    assert (body["model"], body["token_ids"]) == ("base", ids)
    assert body["features"]["kwargs_data"] == {"image": ["grey 10", "grey 20", "grey 30"]}
    assert body["features"]["mm_placeholders"]["image"] == [
        {"offset": 1, "length": 2, "is_embed": None},
        {"offset": 4, "length": 1, "is_embed": None},
        {"offset": 5, "length": 3, "is_embed": [True, False, True]},
    ]
    assert len(set(body["features"]["mm_hashes"]["image"])) == len(renderer.rendered) == 3
    assert not renderer.prompts.has_images(request_for([2, 3], *shown))


def test_an_image_is_rendered_once_for_as_long_as_it_is_in_use():
    renderer, request = Renderer(), request_for([MARK, 3], image_of((10, 1)))
    first, second = renderer.bodies(request, request, cache_salt="old")
    (reloaded,) = renderer.bodies(request, cache_salt="new")
    assert first == second and renderer.rendered == [10]
    assert first["features"]["mm_hashes"] != reloaded["features"]["mm_hashes"]
    del request
    gc.collect()
    renderer.bodies(request_for([MARK, 3], image_of((10, 1))))
    assert renderer.rendered == [10, 10]


@pytest.mark.torch
def test_paligemma_is_refused(configure, on):
    with pytest.raises(InputError, match=r"rollout\.server: .* all see each other"):
        jaxrl.train(configure(*on("PaliGemma"), "rollout.server=http://127.0.0.1:8000"))


def real(test):
    return pytest.mark.vllm(pytest.mark.torch(test))


def server_for(folder, model, *overrides):
    """The server that a LoRA job asks for, which also takes whole weights."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        return printed_server(folder, model, "backend=torch", "data.max_prompt_tokens=1200", *overrides)


def with_published_names(model):
    """transformers now saves SigLIP and CLIP without the `vision_model` of their makers' files, which vLLM needs."""
    rename = partial(re.sub, r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.")
    for file in model.glob("*.safetensors"):
        save_file({rename(name): tensor for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    for index in model.glob("*.index.json"):
        index.write_text(rename(index.read_text()))
    return model


@pytest.fixture(scope="module")
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name, family, tmp_path_factory):
    """A family's small model, whose template writes calls too."""
    model = shutil.copytree(family(name), tmp_path_factory.mktemp("vision") / "model")
    parts = "{% for part in m.content %}{% set text = part.get('text', 'MARK') %}".replace("MARK", small.mark_of(name))
    content = "{{ m.content | replace('b', '') if m.role == 'assistant' else m.content }} "
    template = TEMPLATE.replace(content, parts + content.replace("m.content", "text") + "{% endfor %}")
    # vLLM looks these line breaks up for Gemma 3.
    small.save_tokenizer(model, name, template, (*tiny.WORDS[:4], *("\n" * n for n in range(1, 5)), *CALLS))
    for file, changes in FOR_THE_SERVER.get(name, {}).items():
        (model / file).write_text(json.dumps(read_json_if_present(model / file) | changes))
    return with_published_names(model)


@pytest.fixture(scope="module")
def shared_server(model, tmp_path_factory):
    with server_for(tmp_path_factory.mktemp("job"), model) as server:
        yield server


@pytest.fixture
def server(shared_server, model):
    """A test finds it with its first weights."""
    first = {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
    httpx2.post(f"{shared_server.url}/collective_rpc", json=first, trust_env=False, timeout=60).raise_for_status()
    yield shared_server
    print(shared_server.tail())


def job_on(server, model, folder):
    """Every step has the same images, which the server has cached under the last step's weights."""
    data = [f"data.train={small.save_rows(folder)}", "data.max_prompt_tokens=200", "train.batch_size=4"]
    return [f"rollout.server={server.url}", f"model.path={model}", *data, "algorithm={name: grpo, group_size: 4}"]


def assert_follows_the_trainer(run):
    steps = tiny.metrics_of(run)
    print("sampler_gap", [row["sampler_gap"] for row in steps], "kl", steps[-1]["kl"])
    assert max(row["sampler_gap"] for row in steps) < GAP
    assert abs(steps[-1]["kl"]) > 10 * GAP, "the model has to move for the gap to mean anything"


@real
@pytest.mark.parametrize(
    ("engine", "mode"),
    [
        ("torch", "LoRA"),
        ("jax", "a trained encoder"),
        tiny.long("jax", "LoRA"),
        tiny.long("torch", "a trained encoder"),
    ],
)
@pytest.mark.parametrize("name", FAMILIES, indirect=True)
def test_the_server_sees_the_trainers_images_at_every_step(configure, engine, mode, server, model, tmp_path):
    """The limit on pixels is one that the server knows nothing of."""
    settings = [*job_on(server, model, tmp_path), *MODES[mode], "data.max_image_pixels=200", "train.steps=3"]
    assert_follows_the_trainer(jaxrl.train(configure(*settings, f"backend={engine}")))


@real
@pytest.mark.parametrize("history", [tiny.long("append"), "rerender"])
@pytest.mark.parametrize("name", FAMILIES, indirect=True)
def test_tools_and_environments_add_images_to_episodes(configure, history, server, model, tmp_path):
    (code := tmp_path / "game.py").write_text(CODE + DRAWING)
    rollout = {"tools": [f"{code}:spell"], "tool_call_parser": "hermes", "environment": f"{code}:Game"}
    rollout |= {"environment_api": "gym", "max_turns": 4, "max_turn_tokens": 3, "max_new_tokens": 150}
    settings = [f"rollout={json.dumps(rollout | {'history': history})}", *job_on(server, model, tmp_path)]
    run = jaxrl.train(configure(*settings, "backend=torch"))
    assert_follows_the_trainer(run)
    messages = [message for row in tiny.read_rows(run / "samples.jsonl") for message in row["messages"][1:]]
    assert {message["role"] for message in messages if "<image>" in message["content"]} >= {"tool", "user"}


async def client_of(server):
    await (client := Client(server.url, httpx2.create_ssl_context(), QWEN)).listing()
    return client


@real
@pytest.mark.parametrize("name", [IN_CI], indirect=True)
def test_an_image_of_which_the_server_makes_other_tokens_is_an_error(server):
    async def sample():
        wider = SizedImage("", "", ((1, 2),), rgb_tiles=image_of((10, 3)).rgb_tiles)
        await (await client_of(server)).complete(request_for([MARK, MARK, 3], wider), Snapshot(), {})

    with pytest.raises(ServerError, match="makes 3 tokens of an image for which the trainer has 2"):
        asyncio.run(sample())


@real
@pytest.mark.parametrize("name", [IN_CI], indirect=True)
def test_an_abort_returns_the_tokens_so_far_with_their_version(server, model):
    """There are more requests than the server has slots, so some have no token yet."""

    async def aborted():
        client, snapshot = await client_of(server), Snapshot("first", model, is_whole=True)
        await client.reload(snapshot)
        request, before = (
            request_for([2, MARK, MARK, 3], image_of((10, 2)), max_tokens=900),
            await client.tokens_sampled(),
        )
        replies = asyncio.gather(*(client.complete(request, snapshot, {}) for _ in range(70)))
        while await client.tokens_sampled() < before + 500 and not replies.done():
            await asyncio.sleep(0.05)
        while not replies.done():
            await client.abort()
            await asyncio.sleep(0.05)
        return await replies

    lengths = [len(reply.ids) for reply in asyncio.run(aborted())]
    assert 0 == min(lengths) < max(lengths) < 900


@real
@pytest.mark.long
@pytest.mark.parametrize("name", ["LLaVA", "LLaVA-NeXT"])
def test_a_family_that_only_transformers_knows(configure, name, tmp_path):
    model = with_published_names(listed_models.save(tmp_path / "model", name))
    with server_for(tmp_path, model) as server:
        assert_follows_the_trainer(jaxrl.train(configure(*job_on(server, model, tmp_path), "backend=torch")))


@real
@pytest.mark.long
def test_the_real_smolvlm_reads_a_photo_in_tiles(configure, tmp_path):
    model, photo = "HuggingFaceTB/SmolVLM-256M-Instruct", "mpl-data/sample_data/grace_hopper.jpg"
    row = {"prompt": "Who is this?", "image": os.fspath(resources.files("matplotlib") / photo)}
    settings = [f"model.path={model}", f"data.train={tiny.write_rows(tmp_path / 'photo.jsonl', [row])}"]
    settings += ["data.max_image_pixels=1310720", "data.max_prompt_tokens=400", "train.batch_size=1", "backend=torch"]
    (tmp_path / "place.py").write_text("def place(completions): return list(range(len(completions)))")  # never tied
    settings += [f"rewards=[{{function: '{tmp_path}/place.py:place'}}]", "algorithm={name: grpo, group_size: 2}"]
    with server_for(tmp_path, model) as server:
        run = jaxrl.train(configure(*settings, "train.learning_rate=1e-3", f"rollout.server={server.url}"))
    assert_follows_the_trainer(run)
