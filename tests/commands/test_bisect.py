import json

import pytest

from mlflow_bench import Refusal
from mlflow_bench.commands.bisect import command
from mlflow_bench.plan.commits import branches, chain
from tests.commands.test_rerun import git

# Its figure is made up, so that the test does not depend on the machine.
WORKLOAD = """
    import os, signal
    from dataclasses import dataclass
    from pathlib import Path
    from mlflow_bench import workload

    @dataclass
    class Config:
        trap: str = ""

    @workload(steps=1, warmup=0, rounds=2, schedule="sequential")
    def costly(config: Config, trial):
        if Path("broken").exists():
            raise ValueError("planted")
        if Path("costs/b").exists() and not Path("end").exists() and os.path.exists(config.trap):
            os.remove(config.trap)
            os.kill(os.getppid(), signal.SIGINT)
        for step in trial.steps():
            step.log(wait_ms=sum(int(each.read_text()) for each in Path("costs").iterdir()))
"""


@pytest.fixture
def commits(bench):
    """start - broken - merge - end, where the merge brings a note and then a slower commit."""
    found, top = {}, bench.folder / "repository"

    def commit(subject, files):
        for name, text in files.items():
            bench.write(f"repository/{name}", text)
        git(top, "add", "-A"), git(top, "commit", "-qm", subject)
        found[subject] = git(top, "rev-parse", "HEAD")

    git(bench.folder, "init", "-qb", "main", "repository")
    commit("start", {"bench.py": WORKLOAD, "costs/a": "10"})
    git(top, "switch", "-qc", "topic")
    commit("note", {"notes": ""}), commit("slower", {"costs/b": "5"})
    git(top, "switch", "-q", "main")
    commit("broken", {"broken": ""})
    (top / "broken").unlink()
    commit("mended", {})
    git(top, "merge", "-q", "--no-commit", "--no-ff", "topic")
    commit("merge", {}), commit("end", {"end": ""})
    bench.env["MLFLOW_TRACKING_URI"], bench.folder = bench.uri, top
    return found


def test_a_culprit_inside_a_merge_is_found_across_an_interruption(bench, commits):
    trap, output = bench.write("../trap", "").resolve(), bench.folder.with_name("result.json")
    options = ["--metric=wait_ms", f"--trap={trap}", f"--output={output}", "--offline"]
    bench.command("bisect", "HEAD~4..", "bench.py", *options, code=130)
    first = json.loads(output.read_text())
    assert first["status"] == "interrupted" and not first["bisect"]["culprits"]
    text = bench.command("resume").text
    result = json.loads(output.read_text())
    [culprit] = result["bisect"]["culprits"]
    assert (culprit["commit"], culprit["suspects"], culprit["ratio"]) == (commits["slower"], [], pytest.approx(1.5))
    assert result["id"] == first["id"] and "comparison 1," not in text
    assert f'{commits["slower"][:10]} "slower": wait_ms x1.50' in text
    assert git(bench.folder, "status", "--porcelain") == ""

    bench.command("sync")
    [parent] = bench.runs("benchmark").values()
    assert parent.info.status == "FINISHED" and "slower" in parent.data.tags["mlflow.note.content"]
    assert {"bisect.png", "report.html"} <= {each.path for each in bench.client().list_artifacts(parent.info.run_id)}


@pytest.mark.parametrize(("metric", "at_once"), [("step_ms", True), ("wait_ms", False)])
def test_a_search_sets_up_both_trials_at_once_unless_the_metric_may_come_from_the_set_up(bench, metric, at_once):
    git(bench.folder, "init", "-qb", "main")
    source = """
        from dataclasses import dataclass
        from mlflow_bench import workload

        @dataclass
        class Config:
            pass

        @workload(steps=1, warmup=1, rounds=2, schedule="lockstep")
        def costly(config: Config, trial):
            for _ in range(2):
                trial.begin_step().end(time_ms=COST)
            trial.record(wait_ms=COST)
    """
    for number, cost in enumerate([10, 20, 20]):
        bench.write("bench.py", source.replace("COST", f"{cost} + 0 * {number}"))
        git(bench.folder, "add", "bench.py"), git(bench.folder, "commit", "-qm", f"Change {number}")
    assert '"Change 1"' in bench.command("bisect", "HEAD~2..", "bench.py", f"--metric={metric}", "--offline").text

    def starts_at_once(folder):
        events = [json.loads(line)["event"] for line in (folder / "journal.jsonl").read_text().splitlines()]
        return "trial trial" in " ".join(each for each in events if each in ("trial", "step"))

    [ends] = bench.folders()
    search, confirm = ends / "comparisons/1", ends / "comparisons/2"
    assert list(map(starts_at_once, (ends, search, confirm))) == [False, at_once, False]


def test_ends_that_do_not_differ_or_do_not_run_are_said_to(bench, commits):
    options = ["bench.py", "--metric=wait_ms", "--offline"]
    assert "do not differ" in bench.command("bisect", "HEAD~1..HEAD", *options).text
    assert "planted" in bench.command("bisect", "HEAD~3..HEAD", *options, code=1).text


def test_chains_follow_first_parents_and_begin_where_the_ends_parted(bench, commits):
    subjects = {commit: subject for subject, commit in commits.items()}

    def between(old, new):
        return [subjects[each] for each in chain(bench.folder, commits[old], commits[new])]

    assert between("start", "end") == ["start", "broken", "mended", "merge", "end"]
    assert between("note", "end") == ["note", "slower", "merge", "end"]
    assert between("mended", "slower") == ["start", "note", "slower"]
    [merged] = branches(bench.folder, commits["merge"], commits["mended"])
    assert [subjects[each] for each in merged] == ["start", "note", "slower"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("HEAD bench.py", "give two commits"),
        ("HEAD..HEAD~1 bench.py", "older commit first"),
        ("mian..HEAD bench.py", "did you mean 'main'"),
        ("HEAD~1..HEAD bench.py --vary seed=1,2", "leave out vary"),
        ("HEAD~1..HEAD bench.py --matrix seed=1,2", "one case"),
        ("HEAD~1..HEAD bench.py --metric stepms", "step_ms"),
    ],
)
def test_bad_input_is_refused(bench, commits, monkeypatch, line, message):
    monkeypatch.chdir(bench.folder)
    with pytest.raises(Refusal, match=message):
        command.main(line.split(), standalone_mode=False)
