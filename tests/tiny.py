"""Tiny models and jobs, written without torch, and the helpers that tests share."""

import json
import os
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import yaml
from packaging.version import Version
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from jaxrl import load_config
from jaxrl.api import run_on_backend
from jaxrl.config.roles import POLICY
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.examples import Example
from jaxrl.data.sources.row import Row
from jaxrl.engine.objective import Objective
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.requests import Request
from jaxrl.engine.sequences import Batch, PromptImages, TokenSequence
from jaxrl.formats.peft import Adapter, write_adapter
from jaxrl.rewards.base import Completion
from jaxrl.rollout import sampler
from jaxrl.rollout.engine_sampler import EngineSampler
from jaxrl.run.folder import RunFolder
from jaxrl.trainer.job import prepare

CONTROLS = ("<unk>", "<end>", "<user>", "<assistant>")
EOS = CONTROLS.index("<end>")
WORDS = tuple("abcdefghijkl")
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PROMPTS = ["a", "b c d", "e f", "g h i j k l a b", "c", "d d d d", "l k", "a b c", "f", "j i h g f", "k a", "b b"]
# Every algorithm finds what it needs in these: SFT takes the chosen answer, and the online ones the prompt alone.
PAIRS = [
    {"prompt": prompt, "chosen": " ".join(["a"] * (1 + n % 3)), "rejected": " ".join(WORDS[n % 9 + 1 :][: 1 + n % 4])}
    for n, prompt in enumerate(PROMPTS)
]
OFFLINE = ("sft", "reward", "dpo")
PREFERENCES = ("kto", "orpo", "simpo")  # offline too
ONE_DEVICE = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}  # for a child process
ENGINES = {"jax": "jaxrl.jax_backend.engine:JaxEngine", "torch": "npu_backend.engine:TorchEngine"}
ROUNDING = 2e-6  # of a metric that is a difference of log-probs
REWARDS = """
def count_a(completions):
    return [text.split().count("a") for text in completions]
"""


def long(*values):
    """A further case of a slow test, which `make test` leaves to `make test-long`."""
    return pytest.param(*values, marks=pytest.mark.long)


def needs(package, release, cause):
    """Skips a test in `make test-oldest`, where its oracle or its set-up lacks something. `cause` says what."""
    is_older = any(Version(found.version) < Version(release) for found in metadata.distributions(name=package))
    return pytest.mark.skipif(is_older, reason=f"before {release}, {package} {cause}")


PEFT_ON_EXPERTS = needs("peft", "0.20", "fails to adapt the experts of transformers 5.8")


