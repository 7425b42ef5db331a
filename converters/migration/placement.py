"""How the other tool would have spread a job over devices: DeepSpeed's and accelerate's files, FSDP and Ray."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from converters.migration.translator import TRUTH, FlagTable, FlagTranslator
from jaxrl.config.yaml_text import read_yaml
from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object

MESHES = {0: {"fsdp": 1}, 1: {}, 2: {}, 3: {"data": 1}}  # by ZeRO stage
# The accelerate files that TRL ships: their processes, and the ZeRO stage that they amount to.
PROFILES = {"single_gpu": (1, None), "multi_gpu": (8, 0), "fsdp1": (8, 3), "fsdp2": (8, 3)}
PROFILES |= {f"zero{stage}": (8, stage) for stage in (1, 2, 3)}
COUNTS = ("num_gpus", "nproc_per_node", "num_processes", "ray_num_workers")
SEQUENCE_SIZES = ("hyper_parallel_cp_size", "sequence_parallel_size")  # of LLaMA-Factory, and of its forks
OFFLOADS = ("offload_optimizer_device", "offload_param_device", "fsdp_offload_params")
FLAGS = FlagTable(
    mapped={
        " ".join(COUNTS): "The devices that multiply the batch size, in place of the visible ones",
        "deepspeed": "`mesh`: ZeRO 3 shards over all devices, 1 and 2 are `auto`, and 0 replicates. "
        "`offload_optimizer` and `offload_param` give `train.offload`",
        "fsdp fsdp_config": "`mesh`, as ZeRO 3. `offload` and `cpu_offload` give `train.offload`",
        " ".join(OFFLOADS): "`train.offload`: the optimiser state, or with the parameters every role too. "
        "`nvme` is taken as `cpu`",
        "parallelism_config parallelism_config_cp_size parallelism_config_sp_size " + " ".join(SEQUENCE_SIZES): (
            "`mesh.sequence`. The devices that share a sequence count once in the batch size"
        ),
        "parallelism_config_tp_size": "Only the batch size, in which the devices that share a sequence count once",
        "accelerate_config config_file": "The devices, the `mesh` and the `train.offload` of that file, or of TRL's "
        "profile of that name",
    },
    ignored={
        "accelerator_config use_deepspeed use_fsdp use_parallelism_config multi_gpu": "`mesh` places the model",
        "sequence_parallel_mode parallelism_config_cp_backend parallelism_config_sp_backend": (
            "sequences are sharded as in DeepSpeed-Ulysses"
        ),
        "ddp_timeout ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph "
        "local_rank": "ranks take one path, and cluster.timeout ends a stall",
        "master_addr master_port main_process_ip main_process_port num_machines machine_rank gpu_ids ray_init_kwargs "
        "ray_run_name ray_storage_path resources_per_worker placement_strategy": (
            "the job runs on the devices that it is started on"
        ),
    },
)


class Accelerate(NamedTuple):
    """What accelerate's config says, where it gives it."""

    processes: int | None = None
    stage: int | None = None  # of ZeRO
    options: Mapping[str, Any] = {}  # of the sections that are in use, under the names of `accelerate launch`'s flags


def devices_of(flags: FlagTranslator) -> int:
    """The number of devices that the tool would have given rows of their own. Those that share a row count once."""
    devices = next(filter(None, map(flags.count, COUNTS)), None) or _accelerate(flags).processes or flags.devices
    if devices % (sharing := _sequence_shards(flags) * _parallel_size(flags, "tp_size")):
        raise InputError(
            f"{sharing} devices share each sequence, which does not divide the job's {devices}. "
            "Give their number in --num_processes."
        )
    return devices // sharing


def translate_mesh(flags: FlagTranslator) -> None:
    stage, sharding = _accelerate(flags).stage, _fsdp_options(flags)
    if sharding - {"false"}:
        stage = 0 if "no_shard" in sharding else 3
    if path := flags.text("deepspeed"):
        stage = _zero(Path(path)).get("stage", 0)
    if stage is None:
        flags.note("nothing is sharded unless memory demands it")
    else:
        flags.put("mesh", dict(MESHES[stage]), f"as ZeRO stage {stage}")
    flags.put("mesh.sequence", shards if (shards := _sequence_shards(flags)) > 1 else None)
    flags.put("train.offload", _offloaded(flags), "to the host's memory, while it is idle")


