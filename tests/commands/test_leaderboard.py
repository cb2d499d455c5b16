"""`leaderboard`, and the names of `history`'s series, over a real store with planted figures."""

import csv
import io
from datetime import datetime
from itertools import count

import pytest
from click.testing import CliRunner
from mlflow.entities import Metric, Param

import mlflow_bench
from mlflow_bench import Refusal
from mlflow_bench.analysis.history import series_of
from mlflow_bench.analysis.leaderboard import boards, like_work
from mlflow_bench.cli import commands
from mlflow_bench.commands.history import history
from mlflow_bench.commands.leaderboard import Filters, leaderboard
from mlflow_bench.report import comparisons, terminal
from mlflow_bench.report.leaderboard import blocks
from mlflow_bench.results.model import PastRun, Round
from mlflow_bench.store import records
from tests.support.bench import TOY
from tests.support.results import result, variant

DAY_S = 86_400
H100 = {"accelerators_used": "H100, H100"}


@pytest.fixture(scope="module")
def stored(shared_bench):
    client, days = shared_bench.client(), count(1)

    def benchmark(rates, facts=(), user="ci", commit="aaaa1111", model="small", is_old=False, **params):
        """`rates` are by attention. A step has 100 tokens for each of `batch`."""
        day = next(days)
        for attention, rate in rates.items():
            own = {"repo": model, "attention": attention, "batch": 1, "cache": f"/{user}", "rounds": day} | params
            fields = {
                "model_parameter": "repo",
                "params": own,
                "identity": {
                    f"params.{name}": str(value) for name, value in own.items() if name not in ("cache", "rounds")
                },
                "fingerprint": f"1-{attention}-{model}-{own['batch']}-{bool(facts)}",
                "provenance": dict(facts),
                "declared": {"errors_per_s": mlflow_bench.Metric(better="lower")},
            }
            tokens = 100 * own["batch"]
            figures = {"tokens_per_s": rate, "step_ms": 1000 * tokens / rate, "tokens": tokens}
            figures |= {"peak_memory_mib": 2 * rate, "errors_per_s": rate, "final_loss": 1}
            one = variant(
                f"attention={attention}" if len(rates) > 1 else "default",
                fields,
                **{k: [v] for k, v in figures.items()},
            )
            provenance = {"cpu": "EPYC", "cpu_count": "8", "host": "box", "user": user, "git_commit": commit}
            [tags] = records.variant_tags(result(one, id=f"day-{day}", provenance=provenance))
            if is_old:
                del tags[records.IGNORED_TAG]
            run_id = client.create_run("0", 1000 * DAY_S * day, tags).info.run_id
            metrics = [Metric(name, value, 0, 0) for name, value in figures.items()]
            client.log_batch(run_id, metrics, [Param(*each) for each in records.params(one).items()])
            client.set_terminated(run_id)

    benchmark({"eager": 100, "<sdpa>": 200}, is_old=True)
    benchmark({"eager": 110, "<sdpa>": 990})
    benchmark({"<sdpa>": 210}, user="=lab")
    benchmark({"<sdpa>": 300}, commit="bbbb2222")
    benchmark({"eager": 5000}, H100)
    benchmark({"eager": 400}, batch=8)
    benchmark({"eager": 9000}, model="large")
    return shared_bench.uri


