"""A config.json as its makers wrote it, which leaves much to defaults, reads as transformers' full form of it does."""

import copy

import pytest

from jaxrl.errors import InputError
from jaxrl.formats.stacks import stack_name, stages_of, unstacked
from jaxrl.models.configs import read_architecture
from tests.models import small

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 13}
TEXT = SIZES | {"vocab_size": 99, "num_attention_heads": 32}
OLD_MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
DELTA = small.DELTA | {"full_attention_interval": 3}
SPARSE = {
    "qwen3_moe": TEXT | small.EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [3], "sliding_window": 7},
    "qwen3_5_text": TEXT | DELTA,
    "qwen3_5_moe": {"text_config": TEXT | DELTA | small.EXPERTS | {"shared_expert_intermediate_size": 8}},
    "qwen3_vl": {"text_config": TEXT | {"rope_scaling": OLD_MROPE, "rope_theta": 5e6}, "tie_word_embeddings": True},
    "qwen3_vl_moe": {"text_config": TEXT | small.EXPERTS | {"tie_word_embeddings": False}},
    "gemma3_text": SIZES | {"rope_local_base_freq": 500, "rope_scaling": None, "sliding_window_pattern": 4},
    "gemma3": {"text_config": SIZES | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 9}},
}


@pytest.mark.torch
@pytest.mark.parametrize("kind", SPARSE)
def test_what_a_config_leaves_out_is_transformers_default(kind):
    from transformers import AutoConfig

    config = SPARSE[kind] | ({"vision_config": {"patch_size": 14}} if "text_config" in SPARSE[kind] else {})
    full = AutoConfig.for_model(kind, **copy.deepcopy(config)).to_dict()
    assert read_architecture("sparse", config | {"model_type": kind}) == read_architecture("full", full)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention"]}, "for each of 13 layers"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 13}, "must say linear_attention or full_attention"),
        ("qwen3_moe", {"num_experts_per_tok": 5}, "from 1 to 4"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "cannot write text"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_type": "dynamic"}}}, "dynamic RoPE"),
    ],
)
def test_a_config_that_the_decoder_would_misread_is_refused(kind, change, message):
    with pytest.raises(InputError, match=message):
        read_architecture("model.path", SPARSE[kind] | change | {"model_type": kind})


@pytest.mark.parametrize(
    ("kinds", "stacks"),
    [
        ("a", ["*"]),
        ("aaaa", ["*"]),
        ("dddaddda", ["*4+0", "*4+1", "*4+2", "*4+3"]),
        ("abbb", ["*", "*1+1"]),
        ("dadadad", ["*2+0", "*2+1", "*1+6"]),
    ],
)
def test_layers_lie_in_one_stack_for_each_place_in_a_pattern(kinds, stacks):
    found = [stack for stage in stages_of(kinds) for stack in stage]
    assert list(map(stack_name, found)) == stacks
    for stack in found:
        assert unstacked(f"a.layers.{stack_name(stack)}.b", len(stack)) == [f"a.layers.{n}.b" for n in stack]
    assert [n for stage in stages_of(kinds) for turn in zip(*stage, strict=True) for n in turn] == [*range(len(kinds))]
