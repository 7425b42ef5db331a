"""What the first release trained through transformers, which goes on that way.

It built the causal LM of a config, read no image, and trained or adapted routers and vision encoders like any other
weights. Its tensors have the names of transformers' modules, also in families that the engines have since gained.
"""

from pathlib import Path

from jaxrl.formats.files import read_json_if_present
from jaxrl.formats.huggingface import CONFIG_FILE, STAMP_FILE
from jaxrl.formats.names import HfConfig
from jaxrl.formats.prequantised import settings_of
from jaxrl.formats.tensors import INDEX_FILE, MODEL_FILE, open_tensors

BUILT_IN = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "glm", "glm4", "chatglm"),
    *("qwen2_vl", "qwen2_5_vl", "paligemma", "idefics3", "smolvlm"),
)


def was_built_in(config: HfConfig) -> bool:
    return config.get("model_type") in BUILT_IN and not settings_of(config)


def goes_on_as_first_release(folder: Path) -> bool:
    """Whether `folder` was trained in that way, and needs it. A whole model does only if it lacks its encoder."""
    stamp, config = (read_json_if_present(folder / name) for name in (STAMP_FILE, CONFIG_FILE))
    if not stamp or not stamp.get("as_first_release", True):
        return False
    names = read_json_if_present(folder / INDEX_FILE).get("weight_map")
    if not names and (folder / MODEL_FILE).is_file():
        names = open_tensors(folder / MODEL_FILE, with_codes=True)
    if not names:  # an adapter, a checkpoint's description, Orbax's form, or a hub model that is not fetched yet
        return not config or folder.name == "description" or (folder / "orbax").is_dir()
    return "vision_config" in config and not any("vision" in name or "visual" in name for name in names)