@pytest.fixture(autouse=True)
def _in_that_store(inside, stored, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", stored)


def figures(rank_by=None, across=(), **filters):
    boards = leaderboard("w", rank_by, Filters(**filters), across)
    return [[entry.row.value for entry in board.entries] for board in boards]


def test_like_work_is_ranked_across_machines_commits_and_people_by_its_median():
    assert figures() == [[5000, 300, 210, 105], [9000], [400]]
    assert figures("errors_per_s")[0] == [105, 210, 300, 5000]


def test_across_joins_tables_but_never_steps_of_different_size():
    assert figures(across=["Batch"]) == [[5000, 400, 300, 210, 105], [9000]]
    assert figures(across=["repo"]) == figures(across=["model"]) == [[9000, 5000, 300, 210, 105], [400]]
    assert [len(each) for each in figures("step_ms", across=["batch"])] == [4, 1, 1]


def past(benchmark, name, **traits):
    own = {"run_id": name, "name": name, "benchmark": benchmark, "traits": traits, "params": traits}
    own |= {"values": {"model": traits["model"]} if "model" in traits and name != "named" else {}}
    rounds = [Round(round=0, status="finished")]
    return PastRun(**own, workload="", fingerprint="", started_at=0, metrics={"step_ms": 1}, rounds=rounds)


@pytest.mark.parametrize(
    ("runs", "across", "expected"),
    [
        ([past("1", "a", cmd="a"), past("1", "b", cmd="b"), past("2", "c", cmd="c")], [], ["ab", "c"]),
        ([past(at, cmd, cmd=cmd) for at, cmd in ("1a", "1b", "2c", "2d", "3b", "3c", "4e")], [], ["abcdbc", "e"]),
        ([past("1", "a", model="x"), past("1", "b", model="y")], [], ["a", "b"]),
        ([past("1", "named", model="x"), past("1", "named", model="x.gguf")], [], ["namednamed"]),
        ([past("1", "a", model_revision="x"), past("2", "b", model_revision="y")], [], ["a", "b"]),
        ([past("1", "a", steps="3", data_digest="x"), past("2", "b", steps="9", data_digest="y")], [], ["ab"]),
        ([past("1", "a", data_digest="x"), past("2", "b", data_digest="y")], ["dtype"], ["a", "b"]),
        ([past("1", "a", data_digest="x"), past("2", "b", data_digest="y")], ["data_digest"], ["ab"]),
        ([past("1", "a", repository="x"), past("2", "b", repository="y")], [], ["a", "b"]),
        ([past("1", "a", repository="x"), past("2", "b")], [], ["ab"]),
        ([past("1", "a", imported_from="x"), past("2", "b")], [], ["a", "b"]),
    ],
)
def test_what_is_like_work(runs, across, expected):
    assert ["".join(run.name for run in group) for group in like_work(runs, across)] == expected


def test_the_cases_of_one_benchmark_are_in_order_whatever_order_the_store_gives():
    runs = [
        past("1", "a", size=size).model_copy(update={"case_label": f"size={size}", "fingerprint": size})
        for size in ("16", "1", "8")
    ]
    assert [each.work["size"] for each in boards(like_work(runs), "step_ms")] == ["1", "8", "16"]
    assert [each.runs[0].fingerprint for each in series_of(runs, "step_ms", 0.02)] == ["1", "8", "16"]


@pytest.mark.parametrize(("machine", "runs_in_rows"), [("H100", [2]), ("", [1, 1])])
def test_runs_share_a_row_only_if_their_machine_is_known(machine, runs_in_rows):
    runs = [
        past(benchmark, "a").model_copy(update={"provenance": {"accelerators_used": machine}}) for benchmark in "12"
    ]
    [board] = boards(like_work(runs), "step_ms")
    assert [len(each.runs) for each in board.entries] == runs_in_rows


def test_a_row_whose_output_differed_says_so(inside, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "outputs")
    mlflow_bench.run(TOY, vary="loss_scale=1,2", rounds=1, sensors="none")
    lines = terminal.render(blocks(leaderboard("toy", None, Filters()))).splitlines()
    assert ["loss_scale=2" in line for line in lines if "output differs" in line] == [True]


def test_tables_that_differ_only_in_their_data_say_so():
    runs = [past("1", "a", data_digest="sha256:1111"), past("2", "b", data_digest="sha256:2222")]
    text = terminal.render(blocks(boards(like_work(runs), "step_ms")))
    assert all(each in text for each in ("data_digest=1111", "data_digest=2222", "--across data_digest"))


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"model": "LARG"}, [[9000]]),
        ({"machine": "h100"}, [[5000]]),
        ({"user": "=lab"}, [[210]]),
        ({"commit": "bbbb"}, [[300]]),
        ({"variant": "attention=eager"}, [[105]]),
        ({"where": ["batch=8.0", "attention = Eager"]}, [[400]]),
        ({"since": datetime.fromtimestamp(6.5 * DAY_S)}, [[9000]]),
        ({"within": "peak_memory_mib<=600"}, [[300, 105]]),
        ({"within": "peak_memory_mib<=410"}, [[105]]),
    ],
)
def test_filters(filters, expected):
    assert figures(**filters) == expected


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"machine": "TPU"}, r"they have 2 x H100, EPYC \(8 CPUs\)"),
        ({"where": ["batch"]}, "NAME=VALUE"),
        ({"across": ["bach"]}, "did you mean 'batch'"),
        ({"rank_by": "stepms"}, "did you mean 'step_ms'"),
        ({"rank_by": "final_loss"}, "no better side"),
        ({"within": "step_ms<=0"}, "loosen it"),
    ],
)
def test_bad_options_are_refused(options, said):
    with pytest.raises(Refusal, match=said):
        figures(**options)


def test_every_format_names_what_differs_and_keeps_text_as_text(inside):
    def command(*options):
        return CliRunner().invoke(commands, ["leaderboard", "w", *options], catch_exceptions=False).output

    printed = command("--top=3", "--output=b.html")
    assert (
        "small, batch=1: by tokens_per_s" in printed and "--across batch,model" in printed and "1 more row" in printed
    )
    assert printed.index("2 x H100") < printed.index("bbbb2222") < printed.index("3 (200 to 990)")
    assert "attention=&lt;sdpa&gt;" in (inside.folder / "b.html").read_text()
    assert "| attention=&lt;sdpa&gt; |" in command("--format=markdown")
    rows = list(csv.DictReader(io.StringIO(command("--format=csv"))))
    assert [(row["table"], row["place"], row["tokens_per_s"], row["users"]) for row in rows[1:3]] == [
        ("1", "2", "300.0", "ci"),
        ("1", "3", "210.0", "'=lab, ci"),
    ]


def test_history_names_a_series_by_model_machine_and_what_differs():
    assert {series.title for series in history("w", "step_ms", "2%", "default")} == {
        "small on EPYC (8 CPUs), attention=<sdpa>, batch=1",
        "small on EPYC (8 CPUs), attention=eager, batch=8",
        "small on 2 x H100",
        "large on EPYC (8 CPUs)",
    }


def test_a_history_of_long_names_keeps_each_run_s_id_whole_in_120_columns():
    facts = {"git_commit": "c" * 40, "git_dirty": "true", "host": "a-long-name.cluster.example.com"}
    known = {"name": "a", "workload": "w", "provenance": facts, "run_id": "f" * 32}
    runs = [
        PastRun(benchmark=str(day), started_at=day * DAY_S, metrics={"peak_memory_mib": mib}, **known)
        for day, mib in enumerate([100] * 4 + [200] * 4)
    ]
    text = terminal.render(comparisons.history(series_of(runs, "peak_memory_mib", 0.02), None))
    assert text.count("f" * 32) == 8 and "change point: x2.000" in text
    assert max(map(len, text.splitlines())) <= 120
