"""How often a verdict is wrong on this machine, with real processes. Run it while nothing else runs.

python benchmarks/calibration.py verdicts [--comparisons 100] [--more 3 10] [--spawn] [--torch]
python benchmarks/calibration.py tails [--comparisons 10] [--spawn]
python benchmarks/calibration.py schedules [--comparisons 30] [--spawn] [--torch]
python benchmarks/calibration.py looks [--comparisons 100] [--more 10] [--rounds auto] [--spawn] [--torch]
"""

import argparse
import contextlib
import io
import math
from collections import Counter
from pathlib import Path
from statistics import fmean, median
from types import ModuleType

import spin
import spin_torch
from scratch import scratch

import mlflow_bench
from mlflow_bench.analysis.gate import check_gate
from mlflow_bench.record.settings import Settings
from mlflow_bench.results.model import Comparison

# Comparisons are run as the cases of one benchmark, so that they share the seconds of planning and importing.
TOGETHER = 10
ByMetric = dict[str, Comparison]


def benchmark(loop: ModuleType, change: str, **settings: object) -> mlflow_bench.BenchmarkResult:
    """`change` is what the candidate sets."""
    suite = Path("suite.yaml")
    suite.write_text(f"workload: {loop.__file__}\nvariants: {{a: , b: {{{change}}}}}")
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        result = mlflow_bench.run(suite, offline=True, **settings)
    if result.status != "finished":
        raise SystemExit(f"the benchmark failed:\n{result}")
    return result


def compare(loop: ModuleType, change: str, count: int, **settings: object) -> list[ByMetric]:
    """Make `count` comparisons of 6 rounds, each by metric."""
    found = []
    for first in range(0, count, TOGETHER):
        result = benchmark(loop, change, matrix={"seed": range(min(TOGETHER, count - first))}, rounds=6, **settings)
        found += [{c.metric: c for c in result.comparisons if c.case_label == label} for label in result.cases()]
    return found


def gate_outcomes(found: list[ByMetric], metric: str, threshold: float) -> Counter[str]:
    """Each as a benchmark of its own, with no correction for the others."""
    settings = Settings(gate=f"{metric}:{threshold:.0%}", rounds=6)
    return Counter(check_gate([each[metric]], [], settings)[0].outcome for each in found)


def half_width(found: list[ByMetric], metric: str) -> float:
    return median(math.log(each[metric].ci[1] / each[metric].ci[0]) / 2 for each in found)


def verdicts(loop: ModuleType, count: int, spawn: bool, more: list[float]) -> None:
    targets = {
        0: "at most 10% better or worse, at most 2% tripped",
        3: "the median at least 80% worse",
        10: "at least 90% worse",
    }
    for percent in (0, *more):
        iterations = round((1 + percent / 100) * loop.Config.iterations)
        found = compare(loop, f"iterations: {iterations}", count, schedule="lockstep", spawn=spawn)
        title = f"{percent:g}% more work" if percent else "the same code"
        print(f"{title}, {count} times" + (f" ({targets[percent]})" if percent in targets else ""))
        for metric in ("step_ms", "step_ms_median"):
            print(
                f"  {metric}: {dict(Counter(each[metric].verdict for each in found))}; "
                f"a 5% gate tripped in {gate_outcomes(found, metric, 0.05)['tripped']}; "
                f"median ratio {median(each[metric].ratio for each in found):.3f}, "
                f"half-width {half_width(found, metric):.2%}",
                flush=True,
            )


def tails(count: int, spawn: bool) -> None:
    for title, change, target in (
        ("the same code", "", "p99 never tripped"),
        ("3% of the steps five times slower", "slow_percent: 3", "p99 always tripped"),
    ):
        found = compare(spin, change, count, schedule="lockstep", spawn=spawn, steps=300, iterations=20_000)
        print(f"{title}, {count} times, 300 steps a round ({target})")
        for metric in ("step_ms_p99", "step_ms", "step_ms_median"):
            ratio = median(each[metric].ratio for each in found)
            print(f"  {metric}:20% {dict(gate_outcomes(found, metric, 0.2))}; median ratio {ratio:.3f}", flush=True)


def schedules(loop: ModuleType, count: int, spawn: bool) -> None:
    found = {"lockstep": [], "sequential": []}
    for turn in range(count):
        for schedule in list(found)[:: 1 if turn % 2 else -1]:
            found[schedule] += compare(loop, "", 1, schedule=schedule, spawn=spawn)
    widths = {name: half_width(own, "step_ms") for name, own in found.items()}
    means = {
        name: fmean((each["step_ms"].baseline_value + each["step_ms"].candidate_value) / 2 for each in own)
        for name, own in found.items()
    }
    for name in found:
        print(f"{name}: median half-width {widths[name]:.2%}, mean step {means[name]:.2f} ms, {count} benchmarks")
    print(f"width, lockstep over sequential: {widths['lockstep'] / widths['sequential']:.2f} (at most 0.33)")
    print(f"mean step, lockstep over sequential: {means['lockstep'] / means['sequential']:.3f} (0.95 to 1.05)")


def looks(loop: ModuleType, count: int, more: list[float], **settings: object) -> None:
    """Each benchmark runs until its verdict is settled, or its gate."""
    for percent in (0, *more):
        change = f"iterations: {round((1 + percent / 100) * loop.Config.iterations)}"
        print(f"{percent:g}% more work" if percent else "the same code", f"{count} times", sep=", ")
        for gate in (None, "step_ms:5%"):
            found = [benchmark(loop, change, gate=gate, **settings) for _ in range(count)]
            answers = Counter(each.gates[0].outcome if gate else each.conclusions[0].overall for each in found)
            rounds = [len(each.variants[0].rounds) for each in found]
            text = (
                f"  {gate or 'verdict'}: {dict(answers)} in {fmean(rounds):.1f} rounds ({min(rounds)} to {max(rounds)})"
            )
            ends = [next(c.ci for c in each.comparisons if c.metric == "step_ms") for each in found]
            missed = sum(not low <= 1 <= high for low, high in ends)
            print(text if percent else f"{text}; the interval missed 1 in {missed} (at most 6%)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["verdicts", "tails", "schedules", "looks"])
    parser.add_argument("--comparisons", type=int)
    parser.add_argument("--more", type=float, nargs="*", default=[3], help="the planted extra work, in percent")
    parser.add_argument("--rounds", choices=["auto"], help="for looks: go on past the default's bounds")
    parser.add_argument("--spawn", action="store_true", help="start trials from scratch; by default they are forked")
    parser.add_argument("--torch", action="store_true", help="time matrix products; by default plain Python")
    arguments = parser.parse_args()
    loop = spin_torch if arguments.torch else spin
    with scratch():
        if arguments.what == "verdicts":
            verdicts(loop, arguments.comparisons or 100, arguments.spawn, arguments.more)
        elif arguments.what == "tails":
            tails(arguments.comparisons or 10, arguments.spawn)
        elif arguments.what == "looks":
            looks(loop, arguments.comparisons or 100, arguments.more, spawn=arguments.spawn, rounds=arguments.rounds)
        else:
            schedules(loop, arguments.comparisons or 30, arguments.spawn)
