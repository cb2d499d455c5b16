"""The workload `serve` against AIPerf, in turn, on servers that this script starts on 127.0.0.1.

    python -m venv aiperf && aiperf/bin/pip install aiperf==0.13.0
    python benchmarks/serve_peer.py aiperf/bin/aiperf agree|trace|capacity|streams [--rounds 4]

agree     TTFT, TPOT and throughput on one llama-server with SmolLM2-135M. llama-server must be on PATH.
trace     The figures of one Mooncake trace, replayed at its times against a mock whose few slots make a queue.
capacity  Chunks a second from a mock that never waits, and the time from the command's start to its first request.
streams   TTFT and TPOT of 256 streams from a mock whose timing is known.

It needs Linux and two cores: the server has one, and all of a client's processes share the other.
"""

import argparse
import json
import os
import random
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from huggingface_hub import snapshot_download
from scratch import COMMAND, ratio, scratch

from mlflow_bench import read_tool_results

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOCK = [sys.executable, str(ROOT / "tests/support/openai_mock.py"), "--log=requests.jsonl", "--uvloop"]
SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
TTFT_MS, TPOT_MS = 200, 25
SERVERS_OWN = ("server_prefill_ms", "server_prefill_tokens", "server_token_ms")
Figures = dict[str, float]


@dataclass(frozen=True)
class Load:
    concurrency: int
    requests: int
    new_tokens: int
    # Without one, the first requests start together, and on a mock they stay in step.
    ramp_s: float = 0
    trace: str | None = None


@contextmanager
def server(*command: str) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    with open("server.txt", "a") as log:
        pinned = ["taskset", "-c", str(SERVER_CORE), *command, "--port", port]
        process = subprocess.Popen(pinned, stdout=log, stderr=log)
    try:
        while process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.1)
        else:
            sys.exit(f"{command[0]} did not start")
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def client(command: list[str], env: dict[str, str]) -> Figures:
    """Runs it, and gives the time until a mock got its first request."""
    log, figures = Path("requests.jsonl"), {}
    log.unlink(missing_ok=True)
    start_s = time.perf_counter()
    with open("output.txt", "w") as output:
        pinned = ["taskset", "-c", str(CLIENT_CORE), *command]
        process = subprocess.Popen(pinned, env=env, stdout=output, stderr=output)
        while process.poll() is None and not log.exists():
            time.sleep(0.02)
        if log.exists():
            figures["first_request_s"] = time.perf_counter() - start_s
        if process.wait():
            sys.exit(Path("output.txt").read_text())
    return figures


def ours(url: str, tokenizer: str, load: Load) -> Figures:
    options = [f"--url={url}", f"--tokenizer={tokenizer}", "--rounds=1", "--steps=3"]
    if load.trace:
        options += [f"--prompt_file={load.trace}", "--replay=1"]
    else:
        options += ["--prompt_tokens=64", f"--new_tokens={load.new_tokens}"]
        options += [f"--concurrency={load.concurrency}", f"--requests={load.requests}"]
    options += ["--temperature=0", "--top_p=1", "--top_k=0"]
    figures = client([*COMMAND, "run", "serve", "--output=r.json", *options], dict(os.environ))
    return json.loads(Path("r.json").read_text())["variants"][0]["metrics"] | figures


