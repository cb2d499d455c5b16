"""What this release stored must open in every later one. The files are real runs, less paths and most packages."""

import json

import pytest

from mlflow_bench.actions.sources import load_path
from tests.support.results import STORED


def holds(whole, part):
    """Whether all of `part` is in `whole`, which may have gained fields."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", sorted(STORED.glob("*.json")), ids=lambda path: path.stem)
def test_a_result_file_opens_whole(path):
    assert holds(json.loads(load_path(path).to_json()), json.loads(path.read_text()))


def test_a_journal_gives_the_figures_and_fingerprints_that_it_gave():
    replayed, stored = load_path(STORED / "mlx_cce.jsonl"), load_path(STORED / "mlx_cce.json")
    for ours, theirs in zip(replayed.variants, stored.variants, strict=True):
        assert {name: ours.metrics[name] for name in theirs.metrics} == pytest.approx(theirs.metrics)
        assert ours.fingerprint == theirs.fingerprint
    assert [each.verdict for each in replayed.comparisons] == [each.verdict for each in stored.comparisons]
