"""`train.offload` changes where idle weights wait, and no result."""

import gc

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine import memory
from jaxrl.engine.offloading import host_memory, offloadable, offloaded_parts, parts_in_use
from jaxrl.engine.roles import role_specs
from jaxrl.errors import InputError
from jaxrl.trainer.models import find_models
from jaxrl.trainer.step import take_step
from tests import tiny, warm
from tests.offloaded import EVERYTHING, FULL, XPO, assert_held_as_planned


@pytest.fixture
def scored(reward_model):
    return f"rewards=[{{model: {reward_model}}}]"


@pytest.fixture
def specs(configure):
    return lambda *settings: role_specs(find_models(configure(*settings), meta=True), np.dtype("float32"))


def test_roles_that_share_a_base_come_and_go_with_the_policy(specs, scored):
    shared = specs(scored, "algorithm.critic=separate")
    assert offloadable(shared) == ["optimizer", "policy", "rewards"]
    assert offloaded_parts(shared, ["policy"]) == dict.fromkeys(["policy.language", "policy", "critic"], POLICY)
    assert parts_in_use(shared, [REFERENCE]) == {"policy.language", "policy", "critic"}
    assert offloadable(specs(scored, "algorithm.critic=separate", *FULL))[1:] == [
        *("policy", "reference", "critic", "rewards")
    ]


def test_a_role_that_is_never_idle_stays(specs, configure):
    assert offloadable(specs()) == offloadable(specs(*configure.using("sft"), *FULL)) == ["optimizer"]


def bytes_on_device():
    gc.collect()
    arrays = (array for array in jax.live_arrays() if array.sharding.memory_kind == "device")
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in arrays if len(x.devices()) == 1}.values())


def test_jax_holds_what_the_plan_says_in_each_phase_and_compiles_nothing_again(configure, scored):
    before, compiled = bytes_on_device(), []
    job = configure.job(scored, *XPO, EVERYTHING)
    assert_held_as_planned(job, lambda: bytes_on_device() - before, slack=1000)

    def note(event, _, **about):
        if event.endswith("jaxpr_to_mlir_module_duration"):  # a cache on the disk may spare the rest
            compiled.append(about)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        take_step(job, 1)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not compiled


def test_the_optimiser_goes_a_tensor_at_a_time_to_the_same_bits(configure, backend):
    """With a norm that is clipped, one that is not, and a step that is skipped."""
    engines = [configure.job(*configure.using("sft"), *FULL, f"train.offload={x}").engine for x in ("[]", "optimizer")]
    for counts in (1, np.nan, 1e-4, 1):
        first, second = (engine.update(tiny.likelihood(tiny.random_batch(), counts), 1e-2) for engine in engines)
        np.testing.assert_equal(first, second)
    np.testing.assert_equal(*(engine.weights() for engine in engines))


ALGORITHMS = ["ppo", "{name: grpo, group_size: 2}", "{name: rloo, group_size: 2}", "online_dpo", *tiny.OFFLINE]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "model", "settings"),
    [
        pytest.param("xpo", None, FULL, marks=pytest.mark.system),
        *(tiny.long(algorithm, None, FULL) for algorithm in ALGORITHMS),
        tiny.long("{name: ppo, critic: separate}", None, FULL),
        tiny.long("xpo", None, []),
        tiny.long("xpo", "Qwen3-MoE", ["model.lora.experts=true"]),
        tiny.long("xpo", "Qwen2.5-VL", FULL),
        tiny.long("ppo", "Qwen2.5-VL", ["model.vision_tower=full", "model.projector=lora"]),
    ],
)
def test_a_run_ends_bit_for_bit_the_same_though_a_resume_changes_what_is_offloaded(
    configure, backend, scored, on, tmp_path, algorithm, model, settings
):
    job = [scored, *configure.using(algorithm), *(on(model) if model else []), *settings]
    job += ["data.eval_size=2", "train.schedule=constant", "train.eval_every=1"]
    plain = jaxrl.train(configure(*job, "train.steps=4", f"output_dir={tmp_path / 'plain'}"))
    for steps, offload in ((1, EVERYTHING), (2, "train.offload=[]"), (4, EVERYTHING)):
        run = jaxrl.train(configure(*job, offload, f"train.steps={steps}", f"train.rehearse={steps == 1}"))
    assert tiny.outcome(run) == tiny.outcome(plain)


@pytest.mark.long
def test_quantised_weights_come_back_the_same(configure, backend, tmp_path):
    policy = tiny.save_model(tmp_path / "policy", hidden_size=64)
    classifier = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}}
    reward = tiny.save_model(tmp_path / "reward", hidden_size=64, seed=1, **classifier)
    job = [f"model.path={policy}", "model.quantization=nf4", f"rewards=[{{model: {reward}, quantization: int8}}]"]
    plain = jaxrl.train(configure(*job, f"output_dir={tmp_path / 'plain'}"))
    assert tiny.outcome(jaxrl.train(configure(*job, EVERYTHING))) == tiny.outcome(plain)


@pytest.mark.long
def test_a_mesh_over_two_jax_processes_ends_bit_for_bit_the_same(configure, scored, tmp_path):
    job = ["train", configure.path, scored, *XPO, "mesh={data: 2, fsdp: 2}", "train.rehearse=true"]
    for settings in (f"output_dir={tmp_path / 'plain'}", EVERYTHING):
        assert warm.statuses(*warm.start_ranks("jax", 2, *job, settings, devices=2)) == [0, 0]
    assert tiny.outcome(tmp_path / "run") == tiny.outcome(tmp_path / "plain")


def test_what_is_offloaded_is_said_and_so_is_what_cannot_be(configure, backend, scored):
    assert "ffload" not in configure.job(scored).engine.describe()
    said = configure.job(scored, "train.offload=[rewards, reference]").engine.describe()
    assert "Offloading rewards. The host keeps 0.0 GiB" in said and "on a CPU, train.offload frees no memory" in said
    assert "no idle weights of their own for reference" in said


def test_more_than_the_host_can_keep_is_refused(configure, backend, scored, monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: 10**4)
    with pytest.raises(InputError, match=r"train\.offload: offloading rewards takes .* of this host's memory"):
        configure.job(scored, "train.offload=rewards")


def test_a_containers_limit_counts_as_the_hosts_memory(tmp_path):
    whole, limit = host_memory(tmp_path), tmp_path / "sys/fs/cgroup/memory.max"
    limit.parent.mkdir(parents=True)
    for text, expected in (("max\n", whole), ("4096\n", 4096), (f"{2**62}\n", whole)):
        limit.write_text(text)
        assert host_memory(tmp_path) == expected
