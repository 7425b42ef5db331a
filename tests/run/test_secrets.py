"""Any part of a URL after its host may be a secret, and reaches the server alone."""

import json
import logging

import pytest

from jaxrl.cli import main
from jaxrl.config.fields import require_whole_urls
from jaxrl.config.loading import config_to_yaml
from jaxrl.errors import InputError, redact_url
from jaxrl.run.identity import Identity
from tests import tiny
from tests.rewards.test_server import Handler, server  # noqa: F401

SECRET = "opensesame"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://127.0.0.1:8000/v1/score/evaluation", "http://127.0.0.1:8000/v1/score/evaluation"),
        ("https://[::1]:8000", "https://[::1]:8000"),
        (f"https://host/score?jwt={SECRET}", "https://host/<hidden>"),
        (f"https://host?{SECRET}", "https://host/<hidden>"),
        (f"https://host/v1/{SECRET}/score", "https://host/<hidden>"),
        (f"https://host/score;{SECRET}", "https://host/<hidden>"),
        (f"https://host/#{SECRET}", "https://host/<hidden>"),
        (f"https://me:a@{SECRET}@host:1/", "https://host:1/<hidden>"),
        (f"https://me:{SECRET}/x@host/", "https://<hidden>"),
    ],
)
def test_a_url_is_shown_only_as_far_as_it_cannot_be_secret(url, shown):
    assert redact_url(url) == redact_url(shown) == shown


@pytest.mark.parametrize("trackers", ["[]", pytest.param("wandb", marks=[pytest.mark.torch, pytest.mark.long])])
def test_a_run_records_no_secret_and_its_config_asks_for_the_url_again(
    server,  # noqa: F811
    configure,
    tmp_path,
    monkeypatch,
    capsys,
    caplog,
    trackers,
):
    asked, answer = [], Handler.do_POST
    monkeypatch.setattr(Handler, "do_POST", lambda self: (asked.append(self.path), answer(self)))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:9"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    caplog.set_level(logging.INFO, "httpx2")
    url, run = f"rewards.0.url=http://127.0.0.1:{server.server_port}/{SECRET}/score?pwd={SECRET}", tmp_path / "run"
    monkeypatch.setattr("sys.argv", ["jaxrl", "train", str(configure.path), server.setting, url])

    server.faults = [503, None, 404]
    assert main() == 2
    assert main(["train", str(run / "config.yaml")]) == 2
    printed = "".join(capsys.readouterr())
    assert "add 'rewards.0.url=ADDRESS' to the command" in printed
    assert main(["train", str(run / "config.yaml"), url, f"report_to={trackers}"]) == 0
    printed += "".join(capsys.readouterr()) + caplog.text + repr(configure(server.setting, url))

    assert set(asked) == {f"/{SECRET}/score?pwd={SECRET}"} and "checkpoint of step 1" in printed
    assert "HTTP Request" in printed and SECRET not in printed
    assert not [path for path, content in tiny.snapshot(run).items() if SECRET.encode() in content]


@pytest.mark.parametrize(
    "setting",
    ["rewards=[{url: 'URL'", "rewards=[{url: 'URL', retries: x}]", "data.train=URL", "train.steps=URL", "URL"],
)
def test_a_message_about_a_misplaced_url_does_not_repeat_its_secret(configure, capsys, setting):
    assert main(["train", str(configure.path), setting.replace("URL", f"http://127.0.0.1:9/?jwt={SECRET}")]) == 2
    assert SECRET not in "".join(capsys.readouterr())


def test_a_url_among_a_functions_arguments_is_hidden_and_asked_for_again(configure, tmp_path):
    (tmp_path / "rewards.py").write_text("def count_a(completions, judge): ...")
    urls = [f"https://judge/{SECRET}", f"redis://me:{SECRET}@cache:1", "s3://bucket/rubric.txt"]
    config = configure(f"rewards.0.args={{judge: {{urls: {urls}}}}}")
    (tmp_path / "recorded.yaml").write_text(recorded := config_to_yaml(config))
    assert config.rewards[0].args == {"judge": {"urls": urls}} and SECRET not in recorded and urls[2] in recorded
    with pytest.raises(InputError, match=r"add 'rewards\.0\.args\.judge\.urls\.0=ADDRESS'"):
        tiny.Configure(tmp_path / "recorded.yaml").job()


@pytest.mark.parametrize(
    "args",
    [
        "{headers: {Authorization: S}}",
        "{client: {api_key: S}}",
        "{judges: [{headers: {X-Api-Key: S}}]}",
        "{api_keys: [S]}",
        "{headers: [[Authorization, Bearer S]]}",
        """{cmd: "curl -H 'Authorization: Bearer S'"}""",
    ],
)
def test_a_secret_is_refused_at_any_depth_of_the_arguments(configure, args):
    with pytest.raises(InputError, match="from the environment") as refusal:
        configure(f"rewards.0.args={args.replace('S', SECRET)}")
    assert SECRET not in str(refusal.value)


def test_a_url_within_a_text_is_hidden_and_the_same_command_still_resumes(configure):
    command = f"curl 'https://judge/x?jwt={SECRET}' redis://me:{SECRET}@cache, or see https://judge/score."
    args = {"cmd": command, "weights": {f"https://judge/{SECRET}": 1}, "stop_token": "a", "max_tokens": 3}
    config = configure(f"rewards.0.args={json.dumps(args)}")
    record = Identity(config, {}, {}, {}).record()
    assert config.rewards[0].args == args and SECRET not in json.dumps(record)
    recorded = Identity.from_record(record)
    hidden = recorded.config.rewards[0].args
    assert hidden["cmd"] == "curl 'https://judge/<hidden>' redis://cache/<hidden>, or see https://judge/score."
    assert recorded.changed_settings(config) == []
    for name, advice in {"cmd": r"add 'args\.cmd=TEXT'", "weights": "whole name"}.items():
        with pytest.raises(InputError, match=advice):
            require_whole_urls("args", {name: hidden[name]})
