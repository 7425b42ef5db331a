"""The images of a model that only transformers knows, through that model's own processor. It imports torch."""

import inspect
import json
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor  # the top level's may need torchvision

from jaxrl.data.images.base import FIRST_LIMIT, Cut, Processor, Size
from jaxrl.data.images.files import ImageFile
from jaxrl.engine.sequences import SizedImage
from jaxrl.errors import InputError, as_input_error
from jaxrl.formats.files import read_json_if_present
from jaxrl.formats.huggingface import CONFIG_FILE, IMAGE_FILE, PROCESSOR_FILE
from jaxrl.formats.names import HfConfig
from jaxrl.models.listed import TOKEN_TYPES, ImageInputs
from jaxrl.models.model import Model

LARGE = ImageFile("", b"", "", (4096, 4096))
# The keys in a config for the tokens that a chat template puts before and after a placeholder.
FRAME = [(f"image_{side}_token_id", f"vision_{side}_token_id") for side in ("start", "end")]


class AnyProcessor(Processor):
    """An image is one tile, whose pixels are all that the model's processor makes of that image alone."""

    def __init__(self, model: Model) -> None:
        assert model.base.vision
        super().__init__(model.base.vision, model.image_settings)
        self._model = model
        self._ids_of = lru_cache(4096)(lambda size: self._process(Image.new("RGB", size))[0])

    @cached_property
    def mark(self) -> str:  # type: ignore[override]
        config = self._model.base.config
        start, end = ([config[key] for key in keys if config.get(key) is not None][:1] for keys in FRAME)
        return "".join(self._tokenizer.convert_ids_to_tokens([*start, self.vision.token_ids[0], *end]))

    @property
    def framed_mark(self) -> str:  # type: ignore[override]
        return self.mark

    def within(self, pixels: int) -> HfConfig:
        return {FIRST_LIMIT: pixels}

    def cut(self, size: Size) -> Cut:
        return Cut((size,))

    def largest(self) -> SizedImage:
        return self.image(LARGE)

    def ids(self, image: ImageFile, encode: Callable[[str], list[int]]) -> list[int]:
        return self._ids_of(self.scaled_size(image))

    def image(self, image: ImageFile) -> SizedImage:
        tokens = self._ids_of(self.scaled_size(image)).count(self.vision.token_ids[0])
        rgb_tiles = partial(self._scaled, image)
        return SizedImage(image.digest, self._sizing, ((1, tokens),), partial(self._tiles, rgb_tiles), rgb_tiles)

    def _scaled(self, image: ImageFile) -> list[Image.Image]:
        return [image.open().resize(self.scaled_size(image))]

    def _normalised(self, tile: Image.Image) -> Any:
        return self._process(tile)[1]

    def _process(self, image: Image.Image) -> tuple[list[int], ImageInputs]:
        """The ids that replace the image's placeholder, and the model's other inputs for it."""
        processor = self._inner
        with as_input_error(f"the processor of {self._model} refuses its image", ValueError):
            inputs = self._call(processor, image, self._placeholder)
        return inputs.pop("input_ids")[0].tolist(), inputs

    @staticmethod
    def _call(processor: Any, image: Image.Image, text: str) -> ImageInputs:
        options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
        outputs = processor(images=[[image]], text=[text], **options)
        return {name: tensor.numpy() for name, tensor in outputs.items() if name != "attention_mask"}

    @cached_property
    def _tokenizer(self) -> Any:
        """A tokenizer of its own, since a processor may add tokens to it."""
        return transformers.AutoTokenizer.from_pretrained(self._model.tokenizer_folder, trust_remote_code=False)

    @cached_property
    def _placeholder(self) -> str:
        return self._tokenizer.convert_ids_to_tokens(self.vision.token_ids[0])

    @cached_property
    def _inner(self) -> Any:
        """transformers' processor. It is opened for the first image, so a job on text needs none."""
        with as_input_error(f"it has images, and the processor of {self._model} does not load", Exception):
            processor, image = self._load(), Image.new("RGB", (224, 224))
            alone, longer = (self._call(processor, image, self._placeholder + more) for more in ("", " a"))
        is_image = alone["input_ids"] == self.vision.token_ids[0]
        unknown = [name for name, x in alone.items() if x.shape != longer[name].shape and name != "input_ids"]
        if unknown := [name for name in unknown if name not in TOKEN_TYPES or (alone[name] != is_image).any()]:
            raise InputError(f"it has images, for which {self._model} needs a {unknown[0]} that jaxrl cannot make")
        return processor

    def _load(self) -> Any:
        """Loads it without its parts for video and sound, which need torchvision and other packages."""
        base, settings = self._model.base, self._model.image_settings
        name = read_json_if_present(base.folder / PROCESSOR_FILE).get(
            "processor_class", settings.get("processor_class")
        )
        config_class = transformers.CONFIG_MAPPING[base.config["model_type"]]
        kind = getattr(transformers, name) if name else transformers.PROCESSOR_MAPPING[config_class]
        with TemporaryDirectory() as folder:  # older releases ignore settings that come as an argument
            for file, content in ((CONFIG_FILE, base.config), (IMAGE_FILE, settings)):
                Path(folder, file).write_text(json.dumps(content))
            images = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        parts = dict.fromkeys(kind.get_attributes())
        unchecked: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        parts |= {"tokenizer": self._tokenizer, "image_processor": images}
        saved, taken = kind.get_processor_dict(base.folder)[0], inspect.signature(kind.__init__).parameters
        return unchecked(**{key: value for key, value in saved.items() if key in taken} | parts)
