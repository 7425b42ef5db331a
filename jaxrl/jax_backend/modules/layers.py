"""The modules that hold weights. They declare shapes and logical axes; values are bound later."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from numpy.typing import NDArray

from jaxrl.formats.names import target_of
from jaxrl.formats.peft import Lora
from jaxrl.formats.quantised import expand, pieces_of
from jaxrl.formats.tensors import Shape
from jaxrl.jax_backend.sharding import Layout

Axis = tuple[str | None, int]  # its logical name and its size

FLOAT32 = jnp.dtype("float32")
PROJECTED = "projected"  # the activations that cost a matmul to recompute

barrier = jax.lax.optimization_barrier
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


def precision_of(operand: Array) -> jax.lax.Precision | None:
    """Keeps a matmul of float32 operands exact, which GPUs and TPUs would otherwise round.

    A bfloat16 run keeps the faster default, in its gradients too.
    """
    return jax.lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def einsum(spec: str, a: Array, b: Array, dtype: jnp.dtype | None = None) -> Array:
    return jnp.einsum(spec, a, b, precision=precision_of(a), preferred_element_type=dtype)


def capped(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x


def rope_table(angles: Array, scale: float = 1) -> Array:
    """The cosines and the sines of `angles` [..., pairs of channels], along a new first axis.

    Without the barrier, XLA would compute them again for every head of every layer.
    """
    return barrier(scale * jnp.stack([jnp.cos(angles), jnp.sin(angles)]))


def rotate(x: Array, table: Array, interleaved: bool = False) -> Array:
    """RoPE on [..., heads, head_dim], with a `rope_table`."""
    cos, sin = table[..., None, :]
    turned, rest = jnp.split(x, [2 * table.shape[-1]], axis=-1)
    # Attention is the same for any order of the channels, so interleaved ones are not put back.
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else jnp.split(turned, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)


def declare(*axes: Axis, dtype: Any = jnp.float32) -> nnx.Param[jax.ShapeDtypeStruct]:
    """A weight, from the logical name and the size of each axis."""
    names, shape = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype), axes=names)


class Group(nnx.Module):
    """Modules and weights under the paths that a checkpoint gives them. A path with dots makes nested groups."""

    def __init__(self, members: Mapping[str, object]) -> None:
        for name in dict.fromkeys(path.partition(".")[0] for path in members):
            below = {path.partition(".")[2]: x for path, x in members.items() if path.startswith(f"{name}.")}
            setattr(self, name, Group(below) if below else members[name])

    def __getitem__(self, path: str) -> Any:
        return attrgetter(path)(self)


class Quantised(Group):
    """A quantised weight. Its pieces are gathered as they are, and expanded at each use, backward pass included."""

    def __init__(self, kind: str, shape: tuple[int, ...], axes: tuple[str | None, ...]) -> None:
        pieces = pieces_of(kind, shape)
        named = {name: tuple(None if n is None else axes[n] for n in piece.follows) for name, piece in pieces.items()}
        for name, piece in pieces.items():
            setattr(self, name, declare(*zip(named[name], piece.shape, strict=True), dtype=piece.dtype))
        self.axes = tuple(named.items())

    def expanded(self, layout: Layout, dtype: jnp.dtype) -> Array:
        return dequantised({name: layout.constrain(self[name][...], axes) for name, axes in self.axes}, layout, dtype)


def dequantised(pieces: Mapping[str, Array], layout: Layout, dtype: jnp.dtype) -> Array:
    return expand(jnp, pieces, _select_by_bits if layout.platform == "tpu" else _look_up, dtype)


def _look_up(levels: NDArray[Any], codes: Array) -> Array:
    return jnp.asarray(levels).at[codes].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _select_by_bits(levels: NDArray[Any], codes: Array) -> Array:
    """`levels[codes]` as selects, which a TPU fuses where it would not fuse a gather. A CPU would store each one."""
    if len(levels) == 1:
        return levels[0]
    half = len(levels) // 2
    return jnp.where(codes & half, _select_by_bits(levels[half:], codes), _select_by_bits(levels[:half], codes))


class Matrix(nnx.Module):
    """A weight of [outputs, inputs], as in Hugging Face files."""

    def __init__(self, outputs: Axis, inputs: Axis, quantization: str | None = None) -> None:
        self.axes, shape = (outputs[0], inputs[0]), (outputs[1], inputs[1])
        self.weight: Any = Quantised(quantization, shape, self.axes) if quantization else declare(outputs, inputs)

    def placed(self, layout: Layout, dtype: jnp.dtype) -> Array:
        """The weight as a matmul wants it. Under FSDP this is where it is gathered."""
        is_quantised = isinstance(self.weight, Quantised)
        weight = self.weight.expanded(layout, dtype) if is_quantised else self.weight[...].astype(dtype)
        return layout.constrain(weight, self.axes)

    def __call__(self, x: Array, layout: Layout) -> Array:
        return layout.constrain_tokens(project(x, self.placed(layout, x.dtype), layout), self.axes[0])


def project(x: Array, weight: Array, layout: Layout, dtype: jnp.dtype | None = None) -> Array:
    if layout.decoding and layout.platform == "cpu":
        # For a few rows, XLA's CPU kernel is about twice as fast with the weight on the left.
        # The barriers keep the compiler from folding the transposes back in.
        return barrier(einsum("oi,ib->ob", weight, barrier(x.T), dtype)).T
    if layout.platform == "cpu" and dtype is None and weight.shape[1] < weight.shape[0]:
        return _widen(x, weight)
    return einsum("...i,oi->...o", x, weight, dtype)


@jax.custom_gradient  # type: ignore[untyped-decorator]
def _widen(x: Array, weight: Array) -> tuple[Array, Callable[[Array], tuple[Array, Array]]]:
    """x @ weight.T, whose weight gradient transposes the narrow input. XLA's CPU code would transpose the wide output.

    For LoRA's B matrices, that copy alone takes a third of an update.
    """

    def backward(dy: Array) -> tuple[Array, Array]:
        d_weight = barrier(einsum("...i,...o->io", x, dy)).T
        return einsum("...o,oi->...i", dy, weight), d_weight

    return einsum("...i,oi->...o", x, weight), backward


class Linear(Matrix):
    """The linear layer at `path`. A block's first ones are split over their outputs, and its last over its inputs."""

    def __init__(self, path: str, shape: Shape, bias: bool, lora: Lora | None, quantization: str | None = None) -> None:
        inner = "mlp" if "mlp" in path else "heads"
        is_last = path.endswith((".o_proj", ".out_proj", ".proj", ".down_proj", "fc2", ".2", ".linear"))
        outputs, inputs = zip(("embed", inner) if is_last else (inner, "embed"), shape, strict=True)
        super().__init__(outputs, inputs, quantization)
        self.bias = declare(outputs) if bias else None
        self.lora_scale = lora.alpha / lora.rank if lora and target_of(path) in lora.targets else None
        if lora and self.lora_scale is not None:
            # FSDP splits `embed`; the matrix that has no such axis is split along its rank.
            self.lora_A = Matrix((None if inputs[0] == "embed" else "rank", lora.rank), inputs)
            self.lora_B = Matrix(outputs, (None if outputs[0] == "embed" else "rank", lora.rank))

    def __call__(self, x: Array, layout: Layout, gates: Array | None = None) -> Array:
        """`gates` [tokens, rank] mark the part of the adapter that each token uses, where roles share a batch."""
        y = super().__call__(x, layout)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        if self.lora_scale is not None:
            low_rank = layout.constrain_tokens(self.lora_A(x, layout) * self.lora_scale, self.lora_B.axes[1])
            y += self.lora_B(checkpoint_name(low_rank if gates is None else low_rank * gates, PROJECTED), layout)
        return checkpoint_name(y, PROJECTED)


