import base64
import html
import io
import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY
from jaxrl.data.chat.messages import assistant, user
from jaxrl.data.images.files import inspect_image
from jaxrl.rewards.base import Feedback
from jaxrl.rollout.rollout import Rollout
from jaxrl.run.figures import metrics_of
from jaxrl.run.folder import RunFolder
from jaxrl.run.report.charts import Series, chart
from jaxrl.run.report.completions import best_and_worst
from jaxrl.run.report.page import write_report
from jaxrl.run.summary import summarise
from tests import tiny

HOSTILE = '</div><script>document.title = "run"</script><img src=x onerror="document.title = 1">{{ 7 * 7 }}'
# It opens the report in a frame, and writes down what the browser made of it.
PROBE = """<iframe src="report.html" width="1200" height="900" onload="
  const page = this.contentDocument, all = name => [...page.querySelectorAll(name)];
  document.body.textContent = JSON.stringify({
    title: page.title, scripts: all('script').length, text: page.body.innerText,
    images: all('img').map(x => x.naturalWidth), curves: all('polyline').filter(x => x.getBBox().width > 100).length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    fetched: this.contentWindow.performance.getEntriesByType('resource').length})
"></iframe>"""


@pytest.fixture(scope="module")
def trained():
    """Holds the run, once the first test has made it."""
    return []


@pytest.fixture
def run(trained, configure, tmp_path, tmp_path_factory):
    if not trained:
        rows = tiny.write_rows(tmp_path / "held_out.jsonl", [{"prompt": HOSTILE}, {"prompt": "a" * 400}])
        folder = tmp_path_factory.mktemp("reported") / "run"
        trained.append(jaxrl.train(configure(f"data.eval={rows}", "train.steps=3", f"output_dir={folder}")))
    return shutil.copytree(trained[0], tmp_path / "run")


def text_of(page):
    return html.unescape(re.sub(r"<[^>]*>", " ", page.read_text()))


def test_the_report_has_its_parts_and_text_stays_text(run):
    page, text = (run / "report.html").read_text(), text_of(run / "report.html")
    titles = re.findall(r"<figcaption>(.*?)<", page)
    assert {
        "Reward",
        "KL from the reference",
        "Reward against KL",
        "Loss",
        "Entropy per token",
        "Completion length",
        "EOS rate",
    } <= set(titles)
    assert all(part in text for part in (HOSTILE, "before training", "step 3", "rollout", "learning_rate: 0.01"))
    assert not re.search(r"<script|<img|<link|https?:", page)


def test_it_shows_each_reward_and_what_the_evaluations_and_the_rewards_add(run):
    def with_more(row):
        held_out = {"eval/rewards/b<i>": 0.5, "eval/win_rate": 0.5} if "eval/reward" in row else {}
        return row | held_out | {"rewards/b<i>": 0.25, "logged/judge/disagreement": 0.5, "reward_failures/math": 2}

    added = {"rewards/b<i>": 0.75, "pass@1": 0.125, "win_rate": 1, "reference_completion": "the rival"}
    tiny.write_rows(run / "metrics.jsonl", map(with_more, tiny.read_rows(run / "metrics.jsonl")))
    tiny.write_rows(run / "eval_samples.jsonl", [row | added for row in tiny.read_rows(run / "eval_samples.jsonl")])
    write_report([run], run / "report.html")
    page, text = (run / "report.html").read_text(), " ".join(text_of(run / "report.html").split())
    assert "Held out, before Held out, step 3 (best/) Training, step 1 Training, step 3" in text
    assert "b<i> 0.750 ± 0.000 0.750 ± 0.000 0.250 0.250" in text and "pass@1 0.125 ± 0.000" in text
    assert "The reward math timed out or failed on 6 completions" in text and "the reference the rival" in text
    charts = {html.unescape(title): svg for title, svg in re.findall(r"<figcaption>(.*?)<(.*?)</figure>", page, re.S)}
    assert all(style in charts["Reward: b<i>"] for style in ("run0 line", "run0 held-out")) and "<i>" not in page
    assert {"judge/disagreement", "Win rate against the reference"} <= charts.keys()


