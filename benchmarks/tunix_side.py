"""GRPO on a Llama in Tunix. It samples every step with the same key, so only its speed can be compared."""

import json
import time
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
import workload
from clock import CompileClock
from flax import nnx
from safetensors.flax import load_file, save_file
from transformers import AutoTokenizer
from transformers.utils import cached_file
from tunix.models.llama3.model import Llama3, ModelConfig
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import ClusterConfig, RLEngine, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import RolloutConfig
from workload import GROUP_SIZE, Workload

SIZES = {
    "num_layers": "num_hidden_layers",
    "vocab_size": "vocab_size",
    "embed_dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "weight_tying": "tie_word_embeddings",
}


def load(work: Workload, weights: Path, mesh: jax.sharding.Mesh) -> Llama3:
    config = json.loads(Path(cached_file(work.model, "config.json")).read_text())
    sizes = {ours: config[theirs] for ours, theirs in SIZES.items()}
    settings = ModelConfig(head_dim=sizes["embed_dim"] // sizes["num_heads"], **sizes)
    return create_model_from_safe_tensors(str(weights), settings, mesh, jnp.dtype(work.dtype))


def reward_model(work: Workload, folder: Path, mesh: jax.sharding.Mesh, tokenizer: Any, length: int) -> Callable:
    """Tunix's GRPO takes only functions. This one runs the reward model in one compiled pass, of `length` tokens."""
    tensors, body = load_file(folder / "reward" / "model.safetensors"), folder / "reward-body"
    head = tensors.pop("score.weight")[0].astype(work.dtype)
    body.mkdir(exist_ok=True)
    save_file(tensors, body / "model.safetensors")
    model = load(work, body, mesh)

    @nnx.jit
    def scores(model: Llama3, ids: jax.Array, last: jax.Array) -> jax.Array:
        positions, causal = jnp.broadcast_to(jnp.arange(length), ids.shape), jnp.tri(length, dtype=bool)[None]
        return model(ids, positions, None, causal, skip_lm_head=True)[0][jnp.arange(len(ids)), last] @ head

    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        padded = tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="np")
        return scores(model, padded["input_ids"], padded["attention_mask"].sum(1) - 1).tolist()

    return reward


def time_steps(engine: RLEngine, learner: GRPOLearner, limit: int) -> list[Counter[str]]:
    """Returns a list that gains each step's seconds and sampled tokens."""
    steps, generate, run_step = list[Counter[str]](), engine.generate, learner._run_global_step

    def timed_generate(*arguments: Any, **options: Any) -> Any:
        started, output = time.perf_counter(), generate(*arguments, **options)
        tokens = sum(min(len(ids) + 1, limit) for ids in output.tokens)  # it cuts EOS off
        steps[-1].update({"seconds/rollout": time.perf_counter() - started, "tokens": tokens})
        return output

    def timed_step(*arguments: Any) -> None:
        steps.append(Counter())
        started = time.perf_counter()
        run_step(*arguments)
        jax.block_until_ready(nnx.state(engine.actor_trainer.model))
        steps[-1]["seconds"] = time.perf_counter() - started

    engine.generate, learner._run_global_step = timed_generate, timed_step
    return steps


def main() -> None:
    side, folder, work = workload.side_arguments()
    clock, tokenizer = CompileClock("jax"), AutoTokenizer.from_pretrained(folder / "reward")
    chats = [row["prompt"] for row in workload.read_rows(folder / workload.ROWS)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    longest = max(map(len, tokenizer(prompts)["input_ids"]))  # it pads every prompt to a length that is set beforehand

    mesh = jax.make_mesh((1, 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
    reference = load(work, Path(cached_file(work.model, "model.safetensors")).parent, mesh)
    lora = qwix.LoraProvider(module_path=".*_proj", rank=workload.LORA_RANK, alpha=workload.LORA_ALPHA)
    policy = qwix.apply_lora_to_model(reference, lora, rngs=nnx.Rngs(0), **reference.get_model_input())
    training = RLTrainingConfig(
        actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(workload.LEARNING_RATE)),
        max_steps=work.steps,
        eval_every_n_steps=work.steps + 1,
        mini_batch_size=work.prompts,
        train_micro_batch_size=1,
        compute_logps_micro_batch_size=1,
        rollout_micro_batch_size=work.prompts,
        max_seq_tokens_per_device=work.tunix_packing or None,
    )
    rollout = RolloutConfig(
        max_tokens_to_generate=work.new_tokens,
        max_prompt_length=longest,
        kv_cache_size=longest + work.new_tokens,
        temperature=1.0,
        eos_tokens=[tokenizer.eos_token_id],
    )
    meshes = dict.fromkeys((Role.ACTOR, Role.REFERENCE, Role.ROLLOUT), mesh)
    cluster = ClusterConfig(role_to_mesh=meshes, training_config=training, rollout_config=rollout)
    engine = RLEngine(actor=policy, reference=reference, tokenizer=tokenizer, cluster_config=cluster)

    def length(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        return [workload.length_reward(len(ids)) for ids in tokenizer(completions)["input_ids"]]

    reward = reward_model(work, folder, mesh, tokenizer, rollout.kv_cache_size) if work.has_reward_model else length
    learner = GRPOLearner(engine, GRPOConfig(num_generations=GROUP_SIZE, beta=workload.GRPO_BETA), reward)
    steps = time_steps(engine, learner, work.new_tokens)
    learner.train([{"prompts": np.array(prompts)}] * work.steps)
    name = f"Tunix {version('google-tunix')}, jax {jax.__version__}"
    workload.report(side, folder, name, steps=steps, compiling=clock.compiling)


if __name__ == "__main__":
    main()
