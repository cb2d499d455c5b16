import os
import shutil
import subprocess
import sys
import venv

import pytest

from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.probes.git import code_name
from mlflow_bench.runner.header import code_digest
from tests.support.bench import ROOT

BENCH = """
    from dataclasses import dataclass
    from mlflow_bench import Trial, workload

    @dataclass(frozen=True)
    class Config:
        size: int = 1

    @workload(steps=2, warmup=0, rounds=1)
    def mine(config: Config, trial: Trial) -> None:
        from mylib import core
        trial.record(edition=core.EDITION)
        for step in trial.steps():
            core.work()
"""
CORE = "import time\nEDITION = {edition}\ndef work():\n    time.sleep({seconds})\n"
SPAWNS = """
    import multiprocessing, pathlib, sys
    from mylib import core
    def load(): return core.EDITION
    def step(): pass
    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pathlib.Path(sys.argv[1]).write_text(str(pool.apply(load)))
        while True: step()
"""
# What `pip install -e` leaves for a layout that a path entry cannot express.
FINDER = """
import sys
from importlib.machinery import PathFinder
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [{source!r}]) if name == "mylib" else None
sys.meta_path.append(Finder)
"""


def git(bench, *args):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *args]
    return subprocess.check_output(command, cwd=bench.folder, text=True).strip()


def commit(bench, files):
    for name, text in files.items():
        bench.write(name, text)
    git(bench, "add", *files)
    git(bench, "commit", "-qm", "change")
    return git(bench, "rev-parse", "HEAD")


@pytest.fixture
def repository(bench):
    git(bench, "init", "-qb", "main")
    files = {"bench.py": BENCH, "src/mylib/__init__.py": "", "src/mylib/core.py": CORE.format(edition=1, seconds=0.05)}
    first = commit(bench, files)
    git(bench, "checkout", "-qb", "change")
    return first


@pytest.mark.parametrize("install", ["path entry", "finder", "copy"])
def test_each_variant_imports_its_own_commit_however_the_package_is_installed(bench, repository, install):
    second = commit(bench, {"src/mylib/core.py": CORE.format(edition=2, seconds=0), "spawns.py": SPAWNS})
    bench.write("src/mylib/core.py", CORE.format(edition=3, seconds=0))
    venv.create(bench.folder / "env")
    [site] = (bench.folder / "env").glob("lib/*/site-packages")
    source = str(bench.folder / "src")
    if install == "copy":
        subprocess.check_call(["cp", "-r", f"{source}/mylib", site])
    else:
        (site / "editable_finder.py").write_text(FINDER.format(source=source))
        (site / "mylib.pth").write_text(source if install == "path entry" else "import editable_finder")
    before = git(bench, "status", "--porcelain", "-uno"), git(bench, "worktree", "list")

    outcome = bench.run("bench.py", "--vary", "git_ref=main,HEAD,none", "--python", "env/bin/python")

    assert [v["metrics"]["edition"] for v in outcome.result["variants"]] == [1, 2, 3]
    assert [v["provenance"].get("git_commit") for v in outcome.result["variants"]] == [repository, second, None]
    assert outcome.result["provenance"]["git_dirty"] == "true"
    assert len({v["fingerprint"] for v in outcome.result["variants"]}) == 1
    assert "uncommitted changes" in outcome.text
    options = ["--script=spawns.py", "--step_at=spawns:step", "--python=env/bin/python", *ONCE]
    bench.run("script", "--git_ref=main", *options, "--", bench.folder / "seen")
    assert (bench.folder / "seen").read_text() == "1"
    assert (git(bench, "status", "--porcelain", "-uno"), git(bench, "worktree", "list")) == before


def test_the_gate_example_fails_a_slower_commit_and_passes_a_comment(bench, repository):
    def gate():
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        command = ["bash", ROOT / "examples/pull_request_gate.sh", "bench.py", "main", "--steps=10", "--offline"]
        return subprocess.run(command, cwd=bench.folder, env=bench.env | {"PATH": path}, capture_output=True, text=True)

    commit(bench, {"bench.py": BENCH.replace(", rounds=1", "")})
    commit(bench, {"src/mylib/core.py": "# A comment.\n" + CORE.format(edition=1, seconds=0.05)})
    passed = gate()
    assert passed.returncode == 0, passed.stdout + passed.stderr
    commit(bench, {"src/mylib/core.py": CORE.format(edition=1, seconds=0.06)})
    failed = gate()
    assert failed.returncode == 3, failed.stdout + failed.stderr
    comment = (bench.folder / "benchmark.md").read_text()
    assert "gate FAILED on step_ms:5%" in comment and "core.py:" in comment and "core.py:" not in passed.stdout


