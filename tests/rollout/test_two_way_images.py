"""An image whose tokens all see each other, through packing, prefill and the prefix cache, against a plain mask."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.engine.decoding import Decoded
from jaxrl.engine.packing import pack
from jaxrl.engine.paged_attention import PagedAttention, Pages
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.requests import Request
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.engine.sequences import PromptImages, SizedImage
from jaxrl.rollout.request_state import RequestState
from jaxrl.rollout.scheduler import Scheduler
from tests import tiny
from tests.models import small

PLACEHOLDER, WINDOWS = 9, (3, None, 5)
ARCH = SimpleNamespace(
    delta=None, rope=SimpleNamespace(axes=()), vision=SimpleNamespace(token_ids=(PLACEHOLDER,), has_two_way_images=True)
)
SMALL, OTHER, LARGE = SizedImage("a", "", ((2, 3),)), SizedImage("b", "", ((2, 3),)), SizedImage("c", "", ((3, 4),) * 2)
EVERY = ImageLayout(ARCH, [PromptImages((SMALL, OTHER, LARGE))])
EMBEDDINGS = np.random.default_rng(0).normal(size=(64, 1, 4)).astype(np.float32)


def prompt_of(*parts):
    """The ids and images of a prompt that is given as tokens and images. A token follows each tile."""
    ids = [
        ([PLACEHOLDER] * (x.tokens // len(x.grids)) + [8]) * len(x.grids) if x in EVERY.images else [x] for x in parts
    ]
    return np.concatenate(ids, dtype=np.int32), PromptImages(tuple(x for x in parts if x in EVERY.images))


def plain_mask(ids, window):
    """As transformers has it: a window that looks back, over all earlier tokens and those of the same image."""
    row, column = np.indices((len(ids),) * 2)
    tiles = np.where(ids == PLACEHOLDER, np.cumsum(ids != PLACEHOLDER), -1 - np.arange(len(ids)))
    return ((column <= row) | (tiles[row] == tiles[column])) & (row - column < (window or len(ids)))


def plain_output(ids, images):
    x = EMBEDDINGS[EVERY.decoder_input(ids, images).ids, 0]
    for window in WINDOWS:
        weights = np.exp(x @ x.T / 8) * plain_mask(ids, window)
        x = x + weights @ x / weights.sum(-1, keepdims=True)
    return x[-1, 0]


def write(held, rows, new):
    held[rows] = new
    return held


def over_chunks(table, step, state):
    for number in range(len(table)):
        state = step(number, state)
    return state


class AttentionAlone:
    """An engine whose layers only attend. It always writes token 1, with its last layer's output as the log-prob."""

    OPS = SimpleNamespace(xp=np, take=lambda x, n: x[n], write=write, scores=lambda q, k: q @ k.mT)
    OPS.over_chunks, OPS.remember = over_chunks, lambda function: function

    def __init__(self, sizes):
        specs = SimpleNamespace(roles={POLICY: SimpleNamespace(network=SimpleNamespace(arch=ARCH))})
        self.budget, self.sizes = SimpleNamespace(footprint=SimpleNamespace(specs=specs), row_shards=1), sizes
        self.cache = [Pages(*np.zeros((2, sizes.pages, 1, sizes.page_size, 4), np.float32)) for _ in WINDOWS]
        self.prefills = []

    def start_decoding(self, *_):
        return {POLICY: 0}

    def prefill(self, _, tokens, images):
        self.prefills.append(tokens.ids.size)
        self._run(tokens.padded_for_prefill(self.sizes), images)

    def decode(self, burst, images):
        outputs = self._run(burst.padded(self.sizes).tokens, images)[None, :, None]
        return Decoded(np.ones(outputs.shape, np.int32), outputs)

    def _run(self, tokens, images):
        rows = [EVERY.decoder_input(*prompt_of(image)).ids for image in ImageLayout(ARCH, images).images]
        features = np.array([n for ids in rows for n in ids if n < 0], int)
        ids = [features[-1 - n] if n < 0 else n for n in tokens.ids[0]]
        reads = tuple(type(x)(*(array[0] for array in x)) for x in tokens.reads)
        arrays = {name: x[0] for name, x in tokens._asdict().items() if isinstance(x, np.ndarray)}
        attend = PagedAttention(
            self.OPS, tokens._replace(reads=reads, **arrays), np.int32(0), self.sizes.page_size, None
        )
        x = EMBEDDINGS[ids]
        for window, pages in zip(WINDOWS, self.cache, strict=True):
            x = x + attend(x / 8, x, x, window, pages)[0]
        return x[:, 0, 0]