def rollout_of(scores, texts):
    rewards, roles = np.array(scores, float), [POLICY] * len(scores[0])
    each = {"first": rewards.ravel() / 4, "second": np.where(rewards.ravel() > 1, 1, np.nan)}
    completions = [tiny.completion({"prompt": f"prompt {n // len(roles)}"}, text) for n, text in enumerate(texts)]
    batch = tiny.batch_of([[1]] * len(scores), [[[0]] * len(roles)] * len(scores))
    return Rollout(
        batch, completions, roles, None, rewards > 0, rewards, rewards - (rewards == 0), Feedback(None, each)
    )


def test_the_best_and_the_worst_of_the_widest_group_are_logged_and_shown(run):
    texts = [*"abcdefghijklm", f"start {'x' * 10**5} {HOSTILE}", "o"]
    rollout = rollout_of([[1, 2, 1], [1, np.nan, 4], [np.nan] * 3, [2, 1, 1], [3, 0, 3]], texts)
    folder = RunFolder(str(run))
    folder.samples.path.unlink()
    for step in (1, 2, 3):
        folder.record_step({"step": step, "seconds": 1}, rollout.samples())
    rows = tiny.read_rows(run / "samples.jsonl")[:4]
    assert [(row["completion"], "best" in row) for row in rows] == [
        ("a", False),
        ("d", False),
        ("g", False),
        ("m", True),
    ]
    assert [rows[3]["worst"][key] for key in ("reward", "score", "rewards/second", "eos")] == [0, -1, None, False]
    assert (run / "samples.jsonl").stat().st_size < 8000

    write_report([run], run / "report.html")
    text = " ".join(text_of(run / "report.html").split())
    assert text.count("of one group prompt prompt 4 best · reward 3.000 first 0.750 second 1.000 m worst") == 3
    assert "cut at the length limit · -1.000 after penalties first 0.000 second none start xx" in text
    assert f"xx {HOSTILE}" in text and "<script" not in (run / "report.html").read_text()


def test_the_extremes_are_of_all_the_completions_that_are_trained_on():
    groups = replace(rollout_of([[1, 1], [1, 9], [1, 2]], "abcdef"), surplus=np.array([1]))
    assert ["best" in row for row in groups.samples()] == [False, False, True]
    alone = rollout_of([[2], [2], [2], [2], [3], [1]], "abcdef")
    assert [row["completion"] for row in alone.samples()] == [*"abef"]


def test_without_groups_a_steps_samples_are_compared_and_tied_steps_are_passed_over():
    def pairs(*steps):
        samples = [{"step": n, "completion": "", "reward": x} for n, rewards in enumerate(steps, 1) for x in rewards]
        return [[(x.sample["step"], x.label, x.reward) for x in pair] for pair in best_and_worst(samples, len(steps))]

    assert pairs([1, 1], [0, None, 2, 1], [3, 3]) == [[(2, "best", 2), (2, "worst", 0)]]
    assert [pair[0][0] for pair in pairs(*[[0, 1]] * 9)] == [1, 5, 9]
    assert pairs([1, 1], [2, 2], [None, 1]) == [[(2, "tied", 2), (2, "tied", 2)]]


def test_runs_are_laid_over_each_other_with_the_settings_that_differ(configure, run, tmp_path):
    other = jaxrl.train(configure(*configure.using("sft"), f"output_dir={tmp_path / 'other'}"))
    assert main(["report", str(run), str(other), "-o", str(tmp_path / "both.html")]) == 0
    loss = (tmp_path / "both.html").read_text().partition("<figcaption>Loss")[2].partition("</figure>")[0]
    assert 'class="run0 line"' in loss and 'class="run1 line"' in loss
    assert re.search(r"algorithm\.name +ppo +sft", text_of(tmp_path / "both.html"))
    assert main(["report", str(tmp_path)]) == 2


