"""The dimensions and tensors of a mixture of experts, which stands in place of a layer's MLP."""

from dataclasses import dataclass

from jaxrl.formats.tensors import Shape

ROUTER = "mlp.gate.weight"  # in a layer


@dataclass(frozen=True)
class Experts:
    layers: frozenset[int]
    count: int
    active: int  # for each token
    size: int  # an expert's intermediate size
    normalises: bool  # whether the weights of a token's experts sum to 1
    shared_size: int = 0  # of an expert that takes every token, behind a gate

    def projections(self, hidden_size: int) -> dict[str, Shape]:
        """Its linear modules, by their paths in a layer. The routed ones are [experts, outputs, inputs]."""
        up, down = (self.shared_size, hidden_size), (hidden_size, self.shared_size)
        shared = {"gate_proj": up, "up_proj": up, "down_proj": down} if self.shared_size else {}
        return {
            "mlp.experts.gate_up_proj": (self.count, 2 * self.size, hidden_size),  # the gate comes first
            "mlp.experts.down_proj": (self.count, hidden_size, self.size),
            **{f"mlp.shared_expert.{name}": shape for name, shape in shared.items()},
        }

    def other_tensors(self, hidden_size: int) -> dict[str, Shape]:
        shared = {"mlp.shared_expert_gate.weight": (1, hidden_size)} if self.shared_size else {}
        return {ROUTER: (self.count, hidden_size), **shared}
