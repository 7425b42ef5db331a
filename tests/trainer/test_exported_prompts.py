"""A trained model is asked, and stops, as it was in its training."""

import json
import shutil

import pytest

import jaxrl
from jaxrl.cli import main
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.torch]


@pytest.fixture
def base(llama, tmp_path):
    """A model whose EOS is not its template's end of turn."""
    base = shutil.copytree(llama, tmp_path / "base")
    for name, change in (("config.json", {"eos_token_id": 0}), ("tokenizer_config.json", {"eos_token": "<unk>"})):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | change))
    return base


def test_raw_text_leaves_a_base_models_eos_as_it_is(configure, base):
    settings = (*configure.using("sft"), f"model.path={base}", "backend=torch")
    ends = [configure.job(*settings, f"data.raw_strings={raw}").policy.end_of_turn for raw in ("true", "false")]
    assert ends == [None, "<end>"]


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_a_base_models_export_stops_at_the_templates_end_of_turn(configure, base, tmp_path, lora):
    import transformers

    settings = (f"model.path={base}", f"model.lora={lora}", "backend=torch", "train.steps=1")
    final = jaxrl.train(configure(*configure.using("sft"), *settings)) / "final"
    folders = [final]
    if lora != "null":
        folders.append(tmp_path / "merged")
        assert main(["convert", "to-hf", *map(str, folders), "--merge"]) == 0
    for folder in folders:
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.EOS, 0]
        assert transformers.AutoTokenizer.from_pretrained(folder).eos_token_id == tiny.EOS
    assert transformers.AutoModelForCausalLM.from_pretrained(folders[-1]).generation_config.eos_token_id[0] == tiny.EOS


def test_generate_asks_with_the_system_prompt_of_the_training_unless_it_is_given_another(configure, tmp_path, capsys):
    run = jaxrl.train(configure(*configure.using("sft"), "data.system=k l", "backend=torch", "train.steps=1"))
    rows = tiny.write_rows(tmp_path / "one.jsonl", [{"prompt": "a"}])

    def system_of(model, *overrides):
        assert main(["generate", str(model), str(rows), "backend=torch", "rollout.max_new_tokens=1", *overrides]) == 0
        prompt = json.loads(capsys.readouterr().out.splitlines()[-1])["prompt"]
        return prompt[0]["content"] if isinstance(prompt, list) else None

    assert system_of(run / "final") == system_of(run / "checkpoints" / "1") == "k l"
    assert [system_of(run / "final", f"data.system={text}") for text in ("j", "null")] == ["j", None]
