"""How often a verdict is wrong on this machine, with real processes. Run it while nothing else runs.

python benchmarks/calibration.py verdicts [--comparisons 100] [--spawn] [--torch]
python benchmarks/calibration.py schedules [--comparisons 30] [--spawn] [--torch]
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


def benchmark(loop: ModuleType, variants: str, schedule: str, spawn: bool):
    """One benchmark of 6 rounds, with a 5% gate."""
    suite = Path("suite.yaml")
    suite.write_text(f"workload: {loop.__file__}\nvariants: {variants}")
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        result = mlflow_bench.run(suite, schedule=schedule, spawn=spawn, gate="step_ms:5%", offline=True)
    [comparison] = [each for each in result.comparisons if each.metric == "step_ms"]
    return comparison, result.gates[0].fails


def verdicts(loop: ModuleType, count: int, spawn: bool) -> None:
    more = round(1.1 * loop.Config.iterations)
    for title, variants, target in (
        ("the same code", "{a: , b: }", "at most 10% better or worse, at most 2% tripped"),
        ("10% more work", f"{{a: , b: {{iterations: {more}}}}}", "at least 90% worse"),
    ):
        found = [benchmark(loop, variants, "lockstep", spawn) for _ in range(count)]
        counts = dict(Counter(each.verdict for each, _ in found))
        tripped, ratio = sum(fails for _, fails in found), median(each.ratio for each, _ in found)
        print(
            f"{title}: {counts}; a 5% gate tripped in {tripped} of {count}; median ratio {ratio:.3f} ({target})",
            flush=True,
        )


def schedules(loop: ModuleType, count: int, spawn: bool) -> None:
    found = {"lockstep": [], "sequential": []}
    for turn in range(count):
        for schedule in list(found)[:: 1 if turn % 2 else -1]:
            found[schedule].append(benchmark(loop, "{a: , b: }", schedule, spawn)[0])
    widths = {name: median(math.log(each.ci[1] / each.ci[0]) / 2 for each in own) for name, own in found.items()}
    means = {
        name: fmean((each.baseline_value + each.candidate_value) / 2 for each in own) for name, own in found.items()
    }
    for name in found:
        print(f"{name}: median half-width {widths[name]:.2%}, mean step {means[name]:.2f} ms, {count} benchmarks")
    print(f"width, lockstep over sequential: {widths['lockstep'] / widths['sequential']:.2f} (at most 0.33)")
    print(f"mean step, lockstep over sequential: {means['lockstep'] / means['sequential']:.3f} (0.95 to 1.05)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["verdicts", "schedules"])
    parser.add_argument("--comparisons", type=int)
    parser.add_argument("--spawn", action="store_true", help="start trials from scratch; by default they are forked")
    parser.add_argument("--torch", action="store_true", help="time matrix products; by default plain Python")
    arguments = parser.parse_args()
    loop = spin_torch if arguments.torch else spin
    with scratch():
        if arguments.what == "verdicts":
            verdicts(loop, arguments.comparisons or 100, arguments.spawn)
        else:
            schedules(loop, arguments.comparisons or 30, arguments.spawn)
