"""Each format's own library is the oracle for how its files are read."""

from dataclasses import replace

import numpy as np
import pytest

from jaxrl.errors import InputError
from jaxrl.formats import views
from jaxrl.formats.prequantised import dequantised, method_of, unquantised
from jaxrl.formats.quantised import quantise
from jaxrl.formats.tensors import float_type, held
from tests.formats.prequantised.cases import SETTINGS, recorded


def opened(settings, parts, wrap=held):
    tensors = {f"up.{name}": wrap(x) for name, x in parts.items() if x is not None}
    return dequantised("the model", {"quantization_config": settings}, tensors)


@pytest.mark.parametrize("case", SETTINGS)
def test_a_weight_and_any_slice_of_it_are_what_its_library_unpacks(case, monkeypatch):
    monkeypatch.setattr(views, "VALUES_AT_ONCE", 700)
    parts, expected = recorded(case)
    ((name, weight),) = opened(SETTINGS[case], parts).items()
    assert (name, weight.shape, weight.dtype) == ("up.weight", expected.shape, np.float32)
    for index in [(), np.s_[1:3,], np.s_[2:, 5:37], np.s_[:, 33:34], np.s_[2:2,], np.s_[:, 16:16]]:
        np.testing.assert_allclose(weight.read(index), expected[index], rtol=3e-7, atol=0, strict=True)


@pytest.mark.parametrize("case", ["fp8", "gptq-desc-act", "awq", "compressed-int4-zeros", "nf4", "int8"])
def test_shards_together_read_the_codes_once(case):
    parts, counts = recorded(case)[0], []
    codes = max(parts.values(), key=lambda x: x.nbytes * (x.ndim == 2))

    def counted(array):
        return replace(held(array), read=lambda x: counts.append(array[x].size * (array is codes)) or array[x])

    weight = opened(SETTINGS[case], parts, counted)["up.weight"]
    assert not sum(counts)
    for start in range(0, 32, 8):
        weight.read((slice(start, start + 8),))
    assert sum(counts) == codes.size


def test_the_last_fp8_block_may_be_short():
    codes = np.random.default_rng(0).normal(size=(2, 6, 10)).astype(float_type("float8_e4m3fn"))
    scales = np.arange(1, 13).reshape(2, 2, 3).astype(float_type("bfloat16"))
    settings = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    found = opened(settings, {"gate_up_proj": codes, "gate_up_proj_scale_inv": scales})["up.gate_up_proj"].whole()
    np.testing.assert_array_equal(found, codes.astype(np.float32) * np.kron(scales, np.ones((4, 4)))[:, :6, :10])


def test_a_zero_point_of_zero_wraps_around_in_the_first_format_of_gptq():
    parts = recorded("gptq-v2")[0]
    first, second = (
        opened(
            SETTINGS["gptq-v2"] | {"checkpoint_format": name}, parts | {"qzeros": np.full_like(parts["qzeros"], word)}
        )
        for name, word in (("gptq", -1), ("gptq_v2", 0))
    )
    np.testing.assert_array_equal(first["up.weight"].whole(), second["up.weight"].whole())


def test_weights_take_the_dtype_of_the_model():
    parts, expected = recorded("awq")
    embedding = np.zeros((99, 4), float_type("bfloat16"))
    found = opened(SETTINGS["awq"], parts | {"embedding": embedding, "norm": np.zeros(4, np.float32)})["up.weight"]
    np.testing.assert_array_equal(found.whole(), expected.astype(embedding.dtype), strict=True)


def test_quantising_again_keeps_the_codes_of_bitsandbytes():
    (parts, weight), bfloat16 = recorded("nf4"), float_type("bfloat16")
    codes = quantise("nf4", weight.astype(bfloat16))["codes"][0].T
    theirs = np.stack([parts["weight"] >> 4, parts["weight"] & 15], -1).reshape(weight.shape)
    np.testing.assert_array_equal(np.c_[codes >> 4, codes & 15], theirs)
    parts, weight = recorded("int8")
    np.testing.assert_array_equal(quantise("int8", weight)["codes"], parts["weight"])


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, "quant_method hqq, where jaxrl reads only fp8, "),
        ("gptq", {"quant_method": None}, "no quant_method"),
        ("gptq", {"bits": 3}, "bits 3, where jaxrl reads only 2, 4, 8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ("awq", {"version": "GEMV"}, "version GEMV"),
        ("compressed-int4", {"format": "nvfp4-pack-quantized"}, "format nvfp4-pack-quantized"),
        ("compressed-int4", {"config_groups": {"a": {"weights": {"num_bits": 3}}}}, "num_bits 3"),
        ("compressed-int4", {"transform_config": {"config_groups": {}}}, "a transform_config"),
        ("compressed-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "format sparse-24-bitmask"),
        ("compressed-int4", {"config_groups": 4}, "a value of the wrong kind"),
    ],
)
def test_a_setting_that_is_not_read_is_named(case, changes, message):
    with pytest.raises(InputError, match=f"the model .*{message}"):
        method_of("the model", {"quantization_config": SETTINGS[case] | changes})


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("fp8", "weight_scale_inv", lambda x: None, r"up.weight \(float8_e4m3fn\) belongs to no whole FP8 weight"),
        ("fp8", "weight_scale_inv", lambda x: x[:3], r"up.weight is damaged.* do not cover \(32, 64\)"),
        ("fp8", "weight", lambda x: x.view(np.int8), "up.weight is int8, not float8_e4m3fn"),
        ("mxfp4", "weight_scales", lambda x: None, "up.weight_scales is missing"),
        ("gptq", "qzeros", lambda x: x[:, :3], "3 bits a value"),
        ("gptq", "g_idx", lambda x: x + 1, "g_idx does not fit"),
        ("gptq-desc-act", "g_idx", lambda x: None, "up.g_idx is missing"),
        ("awq", "scales", lambda x: x[:, :16], "up.weight is damaged"),
        ("nf4", "weight", lambda x: x[:-32], "does not fill"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda x: x[:-1], "up.weight is damaged"),
        ("nf4", "weight.quant_map", lambda x: x[:8], "up.weight is damaged"),
        ("int8", "weight_format", lambda x: x + 1, "tiled layout"),
    ],
)
def test_a_damaged_weight_is_named_before_it_is_read(case, name, change, message):
    parts = recorded(case)[0]
    with pytest.raises(InputError, match=message):
        opened(SETTINGS[case], parts | {name: change(parts[name])})


def test_only_the_scales_of_activations_are_left_out():
    names = ("input_scale", "k_scale", "down_proj_activation_scale", "correct_output_scale", "per_expert_scale")
    found = opened(SETTINGS["fp8"], dict.fromkeys(names, np.ones(1, np.float32)))
    assert list(found) == ["up.correct_output_scale", "up.per_expert_scale"]


def test_a_config_loses_its_quantisation_at_any_depth():
    config = {"text_config": {"quantization_config": SETTINGS["awq"], "vocab_size": 2}}
    assert method_of("the model", config).name == "AWQ"
    assert unquantised(config) == {"text_config": {"vocab_size": 2}}
