import base64
import random
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from mlflow_bench.analysis.profiles import explain, match_lines
from mlflow_bench.record.profile import Profile, Site, Stack
from mlflow_bench.report.bisect import answer_lines
from mlflow_bench.report.blocks import Line, Picture, Table
from mlflow_bench.report.profile import profile_blocks
from mlflow_bench.results.bisect import Answer, Bisect, Culprit, Question
from mlflow_bench.results.model import VariantResult
from tests.support.results import result


def line(number, text, function="train", file="train.py"):
    return Site(file, function, number, text)


def variant(name, step_ms, times, peak_mib=100.0, **more):
    """Each line spends its time inside a library."""
    sites = [*times, Site("torch/nn/functional.py", "linear")]
    profile = Profile(sites, [Stack((at, len(times)), ms) for at, ms in enumerate(times.values())], **more)
    metrics = {"step_ms": step_ms, "peak_memory_mib": peak_mib}
    return VariantResult(name=name, status="finished", metrics=metrics, operators_clock="CPU", profile=profile)


@pytest.mark.parametrize(
    ("after", "is_same"),
    [
        (line(30, "x = model(batch)"), True),
        (line(5, "x = model(batch, cache=False)"), True),
        (line(9, "x = model(batch)", function="step"), True),
        (line(9, "x = model(batch)", file="loop.py"), True),
        (line(5, "time.sleep(1)"), False),
    ],
    ids=["moved down", "edited", "in another function", "in another file", "replaced"],
)
def test_a_line_is_followed_to_the_next_commit(after, is_same):
    before = line(5, "x = model(batch)")
    assert (match_lines([before], [after])[before] == after) == is_same


def test_inserting_lines_changes_no_row_of_the_others():
    generator = random.Random(0)
    for _ in range(50):
        texts = [f"x = layer_{generator.randrange(4)}(x)" for _ in range(8)]
        before = {line(at, text): generator.uniform(1, 9) for at, text in enumerate(texts, 1)}
        new = generator.randrange(1, 9)
        after = {line(site.line + (site.line >= new), site.text): ms for site, ms in before.items()}
        found = explain(variant("a", 50, before), variant("b", 80, after | {line(new, "copy = x.clone()"): 30}))
        assert [(row.name, row.change) for row in found.lines if row.change] == [(f"train.py:{new}", 30)]
        assert found.slower_lines() == found.lines[:1]


def test_the_rows_add_up_to_the_measured_difference():
    slow = 'if a < b: print("</svg><script>\x07")' + " " * 200 + "#"
    before = {line(1, "load()"): 10, line(2, "fit()"): 20}
    after = {line(1, slow): 25, line(2, "load()"): 10.1, line(3, "fit()"): 18}
    _, table, picture = profile_blocks([variant("a", 31, before), variant("b", 56, after)])
    assert [(row[0].split()[0], row[-1]) for row in table.rows] == [
        ("train.py:1", "+25.00"),
        ("train.py:3", "-2.00"),
        ("remainder", "+2.00"),
        ("step_ms,", "+25.00"),
    ]
    assert table.width <= 120
    assert isinstance(picture, Picture)
    drawn = ElementTree.fromstring(base64.b64decode(picture.uri.partition(",")[2]))
    assert {each.tag.partition("}")[2] for each in drawn} == {"rect", "text"}
    assert any(each.text and each.text.startswith("train.py:1 +25.0 ms if a < b") for each in drawn)


def test_a_culprit_names_the_line_that_its_slow_one_took_the_place_of():
    before = variant("a", 26, {line(1, "y = fused(x)"): 16, line(9, "update()"): 10})
    after = variant("b", 52, {line(4, "out = (q @ k).softmax(-1)"): 43, line(9, "update()"): 9})
    sides = [each.model_copy(update={"case_label": "bad"}) for each in (before, after)]
    ends = Answer(Question("good", "bad", 0.02, "ends"), True, 2, (1.9, 2.1))
    found = Bisect("step_ms", ["good", "bad"], answers=[ends], culprits=[Culprit("bad", "good", 2, (1.9, 2.1), [])])
    _, *code, _ = answer_lines(result(*sides), found)
    assert [each.text.split()[:2] for each in code] == [["train.py:4", "+43.0"], ["train.py:1", "-16.0"]]
    # Here no rounds have shown the step to be slower, so the lines do not explain a slower start.
    assert len(answer_lines(result(*sides), replace(found, metric="first_step_s"))) == 2


def test_more_memory_names_the_stage_and_the_line():
    times = {line(1, "x = x.float()"): 1}
    lean = variant("lean", 1, times, 100, stages_mib={"forward": 100, "backward": 90}, held_mib=[(0, 10)])
    fat = variant("fat", 1, times, 150, stages_mib={"forward": 110, "backward": 150}, held_mib=[(0, 55)])
    blocks = profile_blocks([lean, fat])
    assert Line("fat needs 50.0 MiB more, and peaks in the stage backward.") in blocks
    assert [row[-1] for row in blocks[-1].rows] == ["+45.00", "+5.00", "+50.00"]
    assert [row.name for row in explain(lean, fat).larger_lines()] == ["train.py:1"]
    assert not any("MiB" in each.header[0] for each in profile_blocks([lean, lean.model_copy()]) if type(each) is Table)


def test_a_stored_profile_of_operators_alone_is_still_shown():
    old = VariantResult(name="a", status="finished", operators_clock="CPU time", operators_ms={"aten::mm": 2.0})
    assert profile_blocks([old])[1].rows == [["aten::mm", "2.00"]]
