"""The dimensions and tensors of a vision encoder, and of the projector between it and the decoder."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl.formats.names import HfConfig
from jaxrl.formats.tensors import Shape

ROPE_THETA = 10_000


class Norm(NamedTuple):
    path: str
    size: int
    is_rms: bool = False  # in place of a LayerNorm, which has a bias
    offset: float = 0  # added to an RMS norm's weight


class EncoderPaths(NamedTuple):
    """A vision encoder's modules, by their paths in it or in a layer. The defaults are SigLIP's."""

    patches: str = "embeddings.patch_embedding"
    position_table: str = "embeddings.position_embedding"
    norms: tuple[str, str] = ("layer_norm1", "layer_norm2")
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one for all three
    out: str = "self_attn.out_proj"
    mlp: tuple[str, ...] = ("mlp.fc1", "mlp.fc2")  # or three, with a gate first
    last_norm: str | None = "post_layernorm"


_SIGLIP = EncoderPaths()
_QWEN = EncoderPaths("patch_embed.proj", "pos_embed", ("norm1", "norm2"), ("attn.qkv",), "attn.proj", last_norm=None)


class Merger(NamedTuple):
    """A part of a projector, from one layer's features to embeddings: a norm, and linear layers with GELU between."""

    linears: tuple[str, ...] = ()
    norm: Norm | None = None  # it acts on each run of its size: a patch, or a whole token
    has_bias: bool = True
    matrix: str | None = None  # in place of linear layers, a bare weight of [inputs, outputs]


