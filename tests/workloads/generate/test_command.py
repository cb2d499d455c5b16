"""The whole command, in real processes."""

import importlib.util
import json
import sys

import pytest

from tests.support.bench import ROOT
from tests.support.generation import STAND_IN

QUICK = ["--rounds=1", "--steps=2", "--new-tokens=6", "--sensors=none"]


@pytest.mark.skipif(importlib.util.find_spec("mlx_lm") is None, reason="needs mlx-lm")
def test_the_engines_that_can_run_are_compared(bench, model):
    outcome = bench.run("generate", f"--model={model}", "--batch-size=2", "--device=cpu", *QUICK)
    assert outcome.variant("trtllm")["status"] == "skipped"
    for name in ("transformers", "mlx"):
        metrics = outcome.metrics(name)
        assert metrics["decode_ms"] == pytest.approx(5 * metrics["tpot_ms"])
        assert metrics["decode_tokens_per_s"] == pytest.approx(2000 / metrics["tpot_ms"])
        assert metrics["tokens_per_s"] == pytest.approx(12_000 / metrics["step_ms"])
        assert metrics["prefill_tokens_per_s"] == pytest.approx(1000 * metrics["prefill_tokens"] / metrics["ttft_ms"])
        assert {"parameters", "load_s", "token_gap_ms_p99", "peak_memory_mib"} <= metrics.keys()
        assert outcome.variant(name)["params"]["dtype"] == "float32"
    assert outcome.comparison("ttft_ms", "mlx")["ratio"] > 0
    assert outcome.comparison("tpot_ms", "mlx")["ratio"] > 0


def test_a_prompt_that_is_too_long_is_refused_before_any_trial(bench, model):
    outcome = bench.run("generate", f"--model={model}", "--prompt-tokens=5000", code=2)
    assert "do not fit in the context" in outcome.text


def test_the_full_suite_with_the_scripts_flags_on_the_stand_in(bench, model):
    python = bench.write("trtllm-python", f'#!/bin/sh\nPYTHONPATH="{STAND_IN}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    log = bench.folder / "log"
    outcome = bench.run(
        ROOT / "projects" / "generate" / "full.yaml",
        *("--build", "--benchmark", "--trtllm-only", "--quantize", "int8", "--device=cuda:1"),
        *(f"--model={model}", f"--trtllm.python={python}", *QUICK),
        env={"STAND_IN_VERSION": "1.2.1", "STAND_IN_LOG": str(log), "CUDA_VISIBLE_DEVICES": "0,1"},
    )
    assert {"build_s", "load_s", "parameters", "ttft_ms", "tpot_ms"} <= outcome.metrics("trtllm").keys()
    assert outcome.variant("trtllm")["params"]["quantize"] == "int8"
    events = [json.loads(line) for line in log.read_text().splitlines()]
    assert [event["gpu"][-1] for event in events if event["event"] == "start"] == ["1", "1"]
