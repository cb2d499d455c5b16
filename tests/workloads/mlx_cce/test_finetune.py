"""The real command, on tiny checkpoints."""

import math
import sys

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx

from tests.support.mlx_models import ARCHITECTURES, HAS_GPU, ON_A_GPU, save_mlx_model

VOCAB_SIZE = 32_768


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_mlx_model(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE, dtype=mx.bfloat16)


@pytest.fixture(scope="module")
def run(shared_bench, model):
    flags = "--rounds=1 --batch_size=4 --seq_len=128 --lr=1e-3 --device=cpu --variants=baseline,cce"
    return shared_bench.run("mlx_cce", f"--model={model}", *flags.split())


def test_the_variants_compute_the_same_loss(run):
    baseline, cce = run.metrics("baseline"), run.metrics("cce")
    assert cce["final_loss"] == pytest.approx(baseline["final_loss"], rel=1e-5)
    assert baseline["final_loss"] == pytest.approx(math.log(VOCAB_SIZE), rel=0.2)
    assert baseline["nan_count"] == cce["nan_count"] == 0


def test_only_the_baseline_holds_the_logits(run):
    logits_mib = 4 * 128 * VOCAB_SIZE * 4 / 2**20
    assert run.metrics("baseline")["peak_memory_mib"] > 2 * logits_mib
    assert run.metrics("cce")["peak_memory_mib"] < logits_mib


def test_what_took_effect_is_logged(run):
    params, metrics = run.variant("cce")["params"], run.metrics("cce")
    expected = {
        "dtype": "float32",
        "quantization": "none",
        "head": "tied, frozen",
        "lora_layers": 2,
        "chunk_size": 2048,
    }
    assert {name: str(params[name]) for name in expected} == {name: str(value) for name, value in expected.items()}
    assert ("OpenBLAS" if sys.platform == "linux" else "Accelerate") in params["mlx_blas"]
    assert metrics["trainable_parameters"] == 2 * 8 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128))
    assert metrics["tokens_per_s"] == pytest.approx(4 * 128 / metrics["step_ms"] * 1000)
    assert metrics["samples_per_s"] == pytest.approx(4 / metrics["step_ms"] * 1000)


def test_the_step_is_compiled_once(run):
    assert run.metrics("baseline")["compile_s"] > 0
    assert "was compiled" not in run.text


def test_too_little_data_is_refused_before_any_trial(bench, model):
    outcome = bench.run("mlx_cce", f"--model={model}", f"--dataset={bench.write('a.txt', 'Too short.')}", code=2)
    assert "give a larger dataset" in outcome.text
    assert "round 1" not in outcome.text


def test_a_compile_that_would_be_timed_is_refused(bench, model):
    assert "use warmup=1" in bench.run("mlx_cce", f"--model={model}", "--warmup=0", code=2).text


@pytest.mark.skipif(sys.platform != "linux", reason="macOS has a compiler outside PATH")
def test_without_a_compiler_compile_is_refused(bench, model):
    outcome = bench.run("mlx_cce", f"--model={model}", "--device=cpu", env={"PATH": str(bench.folder)}, code=2)
    assert "install g++" in outcome.text


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=ON_A_GPU)])
@pytest.mark.parametrize(
    ("architecture", "bits", "dtype", "lora"),
    [
        ("qwen3", 4, "bfloat16", True),
        ("llama", None, "bfloat16", False),
        ("qwen2", 8, "float16", True),
        ("phi3", 4, "float16", True),
        ("mistral", 4, "bfloat16", True),
    ],
)
def test_each_architecture_of_the_full_suite_trains_as_it_is_stored(bench, architecture, bits, dtype, lora, device):
    settings = ARCHITECTURES[architecture] | {"num_hidden_layers": 1}
    model = save_mlx_model(bench.folder / "model", bits=bits, dtype=getattr(mx, dtype), **settings)
    # On the CPU each architecture's kernels cost a minute of g++, so only the first is compiled there.
    compile = device == "gpu" or architecture == "qwen3"
    flags = f"--dtype=checkpoint --lora={lora} --compile={compile} --device={device} --seq_len=16 --lr=1e-2 --rounds=1"
    run = bench.run("mlx_cce", f"--model={model}", "--variants=baseline,cce", *flags.split())
    params = run.variant("cce")["params"]
    assert (params["dtype"], params["quantization"]) == (dtype, f"{bits}-bit" if bits else "none")
    assert ("mlx_tf32" in run.variant("cce")["provenance"]) == (device == "gpu")
    assert [each["agree"] for each in run.result["agreements"]] == [True]
    assert run.metrics("cce")["nan_count"] == 0
    assert "was compiled" not in run.text
    assert ("mlx_queue" in params) == (device == "gpu" and mx.cuda.is_available())
    assert ("block_size" in params) == (device == "gpu")


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="MLX finds no GPU")
@pytest.mark.parametrize(("bits", "lora"), [(4, True), (None, False)])
def test_on_a_gpu_the_checkpoint_is_kept_as_it_is(bench, bits, lora):
    model = save_mlx_model(bench.folder / "model", bits=bits, vocab_size=VOCAB_SIZE, dtype=mx.bfloat16)
    run = bench.run("mlx_cce", f"--model={model}", f"--lora={lora}", "--rounds=1", "--chunk_size=256", "--device=gpu")
    assert run.variant("cce")["params"]["dtype"] == "bfloat16"
    assert run.metrics("cce")["final_loss"] == pytest.approx(run.metrics("baseline")["final_loss"], rel=2e-2)
    assert run.metrics("cce")["peak_memory_mib"] < run.metrics("baseline")["peak_memory_mib"]


def test_random_weights_are_the_same_for_both_variants_and_need_no_weight_file(bench):
    model = save_mlx_model(bench.folder / "model", bits=4, num_hidden_layers=1)
    (model / "model.safetensors").unlink()
    run = bench.run("mlx_cce", f"--model={model}", "--weights=random", "--compile=false", "--seq_len=16", "--rounds=1")
    assert run.variant("cce")["params"]["quantization"] == "4-bit"
    assert run.metrics("cce")["final_loss"] == pytest.approx(run.metrics("baseline")["final_loss"], rel=1e-4)
