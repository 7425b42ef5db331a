"""Model folders that transformers loads, and the value head that LLaMA-Factory keeps in one, or beside an adapter."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxrl.errors import InputError
from jaxrl.formats.experts import experts_for_file
from jaxrl.formats.files import copy_files, read_json_if_present, read_json_object, write_json, write_text
from jaxrl.formats.names import EMBEDDING, HEAD, SCORE, SCORE_BIAS, HfConfig, for_file
from jaxrl.formats.prequantised import unquantised
from jaxrl.formats.tensors import INDEX_FILE, SHARD_BYTES, Stored, open_pickles, open_tensors, write_shards

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
STAMP_FILE = "jaxrl.json"  # beside what jaxrl trained: the step, whether its head was untied, and how it reads text
IMAGE_FILE, PROCESSOR_FILE, TEMPLATE_FILE = "preprocessor_config.json", "processor_config.json", "chat_template.json"
PROCESSOR_FILES = (IMAGE_FILE, PROCESSOR_FILE, "video_preprocessor_config.json")
CHATGLM_CODE = "*_chatglm.py"  # copied for those who load the result, and never run
JINJA_FILES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
FAST_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *JINJA_FILES)
SLOW_TOKENIZER_FILES = ("tokenizer.model", "added_tokens.json", "vocab.json", "merges.txt", CHATGLM_CODE)
TOKENIZER_FILES = (*FAST_TOKENIZER_FILES, *SLOW_TOKENIZER_FILES, *PROCESSOR_FILES, TEMPLATE_FILE)
VALUE_HEAD_FILES = {"value_head.safetensors": open_tensors, "value_head.bin": open_pickles}
TRAINER_LOG = "trainer_log.jsonl"  # LLaMA-Factory's
TIED = "tie_word_embeddings"
ROWS_AT_ONCE = 4096
MTP = "mtp."  # starts the names of the layers for multi-token prediction, which serve only speculative decoding
VALUE_HEAD_NAMES = {"v_head.summary.weight": SCORE, "v_head.summary.bias": SCORE_BIAS}


def write_model(
    folder: Path,
    tensors: Mapping[str, Stored],
    like: Path,
    shard_bytes: int = SHARD_BYTES,
    listed: tuple[HfConfig, Mapping[str, Stored]] | None = None,
) -> None:
    """Writes the weights, with the configs and the tokenizer of the model in the folder `like`.

    For a model that runs through transformers, `listed` has the config and the tensors as its files are to hold them.
    """
    config = read_json_object(like / CONFIG_FILE)
    config, stored = listed or (config, as_stored(config, tensors))
    write_weights(folder, stored, shard_bytes)
    write_description(folder, tensors, like, config)


def as_stored(config: HfConfig, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """A model's tensors with the names and layouts of its family's files."""
    return for_file(config, experts_for_file(config, tensors))


def write_weights(folder: Path, stored: Mapping[str, Stored], shard_bytes: int = SHARD_BYTES) -> None:
    split = write_shards(folder, "model", stored, shard_bytes)
    if split.is_sharded:
        write_json(folder / INDEX_FILE, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})


def write_description(folder: Path, tensors: Mapping[str, Stored], like: Path, config: HfConfig | None = None) -> None:
    """Writes all of a model but its weights: the configs and the tokenizer of the one in the folder `like`."""
    copy_files(like, folder, (GENERATION_FILE, *TOKENIZER_FILES))
    # transformers loads in the dtype named here, and a base's bfloat16 would round the training away.
    dtype = max(tensors.values(), key=lambda tensor: tensor.size).dtype.name
    config = _in_dtype(with_vocabulary_of(unquantised(config or read_json_object(like / CONFIG_FILE)), tensors), dtype)
    write_json(folder / CONFIG_FILE, as_classifier(config) if SCORE in tensors else config)


def with_vocabulary_of(config: HfConfig, tensors: Mapping[str, Stored]) -> HfConfig:
    """The config, with the rows that the embedding has, and untied if the head differs. An adapter may change both."""
    if _may_be_tied(config) and has_own_head(tensors):
        config = untied(config)  # other loaders go by the config alone
    text = config.get("text_config") or config
    key = "padded_vocab_size" if "padded_vocab_size" in text else "vocab_size"
    # The head tells first, since Llama 3.2 Vision embeds more ids than its vocab_size.
    if EMBEDDING not in tensors or (rows := tensors.get(HEAD, tensors[EMBEDDING]).shape[0]) == text.get(key):
        return config
    return config | ({key: rows} if text is config else {"text_config": text | {key: rows}})


def _in_dtype(config: HfConfig, dtype: str) -> HfConfig:
    """The config with this dtype, also for each part of the model that names its own."""
    named = {"dtype": dtype, "torch_dtype": dtype}
    parts = {key: _in_dtype(x, dtype) for key, x in config.items() if isinstance(x, dict) and x.keys() & named.keys()}
    return config | parts | named


def has_own_head(tensors: Mapping[str, Stored]) -> bool:
    """Whether a model holds both a head and an embedding, and they differ in any value."""
    if HEAD not in tensors or EMBEDDING not in tensors:
        return False
    head, embedding, rows = tensors[HEAD], tensors[EMBEDDING], tensors[HEAD].shape[0]
    parts = ((slice(start, min(start + ROWS_AT_ONCE, rows)),) for start in range(0, rows, ROWS_AT_ONCE))
    return head.shape != embedding.shape or not all(np.array_equal(head.read(x), embedding.read(x)) for x in parts)


def was_trained_tied(folder: Path) -> bool:
    """Whether jaxrl trained what is in `folder` without untying a head. The first release never untied one."""
    stamp = read_json_if_present(folder / STAMP_FILE)
    return bool(stamp) and not stamp.get("is_untied")


def untied(config: HfConfig) -> HfConfig:
    """The config of the same model with a head of its own."""
    text = {"text_config": untied(config["text_config"])} if config.get("text_config") else {}
    return config | text | {TIED: False}


def _may_be_tied(config: HfConfig) -> bool:
    """Whether it says so, or is of a family that is tied unless it says otherwise."""
    says = config.get(TIED, "gemma" in str(config.get("model_type")))
    return bool(says or (config.get("text_config") or {}).get(TIED))


def as_classifier(config: HfConfig) -> HfConfig:
    """The config of the same model with a score head of one label."""
    kinds = r"(Text)?(ForCausalLM|ForConditionalGeneration|ForSequenceClassification|(LMHead)?Model)$"
    # The classifier on a vision-language family's decoder alone is named like Gemma3TextForSequenceClassification.
    ending = "Text" * config["model_type"].endswith("_text") + "ForSequenceClassification"
    names = [re.sub(kinds, ending, name) for name in config.get("architectures") or ()]
    if len(config.get("id2label") or ()) != 1:
        config = config | {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return config | {"architectures": names or [f"{config['model_type'].title().replace('_Text', '')}{ending}"]}


def missing_classifier(config: HfConfig) -> str | None:
    """A sentence for the user, if transformers has no class for this model with a score head."""
    import transformers  # its `dir` lists every class, and imports none

    name = as_classifier(config)["architectures"][0]
    return None if name in dir(transformers) else f"transformers has no {name}, so only jaxrl loads this reward model."


def prefer_tokenizer(source: Path, folder: Path) -> None:
    """Copies a tokenizer over the base's. An adapter may come with the template and EOS that it was trained with."""
    if (source / "tokenizer_config.json").exists():
        for template in list(folder.rglob("*.jinja")):
            template.unlink()  # it would win over a template in that file
    copy_files(source, folder, (*TOKENIZER_FILES, GENERATION_FILE, STAMP_FILE))


