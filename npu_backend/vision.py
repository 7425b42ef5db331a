"""transformers' vision encoders and projectors, on the tiles that both engines are given."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from jaxrl.engine.roles import Part
from jaxrl.engine.tiles import Tiles
from jaxrl.formats.names import PROJECTOR, VISION_ENCODER
from npu_backend.attention import attend_within
from npu_backend.component import Component
from npu_backend.decoder import empty_model


class VisionEncoder(Component):
    kind = VISION_ENCODER

    def _build(self, body: Part) -> list[nn.Module]:
        whole = empty_model(body.base)
        self.tower: Any = nn.Module()  # its tensors are `tower.*`
        if visual := getattr(whole, "visual", None):
            self.tower.patch_embed, self.tower.layers, self.rope = visual.patch_embed, visual.blocks, visual.rotary_emb
        else:
            siglip = getattr(whole, "vision_tower", None) or whole.vision_model
            self.tower.embeddings, self.tower.layers = siglip.embeddings, siglip.encoder.layers
            self.tower.post_layernorm = siglip.post_layernorm
            siglip.config._attn_implementation = "sdpa"  # its tiles have no padding
        return list(self.tower.layers)

    def _compute(self, tiles: Tiles) -> Tensor:
        """Returns the features, [tiles, tokens, feature_size]. A convolution whose stride is its size is a matmul."""
        vision, encoder = self.arch.vision, self.tower
        assert vision
        count, patches = tiles.is_real.shape
        if vision.family != "qwen":
            patch, places = encoder.embeddings.patch_embedding, tiles.positions[..., 0] * (vision.tile // vision.patch)
            x = linear(tiles.patches.to(patch.weight.dtype), patch.weight.flatten(1), patch.bias)
            x = x + encoder.embeddings.position_embedding(places + tiles.positions[..., 1])
            for layer in encoder.layers:
                x = layer(x, None)
            return encoder.post_layernorm(x).reshape(count, -1, vision.feature_size)

        weight = encoder.patch_embed.proj.weight
        over_frames = weight.float().sum(2).flatten(1).to(weight.dtype)
        x = linear(tiles.patches.flatten(0, 1).to(weight.dtype), over_frames)
        # As one sequence, which the attention that it is given splits again.
        bounds, rope = torch.tensor([0, len(x)]), self.rope(x, tiles.positions.flatten(0, 1))
        for index, layer in enumerate(encoder.layers):
            span = (vision.window * vision.merge) ** 2 if vision.windowed and vision.windowed[index] else patches
            x = layer(x, cu_seqlens=bounds, position_embeddings=rope, attend=attend_within(span, tiles.is_real))
        return x.reshape(count, -1, vision.feature_size)


class Projector(Component):
    kind = PROJECTOR

    def _build(self, body: Part) -> list[nn.Module]:
        whole = empty_model(body.base)
        projector = getattr(whole, "multi_modal_projector", None) or getattr(whole, "connector", None)
        self.projector: Any = projector or whole.visual.merger
        return []

    def _compute(self, features: Tensor) -> Tensor:
        vision, features = self.arch.vision, features.to(next(self.projector.parameters()).dtype)
        assert vision
        if vision.family == "idefics3":  # its pixel shuffle is done: a token's patches lie side by side
            return self.projector.modality_projection(features)
        return self.projector(features.reshape(-1, vision.hidden_size)).unflatten(0, features.shape[:2])
