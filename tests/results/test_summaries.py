"""Random steps, ranks and rounds through a journal on disk, against the same figures worked out with NumPy."""

import math
from dataclasses import replace

import numpy as np
import pytest

from mlflow_bench.record.events import MemoryPeaks, StepTimed, TrialEnd, TrialStart, Values
from mlflow_bench.results.journal import Journal, read_journal
from mlflow_bench.results.replay import replay
from tests.results.test_replay import header
from tests.support.results import judge

WARMUP = 2
STAGES = ("fwd", "save")
VALUES = ("tokens", "flops", "fwd_tokens", "images_per_s", "fwd_rows_per_s", "wait_ms", "train/loss", "errors", "loss")
DECLARED = {"errors": {"merge": "sum", "better": "lower"}}


def draw(chance):
    """Arrays by round, rank and step. NaN stands for a step that lacks the value, on all its ranks."""
    shape = chance.integers(1, 5), chance.integers(1, 4), WARMUP + chance.integers(1, 40)
    drawn = {name: chance.lognormal(2, 1, shape) for name in ("time", "cpu", *STAGES, *VALUES)}
    for name in ("save", "images_per_s", "wait_ms", "tokens"):
        lacking = chance.random((shape[0], 1, shape[2])) < 0.4
        lacking[..., WARMUP] = False
        drawn[name] = np.where(lacking, np.nan, drawn[name])
    drawn["gap_ms"] = chance.lognormal(0, 1, (*shape, 3))
    return drawn, chance.uniform(10, 99, shape[:2]), chance.uniform(1, 9, shape[0])


def events(chance, drawn, peaks, load_s):
    rounds, ranks, steps = drawn["time"].shape
    yield replace(header(rounds=int(rounds), nproc=int(ranks)), metrics=DECLARED)
    for trial in range(rounds):
        yield TrialStart(trial=trial, variant=0, round=trial, host="here", at=0)
        yield Values({"load_s": load_s[trial]}, trial=trial)
        done = [0] * ranks
        for rank in chance.permutation(np.repeat(range(ranks), steps)).tolist():
            own = {name: array[trial, rank, done[rank]].tolist() for name, array in drawn.items()}
            stages, values = ({n: own[n] for n in names if not math.isnan(own[n])} for names in (STAGES, VALUES))
            timed = StepTimed(
                done[rank] - WARMUP, 0, own["time"], own["cpu"], stages, values, {"gap_ms": own["gap_ms"]}
            )
            yield replace(timed, trial=trial, rank=rank)
            done[rank] += 1
        for rank in range(ranks):
            yield MemoryPeaks({"rss": peaks[trial, rank]}, {}, "cpu", [], "rss", trial=trial, rank=rank)
        yield TrialEnd("finished", None, 1, trial=trial)


def expected(drawn, peaks, load_s):
    """Of any rounds: all of them, or one."""
    own = {name: array[:, :, WARMUP:] for name, array in drawn.items()}
    step, fwd, save, wait = (own[name].max(axis=1) for name in ("time", "fwd", "save", "wait_ms"))
    count, seconds = step.size, step.sum() / 1000
    found = {
        "step_ms": step.mean(),
        "fwd_ms": fwd.mean(),
        "save_ms": np.nansum(save) / count,
        "wait_ms": np.nanmean(wait, axis=1).mean(),
        "gap_ms": own["gap_ms"].mean(),
        "tokens": np.nansum(own["tokens"]) / count,
        "flops": own["flops"].sum() / count,
        "fwd_tokens": own["fwd_tokens"].sum() / count,
        "errors": own["errors"].sum() / count,
        "train/loss": own["train/loss"].mean(),
        "tokens_per_s": np.nansum(own["tokens"]) / seconds,
        "tflops_per_s": own["flops"].sum() / seconds / 1e12,
        "fwd_tokens_per_s": 1000 * own["fwd_tokens"].sum() / fwd.sum(),
        "images_per_s": np.nansum(own["images_per_s"] * own["time"]) / step[~np.isnan(own["images_per_s"][:, 0])].sum(),
        "fwd_rows_per_s": (own["fwd_rows_per_s"] * own["fwd"]).sum() / fwd.sum(),
        "cpu_s": own["cpu"].sum() / len(step),
        "cpu_s_per_step": own["cpu"].sum() / count,
        "warmup_s": drawn["time"][:, :, :WARMUP].max(axis=1).sum() / len(step) / 1000,
        "final_loss": own["loss"][:, :, -1].mean(),
        "nan_count": 0,
        "load_s": load_s.mean(),
        "peak_memory_mib": peaks.max(),
        "peak_rss_mib": peaks.max(),
    }
    series = {"step_ms": step, "fwd_ms": fwd, "save_ms": save, "wait_ms": wait, "gap_ms": own["gap_ms"]}
    if peaks.shape[1] > 1:
        series["rank_spread_ms"] = np.ptp(own["time"], axis=1)
        found["rank_spread_ms"] = series["rank_spread_ms"].mean()
        for rank, mib in enumerate(peaks.max(axis=0)):
            found |= {f"rank/{rank}/peak_memory_mib": mib, f"rank/{rank}/peak_rss_mib": mib}
    for name, array in series.items():
        values = array[~np.isnan(array)]
        found |= {f"{name}_p{rank}": np.percentile(values, rank) for rank in (90, 95, 99)}
        found |= {f"{name}_median": np.median(values), f"{name}_min": values.min(), f"{name}_max": values.max()}
        if len(values) > 1:
            found[f"{name}_sd"] = values.std(ddof=1)
    return found | {"gap_ms_p50": found["gap_ms_median"]}


