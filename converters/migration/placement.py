"""How the other tool would have spread a job over devices: DeepSpeed's and accelerate's files, FSDP and Ray."""

from pathlib import Path

from converters.migration.translator import FlagTable, FlagTranslator
from jaxrl.config.yaml_text import read_yaml
from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object

MESHES = {0: {"fsdp": 1}, 1: {}, 2: {}, 3: {"data": 1}}  # by ZeRO stage
# The accelerate files that TRL ships: their processes, and the ZeRO stage that they amount to.
PROFILES = {"single_gpu": (1, None), "multi_gpu": (8, 0), "fsdp1": (8, 3), "fsdp2": (8, 3)}
PROFILES |= {f"zero{stage}": (8, stage) for stage in (1, 2, 3)}
COUNTS = ("num_gpus", "nproc_per_node", "num_processes", "ray_num_workers")
FLAGS = FlagTable(
    mapped={
        " ".join(COUNTS): "The devices that multiply the batch size, in place of the visible ones",
        "deepspeed": "`mesh`: ZeRO 3 shards over all devices, 1 and 2 are `auto`, and 0 replicates",
        "fsdp": "`mesh`, as ZeRO 3",
        "accelerate_config config_file": "The devices and the `mesh` of that file, or of TRL's profile of that name",
    },
    ignored={
        "fsdp_config parallelism_config accelerator_config use_deepspeed use_fsdp multi_gpu": "`mesh` places the model",
        "ddp_timeout ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph "
        "local_rank": "ranks take one path, and cluster.timeout ends a stall",
        "master_addr master_port main_process_ip main_process_port num_machines machine_rank gpu_ids ray_init_kwargs "
        "ray_run_name ray_storage_path resources_per_worker placement_strategy": (
            "the job runs on the devices that it is started on"
        ),
    },
)


def devices_of(flags: FlagTranslator) -> int:
    """The number of devices that the tool would have used."""
    return next(filter(None, map(flags.count, COUNTS)), None) or _accelerate(flags)[0] or flags.devices


def translate_mesh(flags: FlagTranslator) -> None:
    stage, sharding = _accelerate(flags)[1], {option.lower() for text in flags.texts("fsdp") for option in text.split()}
    if sharding - {"false"}:
        stage = 0 if "no_shard" in sharding else 3
    if path := flags.text("deepspeed"):
        stage = _zero_stage(Path(path))
    if stage is None:
        flags.note("nothing is sharded unless memory demands it")
    else:
        flags.put(
            "mesh", MESHES[stage], f"as ZeRO stage {stage}. Other settings have no effect, and nothing is offloaded"
        )


def _accelerate(flags: FlagTranslator) -> tuple[int | None, int | None]:
    """The processes and the ZeRO stage of accelerate's config, where it gives them."""
    if not (name := flags.text("accelerate_config") or flags.text("config_file")):
        return None, None
    if name in PROFILES and not Path(name).is_file():
        return PROFILES[name]
    settings = read_yaml(Path(name))
    kind, deepspeed = settings.get("distributed_type"), settings.get("deepspeed_config") or {}
    processes = "1" if kind == "NO" else str(settings.get("num_processes") or 0)
    stage = str(deepspeed.get("zero_stage", 2)) if isinstance(deepspeed, dict) else ""
    if not processes.isdecimal() or stage not in map(str, MESHES):
        raise InputError(f"{name} is not an accelerate config with a number of processes and a ZeRO stage from 0 to 3.")
    if path := deepspeed.get("deepspeed_config_file"):
        stage = str(_zero_stage(Path(str(path))))
    return int(processes), {"DEEPSPEED": int(stage), "FSDP": 3, "MULTI_GPU": 0}.get(str(kind))


def _zero_stage(path: Path) -> int:
    settings = read_json_object(path)
    zero, optimiser = (settings.get(key) or {} for key in ("zero_optimization", "optimizer"))
    if not isinstance(zero, dict) or zero.get("stage", 0) not in (0, 1, 2, 3) or not isinstance(optimiser, dict):
        raise InputError(f"{path} is not a DeepSpeed config with a ZeRO stage from 0 to 3.")
    if "scheduler" in settings or str(optimiser.get("type", "adamw")).lower() not in ("adam", "adamw"):
        raise InputError(f"{path} has a scheduler or optimizer of its own, which would change the result. Remove it.")
    return int(zero.get("stage", 0))
