"""Images reach every role, are encoded no more often than they must be, and are learnt from."""

import io
import json
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.rewards.base import Feedback
from jaxrl.trainer.step import take_step
from tests import tiny
from tests.models import small

pytestmark = pytest.mark.torch

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import jaxrl.cli; sys.exit(jaxrl.cli.main())"
COLOURS = """
import random
from PIL import Image

WORDS = {"a": (240, 15, 15), "b": (15, 240, 15), "c": (15, 15, 240), "d": (240, 240, 240)}

def rows(seed=0, shuffled=False):
    draws, words = random.Random(seed), list(WORDS) * 32
    for word, shown in zip(words, draws.sample(words, len(words)) if shuffled else words):
        colour = tuple(value + draws.randint(-15, 15) for value in WORDS[shown])
        yield {"question": "e", "answer": word, "image": Image.new("RGB", (8, 8), colour)}

held_out = lambda: rows(1)
shuffled = lambda: rows(0, True)
held_out_shuffled = lambda: rows(1, True)
"""


@pytest.fixture
def reward_adapter(configure, on, tmp_path):
    def train(name):
        settings = [*configure.using("reward"), *on(name), "backend=torch", f"output_dir={tmp_path / 'reward'}"]
        return jaxrl.train(configure(*settings, "train.learning_rate=0.05")) / "final"

    return train


@pytest.mark.parametrize("name", small.ARCHITECTURES)
def test_another_image_changes_the_logprobs_the_value_and_the_reward(configure, backend, on, reward_adapter, name):
    reward = reward_adapter(name)
    job = configure.job(
        *on(name), f"algorithm={{critic: separate, critic_from: {reward}}}", f"rewards=[{{adapter: {reward}}}]"
    )
    rollout = job.worker.roll_out(job.train.examples, [POLICY], job.clock(1))

    def inverted(image):
        return replace(image, content="other" + image.content, tiles=lambda: [-tile for tile in image.tiles()])

    def observe(change):
        def changed(prompt_images):
            return prompt_images._replace(images=tuple(map(change, prompt_images.images)))

        batch = replace(rollout.batch, prompt_images=list(map(changed, rollout.batch.prompt_images)))
        policy, reference = (job.engine.forward(role, batch) for role in (POLICY, REFERENCE))
        reward_model = job.worker.rewards[0].score
        sequences = [reward_model.encode(completion) for completion in rollout.completions]
        scores = reward_model.scorer.scores([x._replace(prompt_images=changed(x.prompt_images)) for x in sequences])
        firsts = batch.loss_offsets[:-1]
        return np.stack([policy.logprobs[firsts], reference.logprobs[firsts], policy.values[firsts], scores])

    before = observe(lambda image: image)
    np.testing.assert_allclose(before[-1], rollout.rewards[:, 0], atol=1e-5)
    assert (np.abs(observe(inverted) - before) > 1e-4).tolist() == [[True, False, True, True]] * 4


@pytest.mark.parametrize(("tuning", "passes"), [("frozen", 1), tiny.long("lora", 4)])
def test_a_frozen_vision_encoder_encodes_an_image_once_for_all_roles_and_passes(
    configure, backend, on, reward_adapter, monkeypatch, tuning, passes
):
    """One that is trained does so after each of two updates, beside the critic's and the frozen one."""
    settings = ["algorithm.critic=separate", f"rewards=[{{adapter: {reward_adapter('Qwen2.5-VL')}}}]"]
    job, encoded = configure.job(*on("Qwen2.5-VL"), *settings, f"model.vision_tower={tuning}"), Counter()
    encode = job.engine.encode_tiles

    def counting(role, tiles):
        encoded.update(tile.tobytes() for tile in tiles.patches if tile.any())
        return encode(role, tiles)

    monkeypatch.setattr(job.engine, "encode_tiles", counting)
    take_step(job, 1)
    assert list(encoded.values()) == [passes + (tuning == "lora")] * 3


def test_a_placeholder_is_never_sampled_though_the_model_favours_it(configure, backend, on, family, tmp_path):
    folder = shutil.copytree(family("Qwen2-VL"), tmp_path / "model")
    file = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]["lm_head.weight"]
    tensors, banned = load_file(file), [small.ID["<|image_pad|>"], small.ID["<|video_pad|>"]]
    tensors["lm_head.weight"][banned] = [[100], [-100]]  # one of the two is then the likeliest by far
    tiny.save_file(tensors, file)
    job = configure.job(*on("Qwen2-VL"), f"model.path={folder}")
    experience = job.algorithm.collect(job.examples(1), job.clock(1))
    assert not np.isin(np.concatenate(tiny.completions_of(experience.rollout.batch)), banned).any()
    assert experience.metrics["sampler_gap"] < 1e-5 and experience.metrics["entropy"] > 1


