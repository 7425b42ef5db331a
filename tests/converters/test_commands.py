import json
import shutil
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY
from jaxrl.formats.tensors import model_file_names
from tests import tiny


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Runs a command from the test's folder, and returns what it printed."""

    def convert(*arguments, status=0):
        capsys.readouterr()
        assert main(["convert", *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # so that it is put back: a conversion sets it
    return convert


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def weights(folder):
    return {name: x for file in model_file_names(folder) for name, x in load_file(folder / file).items()}


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_hugging_face_to_orbax_and_back_is_bit_exact(convert, tmp_path, dtype):
    import orbax.checkpoint as ocp

    model = tiny.save_model(tmp_path / "model", num_hidden_layers=11, model_type="qwen2")
    odd = {"model.norm.weight": np.resize([-0.0, np.nan, np.inf, 1e-40], 32), "lm_head.weight": np.zeros((16, 32))}
    rewrite(model, lambda tensors: {name: x.astype(dtype) for name, x in (tensors | odd).items()})
    before, original = tiny.snapshot(model), weights(model)
    convert("to-orbax", model, "orbax")
    convert("to-hf", "orbax", "back", "--shard-size", "40KB")

    assert len(model_file_names(tmp_path / "back")) > 3 and tiny.snapshot(model) == before
    exact = [
        {name: (x.dtype, x.shape, x.tobytes()) for name, x in weights(folder).items()}
        for folder in (model, tmp_path / "back")
    ]
    assert exact[0] == exact[1]
    assert (tmp_path / "back" / "tokenizer.json").read_bytes() == before[model / "tokenizer.json"]
    assert f"0 of {len(original)} tensors differ" in convert("diff", model, "orbax")
    stacked = ocp.StandardCheckpointer().restore(tmp_path / "orbax" / "orbax")["model.layers.*.mlp.up_proj.weight"]
    np.testing.assert_array_equal(stacked[10], original["model.layers.10.mlp.up_proj.weight"], strict=True)


def test_a_layer_lost_from_an_orbax_folder_is_named_and_not_read_as_zeros(convert, llama, tmp_path):
    convert("to-orbax", llama, "orbax")
    (tmp_path / "orbax/orbax/model.layers.*.mlp.up_proj.weight/1.0.0").unlink()
    assert "model.layers.1.mlp.up_proj.weight is missing" in convert("to-hf", "orbax", "out", status=2)


def test_an_adapter_keeps_its_own_template_and_one_that_changed_its_base_is_refused(convert, model, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "adapter", model)
    (model / "chat_template.jinja").write_text("the base's")
    tiny.save_tokenizer(adapter, template="its own")
    convert("to-hf", adapter, "out", "--merge")
    assert "its own" in (tmp_path / "out/tokenizer_config.json").read_text() and not any(tmp_path.glob("out/*.jinja"))

    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"init_lora_weights": "pissa"}))
    assert "pissa, which changes the base" in convert("to-hf", adapter, "other", "--merge", status=2)