def save_tokenizer(folder, words=WORDS, template=TEMPLATE, controls=CONTROLS):
    vocabulary = {token: number for number, token in enumerate(controls + words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=controls[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(controls))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "pad_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return len(vocabulary)


def projection_shapes(config):
    width, mlp = config["hidden_size"], config["intermediate_size"]
    kv = width // config["num_attention_heads"] * config["num_key_value_heads"]
    attention = {"q": (width, width), "k": (kv, width), "v": (kv, width), "o": (width, width)}
    feed_forward = {"gate": (mlp, width), "up": (mlp, width), "down": (width, mlp)}
    return {
        f"model.layers.{layer}.{block}.{name}_proj": shape
        for layer in range(config["num_hidden_layers"])
        for block, shapes in (("self_attn", attention), ("mlp", feed_forward))
        for name, shape in shapes.items()
    }


def save_model(folder, words=WORDS, template=TEMPLATE, controls=CONTROLS, seed=0, **changes):
    """Random weights, norms and biases, large enough that each of them matters."""
    folder.mkdir(exist_ok=True)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": save_tokenizer(folder, words, template, controls),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "eos_token_id": controls.index("<end>"),
        "tie_word_embeddings": False,
    } | changes
    random, width = np.random.default_rng(seed), config["hidden_size"]
    is_classifier = config["architectures"][0].endswith("Classification")
    tensors = {"model.embed_tokens.weight": random.normal(size=(config["vocab_size"], width))}
    head = ("score.weight", 1) if is_classifier else ("lm_head.weight", config["vocab_size"])
    tensors[head[0]] = random.normal(size=(head[1], width)) * 0.7 * width**-0.5
    if config["tie_word_embeddings"]:
        tensors["model.embed_tokens.weight"] = tensors.pop("lm_head.weight")
    for name, shape in projection_shapes(config).items():
        tensors[f"{name}.weight"] = random.normal(size=shape) * shape[1] ** -0.5
        if config["model_type"] == "qwen2" and name[-6] in "qkv":
            tensors[f"{name}.bias"] = random.normal(size=shape[0]) * 0.3
    layers = range(config["num_hidden_layers"])
    norms = [f"model.layers.{layer}.{name}_layernorm" for layer in layers for name in ("input", "post_attention")]
    tensors |= {f"{name}.weight": random.uniform(0.7, 1.3, width) for name in [*norms, "model.norm"]}
    save_file({name: x.astype(np.float32) for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_adapter(folder, base, rank=4):
    """With B away from zero, so that A has a gradient too."""
    random, tensors = np.random.default_rng(2), {}
    for name, (outputs, inputs) in projection_shapes(json.loads((base / "config.json").read_text())).items():
        tensors[f"{name}.lora_A.weight"] = random.normal(0, 0.1, (rank, inputs)).astype(np.float32)
        tensors[f"{name}.lora_B.weight"] = random.normal(0, 0.1, (outputs, rank)).astype(np.float32)
    folder.mkdir()
    write_adapter(folder, Adapter(rank, 2 * rank, tensors), str(base), None, {})
    return folder


def save_job(folder, model, backend="jax"):
    write_rows(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    (folder / "rewards.py").write_text(REWARDS)
    job = {
        "backend": backend,
        "device": os.environ["JAXRL_TEST_DEVICE"],
        "model": {"path": str(model), "dtype": "float32", "lora": {"rank": 4, "alpha": 8}},
        "data": {"train": "prompts.jsonl"},
        "rewards": [{"function": "rewards.py:count_a"}],
        "rollout": {"max_new_tokens": 8},
        "train": {"steps": 2, "batch_size": 8, "learning_rate": 1e-2, "rehearse": False},
        "output_dir": str(folder / "run"),
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


@dataclass
class Configure:
    path: Path

    def __call__(self, *overrides):
        return load_config(self.path, overrides)

    def using(self, algorithm):
        """The overrides for an algorithm, given by its name or as YAML."""
        algorithm = algorithm if algorithm.startswith("{") else f"{{name: {algorithm}}}"
        settings = [f"algorithm={algorithm}"]
        if (name := yaml.safe_load(algorithm).get("name")) == "distill":
            settings.append(f"algorithm.teacher={save_model(self.path.parent / 'teacher', seed=6)}")
        if name in (*OFFLINE, *PREFERENCES):
            settings += [
                "rewards=[]",
                "rollout={}",
                f"data.train={write_rows(self.path.parent / 'pairs.jsonl', PAIRS)}",
            ]
        return settings

    def job(self, *overrides):
        return loaded_job(self(*overrides))


def loaded_job(config, step=None):
    """With a `step`, as the run in its output_dir saved it."""
    job = run_on_backend(config, prepare)
    job.engine.load()
    if step:
        RunFolder(config.output_dir).checkpoint(step).restore(job.engine)
    return job


def completion(row, text, number=1):
    return Completion(Example(Row("rows.jsonl", number, row), read_dialogue(row), np.array([4])), [number, 0], text)


def random_prompts(count=6, vocabulary=16):
    """Uneven ones, with a common start."""
    random = np.random.default_rng(3)
    return [np.r_[2, 5, random.integers(vocabulary, size=random.integers(9))].astype(np.int32) for _ in range(count)]


def random_batch(prompts=6, samples=2, tokens=8, vocabulary=16, coupled=False):
    """Uneven completions with EOS ids anywhere: masks must come from lengths."""
    random = np.random.default_rng(4)
    lengths = random.integers(1, tokens + 1, (prompts, samples))
    lengths[0, 0], lengths[-1, -1] = 1, tokens
    completions = [[random.integers(vocabulary, size=length) for length in group] for group in lengths]
    return batch_of(random_prompts(prompts, vocabulary), completions, coupled=coupled)


def batch_of(prompts, completions, images=None, coupled=False):
    """`completions` has a list of them for each prompt."""
    rows = zip(prompts, completions, images or [PromptImages()] * len(prompts), strict=True)
    return Batch.of(([TokenSequence.of(prompt, ids, seen) for ids in group] for prompt, group, seen in rows), coupled)


def completions_of(batch):
    return [sequence.ids[sequence.loss_mask].tolist() for sequence in batch]


def by_sequence(batch, per_token):
    return np.split(per_token, batch.loss_offsets[1:-1])


def requests(prompts, max_tokens=8, stop_ids=(), role=POLICY, images=None):
    rows = enumerate(zip(prompts, images or [PromptImages()] * len(prompts), strict=True))
    return [
        Request(role, ids, RandomKey(0, "test", 1, row), max_tokens, tuple(stop_ids), seen) for row, (ids, seen) in rows
    ]


def sample(engine, requests):
    return sampler.sample(EngineSampler(engine, lambda ids: " ".join((CONTROLS + WORDS)[n] for n in ids)), requests)


def assert_same_samples(found, expected):
    assert [(x.ids.tolist(), x.stop_reason) for x in found] == [(x.ids.tolist(), x.stop_reason) for x in expected]
    np.testing.assert_allclose(*(np.concatenate([x.logprobs for x in side]) for side in (found, expected)), atol=1e-5)


def cross_entropy(xp, out, targets, segments):
    return -xp.sum(targets["counts"] * segments.sum(out.logprobs)), {}


def likelihood(batch, counts=1):
    """The objective that fits the policy to the batch's completions."""
    return Objective(batch, cross_entropy, per_sequence={"counts": np.full(len(batch), counts, np.float32)})


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_tensors(found, expected, tolerance):
    """To within `tolerance` of each tensor's largest value."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, rtol=0, atol=tolerance * np.abs(tensor).max(), err_msg=name)


def metrics_of(run):
    """Without those that depend on the machine or on how a rollout was scheduled."""
    rows = read_rows(run / "metrics.jsonl")
    return [{name: row[name] for name in row if "second" not in name and "rollout/" not in name} for row in rows]


def assert_same_run(found, expected, tolerance=1e-4):
    """The same sampled text, and each metric to within `tolerance` of the largest value that it takes in the run.

    A signed mean such as the loss may pass through zero, so a single step's value gives no scale for its rounding.
    """
    for name in ("samples.jsonl", "eval_samples.jsonl"):
        ours, theirs = ([row.get("completion") for row in read_rows(run / name)] for run in (found, expected))
        assert ours == theirs
    ours, theirs, worst = metrics_of(found), metrics_of(expected), 0
    assert [row.keys() for row in ours] == [row.keys() for row in theirs]
    for name in {name for row in theirs for name in row}:
        one, other = (np.array([row[name] for row in rows if name in row], float) for rows in (ours, theirs))
        limit = min(tolerance * np.abs(other).max() + ROUNDING, 1e-3)
        np.testing.assert_allclose(one, other, rtol=0, atol=limit, err_msg=name)
        worst = max(worst, np.abs(one - other).max())
    print(f"largest difference in a metric: {worst:.1e}")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outcome(run):
    """All that must be the same, bit for bit, in a run that was disturbed."""
    files = [*run.glob("*samples.jsonl"), *run.glob("final/*.safetensors")]
    return metrics_of(run), {file.name: file.read_bytes() for file in files}
