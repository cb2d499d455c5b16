"""What `git_ref` means: a repository, and a commit in it."""

from pathlib import Path

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.plan.model import Commit, WorkloadSpec
from mlflow_bench.probes.git import git


def find_commit(workload: WorkloadSpec, ref: str) -> Commit:
    """In the repository of a user's own workload file, or else in that of the current folder."""
    own = [Path(workload.file).parent] if ".py" in workload.target.lower() else []
    repository = next(filter(None, (git(each, "rev-parse", "--show-toplevel") for each in (*own, Path.cwd()))), None)
    if repository is None:
        raise Refusal(f"git_ref needs git and a repository, and {Path.cwd()} is in none; run from that of your code")
    commit = git(Path(repository), "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    if commit is None:
        known = (git(Path(repository), "for-each-ref", "--count=200", "--format=%(refname:short)") or "").split()
        hint = suggest(ref, ["HEAD", *known])
        raise Refusal(f"git_ref {ref!r} is no commit in {repository} (a shallow clone must fetch it); {hint}")
    return Commit(str(Path(repository).resolve()), commit)


def uncommitted(commit: Commit) -> list[str]:
    """A warning, since HEAD is easily taken for the working tree."""
    if git(Path(commit.repository), "status", "--porcelain", "--untracked-files=no"):
        return [
            f"{commit.repository} has uncommitted changes, which are in no git_ref; git_ref=none is the working tree"
        ]
    return []
