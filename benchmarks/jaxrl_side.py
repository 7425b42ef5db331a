"""The reference workload in jaxrl, through its public interface and with its defaults."""

import json

import workload

import jaxrl


def main() -> None:
    arguments = workload.side_arguments()
    folder = arguments.folder
    algorithms = {
        "ppo": {"name": "ppo", "epochs": workload.PPO_EPOCHS, "critic": "separate"},
        "xpo": {"name": "xpo", "labels": "hard"},
    }
    job = {
        "algorithm": algorithms[arguments.algorithm],
        "device": "cpu",
        "model": {"path": workload.MODEL, "lora": {"rank": workload.LORA_RANK, "alpha": workload.LORA_ALPHA}},
        "data": {"train": "prompts.jsonl"},
        "rewards": [{"model": "reward"}],
        "rollout": {"max_new_tokens": workload.MAX_NEW_TOKENS},
        "train": {
            "steps": arguments.steps,
            "batch_size": workload.PROMPTS_PER_STEP,
            "learning_rate": workload.LEARNING_RATE,
        },
        "output_dir": str(folder / f"jaxrl-{arguments.algorithm}"),
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    run = jaxrl.train(jaxrl.load_config(folder / "job.yaml"))
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    workload.report(arguments, "jaxrl", [step["seconds"] for step in steps], [step["tokens"] for step in steps])


if __name__ == "__main__":
    main()
