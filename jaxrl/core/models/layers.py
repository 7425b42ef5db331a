"""The modules that hold weights. They declare shapes and logical axes; values are bound later."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from converters.architecture import Lora
from jaxrl.core.sharding import Layout

PROJECTED = "projected"  # the activations that cost a matmul to recompute

barrier = jax.lax.optimization_barrier


def einsum(spec: str, a: Array, b: Array, dtype: jnp.dtype | None = None) -> Array:
    """GPUs and TPUs round float32 operands unless told not to. A bfloat16 run keeps that speed in its gradients too."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)


def declare(*axes: tuple[str | None, int]) -> nnx.Param[jax.ShapeDtypeStruct]:
    """A weight, from the logical name and the size of each axis."""
    names, shape = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=names)


class Matrix(nnx.Module):
    """[outputs, inputs], as in Hugging Face files."""

    def __init__(self, outputs: tuple[str | None, int], inputs: tuple[str | None, int]) -> None:
        self.weight = declare(outputs, inputs)
        self.axes = (outputs[0], inputs[0])

    def placed(self, layout: Layout, dtype: jnp.dtype) -> Array:
        """The weight as a matmul wants it. Under FSDP this is where it is gathered."""
        return layout.constrain(self.weight[...].astype(dtype), self.axes)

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
    def __init__(self, outputs: tuple[str, int], inputs: tuple[str, int], bias: bool, lora: Lora | None) -> None:
        super().__init__(outputs, inputs)
        self.bias = declare(outputs) if bias else None
        self.lora_scale = lora.alpha / lora.rank if lora else None
        if lora:
            # FSDP splits `embed`; the matrix that has no such axis is split along its rank.
            self.lora_A = Matrix((None if inputs[0] == "embed" else "rank", lora.rank), inputs)
            self.lora_B = Matrix(outputs, (None if outputs[0] == "embed" else "rank", lora.rank))

    def __call__(self, x: Array, layout: Layout) -> Array:
        y = super().__call__(x, layout)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        if self.lora_scale is not None:
            low_rank = layout.constrain_tokens(self.lora_A(x, layout) * self.lora_scale, self.lora_B.axes[1])
            y += self.lora_B(low_rank, layout)
        return checkpoint_name(y, PROJECTED)


class RmsNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight = declare(("embed", width))
        self.eps = eps

    def __call__(self, x: Array, layout: Layout) -> Array:
        exact = x.astype(jnp.float32)
        normed = exact * jax.lax.rsqrt(jnp.mean(exact**2, axis=-1, keepdims=True) + self.eps)
        return normed.astype(x.dtype) * layout.constrain(self.weight[...].astype(x.dtype), ("embed",))


class ScoreHead(nnx.Module):
    """A float32 number per token: a critic's value, or a reward model's score."""

    def __init__(self, width: int, bias: bool) -> None:
        self.weight = declare((None, 1), ("embed", width))
        self.bias = declare((None, 1)) if bias else None

    def __call__(self, hidden: Array, layout: Layout) -> Array:
        weight = layout.constrain(self.weight[0].astype(jnp.float32), ("embed",))
        scores = jnp.sum(hidden.astype(jnp.float32) * weight, axis=-1)
        return scores if self.bias is None else scores + self.bias[0]