@pytest.mark.parametrize("seed", range(40))
def test_every_summary_equals_an_independent_calculation(seed, tmp_path):
    chance = np.random.default_rng(seed)
    drawn, peaks, load_s = draw(chance)
    journal = Journal(tmp_path / "journal")
    for event in events(chance, drawn, peaks, load_s):
        journal.append(event)
    journal.close()
    [variant] = replay(read_journal(tmp_path / "journal")).variants
    assert variant.metrics == pytest.approx(expected(drawn, peaks, load_s), rel=1e-9, abs=0)
    for at, trial in enumerate(variant.rounds):
        one = expected({name: array[at : at + 1] for name, array in drawn.items()}, peaks[[at]], load_s[[at]])
        assert trial.metrics == pytest.approx({k: v for k, v in one.items() if not k.endswith("_sd")}, rel=1e-9, abs=0)
    assert variant.warnings == []


def summarized(*steps, recorded=None):
    """Two equal rounds of these steps, each given as its fields."""
    listed = [header(rounds=2)]
    for trial in range(2):
        listed += [TrialStart(0, trial, "here", 0, trial=trial), Values(recorded or {}, trial=trial)]
        listed += [StepTimed(at, 0, 10, 0, **fields, trial=trial) for at, fields in enumerate(steps)]
        listed += [MemoryPeaks({}, {}, "cpu", [], "rss", trial=trial), TrialEnd("finished", None, 1, trial=trial)]
    return judge(replay(listed), {}).variants[0]


def test_a_stage_keeps_its_figures_from_values_that_are_observed_under_its_name():
    found = summarized({"stages": {"decode": 20}, "samples": {"decode_ms": [1, 2, 3]}})
    assert {found.metrics[f"decode_ms{end}"] for end in ("", "_min", "_median", "_p95", "_p99")} == {20}
    assert found.metrics["observed/decode_ms_median"] == 2
    assert "observed/decode_ms" in found.warnings[0]


def test_a_value_that_is_logged_and_observed_has_one_distribution():
    found = summarized({"values": {"gap_ms": 4}, "samples": {"gap_ms": [1, 2, 9]}}).metrics
    assert [found[f"gap_ms{end}"] for end in ("", "_min", "_median", "_max")] == [4, 1, 2, 9]


def test_an_infinity_keeps_its_place_among_the_percentiles():
    found = summarized({"samples": {"lat_ms": [1] * 92 + [math.inf] * 8}})
    assert {name: v for name, v in found.metrics.items() if "lat_ms" in name} == dict.fromkeys(
        ["lat_ms_min", "lat_ms_median", "lat_ms_p50", "lat_ms_p90"], 1
    )
    assert "lat_ms was NaN or infinite in 16 of 200 observed values" in found.warnings[0]


@pytest.mark.parametrize(
    ("second", "absent", "words"),
    [
        ({"values": {"wait_ms": math.nan}}, "wait_ms", "wait_ms was NaN or infinite in 2 of 4 steps"),
        ({"values": {"tokens": math.inf}}, "tokens", "tokens was NaN or infinite"),
        ({"values": {"tokens": -20}}, "tokens", "tokens was negative in 2 of 4 steps, so there is no tokens_per_s"),
        ({"values": {"fwd_tokens": 5}, "stages": {"fwd": 0}}, "fwd_tokens_per_s", "fwd_ms was 0"),
    ],
)
def test_a_figure_that_cannot_be_given_is_absent_and_named(second, absent, words):
    found = summarized({"values": {"wait_ms": 1, "tokens": 10}}, second)
    assert not [name for name in found.metrics if name.startswith(absent)]
    assert [words in each for each in found.warnings] == [True]


def test_a_recorded_value_that_is_lost_is_named():
    found = summarized({"values": {"wait_ms": 1}}, recorded={"load_s": math.inf, "wait_ms": 7, "layers": 2})
    assert [each.split()[0] for each in found.warnings] == ["load_s", "wait_ms"]
    assert ("load_s" in found.metrics, found.metrics["layers"]) == (False, 2)
