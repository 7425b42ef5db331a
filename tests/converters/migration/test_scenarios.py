"""Each job runs from its own flags. Small models and data stand under the names that it uses, and the steps are cut."""

import io
import json
import math
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from converters.command_line import read_command_line
from jaxrl.cli import main
from jaxrl.config.roles import POLICY
from jaxrl.run.identity import flatten
from tests import tiny, warm
from tests.models import chatglm, small
from tests.npu_backend.test_ascend import simulate

pytestmark = pytest.mark.torch

SCENARIOS = Path(__file__).with_name("scenarios")
A, B, C = ((SCENARIOS / f"{name}.args").read_text().split() for name in ("qwen-vl-ppo", "xpo-4bit", "glm4-ppo"))
B, D = ["xpo", *B], [str(SCENARIOS / "paligemma-sft.yaml")]
ODD_NAME = "images/0001_resize.webp?imginfo=w3904,h2928"
TWO_BURSTS_ON_NPU = ["--max_new_tokens", "66", "device=npu"]
GLM_4_9B = chatglm.CONFIG | {"hidden_size": 4096, "ffn_hidden_size": 13696, "kv_channels": 128, "num_layers": 40}
GLM_4_9B |= {"num_attention_heads": 32, "padded_vocab_size": 151552}


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in ("ds_config.json", "examples/deepspeed/ds_z3_config.json"):
        write(file, {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}})


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def image(colour, kind, **options):
    Image.new("RGB", (20, 12), colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def save_value_head(folder, size=32):
    head = {"weight": np.linspace(-1, 1, size, dtype=np.float32)[None], "bias": np.float32([0.5])}
    save_file({f"v_head.summary.{name}": x for name, x in head.items()}, Path(folder, "value_head.safetensors"))


@pytest.mark.parametrize(
    ("recipe", "flags", "devices"),
    [("qwen-vl-ppo", A, 4), ("xpo-4bit", B, 8), ("glm4-ppo", C, 8), ("paligemma-sft", D, 8)],
)
def test_each_has_a_native_recipe_of_the_same_job(recipe, flags, devices):
    ours, theirs = (
        dict(flatten(read_command_line(words, devices)[0].model_dump(mode="json"))) for words in ([recipe], flags)
    )
    differing = {key for key in ours if ours[key] != theirs.get(key, theirs.get(f"{key}.path"))}
    unused = {"data.image_dir", "data.max_image_pixels"}
    assert differing <= {"output_dir", "overwrite", "train.keep_checkpoints", *(unused if "vl" not in recipe else ())}


@pytest.mark.slow
def test_a_the_image_changes_the_sample_the_logprobs_the_value_and_the_reward(family, backend):
    model = shutil.copytree(family("Qwen2.5-VL"), "Qwen/Qwen2.5-VL-7B-Instruct")
    tokenizer = tiny.Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(f"{model}/tokenizer.json")
    Path("saves").mkdir()
    write("text/config.json", small.TEXT)
    save_value_head(tiny.save_adapter(Path("saves/reward"), Path("text")))
    columns = {"prompt": "instruction", "query": "input", "response": "output", "images": "images"}
    write("data/dataset_info.json", {"photo_grades": {"file_name": "photos_v2/train_data.json", "columns": columns}})
    write(f"data/{ODD_NAME}", image("red", "WEBP"))
    write("data/images/other.png", image("blue", "PNG"))
    rows = [
        {"instruction": "a b", "input": "<image>", "output": "2", "images": [x]} for x in (ODD_NAME, "images/other.png")
    ]
    write("data/photos_v2/train_data.json", rows)

    words = [*A, "--max_steps", "1", f"backend={backend}", "train.rehearse=false"]
    assert main(["train", *words]) == 0 and not Path("saves/ppo/bad_rows.jsonl").read_text()
    job = tiny.loaded_job(read_command_line(words)[0], step=1)
    examples, limits = job.train.examples, (job.config.rollout.max_new_tokens, job.worker.encoder.stop_ids)

    def sampled(example):
        """With the same random numbers for every example."""
        requests = tiny.requests([example.ids] * 8, *limits, images=[example.prompt_images] * 8)
        return [sample.ids.tolist() for sample in tiny.sample(job.engine, requests)]

    assert sampled(examples[0]) != sampled(examples[1])
    (completion,), examples = job.worker.roll_out(examples[:1], [POLICY], job.clock(1)).completions, examples * 8
    batch = tiny.batch_of([x.ids for x in examples], [[completion.ids]] * 16, [x.prompt_images for x in examples])
    outputs, (reward,), firsts = job.engine.forward(POLICY, batch), job.worker.rewards, batch.loss_offsets[:-1]
    scores = reward.score([replace(completion, example=example) for example in examples], None)
    for first, second, again, *_ in (outputs.logprobs[firsts], outputs.values[firsts], scores):
        assert abs(first - second) > 100 * abs(first - again) + 1e-7


@pytest.mark.slow
def test_b_all_is_tried_before_step_1_and_a_run_that_learns_nothing_says_so(backend, capsys):
    Path("models").mkdir()
    wide = {"hidden_size": 64, "intermediate_size": 128, "model_type": "qwen2"}
    tiny.save_model(Path("models/qwen2.5-14b"), **wide)
    tiny.save_model(
        Path("models/reward-0.5b"), **wide, architectures=["Qwen2ForSequenceClassification"], id2label={"0": "0"}
    )
    write("prompts.json", [{"prompt": prompt} for prompt in tiny.PROMPTS])
    write("saves/xpo/trainer_state.json", {})

    assert main(["train", *B, "--max_steps", "4", f"backend={backend}"]) == 0
    printed = capsys.readouterr().err
    order = [printed.index(words) for words in ("GiB, in the", "Dry run", "step 1/4", "The loss stays at ln 2")]
    assert order == sorted(order) and "in float32 and nf4" in printed
    assert tiny.read_rows(Path("saves/xpo/metrics.jsonl"))[0]["loss"] == pytest.approx(math.log(2), abs=0.01)
    assert Path("saves/xpo.old-1/trainer_state.json").exists() and Path("saves/xpo/final/adapter_config.json").exists()


@pytest.fixture
def scenario_c(family):
    base = Path(shutil.copytree(family("chatglm"), "ZhipuAI/glm-4-9b-chat"))
    Path("saves").mkdir()
    chatglm.save_adapter(Path("saves/sft"), base)
    save_value_head(chatglm.save_adapter(Path("saves/reward"), base, seed=1))
    write("data/dataset_info.json", {"law_cases": {"file_name": "cases.json"}})
    write("data/cases.json", [{"instruction": prompt, "input": "", "output": "a"} for prompt in tiny.PROMPTS])
    before = tiny.snapshot(Path())

    def check():
        first, second = tiny.read_rows(Path("saves/ppo/metrics.jsonl"))
        assert abs(first["kl"]) < 0.05 and first["reward_std"] > 0 and second["kl"] != 0
        trained, given = (load_file(f"saves/{name}/adapter_model.safetensors") for name in ("ppo/final", "sft"))
        assert trained.keys() == given.keys() and all(0 < np.abs(trained[x] - given[x]).max() < 1e-3 for x in given)
        assert before.items() <= tiny.snapshot(Path()).items()

    return [*C, "--max_steps", "2", "train.rehearse=false"], check


@pytest.mark.slow
@pytest.mark.parametrize("backend", [tiny.long("jax"), pytest.param("torch", marks=pytest.mark.torch)])
def test_c_the_original_checkpoint_and_both_adapters_load_unchanged(scenario_c, backend):
    words, check = scenario_c
    assert main(["train", *words, f"backend={backend}"]) == 0
    check()


@pytest.mark.slow
@pytest.mark.system
def test_c_on_a_simulated_npu(scenario_c, tmp_path_factory):
    """It refuses the ops of the deny-list."""
    words, check = scenario_c
    trace, printed = simulate(tmp_path_factory.mktemp("npu"), "Ascend910B2", ["train", *words, *TWO_BURSTS_ON_NPU])
    assert trace["statuses"] == [0] and "Ascend910B2 in bfloat16" in printed, printed
    assert not trace["missed"] and not [op for op in trace["ops"] if "isin" in op]
    assert {"npu::npu_rms_norm", "npu::npu_rotary_mul", "npu::npu_swiglu"} <= set(trace["ops"])
    burst, first_token = second_burst(trace["tokens"][0]), trace["tokens"][0][0]  # in which a step is captured
    assert (burst["syncs"], burst["replays"], burst["captures"]) == (1, 32, 0)
    assert burst["ops"] / 32 < first_token["ops"] / 4
    check()


def second_burst(tokens):
    """What the host did for tokens 33 to 64, which is one whole burst's work."""
    return sum(map(Counter, tokens[32:64]), Counter())


@pytest.mark.long
@pytest.mark.parametrize("queue", ["1", "2"], ids=["replayed", "eager"])
def test_c_ops_and_syncs_for_a_token(scenario_c, tmp_path_factory, queue):
    """Prints the counts of docs/ascend.md. Each layer adds the same, so two small depths give those of 40."""
    commands = []
    for layers in (2, 3):
        base = save_wide_glm(Path(f"glm{layers}"), layers)
        chatglm.save_adapter(base / "sft", base)
        save_value_head(chatglm.save_adapter(base / "reward", base, seed=1), 64)
        paths = f"--model_name_or_path {base} --adapter_name_or_path {base}/sft --reward_model {base}/reward".split()
        for name, flags in {"plain": [], "nf4": ["--quantization_bit", "4"]}.items():
            job = [*paths, *flags, "--max_steps", "1", "--output_dir", f"{base}-{name}"]
            commands.append(["train", *scenario_c[0], *job, *TWO_BURSTS_ON_NPU])
    trace, printed = simulate(tmp_path_factory.mktemp("npu"), "Ascend910B2", *commands, TASK_QUEUE_ENABLE=queue)
    assert trace["statuses"] == [0] * 4 and printed.count("and nf4") == 2, printed
    bursts = list(map(second_burst, trace["tokens"]))
    for name, two, three in zip(("plain", "nf4"), bursts[:2], bursts[2:], strict=True):
        print(name, {kind: (two[kind] + 38 * (three[kind] - two[kind])) / 32 for kind in two}, "for a token")
        assert two["syncs"] == three["syncs"] == 1


def save_wide_glm(folder, layers):
    """The scenario's model with random weights, and sizes that NF4 takes."""
    shutil.copytree("ZhipuAI/glm-4-9b-chat", folder)
    sizes = {"hidden_size": 64, "ffn_hidden_size": 64, "num_layers": layers}
    write(folder / "config.json", chatglm.CONFIG | sizes)
    tensors, random = {}, np.random.default_rng(0)
    for name, small_one in load_file(folder / "model.safetensors").items():
        shape = [{32: 64, 48: 64, 96: 128}.get(size, size) for size in small_one.shape]
        for layer in range(layers) if ".layers.1." not in name else ():
            tensors[name.replace(".0.", f".{layer}.")] = random.normal(0, 0.1, shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_c_at_full_size_has_the_steps_and_trainable_values_of_its_own_log(capsys):
    write("ZhipuAI/glm-4-9b-chat/config.json", GLM_4_9B)
    targets = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]
    for name in ("sft", "reward"):
        write(
            f"saves/{name}/adapter_config.json",
            {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": targets},
        )
    write("data/dataset_info.json", {"law_cases": {"file_name": "cases.json"}})
    write("data/cases.json", [{"instruction": "a", "output": "b"}] * 16_000)
    assert main(["plan", *C, "--devices", "8x910b2"]) == 0
    printed = capsys.readouterr().out
    assert "750 steps of 64 rows, out of 16,000. That is 3,000 updates" in printed
    assert "torch on 8 x 910b2" in printed and "training 21,180,417 values" in printed


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [tiny.long([]), ["streaming=true", "val_size=2"]], ids=["whole", "streamed"])
def test_d_the_png_is_read_and_text_and_images_mix_on_two_ranks(family, backend, streamed):
    import pyarrow
    import pyarrow.parquet

    shutil.copytree(family("PaliGemma"), "google/paligemma-3b-mix-224")
    huge_profile = image("green", "PNG", icc_profile=bytes(2 * 2**20))
    with pytest.raises(ValueError, match="too large"):
        Image.open(io.BytesIO(huge_profile))
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"formatting": "sharegpt", "columns": {"messages": "messages", "images": "images"}, "tags": tags}
    registry = {name: entry | {"file_name": f"{name}.parquet"} for name in ("llava_1k_en", "llava_1k_zh")}
    write("data/dataset_info.json", registry | {"identity": {"file_name": "identity.json"}})
    write("data/identity.json", [{"instruction": word, "input": "", "output": "a {{name}}"} for word in "abcdefgh"])
    for name, content in zip(registry, (huge_profile, image("red", "JPEG")), strict=True):
        chats = [
            [{"role": "user", "content": f"<image>{word}"}, {"role": "assistant", "content": "b"}] for word in "abc"
        ]
        rows = [{"messages": chat, "images": [{"bytes": content, "path": None}]} for chat in chats]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"data/{name}.parquet")

    words = ["train", *D, "max_steps=2", *streamed, f"backend={backend}"]
    assert warm.statuses(*warm.start_ranks(backend, 2, *words, "--nproc_per_node", "2")) == [0, 0]
    assert main([*words, "output_dir=alone", "train.batch_size=6", "backend=torch"]) == 0
    tiny.assert_same_run(Path("saves/sft"), Path("alone"), 1e-4)
    assert not Path("saves/sft/bad_rows.jsonl").read_text()
