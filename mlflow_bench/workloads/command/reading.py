"""The numbers in what a command prints or writes, and what a load tool needs for its numbers to be true."""

from __future__ import annotations

import glob
import json
import math
import os
import re
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, harmonic_mean
from typing import IO, Any

from mlflow_bench import Refusal, Trial, read_tool_results
from mlflow_bench.workloads.command.config import Config

MAX_BYTES = 256 * 2**20
MAX_NUMBERS = 200
_HOW = {
    "json": "print one JSON object, or name the file that holds it with result_file",
    "llama-bench": "add `-o json` to the command",
    "vllm": "add --save-result to the command",
    "sglang": "name its file with --output-file",
    "aiperf": "name its profile_export_aiperf.json with result_file",
}
# Where a tool writes by itself, under the current folder or one that the command names.
_USUAL_FILES = {"vllm": ["*.json"], "sglang": ["*.jsonl"], "aiperf": ["*aiperf.json", "artifacts/*/*aiperf.json"]}
_VALUE_START = re.compile(r"^[ \t]*(?=[{\[])", re.MULTILINE)
_C_NOT_FINITE = re.compile(r"(?<=:)[ \t]*[-+]?(?:nan|inf)(?=\s*[,}])")
_STATISTIC = r"[ _(]+(?:mean|median|min|max|p\d\d)\)?"
# `tokens/s`, and `tok_s` where no other word says that it is a time.
_PER_UNIT = re.compile(rf"\s*/\s*(s(?:ec(?:ond)?)?|ms|mib|j)(?=[)\]]?({_STATISTIC})?$)", re.IGNORECASE)
_COUNT_A_SECOND = re.compile(
    r"(?!.*time_|(?:.*_)?(?:latency|duration|elapsed|first|last|next|inter|per(?=_[a-z]+_s(?:_|$)))_)"
    r"((?:.+_)?(?:tok(?:en)?s?|samples?|imgs?|images|items|rows|examples|words|chars|docs|batches|seq(?:uence)?s"
    r"|req(?:uest)?s?|queries|frames|its?|iters|steps|ops|[gt]?flops?|bytes|[kmgt]i?b|throughput|speed))_s"
    rf"({_STATISTIC})?",
    re.IGNORECASE,
)
_LOSS = re.compile(r"loss|perplexity|(^|_)ppl(_|$)", re.IGNORECASE)
# vLLM's and SGLang's datasets whose prompts are drawn anew from the seed.
_DRAWN = ("random", "sonnet", "prefix_repetition", "generated-shared-prefix")
WARM_CACHE = (
    "every run sends the same prompts, so a server answers them from its prefix cache; give the tool itself as cmd, "
    "with a random dataset and no seed, or set fresh_prompts=true if no run can meet that cache"
)
# What the harness measures itself keeps its name.
_MEASURED = re.compile(r"(step|time)_ms.*|peak_(memory|rss)_mib|cpu_s.*|energy_j_.*|power_w|warmup_s|nan_count")


class LoadTool:
    """vLLM's and SGLang's tools send the same prompts in every run, unless each run gets a seed of its own.

    Attributes:
        options: Each of the command's options, with the word after it.
        sends_prompts: The command is such a tool, or has left the result of one.
        repeats_prompts: Nothing says that each of its runs has new prompts.
    """

    def __init__(self, config: Config) -> None:
        words = config.words()
        parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
        options = {name.replace("_", "-"): value for name, value in pairwise([*parts, ""]) if name.startswith("--")}
        is_sglang = any(word.endswith("bench_serving") for word in words)
        self._is_vllm = ("bench", "serve") in pairwise(words) and any("vllm" in word for word in words)
        self.options = options
        self.sends_prompts = is_sglang or self._is_vllm or (config.reads == "vllm" and "--save-result" in options)
        dataset = options.get("--dataset-name", "sharegpt" if is_sglang or "--dataset-path" in options else "random")
        is_fresh = config.fresh_prompts or "--flush-cache" in options
        self._takes_seed = self.sends_prompts and dataset.startswith(_DRAWN) and not (is_fresh or "--seed" in options)
        # AIPerf draws a seed by itself.
        has_new_seed = "--random-seed" not in options if config.reads == "aiperf" else self._takes_seed
        self.repeats_prompts = not (is_fresh or has_new_seed)

    def added_arguments(self) -> list[str]:
        """The seed is one that no other run, variant or benchmark has used on the server."""
        added = ["--seed", str(secrets.randbits(31))] if self._takes_seed else []
        if self._is_vllm and "--percentile-metrics" not in self.options:
            added += ["--percentile-metrics", "ttft,tpot,itl,e2el"]
        return added


