"""Where the user's code is, and what `git_ref` means there: a repository, and a commit in it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.plan.inspector import Inspector
from mlflow_bench.plan.model import Commit, Plan, VariantPlan, WorkloadSpec
from mlflow_bench.probes.git import git, repository_of


def locate(plan: Plan, inspector: Inspector, pinned: Mapping[str | None, str]) -> Plan:
    """Give each variant its `code` and its `commit`. `pinned` has the commits that some refs are to mean."""

    @cache
    def commit_of(code: str | None, ref: str) -> Commit:
        return find_commit(find_repository(plan.workload, code), ref)

    def located(variant: VariantPlan) -> VariantPlan:
        code, ref = inspector.user_code(plan.workload.target, variant.config_params), variant.settings.git_ref
        if ref is None and None in pinned:
            variant = replace(variant, settings=replace(variant.settings, git_ref=pinned[None]))
        ref = pinned.get(ref, ref)
        return replace(variant, code=code, commit=commit_of(code, ref) if ref else None)

    cases = tuple(replace(case, variants=tuple(map(located, case.variants))) for case in plan.cases)
    repositories = {each.commit.repository for case in cases for each in case.variants if each.commit}
    # HEAD is easily taken for the working tree.
    warnings = [
        f"{each} has uncommitted changes, which are in no git_ref; git_ref=none is the working tree"
        for each in sorted(repositories)
        if git(Path(each), "status", "--porcelain", "--untracked-files=no")
    ]
    return replace(plan, cases=cases, warnings=plan.warnings + warnings)


def require_own_repository(plan: Plan) -> None:
    own = plan.cases[0].variants[0].code or (plan.workload.file if ".py" in plan.workload.target.lower() else None)
    if not (own and (root := repository_of(Path(own))) and git(root, "rev-parse", "HEAD")):
        raise Refusal(
            "save_code stores how your own code differs from its commit; put the code in git, or leave it out"
        )


def find_repository(workload: WorkloadSpec, code: str | None) -> Path:
    """That of a variant's `code` or of a user's own workload file, or else that of the current folder."""
    own = code or (workload.file if ".py" in workload.target.lower() else None)
    repository = (own and repository_of(Path(own))) or repository_of(Path.cwd())
    if repository is None:
        raise Refusal(f"git_ref needs git and a repository, and {Path.cwd()} is in none; run from that of your code")
    return repository


def find_commit(repository: Path, ref: str) -> Commit:
    commit = git(repository, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
    if commit is None:
        known = (git(repository, "for-each-ref", "--count=200", "--format=%(refname:short)") or "").split()
        hint = suggest(ref, ["HEAD", *known])
        raise Refusal(f"git_ref {ref!r} is no commit in {repository} (a shallow clone must fetch it); {hint}")
    return Commit(str(repository), commit)


def chain(repository: Path, old: str, new: str) -> list[str]:
    """List commits from where the two parted up to `new`, each a parent of the next, by first parents if possible."""
    if not (base := git(repository, "merge-base", old, new)):
        raise Refusal(f"{old[:10]} and {new[:10]} share no history; in a shallow clone, `git fetch --unshallow`")
    listed = git(repository, "rev-list", "--parents", "--ancestry-path", f"{base}..{new}") or ""
    parents = {ids[0]: ids[1:] for ids in map(str.split, listed.splitlines())}
    found = [new]
    while found[-1] != base:
        found.append(next(each for each in parents[found[-1]] if each == base or each in parents))
    return found[::-1]


def branches(repository: Path, merge: str, parent: str) -> list[list[str]]:
    """List the chains of commits that `merge` has and `parent` lacks. A history of its own has no start to compare."""
    others = [each for each in (git(repository, "rev-parse", f"{merge}^@") or "").split() if each != parent]
    found = [chain(repository, parent, each) for each in others if git(repository, "merge-base", parent, each)]
    return [each for each in found if len(each) > 1]
