"""`tools/` has the output of llama.cpp build 9222, and part of AIPerf 0.13's. vLLM's report follows its source."""

import json
from pathlib import Path

import pytest

from mlflow_bench import Refusal
from mlflow_bench.results.importers import read_result
from tests.support.tool_reports import SGLANG, VLLM

TOOLS = Path(__file__).with_name("tools")
PROMPT, GENERATION = map(json.loads, (TOOLS / "llama-bench.jsonl").read_text().splitlines())
AIPERF = json.loads((TOOLS / "aiperf.json").read_text())


def read(tmp_path, data):
    (tmp_path / "a.json").write_text(json.dumps(data))
    return read_result(tmp_path / "a.json")


def test_llama_bench_rates_are_total_work_over_total_time(tmp_path):
    result = read_result(TOOLS / "llama-bench.jsonl")
    [variant] = result.variants
    prompt_s, generation_s = (sum(test["samples_ns"]) / 1e9 for test in (PROMPT, GENERATION))
    assert variant.metrics == pytest.approx(
        {
            "ttft_ms": 1000 * prompt_s / 2,
            "prefill_tokens_per_s": 2 * 16 / prompt_s,
            "tpot_ms": 1000 * generation_s / (2 * 8),
            "decode_tokens_per_s": 2 * 8 / generation_s,
            "tokens_per_s": 2 * 8 / generation_s,
        }
    )
    assert (variant.params["model"], variant.params["n_prompt"], variant.params["n_gen"]) == ("smol-q8_0.gguf", 16, 8)
    assert read(tmp_path, [PROMPT, GENERATION]).id == result.id


def test_llama_bench_options_are_variants_and_sizes_are_cases(tmp_path):
    tests = [PROMPT | {"n_threads": threads, "n_prompt": size} for threads in (1, 2) for size in (16, 32)]
    found = [(each.name, each.case) for each in read(tmp_path, tests).variants]
    assert found == [(f"n_threads={threads}", {"n_prompt": size}) for threads in (1, 2) for size in (16, 32)]


def test_aiperf_by_formula():
    [variant] = read_result(TOOLS / "aiperf.json").variants
    metrics = variant.metrics
    assert metrics["tpot_ms"] == pytest.approx((metrics["latency_ms"] - metrics["ttft_ms"]) / 15, rel=1e-6)
    assert metrics["tpot_ms_p99"] == AIPERF["inter_token_latency"]["p99"] != AIPERF["inter_chunk_latency"]["p99"]
    assert metrics["tokens_per_s"] == pytest.approx(96 / AIPERF["benchmark_duration"]["avg"], rel=2e-3)
    assert (metrics["error_percent"], round(metrics["cached_percent"], 1)) == (0, 25.8)
    assert variant.params["concurrency"] == 2


def test_vllm_by_formula(tmp_path):
    [variant] = read(tmp_path, VLLM).variants
    assert variant.metrics == {
        "tokens_per_s": 200,
        "requests_per_s": 2,
        "error_percent": 20,
        "ttft_ms": 50,
        "ttft_ms_median": 45,
        "ttft_ms_p99": 90,
        "tpot_ms": 10,
        "tpot_ms_p99": 12,
    }
    assert not variant.warnings and "requests failed" in variant.doubts[0]
    assert not read(tmp_path, VLLM | {"failed": 0}).variants[0].doubts
    [queued] = read(tmp_path, VLLM | {"request_rate": 8.0, "mean_tpot_ms": 0.0, "p99_tpot_ms": 0.0}).variants
    assert "after its own queue" in queued.warnings[0]
    assert "tpot_ms" not in queued.metrics


