"""The dimensions and tensors of a gated delta layer, which stands in place of attention and keeps a recurrent state."""

from dataclasses import dataclass

from jaxrl.formats.tensors import Shape


@dataclass(frozen=True)
class GatedDelta:
    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The size of a token's queries, keys and values together, which the convolution reads."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def head_shards(self, tensor: int) -> int:
        """Into how many parts a mesh with that `tensor` size splits the heads."""
        return 1 if self.key_heads % tensor else tensor

    def projections(self, hidden_size: int) -> dict[str, Shape]:
        """Its linear modules, by their paths in a layer: [outputs, inputs]."""
        values = self.value_heads * self.value_dim
        outputs = {"qkv": self.channels, "z": values, "b": self.value_heads, "a": self.value_heads}
        inward = {f"linear_attn.in_proj_{name}": (size, hidden_size) for name, size in outputs.items()}
        return {**inward, "linear_attn.out_proj": (hidden_size, values)}

    def other_tensors(self) -> dict[str, Shape]:
        return {
            "linear_attn.conv1d.weight": (self.channels, 1, self.conv_width),
            "linear_attn.A_log": (self.value_heads,),
            "linear_attn.dt_bias": (self.value_heads,),
            "linear_attn.norm.weight": (self.value_dim,),
        }
