"""The JAX engine's mixture of experts alone: each way of cutting its choices into blocks, and the work that it does."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl.formats.peft import Lora
from jaxrl.jax_backend.mesh import build_mesh
from jaxrl.jax_backend.modules import grouped
from jaxrl.jax_backend.modules.experts import MixtureOfExperts, in_stack
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture
from jaxrl.models.experts import Experts
from tests import tiny

HIDDEN, SIZE, RANK = 32, 24, 2


def layer_of(count, lora=None, devices=1):
    """The layer as a function of its weights and inputs, and random weights."""
    arch = Architecture(8, HIDDEN, 8, 1, 1, 1, 8, experts=Experts(frozenset({0}), count, 2, SIZE, normalises=True))
    structure, state = nnx.split(MixtureOfExperts(arch, lora, None))
    shape = {"data": 1, "fsdp": devices, "sequence": 1, "tensor": 1}
    layout = Layout(build_mesh(shape, jax.devices()[:devices]), "packed")

    def layer(weights, x):
        values = {tuple(name.split(".")): nnx.Param(weight) for name, weight in weights.items()}
        return nnx.merge(structure, nnx.from_flat_state(values))(x, layout, None)

    return layer, {".".join(path): normal(*x.get_value().shape) / 4 for path, x in nnx.to_flat_state(state)}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def dense(weights, x):
    def matrices(name):
        weight, a, b = (weights[f"experts.{name}_proj.{part}weight"] for part in ("", "lora_A.", "lora_B."))
        return weight + 3 * b @ a

    scores = jnp.exp(x @ weights["gate.weight"].T)
    scores = jnp.where(scores >= jnp.sort(scores)[:, -2:-1], scores, 0)
    gate, up = jnp.split(jnp.einsum("td,efd->tef", x, matrices("gate_up")), 2, axis=-1)
    return jnp.einsum("te,tef,edf->td", scores / scores.sum(-1)[:, None], jax.nn.silu(gate) * up, matrices("down"))


@pytest.mark.parametrize(  # 3 devices do not divide the experts, so each holds all
    ("platform", "devices"), [("cpu", 1), tiny.long("cpu", 3), tiny.long("gpu", 2), tiny.long("tpu", 4)]
)
def test_no_token_is_dropped_however_uneven_the_choices(monkeypatch, platform, devices):
    monkeypatch.setitem(grouped.TUNINGS, ("cpu", False), grouped.TUNINGS[platform, False])
    layer, weights = layer_of(8, Lora(RANK, 3 * RANK, ("experts.gate_up_proj", "experts.down_proj")), devices)
    x, dy = normal(2, 156, HIDDEN)
    x[:, 0], weights["gate.weight"][:, 0] = 3, [3, 0.5, 0, 0, 0, 0, 0, -9]  # all choose the first, and none the last

    def observe(function, weights, x, dy):
        y, pull_back = jax.vjp(function, weights, x)
        gradients, dx = pull_back(dy)
        return gradients | {"y": y, "dx": dx}

    found, expected = (jax.jit(observe, static_argnums=0)(function, weights, x, dy) for function in (layer, dense))
    tiny.assert_same_tensors(found, expected, 2e-5)


@pytest.mark.long
def test_a_token_gets_the_same_bits_in_any_company():
    layer, weights = layer_of(8)
    x, others, layer = normal(64, HIDDEN), normal(65, HIDDEN)[2:], jax.jit(layer)
    np.testing.assert_array_equal(layer(weights, x)[0], layer(weights, np.r_[others, x[:1]])[-1])


def matmul_flops(jaxpr, trips):
    """Every loop's body counts `trips` times, without the results that nothing reads."""
    total = 0
    for equation in dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0].eqns:
        assert equation.primitive.name != "ragged_dot_general"
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            total += 2 * equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[n] for n in contracted)
        for inner in filter(lambda x: hasattr(x, "eqns"), equation.params.values()):
            repeats = trips if equation.primitive.name == "while" else equation.params.get("length", 1)
            total += repeats * matmul_flops(getattr(inner, "jaxpr", inner), trips)
    return total


@pytest.mark.parametrize("is_trained", [False, tiny.long(True)], ids=["frozen", "trained"])
def test_the_work_follows_the_active_experts(monkeypatch, is_trained):
    (layer, weights), x, trips, loop = layer_of(32), normal(1024, HIDDEN), [], jax.lax.fori_loop
    router = {"gate.weight": weights.pop("gate.weight")}
    frozen = router | ({} if is_trained else {name: in_stack(jnp.array(w[None]), 0) for name, w in weights.items()})

    def counting(start, stop, *rest):
        jax.debug.callback(trips.append, stop - start)
        return loop(start, stop, *rest)

    def forward(weights, x):
        return layer(weights | frozen, x).sum()

    with monkeypatch.context() as patch:
        patch.setattr(jax.lax, "fori_loop", counting)
        jax.block_until_ready(jax.jit(forward)(weights, x))
    own = len(x) * 2 * (2 * 3 * HIDDEN * SIZE)
    for function, passes in ((forward, 1), (jax.value_and_grad(forward, (0, 1)), 2 + is_trained)):
        ratio = matmul_flops(jax.make_jaxpr(function)(weights, x).jaxpr, int(*trips)) / (passes * own)
        print(f"{ratio:.2f} times the active experts' own, with the router's")
        assert 1 < ratio < 2
