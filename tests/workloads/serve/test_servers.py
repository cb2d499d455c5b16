"""Real servers on a tiny model, and the whole command."""

import importlib.util
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest

from mlflow_bench import Refusal
from mlflow_bench.report import plots, words
from mlflow_bench.results.model import Result
from mlflow_bench.store import links
from tests.support.bench import ROOT
from tests.support.gguf_models import to_gguf
from tests.support.programs import need


@pytest.mark.slow
@pytest.mark.parametrize("server", ["llama_cpp", "transformers", "mlx"])
def test_a_real_server_gives_the_tokens_that_were_asked_for_and_is_gone_afterwards(
    run, model, tmp_path, capsys, server
):
    served_model = model
    if server == "llama_cpp":
        need("llama-server", "it comes with conda-forge's or Homebrew's llama.cpp")
        served_model = to_gguf(model, tmp_path / "tiny.gguf")
    elif server == "mlx" and importlib.util.find_spec("mlx_lm") is None:
        pytest.skip("needs mlx-lm")
    before = set(psutil.Process().children(recursive=True))
    options = {"tokenizer": str(model), "prompt_tokens": "64", "device": "cpu", "threads": 1}
    served = run(server=server, model=str(served_model), new_tokens=12, **options)
    assert {row["new_tokens"] for row in served.table} == {12}
    assert all(64 < row["prompt_tokens"] < 110 and row["ttft_ms"] > 0 for row in served.table)
    assert served.values["startup_s"] > 0 and "a cache served" not in served.doubts
    assert served.merged("facts", "facts")["server_version"][0].isdigit()
    assert "The server's command:" in capsys.readouterr().out
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_serves_a_gguf_file_and_a_prompt_that_it_cuts_is_seen(run, model, tmp_path):
    options = {"server": "ollama", "model": str(to_gguf(model, tmp_path / "tiny.gguf")), "threads": 1, "steps": 1}
    options["env"] = f"HOME={tmp_path} OLLAMA_CONTEXT_LENGTH=256"
    served = run(prompt="Why?", **options)
    assert served.values["error_percent"] == 0 and "tokens that were asked" not in served.doubts
    assert "cut prompts" not in served.doubts and "cut prompts" in run(prompt="lighthouse " * 150, **options).doubts


@pytest.fixture
def stand_in(tmp_path, mock_command):
    """Makes a program that notes its arguments and variables, and then is the mock."""

    def make(name, mock_options=""):
        (path := tmp_path / name).write_text(
            f"""#!/bin/sh
            [ "$1" = --version ] && exit
            echo "$@" $(env) > {tmp_path}/started
            while [ "$1" != --port ]; do shift; done
            exec {shlex.join(mock_command)} --port "$2" {mock_options}"""
        )
        path.chmod(0o755)
        return (tmp_path / "started").read_text

    return make


def test_llama_server_keeps_prompts_only_if_they_are_shared_and_keeps_a_gpu_unless_asked(run, stand_in, tmp_path):
    started = stand_in("llama-server")
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    options = {"server": "llama_cpp", "server_bin": tmp_path, "model": str(tmp_path / "m.gguf"), "steps": 1}
    run(**options)
    assert "LLAMA_ARG_CACHE_RAM=0" in started() and "--device" not in started()
    run(**options, turns=2, device="cpu")
    assert "LLAMA_ARG_CACHE_RAM" not in started() and "--device none" in started()


def test_a_server_is_asked_for_the_name_that_it_was_given_on_a_port_from_its_variables(run, mock_command):
    command = shlex.join(["sh", "-c", f'exec {shlex.join(mock_command)} --port "$AT" "$@"', "sh"])
    options = {"server_cmd": command, "env": "AT={port}", "server_args": "--served-model-name qwen", "steps": 1}
    assert run(server="vllm", model="Qwen/Qwen3-4B", **options).values["error_percent"] == 0


def test_a_server_that_cannot_start_is_quoted(run, tmp_path):
    with pytest.raises(Refusal, match=r"exited with status 1.*no such model"):
        run(server_cmd=shlex.join([sys.executable, "-c", "exit('no such model')", "{port}"]))
    with pytest.raises(Refusal, match=r"not healthy after 0\.2 s"):
        run(server_cmd="sh -c 'sleep 60' {port}", startup_timeout=0.2)
    with pytest.raises(Refusal, match="vllm is not installed in"):
        run(server="vllm", server_bin=tmp_path)


