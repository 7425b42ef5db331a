"""What each rank is sent, and that the shares add up to the whole. The ranks are objects here, which compute little."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import NUMPY
from jaxrl.engine.decoding import Decoded
from jaxrl.engine.memory import Hardware
from jaxrl.engine.objective import Objective, Segments, TokenOutputs
from jaxrl.engine.protocol import Engine
from jaxrl.engine.randomness import RandomKey, Uniforms, generator
from jaxrl.engine.sequences import PromptImages, SizedImage
from jaxrl.engine.shares import Rows
from jaxrl.trainer.models import find_models
from tests import tiny

DEVICES = 8
EACH_ALONE = [[row] for row in range(DEVICES)]
APART = [[0, 4], [1, 5], [2, 6], [3, 7]]  # as a TPU's hosts may hold them


class Rank(Engine):
    """An engine and its transport. What it computes depends on every input, and on where that lies."""

    load = describe = differentiate = peak_memory = weights = save = restore = _fetch = _release = _gradients = None
    _policy_weights = None

    def __init__(self, setup, backend, rows, ranks):
        self.rank, self.size, self.ranks, self.received, self.results = len(ranks), len(rows), ranks, 0, []
        super().__init__(setup, Hardware(backend, "cpu", DEVICES, 2**36), np.float32, self)
        self._rows, self.encoder_gradient = [Rows(own, DEVICES) for own in rows], 0

    def scatter(self, shares):
        for rank, message in zip(self.ranks[1:], map(pickle.dumps, shares), strict=True):
            rank.received += len(message)
            name, arguments = pickle.loads(message)
            getattr(rank, name)(*arguments)

    def to_leader(self, value):
        if self.rank:
            return self.results.append(value) or []
        return [value, *(rank.results.pop() for rank in self.ranks[1:])]

    def _forward(self, parts, features):
        return [(part.tokens, self._outputs(part)) for part, _ in parts]

    def _outputs(self, part):
        depths = np.take_along_axis(part.packed.tree.depths, part.loss_tokens.readers, axis=1)
        return TokenOutputs(depths.astype(np.float32))

    def _backward(self, parts, features, objective):
        metrics = []
        for part, _ in parts:
            (targets, segments), (logprobs, *_) = part.loss_inputs(objective), self._outputs(part)
            for row in range(len(logprobs)):
                own = {name: x[row] for name, x in targets.items()}, Segments(*(x[row] for x in segments))
                metrics.append({"loss": objective.loss(NUMPY, TokenOutputs(logprobs[row]), *own)[0]})
            gathered = features.gather(part.packed)
            features.add_gradients(part.packed, {n: gathered[n] * part.packed.positions for n in features.trained})
        return metrics

    def _encode_tiles(self, role, tiles):
        merge = self._specs.roles[role].network.arch.vision.merge
        return tiles.patches.reshape(len(tiles.patches), tiles.patches.shape[1] // merge**2, -1)

    def _backward_tiles(self, role, tiles, gradients):
        self.encoder_gradient += np.sum(self._encode_tiles(role, tiles) * gradients, dtype=float)

    def _start_generator(self, roles, sizes, sampling):
        def decode(burst, features):
            ids = (16 * burst.uniforms.mean(-1) + burst.tokens.ids[..., None]).astype(np.int32) % 16
            return Decoded(ids, burst.uniforms[..., 0])

        return SimpleNamespace(prefill=lambda *_: None, decode=decode, close=lambda: None)

    def start_decoding(self, *arguments):
        if not self.rank:
            self.scatter([("start_decoding", arguments)] * (self.size - 1))
        return super().start_decoding(*arguments)

    def updates(self):
        return 0

    def _step(self, learning_rate):
        return {}

    def _free_gradients(self):
        pass


@pytest.fixture(params=["jax", "torch"])
def ranks_of(configure, request):
    """Makes ranks that hold these rows, with either engine's plans. The last item is one rank that holds them all."""

    def ranks_of(rows, *settings):
        setup, several, one = find_models(configure("mesh.fsdp=1", *settings)), [], []
        for _ in rows:
            several.append(Rank(setup, request.param, rows, several))
        one.append(Rank(setup, request.param, [range(DEVICES)], one))
        return several, one[0]

    return ranks_of


def weighted(xp, out, targets, segments):
    by_token = segments.token_mean(targets["advantages"] * out.logprobs)
    first, second = segments.pairs(targets["weight"] * segments.sum(out.logprobs))
    return by_token + segments.pair_mean(first - 2 * second), {}