@pytest.mark.browser
def test_a_browser_draws_it_and_runs_nothing(run, tmp_path):
    (run / "thumbnails").mkdir()
    Image.new("RGB", (40, 30)).save(run / "thumbnails" / "a.jpg")
    samples = tiny.read_rows(run / "eval_samples.jsonl")
    tiny.write_rows(
        run / "eval_samples.jsonl", [x | {"completion": HOSTILE, "thumbnails": ["thumbnails/a.jpg"]} for x in samples]
    )
    (tmp_path / "probe.html").write_text(PROBE)
    assert main(["report", str(run), "-o", str(tmp_path / "report.html")]) == 0
    flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "probe.html").as_uri(),
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", printed, re.DOTALL)[1]))
    assert seen.pop("text").count(HOSTILE) == 5 and seen.pop("curves") >= 9
    assert seen == {"title": "run · jaxrl", "scripts": 0, "images": [40, 40], "overflow": 0, "fetched": 0}


@pytest.mark.torch
def test_logged_completions_keep_their_images(configure, on):
    run = jaxrl.train(configure(*on("Idefics3"), "backend=torch"))
    thumbnails = [name for row in tiny.read_rows(run / "samples.jsonl") for name in row.get("thumbnails", ())]
    shown = set(re.findall(r'data:image/jpeg;base64,([^"]*)', (run / "report.html").read_text()))
    assert thumbnails and set(map(base64.b64decode, shown)) == {(run / name).read_bytes() for name in thumbnails}


def test_a_chart_takes_gaps_constants_and_long_runs():
    assert chart("", "step", [Series(0, [(1, None)])]) is None
    flat = chart("", "step", [Series(0, [(1, 0.0), (2, None), (3, 0.0)])])
    assert [label for _, label in flat.x_ticks] == ["1", "2", "3"] and len(flat.series[0].points) == 2
    assert len(chart("", "step", [Series(0, [(n, n * 1e-9) for n in range(10**5)])]).series[0].points) == 300


@pytest.mark.torch  # for the libraries, which come with the full test environment
def test_the_trackers_get_each_step_once_and_no_secret_reaches_the_folder(configure, tmp_path, monkeypatch):
    from tensorboardX.proto.event_pb2 import Event

    secret = "0123456789abcdef0123456789abcdef01234567"
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "API_KEY": secret,
        "BASE_URL": "http://127.0.0.1:9",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = jaxrl.train(configure("report_to=[tensorboard, wandb]", "train.save_every=1"))
    shutil.rmtree(run / "checkpoints" / "2")
    jaxrl.train(configure("report_to=[tensorboard, wandb]", "train.steps=3"))

    ((content),), events = [file.read_bytes() for file in run.glob("tensorboard/*")], []
    while content:  # a length, its checksum, the event, and its checksum
        end = 12 + int.from_bytes(content[:8], "little")
        events, content = [*events, Event.FromString(content[12:end])], content[end + 4 :]
    rewards = [(event.step, x.simple_value) for event in events for x in event.summary.value if x.tag == "reward"]
    assert rewards == [(row["step"], row["reward"]) for row in tiny.read_rows(run / "metrics.jsonl")]
    logs = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1 and all(b"value_loss" in log.read_bytes() for log in logs)
    assert not [path for path, content in tiny.snapshot(run).items() if secret.encode() in content]


PROMPT = [user("an example"), assistant("its answer"), user("the question <image>")]