class Reader:
    """Keeps the numbers of each measured run, for one figure a round."""

    def __init__(self, config: Config, trial: Trial, tool: LoadTool) -> None:
        self._config = config
        self._trial = trial
        self._before: dict[str, tuple[int, ...]] = {}
        self._runs: list[dict[str, float]] = []
        self._doubts: dict[str, None] = {}
        self._tool = tool

    def before_run(self) -> None:
        """A file counts only if this run writes it: the one that is there may be another variant's."""
        self._before = self._files()

    def read(self, stdout: IO[bytes], *, keep: bool) -> None:
        config = self._config
        sources = [Path(path) for path, state in self._files().items() if state != self._before.get(path)]
        found = [numbers for path in sources if (numbers := self._read_file(path))]
        if len(found) > 1:
            raise Refusal(
                f"the command wrote several results ({', '.join(map(str, sources))}); name one with result_file"
            )
        numbers = found[0] if found else None if config.result_file else self._numbers(stdout, "its output")
        if not numbers:
            where = f"did not write it to {config.result_file}" if config.result_file else "printed and wrote none"
            raise Refusal(f"reads={config.reads} needs a result, and the command {where}; {_HOW[config.reads]}")
        if keep:
            self._runs.append(numbers)
        elif not self._runs:
            self._doubts.clear()  # Those of the warm-up.

    def record(self) -> None:
        names = dict.fromkeys(name for run in self._runs for name in run)
        not_finite = [name for name in names if not all(math.isfinite(run.get(name, 0)) for run in self._runs)]
        for name in not_finite:
            said = f"the command's {name} was NaN or infinite"
            self._trial.warn(f"{said}, so it is absent")
            if _LOSS.search(name):
                self._trial.doubt(said)
        for reason in self._doubts:
            self._trial.doubt(reason)
        if partial := [name for name in names if not all(name in run for run in self._runs)]:
            self._trial.warn(f"some runs of the command gave no number for {', '.join(partial[:5])}, so it is absent")
        whole = [name for name in names if name not in partial + not_finite]
        self._trial.record_external({name: _mean(name, [run[name] for run in self._runs]) for name in whole})

    def _files(self) -> dict[str, tuple[int, ...]]:
        config = self._config
        if config.result_file:
            patterns = [os.path.expanduser(config.result_file), glob.escape(config.result_file)]
        else:
            words = {part for word in config.words()[1:] for part in (word, *re.split(r"[\s=>]+", word)) if part}
            folders = [glob.escape(each) for each in (".", *words) if os.path.isdir(each)]
            patterns = [glob.escape(word) for word in words if word.endswith((".json", ".jsonl"))]
            patterns += [f"{folder}/{name}" for folder in folders for name in _USUAL_FILES.get(config.reads, ())]
        states: dict[str, tuple[int, ...]] = {}
        for path in {os.path.realpath(path) for pattern in patterns for path in glob.glob(pattern, recursive=True)}:
            if os.path.isfile(path):
                state = os.stat(path)
                states[path] = (state.st_ino, state.st_size, state.st_ctime_ns)
        return states

    def _read_file(self, path: Path) -> dict[str, float] | None:
        with path.open("rb") as file:
            return self._numbers(file, str(path))

    def _numbers(self, file: IO[bytes], name: str) -> dict[str, float] | None:
        if file.seek(0, os.SEEK_END) > MAX_BYTES:
            raise Refusal(f"{name} is over {MAX_BYTES >> 20} MiB; write the result to a file of its own")
        file.seek(0)
        data = file.read()
        values = list(json_values(data.decode(json.detect_encoding(data), errors="replace")))
        if self._config.reads == "json":
            objects = (numbers_in(value) for value in reversed(values) if isinstance(value, dict))
            return next(filter(None, objects), None)
        try:
            results = read_tool_results(values)
        except KeyError as error:
            raise Refusal(f"{name} lacks {error}, which {self._config.reads} should have written") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise Refusal(f"cannot use {name}: {error}") from None
        if not results:
            return None
        last = results[-1]
        if last.tool != self._config.reads:
            raise Refusal(f"{name} is a result of {last.tool}; set reads={last.tool}")
        # vLLM and SGLang append to their file, so its last result is this run's.
        if last.tool not in ("vllm", "sglang") and len(results) > 1:
            raise Refusal(
                f"{last.tool} measured {len(results)} configurations in one run; give it one value for each option, "
                "and compare them with --vary cmd=..."
            )
        if not self._runs:
            self._trial.describe(**{f"tool_{name}": value for name, value in last.facts.items()})
            for warning in last.warnings:
                self._trial.warn(warning)
        self._doubts |= dict.fromkeys(last.doubts)
        asked = self._tool.options.get("--num-prompts", "")
        if last.tool == "sglang" and asked.isdigit() and last.load["requests"] < int(asked):
            self._doubts["requests failed: bench_serving completed fewer than --num-prompts"] = None
        self._tool.sends_prompts |= "prompt_tokens" in last.load
        # The extremes and the spread of several runs are not the means of their own.
        return {key: value for key, value in last.metrics.items() if not key.endswith(("_min", "_max", "_sd"))}


