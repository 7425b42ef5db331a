"""Both engines on one recorded batch, and both optimisers on the same gradients."""

import jax
import numpy as np
import pytest

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import learning_rate
from jaxrl.jax_backend.modules.network import parameters
from jaxrl.jax_backend.update import OptimiserSettings, apply_gradients
from jaxrl.run.folder import RunFolder
from jaxrl.trainer.saver import write_checkpoint
from jaxrl.trainer.step import take_step
from tests import tiny

pytestmark = pytest.mark.torch

TOLERANCE = 1e-4  # of each tensor's largest value
ALGORITHMS = {
    "PPO, shared critic": "{name: ppo, critic: shared}",
    "PPO, separate critic": "{name: ppo, critic: separate}",
    "XPO": "{name: xpo, alpha: 0.05}",
    "online DPO": "{name: online_dpo, loss: ipo, labels: hard}",
    "SFT": "sft",
    "reward": "{name: reward, margin: 0.5, centering: 0.1}",
    "DPO": "{name: dpo, loss: hinge, label_smoothing: 0.1}",
    "GRPO": "{name: grpo, group_size: 2, epochs: 2, clip_range: 0.02}",
    "GSPO": "{name: grpo, variant: gspo, group_size: 2, epochs: 2, beta: 0.1}",
    "RLOO": "{name: rloo, group_size: 2}",
}
# The quick tests hold these against TRL, or against their limit, on each engine.
OTHERS = {"KTO": "kto", "ORPO": "orpo", "SimPO": "simpo", "distillation": "{name: distill, group_size: 2}"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """With biases, a tied head, and a pad id that is the EOS id, whose embedding must get its gradient all the same."""
    folder = tmp_path_factory.mktemp("qwen")
    return tiny.save_model(folder, model_type="qwen2", tie_word_embeddings=True, pad_token_id=tiny.EOS)


@pytest.mark.parametrize("lora", ["{rank: 4, alpha: 8}", "null"], ids=["LoRA", "every weight"])
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, *map(tiny.long, OTHERS)])
def test_logprobs_loss_and_every_gradient_agree(configure, qwen, reward_model, tmp_path, algorithm, lora):
    settings = [
        f"rewards=[{{model: {reward_model}}}]",
        "rollout.temperature=0.8",
        *configure.using((ALGORITHMS | OTHERS)[algorithm]),
    ]
    settings += [f"model.path={qwen}", f"model.lora={lora}"]
    ours, theirs = (configure.job(*settings, f"backend={backend}") for backend in ("torch", "jax"))
    # Two steps, so that no adapter or head is at zero, and the batch is from before the second, so that clips bite.
    take_step(theirs, 1)
    objective = theirs.algorithm.collect(theirs.examples(1), theirs.clock(1)).objectives[0]
    take_step(theirs, 2)
    write_checkpoint(theirs, RunFolder(tmp_path), 2).result()
    (tmp_path / "converted").mkdir()
    RunFolder(tmp_path).checkpoint(2).convert("torch", tmp_path / "converted")
    ours.engine.restore(tmp_path / "converted")

    def observe(engine):
        outputs = {
            f"{role} {name}": array
            for role in {POLICY, REFERENCE} & engine.roles.keys()
            for name, array in engine.forward(role, objective.batch)._asdict().items()
            if array is not None
        }
        return outputs | engine.gradients(objective) | engine.update(objective, 0.0)

    found, expected = observe(ours.engine), observe(theirs.engine)
    assert [name for name, tensor in expected.items() if not np.any(tensor) and name != "clip_fraction"] == []
    print(max(np.abs(found[name] - x).max() / np.abs(x).max() for name, x in expected.items() if np.any(x)))
    tiny.assert_same_tensors(found, expected, TOLERANCE)


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_the_optimisers_agree_on_identical_gradients(configure, qwen, schedule):
    import torch

    train = f"train={{steps: 8, warmup_steps: 2, schedule: {schedule}, learning_rate: 0.01, weight_decay: 0.3}}"
    settings = [train, f"model.path={qwen}", "model.lora=null"]
    ours, theirs = (configure.job(*settings, f"backend={backend}") for backend in ("torch", "jax"))
    start, random = theirs.engine.weights(), np.random.default_rng(0)
    network = theirs.engine.roles[POLICY].network
    layers = {parameter.name: list(parameter.tensors()) for parameter in parameters(network)}

    for step in range(1, 9):
        # The policy's are clipped in every other step, and the critic's in the rest.
        scales = {"policy": 0.1 if step % 2 else 1e-4, "critic": 1e-2 if step % 2 else 1}
        gradients = {name: random.normal(0, scales[name[:6]], x.shape).astype(np.float32) for name, x in start.items()}
        rate = learning_rate(ours.config.train, ours.clock(step))
        for name, trained in ours.engine.optimiser.trained.items():
            trained.gradient.copy_(torch.from_numpy(gradients[name]))
        norms = ours.engine.optimiser.step(rate)

        def stacked(path, weight, gradients=gradients):
            return np.stack([gradients[f"{path[0].key}/{name}"] for name in layers[path[1].key]]).reshape(weight.shape)

        state = theirs.engine.state
        tree = jax.tree.map_with_path(stacked, state.weights)
        theirs.engine.state, their_norms = apply_gradients(state, tree, rate, OptimiserSettings(1e-8, 0.3, 1.0))
        assert norms == pytest.approx(jax.tree.map(float, their_norms), rel=1e-5)

    found, expected = ({name: x - start[name] for name, x in job.engine.weights().items()} for job in (ours, theirs))
    print(max(np.abs(found[name] - x).max() / np.abs(x).max() for name, x in expected.items()))
    tiny.assert_same_tensors(found, expected, TOLERANCE)
