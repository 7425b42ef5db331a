"""The dimensions and tensors of a vision encoder, and of the projector between it and the decoder."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from jaxrl.formats.names import HfConfig
from jaxrl.formats.tensors import Shape


@dataclass(frozen=True)
class Vision:
    """A vision encoder's dimensions. It reads a tile as patches, and `merge` by `merge` of them become one token."""

    family: Literal["qwen", "paligemma", "idefics3"]  # the last two have a SigLIP encoder
    token_ids: tuple[int, ...]  # placeholders, the image's first. No model may write one
    text_hidden_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    patch: int  # pixels along a side
    merge: int
    activation: str
    norm_eps: float = 1e-6
    tile: int = 0  # SigLIP: pixels along a side. Qwen's encoder takes any size
    frames: int = 1  # Qwen: an image is a video of this many equal frames
    gated: bool = False  # Qwen2.5: a gated MLP, and RMS norms
    window: int = 1  # Qwen2.5: tokens along a side
    windowed: tuple[bool, ...] = ()  # whether each layer attends within windows only
    has_two_way_images: bool = False  # Gemma 3: in the decoder, the tokens of an image's tile all see each other

    @property
    def feature_size(self) -> int:
        """The size of a token's features, between the vision encoder and the projector."""
        return self.hidden_size * self.merge**2

    @property
    def has_prefix(self) -> bool:
        """Whether the tokens of the images and the first prompt all see each other."""
        return self.family == "paligemma"

    @cached_property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The linear modules of one layer, by their paths in it: [outputs, inputs]."""
        hidden, mlp = self.hidden_size, self.intermediate_size
        square, up, down = (hidden, hidden), (mlp, hidden), (hidden, mlp)
        attention = {f"self_attn.{name}_proj": square for name in ("q", "k", "v", "out")}
        if self.family == "qwen":
            attention = {"attn.qkv": (3 * hidden, hidden), "attn.proj": square}
        if self.gated:
            return attention | {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
        return attention | {"mlp.fc1": up, "mlp.fc2": down}

    @cached_property
    def linears(self) -> dict[str, tuple[int, int]]:
        last = (self.text_hidden_size, self.feature_size)
        projector = {
            "qwen": {"projector.mlp.0": (self.feature_size, self.feature_size), "projector.mlp.2": last},
            "paligemma": {"projector.linear": last},
            "idefics3": {"projector.modality_projection.proj": last},
        }[self.family]
        layer = self.projections.items()
        return {f"tower.layers.{n}.{path}": shape for n in range(self.layers) for path, shape in layer} | projector

    def tensor_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape]
        if self.family == "qwen":
            shapes = {"tower.patch_embed.proj.weight": (self.hidden_size, 3, self.frames, self.patch, self.patch)}
            norms = [f"tower.layers.{n}.norm{k}" for n in range(self.layers) for k in "12"] + ["projector.ln_q"]
        else:
            shapes = {
                "tower.embeddings.patch_embedding.weight": (self.hidden_size, 3, self.patch, self.patch),
                "tower.embeddings.patch_embedding.bias": (self.hidden_size,),
                "tower.embeddings.position_embedding.weight": ((self.tile // self.patch) ** 2, self.hidden_size),
            }
            norms = [f"tower.layers.{n}.layer_norm{k}" for n in range(self.layers) for k in "12"]
            norms.append("tower.post_layernorm")
        for path in norms:
            shapes |= {f"{path}.{leaf}": (self.hidden_size,) for leaf in ("weight", "bias")[: 1 if self.gated else 2]}
        for path, shape in self.linears.items():
            shapes |= {f"{path}.weight": shape} | ({} if "modality" in path else {f"{path}.bias": shape[:1]})
        return shapes


def read_qwen_vision(config: HfConfig, text_hidden_size: int) -> Vision:
    encoder, gated = config["vision_config"], config["model_type"] == "qwen2_5_vl"
    hidden_size = encoder["hidden_size"] if gated else encoder.get("embed_dim", 1280)
    mlp = encoder.get("intermediate_size", 3420) if gated else int(hidden_size * encoder.get("mlp_ratio", 4))
    patch, merge = encoder.get("patch_size", 14), encoder.get("spatial_merge_size", 2)
    layers, full = encoder.get("depth", 32), encoder.get("fullatt_block_indexes", (7, 15, 23, 31))
    return Vision(
        family="qwen",
        token_ids=(config.get("image_token_id", 151655), config.get("video_token_id", 151656)),
        text_hidden_size=text_hidden_size,
        hidden_size=hidden_size,
        intermediate_size=mlp,
        layers=layers,
        heads=encoder.get("num_heads", 16),
        patch=patch,
        merge=merge,
        activation=encoder.get("hidden_act", "silu" if gated else "quick_gelu"),
        frames=encoder.get("temporal_patch_size", 2),
        gated=gated,
        window=encoder.get("window_size", 112) // (patch * merge) if gated else 1,
        windowed=tuple(layer not in full for layer in range(layers)) if gated else (),
    )


def read_siglip_vision(config: HfConfig, text_hidden_size: int) -> Vision:
    encoder, is_paligemma = config["vision_config"], config["model_type"] == "paligemma"
    hidden_size, heads, patch, token = (768, 12, 16, 256000) if is_paligemma else (1152, 16, 32, 128257)  # the defaults
    return Vision(
        family="paligemma" if is_paligemma else "idefics3",
        token_ids=(config.get("image_token_index") or config.get("image_token_id", token),),
        text_hidden_size=text_hidden_size,
        hidden_size=encoder.get("hidden_size", hidden_size),
        intermediate_size=encoder.get("intermediate_size", 3072),
        layers=encoder.get("num_hidden_layers", 12),
        heads=encoder.get("num_attention_heads", heads),
        patch=encoder.get("patch_size", patch),
        merge=1 if is_paligemma else config.get("scale_factor", 2),
        activation=encoder.get("hidden_act", "gelu_pytorch_tanh"),
        norm_eps=encoder.get("layer_norm_eps", 1e-6),
        tile=encoder.get("image_size", 224),
    )
