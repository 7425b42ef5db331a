"""Ids that a model embeds and its tokenizer lacks have probability zero."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.trainer.models import find_models


@pytest.fixture(scope="module")
def padded(llama, tmp_path_factory):
    """The tiny model with 16 more rows, which would take nearly all the probability."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("padded") / "model")
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.concatenate([tensors[name], 20 * tensors[name]])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 32}))
    return folder


def assert_as_without_padding(configure, padded, *settings):
    outcomes = []
    for model in ([f"model.path={padded}"], []):
        job = configure.job(*model, *settings)
        rollout = job.worker.roll_out(job.examples(1), [POLICY, REFERENCE], job.clock(1))
        policy, reference = (job.engine.forward(role, rollout.batch) for role in (POLICY, REFERENCE))
        outcomes.append([rollout.batch.ids, rollout.sampler_logprobs, *policy[:2], reference.logprobs])
    for found, expected in zip(*outcomes, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_padded_model_samples_and_scores_as_the_model_without_its_padding(configure, backend, padded):
    assert_as_without_padding(configure, padded, "algorithm.name=xpo")


@pytest.mark.slow
@pytest.mark.long
def test_so_it_does_with_a_sharded_vocabulary(configure, padded, use_devices):
    use_devices(4)
    assert_as_without_padding(configure, padded, "mesh={tensor: 4}", "rollout={top_p: 0.9, max_new_tokens: 8}")


def test_a_hole_in_the_tokenizers_ids_is_unused_too_and_sft_bans_nothing(configure, padded):
    ids = [*range(10), 11, 20]
    online, offline = (
        find_models(configure(f"model.path={padded}", *configure.using(name))).within_vocabulary(ids)
        for name in ("grpo", "sft")
    )
    arch = replace(online.policy.base.architecture, unused_ids=online.unused_ids)
    assert arch.banned_ids == [range(10, 11), range(12, 20), range(21, 32)] and not offline.unused_ids
