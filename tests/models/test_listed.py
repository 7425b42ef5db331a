"""Models that run through transformers give its log-probs, with images too, and export as what they are."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.data.images.files import inspect_image
from jaxrl.data.images.processors import open_processor, within_pixels
from jaxrl.engine import rollout_sizes
from jaxrl.errors import InputError
from jaxrl.formats.huggingface import with_vocabulary_of
from jaxrl.formats.names import EMBEDDING, HEAD
from jaxrl.formats.tensors import held
from jaxrl.trainer.saved_models import open_model
from tests import tiny
from tests.models import listed_models, small
from tests.parity.test_episodes import DRAWING

pytestmark = pytest.mark.torch

FROZEN = re.compile(r"router|mlp\.gate\.|vis(ion|ual)|audio|projector|image_newline")
REWARD = "rewards=[{builtin: regex, pattern: '[a-f]'}]"


def cases(*quick):
    return [name if name in quick else tiny.long(name) for name in listed_models.MODELS]


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    return cache(lambda name: listed_models.save(tmp_path_factory.mktemp("listed"), name))


@pytest.fixture
def on(family, tmp_path):
    def on(name):
        rows = small.save_rows(tmp_path, (family(name) / "preprocessor_config.json").exists())
        return [f"model.path={family(name)}", f"data.train={rows}", "train.batch_size=4", "backend=auto"]

    return on


def assert_same_logprobs(job, name, folder, model):
    """In a pass over whole sequences, and for what is sampled through the model's cache."""
    rollout = job.worker.roll_out(job.train.examples, [POLICY] * 2, job.clock(1))
    expected = listed_models.their_logprobs(name, folder, model, job.train.examples, rollout.batch).detach().numpy()
    found = job.engine.forward(POLICY, rollout.batch).logprobs, rollout.sampler_logprobs
    errors = [np.abs(ours - expected).max() for ours in found]
    print(f"uncached {errors[0]:.1e}, cached {errors[1]:.1e}")
    assert max(errors) < 1e-4 and rollout.lengths.max() == 8
    return rollout.batch


@pytest.mark.parametrize("name", cases("gpt-oss", "GLM-4.1V"))
def test_logprobs_and_gradients_are_transformers(configure, on, family, monkeypatch, name):
    monkeypatch.setattr(rollout_sizes, "UNPAGED_BURST", 5)  # a later burst reads the images again
    job = configure.job(*on(name), "algorithm.name=xpo", "model.lora=null", "train.remat=true")
    model = listed_models.load(family(name))
    batch = assert_same_logprobs(job, name, family(name), model)
    for module in model.modules():
        module.padding_idx = None
    (-listed_models.their_logprobs(name, family(name), model, job.train.examples, batch).sum()).backward()
    theirs = {f"policy/{path}": x.grad.numpy() for path, x in model.named_parameters() if not FROZEN.search(path)}
    tiny.assert_same_tensors(job.engine.gradients(tiny.likelihood(batch)), theirs, 1e-4)


@pytest.mark.parametrize("lora", ["{rank: 4}", "null"])
@pytest.mark.parametrize("name", cases())
def test_ppo_trains_and_every_export_reloads(configure, on, family, tmp_path, name, lora):
    import peft

    config = configure(*on(name), "algorithm.name=ppo", f"model.lora={lora}", "train.rehearse=true", REWARD)
    run, job = jaxrl.train(config), tiny.loaded_job(config, step=2)
    assert not list(filter(FROZEN.search, job.engine.weights()))
    wholes = [run / "final"]
    if config.model.lora:
        assert main(["convert", "to-hf", str(run), str(tmp_path / "merged"), "--merge"]) == 0
        wholes = [tmp_path / "merged"]
        adapted = peft.PeftModel.from_pretrained(listed_models.load(family(name)), run / "final")
        assert (
            peft.get_peft_model_state_dict(adapted).keys() == load_file(run / "final/adapter_model.safetensors").keys()
        )
        assert_same_logprobs(job, name, run / "final", adapted)
    assert main(["convert", "to-hf", str(wholes[0]), str(tmp_path / "again")]) == 0
    for folder in (*wholes, tmp_path / "again"):
        assert load_file(folder / "model.safetensors").keys() == load_file(family(name) / "model.safetensors").keys()
        batch = assert_same_logprobs(job, name, folder, listed_models.load(folder))

    ours = job.engine.forward(POLICY, batch)
    assert np.abs(ours.logprobs - job.engine.forward(REFERENCE, batch).logprobs).max() > 0.01 and ours.values.std() > 0
    for source in ("final", "checkpoints/2"):
        following = configure.job(*on(name), f"model.path={run / source}", f"output_dir={tmp_path / 'next'}")
        np.testing.assert_allclose(following.engine.forward(POLICY, batch).logprobs, ours.logprobs, atol=1e-5)


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("model.vision_tower=lora", "only its decoder is trained"),
        ("model.projector=full", "only its decoder is trained"),
        ("algorithm.name=reward", "no sequence classifier"),
    ],
)
def test_what_cannot_be_trained_is_refused(configure, on, setting, problem):
    with pytest.raises(InputError, match=problem):
        configure.job(*configure.using("dpo"), *on("GLM-4.1V"), setting)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [(None, "has no preprocessor_config.json"), ({"processor_class": "Unheard"}, "the processor of .* does not load")],
)
def test_without_a_processor_it_reads_text_and_refuses_images(configure, on, family, tmp_path, changes, problem):
    folder = shutil.copytree(family("GLM-4.1V"), tmp_path / "model")
    (folder / "processor_config.json").write_text(json.dumps(changes or {}))
    if not changes:
        (folder / "preprocessor_config.json").unlink()
    assert configure.job("backend=auto", f"model.path={folder}").train.examples
    with pytest.raises(InputError, match=problem):
        configure.job(*on("GLM-4.1V"), f"model.path={folder}")


