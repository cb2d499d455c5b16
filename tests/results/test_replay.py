"""From a journal of chosen events to metrics that are known by hand."""

import random
from dataclasses import replace

import pytest

from mlflow_bench import Refusal
from mlflow_bench.record.events import (
    End,
    Facts,
    Header,
    MemoryPeaks,
    Probes,
    Resumed,
    RoundEnd,
    Schedule,
    StepTimed,
    TrialEnd,
    TrialStart,
    Values,
)
from mlflow_bench.record.settings import Settings, TrialSettings
from mlflow_bench.results.journal import Busy, Journal, read_journal
from mlflow_bench.results.replay import replay

NO_ENERGY = {"labels": [], "counted": [], "idle_w": {}, "windows": [], "reason": "sensors=none"}


def header(rounds=1, nproc=1, size=1, **provenance):
    variant = {"id": 0, "name": "a", "params": {"size": size}, "settings": vars(TrialSettings(steps=2, nproc=nproc))}
    return Header(
        id="one",
        at=0,
        workload="w",
        settings=Settings(rounds=rounds),
        margin=0.02,
        cases=[{"label": "", "values": {}, "variants": [variant]}],
        fingerprint_ignores=["python"],
        provenance={"cpu": "one", "host": "here", "git_commit": "abc"} | provenance,
        warnings=[],
    )


def trial(number, times_by_rank, round=None, **values):
    events = [TrialStart(variant=0, round=number if round is None else round, host="here", at=0)]
    for rank, times in enumerate(times_by_rank):
        for index, time_ms in enumerate(times, -1):
            logged = {"tokens": 100, "loss": rank + 1.0} | values
            events.append(StepTimed(index, 0, time_ms, 1, stages={"fwd": time_ms / 2}, values=logged, rank=rank))
        peaks = {"allocated": 10 * (rank + 1), "rss": 50}
        events.append(MemoryPeaks(peaks, {}, "cuda", [], "torch allocator", rank=rank))
    events += [Probes(0, {"0": 70}, None, 0, NO_ENERGY), TrialEnd("finished", None, at=1)]
    return [replace(event, trial=number) for event in events]


def test_summaries():
    [a] = replay([header(rounds=2), *trial(0, [[999, 10, 30]]), *trial(1, [[999, 50, 70]])]).variants
    expected = {
        "step_ms": 40,
        "step_ms_median": 40,
        "step_ms_min": 10,
        "step_ms_max": 70,
        "step_ms_p95": 67,
        "step_ms_sd": (2000 / 3) ** 0.5,
        "fwd_ms": 20,
        "tokens_per_s": 400 / 0.160,
        "peak_memory_mib": 10,
        "peak_rss_mib": 70,
        "nan_count": 0,
    }
    assert {name: a.metrics[name] for name in expected} == pytest.approx(expected)
    assert not {"energy_j_per_step", "mfu", "peak_reserved_mib"} & a.metrics.keys()
    assert (a.params["device"], a.no_energy_reason) == ("cuda", "sensors=none")


def test_a_step_takes_as_long_as_its_slowest_rank_and_does_the_work_of_all():
    peak = Values({"peak_tflops": 100}, trial=0)
    [a] = replay([header(nproc=2), *trial(0, [[9, 10, 40], [9, 20, 30]], flops=1.5e12), peak]).variants
    assert a.rounds[0].steps["time_ms"] == [20, 40]
    expected = {
        "tokens_per_s": 400 / 0.060,
        "rank_spread_ms": 10,
        "final_loss": 1.5,
        "peak_memory_mib": 20,
        "rank/0/peak_memory_mib": 10,
        "mfu": 0.5,
    }
    assert {name: a.metrics[name] for name in expected} == pytest.approx(expected)


def test_the_fingerprint_follows_what_is_measured_and_not_who_or_when():
    def fingerprint(*more, **changes):
        return replay([header(**changes), *trial(0, [[1, 1, 1]]), *more]).variants[0].fingerprint

    assert fingerprint() == fingerprint(host="there", git_commit="def", rounds=9)
    digest = Facts({"data_digest": "x"}, variant=0)
    schedule = Schedule("lockstep", "", variants=[0])
    assert (
        len({fingerprint(), fingerprint(size=2), fingerprint(cpu="two"), fingerprint(digest), fingerprint(schedule)})
        == 5
    )


def test_a_resume_drops_the_round_that_was_cut_short():
    whole = RoundEnd(variants=[0], round=0, trials=[0])
    events = [header(rounds=2), *trial(0, [[1, 10, 10]]), whole, *trial(1, [[1, 99, 99]]), Resumed(at=2)]
    [a] = replay([*events, *trial(2, [[1, 20, 20]], round=1)]).variants
    assert a.by_round("step_ms") == {0: 10, 1: 20}


def test_a_journal_cut_anywhere_opens_and_can_be_added_to(tmp_path):
    events = [header(), *trial(0, [[1, 2, 3]])]
    journal = Journal(tmp_path / "whole")
    for event in events:
        journal.append(event)
    with pytest.raises(Busy):
        Journal(tmp_path / "whole")
    content = (tmp_path / "whole").read_bytes()
    for cut in random.Random(0).sample(range(content.index(b"\n") + 1, len(content)), 60):
        (tmp_path / "cut").write_bytes(content[:cut])
        assert replay(read_journal(tmp_path / "cut")).status == "interrupted"
        reopened = Journal(tmp_path / "cut")
        reopened.append(Resumed(at=2))
        reopened.close()
        assert list(read_journal(tmp_path / "cut")) == [*events[: content[:cut].count(b"\n")], Resumed(at=2)]


def test_a_full_disk_is_named(tmp_path):
    (tmp_path / "journal").symlink_to("/dev/full")
    if not (tmp_path / "journal").exists():
        pytest.skip("this system has no /dev/full")
    with pytest.raises(Refusal, match=r"the disk is full at .*journal; free some space"):
        Journal(tmp_path / "journal").append(End("finished", at=2))
