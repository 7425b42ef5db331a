"""The workload in jaxrl, through its public interface and with its defaults."""

import json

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
        "output_dir": str(folder / f"{arguments.side}-{arguments.algorithm}"),
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    run = jaxrl.train(jaxrl.load_config(folder / "job.yaml"))
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    workload.report(arguments, [step["seconds"] for step in steps], [step["tokens"] for step in steps])


if __name__ == "__main__":
    main()
