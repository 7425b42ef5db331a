"""One seed gives the same episodes on both engines, on any mesh, in any order of the tools, and after a kill."""

import json
import shutil
import signal
from functools import partial

import pytest

import jaxrl
from tests import tiny, warm
from tests.models import small

pytestmark = pytest.mark.slow

# With a whole call as one token, random weights make calls too.
CALLS = tuple(f'<tool_call>{{"name":"spell","arguments":{{"count":{n}}}}}</tool_call>' for n in (0, 1, 3, '"x"'))
TEMPLATE = (
    "{% for m in messages %}<{{ 'assistant' if m.role == 'assistant' else 'user' }}> "
    "{{ m.content | replace('b', '') if m.role == 'assistant' else m.content }} "
    "{% for x in m.tool_calls %}{{ x.function.name }} {{ x.function.arguments.values() | join(' ') }} {% endfor %}"
    "<end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CODE = '''
import os, random, time, zlib

def dawdle():
    time.sleep(float(os.environ.get("MOST_SECONDS", 0)) * random.SystemRandom().random())

def spell(count: int):
    """Says a word several times.

    Args:
        count: How often.
    """
    dawdle()
    return "d " * (3 // count)

class Game:
    def reset(self, seed):
        dawdle()
        self.random = random.Random(seed)
        return self.random.choice([" a", " b c"])

    def step(self, text):
        dawdle()
        return self.random.choice(["e", "f g"]), text.count("a"), self.random.random() < 0.3

def digest(completion_ids):
    """The logs hold only a few episodes. This puts every token of the policy's into a metric."""
    return [zlib.crc32(bytes(ids)) % 1009 for ids in completion_ids]
'''
DRAWING = '''
import numpy as np
from PIL import Image

def picture(seed):
    random = np.random.default_rng(seed)
    return Image.fromarray(random.integers(256, size=(*random.integers(4, 12, 2), 3), dtype=np.uint8))

def spell(count: int):
    """Draws a picture.

    Args:
        count: Which one.
    """
    return [picture(3 // count), "d"]

class Game:
    def reset(self, seed):
        self.seed = seed
        return [" a", picture(seed)] if seed % 2 else None

    def step(self, text):
        self.seed += 1
        return ["e", picture(self.seed)] if self.seed % 3 else "f g", text.count("a"), False
'''
JOBS = {
    "PPO": ["algorithm={normalize_scores: true}"],
    "XPO": ["algorithm={name: xpo, replay_updates: 1, alpha: 0.01}", "rollout.history=rerender"],
    "GRPO": ["algorithm={name: grpo, group_size: 2}", "rollout.history=rerender"],
    "RLOO": ["algorithm={name: rloo, group_size: 2}"],
    "online DPO": ["algorithm={name: online_dpo}", "model.lora=null", "train.learning_rate=1e-3"],
}


@pytest.fixture
def words(tmp_path):
    """Returns the words of the command for a job."""
    model = tiny.save_model(tmp_path / "model", words=tiny.WORDS[:8] + CALLS, template=TEMPLATE)
    (code := tmp_path / "game.py").write_text(CODE)
    rollout = {"tools": [f"{code}:spell"], "tool_call_parser": "hermes", "environment": f"{code}:Game"}
    rollout |= {"environment_api": "gym", "max_turns": 4, "max_turn_tokens": 3, "max_new_tokens": 40}
    shared = [
        str(tiny.save_job(tmp_path, model)),
        f"rollout={json.dumps(rollout)}",
        f"rewards=[{{function: '{code}:digest', weight: 0}}]",
        f"data.eval={tmp_path / 'prompts.jsonl'}",
        "train.steps=3",
        "train.adam_eps=1e-4",  # or Adam turns the rounding of a gradient near zero into a whole step
    ]
    return lambda folder, *settings: [*shared, *settings, f"output_dir={tmp_path / folder}"]


def train(words):
    return jaxrl.train(jaxrl.load_config(words[0], words[1:]))


def assert_same_episodes(found, expected):
    for name in ("samples.jsonl", "eval_samples.jsonl"):
        ours, theirs = ([row["messages"] for row in tiny.read_rows(run / name)] for run in (found, expected))
        assert ours == theirs
    tiny.assert_same_run(found, expected)
    first = tiny.metrics_of(expected)[0]
    assert first["turns"] > 2 and first["tool_calls"] > first["tool_errors"] > 0


@pytest.mark.torch
@pytest.mark.parametrize("job", [job if job == "XPO" else tiny.long(job) for job in JOBS])
def test_both_engines_play_the_same_episodes_whichever_call_ends_first(words, job, monkeypatch):
    expected = train(words("jax", *JOBS[job]))
    monkeypatch.setenv("MOST_SECONDS", "0.02")
    assert_same_episodes(train(words("torch", *JOBS[job], "backend=torch", "rollout.batch_size=5")), expected)


@pytest.mark.long
@pytest.mark.parametrize("job", JOBS)
def test_a_mesh_plays_the_episodes_of_one_device(words, job, use_devices):
    expected = train(words("one", *JOBS[job]))
    use_devices(8)
    assert_same_episodes(train(words("eight", *JOBS[job], "mesh={data: 2, fsdp: 2, tensor: 2}")), expected)


@pytest.mark.long
@pytest.mark.parametrize("job", ["PPO", "XPO"])
def test_two_processes_play_the_episodes_of_one(words, job, backend, tmp_path):
    ranks = warm.start_ranks(backend, 2, "train", *words("two", *JOBS[job], f"backend={backend}", "mesh.fsdp=2"))
    assert warm.statuses(*ranks) == [0, 0]
    assert_same_episodes(tmp_path / "two", train(words("one", *JOBS[job])))


@pytest.mark.long
@pytest.mark.parametrize("job", ["PPO", "XPO"])
def test_a_killed_run_plays_the_episodes_of_an_undisturbed_one(words, job, backend, tmp_path):
    settings, slow = [*JOBS[job], f"backend={backend}", "train.save_every=1"], {"MOST_SECONDS": "0.02"}
    kill = partial(warm.die_at, f"{tiny.ENGINES[backend]}.update", 5)
    for before, status in ((kill, -signal.SIGKILL), (None, 0)):
        assert warm.statuses(warm.start("train", *words("killed", *settings), variables=slow, before=before)) == [
            status
        ]
    assert_same_episodes(tmp_path / "killed", train(words("undisturbed", *settings)))


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "job"),
    [("Qwen2.5-VL", "GRPO"), ("Idefics3", "PPO"), ("Qwen3.5-MoE", "PPO"), ("Qwen3-VL", "GRPO"), ("Gemma 3", "GRPO")],
)
def test_a_vision_model_is_trained_on_the_images_that_it_was_shown(words, job, name, on, family, tmp_path):
    model = shutil.copytree(family(name), tmp_path / "vision")
    parts = "{% for part in m.content %}{% set text = part.get('text', 'MARK') %}".replace("MARK", small.mark_of(name))
    content = "{{ m.content | replace('b', '') if m.role == 'assistant' else m.content }} "
    template = TEMPLATE.replace(content, parts + content.replace("m.content", "text") + "{% endfor %}")
    small.save_tokenizer(model, name, template, tiny.WORDS[:8] + CALLS)
    (tmp_path / "game.py").write_text(CODE + DRAWING)
    settings = [*JOBS[job], *on(name), f"model.path={model}", f"data.eval={tmp_path / 'rows.jsonl'}", "train.steps=2"]
    settings += ["rollout.max_new_tokens=150", "model.vision_tower=lora", "train.rehearse=true"]

    expected = train(words("jax", *settings))
    assert all(row["sampler_gap"] < 1e-4 for row in tiny.metrics_of(expected) if "loss" in row)
    rows = [row for name in ("samples.jsonl", "eval_samples.jsonl") for row in tiny.read_rows(expected / name)]
    messages = [message for row in rows for message in row["messages"][1:]]
    assert {message["role"] for message in messages if "<image>" in message["content"]} >= {"tool", "user"}
    ranks = warm.start_ranks("torch", 2, "train", *words("torch", *settings, "backend=torch", "mesh.fsdp=2"))
    assert warm.statuses(*ranks) == [0, 0]
    assert_same_episodes(tmp_path / "torch", expected)
