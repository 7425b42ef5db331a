"""The compiled programs of a job: how many there are, and what they cost."""

import jax
import numpy as np
import pytest

from jaxrl.jax_backend import generation
from jaxrl.trainer.step import take_step
from tests import tiny


@pytest.mark.slow
@pytest.mark.parametrize("steps", [30, tiny.long(1000)])
def test_after_five_steps_of_mixed_lengths_at_most_two_programs_are_compiled(configure, tmp_path, steps):
    random, compiled, lengths = np.random.default_rng(0), [], set()
    prompts = [" ".join(random.choice(tiny.WORDS, int(n))) for n in random.lognormal(3, 1, 500).clip(1, 400)]
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    settings = ["algorithm={name: grpo, group_size: 8, beta: 0.04}", "train.batch_size=4", "train.learning_rate=1e-5"]
    job = configure.job(*settings, "rollout.max_new_tokens=512", f"train.steps={5 + steps}")

    def note(event, _, **about):
        if event.endswith("backend_compile_duration"):
            compiled.append((step, about.get("fun_name")))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for step in range(1, 6 + steps):
            lengths.add(take_step(job, step).metrics["tokens"])
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    later = [program for program in compiled if program[0] > 5]
    print(f"{len(compiled)} programs, and after step 5: {later}")
    assert len(lengths) > 25 and len(compiled) > 5 and len(later) <= 2


@pytest.mark.parametrize("copy_share", [0.5, 0], ids=["unrolled", "scanned"])
def test_a_step_neither_copies_the_cache_nor_grows_with_the_limit(configure, monkeypatch, copy_share):
    def costs(limit):
        """The cache's bytes, the scratch bytes and the bytes accessed, each of the prefill and of a burst."""
        found = []

        def call(program):
            return lambda *inputs: found.append(program.lower(*inputs).compile()) or program(*inputs)

        job = configure.job("algorithm.name=xpo", f"rollout.max_new_tokens={limit}")
        with monkeypatch.context() as patch:
            patch.setattr("jaxrl.engine.rollout_sizes.COPY_SHARE", copy_share)
            patch.setattr(generation, "prefill", call(generation.prefill))
            patch.setattr(generation, "decode", call(generation.decode))
            tiny.sample(job.engine, tiny.requests(tiny.random_prompts(1)))
        analyses = [(program.memory_analysis(), program.cost_analysis()) for program in found]
        return np.array([(x.alias_size_in_bytes, x.temp_size_in_bytes, y["bytes accessed"]) for x, y in analyses]).T

    short = costs(128)
    np.testing.assert_array_equal(costs(4096), short)
    # This limit needs a larger cache. XLA counts a write in place as an access to all of it, so scratch is the measure.
    cache, scratch, _ = costs(2**17)
    assert len(cache) == 2 and (cache > 10 * short[0]).all() and (scratch <= 1.02 * short[1]).all()