def test_a_sweep_in_one_file_has_its_loads_as_cases_and_its_metadata_as_variants(tmp_path):
    runs = [
        VLLM | {"setup": setup, "date": date, "total_input_tokens": 8 * prompt, "total_output_tokens": 8 * new}
        for setup, date, new in (("plain", "1", 214), ("routed", "2", 216), ("routed", "3", 215))
        for prompt in (127, 4100)
    ]
    variants = read(tmp_path, runs).variants
    assert [(each.name, each.case) for each in variants] == [
        (name, {"prompt_tokens": prompt})
        for name in ("setup=plain", "setup=routed", "setup=routed, repeat=2")
        for prompt in (128, 4100)
    ]
    assert {each.params["new_tokens"] for each in variants} == {210}
    assert len({each.fingerprint for each in variants}) == 4


def test_a_load_at_which_every_request_failed_stays_in_its_sweep(tmp_path):
    runs = [VLLM | {"failed": 0}, VLLM | {"max_concurrency": 512, "completed": 0, "failed": 8}]
    sound, failed = read(tmp_path, runs).variants
    assert (sound.doubts, len(failed.doubts), failed.metrics) == ([], 1, {"error_percent": 100})


def test_sglang_is_read_as_sglang(tmp_path):
    result = read(tmp_path, SGLANG)
    [variant] = result.variants
    assert (result.workload, variant.metrics["latency_ms"], variant.metrics["latency_ms_p99"]) == ("sglang", 2000, 7000)
    assert "error_percent" not in variant.metrics  # The file does not say how many were sent.
    assert variant.params == {
        **{"backend": "sglang", "model": "tiny", "tp_size": 2, "rate": 4.0, "dataset": "random"},
        **{"requests": 200, "prompt_tokens": 300, "new_tokens": 150},
    }
    assert read(tmp_path, SGLANG | {"errors": [""] * 200 + ["timeout"] * 50}).variants[0].doubts
    assert read(tmp_path, SGLANG | {"median_tpot_ms": 9}).variants[0].metrics["tpot_ms_median"] == 9


@pytest.mark.parametrize(
    "config",
    [
        {
            "models": {"items": [{"name": "tiny"}]},
            "datasets": [{"prompts": {"isl": 32, "osl": {"mean": 16}}}],
            "phases": [{"name": "warmup", "concurrency": 1}, {"name": "profiling", "concurrency": 8, "requests": 64}],
        },
        {
            "endpoint": {"model_names": ["tiny"]},
            "input": {"prompt": {"input_tokens": {"mean": 32}, "output_tokens": {"mean": 16}}},
            "loadgen": {"concurrency": 8, "request_count": 64},
        },
    ],
)
def test_older_aiperf_files_give_their_load_and_their_failures(tmp_path, config):
    report = {key: AIPERF[key] for key in ("aiperf_version", "request_latency")} | {"input_config": config}
    [variant] = read(tmp_path, report | {"request_count": {"avg": 48}, "error_summary": [{"count": 16}]}).variants
    assert variant.params == {"model": "tiny", "concurrency": 8, "requests": 64, "prompt_tokens": 32, "new_tokens": 16}
    assert variant.metrics["error_percent"] == 25 and variant.doubts


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (VLLM | {"completed": 0}, "no request of vllm bench serve succeeded"),
        ({key: VLLM[key] for key in VLLM.keys() - {"duration"}}, "lacks 'duration'"),
        (AIPERF | {"was_cancelled": True}, "stopped before it finished"),
        (AIPERF | {"request_latency": {"unit": "sec", "avg": 5}}, "in sec"),
        ([PROMPT | {"avg_ns": "fast"}], "wrong kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_reports_are_refused(tmp_path, data, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, data)


def test_import_and_compare(bench):
    bench.write("a.json", json.dumps(VLLM | {"failed": 0}))
    bench.write("b.json", json.dumps(VLLM | {"failed": 0, "mean_ttft_ms": 25.0}))
    compared = json.loads(bench.command("compare", "a.json", "b.json", "--format=json").text)
    assert [each["ratio"] for each in compared["comparisons"] if each["metric"] == "ttft_ms"] == [pytest.approx(0.5)]
    bench.command("import", TOOLS / "llama-bench.jsonl")
    [run] = bench.runs("variant").values()
    assert run.data.metrics["tpot_ms"] == pytest.approx(385.815033 / 8)
