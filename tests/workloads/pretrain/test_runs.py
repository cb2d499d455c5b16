"""The real command, on a tiny real model."""

import sys

import pytest

from tests.support import nvml

STAGES = ("forward", "backward", "optimizer")
SMALL = ("--seq_len=16", "--steps=3", "--warmup=1", "--rounds=1", "--device=cpu", "--threads=1")
# Two layers of 36,992, the shared embedding, and the last norm.
PARAMETERS = 2 * 36_992 + 512 * 64 + 64


@pytest.fixture(scope="module")
def ranks(shared_bench, llama):
    """The same 8 rows of text a step, divided in three ways. A stand-in card makes the energy loops run too."""
    suite = shared_bench.write(
        "ranks.yaml",
        """
        workload: pretrain
        dataset: builtin
        learning_rate: 0.01
        peak_tflops: 0.5
        variants:
          one: {batch_size: 8}
          ddp: {batch_size: 2, grad_accum: 2, nproc: 2}
          fsdp: {batch_size: 2, grad_accum: 2, nproc: 2, parallel: fsdp, gradient_checkpointing: true}
        """,
    )
    if sys.platform != "linux":
        pytest.skip("the stand-in card needs Linux")
    card = nvml.StandIn(nvml.build(shared_bench.folder), shared_bench.folder / "cards")
    card.set(0, watts=200, energy_error=nvml.NOT_SUPPORTED, average_error=nvml.NOT_SUPPORTED)
    return shared_bench.run(suite, f"--model={llama}", *SMALL, "--sensors=nvml:0", "--energy_window=1", env=card.env)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_two_ranks_have_the_loss_of_one(ranks, name):
    assert ranks.variant(name)["params"]["parallel"] == name
    one, two = (ranks.variant(each)["rounds"][0]["steps"]["loss"] for each in ("one", name))
    assert len(set(one)) == 3
    assert two == pytest.approx(one, rel=1e-5)


@pytest.mark.parametrize("flags", [("--parallel=fsdp",), ("--parallel=ddp", "--lora")], ids=" ".join)
def test_the_chunked_loss_over_two_ranks_is_the_stock_one(bench, llama, flags):
    training = ("--nproc=2", "--lr=0.01", "--chunk_size=5", "--sensors=none")
    outcome = bench.run("pretrain", f"--model={llama}", *SMALL, *training, *flags, "--vary=loss=stock,chunked")
    stock, chunked = outcome.result["variants"]
    assert chunked["rounds"][0]["steps"]["loss"] == pytest.approx(stock["rounds"][0]["steps"]["loss"], rel=1e-5)
    assert (chunked["metrics"]["trainable_parameters"] < PARAMETERS) == ("--lora" in flags)


@pytest.mark.parametrize("name", ["one", "ddp", "fsdp"])
def test_work_is_counted_over_all_ranks(ranks, name):
    metrics, devices = ranks.metrics(name), 1 if name == "one" else 2
    assert metrics["parameters"] == metrics["trainable_parameters"] == PARAMETERS
    assert metrics["tokens_per_s"] * metrics["step_ms"] / 1000 == pytest.approx(128, rel=1e-3)
    assert metrics["samples_per_s"] == pytest.approx(metrics["tokens_per_s"] / 16)
    assert metrics["padding_percent"] == 0
    flops = 128 * (6 * PARAMETERS + 12 * 2 * 4 * 16 * 16)
    assert metrics["mfu"] == pytest.approx(flops / (metrics["step_ms"] / 1000) / (devices * 0.5e12), rel=1e-3)
    for stage in STAGES:
        assert metrics[f"{stage}_tokens_per_s"] * metrics[f"{stage}_ms"] / 1000 == pytest.approx(128, rel=1e-3)
        assert 0 < metrics[f"{stage}_peak_memory_mib"] <= metrics["peak_memory_mib"]


@pytest.mark.parametrize("name", ["one", "ddp", "fsdp"])
def test_the_energy_loops_run_and_a_shared_card_counts_once(ranks, name):
    metrics = ranks.metrics(name)
    # Backward is a difference of two loops' times, which a busy host can make negative.
    for prefix in ("", "forward_", "optimizer_"):
        assert metrics[f"{prefix}power_w"] == pytest.approx(200)
    assert metrics["energy_j_per_token"] == pytest.approx(metrics["energy_j_per_step"] / 128)


def test_what_auto_became_is_logged(ranks):
    expected = {"attention": "sdpa", "dtype": "float32", "parallel": "none", "adamw": "fused"}
    assert expected.items() <= ranks.variant("one")["params"].items()


def test_compile_time_is_apart_and_a_late_compile_is_a_warning(bench, llama):
    """The real torch.compile, less its code generator, which takes a minute on a CPU."""
    file = bench.write(
        "late.py",
        """
        import dataclasses, functools
        from mlflow_bench import Trial
        from mlflow_bench.workloads.pretrain import pretrain as original
        from mlflow_bench.workloads.pretrain.config import Config

        def function(config: Config, trial: Trial):
            import torch

            torch.compile = functools.partial(torch.compile, backend="eager")
            begin_step = trial.begin_step

            def forgetful():
                step = begin_step()
                if step.index == 2:
                    torch.compiler.reset()
                return step

            trial.begin_step = forgetful
            original(config, trial)

        late = dataclasses.replace(original, function=function)
        """,
    )
    flags = ("--compile", "--stages=false", "--weights=random", "--sensors=none")
    outcome = bench.run(f"{file}:late", f"--model={llama}", *SMALL, *flags)
    metrics = outcome.metrics("default")
    assert metrics["compile_s"] > 0
    assert "torch compiled during a measured step" in outcome.text
    assert not [key for key in metrics if key.startswith((*STAGES, "mfu"))]


def test_fsdp_with_one_rank_is_refused(bench, llama):
    assert "needs several ranks" in bench.run("pretrain", f"--model={llama}", "--parallel=fsdp", code=2).text


def test_a_steady_run_has_no_compile_warning(ranks):
    assert "torch compiled" not in ranks.text
