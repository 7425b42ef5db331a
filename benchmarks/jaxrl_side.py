"""The workload in jaxrl, through its public interface and with its defaults."""

import json
from pathlib import Path

import workload

import jaxrl


def main() -> None:
    arguments = workload.side_arguments()
    folder, work = arguments.folder, workload.Workload.load(arguments.folder)
    algorithms = {
        "ppo": {"name": "ppo", "epochs": workload.PPO_EPOCHS, "critic": "separate"},
        "xpo": {"name": "xpo", "labels": "hard"},
    }
    job = {
        "algorithm": algorithms[arguments.algorithm],
        "backend": arguments.side,
        "device": work.device,
        "model": {"path": work.model, "lora": {"rank": workload.LORA_RANK, "alpha": workload.LORA_ALPHA}},
        "data": {"train": "prompts.jsonl"},
        "rewards": [{"model": "reward"}],
        "rollout": {"max_new_tokens": work.new_tokens},
        "train": {
            "steps": work.steps,
            "batch_size": work.prompts_per_step,
            "learning_rate": workload.LEARNING_RATE,
        },
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    output = folder / f"{arguments.side}-{arguments.algorithm}"
    compiling = watch_compiling(output / "metrics.jsonl") if arguments.side == "jax" else {}
    jaxrl.train(jaxrl.load_config(folder / "job.yaml", {"output_dir": output}))
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    pauses = [sum(end - start for start, end in compiling.get(done, ())) for done in range(len(steps))]
    seconds = [step["seconds"] - pause for step, pause in zip(steps, pauses, strict=True)]
    workload.report(arguments, seconds, [step["tokens"] for step in steps], sum(pauses))


def watch_compiling(metrics: Path) -> dict[int, list[tuple[float, float]]]:
    """Fills with the times at which JAX traces, lowers or compiles, by the number of steps done."""
    import jax

    spans: dict[int, list[tuple[float, float]]] = {}

    def note(event: str, start: float, end: float, **_: object) -> None:
        if "/compile/" in event:
            done = len(metrics.read_text().splitlines()) if metrics.exists() else 0
            # A span ends after those that it holds, and replaces them.
            spans[done] = [*(span for span in spans.get(done, ()) if span[0] < start), (start, end)]

    jax.monitoring.register_event_time_span_listener(note)
    return spans


if __name__ == "__main__":
    main()
