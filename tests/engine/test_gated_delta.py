"""Gated delta layers over packed sequences, against transformers, which reads one sequence at a time."""

import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.engine.chunks import Chunk, Chunking, chunks_of, scheduled
from jaxrl.engine.packing import pack
from jaxrl.engine.positions import ImageLayout
from tests import tiny
from tests.models import small

NAME = "Qwen3.5 text"
WORDS = [small.ID[word] for word in tiny.WORDS]


def branching_batch():
    """Prompts with a common start, and completions that part after 0, 1, 2 and 40 tokens, or where another ends."""
    random = np.random.default_rng(0)
    common, long, *rest = (random.choice(WORDS, size) for size in (5, 75, 67, 1, 30))
    prompts = [np.r_[common, rest[0]], np.r_[common, rest[1]], rest[2][:2]]
    parted = [np.r_[long[:shared], rest[2][:size]] for shared, size in ((1, 3), (2, 2), (40, 30), (20, 0))]
    return tiny.batch_of(prompts, [[rest[2][-9:], long], [long, *parted], [long[:1]]])


def their_logprobs(model, batch):
    import torch

    logprobs = []
    for ids, loss_mask, *_ in batch:
        ids = torch.tensor(ids).long()
        logprobs.append(model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[loss_mask[1:], 0])
    return torch.cat(logprobs)


def assert_as_in_transformers(engine, theirs):
    batch = branching_batch()
    (expected := their_logprobs(theirs, batch)).sum().neg().backward()
    gradients = {
        "policy/" + name.removeprefix("base_model.model.").replace(".default", ""): weight.grad.numpy()
        for name, weight in theirs.named_parameters()
        if weight.requires_grad
    }
    np.testing.assert_allclose(engine.forward(POLICY, batch).logprobs, expected.detach(), atol=1e-4)
    tiny.assert_same_tensors(engine.gradients(tiny.likelihood(batch)), gradients, 1e-4)


def trainer(configure, delta_model, *settings):
    return configure.job(*configure.using("sft"), f"model.path={delta_model}", *settings).engine


@pytest.mark.torch
@pytest.mark.parametrize(
    ("backend", "devices", "setting"),
    [
        ("torch", 1, "train.remat=false"),
        tiny.long("torch", 1, "train.remat=true"),
        tiny.long("jax", 1, "train.remat=false"),
        tiny.long("jax", 8, "mesh={data: 2, fsdp: 2, tensor: 2}"),
        tiny.long("jax", 4, "mesh={tensor: 4}"),  # which does not divide the key heads
    ],
)
def test_logprobs_and_every_gradient_match_transformers(configure, backend, delta_model, use_devices, devices, setting):
    use_devices(devices)
    assert_as_in_transformers(
        trainer(configure, delta_model, "model.lora=null", setting), small.load(delta_model, NAME)
    )


@pytest.mark.torch
@pytest.mark.long
def test_an_adapter_on_every_projection_matches_peft_in_an_accelerators_chunks(
    configure, backend, delta_model, tmp_path, monkeypatch
):
    import peft

    monkeypatch.setattr("jaxrl.engine.micro_batches.chunking", lambda *_: Chunking(size=128, lanes=4))
    targets = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
    lora = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    (theirs := peft.get_peft_model(small.load(delta_model, NAME), lora)).save_pretrained(tmp_path / "adapter")
    assert_as_in_transformers(trainer(configure, delta_model, f"model.adapter={tmp_path / 'adapter'}"), theirs)


@pytest.mark.torch
@pytest.mark.parametrize("backend", ["jax", tiny.long("torch")])
def test_changing_one_sequence_changes_no_others_logprobs(configure, backend, delta_model):
    def logprobs(fourth):
        """Eight prompts that begin differently, in their packed order. The fifth has a group."""
        completions = [[WORDS[:5]]] * 3 + [[fourth], [WORDS[:5], WORDS[5:]]] + [[WORDS[:5]]] * 3
        batch = tiny.batch_of([np.array([word] * 2) for word in WORDS[:8]], completions)
        return tiny.by_sequence(batch, engine.forward(POLICY, batch).logprobs)

    engine = trainer(configure, delta_model)
    before, after = logprobs(WORDS[:5]), logprobs(WORDS[5:10])
    assert np.abs(before.pop(3) - after.pop(3)).max() > 0.1
    np.testing.assert_allclose(np.concatenate(after), np.concatenate(before), atol=1e-6)


@pytest.mark.parametrize("lanes", [1, 3])
def test_each_token_is_in_one_chunk_which_starts_from_the_state_of_its_ancestors(lanes):
    random = np.random.default_rng(0)
    texts = [np.r_[[0] * random.integers(12), random.integers(2, size=random.integers(1, 9))] for _ in range(150)]
    packed, (paths, _) = pack([[ImageLayout().decoder_input(ids.astype(np.int32)) for ids in texts], []], 640)
    chunks = chunks_of(packed.tree, Chunking(size=4, lanes=lanes))
    states, seen = {0: []}, {}
    for step in chunks.table[0]:
        after = [(x, states[x.source] + list(range(x.start, x.start + x.length))) for x in map(Chunk._make, step)]
        for chunk, path in after:
            assert not seen.keys() & path[len(path) - chunk.length :] and chunk.target < chunks.rows.shape[1]
            seen |= {path[n]: path[: n + 1] for n in range(len(path) - chunk.length, len(path))}
            states |= {chunk.target: path} if chunk.target else {}
    assert all(seen[path[-1]] == path.tolist() for path in paths) and not chunks.table[1].any()


def test_the_shapes_of_chunks_follow_from_the_tokens_alone():
    random, shapes = np.random.default_rng(0), set()
    for length in (40, 100, 500):
        groups = [[[n] * 30, random.integers(50, size=length)] for n in range(2) for _ in range(900 // length)]
        packed, _ = pack([[ImageLayout().decoder_input(np.concatenate(x, dtype=np.int32)) for x in groups]], 2048)
        shapes.add(tuple(x.shape for x in chunks_of(packed.tree, Chunking(size=32, lanes=1))))
    assert len(shapes) == 1


def test_a_row_is_not_written_before_the_chunks_that_read_it_have():
    chunks = [Chunk(1, start, *rows) for start, rows in enumerate([(0, 1), (1, 1), (1, 2), (0, 1), (0, 3)], 1)]
    assert scheduled(chunks, lanes=2)[..., 1].tolist() == [[1, 5], [2, 0], [3, 4]]