def calling(name, **arguments):
    return assistant("") | {"tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]}


def result(name, text, **keys):
    return {"role": "tool", "name": name, "content": text, **keys}


def record(replies, end_reason="stop", prompt=PROMPT):
    counts = {"turns": sum(x["role"] == "assistant" for x in replies), "tool_calls": 2, "tool_errors": 1}
    figures = {"completion": replies[-1]["content"], "reward": 1, "end_reason": end_reason, **counts}
    return {"prompt": prompt[-1]["content"], "messages": [*prompt, *replies], **figures}


def image(colour):
    Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
    return inspect_image(colour, file.getvalue())


@pytest.fixture
def report(run):
    def report(sample, metrics=None):
        """The page's text, once `sample` is all that the run has logged."""
        folder = RunFolder(str(run))
        folder.samples.path.unlink()
        folder.eval_samples.path.unlink(missing_ok=True)
        folder.record_step({"step": 4, "seconds": 1} | (metrics or {}), [sample])
        write_report([run], run / "report.html")
        return " ".join(text_of(run / "report.html").split())

    report.folder = run
    return report


def test_a_transcript_is_shown_turn_by_turn_and_as_text(report):
    replies = [
        calling("add", a=1, b=[2]) | {"reasoning_content": "a thought"},
        result("add", "3"),
        calling(HOSTILE) | {"content": HOSTILE, "reasoning_content": HOSTILE},
        result(HOSTILE, HOSTILE, error=True),
        assistant("<think>another</think>a guess") | {"reward": -0.5},
        user("too low"),
        assistant(""),
    ]
    metrics = {"turns": 4, "end_reason/max_turns": 1, "end_reason/done": 0, "seconds/tools": 0.5}
    text = report(record(replies, "max_turns"), metrics)
    assert (
        "user an example assistant its answer user the question (image) step 4 · reward 1.000 · ended at "
        "rollout.max_turns turn 1 thought a thought add(a=1, b=[2]) result of add 3 "
        f"turn 2 thought {HOSTILE} {HOSTILE} {HOSTILE}() error of {HOSTILE} {HOSTILE} "
        "turn 3 · reward -0.500 thought another a guess observation too low turn 4 (empty)"
    ) in text
    assert not re.search(r"<script|<img", (report.folder / "report.html").read_text())
    assert "tools 0.5 s" in text
    assert "Turns per episode" in text and "end with max_turns" in text and "end with done" not in text


def test_each_image_is_shown_in_its_turn(report):
    replies = [calling("look"), result("look", "<image><image>"), assistant("<image>"), user("<image>"), assistant("a")]
    sample = record(replies) | {"thumbnails": list(map(image, ["red", "red", "lime", "blue"]))}
    report(sample | {"best": record(replies) | {"reward": 2}, "worst": record(replies) | sample})
    turns = (report.folder / "report.html").read_text().split('<div class="turn')
    files = [[io.BytesIO(base64.b64decode(x)) for x in re.findall(r'base64,([^"]*)', turn)] for turn in turns]
    colours = ["".join("rgb"[(x := Image.open(file).getpixel((0, 0))).index(max(x))] for file in of) for of in files]
    assert list(filter(None, colours)) == ["r", "rg", "b"] * 2  # the best has no thumbnails beyond the prompt's


def test_long_episodes_fold_and_keep_the_page_and_the_extremes_small(report):
    long = "x" * 10**4
    replies = [x for n in range(50) for x in (calling("f", n=n, text=long), result("f", long))] + [assistant("the end")]
    other_prompt = [*PROMPT[:-1], user("another question")]
    extremes = {"best": record(replies) | {"reward": 2}, "worst": record(replies, prompt=other_prompt)}
    text = report(record([assistant("a")]) | extremes)
    assert text.count("95 more messages") == text.count("The next 71 are only") == text.count("turn 51 the end") == 2
    assert text.count("its own prompt") == text.count("another question") == 1
    sizes = [(report.folder / name).stat().st_size for name in ("report.html", "samples.jsonl")]
    assert sizes[0] < 200_000 and sizes[1] < 400_000


@pytest.mark.parametrize("messages", ["text", [1], [{"role": "user"}], [assistant("") | {"tool_calls": 1}]])
def test_a_damaged_transcript_is_a_damaged_line(tmp_path, messages):
    sound = {"step": 1} | record([assistant("a")])
    rows = [sound | {"messages": messages}, sound | {"best": {"messages": messages}}, sound]
    tiny.write_rows(tmp_path / "samples.jsonl", rows)
    assert list(RunFolder(str(tmp_path)).samples.read()) == [sound]


def test_held_out_episodes_give_their_counts_as_metrics():
    records = [record([assistant("a")]), record([assistant("b"), user("c"), assistant("d")], "done")]
    expected = {"reward": 1, "reward_stderr": 0, "turns": 1.5, "tool_calls": 2, "tool_errors": 1}
    assert metrics_of(records) == {f"eval/{name}": value for name, value in expected.items()}
    assert "after   1.00  d" in summarise({"step": step} | x for step in (0, 1) for x in records)
