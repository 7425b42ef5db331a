"""One of the ranks that the launcher starts. It calls a pickled function, and rank 0 pickles the outcome."""

import os
import pickle
import sys
import threading
import time
from pathlib import Path

from jaxrl.engine.machine import exit_now, keep_freed_memory
from jaxrl.errors import InputError
from jaxrl.models.torch_import import import_torch

RUN_FILE, OUTCOME_FILE = "run.pickle", "outcome.pickle"


def end_with(parent: int) -> None:
    """Ends this rank with its launcher. One that is killed cannot stop its ranks, which would keep the run folder."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main(folder: Path, device: str, parent: int) -> None:
    keep_freed_memory(device)
    threading.Thread(target=end_with, args=(parent,), daemon=True).start()
    import_torch("This is a rank of the torch engine.")
    run = pickle.loads((folder / RUN_FILE).read_bytes())  # this imports torch
    try:
        outcome = run()
    except (InputError, KeyboardInterrupt, SystemExit) as error:
        if os.environ["RANK"] != "0":
            raise
        outcome = error
    if os.environ["RANK"] == "0":
        (folder / OUTCOME_FILE).write_bytes(pickle.dumps(outcome))
    if isinstance(outcome, InputError) and outcome.leaves_threads:
        exit_now(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
