import os
import subprocess
import sys
import venv

import pytest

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
    second = commit(bench, {"src/mylib/core.py": CORE.format(edition=2, seconds=0)})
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
    assert (git(bench, "status", "--porcelain", "-uno"), git(bench, "worktree", "list")) == before


def test_the_gate_example_fails_a_slower_commit_and_passes_a_comment(bench, repository):
    def gate():
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        command = ["bash", ROOT / "examples/pull_request_gate.sh", "bench.py", "main", "--steps=10", "--offline"]
        return subprocess.run(command, cwd=bench.folder, env=bench.env | {"PATH": path}, capture_output=True, text=True)

    commit(bench, {"src/mylib/core.py": "# A comment.\n" + CORE.format(edition=1, seconds=0.05)})
    passed = gate()
    assert passed.returncode == 0, passed.stdout + passed.stderr
    commit(bench, {"src/mylib/core.py": CORE.format(edition=1, seconds=0.06)})
    failed = gate()
    assert failed.returncode == 3, failed.stdout + failed.stderr
    assert "gate FAILED on step_ms:5%" in (bench.folder / "benchmark.md").read_text()


def test_a_commit_keeps_its_own_defaults_unless_the_user_sets_them(bench, repository):
    commit(bench, {"bench.py": BENCH.replace("size: int = 1", "size: int = 2")})
    left_alone = bench.run("bench.py", "--vary", "git_ref=main,HEAD")
    assert [v["params"]["size"] for v in left_alone.result["variants"]] == [1, 2]
    chosen = bench.run("bench.py", "--vary", "git_ref=main,HEAD", "--size", "7")
    assert [v["params"]["size"] for v in chosen.result["variants"]] == [7, 7]


def test_a_module_that_the_commit_lacks_is_not_taken_from_the_working_tree(bench, repository):
    bench.write("later.py", "")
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
    files = {
        "here.py": reads.replace("PLACE", "'size.txt'"),
        "beside.py": reads.replace("PLACE", "__file__[:-9] + 'size.txt'"),
    }
    commit(bench, files | {"size.txt": "1"})
    commit(bench, {"size.txt": "2"})
    git(bench, "remote", "add", "origin", "https://not-for-logs:x@example.com/a.git")
    outcome = bench.run("beside.py", "--vary=git_ref=HEAD~1,HEAD")
    assert [v["metrics"]["edition"] for v in outcome.result["variants"]] == [1, 2]
    assert outcome.result["provenance"]["git_remote"] == "https://example.com/a.git"
    outcome = bench.run("here.py", "--vary=git_ref=HEAD~1,HEAD", code=1)
    assert "size.txt was taken from the working tree" in outcome.variant("git_ref=HEAD~1")["reason"]
    assert outcome.variant("git_ref=HEAD")["status"] == "finished"