def aiperf(program: str, url: str, tokenizer: str, load: Load, seed: int) -> Figures:
    # Its workers for a trace find a tokenizer only in a hub's cache, so it gets one that holds this folder.
    if not (cached := Path("hub/models--local--tokenizer").absolute()).exists():
        for name in ("refs", "snapshots"):
            (cached / name).mkdir(parents=True)
        (cached / "refs/main").write_text("0" * 40)
        (cached / "snapshots" / ("0" * 40)).symlink_to(tokenizer)
    offline = {"HF_HUB_CACHE": str(cached.parent), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    options = [f"--url={url}", "--model=any", "--tokenizer=local/tokenizer", "--endpoint-type=chat", "--streaming"]
    options += ["--use-server-token-count", f"--random-seed={seed}"]
    if load.trace:
        options += [f"--input-file={load.trace}", "--custom-dataset-type=mooncake_trace", "--fixed-schedule"]
    else:
        options += ["--isl=64", f"--osl={load.new_tokens}", "--warmup-request-count=2"]
        options += [f"--concurrency={load.concurrency}", f"--request-count={load.requests}"]
    options += [f"--concurrency-ramp-duration={load.ramp_s}"] if load.ramp_s else []
    options += ["--extra-inputs", "ignore_eos:true", "temperature:0", "--artifact-dir=aiperf", "--ui=none"]
    # On one core, more processes would only slow its start. It is to reach no other port than the server's.
    options += ["--workers-max=1", "--record-processors=1", "--no-gpu-telemetry", "--no-server-metrics"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    figures = client([program, "profile", *options], env | offline)
    [result] = read_tool_results([json.loads(Path("aiperf/profile_export_aiperf.json").read_text())])
    return result.metrics | figures


def servers_own(count: int) -> Figures:
    """What llama-server logged for its last requests. It tells a client's error from a difference in the work."""
    pattern = r"prompt eval time = +([\d.]+) ms / +(\d+) tokens.*\n.* eval time = .*\( *([\d.]+) ms per token"
    logged = re.findall(pattern, Path("server.txt").read_text())[-count:]
    return {name: fmean(float(each[at]) for each in logged) for at, name in enumerate(SERVERS_OWN) if logged}


def compare(options: argparse.Namespace, url: str, tokenizer: str, load: Load, names: list[str]) -> None:
    rounds: dict[str, list[Figures]] = {"ours": [], "AIPerf": []}
    for round in range(options.rounds):
        for tool in list(rounds)[:: -1 if round % 2 else 1]:
            own = ours(url, tokenizer, load) if tool == "ours" else aiperf(options.aiperf, url, tokenizer, load, round)
            own |= servers_own(load.requests)
            if "server_prefill_ms" in own:
                own["ttft_over_servers"] = own["ttft_ms"] / own["server_prefill_ms"]
                # The server divides by all tokens, the first included.
                gap_ms = own["server_token_ms"] * load.new_tokens / (load.new_tokens - 1)
                own["tpot_over_servers"] = own["tpot_ms"] / gap_ms
            rounds[tool].append(own)
            shown = [name for name in (*names, "client_cpu_percent", "doubt_count") if name in own]
            print(f"{tool:7}", *(f"{name}={own[name]:,.2f}" for name in shown), flush=True)
    for name in names:
        mine, theirs = ([each[name] for each in own] for own in rounds.values())
        over = ratio(theirs, mine) if options.rounds > 2 else f"{fmean(mine) / fmean(theirs):.3f}"
        print(f"{name}: ours {fmean(mine):,.3f}, AIPerf {fmean(theirs):,.3f}; ours over AIPerf's {over}")


def write_trace(rows: int) -> str:
    """10 requests a second, in sessions that share their first blocks."""
    chance, at_ms = random.Random(0), 0.0
    with open("trace.jsonl", "w") as file:
        for number in range(rows):
            lengths = {"input_length": chance.randint(1025, 1536), "output_length": chance.randint(8, 24)}
            blocks = [0, 1 + chance.randrange(10), 100 + number]
            print(json.dumps({"timestamp": round(at_ms), **lengths, "hash_ids": blocks}), file=file)
            at_ms += chance.expovariate(10 / 1000)
    return file.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("aiperf", type=os.path.abspath)
    parser.add_argument("what", choices=["agree", "trace", "capacity", "streams"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--model", type=os.path.abspath, help=f"a folder with {MODEL}, in place of a download")
    options = parser.parse_args()
    folder = options.model or snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with scratch():
        if options.what == "agree":
            sys.path.append(str(ROOT))
            from tests.support.gguf_models import to_gguf

            gguf = str(to_gguf(folder, "model.gguf"))
            # AIPerf sends the prompts of its warm-up again, and would get them from the cache.
            flags = ["-t", "1", "-np", "1", "-c", "1024", "--offline", "--no-cache-prompt"]
            with server("llama-server", "-m", gguf, *flags) as url:
                names = ["ttft_ms", "tpot_ms", "tokens_per_s", *SERVERS_OWN, "ttft_over_servers", "tpot_over_servers"]
                compare(options, url, folder, Load(1, 6, 16), names)
        elif options.what == "trace":
            with server(*MOCK, f"--ttft-ms={TTFT_MS}", f"--tpot-ms={TPOT_MS}", "--slots=8") as url:
                names = ["ttft_ms", "ttft_ms_p99", "tpot_ms", "latency_ms", "requests_per_s", "tokens_per_s"]
                compare(options, url, folder, Load(0, 200, 0, trace=write_trace(200)), names)
        elif options.what == "capacity":
            with server(*MOCK, "--ttft-ms=0", "--tpot-ms=0") as url:  # A chunk has one token.
                compare(options, url, folder, Load(16, 480, 512), ["tokens_per_s", "first_request_s"])
        else:
            print(f"The mock's TTFT is {TTFT_MS} ms, and its TPOT {TPOT_MS} ms. Target: TTFT off by under 5 ms.")
            with server(*MOCK, f"--ttft-ms={TTFT_MS}", f"--tpot-ms={TPOT_MS}") as url:
                load = Load(256, 768, 64, ramp_s=(TTFT_MS + 63 * TPOT_MS) / 1000)
                compare(options, url, folder, load, ["ttft_ms", "ttft_ms_p99", "tpot_ms"])


if __name__ == "__main__":
    main()
