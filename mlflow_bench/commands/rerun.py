"""`mlflow-bench rerun`: a stored benchmark again, at the same commit and with the same options."""

import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click

from mlflow_bench import __version__
from mlflow_bench.commands import Exit
from mlflow_bench.commands.compare import compare
from mlflow_bench.commands.concluding import RunOutcome, run_and_show
from mlflow_bench.commands.dry_run import dry_run
from mlflow_bench.commands.flow import run
from mlflow_bench.commands.run import Verbatim
from mlflow_bench.commands.sources import load_one
from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Commit, Earlier, Plan
from mlflow_bench.plan.planner import make_plan
from mlflow_bench.plan.request import Request, installed, lost_a_secret
from mlflow_bench.probes import git
from mlflow_bench.record.params import FILE_FACT, file_digest
from mlflow_bench.record.settings import logged_value, name_beside
from mlflow_bench.redaction import redact
from mlflow_bench.report import comparisons, terminal
from mlflow_bench.results.layout import Layout
from mlflow_bench.results.model import Result
from mlflow_bench.runner import checkouts
from mlflow_bench.runner.saved_code import PATCH, commit_with_patch
from mlflow_bench.runner.signals import Stop
from mlflow_bench.store.connection import connect
from mlflow_bench.temporary import TemporaryFolder
from mlflow_bench.worker.checkout import VARIABLE, Checkout

_NOT_SAVED = "had uncommitted changes, which were not saved (--save_code does that)"


@click.command("rerun", cls=Verbatim, options_metavar="")
@click.argument("arguments", nargs=-1, required=True, metavar="RUN [--yes] [--name value ...]")
def command(arguments: tuple[str, ...]) -> int:
    """Repeat a stored benchmark at its commit, and compare the two.

    RUN is a run id, an MLflow link, a result file or a benchmark's folder. Run this in any clone of your repository.
    It shows what it will execute, and asks first, unless you give --yes. More options replace the stored ones.

    \b
    Example:
        mlflow-bench rerun RUN_ID --rounds 10
    """
    given = Request.from_arguments(arguments)
    options = dict(given.options)
    is_agreed = "yes" in options and options.pop("yes").value == "true"
    stored = load_one(given.name)
    if stored.excerpt and stored.run_id:
        stored = load_one(stored.run_id)
    with TemporaryFolder() as scratch, checkouts.kept():
        repeat = _Repeat(stored, replace(given, options=options), _saved_patch(given.name, stored, scratch))
        for line in repeat.describe():
            click.echo("".join(each if each.isprintable() else ascii(each)[1:-1] for each in redact(line)), err=True)
        # Even planning runs code: it imports the workload's file, under the interpreter that the run names.
        if not (is_agreed or _agrees()):
            raise Refusal("nothing was run; to run it without being asked, give --yes")
        plan = repeat.plan()
        if plan.settings.dry_run:
            terminal.show(dry_run(plan))
            return Exit.DONE
        outcomes: list[RunOutcome] = []

        def work(stop: Stop) -> RunOutcome:
            outcomes.append(run(plan, stop))
            return outcomes[0]

        status = run_and_show(work)
    if status != Exit.INTERRUPTED:
        click.echo()
        try:
            both = [repeat.stored_here(), outcomes[0].result]
            terminal.show(comparisons.compared(compare(both, margin=plan.settings.margin)))
        except Refusal as refusal:
            click.echo(f"warning: the two cannot be compared: {redact(str(refusal))}", err=True)
    return status


def _agrees() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and click.confirm("Run it?", err=True)


def _saved_patch(reference: str, stored: Result, scratch: Path) -> Path | None:
    """It is an artifact of the first variant."""
    if not stored.settings.save_code:
        return None
    given = Path(reference).expanduser().absolute()
    for folder in (given, given.parent):
        if (local := Layout(folder).artifacts(0) / PATCH).is_file():
            return local
    if not (run_id := stored.variants[0].run_id):
        return None
    store = connect(create=False)
    with store.reaching("read the saved code"):
        if PATCH in {each.path for each in store.client.list_artifacts(run_id)}:
            return Path(store.client.download_artifacts(run_id, PATCH, str(scratch)))
    return None


