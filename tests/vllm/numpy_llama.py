"""A Llama or Qwen2 in plain NumPy, which shares no code with either engine."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file


def read_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    if not files:
        raise FileNotFoundError(f"Cannot find any model weights with `{folder}`")
    return {name: x.astype(np.float32) for file in files for name, x in load_file(file).items()}


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@dataclass(frozen=True, eq=False)
class Llama:
    config: dict
    tensors: dict

    @classmethod
    def read(cls, folder):
        return cls(json.loads((Path(folder) / "config.json").read_text()), read_tensors(folder))

    def reloaded(self, folder):
        """With the tensors of another folder. Like vLLM, it keeps its config."""
        return Llama(self.config, self.tensors | read_tensors(folder))

    def adapted(self, folder):
        """With a PEFT folder merged in."""
        settings = json.loads((Path(folder) / "adapter_config.json").read_text())
        adapter = {name.removeprefix("base_model.model."): x for name, x in read_tensors(folder).items()}
        tensors = dict(self.tensors)
        for module in {name.partition(".lora_")[0] for name in adapter}:
            a, b = (adapter[f"{module}.lora_{side}.weight"] for side in "AB")
            alpha = settings.get("alpha_pattern", {}).get(module, settings["lora_alpha"])
            scale = alpha / len(a) ** (0.5 if settings.get("use_rslora") else 1)
            tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + scale * b @ a
        return Llama(self.config, tensors)

    def logits(self, ids):
        """From ids [batch, length] to logits [batch, length, vocabulary]."""
        x = self.tensors["model.embed_tokens.weight"][ids]
        for layer in (f"model.layers.{n}" for n in range(self.config["num_hidden_layers"])):
            x = x + self._attend(f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x))
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._project(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
            x = x + self._project(f"{layer}.mlp.down_proj", gate * (1 + np.tanh(gate / 2)) / 2 * up)
        head = "model.embed_tokens" if self.config.get("tie_word_embeddings") else "lm_head"
        return self._project(head, self._norm("model.norm", x))

    def logprobs(self, prompt, completion, temperature=1.0):
        logits = self.logits(np.array([[*prompt, *completion]]))[0, len(prompt) - 1 : -1]
        return log_softmax(logits / temperature)[np.arange(len(completion)), completion]

    def _project(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def _norm(self, name, x):
        mean_square = np.square(x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + self.config.get("rms_norm_eps", 1e-6)) * self.tensors[f"{name}.weight"]

    def _attend(self, name, x):
        (batch, length, _), heads = x.shape, self.config["num_attention_heads"]
        size = self.config.get("head_dim") or self.config["hidden_size"] // heads
        q, k, v = (self._project(f"{name}.{n}_proj", x).reshape(batch, length, -1, size).swapaxes(1, 2) for n in "qkv")
        k, v = (np.repeat(each, heads // each.shape[1], axis=1) for each in (k, v))
        scores = self._rotate(q) @ self._rotate(k).swapaxes(2, 3) * size**-0.5
        shares = np.exp(log_softmax(np.where(np.tri(length, dtype=bool), scores, -np.inf)))
        return self._project(f"{name}.o_proj", (shares @ v).swapaxes(1, 2).reshape(batch, length, -1))

    def _rotate(self, x):
        length, size = x.shape[-2:]
        theta = (self.config.get("rope_parameters") or self.config).get("rope_theta", 10_000.0)
        angles = np.outer(np.arange(length), theta ** (-np.arange(0, size, 2) / size)).astype(np.float32)
        (first, second), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
