"""The dimensions and tensors of a vision tower, and of the projector between it and the decoder."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from converters.names import HfConfig
from converters.tensors import Shape


@dataclass(frozen=True)
class Vision:
    """A tower reads a tile of a picture as patches. Each square of `merge` by `merge` of them becomes one token."""

    family: Literal["qwen", "paligemma", "idefics3"]  # the last two have a SigLIP tower
    token_ids: tuple[int, ...]  # placeholders, the picture's first. No model may write one
    text_width: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    patch: int  # pixels along a side
    merge: int
    activation: str
    norm_eps: float = 1e-6
    tile: int = 0  # SigLIP: pixels along a side. Qwen's tower takes any size
    frames: int = 1  # Qwen: a picture is a video of this many equal frames
    gated: bool = False  # Qwen2.5: a gated MLP, and RMS norms
    window: int = 1  # Qwen2.5: tokens along a side
    windowed: tuple[bool, ...] = ()  # whether each layer attends within windows only

    @property
    def feature_width(self) -> int:
        """Of a token, between the tower and the projector."""
        return self.width * self.merge**2

    @property
    def has_prefix(self) -> bool:
        """Whether the tokens of the pictures and the first prompt all see each other."""
        return self.family == "paligemma"

    @cached_property
    def projections(self) -> dict[str, tuple[int, int]]:
        """A layer's, by their paths in it: [outputs, inputs]."""
        square, up, down = (self.width,) * 2, (self.mlp_width, self.width), (self.width, self.mlp_width)
        attention = {f"self_attn.{name}_proj": square for name in ("q", "k", "v", "out")}
        if self.family == "qwen":
            attention = {"attn.qkv": (3 * self.width, self.width), "attn.proj": square}
        if self.gated:
            return attention | {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
        return attention | {"mlp.fc1": up, "mlp.fc2": down}

    @cached_property
    def linears(self) -> dict[str, tuple[int, int]]:
        last = (self.text_width, self.feature_width)
        projector = {
            "qwen": {"projector.mlp.0": (self.feature_width, self.feature_width), "projector.mlp.2": last},
            "paligemma": {"projector.linear": last},
            "idefics3": {"projector.modality_projection.proj": last},
        }[self.family]
        tower = {f"tower.layers.{n}.{path}": x for n in range(self.layers) for path, x in self.projections.items()}
        return tower | projector

    def tensor_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape]
        if self.family == "qwen":
            shapes = {"tower.patch_embed.proj.weight": (self.width, 3, self.frames, self.patch, self.patch)}
            norms = [f"tower.layers.{n}.norm{k}" for n in range(self.layers) for k in "12"] + ["projector.ln_q"]
        else:
            shapes = {
                "tower.embeddings.patch_embedding.weight": (self.width, 3, self.patch, self.patch),
                "tower.embeddings.patch_embedding.bias": (self.width,),
                "tower.embeddings.position_embedding.weight": ((self.tile // self.patch) ** 2, self.width),
            }
            norms = [f"tower.layers.{n}.layer_norm{k}" for n in range(self.layers) for k in "12"]
            norms.append("tower.post_layernorm")
        for path in norms:
            shapes |= {f"{path}.{leaf}": (self.width,) for leaf in ("weight", "bias")[: 1 if self.gated else 2]}
        for path, shape in self.linears.items():
            shapes |= {f"{path}.weight": shape} | ({} if "modality" in path else {f"{path}.bias": shape[:1]})
        return shapes


def read_qwen_vision(config: HfConfig, text_width: int) -> Vision:
    tower, gated = config["vision_config"], config["model_type"] == "qwen2_5_vl"
    width, layers = tower["hidden_size"] if gated else tower.get("embed_dim", 1280), tower.get("depth", 32)
    patch, merge = tower.get("patch_size", 14), tower.get("spatial_merge_size", 2)
    full = tower.get("fullatt_block_indexes", (7, 15, 23, 31))
    return Vision(
        family="qwen",
        token_ids=(config.get("image_token_id", 151655), config.get("video_token_id", 151656)),
        text_width=text_width,
        width=width,
        mlp_width=tower.get("intermediate_size", 3420) if gated else int(width * tower.get("mlp_ratio", 4)),
        layers=layers,
        heads=tower.get("num_heads", 16),
        patch=patch,
        merge=merge,
        activation=tower.get("hidden_act", "silu" if gated else "quick_gelu"),
        frames=tower.get("temporal_patch_size", 2),
        gated=gated,
        window=tower.get("window_size", 112) // (patch * merge) if gated else 1,
        windowed=tuple(layer not in full for layer in range(layers)) if gated else (),
    )


def read_siglip_vision(config: HfConfig, text_width: int) -> Vision:
    tower, is_paligemma = config["vision_config"], config["model_type"] == "paligemma"
    width, heads, patch, token = (768, 12, 16, 256000) if is_paligemma else (1152, 16, 32, 128257)  # the defaults
    return Vision(
        family="paligemma" if is_paligemma else "idefics3",
        token_ids=(config.get("image_token_index") or config.get("image_token_id", token),),
        text_width=text_width,
        width=tower.get("hidden_size", width),
        mlp_width=tower.get("intermediate_size", 3072),
        layers=tower.get("num_hidden_layers", 12),
        heads=tower.get("num_attention_heads", heads),
        patch=tower.get("patch_size", patch),
        merge=1 if is_paligemma else config.get("scale_factor", 2),
        activation=tower.get("hidden_act", "gelu_pytorch_tanh"),
        norm_eps=tower.get("layer_norm_eps", 1e-6),
        tile=tower.get("image_size", 224),
    )
