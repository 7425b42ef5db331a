"""The `jaxrl` command."""

import argparse
import io
import os
import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from converters.command_line import read_command_line
from converters.commands.parser import add_commands
from jaxrl.api import run_on_backend, train
from jaxrl.config import Config
from jaxrl.config.loading import build_config, config_to_yaml, recipe_names
from jaxrl.engine.hardware import KINDS, read_devices
from jaxrl.engine.machine import exit_now
from jaxrl.errors import BAD_INPUT, InputError

INTERRUPTED = 130
CLOSED_PIPE = 141
JOB_COMMANDS = ("train", "check", "plan", "convert recipe")
ENGINE_KEYS = (
    "backend",
    "device",
    "mesh.",
    "model.dtype",
    "model.fused_attention",
    "data.chat_template",
    "data.on_bad_row",
    "data.encoding",
    "data.delimiter",
    "data.raw_strings",
    "data.image_dir",
    "data.max_image_pixels",
    "train.batch_size",
)
INFERENCE_KEYS = {
    "generate": (
        *ENGINE_KEYS,
        "model.adapter",
        "model.revision",
        "model.quantization",
        "data.max_prompt_tokens",
        "data.enable_thinking",
        "rollout.",
        "train.seed",
    ),
    "score": (
        *ENGINE_KEYS,
        "model.path",
        *(f"rewards.0.{key}" for key in ("label", "reads", "score_at", "revision", "base", "quantization")),
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(_with_job_marked(list(sys.argv[1:] if argv is None else argv))))
    function = pkgutil.resolve_name(arguments.pop("function"))
    # Without torch, transformers announces that it cannot load models. A JAX run uses only its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":  # a terminal may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return function(**arguments) or 0
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        if error.leaves_threads:
            exit_now(BAD_INPUT)
        return BAD_INPUT
    except BrokenPipeError:  # as after `| head`
        exit_now(CLOSED_PIPE)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED


def _job_of(words: Sequence[str], devices: int | None = None) -> Config:
    config, account = read_command_line(words, devices)
    if account and os.environ.get("RANK", "0") == "0":
        print(account, end="\n\n", file=sys.stderr)
    return config


def _train(job: list[str]) -> None:
    train(_job_of(job))


def _check(job: list[str]) -> int:
    config = _job_of(job)
    from jaxrl.cli.check import check

    return check(config)


def _plan(job: list[str], devices: str | None) -> int:
    hardware = read_devices(devices)
    config = _job_of(job, hardware.number)
    from jaxrl.cli.plan import plan

    return plan(config, hardware)


def _recipe(job: list[str], devices: str | None) -> None:
    print(config_to_yaml(_job_of(job, read_devices(devices).number if devices else None), leave_defaults=True), end="")


def _with_job_marked(words: list[str]) -> list[str]:
    """argparse is to leave another tool's flags alone, so they go after a `--`, and our own before it."""
    start = 1 + (words[:1] == ["convert"])
    if " ".join(words[:start]) not in JOB_COMMANDS or {"-h", "--help"} & set(words):
        return words
    own, job = words[:start], []
    remaining = iter(words[start:])
    for word in remaining:
        if word.partition("=")[0] == "--devices":
            own += [word, *islice(remaining, int("=" not in word))]
        else:
            job.append(word)
    return [*own, "--", *job]


def _add_job(command: argparse.ArgumentParser, function: str) -> None:
    command.set_defaults(function=f"jaxrl.cli.main:{function}")
    recipes = ", ".join(recipe_names())
    command.add_argument(
        "job",
        nargs="+",
        metavar="JOB",
        help=f"a YAML file or a shipped recipe ({recipes}); or LLaMA-Factory's flags or YAML; or an algorithm's name "
        "and TRL's flags. Then any settings to change, as key.sub=value",
    )


def _infer(task: str, model: str, data: str, overrides: list[str]) -> None:
    for key in (override.partition("=")[0] for override in overrides):
        if not key.startswith(INFERENCE_KEYS[task]):
            raise InputError(f"{task}: {key} does not apply. The settings are {', '.join(INFERENCE_KEYS[task])}")
    with tempfile.TemporaryDirectory() as folder:
        if data == "-":  # as a file, which other processes can read too
            data = str(Path(folder, "stdin"))
            Path(data).write_bytes(sys.stdin.buffer.read())
        settings: dict[str, Any] = {"model": {"path": model}, "data": {"train": data}, "output_dir": folder}
        # The schema is that of a job, which has a reward. `generate` never calls it.
        kind = "adapter" if any(override.startswith("model.path=") for override in overrides) else "model"
        settings["rewards"] = [{kind: model} if task == "score" else {"builtin": "length", "tokens": 1}]
        settings["algorithm"] = {"name": "online_dpo"}
        run_on_backend(build_config(task, settings, overrides), f"jaxrl.cli.inference:{task}")


def _parser() -> argparse.ArgumentParser:
    """Each command names its function, which takes the command's arguments by name and may return an exit status."""
    parser = argparse.ArgumentParser(prog="jaxrl", description="RLHF for language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "Train a model. The same command run again resumes from the newest checkpoint."
    command = commands.add_parser("train", help=summary, description=summary)
    _add_job(command, "_train")

    summary = "Read every row and image of a job, list the bad ones, and show the tokens of a few."
    _add_job(commands.add_parser("check", help=summary, description=summary), "_check")

    summary = "Print a job's counts and its memory on each device. It loads no weights."
    _add_job(command := commands.add_parser("plan", help=summary, description=summary), "_plan")
    command.add_argument("--devices", help=f"such as 8xa100-80gb, or 8x48gb. The kinds are {', '.join(KINDS)} and cpu")

    for task, summary in (
        ("generate", "Print each row with a model's answer to its prompt, as JSON lines."),
        ("score", "Print each row with a reward model's score for its answer, or for both of a pair, as JSON lines."),
    ):
        command = commands.add_parser(task, help=summary, description=summary)
        command.set_defaults(function="jaxrl.cli.main:_infer", task=task)
        command.add_argument("model", help="a hub id or folder, an adapter, or a run's final folder or checkpoint")
        command.add_argument("data", help="a data file, or - for standard input")
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key.sub=value", help=", ".join(INFERENCE_KEYS[task])
        )

    summary = "Write the HTML report of a run, or of several laid over each other."
    command = commands.add_parser("report", help=summary, description=summary)
    command.set_defaults(function="jaxrl.run.report.page:report")
    command.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    command.add_argument("-o", "--output", help="default: the run's report.html, or for several comparison.html")

    summary = "List versions and devices, and test the accelerator against the CPU. It downloads nothing."
    command = commands.add_parser("doctor", help=summary, description=summary)
    command.set_defaults(function="jaxrl.cli.doctor.report:doctor")
    command.add_argument("--backend", choices=["jax", "torch"], help="test one engine (default: both)")
    command.add_argument("--device", choices=["auto", "cpu", "gpu", "tpu", "npu"], default="auto")

    summary = "Move weights between the engines and Hugging Face files."
    conversions = add_commands(commands.add_parser("convert", help=summary, description=summary))
    summary = "Print another tool's job as a native YAML file."
    _add_job(command := conversions.add_parser("recipe", help=summary, description=summary), "_recipe")
    command.add_argument("--devices", help="such as 8xa100-80gb, for the batch size (default: the visible ones)")
    return parser
