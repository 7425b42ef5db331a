"""Jobs whose roles are written for a server, from each kind of start."""

import json
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from jaxrl.formats.peft import Adapter, write_adapter
from jaxrl.rollout.vllm.command import serve_command
from jaxrl.rollout.vllm.served_roles import ServedRoles
from jaxrl.trainer.models import find_models
from tests import tiny

URL = "http://127.0.0.1:8000"  # nothing is sent to it
XPO = "algorithm={name: xpo}"  # which samples the reference too
WIDE = {"hidden_size": 64}  # enough to be quantised


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def save_uneven_adapter(folder, base):
    """Its modules differ in rank and in scale, and one is missing."""
    tensors = load_file(tiny.save_adapter(folder, base) / "adapter_model.safetensors")
    tensors = {name.removeprefix("base_model.model."): x for name, x in tensors.items() if "1.mlp.up" not in name}
    a, b = (f"model.layers.0.self_attn.q_proj.lora_{side}.weight" for side in "AB")
    tensors |= {a: tensors[a][:2], b: tensors[b][:, :2]}
    write_adapter(folder, Adapter(4, 8, tensors, (("model.layers.1.self_attn.v_proj", 5.0),)), str(base), None, {})
    return edit_config(folder, "adapter_config.json", exclude_modules=["layers.1.mlp.up_proj"])


@dataclass
class ServedJob:
    """A job with a server, and an engine that has the same job without one."""

    configure: tiny.Configure
    overrides: list[str]

    @cached_property
    def setup(self):
        return find_models(self.configure(*self.overrides, f"rollout.server={URL}"))

    @cached_property
    def served(self):
        return ServedRoles.of(self.setup)

    @cached_property
    def engine(self):
        """After an update that moves the policy far."""
        engine = self.configure.job(*self.overrides).engine
        engine.update(tiny.likelihood(tiny.random_batch(vocabulary=4)), 0.02)
        return engine

    @property
    def command(self):
        """The variables, the model and the flags."""
        variable, _, _, model, *flags = shlex.split(serve_command(self.setup, URL, np.float32))
        return dict([variable.split("=")]), Path(model), flags

    def written(self, role, parent):
        self.served.write(self.engine, role, parent / role)
        return parent / role
