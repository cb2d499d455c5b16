"""The regression gate."""

from collections.abc import Mapping, Sequence

from mlflow_bench.analysis.intervals import holm
from mlflow_bench.keys import lower_is_better
from mlflow_bench.results.model import Comparison, GateCheck, Outcome


def check_gates(
    comparisons: Sequence[Comparison], thresholds: Mapping[str, float], *, fail_inconclusive: bool = False
) -> list[GateCheck]:
    """A gate trips when its metric is confidently worse, after Holm's correction, and by over its threshold.

    One that cannot be judged fails too.
    """
    gated = [each for each in comparisons if each.metric in thresholds]
    significant = holm([1.0 if each.p_value is None else each.p_value for each in gated])
    return [
        _check(each, thresholds[each.metric], confident, fail_inconclusive)
        for each, confident in zip(gated, significant, strict=True)
    ]


def _check(comparison: Comparison, threshold: float, confident: bool, fail_inconclusive: bool) -> GateCheck:
    outcome: Outcome
    if comparison.ratio is None or comparison.ci is None or comparison.p_value is None:
        outcome, detail = "unjudged", f"cannot be judged: {comparison.note}"
    else:
        sign = 1 if lower_is_better(comparison.metric) else -1
        worse_by = sign * (comparison.ratio - 1)
        at_worst = max(sign * (end - 1) for end in comparison.ci)
        if confident and worse_by > threshold:
            outcome, detail = "tripped", f"worse by {worse_by:.1%}"
        elif at_worst <= threshold:
            outcome, detail = "passed", f"at most {at_worst:.1%} worse" if at_worst > 0 else "not worse"
        else:
            outcome, detail = (
                "inconclusive",
                f"not confidently over the threshold, but may be up to {at_worst:.1%} worse",
            )
    return GateCheck(
        **comparison.model_dump(include={"case", "case_label", "baseline", "candidate", "metric"}),
        threshold=threshold,
        outcome=outcome,
        fails=outcome in ("tripped", "unjudged") or (fail_inconclusive and outcome == "inconclusive"),
        detail=detail,
    )
