"""A stand-in for `vllm serve` 0.35.0 on loopback, which test_contract.py holds to the real server's behaviour.

    with StandIn(model_folder, max_lora_rank=8) as server:
        server.when(TOKEN, server.restart, count=100)
        train(f"rollout.server={server.url}")

It loads the folders that it is sent and computes them in NumPy. Its prefix cache is a harsher trap than vLLM's: a
prompt of any length that it has seen under the same adapter and salt is answered wholly with the weights of that time.
"""

import asyncio
import json
import random
import socket
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from tests.vllm.numpy_llama import Llama, log_softmax

TOKEN = "token"  # an event for `StandIn.when`, beside the routes
COMPLETIONS, LOAD, UNLOAD = "/v1/completions", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ABORT, RPC, LABEL = "/abort_requests", "/collective_rpc", "/update_weight_version"
ASCEND = {"has_reload": False}
TPU = {"has_reload": False, "takes_seeds": False}


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.body = status, {"error": {"message": message, "code": status}}


@dataclass(frozen=True)
class Flags:
    """How the server was started. The defaults suit every job."""

    name: str | None = None  # --served-model-name, or else the folder
    max_model_len: int = 2048
    max_num_seqs: int = 512
    enable_lora: bool = True
    max_lora_rank: int = 16
    raw_logprobs: bool = False  # vLLM's default, which ignores the temperature and logit_bias
    lora_updates: bool = True  # VLLM_ALLOW_RUNTIME_LORA_UPDATING
    dev_mode: bool = True  # VLLM_SERVER_DEV_MODE
    has_reload: bool = True
    takes_seeds: bool = True
    api_key: str | None = None


@dataclass(eq=False)
class Generation:
    """A request for a completion, and its tokens so far."""

    body: dict
    adapter: tuple  # its name, path and weights, or nothing
    client: asyncio.StreamReader
    ended: asyncio.Future  # with the finish reason and the stop reason
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    labels: list = field(default_factory=list)


