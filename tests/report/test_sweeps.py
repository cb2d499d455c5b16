"""What a reader sees first: in the terminal, on the page and in a pull request."""

import random
from html.parser import HTMLParser

import pytest

from mlflow_bench.commands.sources import load_path
from mlflow_bench.report import document, markdown, plots, terminal
from mlflow_bench.report.ranking import Sweep
from mlflow_bench.results.model import Largest
from tests.support.results import STORED, judge, render_report, result, variant

FACTS = {"host": "node7", "cpu": "Zen", "cpu_count": "8", "git_commit": "0123456789abcdef"}


def sweep(sizes, gates=None, attentions=("eager", "sdpa"), **settings):
    """Larger batches are faster and need more memory. Every configuration has a warning of its own."""
    chance, variants = random.Random(0), []
    for size in sizes:
        for attention in attentions:
            for saving in ("false", "true"):
                params = {"attention": attention, "gradient_checkpointing": saving}
                rate = 1000 * size**0.5 * (1.3 if attention == "sdpa" else 1) * (0.7 if saving == "true" else 1)
                rates = [rate * chance.uniform(0.99, 1.01) for _ in range(4)]
                fields = {
                    "case": {"batch_size": size},
                    "case_label": f"batch_size={size}",
                    "values": params,
                    "params": params | {"model": "org/tiny", "batch_size": size},
                    "warnings": [f"other programs took {chance.randrange(20, 90)}% of the CPUs"],
                }
                measured = {
                    "step_ms": [1e5 * size / each for each in rates],
                    "tokens_per_s": rates,
                    "peak_memory_mib": [300 + size * (20 if saving == "true" else 50)] * 4,
                    "energy_j_per_step": rates,
                    "energy_j_per_token": rates,
                }
                variants.append(variant(", ".join(f"{k}={v}" for k, v in params.items()), fields, **measured))
    return judge(result(*variants, provenance=FACTS, settings=settings, run_id="f" * 32), gates or {})


