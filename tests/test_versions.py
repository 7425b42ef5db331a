"""jaxrl installs beside the torch and transformers of Ascend's images, and says what they cannot do."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from tokenizers import Tokenizer, models, pre_tokenizers

from jaxrl.data.chat.calls import CallParser
from jaxrl.data.chat.wrapping import END, WrappedEncoder, wrapped
from jaxrl.errors import InputError
from jaxrl.models import versions
from jaxrl.models.model import find_model
from tests import tiny
from tests.models.listed_models import MODELS

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LINES = [*PROJECT["dependencies"], *(line for extra in PROJECT["optional-dependencies"].values() for line in extra)]
ALLOWED = {needed.name.lower(): needed.specifier for needed in map(Requirement, LINES) if needed.specifier}
# Of the images of verl, vllm-ascend and LLaMA-Factory, with what their transformers and their other pins call for.
IN_IMAGES = {
    "torch": ["2.10.0+cpu"],
    "torch-npu": ["2.10.0", "2.10.0.post7"],
    "transformers": ["5.8.0", "5.14.1"],
    "huggingface-hub": ["1.33.0"],
    "tokenizers": ["0.22.2"],
    "accelerate": ["1.11.0"],
    "pillow": ["11.3.0"],
}


@pytest.mark.parametrize("name", IN_IMAGES)
def test_installing_keeps_what_an_ascend_image_has(name):
    assert list(ALLOWED[name].filter(IN_IMAGES[name])) == IN_IMAGES[name]


@pytest.fixture
def oldest_transformers(monkeypatch):
    monkeypatch.setattr(versions, "installed_transformers", lambda: Version("5.8.0"))


def test_tool_calls_name_the_transformers_that_they_need(oldest_transformers):
    with pytest.raises(InputError, match=r"needs transformers 5\.16 or later, and 5\.8\.0 is installed"):
        CallParser.of(None, "auto")


@pytest.mark.torch
@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"model_type": "unheard_of", "transformers_version": "5.12.0.dev0"}, "needs transformers 5.12 or later"),
        ({"model_type": "unheard_of", "transformers_version": "5.8.1"}, "is no causal LM"),
        ({"model_type": "gemma4"} | MODELS["Gemma 4 MoE"][1], "needs transformers 5.13"),
    ],
)
def test_so_does_a_model_that_transformers_runs(oldest_transformers, tmp_path, changes, problem):
    (tmp_path / "config.json").write_text(json.dumps(changes))
    with pytest.raises(InputError, match=problem):
        _ = find_model("model.path", str(tmp_path)).architecture


@pytest.mark.torch
def test_a_config_from_a_newer_transformers_gets_a_warning(oldest_transformers, tmp_path, capsys):
    tiny.save_model(tmp_path, model_type="cohere", transformers_version="5.9.0")
    assert find_model("model.path", str(tmp_path)).architecture.layers == 2
    assert "was saved by transformers 5.9, and 5.8.0 may read" in capsys.readouterr().err


@tiny.needs("transformers", "5.27", "may not sanitise chats")
@pytest.mark.parametrize("splitter", [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.ByteLevel()])
def test_a_wrapped_token_gets_the_ids_that_transformers_gives_it(splitter):
    from transformers import PreTrainedTokenizerFast
    from transformers.utils.chat_template_utils import encode_marked_chat

    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate("ab<>\n▁ĠĊ")}, []))
    inner.pre_tokenizer = splitter
    inner.add_special_tokens(["<a>"])
    inner.add_tokens(["<b>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner)
    text = "<a>" + wrapped(f"a<a><b> b<{END}a>", re.compile("<[ab]>")) + f"a <{END}b><b>"
    ids = WrappedEncoder(tokenizer)(text)
    assert ids == encode_marked_chat(tokenizer, text)
    assert [token for token in tokenizer.convert_ids_to_tokens(ids) if len(token) > 1] == ["<a>", "<b>"]
