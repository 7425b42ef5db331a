"""A stand-in for a vLLM server with a fixed throughput, for overlap.py: `paced_server.py MODEL SECONDS_PER_TOKEN`.

It prints its address, and serves until its input is closed. A real server has devices of its own, so this one sleeps in
place of computing, and draws its tokens uniformly. Only the short probes of a run's first check are computed.
"""

import asyncio
import math
import sys
import time
from typing import Any

import numpy as np

from tests.vllm.stand_in import StandIn

LONGEST_PROBE, CONTROL_TOKENS = 16, 4


class PacedServer(StandIn):
    _busy_until = 0.0

    def _load_adapter(self, body: dict[str, Any]) -> str:
        self.adapters[body["lora_name"]] = body["lora_name"], body["lora_path"], self.weights  # as before training
        return ""

    async def _complete(self, body: dict[str, Any], client: asyncio.StreamReader) -> dict[str, Any]:
        """Serves one request after another, so two rollouts at once take twice as long."""
        if (count := body["max_tokens"]) <= LONGEST_PROBE:
            return await super()._complete(body, client)
        self._busy_until = max(self._busy_until, time.monotonic()) + count * self.token_seconds
        await asyncio.sleep(self._busy_until - time.monotonic())
        vocabulary = self.weights.config["vocab_size"]
        ids = np.random.default_rng(body["seed"]).integers(CONTROL_TOKENS, vocabulary, count).tolist()
        return {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": [-math.log(vocabulary)] * count}}]}


if __name__ == "__main__":
    with PacedServer(sys.argv[1]) as server:
        server.token_seconds = float(sys.argv[2])
        print(server.url, flush=True)
        sys.stdin.read()
