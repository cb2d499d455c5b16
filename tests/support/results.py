"""Results with chosen values, for testing what is made of them."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from mlflow_bench.analysis import judge as judging
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.report import output, words
from mlflow_bench.results.model import Result, Round, VariantResult
from mlflow_bench.results.summary import summarize, summarize_steps

STORED = Path(__file__).parents[1] / "results" / "schema_1"


def variant(name, fields=None, **by_round):
    """Each keyword is a metric with its value in every round."""
    count = len(next(iter(by_round.values())))
    rounds = [
        Round(round=index, status="finished", metrics={key: values[index] for key, values in by_round.items()})
        for index in range(count)
    ]
    own = {
        "name": name,
        "status": "finished",
        "metrics": {key: fmean(values) for key, values in by_round.items()},
        "rounds": rounds,
        "identity": {"workload": "w"},
        "fingerprint": "1-same",
        "memory_source": "rss",
    }
    return VariantResult(**own | (fields or {}))


def result(*variants, **fields):
    own = {"id": "one", "workload": "w", "status": "finished", "started_at": 1.7e9, "ended_at": 1.7e9 + 60}
    return Result(**own | fields, variants=list(variants))


def timed(name, times_by_round, **same_in_each):
    """A variant with these step times, summarized as a real one is."""
    rounds = [
        Round(
            round=index,
            status="finished",
            steps={"time_ms": times},
            metrics=summarize_steps({"time_ms": times}, {}, Metrics()) | same_in_each,
        )
        for index, times in enumerate(times_by_round)
    ]
    return variant(name, {"rounds": rounds, "metrics": summarize(rounds, {}, Metrics())}, step_ms=[1])


def judge(measured, limits=None, against=()):
    """As the commands do. `limits` are shares by metric, and are added to the gate."""
    gate = [measured.settings.gate, *(f"{name}:{100 * share}%" for name, share in (limits or {}).items())]
    settings = replace(measured.settings, gate=",".join(filter(None, gate)) or None)
    return words.worded(
        judging.judge(measured.model_copy(update={"settings": settings}) if limits else measured, against)
    )


def render_report(judged):
    from mlflow_bench.report import html

    return output.render(html.of_result(judged), "html")
