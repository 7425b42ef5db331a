"""The time and memory from a JSONL file to its first batch, at several sizes. Each is a process of its own."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workload import Workload

from jaxrl.api import run_on_backend
from jaxrl.config.loading import build_config
from jaxrl.trainer.job import prepare

SIZES = (100, 100_000, 1_000_000)


def measure(file: str) -> None:
    started = time.perf_counter()
    job = {
        "algorithm": {"name": "sft"},
        "model": {"path": Workload.model},
        "data": {"train": file},
        "output_dir": "unused",
    }
    run_on_backend(build_config("job", job, ()), prepare).examples(1)
    print(f"{time.perf_counter() - started:.1f} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} |")


def main() -> None:
    print("| Rows | MB | Seconds | Peak MiB |")
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            with (path := Path(folder, "rows.jsonl")).open("w") as file:
                for n in range(size):
                    turns = {"user": f"Say what {n} is. " * 8, "assistant": f"It is the number after {n - 1}. " * 10}
                    print(
                        json.dumps({"messages": [{"role": x, "content": text} for x, text in turns.items()]}), file=file
                    )
            print(f"| {size:,} | {path.stat().st_size / 1e6:.0f} | ", end="", flush=True)
            subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
