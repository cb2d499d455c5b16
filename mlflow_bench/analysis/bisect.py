"""Finding the commits that made a metric worse, from paired comparisons of two commits at a time.

A chain of commits is split in two, and each half that holds a good share of the change is searched. So several
culprits are found, in a number of comparisons that grows with the logarithm of the number of commits. The search
only proposes: nothing is named unless a comparison with fresh rounds confirms it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from mlflow_bench.results.bisect import Answer, Bisect, Culprit, Purpose, Question
from mlflow_bench.results.model import GateCheck, Result
from mlflow_bench.results.soundness import problems

# A chain is searched if it holds over this share of the whole change, on a log scale.
SHARE = 1 / 6
Chain = Sequence[str]


def gate_for(question: Question, metric: str, *, lower_is_better: bool) -> str:
    """Make the gate whose benchmark runs until the question is settled."""
    share = question.limit if lower_is_better else question.limit / (1 + question.limit)
    return f"{metric}:{100 * share:.4f}%"


def answer_from(question: Question, result: Result, metric: str, why: Callable[..., str]) -> Answer:
    """Read the judged benchmark of the two commits. `why` words a variant's problems."""
    sides = zip((question.before, question.after), result.variants, strict=True)
    if broken := {commit: each.reason or why(found) for commit, each in sides if (found := problems(metric, each))}:
        return Answer(question, broken=broken)
    compared = next((each for each in result.comparisons if each.metric == metric), None)
    if compared is None or compared.ci is None or compared.problems:
        return Answer(
            question, broken={question.after: why(compared.problems if compared else []) or "it has no ratio"}
        )
    # A gate that runs out of rounds fails on suspicion, which is no ground for naming a commit.
    is_sure = not compared.ci[0] <= 1 <= compared.ci[1]
    # The limit spares the rounds that ruling out a small change would take. One that has shown anyway is followed.
    least = question.limit if question.purpose == "ends" else question.limit / 2
    worse = is_sure and any(each.outcome == "tripped" or _is_over(each, least) for each in result.gates)
    unsettled = not worse and any(each.outcome != "passed" for each in result.gates)
    return Answer(question, worse, compared.ratio, compared.ci, compared.rounds, per=compared.per, unsettled=unsettled)


def _is_over(check: GateCheck, share: float) -> bool:
    return check.relative and check.value is not None and check.value > share


def left_open(found: Bisect) -> list[Answer]:
    """Find the ranges that were neither cleared nor named, and so may hold another culprit."""
    named = [{each.before, *each.suspects, each.commit} for each in found.culprits]
    last = {(each.question.before, each.question.after): each for each in found.answers}
    return [each for ends, each in last.items() if each.unsettled and not any(own.issuperset(ends) for own in named)]


def levels(found: Bisect) -> dict[str, float]:
    """Chain the ratios, to place each commit that was measured against the good one."""
    known = {found.commits[0]: 1.0}
    for each in found.answers:
        if each.ratio and each.question.before in known:
            known.setdefault(each.question.after, known[each.question.before] * each.ratio)
    return known


class Search:
    """Given the same answers it asks the same questions, so it can be resumed.

    Args:
        ask: Runs one comparison.
        branches: From a commit and its parent to the chains that it merged in, each from its fork on.
        margin: A smaller change is no change.
    """

    def __init__(
        self, ask: Callable[[Question], Answer], branches: Callable[[str, str], Sequence[Chain]], margin: float
    ) -> None:
        self._ask, self._branches, self._margin = ask, branches, margin
        self._good_share = 0.0
        self._broken: set[str] = set()

    def run(self, chain: Chain) -> list[Culprit]:
        """`chain` goes from the good commit to the bad one, each a parent of the next."""
        ends = self._compare(chain, "ends", self._margin)
        if not ends.worse:
            return []
        self._good_share = SHARE * _size(ends)
        return self._explore(chain, _size(ends))

    def _explore(self, chain: Chain, size: float) -> list[Culprit]:
        """`size` is the change that the chain is thought to hold. If no part of it is guilty, the whole may be."""
        # A change that only just passed the limit would fail it again half of the time, so its parts get a lower one.
        limit = max(math.expm1(min(self._good_share, max(size, self._good_share) / 2)), self._margin)
        merged = self._branches(chain[1], chain[0]) if len(chain) == 2 else ()
        found = self._in_halves(chain, size, limit)
        if found := found or [each for branch in merged for each in self._if_worse(branch, limit)]:
            return found
        answer = self._compare(chain, "confirm", limit)
        if not (answer.worse and answer.ratio and answer.ci):
            return []
        untried = [pair[1] for branch in merged for pair in pairwise(branch) if self._broken.intersection(pair)]
        return [Culprit(chain[-1], chain[0], answer.ratio, answer.ci, [*chain[1:-1], *untried], answer.per)]

    def _in_halves(self, chain: Chain, size: float, limit: float) -> list[Culprit]:
        while middle := self._middle(chain):
            earlier, later = chain[: middle + 1], chain[middle:]
            first = self._compare(earlier, "search", limit)
            if chain[middle] in first.broken:
                continue
            # Then it must be in the other half. A single commit is measured all the same, so that two tests must err.
            if not first.worse and len(later) > 2 and size > 2 * max(self._good_share, math.log1p(limit)):
                return self._explore(later, size)
            found = self._explore(earlier, _size(first)) if first.worse else []
            return found + self._if_worse(later, limit)
        return []

    def _middle(self, chain: Chain) -> int | None:
        """Halve the longest stretch without a broken commit, since those come in runs."""
        stops = [0, *(at for at in range(1, len(chain) - 1) if chain[at] in self._broken), len(chain) - 1]
        start, end = max(pairwise(stops), key=lambda pair: pair[1] - pair[0])
        return (start + end) // 2 if end - start > 1 else None

    def _if_worse(self, chain: Chain, limit: float) -> list[Culprit]:
        answer = self._compare(chain, "search", limit)
        if answer.broken:  # As a merged branch's last commit may be.
            rest = [each for each in chain if each not in answer.broken]
            return self._if_worse(rest, limit) if len(rest) > 1 else []
        return self._explore(chain, _size(answer)) if answer.worse else []

    def _compare(self, chain: Chain, purpose: Purpose, limit: float) -> Answer:
        answer = self._ask(Question(chain[0], chain[-1], limit, purpose))
        self._broken |= answer.broken.keys()
        return answer


def _size(answer: Answer) -> float:
    return abs(math.log(answer.ratio or 1))
