"""Jobs whose completions are scripted, and not sampled."""

import json
import shutil
from contextlib import contextmanager

import numpy as np

from jaxrl.engine.requests import Sample
from jaxrl.rollout.engine_sampler import EngineSampler
from tests import tiny
from tests.data import real_templates


class Session:
    def __init__(self, finish):
        self.requests = []
        self.results = finish(self.requests)

    def submit(self, request):
        self.requests.append(request)
        return len(self.requests) - 1

    def step(self):
        return [next(self.results)]


def finish_with(monkeypatch, finish):
    """`finish` gets each session's list of requests, which grows, and yields each one's number and Sample."""

    @contextmanager
    def session(*_):
        yield (scripted := Session(finish))
        assert not list(scripted.results)  # which also runs what follows the last one

    monkeypatch.setattr(EngineSampler, "session", session)


def answer_with(monkeypatch, answer):
    """`answer` gives the ids for a request, which its limit may cut. Returns a list that gets every request."""

    def finish(requests):
        for number, request in enumerate(requests):
            asked.append(request)
            ids = np.array(answer(request), np.int32)[: request.max_tokens]
            yield number, Sample(ids, np.zeros(len(ids)), "stop" if ids[-1] in request.stop_ids else "length", 0)

    asked = []
    finish_with(monkeypatch, finish)
    return asked


def turn_of(request):
    """Counted from 0."""
    return int(request.key.purpose.partition("turn ")[2] or 1) - 1


def save_agent(folder, template):
    """A tiny model that reads bytes, with a real chat template of the ChatML kind."""
    text = real_templates.save_model(folder / "text", real_templates.source_of(template), "<|im_end|>")
    model = tiny.save_model(folder / "model", **json.loads((text / "config.json").read_text()))
    for file in text.glob("tokenizer*"):
        shutil.copy(file, model)
    return model


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
