"""Runs each work in its peer and in jaxrl's engines, one process after another, and prints their ratios."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from random_inputs import write_inputs
from tables import agreement, phases, ratios
from workload import WORKS, Workload

SHAPES = ("qwen2.5-0.5b", "qwen2.5-7b")
HERE = Path(__file__).parent
# jaxrl has glibc keep freed memory when it runs on a CPU. These give TRL the same.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
ONE_DEVICE = {"CUDA_VISIBLE_DEVICES": "0", "TPU_VISIBLE_CHIPS": "0"}
ONE_DEVICE |= dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1")


def run(python: str, script: str, *arguments: object, **variables: str) -> None:
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    command = [python, str(HERE / script), *map(str, arguments)]
    subprocess.run(command, env=os.environ | quiet | variables, stdout=sys.stderr, check=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = " or ".join(SHAPES)
    parser.add_argument("data", help=f"a JSON array of alpaca rows for SmolLM2, or {shapes} for random weights")
    parser.add_argument("--trl-python", help="the Python of an environment with trl==1.12.0, for PPO and XPO")
    parser.add_argument("--jax-python", default=sys.executable, help="one with jaxrl and a newer JAX")
    parser.add_argument("--no-peer", action="store_true", help="jaxrl's own figures alone, as on a TPU")
    parser.add_argument("--device", choices=["cpu", "gpu", "tpu"], default="cpu", help="one device of this kind")
    parser.add_argument("--engines", nargs="+", choices=["jax", "torch"], default=["jax", "torch"])
    parser.add_argument("--works", nargs="+", choices=list(WORKS), default=list(WORKS))
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up (default: 4)")
    parser.add_argument("--prompts", type=int, default=Workload.prompts_per_step, help="in each step")
    parser.add_argument("--new-tokens", type=int, default=Workload.new_tokens)
    parser.add_argument("--trl-micro-batch", type=int, default=Workload.trl_micro_batch)
    parser.add_argument("--tune-trl-malloc", action="store_true", help="give TRL jaxrl's glibc settings")
    arguments = parser.parse_args()
    if arguments.steps < 2 or not (arguments.data in SHAPES or Path(arguments.data).is_file()):
        parser.error("give an existing data file or a known shape, and at least 2 steps")
    if arguments.prompts % arguments.trl_micro_batch:
        parser.error("--trl-micro-batch must divide --prompts")
    if not (arguments.no_peer or arguments.trl_python) and {"ppo", "xpo"} & {WORKS[x] for x in arguments.works}:
        parser.error("PPO and XPO need --trl-python, or --no-peer")
    if arguments.device == "tpu" and not (arguments.no_peer and arguments.engines == ["jax"]):
        parser.error("a TPU needs --no-peer --engines jax")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ.update(ONE_DEVICE | dict(os.environ))
    if arguments.device == "cpu":  # or JAX would also start each accelerator plug-in that is installed
        os.environ["JAX_PLATFORMS"] = "cpu"
    pythons, malloc = {"jax": arguments.jax_python}, KEEP_FREED_MEMORY if arguments.tune_trl_malloc else {}
    with tempfile.TemporaryDirectory() as temporary:
        folder, is_random = Path(temporary), arguments.data in SHAPES
        sizes = (arguments.prompts, arguments.new_tokens, arguments.trl_micro_batch)
        work = Workload(arguments.steps, arguments.device, f"{folder}/policy" if is_random else Workload.model, *sizes)
        work.save(folder)
        if is_random:
            write_inputs(arguments.data, work, folder)
        else:
            run(sys.executable, "make_inputs.py", arguments.data, folder)
        for engine in arguments.engines:
            run(pythons.get(engine, sys.executable), "limits.py", engine, folder)
        for name in arguments.works:
            if not (arguments.no_peer or (folder / f"peer-{WORKS[name]}.json").exists()):
                python = arguments.trl_python if WORKS[name] in ("ppo", "xpo") else sys.executable
                run(python, "peer_side.py", "peer", WORKS[name], folder, **malloc)
            for engine in arguments.engines:
                cache = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled-{name}"}  # empty, so compiling is measured
                run(pythons.get(engine, sys.executable), "jaxrl_side.py", engine, name, folder, **cache)
            print(ratios(folder, [name], arguments.engines), file=sys.stderr)
        sections = [table(folder, arguments.works, arguments.engines) for table in (ratios, phases)]
        if len(arguments.engines) == 2 and work.dtype == "float32":
            sections += ["\n".join(agreement(folder, name) for name in arguments.works if name != "decoding")]
    print("\n\n".join(sections))


if __name__ == "__main__":
    main()
