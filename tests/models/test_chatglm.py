"""GLM-4-9B-Chat's original files load as they are, and none of their code runs."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxrl
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.errors import InputError
from jaxrl.formats.peft import Lora
from jaxrl.formats.tiktoken import PIECES
from jaxrl.models.configs import read_architecture
from jaxrl.trainer.saved_models import open_model
from tests import tiny
from tests.models import chatglm, small

pytestmark = pytest.mark.torch


def test_the_tokens_are_tiktokens(family):
    import tiktoken

    theirs = tiktoken.Encoding("glm", pat_str=PIECES, mergeable_ranks=chatglm.RANKS, special_tokens=chatglm.ID)
    ours, random = Tokenizer(open_model("model.path", str(family("chatglm")))), np.random.default_rng(0)
    pieces = [*"abc 12\n'é你\x00\xad", "'S", "<|user|>"]
    for text in ("".join(random.choice(pieces, 12)) for _ in range(300)):
        ids = ours.encode_raw(text).tolist()
        assert ids == [chatglm.ID["[gMASK]"], chatglm.ID["<sop>"], *theirs.encode(text, allowed_special="all")]
        assert ours.decode(ids[2:], controls=True) == text


def test_a_turn_ends_with_the_next_header_and_a_completions_line_break_is_not_its_text(configure, on):
    encoder = configure.job(*on("chatglm"), "backend=torch").worker.encoder
    turns = [{"role": role, "content": "x"} for role in ("user", "assistant") * 2]
    dialogue = read_dialogue({"messages": turns})
    text = encoder.sequence(dialogue, dialogue.completions[0], with_history=True)
    assert encoder.tokenizer.decode(text.ids[text.loss_mask], controls=True) == "\nx<|user|>\nx<|endoftext|>"
    assert encoder.completion_text(dialogue, list(b"\n\nx")) == "\nx"
    with pytest.raises(InputError, match="would leave out its tools"):
        encoder.prompt_ids(read_dialogue({"messages": turns, "tools": [{"name": "f"}]}))


def test_ppo_goes_on_from_a_fused_adapter_with_a_fused_reward_and_exports_it_fused(
    configure, backend, on, family, tmp_path
):
    import torch

    start, reward = (
        chatglm.save_adapter(tmp_path / name, family("chatglm"), n) for n, name in enumerate(("sft", "rm"))
    )
    head = {
        "v_head.summary.weight": np.linspace(-1, 1, 32, dtype=np.float32)[None],
        "v_head.summary.bias": np.float32([0.5]),
    }
    tiny.save_file(head, reward / "value_head.safetensors")
    config = configure(*on("chatglm"), f"model.adapter={start}", f"rewards=[{{adapter: {reward}}}]")
    final, job = jaxrl.train(config) / "final", tiny.loaded_job(config, step=2)

    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (start, final))
    assert before.keys() == after.keys() and all((before[name] != after[name]).any() for name in before)
    targets = json.loads((final / "adapter_config.json").read_text())["target_modules"]
    assert targets == ["dense", "dense_4h_to_h", "dense_h_to_4h", "query_key_value"]

    examples, tokens = job.train.examples, len(chatglm.RANKS) + len(chatglm.CONTROLS)
    rollout = job.worker.roll_out(examples, [POLICY], job.clock(1))
    for found, adapter in (
        (rollout.sampler_logprobs, final),
        (job.engine.forward(REFERENCE, rollout.batch).logprobs, start),
    ):
        expected = small.chosen_logprobs(chatglm.twin(adapter), examples, rollout.batch, tokens=tokens).detach()
        np.testing.assert_allclose(found, expected, atol=1e-4)
    ids = job.worker.rewards[0].score.encode(rollout.completions[0]).ids[:-1]  # as it is read
    hidden = chatglm.twin(reward).model(torch.tensor(ids[None]).long())[0][0, -1].detach().numpy()
    assert rollout.rewards[0, 0] == pytest.approx(head["v_head.summary.weight"][0] @ hidden + 0.5, abs=1e-4)


def test_every_weight_is_exported_under_its_original_name(configure, on, family):
    final = jaxrl.train(configure(*on("chatglm"), "backend=torch", "model.lora=null")) / "final"
    original = load_file(family("chatglm") / "model.safetensors").keys() - {"transformer.rotary_pos_emb.inv_freq"}
    assert load_file(final / "model.safetensors").keys() == original
    assert configure.job(*on("chatglm"), "backend=torch", f"model.path={final}", "model.lora.targets=[query_key_value]")


def test_rank_8_on_the_full_size_trains_as_many_values_as_in_llama_factory():
    sizes = {
        "hidden_size": 4096,
        "ffn_hidden_size": 13696,
        "kv_channels": 128,
        "num_layers": 40,
        "num_attention_heads": 32,
    }
    arch = read_architecture("GLM-4-9B", chatglm.CONFIG | sizes)
    shapes = arch.tensor_shapes(("value",), Lora(8, 16, arch.targets()))
    assert sum(math.prod(shape) for name, shape in shapes.items() if "lora" in name or "score" in name) == 21_180_417
