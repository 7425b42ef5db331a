import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrl
from docs import generate
from jaxrl.api import run_on_backend
from jaxrl.cli import main
from jaxrl.trainer.job import prepare
from tests import scripted, tiny
from tests.converters.migration.test_scenarios import save_value_head, write

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
COMMANDS = {"jaxrl": [], "python -m jaxrl.launch": ["train"], "python -m converters": ["convert"]}


def test_the_generated_tables_are_up_to_date():
    assert [page.name for page, text in generate.pages().items() if page.read_text() != text] == [], "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], file


def run_page(name, monkeypatch, capfd, *shorter):
    """Our own commands run in this process, which has done the imports, and all else in a shell."""
    for block in re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL):
        if "<<" in block:
            subprocess.run(
                block, shell=True, check=True, env=os.environ | {"PATH": f"{Path(sys.executable).parent}:/bin"}
            )
            continue
        for line in block.replace("\\\n", "").splitlines():
            piped, command, output = re.fullmatch(r"(?:echo '(.*)' \| )?(.*?)(?: > (\S+))?", line).groups()
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((piped or "").encode())))
            (start,) = filter(command.startswith, COMMANDS)
            words = [*COMMANDS[start], *shlex.split(command.removeprefix(start))]
            capfd.readouterr()
            assert main([*words, *(shorter if words[0] == "train" else ())]) == 0, capfd.readouterr()
            if output:
                Path(output).write_text(capfd.readouterr().out)


@pytest.mark.torch
def test_the_tool_and_the_environment_of_the_page_on_agents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)
    for name in ("tools.py", "job.yaml", "counter.py", "counter.yaml"):
        Path(name).write_text(next(block for block in blocks if block.startswith(f"# {name}")))
    tiny.write_rows(Path("products.jsonl"), [{"prompt": "What is 317 times 29?", "answer": "9193"}])
    tiny.write_rows(Path("targets.jsonl"), [{"target": 7}])
    model = scripted.save_agent(tmp_path, "qwen2_5")  # it reads bytes, so its prompts are long

    def played(path, *turns):
        config = jaxrl.load_config(path, {"model.path": model, "data.eval_size": 0, "data.max_prompt_tokens": 1000})
        worker = (job := run_on_backend(config, prepare)).worker
        ids = [worker.encoder.tokenizer.inner.encode(f"{turn}<|im_end|>") for turn in turns]
        scripted.answer_with(monkeypatch, lambda request: ids[scripted.turn_of(request)])
        (record,) = worker.roll_out_held_out(job.train.examples, 0, 1, job.clock(0)).records()
        return record["messages"][2]["content"], record["reward"]

    assert played("job.yaml", scripted.call("multiply", a=317, b=29), "It is 9193.") == ("9193", 1)
    assert played("counter.yaml", scripted.call("add", amount=7), "Done.") == ("7", 1)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A small model under the name of a real one."""
    monkeypatch.chdir(tmp_path)

    def stand_in(name):
        Path(name).parent.mkdir(exist_ok=True)
        return tiny.save_model(Path(name), controls=(*tiny.CONTROLS, "<|im_start|>", "<|im_end|>"))

    return stand_in


@pytest.mark.slow
def test_the_first_run(stand_in, monkeypatch, capfd):
    stand_in("HuggingFaceTB/SmolLM2-135M-Instruct")
    run_page("first-run.md", monkeypatch, capfd, "train.steps=1")
    assert Path("both.html").exists() and Path("merged/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("page", ["from-llama-factory.md", "from-trl.md"])
def test_moving_from_another_tool(stand_in, reward_model, monkeypatch, capfd, page):
    base, _ = map(stand_in, ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"))
    write("data/dataset_info.json", {"alpaca_en_demo": {"file_name": "alpaca.json"}})
    for name, rows in {
        "data/alpaca": [{"instruction": "a", "output": "b"}],
        "prompts": tiny.PAIRS,
        "pairs": tiny.PAIRS,
    }.items():
        write(f"{name}.json", rows)
    Path("saves").mkdir()
    save_value_head(tiny.save_adapter(Path("saves/reward"), base))
    shutil.copytree(reward_model, "my-reward-model")
    run_page(page, monkeypatch, capfd, "train.steps=1", "rollout.max_new_tokens=4", "backend=torch")
    assert main(["train", "job.yaml", "train.steps=1", "backend=torch"]) == 0
