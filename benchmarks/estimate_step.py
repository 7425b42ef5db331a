"""Estimates a GRPO step of Qwen2.5-7B on 8 H100s, without the devices or the weights.

The real scheduler and packing run on drawn lengths. Each shape that they hand to the JAX engine, padding included, is
charged its bytes or FLOPs at the rates below. Kernel launches and the work between matmuls are not counted.
"""

import argparse
import math
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from shapes import write_shape

from jaxrl.config.loading import build_config
from jaxrl.config.roles import POLICY
from jaxrl.engine.decoding import Burst, Decoded, Reads, Tokens
from jaxrl.engine.footprint import attention_block
from jaxrl.engine.hardware import read_devices
from jaxrl.engine.memory import Budget
from jaxrl.engine.micro_batches import micro_batches
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.requests import Request
from jaxrl.engine.rollout_sizes import RolloutSizes, decoding_copy
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.rollout.engine_sampler import EngineSampler
from jaxrl.rollout.sampler import sample
from jaxrl.trainer.planner import Plan

BYTES, FLOPS, FLOAT32_FLOPS = 2.8e12, 600e12, 50e12  # a second, on one device
LINK_BYTES, LATENCY = 360e9, 10e-6  # of a collective
PROMPTS, GROUP, PROMPT_TOKENS, MEAN, SIGMA, LIMIT = 128, 8, 200, 1500, 0.9, 8192
ROWS = ("prefill", "weights", "attention", "sampling", "collectives", "host", "rollout", "log-probs", "update", "step")
JOBS = {
    "LoRA": "model.lora.rank=16",
    "LoRA, fsdp 8": "model.lora.rank=16 mesh.fsdp=8",
    "Every weight, fsdp 8": "model.lora=null mesh.fsdp=8",
}


class CountingEngine:
    """Stands in for an engine, and adds up the seconds of the slowest device."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.seconds = budget, Counter[str]()
        self._network = budget.footprint.specs.roles[POLICY].network
        self._arch = arch = self._network.arch
        self._layers = arch.layers * sum(map(math.prod, arch.projections.values()))
        self._head, self._fsdp = arch.vocabulary * arch.hidden_size, budget.footprint.fsdp
        self._random = np.random.default_rng(1)

    def start_decoding(self, roles: Sequence[str], sizes: RolloutSizes, _: Any) -> dict[str, int]:
        assert decoding_copy(self.budget, self._network)
        self._sizes = sizes
        return dict.fromkeys(roles, 0)

    def stop_decoding(self) -> None:
        pass

    def prefill(self, _: str, tokens: Tokens, __: Any) -> None:
        tokens = tokens.padded_for_prefill(self._sizes)
        self.seconds["prefill"] += self._matmuls(tokens.ids.shape[1], self._layers) + self._attention(*tokens.reads)

    def decode(self, burst: Burst, _: Any) -> Decoded:
        burst, arch = burst.padded(self._sizes), self._arch
        live = [(burst.remaining > step).sum() for step in range(burst.most_steps[0])]
        steps, slots = sum(count >= burst.fewest_live[0] for count in live), burst.roles.shape[1]
        weights = self._layers + self._head
        self.seconds["weights"] += steps * max(2 * weights / self._fsdp / BYTES, 2 * weights * slots / FLOPS)
        self.seconds["attention"] += steps * sum(map(self._attention, burst.tokens.reads))
        self.seconds["sampling"] += steps * 8 * 4 * slots * arch.vocabulary / BYTES  # eight passes over the logits
        if self._fsdp > 1:  # a layer has two all-reduces of the hidden states, and four all-to-alls around attention
            heads = 2 * (arch.heads + arch.kv_heads) * arch.head_dim
            sent = 2 * slots * (arch.layers * (4 * self._fsdp * arch.hidden_size + heads) + 2 * arch.vocabulary)
            self.seconds["collectives"] += steps * (sent / LINK_BYTES + (6 * arch.layers + 4) * LATENCY)
        shape = (*burst.roles.shape, steps)
        return Decoded(self._random.integers(10_000, size=shape), np.zeros(shape, np.float32))

    def passes(self, batch: Batch) -> None:
        """The reference's pass, and the update. A backward pass costs a forward one, or two if all weights train."""
        arch, block, backward = self._arch, attention_block("gpu"), 1 if self._network.lora else 2
        for part, remat in micro_batches(POLICY, batch, ImageLayout(), self.budget):
            tokens, trees = part.packed.ids.shape[1], map(part.packed.tree.take, range(len(part.packed.ids)))
            blocks = np.split(np.arange(tokens), range(block, tokens, block))
            keys = max(sum(x.keys_of(np, q, None).sum() for q in blocks if x.depths[q[0]] >= 0) for x in trees)
            attention = 4 * block * keys * arch.heads * arch.head_dim * arch.layers / FLOPS
            layers, head = self._matmuls(tokens, self._layers), 2 * tokens * self._head / FLOPS
            self.seconds["log-probs"] += layers + head + attention
            # Attention and a trained head are computed again for the backward pass, and with remat the layers too.
            self.seconds["update"] += (1 + backward + remat) * layers + 2 * backward * head + (4.5 + remat) * attention

    def _matmuls(self, tokens: int, weights: int) -> float:
        return max(2 * weights * tokens / FLOPS, 2 * weights / (LINK_BYTES if self._fsdp > 1 else BYTES))

    def _attention(self, reads: Reads) -> float:
        """Each page is read, written by the gather and read again. Its scores and its sums go through memory too."""
        arch, page, (_, blocks, size) = self._arch, self._sizes.page_size, reads.queries.shape
        chunks, each = (reads.table[:, :, 0, 0] > 0).sum(axis=1).max(), reads.table.shape[2]
        mixed = size * arch.heads * arch.head_dim
        read = 3 * page * 4 * arch.kv_heads * arch.head_dim + 16 * size * arch.heads * page + 18 * mixed
        chunk = (each * read + 16 * blocks * mixed) / BYTES + 2 * blocks * each * mixed / FLOAT32_FLOPS
        return float(arch.layers * chunks * chunk)


