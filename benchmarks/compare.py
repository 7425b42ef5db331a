"""Runs each short work in its peer, in jaxrl's engines and in an older checkout, and prints their ratios."""

import argparse
import sys

from runner import parse_arguments, positive, running
from tables import agreement, phases, ratios
from workload import ENGINES, JAXRL_SIDES, WORKS, Workload


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", help="the Python of an environment with trl==1.12.0, for PPO and XPO")
    parser.add_argument("--works", nargs="+", choices=list(WORKS), default=list(WORKS))
    parser.add_argument("--steps", type=positive, default=4, help="the first of several is a warm-up (default: 4)")
    parser.add_argument("--prompts", type=positive, default=Workload.prompts_per_step, help="in each step")
    parser.add_argument("--new-tokens", type=positive, default=Workload.new_tokens)
    parser.add_argument("--trl-micro-batch", type=positive, default=Workload.trl_micro_batch)
    parser.add_argument("--tune-trl-malloc", action="store_true", help="give TRL jaxrl's glibc settings")
    arguments = parse_arguments(parser, ("peer", *JAXRL_SIDES))
    if "peer" in arguments.sides:
        if arguments.prompts % arguments.trl_micro_batch:
            parser.error("--trl-micro-batch must divide --prompts")
        if not arguments.trl_python and {"ppo", "xpo"} & {WORKS[name] for name in arguments.works}:
            parser.error("PPO and XPO need --trl-python, or --sides without the peer")
    return arguments


def main() -> None:
    arguments = parse()
    sizes = {"prompts_per_step": arguments.prompts, "new_tokens": arguments.new_tokens}
    work = Workload(arguments.steps, arguments.device, trl_micro_batch=arguments.trl_micro_batch, **sizes)
    with running(arguments, work, has_reward_model=True) as runner:
        for engine in ENGINES:
            if engine in arguments.sides:
                runner.run_jaxrl(engine, "limits", "limits.py")
        for name in arguments.works:
            for side in arguments.sides:
                if side == "peer":
                    python = arguments.trl_python if WORKS[name] in ("ppo", "xpo") else sys.executable
                    runner.run_peer(python, WORKS[name], arguments.tune_trl_malloc)
                else:
                    runner.run_jaxrl(side, name)
            print(ratios(runner, [name]), file=sys.stderr)
        sections = [ratios(runner, arguments.works), phases(runner, arguments.works)]
        if work.dtype == "float32":
            sections += [agreement(runner, arguments.works)]
        print("\n\n".join(filter(None, sections)))


if __name__ == "__main__":
    main()