class StandIn:
    """The server. Its attributes may be read at any time, and the three faults may be set at any time."""

    def __init__(self, model, **flags):
        self.model = model
        self.token_seconds = 0.0  # what each token takes, however many requests there are
        self.is_stalled = False  # it answers, but samples nothing
        self.is_frozen = False  # it takes connections, but answers nothing
        self.requests = []  # the route and body of each one, over all restarts
        self._triggers, self._tasks, self._listener = [], set(), None
        self._port = socket.socket()  # keeps the port while the server is down
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._port.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._port.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="stand-in", daemon=True)
        self._thread.start()
        self.restart(**flags)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._triggers.clear()
        self._run(self._loop.shutdown_default_executor())
        self.kill()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._port.close()

    def kill(self):
        """Drops every connection, and refuses new ones."""
        self._run(self._kill())

    def restart(self, model=None, **flags):
        """Starts again on the same port with the base weights, no adapter, an empty cache and these flags."""
        self._run(self._restart(model or self.model, Flags(**flags)))

    def when(self, event, action, count=1):
        """Calls `action` once: before the `count`th request from now to a route, or after that many of TOKEN."""
        self._loop.call_soon_threadsafe(self._triggers.append, [event, action, count])

    def bodies(self, route):
        return [body for path, body in self.requests if path == route]

    # Starting and ending

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _kill(self):
        if self._listener:
            self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._tasks.clear()

    async def _restart(self, model, flags):
        await self._kill()
        self.flags, self.root, self.name = flags, str(model), flags.name or str(model)
        self.weights, self.tokenizer = Llama.read(model), Tokenizer.from_file(f"{model}/tokenizer.json")
        self.label, self.adapters, self.running, self.tokens = "default", {}, [], 0
        self.is_stalled = self.is_frozen = False
        self._cache, self._has_work = {}, asyncio.Event()
        self._tasks.add(asyncio.create_task(self._decode()))
        address = self._port.getsockname()
        self._listener = await asyncio.start_server(self._serve, *address, reuse_port=True, backlog=2048)

    async def _notice(self, event, count=1):
        for trigger in self._triggers:
            trigger[2] -= count * (trigger[0] == event)
        due = [action for _, action, left in self._triggers if left <= 0]
        self._triggers[:] = [trigger for trigger in self._triggers if trigger[2] > 0]
        for action in due:
            await asyncio.shield(self._loop.run_in_executor(None, action))

    # HTTP

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while self._listener.is_serving():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                content = await reader.readexactly(int(headers.get("content-length", 0)))
                method, path, _ = first.split()
                status, reply = await self._answer(method, path.partition("?")[0], headers, content, reader)
                kind, text = (
                    ("text/plain", reply) if isinstance(reply, str) else ("application/json", json.dumps(reply))
                )
                head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: {kind}\r\n"
                writer.write(f"{head}Content-Length: {len(text.encode())}\r\n\r\n{text}".encode())
        writer.close()
        self._tasks.discard(asyncio.current_task())

    async def _answer(self, method, path, headers, content, client):
        body, key = json.loads(content) if content else None, self.flags.api_key
        self.requests.append((path, body))
        await self._notice(path)
        while self.is_frozen:
            await asyncio.sleep(0.01)
        if key and path.startswith("/v1") and headers.get("authorization") != f"Bearer {key}":
            return 401, {"error": "Unauthorized"}
        if not (route := self._routes(method).get(path)):
            return 404, {"detail": "Not Found"}
        try:
            if method == "GET":
                return 200, route()
            if body is None:
                raise Refusal(400, "Invalid JSON format")
            return 200, await route(body, client) if path == COMPLETIONS else route(body)
        except Refusal as refusal:
            return refusal.status, refusal.body
        except Exception as error:
            return 500, Refusal(500, str(error)).body

    def _routes(self, method):
        if method == "GET":
            always = {"/health": str, "/version": lambda: {"version": "0.35.0"}}
            always |= {"/v1/models": self._models, "/metrics": self._metrics}
            return always | ({"/weight_info": lambda: {"weight_version": self.label}} if self.flags.dev_mode else {})
        lora = {LOAD: self._load_adapter, UNLOAD: self._unload_adapter} if self.flags.lora_updates else {}
        dev = {ABORT: self._abort, RPC: self._reload, LABEL: self._relabel} if self.flags.dev_mode else {}
        return {COMPLETIONS: self._complete} | lora | dev

    # The routes

    def _models(self):
        base = {"id": self.name, "root": self.root, "parent": None, "max_model_len": self.flags.max_model_len}
        adapters = [
            {"id": name, "root": path, "parent": self.name, "max_model_len": None}
            for name, path, _ in self.adapters.values()
        ]
        return {"object": "list", "data": [base, *adapters]}

    def _metrics(self):
        running = min(len(self.running), self.flags.max_num_seqs)
        values = {"generation_tokens_total": self.tokens, "num_requests_running": running}
        values |= {"num_requests_waiting": len(self.running) - running}
        return "".join(f'vllm:{name}{{engine="0",model_name="{self.name}"}} {x:.1f}\n' for name, x in values.items())

    def _load_adapter(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name == self.name or (name in self.adapters and not body.get("load_inplace")):
            raise Refusal(400, f"The lora adapter '{name}' has already been loaded.")
        if not self.flags.enable_lora:
            raise Refusal(500, "LoRA is not enabled. Use --enable-lora to enable LoRA.")
        if not (config := Path(path) / "adapter_config.json").exists():
            raise Refusal(404, f"Loading lora {name} failed: No adapter found for {path}")
        if (rank := json.loads(config.read_text())["r"]) > self.flags.max_lora_rank:
            raise Refusal(500, f"LoRA rank {rank} is greater than max_lora_rank {self.flags.max_lora_rank}.")
        self.adapters[name] = name, path, self.weights.adapted(path)
        return f"Success: LoRA adapter '{name}' added successfully."

    def _unload_adapter(self, body):
        if not self.adapters.pop(name := body["lora_name"], None):
            raise Refusal(404, f"The lora adapter '{name}' cannot be found.")
        return f"Success: LoRA adapter '{name}' removed successfully."

    def _abort(self, body):
        names = body.get("request_ids")
        aborted = [x for x in self.running if not names or f"cmpl-{x.body.get('request_id')}-0" in names]
        for generation in aborted:
            self._end(generation, "abort")
        return {"status": "aborted", "aborted": len(aborted)}

    def _reload(self, body):
        if body["method"] != "reload_weights" or not self.flags.has_reload:
            raise Refusal(500, f"Call to collective_rpc method failed: Method {body['method']!r} is not implemented.")
        self.weights = self.weights.reloaded(body["kwargs"]["weights_path"])
        return {"results": [None]}

    def _relabel(self, body):
        self.label = body["new_version"]
        return {"success": True, "new_version": self.label}

    async def _complete(self, body, client):
        body = {"model": self.name, "max_tokens": 16, "temperature": 1.0} | body
        self._check(body)
        generation = Generation(body, self.adapters.get(body["model"], ()), client, self._loop.create_future())
        self.running.append(generation)
        self._has_work.set()
        finish_reason, stop_reason = await generation.ended
        spans = []
        for label, run in groupby(generation.labels):
            start = spans[-1]["end"] if spans else 0
            spans.append({"version": label, "start": start, "end": start + len(list(run))})
        choice = {
            "finish_reason": finish_reason,
            "stop_reason": stop_reason,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": generation.logprobs},
            "token_ids": generation.ids if body.get("return_token_ids") else None,
            "prompt_token_ids": body["prompt"] if body.get("return_token_ids") else None,
            "weight_versions": spans if body.get("return_weight_versions") else None,
        }
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(generation.ids)}
        return {"model": body["model"], "choices": [choice], "usage": usage}

    def _check(self, body):
        if body["model"] != self.name and body["model"] not in self.adapters:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        ids = [*body["prompt"], *(body.get("stop_token_ids") or ()), *map(int, body.get("logit_bias") or ())]
        seed, limit = body.get("seed"), self.flags.max_model_len
        faults = {
            f"This model's maximum context length is {limit} tokens.": len(body["prompt"]) >= limit,
            f"Token id {max(ids)} is out of vocabulary": max(ids) >= self.weights.config["vocab_size"],
            "max_tokens must be at least 1.": body["max_tokens"] < 1,
            "temperature must be in [0, 2].": not 0 <= body["temperature"] <= 2,
            "The seed must fit 64 bits with a sign.": not -(2**63) <= (seed or 0) < 2**63,
            "JAX does not support per-request seed.": seed is not None and not self.flags.takes_seeds,
        }
        for message, is_found in faults.items():
            if is_found:
                raise Refusal(400, message)

    # Sampling

    async def _decode(self):
        """Gives each of the oldest requests one token, over and over."""
        while await self._has_work.wait():
            for generation in [x for x in self.running if x.client.at_eof()]:  # its client has hung up
                self._end(generation, "abort")
            if not self.running:
                self._has_work.clear()
            elif self.is_stalled or self.is_frozen:
                await asyncio.sleep(0.01)
            else:
                batch, start = self.running[: self.flags.max_num_seqs], time.monotonic()
                logits = self.next_logits(batch)
                await asyncio.sleep(start + self.token_seconds * len(batch) - time.monotonic())
                rows = [(x, row) for x, row in zip(batch, logits, strict=True) if not x.ended.done()]
                for generation, row in rows:
                    self._draw(generation, row)
                self.tokens += len(rows)
                await self._notice(TOKEN, len(rows))

    def next_logits(self, batch):
        rows, wanted = defaultdict(dict), []  # each distinct sequence is computed once
        for x in batch:
            key = x.adapter[:2], x.body.get("cache_salt"), tuple(x.body["prompt"])
            weights = self._cache.setdefault(key, x.adapter[2] if x.adapter else self.weights)
            ids = (*x.body["prompt"], *x.ids)
            wanted.append((weights, rows[weights].setdefault(ids, len(rows[weights])), len(ids) - 1))
        logits = {}
        for weights, sequences in rows.items():
            longest = max(map(len, sequences))
            logits[weights] = weights.logits(np.array([ids + (0,) * (longest - len(ids)) for ids in sequences]))
        return [logits[weights][row, position] for weights, row, position in wanted]

    def _draw(self, generation, raw):
        body, logits = generation.body, raw.astype(float)
        for token, bias in (body.get("logit_bias") or {}).items():
            logits[int(token)] += np.clip(bias, -100, 100)
        logprobs = truncated(logits / (body["temperature"] or 1), body.get("top_k") or 0, body.get("top_p") or 1)
        position = len(body["prompt"]) + len(generation.ids)
        uniform = random.Random(None if body.get("seed") is None else f"{body['seed']} {position}").random()
        totals = np.exp(logprobs).cumsum()
        token = int(totals.searchsorted(uniform * totals[-1], "right") if body["temperature"] else logits.argmax())
        generation.ids.append(token)
        generation.logprobs.append(float((log_softmax(raw) if self.flags.raw_logprobs else logprobs)[token]))
        generation.labels.append(self.label)

        if token == self.weights.config.get("eos_token_id") and not body.get("ignore_eos"):
            self._end(generation, "stop")
        elif token in (body.get("stop_token_ids") or ()):
            self._end(generation, "stop", token)
        elif stop := self._stop_string(generation):
            self._end(generation, "stop", stop)
        elif len(generation.ids) == body["max_tokens"] or position + 1 == self.flags.max_model_len:
            self._end(generation, "length")

    def _stop_string(self, generation):
        """Only the text that follows the prompt is searched."""
        if not (stops := generation.body.get("stop")):
            return None
        prompt, skips = generation.body["prompt"], generation.body.get("skip_special_tokens", True)
        before, after = (self.tokenizer.decode(ids, skips) for ids in (prompt, prompt + generation.ids))
        return next((stop for stop in stops if stop in after[len(before) :]), None)

    def _end(self, generation, finish_reason, stop_reason=None):
        self.running.remove(generation)
        if not generation.ended.done():
            generation.ended.set_result((finish_reason, stop_reason))


def truncated(logits, top_k, top_p):
    """Log-probs, normalised again over the tokens that top-k and then top-p leave."""
    if 0 < top_k < len(logits):
        logits = np.where(logits >= np.sort(logits)[-top_k], logits, -np.inf)
    if top_p < 1:
        ranked = np.sort(logits)[::-1]
        logits = np.where(logits >= ranked[np.exp(log_softmax(ranked)).cumsum().searchsorted(top_p)], logits, -np.inf)
    return log_softmax(logits)