def test_a_commit_keeps_its_own_defaults_unless_the_user_sets_them(bench, repository):
    commit(bench, {"bench.py": BENCH.replace("size: int = 1", "size: int = 2")})
    left_alone = bench.run("bench.py", "--vary", "git_ref=main,HEAD")
    assert [v["params"]["size"] for v in left_alone.result["variants"]] == [1, 2]
    chosen = bench.run("bench.py", "--vary", "git_ref=main,HEAD", "--size", "7")
    assert [v["params"]["size"] for v in chosen.result["variants"]] == [7, 7]


def test_a_module_that_the_commit_lacks_is_not_taken_from_the_working_tree(bench, repository):
    commit(bench, {"later.py": ""})
    bench.write("new.py", BENCH.replace("from mylib import core", "import later"))
    outcome = bench.run("new.py", "--git_ref", "main", code=1)
    assert "No module named 'later' in the commit" in outcome.variant("default")["reason"]


def test_a_git_ref_that_cannot_matter_is_an_error(bench, repository):
    assert "did you mean 'main'" in bench.run("bench.py", "--git_ref", "mian", code=2).text
    unrelated = BENCH.replace("from mylib import core", "core = type('', (), {'EDITION': 0, 'work': int})")
    bench.write("untracked.py", unrelated)
    assert "git_ref had no effect" in bench.run("untracked.py", "--git_ref", "main", code=1).text


def test_a_config_is_the_commit_s_or_the_trial_fails(bench, repository):
    reads = BENCH.replace(
        "from mylib import core", "core = type('', (), {'EDITION': int(open(PLACE).read()), 'work': int})"
    )
    absolute = repr(str(bench.folder / "size.txt"))
    commit(bench, {"here.py": reads.replace("PLACE", "'size.txt'"), "fixed.py": reads.replace("PLACE", absolute)})
    for size in "12":
        commit(bench, {"size.txt": size})
    git(bench, "remote", "add", "origin", "https://not-for-logs:x@example.com/a.git")
    outcome = bench.run("here.py", "--vary=git_ref=HEAD~1,HEAD")
    assert [v["metrics"]["edition"] for v in outcome.result["variants"]] == [1, 2]
    assert outcome.result["provenance"]["git_remote"] == "https://example.com/a.git"
    outcome = bench.run("fixed.py", "--vary=git_ref=HEAD~1,HEAD", code=1)
    assert "size.txt was taken from the working tree" in outcome.variant("git_ref=HEAD~1")["reason"]
    assert outcome.variant("git_ref=HEAD")["status"] == "finished"


REPORT = """
    import json, os, subprocess, sys
    shards = [name for _, _, names in os.walk("data") for name in names]
    at = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)
    facts = dict(built=open("out/made").read(), given=open(sys.argv[1]).read(), beside=open("../beside").read())
    facts["named"] = open(os.environ["SOURCE"]).read()
    print(json.dumps({name: int(text) for name, text in facts.items()} | dict(shards=len(shards), at=int(at[:6], 16))))
"""
ONCE = ("--rounds=1", "--warmup=0", "--steps=1", "--sensors=none")