def json_values(text: str) -> Iterator[Any]:
    """Find the objects and arrays that begin a line. A program's other lines are passed over."""
    text = _C_NOT_FINITE.sub(" NaN", text)
    decoder, position = json.JSONDecoder(), 0
    while found := _VALUE_START.search(text, position):
        # An error takes time in proportion to the text before it, so the decoder sees only whole lines from here on.
        start, size = found.end(), 1
        while True:
            end = text.find("\n", start + size) + 1 or len(text)
            try:
                value, length = decoder.raw_decode(text[start:end])
            except json.JSONDecodeError as error:
                if error.pos == end - start and end < len(text):
                    size = 2 * (end - start)
                    continue
                position = max(start + 1, text.rfind("\n", start, start + error.pos))
            except (ValueError, RecursionError):
                position = end
            else:
                position = start + length
                yield value
            break


def numbers_in(report: Mapping[str, Any]) -> dict[str, float]:
    """`{"eval": {"time (s)": 1}}` gives `eval_time_s`, and `tokens/s` gives `tokens_per_s`."""
    found: dict[str, float] = {}
    for path, value in _leaves(report, ""):
        name = _PER_UNIT.sub(lambda unit: f"_per_{'s' if unit[1][0] in 'sS' else unit[1].lower()}", path)
        name = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        name = rate.expand(r"\1_per_s\2") if (rate := _COUNT_A_SECOND.fullmatch(name)) else name
        name = f"reported_{name}" if _MEASURED.fullmatch(name.lower()) or not name[:1].isalpha() else name
        if name in found:
            raise Refusal(f"two numbers in the command's JSON would both be named {name}; rename one")
        found[name] = value
    if len(found) > MAX_NUMBERS:
        raise Refusal(f"the command's JSON has {len(found):,} numbers, and the limit is {MAX_NUMBERS}; print fewer")
    return found


def _leaves(value: Any, path: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _leaves(each, f"{path}_{name}")
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path, float(value) if abs(value) <= sys.float_info.max else math.nan
    elif isinstance(value, str) and value.lower().lstrip("+-") in ("nan", "inf", "infinity") and _LOSS.search(path):
        yield path, math.nan


def _mean(name: str, values: Sequence[float]) -> float:
    """Each run does the same work, so total work over total time is the harmonic mean of their rates."""
    return harmonic_mean(values) if name.endswith(("_per_s", "_per_ms")) and min(values) > 0 else fmean(values)
