"""What is said of a bisection."""

import math

from mlflow_bench.analysis.bisect import left_open
from mlflow_bench.analysis.profiles import explain
from mlflow_bench.report import words
from mlflow_bench.report.blocks import Block, Heading, Line, Table, first_lines
from mlflow_bench.results.bisect import Answer, Bisect, Culprit
from mlflow_bench.results.model import Result

_MOST_LISTED = 10
_SMALLEST_SHARE = 0.2  # Of the largest line. The profile is one trial, so smaller ones may be noise.
_PASSED_OVER = "passed over"
_PURPOSES = {"ends": "the two ends", "search": "search", "confirm": "fresh rounds"}


def answer_lines(result: Result, found: Bisect) -> list[Line]:
    ends = found.answers[0]
    span = f"From {found.commits[0][:10]} to {found.commits[-1][:10]}"
    if ends.broken:
        return [
            Line(f"Both ends need a sound figure. {_commit(found, c)} has none: {why}", "worse")
            for c, why in ends.broken.items()
        ]
    change = _change(found, ends)
    if not ends.worse:
        return [Line(f"{span}, {_no_regression(result, found)}: {change}. No commit was searched.")]
    lines = [line for culprit in found.culprits for line in _culprit_lines(result, found, culprit)]
    whole = f"{span}, {words.count(len(found.commits) - 1, 'commit')}: {change}."
    if result.status == "interrupted":
        done = words.count(len(found.answers), "comparison")
        lines += [Line(whole), Line(f"The search was interrupted after {done}.", "warning")]
    elif not found.culprits:
        lines += [Line("No commit is named, since fresh rounds did not confirm the change.", "warning"), Line(whole)]
    else:
        named = math.prod(each.ratio for each in found.culprits)
        lines.append(Line(f"{whole} The commits above account for x{named:.2f}."))
    lines += _open_lines(found)
    reasons = {commit: why for each in found.answers for commit, why in each.broken.items()}
    skipped = [
        Line(f"Skipped {_commit(found, c)}: {words.shortened(why, 200)}", "warning") for c, why in reasons.items()
    ]
    return lines + first_lines(skipped, _MOST_LISTED, "skipped commits")


def comparisons(found: Bisect) -> list[Block]:
    rows = [
        [_PURPOSES[each.question.purpose], each.question.before[:10], each.question.after[:10], *_cells(each)]
        for each in found.answers
    ]
    header = ["comparison", "before", "after", "rounds", "ratio", "95% interval", "answer"]
    tones = ["worse" if each.worse else "" for each in found.answers]
    passed = [each for each in found.answers if each.ratio and not (each.worse or each.unsettled)]
    limits = dict.fromkeys(f"{each.question.limit:.1%}" for each in passed)
    notes = [Line(f"{_PASSED_OVER}: not shown to be over {' or '.join(limits)} worse.", "note")] if limits else []
    return [Heading(f"bisect: {found.metric}"), Table(header, rows, range(3, 6), tones), *notes]


def progress_line(found: Bisect, answer: Answer) -> str:
    question = answer.question
    figures = "" if answer.broken else f"{_change(found, answer)}, "
    return (
        f"comparison {len(found.answers)}, {question.before[:10]} to {question.after[:10]}: {figures}{_outcome(answer)}"
    )


def _no_regression(result: Result, found: Bisect) -> str:
    verdict = next(each.verdict for each in result.comparisons if each.metric == found.metric)
    if verdict == "better":
        return "it got better, and bisect looks for what got worse"
    return "the rounds show no difference" if verdict == "inconclusive" else "the ends do not differ beyond the margin"


def _open_lines(found: Bisect) -> list[Line]:
    ranges = [
        Line(f"  {each.question.before[:10]}..{each.question.after[:10]}: {_change(found, each)}")
        for each in left_open(found)
    ]
    head = Line(
        "Noise may hide a worse commit in these ranges. To settle one, bisect it with --rounds auto.", "warning"
    )
    return [head, *first_lines(ranges, _MOST_LISTED, "ranges")] if ranges else []


def _culprit_lines(result: Result, found: Bisect, culprit: Culprit) -> list[Line]:
    change = _change(found, culprit)
    if not culprit.suspects:
        lines = [Line(f"{_commit(found, culprit.commit)}: {change}", "worse")]
    else:
        group = [*culprit.suspects, culprit.commit]
        listed = [Line(f"  {_commit(found, each)}{' (skipped)' if each in found.skipped else ''}") for each in group]
        head = f"These {len(group)} commits could not be told apart. Together: {change}"
        lines = [Line(head, "worse"), *listed[:_MOST_LISTED]]
        if listed[_MOST_LISTED:]:
            lines.append(Line(f"  and more: git log {culprit.before[:10]}..{culprit.commit[:10]}"))
    return lines + _code_lines(result, found, culprit)


def _code_lines(result: Result, found: Bisect, culprit: Culprit) -> list[Line]:
    """Name the lines that got slower, or for a metric of memory those that hold more.

    Those that gave some of it back follow, or a line that took another's place would seem to cost all of its time.
    """
    sides = result.cases().get(culprit.case_label, [])
    if len(sides) != 2 or not (profile := explain(*sides)):
        return []
    meanings = sides[0].meanings
    is_memory = meanings[found.metric].is_memory
    # The profile shows only the steps. If they are no worse, as when the start got slower, its differences are noise.
    worse = {c.metric for c in result.comparisons if c.case_label == culprit.case_label and c.verdict == "worse"}
    if not (is_memory or meanings.is_per_step(found.metric) or "step_ms" in worse):
        return []
    rows, unit = (profile.larger_lines(), "MiB") if is_memory else (profile.slower_lines(), "ms")
    least = _SMALLEST_SHARE * rows[0].change if rows else math.inf
    large = [row for row in rows if row.change >= least]
    large += [row for row in (profile.held if is_memory else profile.lines) if row.text and -row.change >= least][:2]
    return [Line(f"  {row.name}  {row.change:+,.1f} {unit}  {words.shortened(row.text, 88)}") for row in large]


def _cells(answer: Answer) -> list[str]:
    if not (answer.ratio and answer.ci):
        return ["", "", "", _outcome(answer)]
    ratio = f"{answer.ratio:.3f}{words.per(answer.per)}"
    outcome = "worse" if answer.worse else "unsettled" if answer.unsettled else _PASSED_OVER
    return [str(answer.rounds), ratio, "{:.3f} to {:.3f}".format(*answer.ci), outcome]


def _outcome(answer: Answer) -> str:
    if answer.broken:
        return f"{' and '.join(each[:10] for each in answer.broken)} skipped"
    return "worse" if answer.worse else f"not shown to be over {answer.question.limit:.1%} worse"


def _commit(found: Bisect, commit: str) -> str:
    return f'{commit[:10]} "{words.shortened(found.subjects.get(commit, ""), 72)}"'


def _change(found: Bisect, of: Answer | Culprit) -> str:
    ratio = f"x{of.ratio:.2f} ({of.ci[0]:.2f} to {of.ci[1]:.2f})" if of.ratio and of.ci else "has no ratio"
    return f"{found.metric}{words.per(of.per)} {ratio}"
