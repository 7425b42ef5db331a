"""One of the ranks that `npu_backend.launch` starts. Its argument is the folder that holds the task."""

import os
import pickle
import sys
import threading
import time
from pathlib import Path

from jaxrl.engine.machine import exit_now, keep_freed_memory
from jaxrl.errors import InputError
from npu_backend.ascend import import_torch

TASK_FILE, OUTCOME_FILE, STORE_FILE = "task.pickle", "outcome.pickle", "store"


def end_with(parent: int) -> None:
    """A launcher that is killed outright cannot stop its ranks, and they would go on holding the run folder."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main(folder: Path) -> None:
    config, task, parent = pickle.loads((folder / TASK_FILE).read_bytes())
    keep_freed_memory(config.device)
    threading.Thread(target=end_with, args=(parent,), daemon=True).start()
    import_torch()
    from npu_backend.launch import join_and_run

    try:
        outcome = join_and_run(config, task, (folder / STORE_FILE).as_uri())
    except (InputError, KeyboardInterrupt, SystemExit) as error:
        if os.environ["RANK"] != "0":
            raise
        outcome = error
    if os.environ["RANK"] == "0":
        (folder / OUTCOME_FILE).write_bytes(pickle.dumps(outcome))
    if isinstance(outcome, InputError) and outcome.leaves_threads:
        exit_now(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
