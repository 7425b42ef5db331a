"""The real SmolVLM, against transformers' processor and model."""

import os
from dataclasses import replace
from importlib import resources

import numpy as np
import pytest
from PIL import Image

from jaxrl.config.roles import REFERENCE
from jaxrl.engine.packing import pack
from jaxrl.jax_backend.forward import hidden_states
from tests import tiny

pytestmark = [pytest.mark.torch, pytest.mark.slow]

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@tiny.needs("transformers", "5.18", "loads no processor of SmolVLM without torchvision")
def test_the_tokens_pixels_and_logits_of_a_photo_are_transformers(configure, tmp_path):
    import torch
    import transformers

    photo = resources.files("matplotlib") / "mpl-data" / "sample_data" / "grace_hopper.jpg"
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Who is this?", "image": os.fspath(photo)}])
    job = configure.job(f"model.path={SMOLVLM}", "algorithm.name=xpo", "data.max_image_pixels=262144")
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Who is this?"}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    (example,), renderer = job.train.examples, job.worker.encoder

    tiled = replace(
        renderer, processor=type(renderer.processor)(renderer.processor.vision, processor.image_processor.to_dict())
    )
    theirs = processor(text=text, images=[Image.open(photo)], return_tensors="np")
    assert tiled.chat(example.dialogue, example.dialogue.prompt, True).tolist() == theirs["input_ids"][0].tolist()
    tiles = np.stack(tiled.prompt_images(example.dialogue).images[0].tiles()).transpose(0, 3, 1, 2)
    assert len(tiles) == 17 and np.abs(tiles - theirs["pixel_values"][0]).max() < 1e-6

    processor.image_processor = type(processor.image_processor).from_dict(job.policy.image_settings)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    with torch.no_grad():
        expected = model(**processor(text=text, images=[Image.open(photo)], return_tensors="pt")).logits[0].numpy()
    features, decoder = (
        job.engine._vision.of([REFERENCE], [example.prompt_images]),
        job.engine.roles[REFERENCE].bind({}),
    )
    packed, _ = pack([[features.layout.decoder_input(example.ids, example.prompt_images)]], 128)
    hidden = hidden_states(decoder, np.float32, packed, *features.gather(packed), job.engine.layout.during("packed"))
    error = np.abs(hidden[0, : len(example.ids)] @ decoder.token_head.weight[...].T - expected).max()
    print(f"SmolVLM's logits: {error:.1e}")
    assert error < 1e-3
