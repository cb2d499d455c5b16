"""The workload `serve` against servers whose behaviour is known. This script starts them, on 127.0.0.1.

    python benchmarks/serve_traffic.py arrivals|memory|capacity|llama

arrivals  A trace at 200 requests a second, as a mock receives it: times, lengths and shared blocks.
memory    The largest process while a trace of a million rows is sampled, and while a window of it is replayed.
capacity  The rate that `--largest rate` finds for a mock that can serve 40 requests a second, in several runs.
llama     A conversation's cached tokens and a draft's acceptance, against llama-server's log. Give it --gguf.
"""

import argparse
import heapq
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import quantiles

from scratch import COMMAND, run, scratch
from tokenizers import Tokenizer, models, pre_tokenizers

MOCK = [sys.executable, str(Path(__file__).resolve().parents[1] / "tests/support/openai_mock.py"), "--uvloop"]
SLOTS, SERVICE_S = 8, 0.2


@contextmanager
def mock(*options: str) -> Iterator[str]:
    with subprocess.Popen([*MOCK, *options], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def write_trace(rows: int) -> Iterator[dict]:
    """Write Mooncake's format, and a tokenizer that counts words as the mock does. Two lengths tell a row apart."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    chance, at_ms = random.Random(0), 0.0
    with open("trace.jsonl", "w") as file:
        for number in range(rows):
            lengths = {"input_length": 1025 + number % 500, "output_length": 2 + number // 500 % 8}
            row = {"timestamp": round(at_ms), **lengths, "hash_ids": [0, 1 + chance.randrange(20), 100 + number]}
            print(json.dumps(row), file=file)
            at_ms += chance.expovariate(200 / 1000)
            yield row


def arrivals(options: argparse.Namespace) -> None:
    rows = list(write_trace(3000))
    with mock("--log=sent.jsonl") as url:
        variant = run("serve", f"--url={url}", "--prompt_file=trace.jsonl", "--tokenizer=.", "--replay=1", "--rounds=1")
    print(*(f"{name}={variant['metrics'].get(name, 0):.1f}" for name in ("client_cpu_percent", "client_lag_ms")))
    sent = [json.loads(line) for line in Path("sent.jsonl").read_text().splitlines()[-len(rows) :]]
    words = [each["messages"][0]["content"].split() for each in sent]
    by_lengths = {(len(own), each["max_tokens"]): (each["at_s"], own) for each, own in zip(sent, words, strict=True)}
    found = [(row, *seen) for row in rows if (seen := by_lengths.get((row["input_length"], row["output_length"])))]
    print(f"{len(found):,} of {len(rows):,} rows arrived with their lengths")
    for blocks in (1, 2, 3):
        pairs = {(tuple(row["hash_ids"][:blocks]), tuple(own[: 512 * blocks])) for row, _, own in found}
        ids, texts = (len(set(each)) for each in zip(*pairs, strict=True))
        print(f"the first {blocks} blocks: {ids} ids, {texts} texts, {len(pairs)} pairs; the three must be equal")
    # The two clocks have no common start, so the earliest request counts as on time.
    late_ms = [1000 * at_s - row["timestamp"] for row, at_s, _ in found]
    late_ms = [each - min(late_ms) for each in late_ms]
    middle, tail = (quantiles(late_ms, n=100)[at] for at in (49, 98))
    over = sum(each > 10 for each in late_ms)
    print(f"late by {middle:.1f} ms (median), {tail:.1f} (p99), {max(late_ms):.1f} at most; {over} are over 10 ms")


def memory(options: argparse.Namespace) -> None:
    sum(1 for _ in write_trace(1_000_000))
    with mock("--ttft-ms=0", "--tpot-ms=0") as url:
        for load in ([], ["--replay=4", f"--window=4000-{4000 + options.rows // 200}"]):
            command = [*COMMAND, "run", "serve", f"--url={url}", "--prompt_file=trace.jsonl", "--tokenizer=.", *load]
            start_s = time.perf_counter()
            process = subprocess.Popen([*command, "--rounds=1", "--offline"], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            took = f"{time.perf_counter() - start_s:.0f} s"
            print(f"{' '.join(load) or 'a sample'}: status {status}, {took}, {mib:.0f} MiB; target under 300")


def steady_limit(limit_s: float) -> float:
    """Find, by simulation, the highest rate at which 99% of an endless Poisson load waits at most so long."""

    def keeps(rate: float, count: int = 400_000) -> bool:
        chance, free_s, at_s, late = random.Random(0), [0.0] * SLOTS, 0.0, 0
        for _ in range(count):
            at_s += chance.expovariate(rate)
            late += free_s[0] - at_s > limit_s
            heapq.heapreplace(free_s, max(at_s, free_s[0]) + SERVICE_S)
        return late <= count / 100

    low, high = 0.0, SLOTS / SERVICE_S
    for _ in range(9):
        low, high = (middle, high) if keeps(middle := (low + high) / 2) else (low, middle)
    return low


def capacity(options: argparse.Namespace) -> None:
    def search(seed: int) -> float:
        time.sleep(3 * (seed % options.jobs))  # One start would disturb the others' first tries.
        limits = [f"--slo=ttft_ms<={options.wait_ms + 50}", "--within=slo_percent>=99", "--largest=rate"]
        with mock(f"--slots={SLOTS}", "--ttft-ms=50", "--tpot-ms=50") as url:
            command = [*COMMAND, "run", "serve", f"--url={url}", "--new_tokens=4", f"--rate={17 + seed}", *limits]
            command += [f"--seed={seed}", "--exclusive=false", "--offline", f"--output={seed}.json"]
            subprocess.run(command, capture_output=True)
        [found] = json.loads(Path(f"{seed}.json").read_text())["largest"]
        print(f"seed {seed}: {found['value']} a second; {found['limit']}", flush=True)
        return found["value"] or 0.0

    truths = {"The capacity": SLOTS / SERVICE_S, "The limit's rate": steady_limit(options.wait_ms / 1000)}
    with ThreadPoolExecutor(options.jobs) as pool:
        rates = list(pool.map(search, range(options.runs)))
    for name, truth in truths.items():
        within, above = sum(0.9 * truth <= each <= truth for each in rates), sum(each > truth for each in rates)
        print(f"{name} is {truth:.1f}. Of {len(rates)} runs, {within} are within 10% below it, and {above} above it")


def llama(options: argparse.Namespace) -> None:
    def serve(arguments: str, *more: str) -> tuple[dict, str]:
        Path("server.txt").unlink(missing_ok=True)
        server = ["--server=llama_cpp", f"--model={options.gguf}", "--threads=1", "--concurrency=1", "--rounds=1"]
        variant = run("serve", *server, f"--server_args=-np 1 --log-file {Path.cwd()}/server.txt {arguments}", *more)
        return variant, Path("server.txt").read_text()

    for arguments in ("", "--no-cache-prompt"):
        variant, log = serve(arguments, "--turns=3", "--steps=1", "--requests=3", "--warmup=2")
        rows, figures = variant["tables"]["requests"], variant["metrics"]
        logged = re.findall(r"prompt eval time = +([\d.]+) ms / +(\d+) tokens", log)[2:]
        print(arguments or "With the prefix cache:", f"{figures['cached_percent']:.0f}% cached")
        for row in rows:
            time_ms, tokens = logged[row["request"]]
            computed = row["prompt_tokens"] - row["cached_tokens"]
            ours = f"{computed} of {row['prompt_tokens']} tokens computed, TTFT {row['ttft_ms']:.0f} ms"
            print(f"  turn {row['turn']}: {ours}; the log has {tokens} tokens in {float(time_ms):.0f} ms")
    draft = f"--spec-type draft-simple --model-draft {options.draft or options.gguf} --spec-draft-p-min 0.3"
    variant, log = serve(draft, "--temperature=0", "--requests=6")
    logged = re.findall(r"\( *(\d+) accepted / +(\d+) generated\)", log)[2:]
    accepted, drafted = (sum(int(logged[row["request"]][at]) for row in variant["tables"]["requests"]) for at in (0, 1))
    ours = variant["metrics"]["draft_acceptance_percent"]
    print(f"Draft acceptance: {ours:.1f}%; the log has {accepted} of {drafted}, {100 * accepted / drafted:.1f}%")


def main() -> None:
    checks = {each.__name__: each for each in (arrivals, memory, capacity, llama)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=checks)
    parser.add_argument("--rows", type=int, default=12_000, help="memory: about so many are replayed")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=5, help="capacity: runs at once, each with its own mock")
    parser.add_argument("--wait-ms", type=int, default=1000, help="capacity: how long slo lets a request queue")
    parser.add_argument("--gguf", type=os.path.abspath)
    parser.add_argument("--draft", type=os.path.abspath, help="a smaller GGUF file with the same tokens")
    options = parser.parse_args()
    with scratch():
        checks[options.what](options)


if __name__ == "__main__":
    main()