def test_a_command_is_built_once_at_each_commit_and_finds_untracked_data(bench):
    outer, bench.folder = bench.folder, bench.folder / "project"
    bench.write("../beside", "7")
    for name in ("data/a/1", "data/b/2", "out/made"):
        bench.write(name, "0")
    git(bench, "init", "-q")
    files = {"report.py": REPORT, "data/README": "", ".gitignore": "out"}
    ids = [commit(bench, files | {"source": edition}) for edition in "123"]
    build = f"echo >> {outer}/builds; test $(cat source) != 3 && mkdir out && cp source out/made"
    options = [f"--vary=git_ref={','.join(ids)}", "--matrix=env=A=1,A=2", f"--build={build}", "--reads=json", *ONCE]
    bench.env["SOURCE"] = str(bench.folder / "source")

    outcome = bench.run("command", *options, "--", sys.executable, "report.py", bench.folder / "source", code=1)

    for edition, variant in enumerate(outcome.result["variants"][:2], 1):
        expected = {"built": edition, "given": edition, "beside": 7, "shards": 3, "at": int(ids[edition - 1][:6], 16)}
        assert {name: variant["metrics"][name] for name in expected} == expected
        assert variant["metrics"]["named"] == edition
    assert "exited with status 1" in outcome.result["variants"][2]["reason"]
    assert (outer / "builds").read_text().count("\n") == 3
    assert (bench.folder / "out/made").read_text() == "0"


def test_a_folder_of_the_working_tree_that_differs_is_not_handed_to_a_program(bench, repository):
    commit(bench, {"src/mylib/core.py": ""})
    shell = ["sh", "-c", f"cat bench.py; cd {bench.folder}/src; cat mylib/core.py"]
    outcome = bench.run("command", "--vary=git_ref=main,HEAD", *ONCE, "--", *shell, code=1)
    assert "src was taken from the working tree" in outcome.variant("git_ref=main")["reason"]
    assert outcome.variant("git_ref=HEAD")["status"] == "finished"


def test_a_program_that_the_working_tree_compiled_is_not_taken_for_a_commit_s(bench, repository):
    commit(bench, {"main.c": "int main() {}"})
    shutil.copy(shutil.which("true"), bench.folder / "program")
    assert "make it with build" in bench.run("command", "--git_ref=main", "--cmd=./program", *ONCE, code=2).text


def test_a_script_s_run_names_its_own_repository_in_every_clone(bench):
    git(bench, "init", "-q", "a")
    git(bench, "init", "-q", "b")
    for name in "ab":
        bench.write(f"{name}/train.py", f"def step(): '{name}'\nwhile True: step()")
        git(bench, "-C", name, "add", ".")
        git(bench, "-C", name, "commit", "-qm", "first")
    git(bench, "clone", "-q", "a", "c")
    bench.write("b/helper.py", "")
    scripts = "--vary=script=a/train.py,b/train.py,c/train.py"
    result = bench.run("script", scripts, "--step_at=train:step", *ONCE).result
    a, b, c = (each["provenance"] for each in result["variants"])
    assert [each["git_commit"] for each in (a, b, c)] == [git(bench, "-C", each, "rev-parse", "HEAD") for each in "abc"]
    assert [each["git_dirty"] for each in (a, b, c)] == ["false", "true", "false"]
    assert a["code"] == c["code"] != b["code"]
    assert "git_commit" not in result["provenance"]


def test_what_resume_checks_changes_with_the_script(bench, repository, monkeypatch):
    monkeypatch.chdir(bench.folder)
    commit(bench, {"train.py": "pass"})
    plan = plan_from_arguments(["script", "--script=train.py"])
    before = code_digest(plan)
    bench.write("log.txt", "what a trial wrote")
    assert code_digest(plan) == before
    bench.write("train.py", "print()")
    assert code_digest(plan) != before


@pytest.mark.parametrize(
    "url", ["git@Example.com:team/a.git", "https://token@example.com/team/a/", "ssh://git@example.com:22/team/a.git"]
)
def test_a_project_has_one_name_however_it_was_cloned(bench, repository, url):
    git(bench, "remote", "add", "origin", url)
    assert code_name(str(bench.folder / "bench.py")) == "example.com/team/a:bench.py"


def test_a_submodule_is_at_the_commit_that_its_parent_names(bench, repository):
    git(bench, "init", "-q", "part")
    for edition in "12":
        bench.write("part/edition", edition)
        git(bench, "-C", "part", "add", ".")
        git(bench, "-C", "part", "commit", "-qm", "change")
        git(bench, "add", "part")
        git(bench, "commit", "-qm", "move the submodule")
    report = 'echo "{\\"edition\\": $(cat part/edition)}"'
    outcome = bench.run("command", "--vary=git_ref=HEAD~1,HEAD", "--reads=json", *ONCE, "--", "sh", "-c", report)
    assert [each["metrics"]["edition"] for each in outcome.result["variants"]] == [1, 2]
