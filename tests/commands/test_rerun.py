import json
import subprocess

import pytest

from mlflow_bench.commands.compare import compare
from mlflow_bench.runner.saved_code import save_patch

TRAIN = """
    import json, time
    import helper
    size = json.load(open("config.json"))["size"]
    json.dump({}, open("written.json", "w"))
    def step(): time.sleep(0.001)
    for _ in range(9): step()
"""
WORKLOAD = """
    import json
    from dataclasses import dataclass
    from mlflow_bench import workload

    @dataclass
    class Config:
        scale: int = 1

    @workload(steps={steps}, warmup=0, rounds=1, sensors="none")
    def sized(config: Config, trial):
        trial.record(size=config.scale * json.load(open("config.json"))["size"], drawn=trial.seed)
        for step in trial.steps():
            pass
"""


def git(folder, *arguments):
    who = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    return subprocess.check_output(["git", *who, *arguments], cwd=folder, text=True).strip()


@pytest.fixture
def first(bench):
    """A repository, with the bench in one of its folders."""
    bench.write("first/job/bench.py", WORKLOAD.format(steps=2))
    bench.write("first/job/suite.yaml", "workload: bench.py\nscale: 2\n")
    bench.write("first/job/config.json", '{"size": 3}')
    top = bench.folder / "first"
    git(top, "init", "-qb", "main"), git(top, "add", "."), git(top, "commit", "-qm", "Begin")
    bench.env["MLFLOW_TRACKING_URI"] = bench.uri
    bench.folder = top / "job"
    return top


def move_to_a_clone_that_moved_on(bench, first):
    second = first.with_name("second")
    git(first, "clone", "-q", str(first), str(second))
    git(second, "rm", "-q", "job/bench.py", "job/suite.yaml")
    (second / "job/config.json").write_text('{"size": 100}')
    git(second, "commit", "-qam", "Move on")
    bench.folder, bench.env["MLFLOW_BENCH_HOME"] = second, str(first.with_name("empty-home"))
    return second


def again(bench, reference, *options):
    text = bench.command("rerun", reference, "--yes", "--output=again.json", *options).text
    result = json.loads((bench.folder / "again.json").read_text())
    (bench.folder / "again.json").unlink()
    return text, result


def test_a_run_is_repeated_from_its_id_in_another_clone_with_its_saved_changes(bench, first):
    bench.write("config.json", '{"size": 5}')
    stored = bench.run("suite.yaml", "--seed=7", "--save_code", track=True).result
    second = move_to_a_clone_that_moved_on(bench, first)
    before = git(second, "for-each-ref"), git(second, "status", "--porcelain")
    text, result = again(bench, stored["variants"][0]["run_id"], "--offline")
    [variant] = result["variants"]
    assert (variant["metrics"]["size"], variant["metrics"]["drawn"], variant["params"]["steps"]) == (10, 7, 2)
    assert variant["fingerprint"] == stored["variants"][0]["fingerprint"]
    assert result["provenance"]["rerun_of"] == stored["run_id"]
    assert "applied to job/config.json" in text and "differs:" not in text and "step_ms" in text
    assert (git(second, "for-each-ref"), git(second, "status", "--porcelain")) == before


def test_it_asks_first_and_says_what_was_not_saved(bench, first):
    bench.write("config.json", '{"size": 5}')
    bench.run(first / "job/bench.py")
    stored = (bench.folder / "result.json").rename(first.with_name("stored.json"))
    assert not list(first.parent.glob("home/**/code.patch"))
    move_to_a_clone_that_moved_on(bench, first)
    asked = bench.command("rerun", stored, code=2).text
    assert f"run {bench.folder}/job/bench.py" in asked and "--yes" in asked and "--output" not in asked
    assert "differs: config.json had uncommitted changes" in asked and not first.with_name("empty-home").exists()
    _, result = again(bench, stored, "--scale=4", "--offline")
    assert result["variants"][0]["metrics"]["size"] == 12
    bench.folder = first.parent
    assert "change to a clone" in bench.command("rerun", stored, "--yes", code=2).text


def test_refs_mean_the_commits_that_they_meant(bench, first):
    git(first, "switch", "-qc", "topic")
    bench.write("config.json", '{"size": 4}')
    git(first, "commit", "-qam", "Grow")
    bench.run("bench.py", "--vary=git_ref=main,HEAD")
    stored = (bench.folder / "result.json").rename(first.with_name("stored.json"))
    move_to_a_clone_that_moved_on(bench, first)
    _, result = again(bench, stored, "--offline")
    assert {v["name"]: v["metrics"]["size"] for v in result["variants"]} == {"git_ref=main": 3, "git_ref=HEAD": 4}
    given_now = bench.command("rerun", stored, "--vary=git_ref=main,HEAD~1", code=2).text
    assert "is the commit" not in given_now.replace("git_ref=HEAD is the commit", "")


def test_paths_into_the_first_clone_lead_into_this_one(bench, first):
    bench.write("train.py", TRAIN.replace('"config.json"', "__import__('sys').argv[1]")), bench.write("helper.py", "")
    git(first, "add", "."), git(first, "commit", "-qm", "Train")
    options = ["--script=train.py", "--step_at=train:step", "--rounds=1", "--steps=2", "--sensors=none"]
    before = bench.run("script", *options, "--", first / "job/config.json").result
    stored = (bench.folder / "result.json").rename(first.with_name("stored.json"))
    move_to_a_clone_that_moved_on(bench, first)
    (first / "job/config.json").unlink()
    text, after = again(bench, stored, "--offline")
    files = [{n: d for n, d in each["variants"][0]["provenance"].items() if "file." in n} for each in (before, after)]
    assert files[0] == files[1] and "file.config.json" in files[0] and "set up differently" not in text


def test_compare_lists_changed_files_and_variables(bench, first):
    bench.write("train.py", TRAIN), bench.write("helper.py", "")
    options = ["--script=train.py", "--step_at=train:step", "--rounds=1", "--steps=2", "--sensors=none"]
    bench.run("script", *options)
    before = (bench.folder / "result.json").rename(first.with_name("before.json"))
    bench.write("config.json", '{"size": 5}'), bench.write("helper.py", "x = 1")
    after = bench.run("script", *options, env={"MALLOC_ARENA_MAX": "1", "NCCL_ALGO": "Ring", "EDITOR": "ed"}).result
    files = {name for name in after["variants"][0]["provenance"] if name.startswith("file.")}
    assert files == {"file.train.py", "file.helper.py", "file.config.json"}
    differences = {each.what for each in compare([str(before), str(bench.folder / "result.json")]).differences}
    assert differences >= {"file.helper.py", "file.config.json", "env.MALLOC_ARENA_MAX", "env.NCCL_ALGO"}
    assert not differences & {"file.train.py", "env.EDITOR"}


def test_saved_code_has_new_files_that_were_read_and_no_secret(bench, first):
    new, ignored = bench.write("new *.py", "a = 1"), bench.write("private.json", "{}")
    bench.write("unread.py", "b = 1"), bench.write(".gitignore", "private.json")
    bench.write("suite.yaml", f"token: hf_{'a' * 34}")
    assert save_patch(first, [new, ignored], first.with_name("patch")) == ["job/suite.yaml"]
    assert git(first, "apply", "--numstat", str(first.with_name("patch"))) == "1\t0\tjob/new *.py"
