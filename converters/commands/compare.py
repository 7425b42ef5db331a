"""The commands that only read."""

import numpy as np

from converters.commands.sources import Source, open_source
from jaxrl.errors import log
from jaxrl.formats.huggingface import open_value_head
from jaxrl.formats.names import SCORE, from_file
from jaxrl.formats.peft import ranks_among
from jaxrl.formats.tensors import Stored
from jaxrl.run.folder import RunFolder


def inspect(source: str, tensors: bool) -> None:
    """Say what a folder holds."""
    opened = open_source(source)
    log.result(f"{source} is {opened.kind}.")
    for label, fact in _facts(opened).items():
        log.result(f"  {label:12} {fact}")
    if tensors:
        log.result("")
        for name, tensor in (opened.checkpoint.state() if opened.checkpoint else opened.policy).tensors.items():
            log.result(f"{tensor.dtype.name:9} {list(tensor.shape)!s:16} {name}")


def diff(first: str, second: str, tolerance: float) -> int:
    """Print the largest difference in each tensor. Exit status 1 if any differs.

    Two checkpoints are compared whole, with Adam's state. Of anything else, the policy's weights are compared.
    """
    one, other = open_source(first), open_source(second)
    checkpoints = [source.checkpoint for source in (one, other) if source.checkpoint]
    ours, theirs = one.policy.tensors, other.policy.tensors
    if len(checkpoints) == 2:
        ours, theirs = (checkpoint.state().tensors for checkpoint in checkpoints)
    for family in (checkpoint.job.base_config for checkpoint in checkpoints):
        ours, theirs = from_file(family, ours), from_file(family, theirs)  # an adapter's file does not say its family
    names, differing = ours.keys() | theirs.keys(), 0
    for name in sorted(names):
        if name not in ours or name not in theirs:
            finding, is_same = f"only in {first if name in ours else second}", False
        elif ours[name].shape != theirs[name].shape:
            finding, is_same = f"shapes {list(ours[name].shape)} and {list(theirs[name].shape)}", False
        else:
            largest = _largest_difference(ours[name], theirs[name])
            finding, is_same = f"{largest:.3g}", largest <= tolerance
        differing += not is_same
        log.result(f"{finding:>9}  {name}")
    log.result(f"{differing} of {len(names)} tensors differ{f' by more than {tolerance:g}' if tolerance else ''}.")
    return int(differing > 0)


def _largest_difference(first: Stored, second: Stored) -> float:
    """Returns the largest absolute difference, or NaN if only one of the two holds a NaN somewhere."""
    dtype = np.float64 if 8 in (first.dtype.itemsize, second.dtype.itemsize) else np.float32
    one, other = (tensor.whole().astype(dtype, copy=False) for tensor in (first, second))
    differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
    return float(np.abs(one[differs] - other[differs]).max(initial=0))


def _facts(source: Source) -> dict[str, str]:
    facts: dict[str, str] = {}
    policy = source.policy
    if checkpoint := source.checkpoint:
        config, state = checkpoint.job.config, checkpoint.state()
        facts["algorithm"] = config.algorithm.name
        facts["step"] = f"{checkpoint.manifest['step']}, after {state.adam_count} optimiser updates"
        facts["written by"] = f"the {checkpoint.backend} engine, in format {checkpoint.manifest['format']}"
        facts["trains"] = " and ".join(dict.fromkeys(name.split("/")[1] for name in state.tensors))
    if source.is_run:
        facts["checkpoints"] = ", ".join(map(str, RunFolder(str(source.folder)).saved_steps()))
    if source.model:
        hf_config = source.model.config
        facts["model"] = ", ".join(hf_config.get("architectures") or [str(hf_config.get("model_type"))])
    else:
        facts["base"] = f"{source.base}{f' at {source.base_revision}' if source.base_revision else ''}"
    if policy.lora:
        facts["LoRA"] = f"rank {policy.lora.rank}, alpha {policy.lora.alpha:g}, on {', '.join(policy.lora.targets)}"
        ranks = ranks_among(policy.tensors)
        facts["modules"] = f"{len(ranks)}, of rank {' or '.join(map(str, sorted(set(ranks.values()))))}"
    if open_value_head(source.folder):
        facts["head"] = "LLaMA-Factory's value head"
    elif SCORE in policy.tensors:
        facts["head"] = "a score head"
    stored = policy.tensors.values()
    dtypes = " and ".join(sorted({tensor.dtype.name for tensor in stored}))
    facts["weights"] = f"{sum(tensor.size for tensor in stored):,} values in {len(stored)} tensors of {dtypes}"
    return facts
