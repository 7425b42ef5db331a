"""The torch engine's mixture of experts alone: each way of multiplying, and the work that it does."""

import numpy as np
import pytest

from jaxrl.engine.roles import Network, RoleSpec, RoleSpecs
from jaxrl.formats.peft import Lora
from jaxrl.formats.quantised import expand, pieces_of, quantise
from jaxrl.formats.tensors import float_type
from jaxrl.models.architecture import Architecture
from jaxrl.models.experts import Experts

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("kind", [None, "nf4", "int8"])
@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("way", ["loop", "kernel", "without waiting"])
def test_each_row_meets_its_own_expert(monkeypatch, way, tokens, kind):
    import torch

    from npu_backend import grouped
    from npu_backend.quantised import pack

    torch.manual_seed(0)
    x, weight, pieces = torch.randn(tokens, 64, requires_grad=True), torch.randn(20, 8, 64), None
    held = weight.requires_grad_(not kind)
    if kind:
        pieces, held = pieces_of(kind, weight.shape), pack(quantise(kind, weight.numpy()), torch.float32)
        weight = torch.tensor(np.stack([expand(np, quantise(kind, m), np.take, np.float32) for m in weight.numpy()]))
    chosen = torch.rand(tokens, 19).topk(2).indices  # the last expert gets no token
    groups = grouped.Groups(chosen, len(weight), is_decoding=False)
    monkeypatch.setattr(grouped, "has_kernel", lambda *_: way == "kernel")  # torch has a slow one for a CPU
    groups._may_wait = way == "loop"

    found = groups.summed(groups.linear(groups.rows(x[:, None]), held, pieces))
    assert ("spans" in vars(groups)) == (way == "loop")
    expected = torch.einsum("ti,tkoi->to", x, weight[chosen])
    dy, leaves = torch.randn(tokens, 8), [x] if kind else [x, held]
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y, leaves, dy)) for y in (found, expected)), rtol=0, atol=2e-5
    )


@pytest.mark.parametrize(
    ("device", "generation", "rank", "is_slow"),
    [("cuda", 9, 8, False), ("cuda", 9, 4, True), ("cuda", 8, 8, True), ("cpu", None, 4, False)],
)
def test_an_accelerator_without_the_kernel_says_so(monkeypatch, device, generation, rank, is_slow):
    import torch

    from npu_backend.experts import describe_slow_experts

    arch = Architecture(8, 32, 8, 1, 1, 1, 8, experts=Experts(frozenset({0}), 4, 2, 24, True))
    network = Network(arch, float_type("bfloat16"), ("tokens",), Lora(rank, 1, ("experts.down_proj",)))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    line = describe_slow_experts(RoleSpecs(network.dtype, roles={"policy": RoleSpec(network)}), torch.device(device))
    assert ("one after another" in line) == is_slow


@pytest.mark.parametrize("is_trained", [False, True], ids=["frozen", "trained"])
def test_the_work_follows_the_active_experts(is_trained):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from npu_backend.experts import RoutedExperts, Router

    tokens, hidden, size = 1024, 32, 24
    router, experts = Router(Experts(frozenset(), 32, 2, size, True)), RoutedExperts(32, torch.nn.functional.silu)
    router.weight, experts.usage = torch.randn(32, hidden), lambda: ([], None)
    experts.gate_up_proj.weight = torch.randn(32, 2 * size, hidden, requires_grad=is_trained)
    experts.down_proj.weight = torch.randn(32, hidden, size, requires_grad=is_trained)
    x, own = torch.randn(tokens, hidden, requires_grad=True), tokens * 2 * (2 * 3 * hidden * size)
    with FlopCounterMode(display=False) as counter:
        _, weights, chosen = router(x)
        y = experts(x, chosen, weights)
        forward = counter.get_total_flops()
        y.sum().backward()
    routing = 2 * tokens * 32 * hidden
    print(f"{forward / own:.2f} forward, {counter.get_total_flops() / ((2 + is_trained) * own):.2f} in all")
    assert (forward, counter.get_total_flops()) == (own + routing, (2 + is_trained) * own + 2 * routing)
