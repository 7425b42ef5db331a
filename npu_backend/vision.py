"""transformers' vision encoders and projectors, on the tiles that both engines are given."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from jaxrl.engine.roles import Part
from jaxrl.engine.tiles import Tiles
from jaxrl.formats.names import PROJECTOR, VISION_ENCODER
from jaxrl.models.vision import Merger, Vision
from npu_backend.attention import attend_within
from npu_backend.component import Component
from npu_backend.decoder import empty_model
from npu_backend.devices import to_device


class VisionEncoder(Component):
    kind = VISION_ENCODER

    def _build(self, body: Part) -> list[nn.Module]:
        whole = empty_model(body.base)
        self.tower: Any = nn.Module()  # its tensors are `tower.*`
        if visual := getattr(whole, "visual", None):
            self.tower.patch_embed, self.tower.layers = visual.patch_embed, visual.blocks
            if hasattr(visual, "pos_embed"):
                self.tower.pos_embed = visual.pos_embed
        else:
            siglip = getattr(whole, "vision_tower", None) or whole.vision_model
            self.tower.embeddings, self.tower.layers = siglip.embeddings, siglip.encoder.layers
            self.tower.post_layernorm = siglip.post_layernorm
            siglip.config._attn_implementation = "sdpa"  # its tiles have no padding
        return list(self.tower.layers)

    def _compute(self, tiles: Tiles) -> Tensor:
        """Returns the features, [tiles, tokens, feature_size]."""
        vision = self.arch.vision
        assert vision
        x, kept = self._embed(vision, tiles), []
        rope = _rope(vision, tiles.positions) if vision.has_rope else None
        for index, layer in enumerate(self.tower.layers):
            if rope is None:
                x = layer(x, None)
            else:  # Qwen's layers take one sequence, which the attention that they are given splits again
                is_windowed = vision.windowed and vision.windowed[index]
                attend = attend_within(
                    (vision.window * vision.merge) ** 2 if is_windowed else x.shape[1], tiles.is_real
                )
                bounds = torch.tensor([0, tiles.is_real.numel()])
                x = layer(x.flatten(0, 1), cu_seqlens=bounds, position_embeddings=rope, attend=attend).view(x.shape)
            kept += [x] * (index in vision.deepstack)
        if vision.paths.last_norm:
            x = self.tower.get_submodule(vision.paths.last_norm)(x)
        if vision.pools:
            x = x.unflatten(1, (-1, vision.merge**2)).mean(2)
        return torch.cat([output.reshape(len(x), -1, vision.token_size) for output in (x, *kept)], -1)

    def _embed(self, vision: Vision, tiles: Tiles) -> Tensor:
        """A convolution whose stride is its size is a matmul, and over equal frames one with their weights' sum."""
        convolution = self.tower.get_submodule(vision.paths.patches)
        weight = convolution.weight.float().reshape(vision.hidden_size, 3, -1, vision.patch**2).sum(2).flatten(1)
        dtype = convolution.weight.dtype
        x = linear(tiles.patches.to(dtype), weight.to(dtype), convolution.bias)
        if vision.table_side:
            table = self.tower.get_submodule(vision.paths.position_table)
            x = x + (table(tiles.corners) * tiles.shares[..., None]).sum(-2).to(dtype)
        return x


def _rope(vision: Vision, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines for all patches in a row. transformers' module for them differs from release to release."""
    angles = positions.flatten(0, 1)[..., None].float() * to_device(vision.rope_frequencies, positions.device)
    angles = torch.cat([angles.flatten(1)] * 2, -1)
    return angles.cos(), angles.sin()


class Projector(Component):
    kind = PROJECTOR

    def _build(self, body: Part) -> list[nn.Module]:
        whole = empty_model(body.base)
        if visual := getattr(whole, "visual", None):
            self.projector: Any = visual.merger
            self.projector.deepstack = getattr(visual, "deepstack_merger_list", None)
        else:
            self.projector = getattr(whole, "multi_modal_projector", None) or whole.connector
        return []

    def _compute(self, features: Tensor) -> Tensor:
        """Returns each merger's embeddings, side by side."""
        vision, features = self.arch.vision, features.to(next(self.projector.parameters()).dtype)
        assert vision
        parts = zip(vision.mergers, features.split(vision.token_size, -1), strict=True)
        return torch.cat([self._merge(merger, x) for merger, x in parts], -1)

    def _merge(self, merger: Merger, x: Tensor) -> Tensor:
        """A projector's own `forward` would join or pool the patches, which the encoder has done."""
        module = self.projector.get_submodule
        if norm := merger.norm:
            x = module(norm.path)(x.unflatten(-1, (-1, norm.size))).flatten(-2)
        if merger.matrix:
            return x @ getattr(self.projector, merger.matrix)
        for path in merger.linears[:-1]:
            x = gelu(module(path)(x))
        return module(merger.linears[-1])(x)
