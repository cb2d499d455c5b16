"""The scripts' files, in their shapes but with round numbers."""

import json
import random

import pytest

from mlflow_bench import Refusal
from mlflow_bench.commands.compare import compare
from mlflow_bench.commands.importing import import_paths
from mlflow_bench.results.importers import read_result
from tests.support.results import result, variant

SPECULATOR = {
    "benchmark_version": "1.0",
    "provenance": {"git_sha": "unknown", "timestamp": "2026-01-02T03:04:05+00:00", "hostname": "box", "gpu_info": []},
    "config": {"speculator_type": "eagle3", "synthetic_data": True, "num_gpus_used": 1, "measured_steps": 2},
    "memory": {"peak_allocated_mb": 0.0, "peak_reserved_mb": 0.0},
    "timing": {"step_ms": {"mean": 200, "std": 141}, "fwd_ms": {"mean": 50}, "tokens_per_s": {"mean": 2000}},
    "per_step": [
        {"step": 0, "step_ms": 100, "fwd_ms": 40, "tokens_per_s": 3000},
        {"step": 1, "step_ms": 300, "fwd_ms": 60, "tokens_per_s": 1000},
    ],
}
LAYOUTS = {"n_params": 12, "n_elements": 99, "step_ms": 4, "step_median_ms": 5, "clip_ms": 1}
MOE = {
    "config": dict.fromkeys(
        ["hidden_size", "intermediate_size", "lora_rank", "num_layers", "torch_threads", "warmup", "iters"], 2
    ),
    "results_foreach": [
        {"experts": 8, "foreach": True}
        | {f"fragmented_{name}": 2 * value for name, value in LAYOUTS.items()}
        | {f"fused_{name}": value for name, value in LAYOUTS.items()}
    ],
    "results_no_foreach": [],
}
GENERATE = [
    {"engine": "pytorch", "tokens": 200, "time_s": 4.0, "tok_per_sec": 50.0, "output": "one"},
    {"engine": "trtllm", "tokens": 200, "time_s": 1.0, "tok_per_sec": 200.0, "output": "two"},
]
PRETRAIN = {
    **{
        "model_name": "m",
        "gpu_name": "H100",
        "attention_implementation": "sdpa",
        "batch_size": 2,
        "sequence_length": 5,
    },
    **{"num_steps": 10, "total_duration_ms": 3000, "total_tokens": 100, "total_tokens_per_second": 33.3},
    **{stage: {"duration_ms": 1000, "energy_joules": 50} for stage in ("forward", "backward", "optimizer")},
    "total_energy_joules": 150,
}


def saved(folder, data, name="r.json"):
    (folder / name).write_text(json.dumps(data))
    return folder / name


def test_speculator_throughput_is_time_weighted_and_its_zeros_are_absent(tmp_path):
    [found] = read_result(saved(tmp_path, SPECULATOR)).variants
    assert found.metrics == {
        "step_ms": 200,
        "step_ms_sd": 141,
        "forward_ms": 50,
        "tokens_per_s": 1500,
        "script/tokens_per_s": 2000,
    }
    assert found.rounds[0].steps == {"time_ms": [100, 300], "forward_ms": [40, 60]}
    assert "git_commit" not in found.provenance


def test_speculator_rank_0_is_not_taken_for_all_ranks(tmp_path):
    memory = {"per_rank": [{"rank": rank, "peak_allocated_mb": 10 + rank, "peak_reserved_mb": 20} for rank in (0, 1)]}
    later = SPECULATOR | {"benchmark_version": "1.3", "memory": memory, "config": {"num_gpus_used": 2}}
    metrics = read_result(saved(tmp_path, later)).variants[0].metrics
    assert (metrics["peak_memory_mib"], metrics["rank/0/tokens_per_s"]) == (11, 1500)
    assert "tokens_per_s" not in metrics


def test_figures_that_mean_something_else_keep_out_of_our_keys(tmp_path):
    fused = read_result(saved(tmp_path, MOE)).variants[1]
    assert fused.metrics == {
        "optimizer_ms_min": 4,
        "optimizer_ms_median": 5,
        "clip_ms_min": 1,
        "tensors": 12,
        "elements": 99,
    }
    metrics = read_result(saved(tmp_path, PRETRAIN)).variants[0].metrics
    assert (metrics["step_ms"], metrics["forward_ms"], metrics["script/energy_j_per_step"]) == (300, 100, 15)
    assert "energy_j_per_step" not in metrics


def test_compare_reads_a_script_s_file_against_ours(tmp_path):
    fields = {"case": {"experts": 8}, "case_label": "experts=8", "params": {"adamw": "foreach"}}
    ours = result(variant("fused", fields, optimizer_ms=[3, 3], optimizer_ms_min=[2, 2]))
    found = {each.metric: each for each in compare([str(saved(tmp_path, MOE)), ours]).comparisons}
    assert (found["optimizer_ms_min"].ratio, found["optimizer_ms_min"].ci) == (pytest.approx(0.5), None)
    assert found["optimizer_ms"].note == "A: fused: optimizer_ms was not measured"


def test_import_logs_each_file_once_however_it_is_saved_or_named(inside):
    own = json.loads(result(variant("a", step_ms=[1, 2])).to_json())
    paths = [
        saved(inside.folder, data, f"{n}.json") for n, data in enumerate([SPECULATOR, MOE, GENERATE, PRETRAIN, own])
    ]
    first = [delivery for _, delivery in import_paths(paths)]
    copies = [path.with_suffix(".copy") for path in paths]
    for path, copy, encoding in zip(paths, copies, ["utf-8-sig", "utf-16"] * 3, strict=False):
        copy.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding=encoding, newline="\r\n")
    again = [delivery for _, delivery in import_paths(copies)]
    assert [each.is_new for each in (*first, *again)] == [True] * 5 + [False] * 5
    assert [each.result.run_id for each in first] == [each.result.run_id for each in again]
    assert len(inside.client().search_runs(["0"])) == 5 + 7
    assert inside.runs("variant")["trtllm"].data.metrics["step_ms"] == 1000
    assert inside.series(first[0].result.variants[0].run_id, "step/time_ms") == [(0, 100), (1, 300)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2", "of another kind"),
        ('{"name": "package"}', "of another kind"),
        ('{"schema": 2, "variants": []}', "newer schema 2"),
        ('{"benchmark_version": "2.0"}', "newer benchmark_version"),
        ('{"benchmark_version": "1.0"}', "lacks 'config'"),
        ('{"schema": 1, "workload": "w", "status": "finished", "variants": [{}]}', "damaged at variants.0.name"),
        ("[]", "holds no measurement"),
    ],
)
def test_a_wrong_file_is_named_as_such(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(Refusal, match=f"r.json.*{message}"):
        read_result(tmp_path / "r.json")


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    text = json.dumps(SPECULATOR, indent=1)
    for cut in random.Random(0).sample(range(1, len(text)), 200):
        (tmp_path / "r.json").write_text(text[:cut])
        with pytest.raises(Refusal, match="is truncated"):
            read_result(tmp_path / "r.json")
