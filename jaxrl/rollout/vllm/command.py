"""The command that starts a vLLM server for a job."""

import json
import shlex
import sys
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import DTypeLike

from jaxrl.config.roles import POLICY
from jaxrl.data.examples import token_limit
from jaxrl.engine.roles import FLOAT32, role_specs
from jaxrl.engine.rollout_sizes import expected_tokens
from jaxrl.engine.setup import Setup
from jaxrl.formats.huggingface import TIED
from jaxrl.models.model import ModelFiles
from jaxrl.rollout.vllm.served_roles import LORA_RANKS, ServedRoles
from jaxrl.run.checkpoints import DESCRIPTION, MANIFEST, Checkpoint

LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
STRETCHING_ROPES = ("linear", "dynamic")  # by whose factor vLLM multiplies a model's length


def serve_command(setup: Setup, url: str, dtype: DTypeLike | None = None, image_tokens: int = 0) -> str:
    """A shell's command that serves this job at `url`. `dtype` is what the trainer made of `model.dtype`."""
    served, config, address = ServedRoles.of(setup), setup.config, urlsplit(url)
    base = setup.policy.base
    flags: dict[str, object] = {
        "host": address.hostname,
        "port": address.port or (443 if address.scheme == "https" else 80),
        "dtype": config.model.dtype if dtype is None else np.dtype(dtype).name,
        "max-model-len": context_length(setup, image_tokens),
        "generation-config": "vllm",
        "logprobs-mode": "processed_logprobs",
    }
    if base.is_untied:
        flags["hf-overrides"] = json.dumps({TIED: False})
    if not served.are_whole:
        flags["max-lora-rank"] = next(rank for rank in LORA_RANKS if rank >= max(served.ranks.values()))
        flags["max-loras"] = config.rollout.max_staleness + 1 + len(served.ranks)
    words = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
    # On a GPU that cache takes all the free memory, and a reload needs room for a few copies of the largest layer.
    words += ["--no-enable-extensible-kv-cache" if served.are_whole else "--enable-lora"]
    words += ["--enable-scale-out", "--trust-request-mm-kwargs"] * bool(base.vision)  # for the routes of images
    variable = "VLLM_SERVER_DEV_MODE" if served.are_whole else "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    return f"{variable}=1 {shlex.join(['vllm', 'serve', *_model_arguments(base), *words])}"


def dtype_advice(setup: Setup, dtype: DTypeLike) -> str:
    """What to change in the command for a GPU, as words to follow "Start it"."""
    is_refused = np.dtype(dtype) == FLOAT32 and not ServedRoles.of(setup).are_whole
    return " (on a GPU with --dtype bfloat16, since LoRA's kernels there take no float32)" * is_refused


def context_length(setup: Setup, image_tokens: int = 0) -> int:
    """The most tokens that a request can reach, as far as the model allows.

    `image_tokens` are the most that a prompt is known to have. They may be more than the config expects.
    """
    config, network, key = setup.config, role_specs(setup, FLOAT32).roles[POLICY].network, "max_prompt_tokens"
    prompt = max(expected_tokens(config, key, network), token_limit(config.data, key, image_tokens))
    completion = max(config.rollout.max_new_tokens, config.held_out_rollout.max_new_tokens)
    return min(prompt + completion, model_length(setup.policy.base))


def model_length(base: ModelFiles) -> int:
    """The longest --max-model-len that vLLM accepts for a model."""
    text = base.config.get("text_config") or base.config
    lengths = (text[key] for key in LENGTH_KEYS if text.get(key))
    length = text.get("model_max_length") or min(lengths, default=sys.maxsize)  # Command-R's goes first
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    is_stretched = rope.get("rope_type", rope.get("type")) in STRETCHING_ROPES
    return int(length * rope["factor"]) if is_stretched and "gemma3" not in base.config["model_type"] else length


def _model_arguments(base: ModelFiles) -> list[str]:
    """What names the model that the server starts from. It cannot read a checkpoint, so it gets that run's start."""
    name, revision, description = base.name, base.revision, base.folder
    while description.name == DESCRIPTION and (description.parent / MANIFEST).is_file():
        start = Checkpoint(description.parent).job.config.model
        name, revision, description = start.path, start.revision, Path(start.path, DESCRIPTION)
    return [name, *(["--revision", revision] if revision else [])]
