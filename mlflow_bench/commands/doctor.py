"""`mlflow-bench doctor`: what can run and be measured on this machine."""

import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import click

from mlflow_bench.commands import Exit
from mlflow_bench.commands.listing import installed_workloads
from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.home import home
from mlflow_bench.plan.checks import check_device, check_output
from mlflow_bench.probes import gpu, host
from mlflow_bench.probes.energy.sensors import open_sensors
from mlflow_bench.programs import describe_status, last_lines
from mlflow_bench.redaction import redact
from mlflow_bench.results.layout import write_text
from mlflow_bench.store.connection import connect

CHECKS = ("time", "memory", "energy", "probes", "noise", "backends")
_MARKS = {"passed": ("pass", "green"), "failed": ("FAIL", "red"), "skipped": ("skip", "yellow")}
_NAME_WIDTH = 22
_INDENT = 21  # Where a finding's text begins.
Finding = tuple[str, bool, str]
_TORCH = (
    "import torch; from mlflow_bench.worker.devices import resolve_torch; "
    "print(torch.__version__, 'computes on', resolve_torch('auto'))"
)


@click.command("doctor")
@click.option("--verify", is_flag=True, help="Check the measurements against known values, in 3 minutes at most.")
@click.option("--only", metavar="CHECKS", help=f"Run only some of these checks: {','.join(CHECKS)}.")
@click.option("--device", help="Verify on this device: cpu, gpu, cuda:N or mps. By default, the best one.")
@click.option("--output", metavar="FILE", help="Also write the findings to a .md or .json file.")
def command(verify: bool, only: str | None, device: str | None, output: str | None) -> int:
    """Show what can run and be measured on this machine.

    It also says how to fix what cannot. With --verify, it exits with 1 if a check fails.
    It needs no network and no MLflow store.

    \b
    Example:
        mlflow-bench doctor --verify --only time,memory --output proof.md
    """
    if verify:
        return _verify(_chosen(only), device or "auto", Path(output).expanduser() if output else None)
    if only or device or output:
        raise Refusal("--only, --device and --output belong to --verify; add it")

    for title, findings in examine():
        click.secho(title, bold=True)
        for name, fine, detail in findings:
            mark = click.style("ok", fg="green") if fine else click.style("no", fg="yellow")
            text = redact(detail)
            if sys.stdout.isatty() and _INDENT + len(text) > shutil.get_terminal_size().columns:
                text = text.replace("; ", ";\n" + " " * _INDENT, 1)  # The fix gets a line of its own.
            click.echo(f"  {mark}  {name:<14} {text}")
    return Exit.DONE


def _chosen(only: str | None) -> list[str]:
    names = list(CHECKS) if only is None else [name.strip().lower() for name in only.split(",")]
    for name in names:
        if name not in CHECKS:
            raise Refusal(f"there is no check {name!r}; {suggest(name, CHECKS)}")
    return names


def _verify(checks: list[str], device: str, output: Path | None) -> int:
    from mlflow_bench.verify.checks import as_json, as_markdown, summary, verify

    renderers = {".md": as_markdown, ".json": as_json}
    if output:
        if output.suffix.lower() not in renderers:
            raise Refusal(f"cannot tell the format of {output}; end its name in .md or .json")
        check_output(output.absolute())
    findings, start_s = [], time.monotonic()
    for finding in verify(checks, check_device(device)):
        findings.append(finding)
        word, colour = _MARKS[finding.status]
        indent = len(word) + _NAME_WIDTH + 4
        detail = f"\n{' ' * indent}".join(textwrap.wrap(redact(finding.detail), 120 - indent))
        click.echo(f"{click.style(word, fg=colour)}  {finding.name:<{_NAME_WIDTH}}  {detail}")
    click.echo(f"\n{summary(findings)}, in {time.monotonic() - start_s:.0f} s.")
    if output:
        write_text(output, renderers[output.suffix.lower()](findings))
    return Exit.TRIAL_FAILED if any(each.status == "failed" for each in findings) else Exit.DONE


def examine() -> Iterator[tuple[str, list[Finding]]]:
    facts = host.facts()
    cards = [("accelerator", True, ", ".join(f"{k} {v}" for k, v in card.items())) for card in gpu.inventory()]
    machine = f"{facts['cpu']}, {facts['cpu_count']} CPUs, {facts['memory_gib']} GiB, {facts['os']}"
    yield (
        "Machine",
        [("host", True, machine), *(cards or [("accelerator", False, "none found; trials run on the CPU")])],
    )
    workloads = [(each.name, each.problem or each.lacking, each.summary) for each in installed_workloads()]
    yield "Workloads", [(name, problem is None, problem or summary) for name, problem, summary in workloads]
    yield "Frameworks", list(_frameworks())
    sensors = open_sensors("auto").status()
    if not any(readable for _, readable, _ in sensors):
        sensors.append(("estimate", True, "with no sensor, --watts_per_core W gives estimated_energy_j_per_step"))
    yield "Energy sensors", sensors
    yield "Results", [_journals(), _store()]


def _frameworks() -> Iterator[Finding]:
    """Each is tried in a process of its own, since a broken install may crash."""
    checks = {"torch": ["-c", _TORCH], "mlx": ["-m", "mlflow_bench.workloads.shared.mlx_runtime"]}
    for name, arguments in checks.items():
        if importlib.util.find_spec(name) is None:
            yield name, False, "not installed; see Workloads for the command"
            continue
        done = subprocess.run([sys.executable, *arguments], capture_output=True, errors="replace", check=False)
        said = done.stdout.strip() or done.stderr.strip() or f"it {describe_status(done.returncode)}; reinstall it"
        yield name, done.returncode == 0, last_lines(said, 1)
    compiler = shutil.which("g++") or shutil.which("c++")
    yield "C++ compiler", compiler is not None, compiler or "install g++: compiling a model for the CPU needs it"


def _journals() -> Finding:
    existing = next(each for each in (home(), *home().parents) if each.exists())
    if not os.access(existing, os.W_OK):
        return "journals", False, f"{home()} cannot be written; set MLFLOW_BENCH_HOME"
    return "journals", True, f"{home()}, {shutil.disk_usage(existing).free / 2**30:.0f} GiB free"


def _store() -> Finding:
    if not os.environ.get("MLFLOW_TRACKING_URI") and not os.path.exists("mlflow.db"):
        return "MLflow", True, "the first run makes mlflow.db here; set MLFLOW_TRACKING_URI to use a server"
    try:
        store = connect(create=False)
        with store.reaching("read the experiment"):
            store.experiment_id(create=False)
    except Refusal as refusal:
        return "MLflow", False, str(refusal)
    return "MLflow", True, store.uri