def _sequence_shards(flags: FlagTranslator) -> int:
    shards = _parallel_size(flags, "cp_size") * _parallel_size(flags, "sp_size")
    return int(next(filter(None, map(flags.count, SEQUENCE_SIZES)), shards))


def _parallel_size(flags: FlagTranslator, name: str) -> int:
    """A size of accelerate's ParallelismConfig: from its flag, the Trainer's argument or the config file."""
    flag = f"parallelism_config_{name}"
    size = flags.count(flag) or _mapping(flags, "parallelism_config").get(name) or _accelerate(flags).options.get(flag)
    if not str(size or 1).isdecimal():
        raise InputError(f"parallelism_config: {name} should be a whole number, not {size!r}.")
    return int(size or 1) or 1


def _offloaded(flags: FlagTranslator) -> list[str] | None:
    in_file = _accelerate(flags).options
    options = {name: str(flags.text(name, in_file.get(name))).lower() for name in OFFLOADS}
    if path := flags.text("deepspeed") or in_file.get("deepspeed_config_file"):
        for name, section in _zero(Path(str(path))).items():
            if isinstance(section, dict) and section.get("device", "auto") != "auto":
                options[f"{name}_device"] = section["device"]
    switches = options["fsdp_offload_params"], str(_mapping(flags, "fsdp_config").get("cpu_offload")).lower()
    by_fsdp = any(map(TRUTH.get, switches)) or "offload" in _fsdp_options(flags)
    if by_fsdp or options["offload_param_device"] in ("cpu", "nvme"):
        return ["optimizer", "policy", "critic", "reference", "rewards"]
    return ["optimizer"] if options["offload_optimizer_device"] in ("cpu", "nvme") else None


def _fsdp_options(flags: FlagTranslator) -> set[str]:
    return {option.lower() for text in flags.texts("fsdp") for option in text.split()}


def _mapping(flags: FlagTranslator, flag: str) -> dict[str, Any]:
    """A flag that holds a mapping, or names a JSON file. A file that is not here has no effect."""
    if isinstance(given := flags.given.get(flag), str) and not given.lstrip().startswith("{"):
        return read_json_object(Path(given)) if flags.text(flag) and os.path.isfile(given) else {}  # noqa: PTH113
    return dict(flags.structure(flag, dict))


def _accelerate(flags: FlagTranslator) -> Accelerate:
    if not (name := flags.text("accelerate_config") or flags.text("config_file")):
        return Accelerate()
    if name in PROFILES and not Path(name).is_file():
        return Accelerate(*PROFILES[name])
    settings = read_yaml(Path(name))
    kind, deepspeed = settings.get("distributed_type"), settings.get("deepspeed_config") or {}
    processes = "1" if kind == "NO" else str(settings.get("num_processes") or 0)
    stage = str(deepspeed.get("zero_stage", 2)) if isinstance(deepspeed, dict) else ""
    if not processes.isdecimal() or stage not in map(str, MESHES):
        raise InputError(f"{name} is not an accelerate config with a number of processes and a ZeRO stage from 0 to 3.")
    if path := deepspeed.get("deepspeed_config_file"):
        stage = _zero(Path(str(path))).get("stage", 0)
    sections = (settings.get(f"{section}_config") for section in (str(kind).lower(), "parallelism"))
    options = {key: value for section in sections if isinstance(section, dict) for key, value in section.items()}
    return Accelerate(int(processes), {"DEEPSPEED": int(stage), "FSDP": 3, "MULTI_GPU": 0}.get(str(kind)), options)


def _zero(path: Path) -> dict[str, Any]:
    """The `zero_optimization` section of a DeepSpeed config."""
    settings = read_json_object(path)
    zero, optimiser = (settings.get(key) or {} for key in ("zero_optimization", "optimizer"))
    if not isinstance(zero, dict) or zero.get("stage", 0) not in (0, 1, 2, 3) or not isinstance(optimiser, dict):
        raise InputError(f"{path} is not a DeepSpeed config with a ZeRO stage from 0 to 3.")
    if "scheduler" in settings or str(optimiser.get("type", "adamw")).lower() not in ("adam", "adamw"):
        raise InputError(f"{path} has a scheduler or optimizer of its own, which would change the result. Remove it.")
    return zero
