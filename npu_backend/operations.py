"""torch's version of what the shared maths needs beyond the array API."""

from collections.abc import Callable
from functools import cache
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, silu
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from jaxrl.engine.operations import Operations


def _over_chunks(table: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
    for number in range(len(table)):
        state = step(number, state)
    return state


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    if queries.is_cuda and queries.dtype != torch.float32:  # only there can a matmul give its sums unrounded
        return torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, torch.float32).unflatten(0, keys.shape[:2])
    return queries.float() @ keys.float().mT


def _times_rows(vectors: Tensor, matrices: Tensor, rows: Tensor) -> Tensor:
    """A vector times a matrix is a weighted sum of the matrix's lines, which a bag of embeddings reads in place."""
    _, heads, inputs, outputs = matrices.shape
    within = torch.arange(heads * inputs, device=rows.device).view(heads, 1, inputs)
    lines = (rows[:, None, None, None] * (heads * inputs) + within).expand_as(vectors).flatten(0, -2)
    sums = embedding_bag(lines, matrices.flatten(0, -2), mode="sum", per_sample_weights=vectors.flatten(0, -2))
    return sums.view(*vectors.shape[:-1], outputs)


def _solve(lower: Tensor, x: Tensor) -> Tensor:
    if lower.device.type == "npu":  # its triangular solve runs on a few Arm cores
        return _InverseByBlocks.apply(lower) @ x
    return torch.linalg.solve_triangular(lower, x, upper=False, unitriangular=True)


class _InverseByBlocks(torch.autograd.Function):
    """inverse(1 + lower) in matmuls. Each round joins the inverses of two blocks on the diagonal into one."""

    @staticmethod
    def forward(context: Any, lower: Tensor) -> Tensor:
        places = torch.arange(lower.shape[-1], device=lower.device)
        is_done = places[:, None] == places
        inverse = is_done.to(lower.dtype)
        for power in range(1, max(len(places) - 1, 1).bit_length() + 1):
            starts = places - places % 2**power
            is_joined = starts[:, None] == starts
            inverse, is_done = inverse - inverse @ (lower * (is_joined != is_done)) @ inverse, is_joined
        context.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (inverse,) = context.saved_tensors
        return -(inverse.mT @ gradient @ inverse.mT).tril(-1)


@torch.enable_grad()
def _pull_back(function: Callable[..., Any], arguments: Any, gradients: Any) -> Any:
    arguments = tree_map(lambda x: x.detach().requires_grad_(), arguments)
    leaves, structure = tree_flatten(arguments)
    found = torch.autograd.grad(tree_leaves(function(*arguments)), leaves, tree_leaves(gradients))
    return tree_unflatten(found, structure)


OPERATIONS = Operations(
    xp=xp,
    take=lambda x, indices: x.index_select(0, indices),
    write=lambda x, indices, rows: x.index_copy_(0, indices, rows),
    add=lambda x, indices, rows: x.index_add_(0, indices, rows),
    scores=_scores,
    times_rows=_times_rows,
    solve=_solve,
    silu=silu,
    largest=lambda x, count: x.topk(count).values,
    either=lambda predicate, shortcut, general: shortcut() if predicate else general(),
    over_chunks=_over_chunks,
    back_over_chunks=lambda table, step, state: _over_chunks(table, lambda n, state: step(-1 - n, state), state),
    pull_back=_pull_back,
    remember=cache,
)
