"""The search on made-up histories: with exact answers, and with noisy rounds that the real analysis judges."""

import math
import random
from itertools import accumulate

import pytest

from mlflow_bench.analysis.bisect import Search, answer_from, gate_for, left_open
from mlflow_bench.analysis.intervals import LOOKS
from mlflow_bench.analysis.judge import going_on, judge
from mlflow_bench.record.settings import Settings
from mlflow_bench.report.bisect import answer_lines, progress_line
from mlflow_bench.report.words import reasons
from mlflow_bench.results.bisect import Answer, Bisect, Culprit, Question
from tests.support.results import result, variant


def history(count, slower):
    """The step time at each commit, from the factors that some of them bring."""
    times = accumulate((slower.get(number, 1) for number in range(count + 1)), lambda a, b: a * b)
    return {str(number): time for number, time in enumerate(times)}


def exactly(times, asked, broken=()):
    def ask(question):
        asked.append(question)
        if failed := {question.before, question.after} & set(broken):
            return Answer(question, broken=dict.fromkeys(failed, "it crashed"))
        ratio = times[question.after] / times[question.before]
        return Answer(question, ratio > 1 + question.limit, ratio, (ratio, ratio))

    return ask


def noisily(times, chance, noise, metric="step_ms"):
    def ask(question):
        settings = Settings(gate=gate_for(question, metric, lower_is_better=metric == "step_ms"))
        sides = {question.before: [], question.after: []}
        for look in LOOKS:
            for commit, rounds in sides.items():
                rounds += [times[commit] * math.exp(chance.gauss(0, noise)) for _ in range(look - len(rounds))]
            variants = [variant(name, {"looks": True}, **{metric: rounds}) for name, rounds in sides.items()]
            judged = judge(result(*variants, settings=settings))
            if not going_on(judged, [""], look, 0):
                return answer_from(question, judged, metric, reasons)

    return ask


def search(times, ask):
    return Search(ask, lambda merge, parent: [], 0.02).run(list(times))


def test_every_commit_with_a_good_share_is_found_in_few_comparisons():
    chance = random.Random(0)
    for _ in range(300):
        count, asked = chance.choice([3, 20, 1000]), []
        slower = {
            number: chance.uniform(1.2, 1.35) for number in chance.sample(range(1, count + 1), chance.randint(1, 3))
        }
        times = history(count, slower)
        found = search(times, exactly(times, asked))
        assert {int(each.commit): each.ratio for each in found} == pytest.approx(slower)
        assert not any(each.suspects for each in found)
        assert len(asked) <= 1 + len(slower) * (2 * math.ceil(math.log2(count)) + 1)


def test_broken_commits_are_suspects_only_where_they_hide_the_change():
    times = history(20, {5: 1.3, 16: 1.3})
    found = search(times, exactly(times, [], broken=["4", "5", "10", "11"]))
    assert [(each.commit, each.suspects) for each in found] == [("6", ["4", "5"]), ("16", [])]


def test_a_long_run_of_broken_commits_is_not_tried_one_by_one():
    times, asked = history(1000, {900: 1.3}), []
    [found] = search(times, exactly(times, asked, broken=list(map(str, range(350, 650)))))
    assert (found.commit, found.suspects) == ("900", []) and len(asked) < 25


@pytest.mark.parametrize(("slow", "named"), [("b", ("b", [])), ("tip", ("merge", ["tip"]))])
def test_a_merged_branch_is_searched_although_its_last_commit_is_broken(slow, named):
    branch = ["fork", "a", "b", "c", "tip"]
    times = {each: 1.5 if at >= branch.index(slow) else 1 for at, each in enumerate([*branch, "merge"])}
    ask = exactly(times, [], broken=["tip"])
    [found] = Search(ask, lambda merge, _: [branch] if merge == "merge" else [], 0.02).run(["fork", "merge"])
    assert (found.commit, found.suspects) == named


