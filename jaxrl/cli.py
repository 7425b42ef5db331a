"""The `jaxrl` command."""

import argparse
import os
import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from converters.commands.parser import add_commands
from converters.errors import BAD_INPUT, InputError
from jaxrl.api import load_config, train
from jaxrl.backends import run_on_backend
from jaxrl.config_file import build_config, recipe_names
from jaxrl.machine import exit_now
from jaxrl.plan.devices import read_devices

INTERRUPTED = 130
CLOSED_PIPE = 141
ENGINE_KEYS = (
    "backend",
    "device",
    "mesh.",
    "model.dtype",
    "model.fused_attention",
    "data.chat_template",
    "data.on_bad_row",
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
        *(f"rewards.0.{key}" for key in ("label", "reads", "score_at", "revision", "quantization")),
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    function = pkgutil.resolve_name(arguments.pop("function"))
    # Without torch, transformers announces that it cannot load models. A JAX run uses only its tokenizers.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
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


def _train(config: str, overrides: list[str]) -> None:
    train(load_config(config, overrides))


def _plan(config: str, overrides: list[str], devices: str | None) -> int:
    job, hardware = load_config(config, overrides), read_devices(devices)
    from jaxrl.plan.command import plan

    return plan(job, hardware)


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
        run_on_backend(build_config(task, settings, overrides), f"jaxrl.inference:{task}")


def _parser() -> argparse.ArgumentParser:
    """Each command names its function, which takes the command's arguments by name and may return an exit status."""
    parser = argparse.ArgumentParser(prog="jaxrl", description="RLHF for language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "Train a model. The same command run again resumes from the newest checkpoint."
    command = commands.add_parser("train", help=summary, description=summary)
    command.set_defaults(function="jaxrl.cli:_train")
    command.add_argument("config", help=f"a YAML file, or a shipped recipe: {', '.join(recipe_names())}")
    command.add_argument("overrides", nargs="*", default=[], metavar="key.sub=value", help="settings to change")

    summary = "Print a job's counts and its memory on each device. It loads no weights."
    command = commands.add_parser("plan", help=summary, description=summary)
    command.set_defaults(function="jaxrl.cli:_plan")
    command.add_argument("config")
    command.add_argument("overrides", nargs="*", default=[], metavar="key.sub=value", help="settings to change")
    command.add_argument("--devices")

    for task, summary in (
        ("generate", "Print each row with a model's answer to its prompt, as JSON lines."),
        ("score", "Print each row with a reward model's score for its answer, or for both of a pair, as JSON lines."),
    ):
        command = commands.add_parser(task, help=summary, description=summary)
        command.set_defaults(function="jaxrl.cli:_infer", task=task)
        command.add_argument("model", help="a hub id or folder, an adapter, or a run's final folder or checkpoint")
        command.add_argument("data", help="a JSON or JSONL file, or - for standard input")
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key.sub=value", help=", ".join(INFERENCE_KEYS[task])
        )

    summary = "Write the HTML report of a run, or of several laid over each other."
    command = commands.add_parser("report", help=summary, description=summary)
    command.set_defaults(function="jaxrl.report.page:report")
    command.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    command.add_argument("-o", "--output", help="default: the run's report.html, or for several comparison.html")

    summary = "List versions and devices, and test the accelerator against the CPU. It downloads nothing."
    command = commands.add_parser("doctor", help=summary, description=summary)
    command.set_defaults(function="jaxrl.doctor.report:doctor")
    command.add_argument("--backend", choices=["jax", "torch"], help="test one engine (default: both)")
    command.add_argument("--device", choices=["auto", "cpu", "gpu", "tpu", "npu"], default="auto")

    summary = "Move weights between the engines and Hugging Face files."
    add_commands(commands.add_parser("convert", help=summary, description=summary))
    return parser
