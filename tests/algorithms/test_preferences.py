"""KTO, ORPO and SimPO: their losses and gradients beside TRL's, and the rows that KTO reads."""

import json

import numpy as np
import pytest

import jaxrl
from jaxrl.api import run_on_backend
from jaxrl.cli import main
from jaxrl.config.roles import POLICY
from jaxrl.engine.objective import TokenOutputs
from jaxrl.errors import InputError
from jaxrl.trainer.job import prepare
from tests import tiny
from tests.algorithms.test_against_trl import PAIRS, load, turn

LABELLED = [
    {"prompt": row["prompt"], "completion": row["chosen" if n % 3 else "rejected"], "label": bool(n % 3)}
    for n, row in enumerate(PAIRS)
]
KTO = {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.5}
SIMPO = {"loss_type": "simpo", "cpo_alpha": 0}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A model that finds the rows less likely than `llama` does, so that KTO's baseline is above 0."""
    return tiny.save_model(tmp_path_factory.mktemp("other"), seed=3)


def with_rows(configure, algorithm, rows, *overrides):
    data = tiny.write_rows(configure.path.parent / "rows.jsonl", rows)
    return configure(*configure.using(algorithm), f"data.train={data}", *overrides)


def their_loss(name, settings, rows, policy, reference, folder):
    """TRL's loss on the rows as one batch, and its gradients."""
    import datasets
    import transformers
    import trl
    from trl.experimental import cpo, orpo

    module, prefix = {"kto": (trl, "KTO"), "orpo": (orpo, "ORPO"), "simpo": (cpo, "CPO")}[name]
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "remove_unused_columns": False}
    data = datasets.Dataset.from_list(rows)
    trainer = getattr(module, f"{prefix}Trainer")(
        load(policy),
        args=getattr(module, f"{prefix}Config")(str(folder), per_device_train_batch_size=16, **plain, **settings),
        train_dataset=data,
        eval_dataset=data,  # which it does not shuffle
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(policy, pad_token="<unk>"),
        **{"ref_model": load(reference)} if name == "kto" else {},
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.eval_dataset)))
    loss.backward()
    return loss.item(), {f"policy/{key}": x.grad.numpy() for key, x in trainer.model.named_parameters()}


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs", "rows"),
    [
        ({"name": "kto"} | KTO, KTO, LABELLED),
        ({"name": "orpo"}, {}, PAIRS),
        ({"name": "simpo"}, SIMPO, PAIRS),
        tiny.long({"name": "kto"}, {}, LABELLED),
        tiny.long({"name": "orpo", "beta": 2}, {"beta": 2}, PAIRS),
        tiny.long(
            {"name": "simpo", "beta": 2, "gamma": 1, "label_smoothing": 0.2},
            SIMPO | {"beta": 2, "simpo_gamma": 1, "label_smoothing": 0.2},
            PAIRS,
        ),
    ],
    ids=["KTO", "ORPO", "SimPO", "KTO's defaults", "ORPO's settings", "SimPO's settings"],
)
def test_the_loss_and_every_gradient_are_trls(configure, backend, llama, other, monkeypatch, ours, theirs, rows):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    name, rows = ours["name"], [{key: x for key, x in row.items() if key != "margin"} for row in rows]
    models = [f"model.path={llama}", *[f"model.reference={other}"] * (name == "kto")]
    split = ["model.lora=null", "train.micro_batch_size=3"]
    job = tiny.loaded_job(with_rows(configure, json.dumps(ours), rows, *models, *split))
    (objective,) = (experience := job.algorithm.collect(job.train.examples, job.clock(1))).objectives
    assert name != "kto" or experience.metrics["baseline"] > 0.1

    loss, gradients = their_loss(name, theirs, rows, llama, other, configure.path.parent / "trl")
    found = job.engine.gradients(objective)
    worst = max(np.abs(found[key] - x).max() / np.abs(x).max() for key, x in gradients.items())
    print(f"{ours}: ours {(our_loss := job.engine.update(objective, 0)['loss']):.7f}, TRL's {loss:.7f}; {worst:.1e}")
    assert our_loss == pytest.approx(loss, rel=1e-5)
    tiny.assert_same_tensors(found, gradients, 2e-5)


def test_orpo_without_the_prompt_has_llama_factorys_loss_and_stays_finite_on_a_sure_completion(configure):
    job = run_on_backend(configure(*configure.using("{name: orpo, beta: 0.5, train_on_prompt: false}")), prepare)
    (objective,) = job.algorithm.collect(job.train.examples[:2], job.clock(1)).objectives
    assert len(set(objective.batch.loss_lengths[::2])) == 2

    def loss(*probabilities):
        return objective.evaluate(TokenOutputs(objective.batch.broadcast(np.log(probabilities))))["loss"]

    # The odds are 1 against 1/4, and 1/4 against 3.
    assert loss(0.5, 0.2, 0.2, 0.75) == pytest.approx(-np.log(0.5 * 0.2) / 2 - 0.5 * np.log(4 / 5 * 1 / 13) / 2)
    assert loss(1, 1, 1, 1) == pytest.approx(0.5 * np.log(2))


