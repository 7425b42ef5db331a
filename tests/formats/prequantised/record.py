"""Writes cases.safetensors: one weight as each format's own library packs it, and as that library unpacks it.

    pip install --no-deps --target oracles auto-gptq==0.7.1 autoawq==0.2.7.post3 compressed-tensors==0.21.0 loguru
    PYTHONPATH=oracles python tests/formats/prequantised/record.py

A tensor is named CASE/NAME, or CASE/expected. The metadata has each case's quantization_config.
"""

import json
import sys
import tempfile
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import AwqConfig, BitsAndBytesConfig, FbgemmFp8Config, FineGrainedFP8Config

# These packages start by importing names that transformers has removed. Their layers need none of that.
sys.modules |= {name: module_from_spec(find_spec(name)) for name in ("auto_gptq", "awq")}
torch.manual_seed(0)
OUTPUTS, INPUTS = 32, 64  # of a tiny model's down_proj
WEIGHT = torch.randn(OUTPUTS, INPUTS) * torch.rand(OUTPUTS, 1).add(0.5) * torch.rand(INPUTS).add(0.5) / 8


def linear(weight=WEIGHT):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.clone()
    return layer


def ranges(grouped, bits):
    """The scale and the zero point of each group, [outputs, groups]."""
    low, high = grouped.amin(-1), grouped.amax(-1)
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round()


def within_ranges(scales, zeros, bits):
    """The packers expect a weight that has been rounded."""
    return ((WEIGHT / scales + zeros).round().clamp(0, 2**bits - 1) - zeros) * scales


def fp8(**settings):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(**settings)
    tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"weight": WEIGHT})
    return config.to_dict(), tensors, Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32)


def fbgemm():
    """Its kernels need CUDA. Its layer hands the weight and its scales to `_scaled_mm`, which a CPU has too."""
    _, tensors, _ = compressed(type="float", strategy="channel")
    ones = torch.eye(INPUTS).to(torch.float8_e4m3fn), torch.ones(INPUTS, 1)
    product = torch._scaled_mm(
        ones[0], tensors["weight"].T, ones[1], tensors["weight_scale"].T, out_dtype=torch.float32
    )
    return FbgemmFp8Config().to_dict(), tensors, product.T


def mxfp4():
    """Its quantiser needs Triton. Any bytes are valid codes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = torch.randint(256, (3, 10, 2, 16)).byte(), torch.randint(118, 126, (3, 10, 2)).byte()
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"quant_method": "mxfp4"}, {"weight_blocks": blocks, "weight_scales": scales}, expected


def gptq(bits, group_size, desc_act=False, checkpoint_format="gptq"):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    layer = QuantLinear(bits, group_size, INPUTS, OUTPUTS, bias=False)
    groups = layer.g_idx[torch.randperm(INPUTS)] if desc_act else layer.g_idx
    scales, zeros = ranges(WEIGHT[:, groups.argsort()].reshape(OUTPUTS, -1, layer.group_size), bits)
    rounded = linear(within_ranges(scales[:, groups], zeros[:, groups], bits))
    layer.pack(rounded, scales, zeros.clone(), groups)
    layer.autogptq_cuda_available, layer.scales = False, layer.scales.float()
    expected, tensors = layer(torch.eye(INPUTS)).T, layer.half().state_dict()
    if checkpoint_format == "gptq_v2":  # GPTQModel's, in which the zero points lack the offset that `pack` gives them
        layer.pack(rounded, scales, zeros + 1, groups)
        tensors["qzeros"] = layer.qzeros
    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": checkpoint_format}
    return {"quant_method": "gptq", "sym": False} | settings, tensors, expected


def awq(group_size=16):
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    scales, zeros = ranges(WEIGHT.reshape(OUTPUTS, -1, group_size), 4)
    rounded = linear(within_ranges(*(x.repeat_interleave(group_size, 1) for x in (scales, zeros)), 4))
    layer = WQLinear_GEMM.from_linear(rounded, 4, group_size, scales=scales.T, zeros=zeros.T)
    expected = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size).T
    return AwqConfig(group_size=group_size).to_dict(), layer.state_dict(), expected


def compressed(activations=None, **weights):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = torch.nn.Sequential(layer := linear())
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = WEIGHT.reshape(rows, OUTPUTS // rows, columns, -1)
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights)
    for parameter, values in zip((layer.weight_scale, layer.weight_zero_point), found, strict=True):
        parameter.data = values.reshape(parameter.shape)
    if activations:
        layer.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    return config, tensors, layer.weight.data


def four_bit(kind, is_nested, storage=torch.uint8, weight=WEIGHT):
    import bitsandbytes as bnb

    options = {"compress_statistics": is_nested, "quant_type": kind, "quant_storage": storage}
    layer = bnb.nn.Linear4bit(*weight.shape[::-1], bias=False, **options)
    layer.load_state_dict({"weight": weight})
    layer.to("cpu")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested)
    expected = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return config.to_dict(), layer.state_dict(), expected


def eight_bit():
    import bitsandbytes as bnb

    layer = bnb.nn.Linear8bitLt(INPUTS, OUTPUTS, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": WEIGHT})
    tensors = layer.to("cpu").state_dict()
    expected = bnb.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])
    return BitsAndBytesConfig(load_in_8bit=True).to_dict(), tensors, expected


CASES = {
    "fp8": fp8(weight_block_size=(8, 32)),
    "fp8-e8m0": fp8(weight_block_size=(1, 32), scale_fmt="ue8m0"),
    "fbgemm": fbgemm(),
    "mxfp4": mxfp4(),
    "gptq": gptq(4, 16),
    "gptq-desc-act": gptq(4, 16, desc_act=True),
    "gptq-v2": gptq(4, 32, checkpoint_format="gptq_v2"),
    "gptq-8-bit": gptq(8, -1),
    "gptq-2-bit": gptq(2, 32),
    "awq": awq(),
    "compressed-fp8": compressed(type="float", strategy="channel"),
    "compressed-fp8-static": compressed({"type": "float"}, type="float", strategy="tensor"),
    "compressed-fp8-block": compressed(type="float", strategy="block", block_structure=[8, 32]),
    "compressed-int8": compressed({"strategy": "tensor"}, strategy="channel"),
    "compressed-int4": compressed(num_bits=4, strategy="group", group_size=16),
    "compressed-int4-zeros": compressed(num_bits=4, strategy="group", group_size=16, symmetric=False),
    "nf4": four_bit("nf4", is_nested=True),
    "nf4-in-bfloat16": four_bit("nf4", is_nested=False, storage=torch.bfloat16),
    "nf4-blocks-across-rows": four_bit("nf4", is_nested=True, weight=WEIGHT[:7, :40].contiguous()),
    "fp4": four_bit("fp4", is_nested=False),
    "int8": eight_bit(),
}
recorded = {
    f"{case}/{name}": tensor.detach().contiguous().clone()
    for case, (_, tensors, expected) in CASES.items()
    for name, tensor in {**tensors, "expected": expected}.items()
}
metadata = {case: json.dumps(config) for case, (config, *_) in CASES.items()}
save_file(recorded, Path(__file__).with_name("cases.safetensors"), metadata)
for case, (_, _, expected) in CASES.items():
    if expected.shape == WEIGHT.shape:
        print(f"{case} is {(expected - WEIGHT).norm() / WEIGHT.norm():.1%} from the weight")