def estimate(folder: Path, settings: str) -> dict[str, float]:
    job = {
        "algorithm": {"name": "grpo", "group_size": GROUP, "beta": 0.04},
        "model": {"path": write_shape(folder, "qwen2.5-7b"), "dtype": "bfloat16"},
        "data": {"train": "unread"},
        "rewards": [{"builtin": "length", "tokens": 1}],
        "rollout": {"max_new_tokens": LIMIT},
        "train": {"batch_size": PROMPTS},
        "output_dir": "unused",
    }
    plan = Plan.of(build_config("job", job, settings.split()), read_devices("8xh100"))
    assert plan.estimate().fits
    engine: Any = CountingEngine(plan.estimate().budget)
    random = np.random.default_rng(0)
    prompts = random.integers(10_000, size=(PROMPTS, PROMPT_TOKENS), dtype=np.int32).repeat(GROUP, axis=0)
    lengths = random.lognormal(math.log(MEAN) - SIGMA**2 / 2, SIGMA, len(prompts)).clip(1, LIMIT).astype(int).tolist()
    requests = [Request(POLICY, ids, RandomKey(0, "", 0, n), lengths[n]) for n, ids in enumerate(prompts)]
    started = time.process_time()
    samples = sample(EngineSampler(engine, str), requests)
    engine.seconds["host"] = time.process_time() - started
    rollout = engine.seconds.total()
    sequences = [TokenSequence.of(ids, x.ids) for ids, x in zip(prompts, samples, strict=True)]
    engine.passes(Batch.of(sequences[n : n + GROUP] for n in range(0, len(sequences), GROUP)))
    return {**engine.seconds, "rollout": rollout, "step": engine.seconds.total()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        columns = [estimate(Path(tempfile.mkdtemp(dir=folder)), settings) for settings in JOBS.values()]
    print(f"| Seconds | {' | '.join(JOBS)} |\n{'|---' * (1 + len(JOBS))}|")
    for row in ROWS:
        print(f"| {row.capitalize()} | {' | '.join(f'{column.get(row, 0):.0f}' for column in columns)} |")


if __name__ == "__main__":
    main()
