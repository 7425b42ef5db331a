"""A vLLM platform plugin that lets the CUDA wheel of vLLM 0.35.0 serve on a CPU. Only the server imports it.

It stands in for the missing CPU kernels in plain torch: attention, the random draw and the keeping of indices. The HTTP
server, scheduler, prefix cache, model, LoRA and loading of weights are vLLM's own. It leans on private names, so it
fits no other release.

`slots` maps a request's place in the batch to its row in vLLM's tables. There are no draft tokens.
"""

import os
from importlib import metadata
from itertools import pairwise

import torch

RELEASE = "0.35.0"
KERNELS = dict.fromkeys(["init_cpu_memory_env", "get_scheduler_metadata"], lambda *_: None)
KERNELS |= dict.fromkeys(["gelu_quick", "gelu_tanh", "gelu_tanh_and_mul"])  # layers look these up, and never call them

# The image processors need torchvision's transforms. Its compiled part needs CUDA, and it asks for these as it loads.
for _name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")


def kernel(function):
    KERNELS[function.__name__] = function
    return function


def spans(slots, starts):
    """Each request's row in the tables, and where its tokens start and end in the batch."""
    return [(slot, *span) for slot, span in zip(slots.tolist(), pairwise(starts.tolist()), strict=False)]


@kernel
def gather_block_table_cpu(table, out, slots, counts, _):
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


@kernel
def compute_slot_mapping_cpu(table, out, slots, starts, positions, page, enabled, filler):
    out.fill_(filler)
    for slot, a, b in spans(slots, starts) if enabled else ():
        out[a:b] = table[slot, positions[a:b] // page] * page + positions[a:b] % page


@kernel
def prepare_prefill_inputs_cpu(ids, _, slots, starts, history, prompt_lengths, done):
    for slot, a, b in spans(slots, starts):
        if done[slot] < prompt_lengths[slot]:
            ids[a:b] = history[slot, done[slot] :][: b - a]


@kernel
def prepare_pos_seq_lens_cpu(slots, starts, done, positions, lengths):
    lengths.zero_()
    for row, (slot, a, b) in enumerate(spans(slots, starts)):
        positions[a:b] = done[slot] + torch.arange(b - a)
        lengths[row] = done[slot] + b - a


@kernel
def prepare_mrope_positions_cpu(positions, of_prompts, offsets, slots, starts, prompt_lengths, done):
    axes = len(positions)
    for slot, a, b in spans(slots, starts):
        if done[slot] < prompt_lengths[slot]:
            positions[:, a:b] = of_prompts[axes * slot : axes * (slot + 1), done[slot] :][:, : b - a]
        else:
            positions[:, a:b] = done[slot] + offsets[slot] + torch.arange(b - a)


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, slots, newest, starts, lengths, prompt_lengths, *_):
    ends = starts[1 : len(slots) + 1].long() - 1
    answering = lengths[: len(slots)] > prompt_lengths[slots]
    ids[ends[answering]] = newest[slots[answering], 0].int()
    return ends


@kernel
def post_update_cpu(slots, done, newest, counts, picked, has_picked, _, starts, history, totals):
    for row, (slot, a, b) in enumerate(spans(slots, starts)):
        done[slot] += b - a
        if has_picked[row]:
            newest[slot] = history[slot, totals[slot]] = token = int(picked[row, 0])
            totals[slot] += 1
            if counts is not None:
                counts[slot, token] += 1


@kernel
def get_prompt_logprobs_token_ids_cpu(_, starts, slots, done, history):
    return torch.cat([history[slot, done[slot] + 1 :][: b - a] for slot, a, b in spans(slots, starts)]).long()


@kernel
def apply_logit_bias_cpu(logits, slots, _, allowed_counts, allowed, counts, ids, biases, __, stop_counts, *___):
    assert not stop_counts[slots].any(), "min_tokens is not stood in for"
    for row, slot in enumerate(slots.tolist()):
        if allowed_counts[slot]:
            logits[row, ~torch.isin(torch.arange(logits.shape[1]), allowed[slot, : allowed_counts[slot]])] = -torch.inf
        logits[row, ids[slot, : counts[slot]].long()] += biases[slot, : counts[slot]]


@kernel
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, is_untempered, *_):
    def pick(row, slot, position):
        temperature = float(temperatures[slot])
        if not temperature:
            return row.argmax()
        source = torch.Generator().manual_seed(hash((int(seeds[slot]), position)) % 2**63)
        probabilities = (row.float() / (temperature if is_untempered else 1)).softmax(-1)
        return torch.multinomial(probabilities, 1, generator=source)[0]

    return torch.stack(list(map(pick, logits, slots.tolist(), positions.tolist())))


@kernel
def cpu_attn_reshape_and_cache(k, v, keys, values, places, *_):
    real, page = (places >= 0).nonzero()[:, 0], keys.shape[2]
    for new, cache in ((k, keys), (v, values)):
        cache[places[real] // page, :, places[real] % page] = new[real]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **rest):
    assert not rest["softcap"], "only causal attention, with or without a window, is stood in for"
    for row, (a, b) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[row])
        pages = block_table[row, : -(-length // key_cache.shape[2])]
        k, v = (x[pages].transpose(0, 1).flatten(1, 2)[None, :, :length] for x in (key_cache, value_cache))
        distances = torch.arange(length - (b - a), length)[:, None] - torch.arange(length)
        seen = (distances >= 0) & (distances < (rest["sliding_window"] if rest["sliding_window"] > 0 else length))
        q = query[None, a:b].transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
        output[a:b] = mixed[0].transpose(0, 1)


def plugin():
    assert metadata.version("vllm") == RELEASE, f"this plugin fits only vLLM {RELEASE}"
    return f"{__name__}.TorchPlatform"


def __getattr__(name):
    """Defines the platform late, because vLLM imports this module while it is still importing its platforms."""
    if name != "TorchPlatform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuArchEnum, CpuPlatform

    class TorchPlatform(CpuPlatform):
        simple_compile_backend = "eager"  # no C++ compiler is needed

        @classmethod
        def get_cpu_architecture(cls):
            return CpuArchEnum.OTHER  # selects the model runner that needs no Triton

        @classmethod
        def check_and_update_config(cls, vllm_config):
            super().check_and_update_config(vllm_config)
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # a spawned engine would import everything again

        @classmethod
        def import_kernels(cls):
            for name, function in KERNELS.items():
                setattr(torch.ops._C, name, function)

        @classmethod
        def register_triton_kernel_overrides(cls):
            from vllm import _cpu_ops

            _cpu_ops.cpu_attention_with_kv_cache = attention

    globals()[name] = TorchPlatform
    return TorchPlatform
