import json
import random
import shlex
import sys

import pytest

from mlflow_bench import Case, Refusal
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.record.params import shorten_pair
from mlflow_bench.workloads.command import command
from mlflow_bench.workloads.command.config import Config
from mlflow_bench.workloads.command.reading import json_values, numbers_in
from tests.support import nvml
from tests.support.bench import ROOT
from tests.support.generation import SETTINGS, Record
from tests.support.tool_reports import SGLANG, VLLM
from tests.support.worker import make_trial, make_variant

PYTHON = shlex.quote(sys.executable)
SHORT = ("--rounds=1", "--steps=2", "--sensors=none")
LLAMA_BENCH = shlex.quote(str(ROOT / "tests/results/tools/llama-bench.jsonl"))
AIPERF = shlex.quote(str(ROOT / "tests/results/tools/aiperf.json"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """One trial in this process."""
    monkeypatch.chdir(tmp_path)
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME", "PYTHONUNBUFFERED"):
        monkeypatch.setenv(name, "1")

    def run(cmd, **params):
        config, record, settings = Config(cmd, **params), Record(), SETTINGS | {"device": "cpu"}
        command.prepare(Case((make_variant(record.emit, config, settings, tmp_path),), tmp_path, tmp_path))
        command(config, make_trial(record, settings, tmp_path))
        return record

    return run


def test_memory_and_cpu_time_are_the_kernel_s(bench):
    bench.write(
        "spike.py",
        """
        import json, os, resource, sys, time
        while time.process_time() < 0.1:
            pass
        bytes([1]) * (int(os.environ["MIB"]) << 20)
        usage = resource.getrusage(resource.RUSAGE_SELF)
        peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)
        print(json.dumps({"own_peak": peak, "own_cpu": usage.ru_utime + usage.ru_stime}), flush=True)
        os._exit(0)
        """,
    )
    outcome = bench.run(
        "command", "--reads=json", "--vary=env=MIB=100,MIB=200", *SHORT, "--", sys.executable, "spike.py"
    )
    for mib in (100, 200):
        metrics = outcome.metrics(f"env=MIB={mib}")
        assert metrics["peak_memory_mib"] == pytest.approx(metrics["own_peak"], abs=1)
        assert metrics["own_cpu"] <= metrics["cpu_s_per_step"] < 2 * metrics["own_cpu"]


def test_a_failing_command_fails_alone_and_a_tiny_one_has_no_memory(bench):
    outcome = bench.run("command", "--vary=cmd=true,sh -c 'echo no such model >&2 && exit 3'", *SHORT, code=1)
    tiny, failed = outcome.result["variants"]
    assert "exited with status 3. Its output ended with: no such model" in failed["reason"]
    assert "step_ms" in tiny["metrics"]
    assert "peak_memory_mib" not in tiny["metrics"]


@pytest.mark.skipif(sys.platform != "linux", reason="NVML is Linux's")
def test_the_card_that_it_uses_is_found_and_measured(bench):
    cards = nvml.StandIn(nvml.build(bench.folder), bench.folder / "cards")
    cards.set(0, watts=50)
    cards.set(1, watts=200)
    bench.write(
        "compute.py",
        f"""
        import os, sys, time
        sys.path.append({str(ROOT)!r})
        from tests.support.nvml import StandIn
        StandIn.from_environment().set(1, pid_0=os.getpid(), bytes_0=3 * 2**30)
        time.sleep(0.5)
        """,
    )
    options = [f"--cmd={PYTHON} compute.py", "--rounds=1", "--steps=3", "--sensors=nvml:1", "--energy_window=1"]
    variant = bench.run("command", *options, env=cards.env).variant("default")
    assert (variant["params"]["device"], variant["memory_source"]) == ("cuda", "nvml")
    assert variant["metrics"]["peak_memory_mib"] == 3072
    assert variant["metrics"]["power_w"] == pytest.approx(200, rel=0.1)


def test_a_tool_s_figures_get_a_paired_verdict(bench):
    for name, ttft_ms in (("a", 50), ("b", 25)):
        bench.write(name, json.dumps(VLLM | {"failed": 0, "mean_ttft_ms": ttft_ms, "p99_ttft_ms": 2 * ttft_ms}))
    options = ["--vary=cmd=cp a out.json,cp b out.json", "--reads=vllm", "--rounds=2", "--sensors=none"]
    outcome = bench.run("command", *options)
    for metric in ("ttft_ms", "ttft_ms_p99"):
        compared = outcome.comparison(metric)
        assert (compared["ratio"], compared["verdict"]) == (pytest.approx(0.5), "better")
    assert outcome.metrics("cmd=cp a out.json")["tokens_per_s"] == pytest.approx(200)


@pytest.mark.parametrize(
    ("labels", "short"),
    [
        (
            ["cmd=llama-bench -m q8_0.gguf -p 512 -o json", "cmd=llama-bench -m q4_0.gguf -p 512 -o json"],
            "... -m q{}_0.gguf ...",
        ),
        (
            [
                "cmd=./build/8/bin/llama-bench -p 512 -n 128 -o json",
                "cmd=./build/4/bin/llama-bench -p 512 -n 128 -o json",
            ],
            "cmd=./build/{}/bin/llama-bench ...",
        ),
        (["cmd=./run -b 8", "cmd=./run -b 4"], "cmd=./run -b {}"),
    ],
)
def test_long_commands_head_their_columns_by_what_differs(labels, short):
    assert shorten_pair(*labels) == (short.format(8), short.format(4))


def test_no_shell_is_involved(run, tmp_path):
    run("touch '$HOME' '*' '>' ~")
    assert {"$HOME", "*", ">", "~"} <= {path.name for path in tmp_path.iterdir()}


def test_numbers_in_json_are_averaged_over_the_measured_runs(run, tmp_path):
    (tmp_path / "tool.py").write_text(
        "import json, os\n"
        "open('runs', 'a').write('x')\n"
        "n = os.path.getsize('runs')\n"
        "print('[info] starting {')\n"
        "report = {'eval': {'time (s)': n}, 'tokens_per_s': 6 * n, 'step_ms': 5, 'ok': True, 'name': 'x'}\n"
        "print(json.dumps(report | ({'once': 1} if n == 2 else {}), indent=1))\n"
        "print('done')\n"
    )
    record = run(f"{PYTHON} -S tool.py", reads="json")
    assert record.values == pytest.approx({"eval_time_s": 2.5, "tokens_per_s": 14.4, "reported_step_ms": 5})
    assert "no number for once" in record.all("warning")[0]["message"]


@pytest.mark.parametrize(
    ("name", "key", "better"),
    [
        ("tokens/s", "tokens_per_s", "higher"),
        ("throughput (img / sec)", "throughput_img_per_s", "higher"),
        ("decode_tok_s", "decode_tok_per_s", "higher"),
        ("GB/s", "GB_per_s", "higher"),
        ("tokens_per_ms", "tokens_per_ms", "higher"),
        ("tokens/J", "tokens_per_j", "higher"),
        ("time_per_token_s", "time_per_token_s", "lower"),
        ("first_token_s", "first_token_s", "lower"),
        ("eval/step_s", "eval_step_s", "lower"),
        ("tokens/s (p50)", "tokens_per_s_p50", "higher"),
        ("whisper_words_s_max", "whisper_words_per_s_max", "higher"),
        ("next_token_s", "next_token_s", "lower"),
        ("per_token_s_p99", "per_token_s_p99", "lower"),
        ("train/ms_per_step", "train_ms_per_step", "neither"),
        ("s/it", "s_it", "neither"),
    ],
)
def test_a_rate_is_never_a_time(name, key, better):
    assert (numbers_in({name: 1}), Metrics()[key].better) == ({key: 1}, better)


def doubts(record):
    return [each["reason"] for each in record.all("doubt")]


@pytest.mark.parametrize("loss", ["NaN", "-nan", "Infinity", '"nan"'])
def test_a_loss_that_is_not_finite_is_a_doubt_and_another_such_number_a_warning(run, tmp_path, loss):
    (tmp_path / "out").write_text(f'{{"loss": 1}}\n{{"train": {{"loss": {loss}}}, "ratio": NaN, "rows": 2}}')
    record = run("cat out", reads="json")
    assert doubts(record) == ["the command's train_loss was NaN or infinite"]
    assert "ratio" not in record.values and any("ratio was NaN" in each["message"] for each in record.all("warning"))


@pytest.mark.parametrize(
    ("arguments", "params", "seeded", "doubted"),
    [
        ("--save-result", {}, True, False),
        ("--save-result --dataset_name=sonnet --dataset-path s.txt", {}, True, False),
        ("--save-result --seed 1", {}, False, True),
        ("--save-result --dataset-path ShareGPT.json", {}, False, True),
        ("", {}, False, True),
        ("", {"fresh_prompts": True}, False, False),
        ("-m sglang.bench_serving --dataset-name random", {"reads": "sglang"}, True, False),
        ("-m sglang.bench_serving", {"reads": "sglang"}, False, True),
        ("-m sglang.bench_serving --flush-cache", {"reads": "sglang"}, False, False),
        ("-m sglang.bench_serving --flush-cache --num-prompts 201", {"reads": "sglang"}, False, True),
    ],
)
def test_each_run_of_a_load_tool_has_fresh_prompts_or_is_in_doubt(run, tmp_path, arguments, params, seeded, doubted):
    report = SGLANG if "reads" in params else VLLM | {"failed": 0, "total_input_tokens": 80}
    (tmp_path / "tool.sh").write_text(f"echo \"$@\" >> runs; echo '{json.dumps(report)}'")
    record = run(f"sh tool.sh {arguments}", **{"reads": "vllm"} | params)
    assert (len(set((tmp_path / "runs").read_text().splitlines())), len(doubts(record))) == (
        3 if seeded else 1,
        doubted,
    )


def test_failed_requests_put_a_run_in_doubt(run):
    assert doubts(run(f"echo '{json.dumps(VLLM)}'", reads="vllm")) == ["requests failed (see error_percent)"]


def test_the_decoder_sees_each_line_of_a_log_only_a_few_times(monkeypatch):
    seen, decode = [], json.JSONDecoder.raw_decode
    monkeypatch.setattr(json.JSONDecoder, "raw_decode", lambda self, text: seen.append(len(text)) or decode(self, text))
    report = {"rows": [{"n": n} for n in range(500)]}
    log = "[INFO] step\n{'loss': 1}\n{\n[1,\n" * 500 + f"done\n{json.dumps(report, indent=1)}\n"
    assert list(json_values(log)) == [report]
    assert sum(seen) < 6 * len(log)


def test_where_tools_put_their_results(run, tmp_path):
    assert run(f"cat {LLAMA_BENCH}", reads="llama-bench").values["tpot_ms"] == pytest.approx(385.815033 / 8)
    (tmp_path / "artifacts/model").mkdir(parents=True)
    (tmp_path / "aiperf.sh").write_text(f"cp {AIPERF} artifacts/model/profile_export_aiperf.json")
    assert run("sh aiperf.sh", reads="aiperf").values["tpot_ms"] == pytest.approx(169.2497)
    (tmp_path / "tool.sh").write_text("echo '{\"a\": 1}' > out-$$.txt; echo '{\"b\": 2}'")
    assert run("sh tool.sh", reads="json", result_file="out-*.txt").values == {"a": 1}


@pytest.mark.parametrize(
    ("cmd", "params", "message"),
    [
        ("", {}, "give a command"),
        ("echo a | wc", {}, "no shell runs it"),
        ("A=1 true", {}, "set variables with env"),
        ("./absent", {}, "no program ./absent"),
        ("old.json", {}, "make it executable"),
        ("sh -c 'kill -SEGV $$'", {}, "killed by SIGSEGV"),
        ("true", {"result_file": "old.json"}, "no effect without reads"),
        ("true", {"reads": "json", "result_file": "old.json"}, "did not write it to old.json"),
        ("echo '| model | t/s |'", {"reads": "llama-bench"}, "add `-o json`"),
        (f"cat {LLAMA_BENCH} {LLAMA_BENCH}", {"reads": "llama-bench"}, "4 configurations in one run"),
        ("""echo '{"a b": 1, "a": {"b": 2}}'""", {"reads": "json"}, "both be named a_b"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals(run, tmp_path, cmd, params, message):
    (tmp_path / "old.json").write_text('{"stale": 1}')
    with pytest.raises(Refusal, match=message):
        run(cmd, **params)


def test_json_is_found_among_any_other_lines():
    choose = random.Random(0)
    for _ in range(200):
        values = [{"n": number, "inner": [{"text": '}\n{"x": 1}'}]} for number in range(choose.randrange(4))]
        lines = [json.dumps(value, indent=choose.choice([None, 2])) for value in values]
        for noise in choose.choices(["", "[12:00] ready", "{oops}", "50%|## | {", "[warn"], k=4):
            lines.insert(choose.randrange(len(lines) + 1), noise)
        assert list(json_values(choose.choice(["\n", "\r\n"]).join(lines))) == values


def test_no_run_of_vllm_s_benchmark_repeats_the_prompts_of_another(run, tmp_path):
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$@" >> calls\n')
    (tmp_path / "vllm").chmod(0o755)
    assert not run("./vllm bench serve --model m").all("doubt")
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(set(calls)) == 3 and all("--seed" in each and "e2el" in each for each in calls)
    assert run("./vllm bench serve --seed=0").all("doubt")