def test_a_limit_on_pixels_comes_before_the_processor(family, tmp_path):
    Image.new("RGB", (128, 64)).save(file := tmp_path / "large.png")
    model = open_model("model.path", str(family("GLM-4.1V")))
    model = replace(model, image_settings=model.image_settings | {"size": {"shortest_edge": 16, "longest_edge": 10**6}})
    for limit, tokens in {"auto": 32 * 16, 64 * 32: 16 * 8}.items():
        processor = open_processor(replace(model, image_settings=within_pixels(model, limit)))
        image = processor.image(inspect_image("large", file))
        assert image.tokens == tokens == len(image.tiles()[0]["pixel_values"]) // 4


@pytest.mark.long
@pytest.mark.parametrize("lora", ["{rank: 4}", "null"])
def test_two_processes_give_the_same_run_where_only_one_has_images(configure, on, tmp_path, lora):
    settings = [*on("Gemma 4"), "algorithm.name=ppo", f"model.lora={lora}", "train.micro_batch_size=1", REWARD]
    meshes = {"one": "mesh.fsdp=1", "two": "mesh.fsdp=2"}
    tiny.assert_same_run(
        *(jaxrl.train(configure(*settings, x, f"output_dir={tmp_path / n}")) for n, x in meshes.items())
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["Gemma 4", "Gemma 4 MoE", "GLM-4.1V", "gpt-oss", "GLM-4.5"])
def test_bfloat16_trains(configure, on, name):
    run = jaxrl.train(configure(*on(name), "algorithm.name=ppo", "model.dtype=bfloat16", REWARD))
    assert 0 < tiny.metrics_of(run)[-1]["grad_norm"] < np.inf


@pytest.mark.long
def test_the_plan_and_the_check_take_images(configure, on, capsys):
    job = [str(configure.path), *on("GLM-4.1V")]
    assert main(["plan", *job, "--devices", "1xa100-80gb"]) == main(["check", *job]) == 0
    assert "with up to 2 images" in capsys.readouterr().out


@pytest.mark.parametrize("name", cases("GLM-4.5"))
def test_the_tensors_that_an_export_leaves_out_are_named(family, tmp_path, capsys, name):
    folder, spare = shutil.copytree(family(name), tmp_path / "model"), "model.layers.46.eh_proj.weight"
    save_file(load_file(file := folder / "model.safetensors") | {spare: np.zeros(2, np.float32)}, file)
    assert main(["convert", "to-hf", str(folder), str(tmp_path / "whole")]) == 0
    assert re.search(f"does not load 1 of the tensors .* such as {spare}.* leaves them out", capsys.readouterr().err)


@pytest.mark.long
@pytest.mark.parametrize("name", ["Gemma 4 MoE", "GLM-4.1V", "LLaVA-NeXT"])
def test_an_episode_is_trained_on_the_images_that_it_was_shown(configure, on, tmp_path, name):
    (game := tmp_path / "game.py").write_text(DRAWING)
    episodes = f"environment: {game}:Game, environment_api: gym, max_turns: 3, max_turn_tokens: 3, max_new_tokens: 400"
    run = jaxrl.train(configure(*on(name), "algorithm.name=ppo", f"rollout={{{episodes}}}", "train.rehearse=true"))
    assert all(row["sampler_gap"] < 1e-4 and row["turns"] == 3 for row in tiny.metrics_of(run))
    assert any("<image>" in x["content"] for row in tiny.read_rows(run / "samples.jsonl") for x in row["messages"][2:])


@pytest.mark.long
def test_a_model_with_cross_attention_trains_on_text_and_refuses_images(configure, on, tmp_path):
    folder = listed_models.save_with_cross_attention(tmp_path / "model")
    run = jaxrl.train(configure("backend=auto", f"model.path={folder}", "model.lora=null", "algorithm.name=ppo"))
    assert all(row["sampler_gap"] < 1e-4 for row in tiny.metrics_of(run))
    listed_models.load(run / "final")
    with pytest.raises(InputError, match="needs a cross_attention_mask"):
        configure.job(*on("GLM-4.1V"), f"model.path={folder}")


def test_an_export_keeps_the_vocabulary_of_a_model_that_embeds_more_ids():
    tensors = {EMBEDDING: held(np.zeros((12, 2))), HEAD: held(np.zeros((4, 2)))}
    assert with_vocabulary_of({"vocab_size": 4}, tensors) == {"vocab_size": 4}