def test_a_checkpoint_gives_an_adapter_or_a_merged_model_with_the_runs_logprobs(convert, configure, backend, tmp_path):
    config, batch = configure("train.save_every=1"), tiny.random_batch()
    run = jaxrl.train(config)
    before = tiny.snapshot(run)
    convert("to-hf", run, "adapter")
    assert "0 of 28 tensors differ" in convert("diff", "adapter", run / "final")
    convert("to-hf", run / "checkpoints" / "1", "merged", "--merge")
    convert("to-hf", run / "final", "half", "--merge", "--dtype", "bfloat16")
    assert tiny.snapshot(run) == before

    for folder, step, tolerance in (("merged", 1, 1e-5), ("half", 2, 0.05)):
        found = configure.job(f"model.path={tmp_path / folder}").engine.forward(POLICY, batch).logprobs
        expected = tiny.loaded_job(config, step).engine.forward(POLICY, batch).logprobs
        np.testing.assert_allclose(found, expected, atol=tolerance)
    assert {x.dtype.name for x in weights(tmp_path / "half").values()} == {"bfloat16"}
    assert json.loads((tmp_path / "half" / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.torch
def test_a_merge_is_the_one_that_peft_makes(convert, llama, tmp_path):
    import peft

    adapter = tiny.save_adapter(tmp_path / "adapter", llama)
    convert("to-hf", adapter, "merged", "--merge")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().state_dict()
    tiny.assert_same_tensors(weights(tmp_path / "merged"), {name: x.numpy() for name, x in theirs.items()}, 1e-6)


def test_a_merge_takes_only_the_base_that_was_trained_from(convert, configure, model, tmp_path):
    run = jaxrl.train(configure(f"model.path={model}"))
    moved, other = model.rename(tmp_path / "moved"), tiny.save_model(tmp_path / "other", seed=9)
    assert "--base says where" in convert("to-hf", run, "out", "--merge", status=2)
    assert "is not the model that" in convert("to-hf", run, "out", "--merge", "--base", other, status=2)
    convert("to-hf", run, "out", "--merge", "--base", moved)
    assert "Add --merge" in convert("to-orbax", run, "orbax", "--base", moved, status=2)


def test_a_run_goes_to_the_other_engine_and_back_unchanged(convert, configure, tmp_path):
    settings = ["algorithm={critic: separate, target_kl: 0.1, normalize_scores: true}", "train.schedule=constant"]
    run = jaxrl.train(configure(*settings))
    assert "jaxrl train there/config.yaml" in convert("to-engine", "torch", run, "there")
    assert (
        "the torch engine" in convert("inspect", "there") and jaxrl.load_config("there/config.yaml").backend == "torch"
    )
    convert("to-engine", "jax", "there", "back")
    assert "0 of 174 tensors differ" in convert("diff", run, "back")

    for folder in (run, tmp_path / "back"):
        jaxrl.train(jaxrl.load_config(folder / "config.yaml", ["train.steps=4", f"device={configure().device}"]))
    tiny.assert_same_run(tmp_path / "back", run, tolerance=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: {name: x[name] for name in x if name != "model.norm.weight"}, "lacks the tensor model.norm.weight"),
        (lambda x: x | {"model.spare": np.ones(1, np.float32)}, "holds the tensor model.spare"),
        (lambda x: x | {"lm_head.weight": x["lm_head.weight"][:3]}, "lm_head.weight has shape (3, 32)"),
        (lambda x: x | {"model.norm.weight": x["model.norm.weight"] * 1e6}, "model.norm.weight holds values too large"),
    ],
    ids=["missing", "extra", "misshapen", "overflowing, late in the write"],
)
@pytest.mark.parametrize("command", ["to-hf", "to-orbax"])
def test_a_bad_tensor_is_named_and_nothing_is_left(convert, model, tmp_path, command, change, named):
    rewrite(model, change)
    assert named in convert(command, model, "out", "--dtype", "float16", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_bad_places_are_refused(convert, configure, model, reward_model, tmp_path):
    assert "exists already" in convert("to-hf", model, model, status=2)
    assert "lies inside" in convert("to-hf", model, model / "out", status=2)
    assert "Cannot write to" in convert("to-hf", model, "job.yaml/out", status=2)
    assert "holds no LoRA adapter" in convert("to-hf", model, "out", "--merge", status=2)
    assert "to-engine is for runs" in convert("to-engine", "torch", model, "out", status=2)
    assert "it has none of" in convert("inspect", ".", status=2)
    adapter = tiny.save_adapter(tmp_path / "adapter", reward_model)
    assert "has shape" in convert("to-hf", adapter, "out", "--merge", "--base", model, status=2)
    checkpoint = jaxrl.train(configure()) / "checkpoints" / "2"
    (checkpoint / "algorithm.safetensors").write_bytes(b"")
    assert "algorithm.safetensors is missing or damaged" in convert("to-hf", checkpoint, "out", status=2)
    assert not (tmp_path / "out").exists()


def test_inspect_says_what_a_folder_is(convert, configure, llama):
    run = jaxrl.train(configure())
    expected = {
        run: ["a run folder", "2, after 4 optimiser updates", "the jax engine", "policy and critic"],
        run / "checkpoints" / "2": ["a checkpoint", "rank 4, alpha 8", str(llama)],
        run / "final": ["a PEFT LoRA adapter", "4,096 values in 28 tensors of float32"],
        llama: ["a Hugging Face model", "LlamaForCausalLM", "[16, 32]"],
    }
    for folder, facts in expected.items():
        printed = convert("inspect", folder, "--tensors")
        assert [fact for fact in facts if fact not in printed] == []


def test_diff_gives_the_largest_difference_of_each_tensor(convert, llama, model):
    def change(tensors):
        tensors["model.norm.weight"][5] += 0.25
        tensors["model.embed_tokens.weight"][0, 0] = np.nan
        return tensors | {"lm_head.weight": np.ones(2, np.float32), "spare": np.ones(1, np.float32)}

    rewrite(model, change)
    lines = [" ".join(line.split()) for line in convert("diff", llama, model, status=1).splitlines()]
    assert {"0.25 model.norm.weight", "nan model.embed_tokens.weight", f"only in {model} spare"} < set(lines)
    assert "shapes [16, 32] and [2] lm_head.weight" in lines and lines[-1] == "4 of 22 tensors differ."
    assert "3 of 22" in convert("diff", llama, model, "--tolerance", "0.3", status=1)


@pytest.mark.torch
@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_are_read_and_pickled_code_is_not_run(convert, llama, model, tmp_path, zipped):
    import torch

    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    tensors = {name: torch.from_numpy(x).bfloat16() for name, x in weights(model).items()}
    (model / "model.safetensors").unlink()
    torch.save(tensors, model / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    convert("to-hf", model, "out")
    for name, tensor in weights(llama).items():
        np.testing.assert_array_equal(weights(tmp_path / "out")[name], tensor.astype(ml_dtypes.bfloat16), strict=True)

    torch.save(tensors | {"payload": Payload()}, model / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert "holds more than weights" in convert("inspect", model, status=2)
    assert not (tmp_path / "ran").exists()


def test_a_conversion_holds_one_shard_at_a_time(convert, tmp_path):
    model = tiny.save_model(tmp_path / "model", hidden_size=256, intermediate_size=512, num_hidden_layers=16)
    adapter = tiny.save_adapter(tmp_path / "adapter", model)
    convert("inspect", model)  # its imports do not count
    tracemalloc.start()
    convert("to-hf", adapter, "merged", "--merge", "--shard-size", "2MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2e6 * 0.7 < peak < 2e6 * 3 < (model / "model.safetensors").stat().st_size / 5


def test_reading_a_jax_checkpoint_imports_no_framework(configure, tmp_path):
    run = jaxrl.train(configure())
    command = [sys.executable, "-X", "importtime", "-m", "converters", "to-engine", "torch", run, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tensorstore" in imported and not imported & {"jax", "torch"}