@pytest.mark.parametrize("window", [None, 3])
def test_packing_shares_an_image_whole_and_gives_each_sequence_its_own_mask(window):
    prompts = [prompt_of(1, SMALL, 2, LARGE), prompt_of(1, SMALL, 2, OTHER, 3), prompt_of(1, OTHER), prompt_of(1, 2)]
    cut_short = prompts[0][0][:4], prompts[0][1]
    packed, (paths,) = pack([[EVERY.decoder_input(*x) for x in (*prompts, cut_short)]], 64)
    assert np.count_nonzero(packed.ids) == (9 + 26) + 8 + 7 + 1 + 3
    for (ids, _), path in zip((*prompts, cut_short), paths, strict=True):
        visible = packed.tree.take(0).visible(path, np.arange(64), window)
        assert (visible[:, path] == plain_mask(ids, window)).all() and visible.sum() == visible[:, path].sum()


@pytest.mark.parametrize(("prefill", "pages"), [(8, 60), (16, 18), (64, 21)])
def test_prefill_in_pieces_and_cached_pages_give_what_a_plain_mask_does(prefill, pages):
    """Each later turn brings another image, and the smaller caches lose the last pages of some."""
    no_states = {"states": 0, "states_at_once": 1, "chunking": None}
    sizes = RolloutSizes(3, pages, 4, 1, 2, prefill, 4, 8, (), False, False, True, episodes=2, **no_states)
    engine, counts = AttentionAlone(sizes), Counter()
    scheduler, submitted = Scheduler(engine, [POLICY], sizes, None, None, counts), 0
    turns = [(1, SMALL, 2), (1, SMALL, 2), (1, OTHER, 2), (3, 4, 5, 6, 7, LARGE)]
    for image in (SMALL, OTHER, None):
        prompts = [prompt_of(*parts) for parts in turns]
        prompts.append((prompts[-1][0][:-1], prompts[-1][1]) if not submitted else prompts[0])  # it ends in its image
        for n, (ids, images) in enumerate(prompts):
            scheduler.add(RequestState(n, Request(POLICY, ids, RandomKey(0, "test", 0, n), 2, (), images), ARCH))
            submitted += len(ids)
        while not scheduler.is_idle:
            for n, sample in scheduler.step():
                ids, images = prompts[n]
                expected = [plain_output(np.r_[ids, [1] * count].astype(np.int32), images) for count in range(2)]
                np.testing.assert_allclose(sample.logprobs, expected, atol=1e-5)
        turns = [(*parts, 1, 1, image, 3) for parts in turns]
    assert max(engine.prefills) <= max(prefill, 12) and counts["prefill_tokens"] < 0.7 * submitted


@pytest.mark.long
@pytest.mark.torch
def test_gemma_3_is_transformers_own_with_a_later_turns_images(configure, backend, monkeypatch, tmp_path):
    """An image has 16 tokens, which is more than the window, a page and a prefill."""
    kind, config = small.FAMILIES["Gemma 3"]
    monkeypatch.setitem(small.FAMILIES, "Gemma 3", (kind, config | {"mm_tokens_per_image": 16}))
    folder, sizes_of = small.save(tmp_path / "gemma", "Gemma 3"), RolloutSizes.of
    monkeypatch.setattr(RolloutSizes, "of", lambda *x: replace(sizes_of(*x), page_size=4, prefill=8, prefill_block=4))
    job = configure.job(f"model.path={folder}", f"data.train={small.save_rows(tmp_path)}", "algorithm.name=xpo")
    model, ids, images, files = small.load(folder, "Gemma 3"), np.zeros(0, np.int32), (), []
    with job.worker.sampler.session([POLICY]) as session:
        for example in job.train.examples:
            ids, images = np.concatenate([ids, example.ids]), images + example.prompt_images.images
            files += example.dialogue.images
            session.submit(Request(POLICY, ids, RandomKey(0, "test", 0, 0), 4, (), PromptImages(images)))
            ((_, sample),) = session.step()
            batch = tiny.batch_of([ids], [[sample.ids]], [PromptImages(images)])
            so_far = SimpleNamespace(ids=ids, dialogue=SimpleNamespace(images=files))
            expected = small.chosen_logprobs(model, [so_far], batch, tokens=len(small.ID)).detach().numpy()
            np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)
            ids = batch.ids
    np.testing.assert_allclose(job.engine.forward(POLICY, batch).logprobs, expected, atol=1e-4)
    assert len(images) == 4 and job.worker.sampler.take_metrics()["rollout/prefill_tokens"] < len(ids)