class _Repeat:
    """Works out what will run, and changes to the folder for it. Only `plan` executes anything of the stored run."""

    def __init__(self, stored: Result, given: Request, patch: Path | None) -> None:
        self._stored, self._patch, self._facts = stored, patch, stored.provenance
        self._root = git.repository_of(Path.cwd())
        refs = [(logged_value("git_ref", each.params), each.provenance.get("git_commit")) for each in stored.variants]
        # Refs that are given now mean what they mean now, and take the place of the stored commit.
        named = {word for each in given.arguments if re.search("git.ref=", each) for word in re.split("[=,;]", each)}
        self._commits = {ref: self._require(id) for ref, id in refs if ref and id and ref not in named}
        # A built-in workload's commit is mlflow-bench's own.
        self._is_users = stored.workload not in installed() or any(
            "code" in each.provenance for each in stored.variants
        )
        self._then = self._facts.get("git_commit") if self._is_users else None
        self._base: str | None = None
        if self._then and not (named or all(ref for ref, _ in refs)):
            self._require(self._then)
        if self._root and self._then and not named and self._has(self._then) and not self._is_as_then(self._root):
            self._base = commit_with_patch(self._root, self._then, patch) if patch else self._then
            self._commits[None] = self._base
        started_in = Path.cwd()
        self._enter_folder()
        self._request = self._merged(given, started_in)
        if self._base and not any(ref for ref, _ in refs):
            self._request = self._request.with_values({"bench_git_ref": self._base})  # So that `resume` knows it.
        self._earlier = self._look_back()

    def describe(self) -> list[str]:
        who = " on ".join(filter(None, map(self._facts.get, ("user", "host")))) or "someone"
        lines = [
            f"This repeats {self._stored.id}, which {who} ran. It will execute, in {Path.cwd()}:",
            f"    mlflow-bench run {shlex.join(self._request.arguments)}",
        ]
        for ref, commit in self._commits.items():
            subject = self._git("log", "-1", "--format=%h %s", commit if ref else str(self._then))
            lines.append(f"{f'git_ref={ref}' if ref else 'The code'} is the commit {subject}")
        if self._patch and self._base:
            changed = ", ".join(self._git("diff", "--name-only", str(self._then), self._base).splitlines())
            lines.append(f"Its saved changes are applied to {changed}; see them with `git show {self._base}`.")
        return [*lines, *(f"differs: {each}" for each in self._differences())]

    def plan(self) -> Plan:
        plan = make_plan(self._request, recorded=True, earlier=self._earlier)
        facts = {"rerun_of": self._stored.run_id or self._stored.id}
        if self._base:
            facts |= {"git_commit": self._base, "git_dirty": "false", "git_branch": ""}
        return replace(plan, provenance=facts)

    def stored_here(self) -> Result:
        """The stored result with its parameters' paths in this clone, since those name the same files."""
        result = self._stored.model_copy(deep=True)
        for values in (own for each in result.variants for own in (each.params, each.identity)):
            values.update({name: self._in_this_clone(each) for name, each in values.items() if isinstance(each, str)})
        return result

    def _has(self, commit: str) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40,64}", commit)) and self._git("cat-file", "-t", commit) == "commit"

    def _git(self, *arguments: str) -> str:
        return git.git(self._root or Path.cwd(), *arguments) or ""

    def _require(self, commit: str) -> str:
        if not self._has(commit):
            remote = self._facts.get("git_remote", "its repository")
            fix = "`git fetch` it, or ask its author to push it" if self._root else "change to a clone"
            if first := self._facts.get("rerun_of"):
                fix = f"give the run that it repeated, {first!r}"
            raise Refusal(f"the run is of the commit {commit[:64]!r} of {remote!r}, which is not here; {fix}")
        return commit

    def _is_as_then(self, root: Path) -> bool:
        """Whether the working tree is what was measured, with its uncommitted changes."""
        is_changed = git.uncommitted(root).get("git_changes_digest") != self._facts.get("git_changes_digest")
        if is_changed or self._git("rev-parse", "HEAD") != self._then:
            return False
        folder = root / self._facts.get("git_folder", ".")
        return not self._patch or all(_digest(folder / name) == then for name, then in self._files().items())

    def _enter_folder(self) -> None:
        if not (self._root and self._then and "git_folder" in self._facts):
            return
        folder = (self._root / self._facts["git_folder"]).resolve()
        if not folder.is_relative_to(self._root):
            return
        if not folder.is_dir():
            raise Refusal(f"the run began in the folder {str(folder)!r}, which is gone; make it again, even empty")
        # MLflow's default store is in the current folder.
        if "MLFLOW_TRACKING_URI" not in os.environ and Path("mlflow.db").exists():
            os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path('mlflow.db').absolute()}"
        os.chdir(folder)

    def _merged(self, given: Request, started_in: Path) -> Request:
        first = Request.from_arguments(self._stored_words())
        more = dict(given.options)
        if output := more.get("output"):
            more["output"] = replace(output, value=os.path.join(started_in, os.path.expanduser(output.value)))
        # `output` would overwrite a file of ours. A run that reached MLflow is repeated there.
        not_repeated = ["output", "save_code", *(["offline"] if self._stored.run_id else [])]
        dropped = {name_beside(name, self._stored.variants[0].params) for name in not_repeated}
        kept = {name: each for name, each in first.options.items() if name not in dropped}
        request = Request(first.name, kept | more, given.passed_through or first.passed_through)
        if masked := [each for each in request.arguments if lost_a_secret([each])]:
            raise Refusal(f"the run's command held a secret, which was not kept; give this again: {masked[0]!r}")
        return request

    def _stored_words(self) -> Sequence[str]:
        words: list[str] = []
        with suppress(ValueError):
            words = shlex.split(self._facts.get("command", ""))
        if words[:2] != ["mlflow-bench", "run"] or len(words) < 3 or "tracked" in self._facts:
            raise Refusal("only `mlflow-bench run` can be repeated, and not a bisection, a tracked loop or an import")
        return [self._in_this_clone(each) for each in words[2:]]

    def _in_this_clone(self, text: str) -> str:
        if not (self._root and self._then and (old := self._facts.get("git_root"))):
            return text
        return re.sub(rf"(?<![\w./~-]){re.escape(old)}(?![\w.-])", lambda _: str(self._root), text)

    def _look_back(self) -> Earlier:
        if not (self._root and self._base):
            return Earlier(self._commits)
        variables = checkouts.environment_for(Commit(str(self._root), self._base))
        checkout = Checkout(**json.loads(Path(variables[VARIABLE]).read_bytes()))
        return Earlier(self._commits, checkout.take, variables)

    def _files(self) -> dict[str, str]:
        """The digests of the files that came from the working tree."""
        own = (each.provenance for each in self._stored.variants if not logged_value("git_ref", each.params))
        facts = [pair for each in (self._facts, *own) for pair in each.items()]
        return {name.removeprefix(FILE_FACT): digest for name, digest in facts if name.startswith(FILE_FACT)}

    def _differences(self) -> list[str]:
        found = {}
        if self._root and self._base and not self._patch:
            for name in filter(None, self._facts.get("git_changes", "").split(", ")):
                found[os.path.relpath(self._root / name)] = _NOT_SAVED
        for name, then in self._files().items():
            if (now := _digest(self._earlier.place(Path(name).expanduser()))) != then:
                found.setdefault(name, f"was {then}, and is {now or 'missing'} here")
        listed = [f"{name} {how}" for name, how in found.items()]
        if self._is_users and not self._then:
            listed.append("no commit of the code was recorded, so it runs as it is here")
        if (version := self._facts.get("version")) != __version__:
            listed.append(f"mlflow-bench was {version}, and is {__version__}")
        return listed


def _digest(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= 2**20:
            return file_digest(path.read_bytes())
    return None