@pytest.mark.torch
@pytest.mark.parametrize("name", ["Qwen2.5-VL", "PaliGemma"])
def test_orpo_trains_no_image_and_no_token_that_earlier_ones_can_see(configure, on, name):
    job = run_on_backend(configure(*configure.using("orpo"), *on(name), "backend=torch"), prepare)
    (objective,) = job.algorithm.collect(job.train.examples, job.clock(1)).objectives
    for example, chosen in zip(job.train.examples, list(objective.batch)[::2], strict=True):
        assert not np.isin(chosen.ids[chosen.loss_mask], job.policy.base.vision.token_ids).any()
        assert (chosen.loss_mask.argmax() < len(example.ids)) == (name != "PaliGemma")


def test_kto_reads_each_tools_labels_and_pairs_and_names_the_rows_that_have_none(configure, capsys):
    chat = turn("user", "a") + turn("assistant", "b") + turn("user", "c") + turn("assistant", "d")
    good = [
        {"prompt": "a", "completion": "b", "label": "TRUE"},
        {"instruction": "a", "output": "c", "kto_tag": False},
        {"messages": chat, "label": 0},
        {"prompt": "a", "completion": "d", "label": 1.0},
        {"prompt": "a", "chosen": "b", "rejected": "c"},
    ]
    bad = {
        "no `label` or `kto_tag`": {"prompt": "a", "completion": "b"},
        "`label` is -1": {"prompt": "a", "completion": "b", "label": -1},
        "disagree": {"prompt": "a", "completion": "b", "label": True, "kto_tag": False},
        "no completion": {"prompt": "a", "label": True},
    }
    job = run_on_backend(with_rows(configure, "kto", [*good * 3, *bad.values()]), prepare)
    examples = job.train.examples[:5]
    assert [x.dialogue.labels for x in examples] == [(True,), (False,), (False,), (True,), (True, False)]
    assert examples[2].sequences[0].loss_mask.sum() == 2  # the last turn alone
    assert all(problem in row.problem for problem, row in zip(bad, job.train.bad_rows, strict=True))
    assert "warning" not in capsys.readouterr().err

    run_on_backend(config := with_rows(configure, "kto", [good[0]] * 6 + good[1:3]), prepare)
    assert "desirable_weight 0.333 times" in capsys.readouterr().err
    assert main(["check", str(configure.path), *configure.using("kto"), f"data.train={config.data.train[0]}"]) == 0
    assert "  desirable:\n  TRAINED" in capsys.readouterr().out
    with pytest.raises(InputError, match="batch_size of 2 or more"):
        configure(*configure.using("kto"), "train.batch_size=1")


def test_ktos_baseline_gives_no_prompt_its_own_completions(configure, monkeypatch):
    rows = [{"prompt": p, "completion": c, "label": c in "eg"} for p, c in ("ae", "af", "bg", "bh")]
    job, batches = run_on_backend(with_rows(configure, "kto", rows), prepare), []
    monkeypatch.setattr(job.engine, "forward", lambda _, x: batches.append(x) or TokenOutputs(np.zeros(2 * len(x))))
    job.algorithm.collect(job.train.examples, job.clock(1))
    decode = job.worker.encoder.tokenizer.decode
    assert [decode(sequence.ids).split() for sequence in batches[0]] == [list(x) for x in ("ah", "ah", "bf", "bf")]
    assert job.algorithm.collect(job.train.examples[:2], job.clock(1)).metrics["baseline"] == 0


def test_ktos_baseline_stays_within_the_limit_on_tokens_and_is_never_negative(configure, llama, other, monkeypatch):
    rows = [
        {"prompt": "a b c d e f", "completion": "a", "label": 1},
        {"prompt": "a", "completion": "b " * 6, "label": 0},
    ]
    models = f"model.path={llama}", f"model.reference={other}"
    job = tiny.loaded_job(with_rows(configure, "kto", rows, "data.max_tokens=11", *models, "model.lora=null"))
    forward, lengths = job.engine.forward, []

    def worse_than_the_reference(role, batch):
        lengths.append([len(sequence.ids) for sequence in batch])
        return TokenOutputs(forward(role, batch).logprobs - 100 * (role == POLICY))

    monkeypatch.setattr(job.engine, "forward", worse_than_the_reference)
    assert job.algorithm.collect(job.train.examples, job.clock(1)).metrics["baseline"] == 0
    assert lengths[0] == [11, len(job.train.examples[1].ids) + 2]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("with_images", [False, True], ids=["text", "images"])
@pytest.mark.parametrize("algorithm", ["kto", "{name: orpo, beta: 1}", "{name: simpo, beta: 2}"])
def test_a_run_learns_its_pairs(configure, backend, on, algorithm, with_images):
    settings = [*configure.using(algorithm), *(on("Qwen2.5-VL") if with_images else ())]
    held_out = f"data.eval={configure(*settings).data.train[0]}"
    last = tiny.metrics_of(jaxrl.train(configure(*settings, held_out, "train.steps=20", "train.rehearse=true")))[-1]
    assert last["eval/accuracy"] > 0.9