def write_template(folder: Path, template: str) -> None:
    """Makes `template` the chat template of the tokenizer and any processor in `folder`, in place of all they had."""
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    write_text(folder / JINJA_FILES[0], template)
    for file in (folder / "tokenizer_config.json", folder / PROCESSOR_FILE, folder / TEMPLATE_FILE):
        if "chat_template" in (settings := read_json_if_present(file)):
            write_json(file, settings | {"chat_template": template})
    # Or a vision model's would give way to its base's, if it is for text alone.
    file = folder / "tokenizer_config.json"
    write_json(file, read_json_if_present(file) | {"was_trained_with_template": True})


def read_image_settings(folder: Path) -> HfConfig:
    """The image processor's settings. transformers 5 nests them in the processor's file, and reads that first."""
    nested = read_json_if_present(folder / PROCESSOR_FILE).get("image_processor")
    return nested or read_json_if_present(folder / IMAGE_FILE)


def write_image_settings(folder: Path, settings: HfConfig) -> None:
    write_json(folder / IMAGE_FILE, settings)
    if "image_processor" in (processor := read_json_if_present(folder / PROCESSOR_FILE)):
        write_json(folder / PROCESSOR_FILE, processor | {"image_processor": settings})


def open_value_head(folder: Path) -> dict[str, Stored]:
    """The value head's tensors under a sequence classifier's names, or nothing if the folder has none."""
    for name, open_file in VALUE_HEAD_FILES.items():
        if (folder / name).is_file():
            tensors = open_file(folder / name)
            if missing := VALUE_HEAD_NAMES.keys() - tensors.keys():
                raise InputError(f"{folder / name} lacks the tensor {max(missing)}.")
            return {ours: tensors[theirs] for theirs, ours in VALUE_HEAD_NAMES.items()}
    return {}


def is_critic(folder: Path) -> bool:
    """Whether a value head is the critic of LLaMA-Factory's PPO. Only the run's log tells that from a reward model."""
    places = (folder, folder.parent) if folder.name.startswith("checkpoint-") else (folder,)
    logs = (log for place in places for log in place.glob(TRAINER_LOG))
    lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
    return any('"reward":' in line and '"reward": null' not in line for line in lines)
