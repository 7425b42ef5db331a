"""transformers and PEFT are the oracle for every family: its distribution, its gradients and its exported files."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine import memory, rollout_sizes
from jaxrl.errors import InputError
from jaxrl.formats.names import from_file, is_expert
from jaxrl.trainer.saved_models import open_model
from tests import tiny
from tests.models import small

pytestmark = pytest.mark.torch

# Each of these has only layers that another family has too.
ALIKE = ("Gemma", "GLM", "Qwen3.5 text", "Qwen3.5-MoE text", "Qwen3.5", "Gemma 3 text", "Qwen3-VL-MoE")
# The engines make their own masks, so only the oracle is wrong here.
WRONG_MASKS = {
    "PaliGemma 2": tiny.needs("transformers", "5.9", "gives PaliGemma 2 no sliding window"),
    "Gemma 3": tiny.needs("transformers", "5.13", "lets an image's tokens see past the sliding window"),
}
KNOWN = [
    pytest.param(name, marks=pytest.mark.long if name in ALIKE else WRONG_MASKS.get(name, ()))
    for name in (*small.TEXT_FAMILIES, *small.VISION_FAMILIES)
]


def assert_same_distribution(job, model):
    """Over the whole vocabulary in a batch of uneven rows, and then for what is sampled through the cache."""
    examples, temperature = job.train.examples, job.config.rollout.temperature
    vision = job.policy.base.vision
    last = [token for token in small.ID.values() if not vision or token not in vision.token_ids]
    completions = [[[20, 17, token] for token in last]] * len(examples)
    batch = tiny.batch_of([x.ids for x in examples], completions, [x.prompt_images for x in examples])
    rollout = job.worker.roll_out(examples, [POLICY], job.clock(1))
    found = [job.engine.forward(POLICY, batch).logprobs, rollout.sampler_logprobs]
    settings = temperature, len(small.ID)
    expected = [small.chosen_logprobs(model, examples, x, *settings).detach().numpy() for x in (batch, rollout.batch)]
    errors = [np.abs(ours - theirs).max() for ours, theirs in zip(found, expected, strict=True)]
    print(f"uncached {errors[0]:.1e}, cached {errors[1]:.1e}")
    assert max(errors) < 1e-4 and rollout.lengths.max() == 8


@pytest.mark.parametrize("name", KNOWN)
def test_each_family_gives_transformers_distribution(configure, backend, on, family, monkeypatch, name):
    monkeypatch.setattr(memory.Footprint, "head_chunk", 50)  # several chunks: full, partly filled and skipped
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", 0.5 * (name != "Gemma 2"))  # both ways of decoding
    job = configure.job(*on(name), "rollout.temperature=0.7", "algorithm.name=xpo", "model.lora=null")
    assert_same_distribution(job, small.load(family(name), name))


@pytest.mark.parametrize("name", small.OTHER_FAMILIES)
def test_torch_trains_and_exports_any_other_causal_lm(configure, on, family, tmp_path, name):
    with pytest.raises(InputError, match="With backend=torch"):
        configure.job(*on(name))
    for lora in ("{rank: 4}", "null"):
        settings = ["backend=torch", "rewards=[{builtin: regex, pattern: '[a-l]'}]", f"model.lora={lora}"]
        settings += ["rollout.temperature=2"]  # or a random model may repeat one token, and earn no reward
        config = configure(*on(name), *settings, f"output_dir={tmp_path / lora[-2]}")
        run, job = jaxrl.train(config), tiny.loaded_job(config, step=2)
        assert tiny.metrics_of(run)[-1]["kl"] != 0
        assert_same_distribution(job, small.load(run / "final", name))
    assert main(["convert", "to-hf", str(tmp_path / "4"), str(tmp_path / "merged"), "--merge"]) == 0
    adapted = tiny.loaded_job(jaxrl.load_config(tmp_path / "4" / "config.yaml"), step=2)
    assert_same_distribution(adapted, small.load(tmp_path / "merged", name))


def test_a_row_beyond_a_table_of_positions_is_refused_before_the_run(configure, on):
    with pytest.raises(InputError, match=r"row 2 can reach 66 tokens, and the model has 64"):
        configure.job(*on("GPT-2"), "backend=torch", "rollout.max_new_tokens=55")


@pytest.mark.parametrize("name", [*small.ARCHITECTURES, *map(tiny.long, ("Qwen3.5", "Qwen3.5-MoE", "Qwen3-VL-MoE"))])
def test_every_gradient_through_the_vision_encoder_is_transformers(configure, backend, on, family, name):
    whole = ["model.lora=null", "model.vision_tower=full", "model.projector=full", "train.micro_batch_size=2"]
    job, model = configure.job(*configure.using("dpo"), *on(name), *whole), small.load(family(name), name)
    model.get_input_embeddings().padding_idx = None
    batch = job.algorithm.batch_of(job.train.examples)
    (-small.chosen_logprobs(model, job.train.examples, batch).sum()).backward()
    trained = {path: x.grad.numpy() for path, x in model.named_parameters() if not path.endswith(".mlp.gate.weight")}
    theirs = from_file(job.policy.base.config, {path + ".weight" * is_expert(path): x for path, x in trained.items()})
    ours = {path.removeprefix("policy/"): x for path, x in job.engine.gradients(tiny.likelihood(batch)).items()}
    for path in [path for path in theirs if path.endswith("k_proj.bias") and path.startswith("tower.")]:
        assert max(np.abs(side.pop(path)).max() for side in (ours, theirs)) < 1e-5  # softmax cancels it: it is rounding
    tiny.assert_same_tensors(ours, theirs, 1e-4)


@pytest.mark.parametrize(
    ("name", "lora", "encoder", "projector"),
    [
        ("Qwen2.5-VL", "{rank: 4}", "lora", "full"),
        ("PaliGemma", "{rank: 4}", "full", "lora"),
        ("Idefics3", "{rank: 4}", "lora", "lora"),
        ("Qwen2.5-VL", "null", "full", "frozen"),
        ("PaliGemma", "null", "frozen", "frozen"),
        ("Idefics3", "null", "frozen", "full"),
        tiny.long("Qwen3-VL", "{rank: 4}", "lora", "full"),
        tiny.long("Qwen3-VL", "{rank: 4}", "full", "lora"),
        tiny.long("Qwen3.5", "{rank: 4}", "lora", "lora"),
        tiny.long("Gemma 3", "{rank: 4}", "lora", "full"),
        tiny.long("Gemma 3", "null", "full", "frozen"),
    ],
)
def test_what_is_trained_loads_in_transformers_and_in_the_next_job(
    configure, on, tmp_path, name, lora, encoder, projector
):
    modes = [f"model.lora={lora}", f"model.vision_tower={encoder}", f"model.projector={projector}"]
    settings = [*configure.using("dpo"), *on(name), "backend=torch"]
    config = configure(*settings, *modes)
    run, job = jaxrl.train(config), tiny.loaded_job(config, step=2)
    for component, mode in (("tower", encoder), ("projector", projector)):
        kinds = {"lora" if ".lora_" in path else "full" for path in job.engine.weights() if f"/{component}." in path}
        assert kinds == {mode} - {"frozen"}

    batch = job.algorithm.batch_of(job.train.examples)
    ours = job.engine.forward(POLICY, batch).logprobs
    assert np.abs(ours - job.engine.forward(REFERENCE, batch).logprobs).max() > 0.1
    models = [small.load(run / "final", name)]
    if lora != "null":
        import peft

        if "full" in (encoder, projector) and os.environ.get("JAXRL_TEST_OLDEST"):
            models.clear()  # unlike PEFT, transformers 5.8 leaves out the modules that an adapter holds whole
        assert main(["convert", "to-hf", str(run / "final"), str(tmp_path / "merged"), "--merge"]) == 0
        models += [small.load(tmp_path / "merged", name)]
        models += [peft.PeftModel.from_pretrained(small.load(config.model.path, name), run / "final")]
    for model in models:
        np.testing.assert_allclose(ours, small.chosen_logprobs(model, job.train.examples, batch).detach(), atol=1e-4)
    for source in ("final", "checkpoints/2"):
        following = configure.job(*settings, f"model.path={run / source}")
        for role in (POLICY, REFERENCE):
            np.testing.assert_allclose(following.engine.forward(role, batch).logprobs, ours, atol=1e-5)


@pytest.mark.parametrize("name", ["Qwen2-VL", "PaliGemma"])
def test_old_and_new_tensor_names_load_alike(family, tmp_path, name):
    folders = family(name), small.save(tmp_path, name, save_original_format=False)
    old, new = (json.loads((x / "model.safetensors.index.json").read_text())["weight_map"].keys() for x in folders)
    assert len(old & new) <= 1
    bases = [open_model("model.path", str(folder)).base for folder in folders]
    assert bases[0].fingerprint() == replace(bases[1], config=bases[0].config).fingerprint()
    for base in bases:
        base.require_fit()


def test_an_adapter_with_old_names_is_the_same_adapter(configure, on, family, tmp_path):
    import peft

    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False)
    model = peft.get_peft_model(small.load(family("Qwen2-VL"), "Qwen2-VL"), lora)
    model.save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    old = {
        x.replace("model.language_model", "model").replace("model.visual", "visual"): y
        for x, y in load_file(file).items()
    }
    tiny.save_file(old, file)
    settings = [*on("Qwen2-VL"), "backend=torch", f"model.adapter={tmp_path / 'adapter'}"]
    assert_same_distribution(configure.job(*settings), model.get_base_model())
    with pytest.raises(InputError, match="vision_tower is frozen, but the adapter trained it as lora"):
        configure.job(*settings, "model.vision_tower=frozen")
