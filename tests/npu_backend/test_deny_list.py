"""What the torch engine computes in place of ops that Ascend would run on its AI CPU."""

from unittest import mock

import numpy as np
import pytest

from jaxrl.formats.quantised import expand, pieces_of, quantise
from tests import tiny

pytestmark = pytest.mark.torch


def denying():
    from torch.utils._python_dispatch import TorchDispatchMode

    from tests.npu_backend.deny_list import check

    class Denying(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            check(op, args, kwargs or {})
            return op(*args, **kwargs or {})

    return Denying()


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_quantised_weights_are_expanded_to_the_same_bits(kind):
    import torch

    from npu_backend.quantised import pack, packed_weight

    layer, arrays = (
        torch.nn.Linear(128, 300, bias=False),
        quantise(kind, np.random.default_rng(0).normal(size=(300, 128))),
    )
    packed_weight(layer, pieces_of(kind, (300, 128)), torch.float32)
    layer.weight = torch.nn.Parameter(pack(arrays, torch.float32), requires_grad=False)
    with denying():
        found = layer(torch.eye(128)).T
    np.testing.assert_array_equal(found, expand(np, arrays, np.take, np.float32))


def test_the_cache_and_sampling_use_no_denied_op(configure):
    engine = configure.job("backend=torch", "rollout.top_p=0.9").engine
    with denying():
        tiny.sample(engine, tiny.requests(tiny.random_prompts(2), 2))


@pytest.mark.parametrize("size", [1, 2, 5, 128])
def test_the_inverse_by_blocks_is_the_triangular_solve(size):
    import torch

    from npu_backend.operations import OPERATIONS, _InverseByBlocks

    torch.manual_seed(0)
    keys = torch.nn.functional.normalize(torch.randn(2, size, 8) + 3, dim=-1)  # alike, where a power series overflows
    lower, (x, dy) = (keys @ keys.mT).tril(-1).requires_grad_(), torch.randn(2, 2, size, 3)
    on_npu, invert = mock.Mock(device=mock.Mock(type="npu")), _InverseByBlocks.apply
    with denying(), mock.patch.object(_InverseByBlocks, "apply", lambda _: invert(lower)):
        found = OPERATIONS.solve(on_npu, x)
    both = ((y, *torch.autograd.grad(y, lower, dy)) for y in (found, OPERATIONS.solve(lower, x)))
    torch.testing.assert_close(*both, rtol=0, atol=1e-4)