class Unfolded(HTMLParser):
    """The tags and the text that show before any click."""

    def __init__(self, page):
        super().__init__()
        self.depth, self.tags, self.text = 0, [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags += [tag] * (not self.depth)
        self.depth += tag == "details"

    def handle_endtag(self, tag):
        self.depth -= tag == "details"

    def handle_data(self, data):
        self.text += data * (not self.depth)


@pytest.mark.parametrize("sizes", [(1, 4, 8, 16), range(1, 51)])
def test_a_sweep_fits_one_screen_of_a_terminal_and_names_the_winner(sizes):
    lines = terminal.render(document.summary(sweep(sizes, {"step_ms": 0.05}))).splitlines()
    assert sum(len(line.rstrip()) // 121 + 1 for line in lines) <= 40
    assert lines[0].startswith("Best: ")
    top = next(at for at, line in enumerate(lines) if line.lstrip().startswith("#"))
    assert max(map(len, lines[top : top + 18])) <= 120
    assert lines[top].split()[:5] == ["#", "batch_size", "attention", "gradient_checkpointing", "tokens_per_s"]
    assert "best" in lines[top + 2]
    text = "\n".join(lines)
    assert "attention=sdpa, gradient_checkpointing=false (tokens_per_s" in text
    assert all(words in text for words in ("not interleaved", "Gate FAILED"))
    assert text.count("other programs took") == 1


def test_the_winner_keeps_the_limits_and_there_may_be_none():
    def answer(limit):
        return terminal.render(document.summary(sweep((1, 4, 8, 16), within=f"peak_memory_mib<={limit}")))

    assert "Best within peak_memory_mib<=470: batch_size=8, attention=sdpa, gradient_checkpointing=true" in answer(470)
    assert "No configuration can be recommended" in answer(10) and answer(10).count("does not fit") == 16


def test_the_report_of_200_cases_opens_on_one_table_and_one_picture(monkeypatch):
    monkeypatch.setattr("mlflow_bench.report.html.MOST_PLOTTED_CASES", 1)
    shown = Unfolded(render_report(sweep(range(1, 201), attentions=["sdpa"])))
    assert (shown.tags.count("table"), shown.tags.count("img"), shown.tags.count("tr")) == (1, 1, 21)
    assert shown.tags.count("details") < 8
    assert all(words in shown.text for words in ("Best: ", "org/tiny", "Zen (8 CPUs) on node7", "0123456789"))


def test_scaling_starts_with_throughput():
    labels = [axes.get_ylabel() for axes in plots.scaling(sweep((1, 4))).axes]
    assert labels[:3] == ["tokens_per_s", "step_ms", "peak_memory_mib"]


def test_a_stored_sweep_without_a_ranking_gets_its_table():
    stored = load_path(STORED / "toy" / "sweep.json")
    assert not stored.ranking
    best = max(stored.variants, key=lambda each: each.metrics["tokens_per_s"])
    assert f"Best: {best.case_label}, {best.name} " in terminal.render(document.summary(stored))


@pytest.mark.parametrize(("after", "first"), [(100, "### Gate passed"), (150, "### Gate FAILED")])
def test_a_pull_request_s_comment_starts_with_the_gate_and_says_where_it_ran(after, first):
    sides = [
        variant(f"git_ref={ref}", {"provenance": {"git_commit": digit * 40, "git_branch": ref}}, step_ms=[ms] * 3)
        for ref, digit, ms in (("main", "1", 100), ("HEAD", "2", after))
    ]
    link = f"https://mlflow.example/#/experiments/0/runs/{'f' * 32}?workflowType=machine_learning"
    judged = judge(result(*sides, provenance=FACTS, run_id="f" * 32, run_link=link), {"step_ms": 0.05})
    text = markdown.render(document.pull_request(judged))
    assert text.startswith(first)
    assert all(words in text for words in ("1111111111 (main); 2222222222 (HEAD)", "on node7", f"<{link}>"))


def test_a_comment_on_a_large_sweep_stays_within_what_github_takes():
    for cases in (10, 60):
        assert len(markdown.render(document.pull_request(sweep(range(1, cases + 1), {"step_ms": 0.05})))) < 65_536


def test_what_largest_found_is_said():
    found = Largest(name="b", parameter="batch_size", value=24, limit="batch_size=25: out of memory")
    judged = judge(result(variant("b", step_ms=[1, 1]), largest=[found]), {})
    for text in (terminal.render(document.summary(judged)), render_report(judged)):
        assert "Largest batch_size: 24. Limit: batch_size=25: out of memory." in text


def test_without_tokens_the_smallest_case_is_not_the_answer():
    def answer(**settings):
        times = {1: {"a": [10, 12, 11], "b": [11, 10.5, 11]}, 64: {"a": [600, 610, 605], "b": [100, 101, 102]}}
        variants = [
            variant(name, {"case": {"experts": count}, "case_label": f"experts={count}"}, step_ms=own)
            for count, by_name in times.items()
            for name, own in by_name.items()
        ]
        return Sweep.of(judge(result(*variants, settings=settings), {})).answer().text

    assert answer().startswith("Best of each case: experts=1, b (not clearly); experts=64, b. None is best of all")
    assert answer(rank_by="step_ms").startswith("Best: experts=1, b ")


def test_one_case_s_answer_comes_first_and_a_stage_of_pure_noise_is_left_out():
    fields = {"case": {"n": 1}, "case_label": "n=1", "stages": ["tiny"]}
    a = variant("a", fields, step_ms=[100, 101, 99], tiny_ms=[0.01, 2, 0.3])
    b = variant("b", fields, step_ms=[50, 51, 49], tiny_ms=[2, 0.01, 0.3])
    done = judge(result(a, b))
    text = terminal.render(document.summary(done))
    assert text.startswith("b against a: better time (x0.50)") and "w: n=1, 3 rounds" in text
    assert "tiny_ms" not in text and "tiny_ms" in render_report(done)
