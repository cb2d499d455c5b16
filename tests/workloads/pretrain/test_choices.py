"""Options, what `auto` becomes, and what is refused before any trial."""

import functools
import json
import shutil
from types import SimpleNamespace

import pytest

from mlflow_bench import Case, Refusal
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.record.events import Warned
from mlflow_bench.workloads.pretrain.config import Config
from mlflow_bench.workloads.pretrain.hardware import Hardware, choose_attention, choose_dtype
from mlflow_bench.workloads.pretrain.prepare import prepare
from tests.support.bench import ROOT
from tests.support.worker import make_variant

CPU = Hardware("cpu", "CPU", 0)
MPS = Hardware("mps", "MPS", 0)
T4 = Hardware("cuda", "Tesla T4", 0, 7)
A100 = Hardware("cuda", "NVIDIA A100-SXM4-80GB", 0, 8)
H100 = Hardware("cuda", "NVIDIA H100 80GB HBM3", 0, 9)
B200 = Hardware("cuda", "NVIDIA B200", 0, 10)
MI300X = Hardware("rocm", "AMD Instinct MI300X", 0)
MODERN = SimpleNamespace(_supports_sdpa=True, _supports_flex_attn=True, _supports_flash_attn=True)
FLASH_2, FLASH_3 = "flash_attention_2", "flash_attention_3"


def test_the_scripts_flags(tmp_path):
    flags = (
        f"--model-name Qwen/Qwen3-8B --model-path {tmp_path} --attn-implementation flash_attention_3_hopper "
        f"--batch-size 2 --sequence-length 512 --num-steps 7 --warmup-steps 5 --device-id 1 --output-dir {tmp_path}/out"
    )
    plan = plan_from_arguments(["pretrain", *flags.split()])
    [variant] = plan.cases[0].variants
    expected = {"model": "Qwen/Qwen3-8B", "attention": FLASH_3, "batch_size": 2, "seq_len": 512}
    assert (expected | {"cache_dir": f"{tmp_path}/hub"}).items() <= variant.params.items()
    assert (variant.settings.steps, variant.settings.warmup, variant.settings.device) == (7, 5, "cuda:1")
    assert plan.settings.output == f"{tmp_path}/out/"


def test_the_full_suite_has_the_scripts_sizes():
    [variant] = plan_from_arguments([str(ROOT / "projects/pretrain/full.yaml")]).cases[0].variants
    expected = {"model": "Qwen/Qwen3-4B", "seq_len": 8192, "dtype": "bfloat16"}
    assert variant.params["batch_size"] * variant.params["grad_accum"] == 8
    assert expected.items() <= variant.params.items()
    assert (variant.settings.steps, variant.settings.warmup) == (10, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device-id first", "must be a GPU's number"),
        ("--device-id 0 --device cpu", "give only one"),
        ("--dtype float16", "use autocast=float16"),
        ("--dtype bfloat16 --autocast bfloat16", "for float32 weights"),
        ("--peak-tflops 0", "above 0"),
        ("--text-column body", "has no subset, split or column"),
    ],
)
def test_bad_options(flags, message):
    with pytest.raises(Refusal, match=message):
        plan_from_arguments(["pretrain", *flags.split()])


@pytest.mark.parametrize(
    ("hardware", "installed", "dtype", "chosen"),
    [
        (H100, [FLASH_2, FLASH_3], "bfloat16", FLASH_3),
        (H100, [FLASH_2], "bfloat16", FLASH_2),
        (H100, [], "bfloat16", "sdpa"),
        (H100, [FLASH_2, FLASH_3], "float32", "sdpa"),
        (A100, [FLASH_2, FLASH_3], "float16", FLASH_2),
        (B200, [FLASH_2, FLASH_3], "bfloat16", FLASH_2),
        (MI300X, [FLASH_2], "bfloat16", FLASH_2),
        (T4, [FLASH_2], "float16", "sdpa"),
        (CPU, [FLASH_2], "bfloat16", "sdpa"),
    ],
)
def test_auto_attention(monkeypatch, hardware, installed, dtype, chosen):
    monkeypatch.setattr("mlflow_bench.workloads.pretrain.hardware.is_installed", installed.__contains__)
    assert choose_attention("auto", MODERN, hardware, dtype) == chosen
    assert choose_attention("auto", SimpleNamespace(), hardware, dtype) == "eager"