def test_a_ratio_of_unlike_steps_is_said_to_be_per_unit_of_work():
    question = Question("a", "b", 0.02, "ends")
    sides = variant("a", step_ms=[10] * 4, samples=[8] * 4), variant("b", step_ms=[30] * 4, samples=[16] * 4)
    answer = answer_from(question, judge(result(*sides)), "step_ms", reasons)
    assert "step_ms per sample x1.50" in progress_line(Bisect("step_ms", ["a", "b"]), answer)


def test_a_creeping_change_blames_no_single_commit():
    times = history(20, dict.fromkeys(range(1, 21), 1.02))
    found = search(times, exactly(times, []))
    assert found and all(each.suspects for each in found)


def test_a_rate_is_worse_when_it_falls():
    times = history(8, {3: 0.7, 6: 1.001})
    [found] = search(times, noisily(times, random.Random(0), 0.01, "tokens_per_s"))
    assert (found.commit, found.ratio) == ("3", pytest.approx(0.7, rel=0.03))


def simulate(runs, factors, seed=0):
    """With 5% noise in each trial: the runs that blame an innocent commit alone, and those that find all culprits."""
    chance, blamed, complete = random.Random(seed), 0, 0
    for _ in range(runs):
        slower = dict(zip(chance.sample(range(1, 21), len(factors)), factors, strict=True))
        times = history(20, slower)
        alone = {int(each.commit) for each in search(times, noisily(times, chance, 0.05)) if not each.suspects}
        blamed += bool(alone - slower.keys())
        complete += alone == slower.keys()
    return blamed / runs, complete / runs


def test_a_change_near_the_least_share_is_followed_to_its_commit():
    times = history(20, {6: 1.19, 16: 2.3})
    found = [search(times, noisily(times, random.Random(seed), 0.03)) for seed in range(8)]
    named = [each for own in found for each in own if int(each.commit) < 16]
    assert len(named) >= 4 and all((each.commit, each.suspects) == ("6", []) for each in named)


def test_a_clear_slowdown_is_named_although_a_far_larger_one_dwarfs_it():
    times = history(20, {6: 1.17, 16: 2.7})
    for seed in range(5):
        found = search(times, noisily(times, random.Random(seed), 0.02))
        assert [(each.commit, each.suspects) for each in found] == [("6", []), ("16", [])]


def recorded(times, ask):
    answers = []
    culprits = search(times, lambda question: answers.append(ask(question)) or answers[-1])
    return Bisect("step_ms", list(times), answers=answers, culprits=culprits)


def test_a_slower_commit_that_noise_hides_is_in_a_range_that_is_listed():
    times, hidden = history(20, {4: 2.3, 15: 1.22}), 0
    for seed in range(12):
        found = recorded(times, noisily(times, random.Random(seed), 0.25))
        if any("15" in (each.commit, *each.suspects) for each in found.culprits):
            continue
        hidden += 1
        holding = [
            each.question for each in left_open(found) if int(each.question.before) < 15 <= int(each.question.after)
        ]
        assert holding
        said = "\n".join(line.text for line in answer_lines(result(), found))
        assert f"{holding[0].before}..{holding[0].after}: step_ms x" in said and "--rounds auto" in said
    assert hidden >= 3


def test_a_quiet_search_leaves_no_range_open():
    times = history(20, {4: 2.3, 15: 1.4})
    found = recorded(times, noisily(times, random.Random(0), 0.01))
    assert len(found.culprits) == 2 and not left_open(found)


def test_a_range_among_a_culprit_s_suspects_is_not_listed_again():
    halves = [Answer(Question(*ends, 0.1, "search"), unsettled=True) for ends in ("ab", "bc", "cd")]
    found = Bisect("step_ms", list("abcd"), answers=halves, culprits=[Culprit("c", "a", 1.3, (1.2, 1.4), ["b"])])
    assert left_open(found) == halves[2:]


@pytest.mark.parametrize(("factors", "runs", "found"), [((), 100, 0.98), ((1.05,), 51, 0.2), ((1.2, 1.3), 25, 0.85)])
def test_noise_seldom_blames_an_innocent_commit(factors, runs, found):
    blamed, complete = simulate(runs, factors)
    assert blamed < 0.02 and complete >= found
