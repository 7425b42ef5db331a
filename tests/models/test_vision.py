"""What is new in the vision encoders of Qwen3 and Gemma 3. test_families.py compares them with transformers."""

import numpy as np
import pytest

import jaxrl
from jaxrl.engine.tiles import lay_out
from jaxrl.errors import InputError
from jaxrl.models.configs import read_architecture
from jaxrl.trainer.step import take_step
from tests import tiny
from tests.models import small


def vision_of(name, encoder=None, **changes):
    kind, config = small.FAMILIES[name]
    changes |= {"model_type": kind, "vision_config": config["vision_config"] | (encoder or {})}
    return read_architecture(name, config | changes).vision


@pytest.mark.torch
@pytest.mark.parametrize("grid", [(1, 1), (1, 5), (4, 3)])
def test_the_position_table_is_resized_as_torch_resizes_an_image(grid):
    import torch

    vision, patches = vision_of("Qwen3-VL", {"num_position_embeddings": 25}), tuple(2 * side for side in grid)
    table = np.random.default_rng(0).normal(size=(5, 5))
    tiles = lay_out(vision, [np.zeros((*(2 * side for side in patches), 3))], (1, 64))
    resized = torch.nn.functional.interpolate(
        torch.tensor(table)[None, None], patches, mode="bilinear", align_corners=True
    )[0, 0].numpy()
    expected = resized[tiles.positions[..., 0], tiles.positions[..., 1]] * tiles.is_real
    np.testing.assert_allclose((table.ravel()[tiles.corners] * tiles.shares).sum(-1), expected, atol=1e-6)


def test_a_config_whose_encoder_cannot_be_built_is_refused():
    for layers in ([1, 0], [0, 3]):
        with pytest.raises(InputError, match="deepstack_visual_indexes must rise"):
            vision_of("Qwen3-VL", {"deepstack_visual_indexes": layers})
    with pytest.raises(InputError, match="must split 16 patches into equal squares"):
        vision_of("Gemma 3", mm_tokens_per_image=9)
    assert vision_of("Qwen3.5", {"deepstack_visual_indexes": [0]}).deepstack == ()


@pytest.mark.torch
def test_a_projector_with_no_linear_layer_cannot_be_adapted(configure, on):
    with pytest.raises(InputError, match="has no linear layer to adapt"):
        configure.job(*on("Gemma 3"), "model.projector=lora")


@pytest.mark.torch
@pytest.mark.long
@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 3"])
def test_a_job_on_text_leaves_the_vision_encoder_alone(configure, backend, family, monkeypatch, name):
    job = configure.job(f"model.path={family(name)}")
    monkeypatch.setattr(job.engine, "encode_tiles", None)
    take_step(job, 1)
    assert not [path for path in job.engine.weights() if "/tower." in path or "/projector." in path]


@pytest.mark.torch
@pytest.mark.long
def test_an_adapter_keeps_the_template_for_text_that_it_was_trained_with(configure, family, tmp_path):
    (tmp_path / "text.jinja").write_text("l " + tiny.TEMPLATE)
    settings = [*configure.using("sft"), "backend=torch", "train.steps=1"]
    config = configure(*settings, f"model.path={family('Gemma 3')}", f"data.chat_template={tmp_path / 'text.jinja'}")
    following = configure.job(*settings, f"model.path={jaxrl.train(config) / 'final'}")
    assert following.train.examples[0].ids[0] == small.ID["l"]
