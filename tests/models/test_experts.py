"""A job on a mixture of experts: against transformers, on every mesh, and in its files."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine import rollout_sizes
from jaxrl.engine.roles import decays
from jaxrl.errors import InputError
from jaxrl.formats.names import from_file, is_expert
from jaxrl.formats.quantised import expand, quantise
from jaxrl.formats.tensors import open_tensors
from jaxrl.jax_backend import generation
from jaxrl.trainer.step import take_step
from tests import tiny
from tests.models import small

EXPERTS, WIDTH, SIZE = 8, 64, 192  # NF4 takes multiples of 64 inputs
ADAPTED = "model.lora.experts=true"
JOBS = {
    "LoRA": ("algorithm.critic=separate", ADAPTED),
    "NF4": ("algorithm.name=xpo", ADAPTED, "model.quantization=nf4"),
    "every weight": ("model.lora=null",),
}
BATCH = tiny.random_batch()


def save_experts(folder, rounding=None, count=EXPERTS):
    """A Qwen3-MoE in which no token chooses the last expert, with its linear layers rounded to NF4 or int8 or not."""
    sizes = {"num_experts": count, "num_experts_per_tok": 2, "moe_intermediate_size": SIZE, "norm_topk_prob": True}
    names = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    tiny.save_model(folder, hidden_size=WIDTH, head_dim=WIDTH // 4, **names, **sizes)
    tensors = {name: x for name, x in load_file(folder / "model.safetensors").items() if ".mlp." not in name}
    random = np.random.default_rng(5)
    tensors["model.embed_tokens.weight"][:, 0] = 6
    for layer in ("model.layers.0", "model.layers.1"):
        tensors |= {f"{layer}.self_attn.{name}_norm.weight": np.ones(WIDTH // 4) for name in "qk"}
        tensors[f"{layer}.mlp.gate.weight"] = router = random.normal(0, 0.15, (count, WIDTH))
        router[:, 0] = [0] * (count - 1) + [-9]
        tensors[f"{layer}.mlp.experts.gate_up_proj"] = random.normal(0, 0.15, (count, 2 * SIZE, WIDTH))
        tensors[f"{layer}.mlp.experts.down_proj"] = random.normal(0, 0.08, (count, WIDTH, SIZE))
    tensors = {name: x.astype(np.float32) for name, x in tensors.items()}
    for name in (name for name in tensors if rounding and "_proj" in name):
        matrices = tensors[name].reshape(-1, *tensors[name].shape[-2:])
        matrices[:] = [expand(np, quantise(rounding, matrix), np.take, np.float32) for matrix in matrices]
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return f"model.path={save_experts(tmp_path_factory.mktemp('moe'))}"


def ours(tensors):
    return {name.removeprefix("policy/"): x for name, x in tensors.items() if name.startswith("policy/")}


def under_our_names(config, model):
    named = from_file(config, dict(model.named_parameters()))
    return {name + ".weight" * is_expert(name): x for name, x in named.items()}


@pytest.mark.torch
@pytest.mark.parametrize("name", ["Qwen3-MoE", tiny.long("Qwen3.5-MoE text"), tiny.long("Qwen3-VL-MoE")])
def test_every_gradient_is_transformers_and_the_routers_have_none(configure, backend, on, family, name):
    job = configure.job(*configure.using("dpo"), *on(name), "model.lora=null")
    model, batch = small.load(family(name), name), job.algorithm.batch_of(job.train.examples)
    model.get_input_embeddings().padding_idx = None
    (-small.chosen_logprobs(model, job.train.examples, batch).sum()).backward()
    theirs = under_our_names(job.policy.base.config, model)
    expected = {path: x.grad.numpy() for path, x in theirs.items() if path.startswith(("model.", "lm_head."))}
    routers = [expected.pop(path) for path in list(expected) if path.endswith(".mlp.gate.weight")]
    assert len(routers) >= 2
    tiny.assert_same_tensors(ours(job.engine.gradients(tiny.likelihood(batch))), expected, 1e-4)


@pytest.mark.torch
@pytest.mark.parametrize("kind", [tiny.long(None), tiny.long("nf4"), tiny.long("int8")])
def test_adapted_experts_are_transformers_with_the_adapters_added_in(configure, backend, moe, tmp_path, kind):
    import torch

    job = configure.job(*configure.using("dpo"), moe, ADAPTED, f"model.quantization={kind or 'null'}")
    batch = job.algorithm.batch_of(job.train.examples)
    job.engine.update(tiny.likelihood(batch), 0.03)  # which takes B away from zero
    model = small.load(save_experts(tmp_path / "rounded", kind), "Qwen3-MoE")
    theirs, adapter = under_our_names(job.policy.base.config, model), ours(job.engine.weights())
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in adapter.items()}
    changes = {
        name.replace("lora_A.", ""): 2 * leaves[name.replace("_A", "_B")] @ a
        for name, a in leaves.items()
        if "lora_A" in name
    }
    assert sum(map(is_expert, changes)) == 4
    for name, change in changes.items():
        theirs[name].data += change.detach()
    logprobs = small.chosen_logprobs(model, job.train.examples, batch)
    (-logprobs.sum()).backward()
    torch.autograd.backward(list(changes.values()), [theirs[name].grad for name in changes])

    np.testing.assert_allclose(job.engine.forward(POLICY, batch).logprobs, logprobs.detach(), atol=1e-4)
    expected = {name: leaf.grad.numpy() for name, leaf in leaves.items()}
    tiny.assert_same_tensors(ours(job.engine.gradients(tiny.likelihood(batch))), expected, 1e-4)
    assert not expected["model.layers.0.mlp.experts.down_proj.lora_B.weight"][-1].any()


@pytest.mark.long
@pytest.mark.parametrize("copy_share", [0.5, 0], ids=["from a copy", "in place"])
@pytest.mark.parametrize(
    ("roles", "settings"),
    [([POLICY], []), ([POLICY, REFERENCE], []), ([POLICY, REFERENCE], ["model.quantization=nf4"])],
    ids=["merged", "two roles", "two roles in NF4"],
)
def test_each_role_samples_through_its_own_experts(configure, backend, moe, monkeypatch, copy_share, roles, settings):
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", copy_share)
    job = configure.job(moe, "algorithm.name=xpo", "model.lora.targets=[q_proj]", ADAPTED, *settings)
    job.engine.update(tiny.likelihood(BATCH), 0.05)
    rollout = job.worker.roll_out(job.examples(1), roles, job.clock(1))
    sampled = tiny.by_sequence(rollout.batch, rollout.sampler_logprobs)
    policy, reference = (job.engine.forward(role, rollout.batch).logprobs for role in (POLICY, REFERENCE))
    assert np.abs(policy - reference).max() > 0.1
    for index, logprobs in enumerate((policy, reference)[: len(roles)]):
        own = (np.concatenate(x[index :: len(roles)]) for x in (sampled, tiny.by_sequence(rollout.batch, logprobs)))
        np.testing.assert_allclose(*own, atol=1e-4)


def second_step(job):
    experience = job.algorithm.collect(job.examples(2), job.clock(2))
    return tiny.completions_of(experience.rollout.batch), job.engine.gradients(experience.objectives[0])


@pytest.mark.long
@pytest.mark.parametrize("name", JOBS)
def test_every_jax_mesh_gives_the_samples_and_gradients_of_one_device(configure, moe, tmp_path, use_devices, name):
    take_step(job := configure.job(moe, *JOBS[name]), 1)
    job.engine.save(tmp_path).result()
    samples, gradients = second_step(job)
    for count, fsdp, tensor in ((8, 2, 2), (4, 4, 1)):
        use_devices(count)
        job = configure.job(moe, *JOBS[name], f"mesh={{fsdp: {fsdp}, tensor: {tensor}}}", f"train.remat={count == 4}")
        job.engine.restore(tmp_path)
        found = second_step(job)
        assert found[0] == samples
        tiny.assert_same_tensors(found[1], gradients, 2e-5)
        weights = job.engine.roles[POLICY].weights(job.engine.state.weights)
        held = {x.addressable_shards[0].data.shape[1] for path, x in weights.items() if is_expert(path)}
        assert held == {EXPERTS // 4}


@pytest.mark.long
def test_experts_that_the_mesh_does_not_divide_are_named(configure, tmp_path, use_devices, capsys):
    use_devices(8)
    configure.job(f"model.path={save_experts(tmp_path / 'odd', count=6)}", "mesh={fsdp: 4, tensor: 2}")
    assert "mesh.tensor=2 x mesh.fsdp=4 does not divide 6: model.layers.*.mlp.experts." in capsys.readouterr().err


@pytest.mark.long
def test_no_program_gathers_or_copies_a_layers_experts(configure, moe, use_devices, monkeypatch):
    programs = {}

    def watch(owner, name):
        def call(*arguments):
            programs[name] = program.lower(*arguments).compile().as_text()
            return program(*arguments)

        program = getattr(owner, name)
        monkeypatch.setattr(owner, name, call)

    use_devices(2)
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", 0)
    job = configure.job(moe, ADAPTED, "mesh={fsdp: 2}")
    for owner, name in ((generation, "prefill"), (generation, "decode"), (job.engine, "_add_gradients")):
        watch(owner, name)
    take_step(job, 1)
    assert len(programs) == 3
    for text in programs.values():  # they hold two layers' stack of a device's 4 experts, and otherwise one expert
        arrays = re.findall(rf"= f32\[([\d,]+),{2 * SIZE},{WIDTH}\]\S* ([\w-]+)\(", text)
        assert {shape for shape, _ in arrays} <= {"2,4", "1,1", "1"}
        assert {op for shape, op in arrays if shape == "2,4"} == {"parameter", "get-tuple-element"}


@pytest.mark.long
@pytest.mark.system
@pytest.mark.torch
@pytest.mark.parametrize("name", JOBS)
def test_two_torch_ranks_run_as_one_jax_device_does(configure, moe, tmp_path, name):
    settings = [moe, *JOBS[name], "train.adam_eps=1e-4", "train.learning_rate=1e-3", f"train.remat={name != 'LoRA'}"]
    expected = jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'one'}"))
    tiny.assert_same_run(jaxrl.train(configure(*settings, "backend=torch", "mesh={data: 1, fsdp: 2}")), expected)


@pytest.mark.long
def test_full_training_in_bfloat16_leaves_float32_routers_as_they_were(configure, backend, moe, tmp_path):
    settings = [*configure.using("sft"), moe, "model.lora=null", "model.dtype=bfloat16", "train.weight_decay=0.5"]
    jaxrl.train(configure(*settings, "train.steps=1"))
    config = configure(*settings)
    run, engine = jaxrl.train(config), tiny.loaded_job(config, step=2).engine
    name, base = "model.layers.1.mlp.gate.weight", load_file(f"{config.model.path}/model.safetensors")
    assert f"{POLICY}/{name}" not in engine.weights()
    exported = open_tensors(*(run / "final").glob("*.safetensors"))
    np.testing.assert_array_equal(exported[name].whole(), base[name])
    assert not np.array_equal(exported["model.norm.weight"].whole(), base["model.norm.weight"])
    role = engine.roles[POLICY]
    held = role.frozen[name.replace("1", "*")][1] if backend == "jax" else role.decoder.get_parameter(name)
    np.testing.assert_array_equal(held, base[name])


def test_only_a_model_with_experts_can_have_them_adapted(configure, moe):
    with pytest.raises(InputError, match=r"model\.lora\.experts is true, but model\.path .* has no experts"):
        configure.job(ADAPTED)
    with pytest.raises(InputError, match=r"up_proj cannot be adapted.* model\.lora\.experts=true adapts the experts"):
        configure.job(moe, "model.lora.targets=[up_proj]")


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.parametrize("name", ["Qwen3-VL-MoE", "Qwen3.5-MoE", "Gemma 3 text"])
def test_weight_decay_exempts_what_transformers_trainer_does(family, name):
    from transformers import Trainer

    model, config = small.load(family(name), name), json.loads((family(name) / "config.json").read_text())
    decayed = set(Trainer.get_decay_parameter_names(None, model))
    theirs = from_file(config, {path: path in decayed for path, _ in model.named_parameters()})
    assert {path: decays(path) for path in theirs} == theirs