@dataclass(frozen=True)
class Vision:
    """A vision encoder's dimensions. It reads a tile as patches, and `merge` by `merge` of them become one token."""

    family: Literal["qwen", "paligemma", "idefics3", "gemma3", "listed"]  # names its image processor
    token_ids: tuple[int, ...]  # placeholders, the image's first. No model may write one
    text_hidden_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    patch: int  # pixels along a side
    merge: int
    activation: str
    paths: EncoderPaths = _SIGLIP
    mergers: tuple[Merger, ...] = ()  # the projector: one for the last layer, and then one for each of `deepstack`
    norm_eps: float = 1e-6
    has_rms_norms: bool = False
    has_patch_bias: bool = True
    has_rope: bool = False  # on a patch's row and column
    table_side: int = 0  # the rows and columns of a learned position table, which is resized to each tile
    tile: int = 0  # pixels along a side, where the encoder takes only one size
    frames: int = 0  # Qwen: an image is a video of this many equal frames
    window: int = 1  # Qwen2.5: tokens along a side
    windowed: tuple[bool, ...] = ()  # whether each layer attends within windows only
    deepstack: tuple[int, ...] = ()  # Qwen3-VL: the layers whose outputs are added after the decoder's first layers
    pools: bool = False  # Gemma 3: a token is the mean of its patches, which otherwise lie side by side
    has_prefix: bool = False  # PaliGemma: the tokens of the images and the first prompt all see each other
    has_two_way_images: bool = False  # Gemma 3: in the decoder, the tokens of an image's tile all see each other

    @property
    def token_size(self) -> int:
        """The size of a token's features from one layer."""
        return self.hidden_size * (1 if self.pools else self.merge**2)

    @property
    def feature_size(self) -> int:
        """The size of a token's features between the encoder and the projector: each merger's input, side by side."""
        return self.token_size * (1 + len(self.deepstack))

    @property
    def rope_frequencies(self) -> NDArray[np.float32]:
        """The angle that each pair of channels turns for a step down a row. As many others turn with the column."""
        channels = self.hidden_size // self.heads // 2
        return (ROPE_THETA ** (-np.arange(0, channels, 2) / channels)).astype(np.float32)

    @property
    def patch_shape(self) -> Shape:
        """The shape of the convolution that embeds a patch."""
        return (self.hidden_size, 3, *(self.frames,) * bool(self.frames), self.patch, self.patch)

    @cached_property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The linear modules of one layer, by their paths in it: [outputs, inputs]."""
        hidden, mlp, paths = self.hidden_size, self.intermediate_size, self.paths
        return {
            **dict.fromkeys(paths.qkv, (3 * hidden // len(paths.qkv), hidden)),
            paths.out: (hidden, hidden),
            **dict.fromkeys(paths.mlp[:-1], (mlp, hidden)),
            paths.mlp[-1]: (hidden, mlp),
        }

    @cached_property
    def linears(self) -> dict[str, tuple[int, int]]:
        layer = self.projections.items()
        linears = {f"tower.layers.{n}.{path}": shape for n in range(self.layers) for path, shape in layer}
        for merger in self.mergers:
            for path in merger.linears:
                outputs = self.text_hidden_size if path == merger.linears[-1] else self.token_size
                linears[f"projector.{path}"] = (outputs, self.token_size)
        return linears

    def encoder_norm(self, path: str) -> Norm:
        return Norm(path, self.hidden_size, self.has_rms_norms)

    def tensor_shapes(self) -> dict[str, Shape]:
        paths = self.paths
        shapes: dict[str, Shape] = {f"tower.{paths.patches}.weight": self.patch_shape}
        if self.has_patch_bias:
            shapes[f"tower.{paths.patches}.bias"] = (self.hidden_size,)
        if self.table_side:
            shapes[f"tower.{paths.position_table}.weight"] = (self.table_side**2, self.hidden_size)

        in_layers = [f"layers.{n}.{path}" for n in range(self.layers) for path in paths.norms]
        norms = [("tower", self.encoder_norm(path)) for path in (*in_layers, paths.last_norm) if path]
        for component, norm in norms + [("projector", merger.norm) for merger in self.mergers if merger.norm]:
            leaves = ("weight",) if norm.is_rms else ("weight", "bias")
            shapes |= {f"{component}.{norm.path}.{leaf}": (norm.size,) for leaf in leaves}

        unbiased = [f"projector.{path}" for merger in self.mergers if not merger.has_bias for path in merger.linears]
        for path, shape in self.linears.items():
            shapes |= {f"{path}.weight": shape} | ({} if path in unbiased else {f"{path}.bias": shape[:1]})
        matrices = (merger.matrix for merger in self.mergers if merger.matrix)
        return shapes | {f"projector.{name}": (self.token_size, self.text_hidden_size) for name in matrices}


def read_qwen_vision(config: HfConfig, text_hidden_size: int) -> Vision:
    """The encoder of Qwen2-VL, or of Qwen2.5-VL, which has windows, RMS norms and a gated MLP."""
    encoder, is_2_5 = config["vision_config"], config["model_type"] == "qwen2_5_vl"
    hidden_size = encoder["hidden_size"] if is_2_5 else encoder.get("embed_dim", 1280)
    mlp = encoder.get("intermediate_size", 3420) if is_2_5 else int(hidden_size * encoder.get("mlp_ratio", 4))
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
        activation=encoder.get("hidden_act", "silu" if is_2_5 else "quick_gelu"),
        paths=_QWEN._replace(mlp=("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")) if is_2_5 else _QWEN,
        mergers=(Merger(("mlp.0", "mlp.2"), Norm("ln_q", hidden_size, is_rms=is_2_5)),),
        has_rms_norms=is_2_5,
        has_patch_bias=False,
        has_rope=True,
        frames=encoder.get("temporal_patch_size", 2),
        window=encoder.get("window_size", 112) // (patch * merge) if is_2_5 else 1,
        windowed=tuple(layer not in full for layer in range(layers)) if is_2_5 else (),
    )


def read_qwen3_vision(config: HfConfig, text_hidden_size: int) -> Vision:
    """The encoder of Qwen3-VL, or of Qwen3.5, which has no DeepStack whatever its config lists."""
    encoder, is_vl = config["vision_config"], config["model_type"].startswith("qwen3_vl")
    hidden_size, merge = encoder.get("hidden_size", 1152), encoder.get("spatial_merge_size", 2)
    layers, deepstack = encoder.get("depth", 27), encoder.get("deepstack_visual_indexes", (8, 16, 24)) if is_vl else ()
    if list(deepstack) != [layer for layer in range(layers) if layer in deepstack]:
        raise ValueError(f"deepstack_visual_indexes must rise, and lie within the encoder's {layers} layers")
    image, video = (151655, 151656) if is_vl else (248056, 248057)

    def merger(prefix: str, norm_size: int) -> Merger:
        return Merger((f"{prefix}linear_fc1", f"{prefix}linear_fc2"), Norm(f"{prefix}norm", norm_size))

    deep_mergers = (merger(f"deepstack.{n}.", hidden_size * merge**2) for n in range(len(deepstack)))
    return Vision(
        family="qwen",
        token_ids=(config.get("image_token_id", image), config.get("video_token_id", video)),
        text_hidden_size=text_hidden_size,
        hidden_size=hidden_size,
        intermediate_size=encoder.get("intermediate_size", 4304),
        layers=layers,
        heads=encoder.get("num_heads", 16),
        patch=encoder.get("patch_size", 16),
        merge=merge,
        activation=encoder.get("hidden_act", "gelu_pytorch_tanh"),
        paths=_QWEN._replace(mlp=("mlp.linear_fc1", "mlp.linear_fc2")),
        mergers=(merger("", hidden_size), *deep_mergers),
        has_rope=True,
        table_side=math.isqrt(encoder.get("num_position_embeddings", 2304)),
        frames=encoder.get("temporal_patch_size", 2),
        deepstack=tuple(deepstack),
    )


def read_siglip_vision(config: HfConfig, text_hidden_size: int) -> Vision:
    """The encoder of PaliGemma, or of Idefics3."""
    if config["model_type"] == "paligemma":
        vision = _siglip("paligemma", config, text_hidden_size, image_token=256000)
        return replace(vision, mergers=(Merger(("linear",)),), has_prefix=True)
    defaults = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    config = config | {"vision_config": defaults | config["vision_config"]}
    vision = _siglip("idefics3", config, text_hidden_size, image_token=128257)
    merger = Merger(("modality_projection.proj",), has_bias=False)
    return replace(vision, merge=config.get("scale_factor", 2), mergers=(merger,))


def read_gemma3_vision(config: HfConfig, text_hidden_size: int) -> Vision:
    vision = _siglip("gemma3", config, text_hidden_size, image_token=262144)
    tokens = config.get("mm_tokens_per_image", 256)
    merge = vision.table_side // math.isqrt(tokens)
    if merge**2 * tokens != vision.table_side**2:
        raise ValueError(f"mm_tokens_per_image must split {vision.table_side**2} patches into equal squares")
    norm = Norm("mm_soft_emb_norm", vision.hidden_size, is_rms=True, offset=1)
    merger = Merger(norm=norm, matrix="mm_input_projection_weight")
    return replace(vision, merge=merge, mergers=(merger,), pools=True, has_two_way_images=True)


def _siglip(
    family: Literal["paligemma", "idefics3", "gemma3"], config: HfConfig, text_hidden_size: int, image_token: int
) -> Vision:
    """A SigLIP encoder, with no projector yet."""
    encoder = config["vision_config"]
    tile, patch = encoder.get("image_size", 224), encoder.get("patch_size", 16)
    return Vision(
        family=family,
        token_ids=(config.get("image_token_index") or config.get("image_token_id", image_token),),
        text_hidden_size=text_hidden_size,
        hidden_size=encoder.get("hidden_size", 768),
        intermediate_size=encoder.get("intermediate_size", 3072),
        layers=encoder.get("num_hidden_layers", 12),
        heads=encoder.get("num_attention_heads", 12),
        patch=patch,
        merge=1,
        activation=encoder.get("hidden_act", "gelu_pytorch_tanh"),
        norm_eps=encoder.get("layer_norm_eps", 1e-6),
        table_side=tile // patch,
        tile=tile,
    )
