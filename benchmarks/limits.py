"""The device's best rates in one framework: operations a second in a large matmul, and bytes a second read."""

import time
from collections.abc import Callable

from workload import Workload, report, side_arguments


def best_seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(12):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def measure(side: str, work: Workload) -> dict[str, float]:
    size, rows = (2048, 2**16) if work.device == "cpu" else (8192, 2**18)
    if side == "jax":
        import jax

        device = jax.devices(work.device)[0]
        square, tall = (jax.numpy.ones((n, size), work.dtype, device=device) for n in (size, rows))
        vector, wait = square[0], lambda x: x.block_until_ready()
    else:
        import torch

        settings = {"dtype": getattr(torch, work.dtype), "device": work.device.replace("gpu", "cuda")}
        square, tall = (torch.ones(n, size, **settings) for n in (size, rows))
        vector, wait = square[0], lambda x: x.ravel()[0].item()
    reading = min(best_seconds(lambda: wait(tall @ vector)), best_seconds(lambda: wait(tall.sum())))
    return {"operations": 2 * size**3 / best_seconds(lambda: wait(square @ square)), "bytes": tall.nbytes / reading}


def device_name(side: str, work: Workload) -> str:
    if side == "jax":
        import jax

        return jax.devices(work.device)[0].device_kind
    import torch

    return torch.cuda.get_device_name() if work.device == "gpu" else work.device


if __name__ == "__main__":
    side, folder, work = side_arguments()
    report(side, folder, device_name(side, work), rates=measure(side, work))