@pytest.mark.parametrize(
    ("wanted", "hardware", "dtype", "model", "reason"),
    [
        (FLASH_2, T4, "float16", MODERN, "Ampere or newer"),
        (FLASH_3, B200, "bfloat16", MODERN, "Ampere to Hopper"),
        (FLASH_2, H100, "float32", MODERN, "no float32 kernels"),
        (FLASH_3, H100, "bfloat16", MODERN, "not installed"),
        ("flex_attention", MPS, "float32", MODERN, "no backward pass"),
        ("sdpa", CPU, "float32", SimpleNamespace(), "does not support it"),
    ],
)
def test_an_attention_that_cannot_run_is_refused(monkeypatch, wanted, hardware, dtype, model, reason):
    monkeypatch.setattr("mlflow_bench.workloads.pretrain.hardware.is_installed", lambda name: name == FLASH_2)
    with pytest.raises(Refusal, match=reason):
        choose_attention(wanted, model, hardware, dtype)


def test_auto_dtype():
    assert [choose_dtype(Config(), each) for each in (CPU, MPS, T4)] == ["float32"] * 3
    assert [choose_dtype(Config(), each) for each in (A100, MI300X)] == ["bfloat16"] * 2
    assert choose_dtype(Config(tf32=True), A100) == choose_dtype(Config(autocast="bfloat16"), A100) == "float32"


def test_a_peak_is_known_only_for_the_very_card():
    assert [each.peak_tflops for each in (A100, H100, B200, MI300X)] == [312, 989, 2250, 1307]
    near = ["NVIDIA H200 NVL", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", "NVIDIA L40"]
    assert [Hardware("cuda", name, 0).peak_tflops for name in near] == [None] * 4


@functools.cache
def cpu_settings():
    plan = plan_from_arguments(["pretrain", "--device=cpu"])
    settings = plan.cases[0].variants[0].settings
    return {"steps": settings.steps, "warmup": settings.warmup, "device": "cpu", "schedule": plan.settings.schedule}


def prepared(folder, **params):
    """What the hook emits for one variant on the CPU."""
    events = []
    prepare(Case((make_variant(events.append, Config(**params), cpu_settings(), folder),), folder, folder))
    return events


def edited(llama, folder, **changes):
    copy = shutil.copytree(llama, folder / "model")
    (copy / "config.json").write_text(json.dumps(json.loads((llama / "config.json").read_text()) | changes))
    return str(copy)


@pytest.mark.parametrize(
    ("params", "changes", "message"),
    [
        ({"parallel": "fsdp"}, {}, "parallel=fsdp needs several ranks"),
        ({"attention": FLASH_2}, {}, "attention=flash_attention_2 cannot run here"),
        ({"tf32": True}, {}, "tf32 needs an NVIDIA GPU"),
        ({}, {"model_type": "vit"}, "cannot build .* as a causal language model"),
        ({}, {"quantization_config": {"quant_method": "gptq"}}, "are quantized"),
        ({}, {"intermediate_size": 10**10}, "GiB for float32 weights"),
        ({"seq_len": 2048}, {"model_type": "gpt2", "rope_parameters": None, "rope_theta": None}, "1024 positions"),
        ({"dataset": "builtin"}, {"vocab_size": 100}, "the model has only 100"),
        ({"dataset": "builtin", "batch_size": 10_000}, {}, "give a larger dataset"),
    ],
)
def test_what_cannot_run_is_refused_before_any_trial(llama, tmp_path, params, changes, message):
    with pytest.raises(Refusal, match=message):
        prepared(tmp_path, model=edited(llama, tmp_path, **changes), **params)


def test_a_model_is_refused_for_a_job_s_memory_limit(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("mlflow_bench.worker.host_memory.linux_bounds", lambda root: [2**29])
    with pytest.raises(Refusal, match=r"the CPU has 0\.5 GiB"):
        prepared(tmp_path, model=edited(llama, tmp_path, intermediate_size=10**6))


def test_remote_code_is_not_run_unless_asked_for(llama, tmp_path):
    classes = {"AutoConfig": "own.Settings", "AutoModelForCausalLM": "own.Model"}
    model = edited(llama, tmp_path, model_type="own", auto_map=classes)
    (tmp_path / "model/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    with pytest.raises(Refusal, match="add trust_remote_code=true"):
        prepared(tmp_path, model=model)
    assert not (tmp_path / "ran").exists()


def test_a_length_beyond_rotary_positions_is_a_warning(llama, tmp_path):
    events = prepared(tmp_path, model=str(llama), seq_len=2048)
    [warning] = [each.message for each in events if isinstance(each, Warned)]
    assert "beyond the 1024 positions" in warning


@pytest.mark.parametrize(("seq_len", "warned"), [(127, True), (128, False)])
def test_flex_attention_on_few_tokens_is_a_warning(llama, tmp_path, monkeypatch, seq_len, warned):
    monkeypatch.setattr("mlflow_bench.workloads.pretrain.hardware._problem", lambda *_: None)
    events = prepared(tmp_path, model=str(llama), attention="flex_attention", seq_len=seq_len)
    assert any("decoding kernel" in each.message for each in events if isinstance(each, Warned)) == warned