class RmsNorm(nnx.Module):
    def __init__(self, size: int, eps: float, offset: float = 0, axis: str | None = "embed") -> None:
        self.weight = declare((axis, size))
        self.eps, self.offset, self.axis = eps, offset, axis

    def __call__(self, x: Array, layout: Layout) -> Array:
        exact, weight = x.astype(jnp.float32), layout.constrain(self.weight[...].astype(x.dtype), (self.axis,))
        normed = exact * jax.lax.rsqrt(jnp.mean(exact**2, axis=-1, keepdims=True) + self.eps)
        if self.offset:  # in bfloat16, the sum would lose most of the weight
            return (normed * (self.offset + weight.astype(jnp.float32))).astype(x.dtype)
        return normed.astype(x.dtype) * weight


class ScoreHead(nnx.Module):
    """A float32 number per token: a critic's value, or a reward model's score."""

    def __init__(self, hidden_size: int, bias: bool) -> None:
        self.weight = declare((None, 1), ("embed", hidden_size))
        self.bias = declare((None, 1)) if bias else None

    def __call__(self, hidden: Array, layout: Layout) -> Array:
        weight = layout.constrain(self.weight[0].astype(jnp.float32), ("embed",))
        scores = jnp.sum(hidden.astype(jnp.float32) * weight, axis=-1)
        return scores if self.bias is None else scores + self.bias[0]