def objective_of(batch):
    random = np.random.default_rng(0)
    per_token = {"advantages": random.random(batch.loss_offsets[-1], np.float32)}
    return Objective(batch, weighted, per_token, {"weight": random.random(len(batch), np.float32)})


@pytest.mark.parametrize(("rows", "sequence"), [(EACH_ALONE, 1), (APART, 1), (EACH_ALONE, 2), (APART, 4)])
def test_a_rank_receives_its_share_of_a_batch_and_the_shares_add_up(ranks_of, rows, sequence):
    ranks, alone = ranks_of(rows, f"mesh.sequence={sequence}", "train.micro_batch_tokens=512")
    objective = objective_of(tiny.random_batch(prompts=64, tokens=200, coupled=True))
    batch, whole = objective.batch, len(pickle.dumps(objective))
    outputs = ranks[0].forward(POLICY, batch)
    np.testing.assert_array_equal(outputs.logprobs, np.concatenate([np.flatnonzero(x.loss_mask) - 1 for x in batch]))

    for rank in ranks:
        rank.received = 0
    found, expected = (engine.update(objective, 0.0)["loss"] for engine in (ranks[0], alone))
    assert found == pytest.approx(expected, rel=1e-12) and found == pytest.approx(
        objective.evaluate(outputs)["loss"], 1e-5
    )
    for rank, own in zip(ranks[1:], rows[1:], strict=True):
        share = whole * len({row // sequence for row in own}) * sequence / DEVICES
        assert 0.5 * share < rank.received < 1.5 * share


def test_ranks_that_get_no_sequence_still_take_part(ranks_of):
    (first, *_), _ = ranks_of(EACH_ALONE)
    objective = objective_of(tiny.random_batch(prompts=1, coupled=True))
    expected = objective.evaluate(first.forward(POLICY, objective.batch))
    assert first.update(objective, 0.0) == pytest.approx(expected)


def test_a_rank_receives_its_share_of_a_rollout(ranks_of):
    requests, received = tiny.requests(tiny.random_prompts(256), max_tokens=40), {}
    for rows in (APART, [range(DEVICES)] * 2):  # the second holds every row, as under tensor parallelism
        ranks, alone = ranks_of(rows, "train.batch_size=256", "rollout.max_new_tokens=40")
        tiny.assert_same_samples(tiny.sample(ranks[0], requests), tiny.sample(alone, requests))
        received[len(rows)] = max(rank.received for rank in ranks)
    assert received[4] < 1.5 * received[2] / 4


def test_random_numbers_travel_as_their_keys():
    slots = [[(RandomKey(3, "rollout", 1, 8 * shard + n), 5 * n, 40 - 5 * n) for n in range(8)] for shard in range(2)]
    sent = pickle.dumps(Rows([1], 2).take(Uniforms(slots, (2, 9, 32, 2))))
    (uniforms,) = np.asarray(pickle.loads(sent))
    for drawn, (key, start, remaining) in zip(uniforms, slots[1], strict=False):
        np.testing.assert_array_equal(drawn[:remaining], generator(*key).random((40, 2), np.float32)[start:][:32])
    assert len(sent) < uniforms.nbytes / 4


@pytest.mark.torch
def test_a_rank_receives_the_pixels_features_and_gradients_of_its_own_images(ranks_of, on):
    ranks, alone = ranks_of(EACH_ALONE, *on("Idefics3"), "model.vision_tower=full")
    vision, random = alone.budget.footprint.specs.roles[POLICY].network.arch.vision, np.random.default_rng(0)
    side = vision.tile // vision.patch // vision.merge
    pixels = random.random((64, 4, vision.tile, vision.tile, 3), np.float32)
    images = [SizedImage(str(n), "", ((side, side),) * 4, x.copy) for n, x in enumerate(pixels)]
    shown = [PromptImages((image,)) for image in (*images, *images[:8])]  # some are on two ranks
    prompts = [np.r_[n % 16, n // 16, [vision.token_ids[0]] * x.tokens, 5] for n, x in enumerate(shown)]
    objective = objective_of(tiny.batch_of(prompts, [[[6], [7, 8]]] * len(prompts), shown, coupled=True))

    for engine in (ranks[0], alone):
        engine.update(objective, 0.0)
    assert alone.encoder_gradient > 0
    assert sum(rank.encoder_gradient for rank in ranks) == pytest.approx(alone.encoder_gradient, rel=1e-6)

    ranks[0].encode_images(POLICY, shown)
    for rank in ranks:
        rank.received = 0
    ranks[0].forward(POLICY, objective.batch)
    assert all(0.5 < rank.received / (pixels.nbytes / DEVICES) < 2 for rank in ranks[1:])  # a feature is its pixels
