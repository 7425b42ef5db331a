"""The score head that LLaMA-Factory keeps in a file beside a model or an adapter."""

from pathlib import Path

from jaxrl.errors import InputError
from jaxrl.formats.names import SCORE, SCORE_BIAS
from jaxrl.formats.pickled import open_pickles
from jaxrl.formats.tensors import Stored, open_tensors

FILES = ("value_head.safetensors", "value_head.bin")
NAMES = {"v_head.summary.weight": SCORE, "v_head.summary.bias": SCORE_BIAS}


def open_value_head(folder: Path) -> dict[str, Stored]:
    """The head's tensors under a sequence classifier's names, or nothing if the folder has none."""
    for name, open_file in zip(FILES, (open_tensors, open_pickles), strict=True):
        if (folder / name).is_file():
            tensors = open_file(folder / name)
            if missing := NAMES.keys() - tensors.keys():
                raise InputError(f"{folder / name} lacks the tensor {max(missing)}.")
            return {ours: tensors[theirs] for theirs, ours in NAMES.items()}
    return {}


def is_critic(folder: Path) -> bool:
    """Whether the head is the critic of LLaMA-Factory's PPO. Only the run's log tells that from a reward model."""
    places = (folder, folder.parent) if folder.name.startswith("checkpoint-") else (folder,)
    logs = (log for place in places for log in place.glob("trainer_log.jsonl"))
    lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
    return any('"reward":' in line and '"reward": null' not in line for line in lines)