def test_a_function_gets_the_images_and_a_text_model_says_that_it_does_not(
    configure, on, reward_model, tmp_path, capsys
):
    (tmp_path / "width.py").write_text("def width(images): return [sum(x.width for x in row) for row in images]")
    job = configure.job(
        *on("Idefics3"),
        "backend=torch",
        f"rewards=[{{function: {tmp_path}/width.py:width}}, {{model: {reward_model}}}]",
    )
    assert "reads text alone, and does not see the images" in capsys.readouterr().err
    rollout = job.worker.roll_out(job.train.examples, [POLICY], job.clock(1))
    assert job.worker.rewards[0].score(rollout.completions, Feedback(job.clock(1))) == [26, 0, 8, 5]
    assert rollout.records()[0]["images"] == ["wide.png", "tall.png"]


@pytest.mark.slow
def test_generate_needs_no_torch_and_its_rows_keep_their_images_for_score(
    on, family, reward_adapter, tmp_path, monkeypatch, capsys
):
    reward = reward_adapter("Qwen2.5-VL")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    command = ["generate", str(family("Qwen2.5-VL")), str(tmp_path / "rows.jsonl"), "rollout.max_new_tokens=8"]
    generated = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *command], capture_output=True, text=True)
    assert generated.returncode == 0, generated.stderr
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(generated.stdout.encode())))
    capsys.readouterr()
    assert main(["score", str(reward), "-", "backend=torch"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [[Image.open(path).width for path in row.get("images", ())] for row in rows] == [[21, 5], [], [8], [5]]
    assert len({row["score"] for row in rows}) == 4


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["{name: ppo, beta: 0.05}", "{name: xpo, beta: 0.05, labels: hard}"])
@pytest.mark.parametrize(
    ("name", "engine"),
    [*((name, "jax") for name in ("Qwen2.5-VL", "PaliGemma", "Idefics3", "Qwen3-VL")), ("Qwen3-VL", "torch")],
)
def test_naming_a_colour_is_learnt_by_looking_and_not_otherwise(configure, on, tmp_path, name, engine, algorithm):
    """It starts from a model that has learnt to name one of the four at random."""
    (tmp_path / "colours.py").write_text(COLOURS)
    model = ["model.lora=null", "data.max_image_pixels=16", f"data.train={tmp_path}/colours.py:shuffled"]
    guessing = ["train={steps: 20, batch_size: 32, learning_rate: 4e-3}", "backend=torch"]
    start = jaxrl.train(configure(*configure.using("sft"), *on(name), *model, *guessing)) / "final"
    settings = [*model, f"model.path={start}", f"algorithm={algorithm}", "rewards=[{builtin: exact_match}]"]
    settings += [
        f"backend={engine}",
        "rollout.max_new_tokens=1",
        "train={steps: 60, batch_size: 48, learning_rate: 2.5e-3, schedule: linear}",
        "train.eval_every=60",
    ]

    def accuracies(train, held_out):
        data = [f"data.train={tmp_path}/colours.py:{train}", f"data.eval={tmp_path}/colours.py:{held_out}"]
        run = jaxrl.train(configure(*settings, *data, f"output_dir={tmp_path / train}"))
        return np.reshape([row["reward"] for row in tiny.read_rows(run / "eval_samples.jsonl")], (2, -1)).mean(-1)

    (before, after), (_, blind) = accuracies("rows", "held_out"), accuracies("shuffled", "held_out_shuffled")
    print(f"{name}, {engine}, {algorithm}: from {before:.3f} to {after:.3f}, and with shuffled images to {blind:.3f}")
    assert after > 0.9 and max(before, blind) < 0.25 + 3 * np.sqrt(0.25 * 0.75 / 128)


@pytest.mark.parametrize("name", ["Qwen2.5-VL", *map(tiny.long, ("PaliGemma 2", "Qwen3-VL", "Gemma 3"))])
def test_bfloat16_stays_near_float32(configure, backend, on, name):
    """It keeps 8 bits, so a pass through a few layers is good to about a hundredth."""
    projector = "full" if name == "Gemma 3" else "lora"
    settings = [*on(name), "algorithm.name=xpo", "model.vision_tower=full", f"model.projector={projector}"]
    narrow, exact = (configure.job(*settings, *x) for x in (["model.dtype=bfloat16"], ["backend=torch", "device=cpu"]))
    rollout = narrow.worker.roll_out(narrow.train.examples, [POLICY], narrow.clock(1))
    expected = exact.engine.forward(POLICY, rollout.batch).logprobs
    assert np.abs(rollout.sampler_logprobs - expected).mean() < 0.03

    def encoder_gradients(job):
        gradients = job.engine.gradients(tiny.likelihood(rollout.batch))
        return np.concatenate([gradients[name] for name in sorted(gradients) if "/tower." in name], axis=None)

    found, expected = encoder_gradients(narrow), encoder_gradients(exact)
    assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)