def test_memory_is_the_server_s_and_a_variant_in_doubt_is_never_better(bench, mock_command):
    # Its launcher detaches it, and stays.
    launcher = ["sh", "-c", '("$@" &); exec sleep 600', "sh"]
    command = shlex.join([*launcher, *mock_command, "--port={port}", "--ttft-ms=150", "--ballast-mib=100"])
    vary = "--vary=server_args=,--fault=short --ttft-ms=5 --ballast-mib=0"
    outcome = bench.run("serve", f"--server-cmd={command}", vary, "--rounds=3", "--steps=1", "--sensors=none")
    slow, fast = outcome.result["variants"]
    assert slow["metrics"]["peak_memory_mib"] - fast["metrics"]["peak_memory_mib"] == pytest.approx(100, abs=5)
    assert fast["metrics"]["peak_memory_mib"] < 35  # The client alone has more.
    assert outcome.comparison("peak_memory_mib")["ci"][1] < 0.5
    assert "better" not in {each["verdict"] for each in outcome.result["comparisons"]}
    [row] = [each for each in outcome.result["ranking"] if each["name"] == fast["name"]]
    assert not row["fits"] and "in doubt" in row["reason"]


def test_a_running_server_has_no_memory_and_its_largest_load_is_found(bench, mock):
    url = mock("--slots=1", "--ttft-ms=100", "--tpot-ms=0")
    limits = ["--largest=concurrency", "--within=ttft_ms_median<=250", "--new-tokens=2", "--slo=tpot_ms<=40"]
    limits += ["--price-per-hour=3.6"]
    outcome = bench.run("serve", f"--url={url}", *limits, "--rounds=1", "--steps=1")
    assert [each["value"] for each in outcome.result["largest"]] == [2]
    [variant] = outcome.result["variants"]
    assert not {"peak_memory_mib", "peak_rss_mib", "cpu_s", "energy_j_per_token"} & variant["metrics"].keys()
    assert "name sensors" in variant["no_energy_reason"]
    assert outcome.result["rank_by"] == "goodput_per_s"
    cost = words.number(1000 / variant["metrics"]["tokens_per_s"])
    assert f"2, at {cost} per million tokens" in outcome.text
    drawn = {axes.get_xlabel(): axes.lines for axes in plots.load_curves(Result.model_validate(outcome.result)).axes}
    assert {name: lines[-1].get_xdata()[0] for name, lines in drawn.items()} == {
        "ttft_ms_median": 250,
        "mean tpot_ms": 40,
    }
    assert len(drawn["ttft_ms_median"][0].get_xdata()) == 4  # The values that were tried.


def test_at_a_fixed_rate_latency_decides_and_the_server_s_figures_explain_it(bench, mock_command):
    command = shlex.join([*mock_command, "--port={port}", "--metrics"]) + " --ttft-ms {wait}"
    load = ["--rate=20", "--requests=12", "--steps=1", "--rounds=1"]
    outcome = bench.run("serve", f"--server-cmd={command}", "--vary=wait=600,300", *load)
    assert outcome.result["rank_by"] == "latency_per_token_ms"
    assert outcome.comparison("latency_per_token_ms")["ratio"] < 1
    assert all(outcome.comparison(name)["in_summary"] for name in ("kv_cache_percent", "draft_acceptance_percent"))
    assert not outcome.comparison("tokens_per_s")["in_summary"]
    assert "kv_cache_percent" in outcome.text
    assert links.telling_series(Result.model_validate(outcome.result).variants[0]) == "latency_per_token_ms"


def test_https_works_once_its_certificate_is_trusted(bench, run, mock, tmp_path):
    certificate, key = str(tmp_path / "certificate.pem"), str(tmp_path / "key.pem")
    openssl = [need("openssl", "it makes the certificate"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    subject = ["-subj", "/CN=mock", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*openssl, *subject, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    url = mock("--tls", certificate, key)
    for model in (None, "mock"):  # Without a name, the first request asks for the list of models.
        with pytest.raises(Refusal, match=r"is not trusted.*self.signed.*SSL_CERT_FILE"):
            run(url=url, model=model)
    bench.env["SSL_CERT_FILE"] = certificate
    outcome = bench.run("serve", f"--url={url}", "--rounds=1", "--steps=1")
    assert outcome.metrics("default")["error_percent"] == 0


def test_the_full_suite_is_valid(bench):
    outcome = bench.command("run", ROOT / "projects/serve/full.yaml", "--dry-run")
    assert "concurrency=64" in outcome.text
