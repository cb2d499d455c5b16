"""`mlflow-bench list`: which workloads there are, and what each one takes."""

import shutil
import sys
from dataclasses import dataclass, replace
from typing import Any

import click

from mlflow_bench.errors import Refusal
from mlflow_bench.plan.inspector import Inspector
from mlflow_bench.plan.model import Parameter
from mlflow_bench.plan.request import Request, installed
from mlflow_bench.plan.vocabulary import Vocabulary
from mlflow_bench.record.params import case_label, spell

_STRUCTURE = [
    ("--variants A,B", "run these named variants, in this order; the first is the baseline"),
    ("--vary NAME=1,2", "compare these values of a parameter: each becomes a variant"),
    ("--matrix 'NAME=1,2;OTHER=3,4'", "repeat the comparison for each combination: each becomes a case"),
    ("--VARIANT.NAME VALUE", "set a parameter of one variant"),
]


@click.command("list")
@click.argument("workload", required=False)
def command(workload: str | None) -> None:
    """List the workloads, or one workload's options.

    WORKLOAD is a name, a .py file or a suite. Each option is shown with its default.

    \b
    Example:
        mlflow-bench list pretrain
    """
    if workload:
        show_workload(workload)
        return

    rows = [(each.name, each.problem or each.summary) for each in installed_workloads()]
    # A problem holds paths and commands, which cannot be copied once they are wrapped.
    click.echo(_formatted({"Workloads": rows}, wrap=False))
    click.echo(
        "`mlflow-bench list WORKLOAD` shows a workload's options. `mlflow-bench doctor` says which can run here."
    )


def show_workload(target: str) -> None:

    summary, sections = manual(target)
    click.echo(f"{summary}\n")
    click.echo(_formatted(sections, wrap=sys.stdout.isatty()), nl=False)


def _formatted(sections: dict[str, list[tuple[str, str]]], wrap: bool) -> str:
    formatter = click.HelpFormatter(width=max(shutil.get_terminal_size().columns - 2, 78) if wrap else sys.maxsize)
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows, col_max=40)
    return formatter.getvalue()


@dataclass(frozen=True)
class Entry:
    """`problem` says why it cannot be loaded, and `lacking` what to install."""

    name: str
    summary: str = ""
    problem: str | None = None
    lacking: str | None = None


def installed_workloads() -> list[Entry]:
    entries = []
    with Inspector() as inspector:
        for name, target in sorted(installed().items()):
            try:
                workload = inspector.describe(target)
                missing = inspector.missing(workload.requires)
            except Refusal as refusal:
                entries.append(Entry(name, problem=str(refusal)))
            else:
                lacking = f"needs {', '.join(missing)}: {workload.install_command(missing)}" if missing else None
                entries.append(Entry(name, workload.summary, lacking=lacking))
    return entries


def manual(target: str) -> tuple[str, dict[str, list[tuple[str, str]]]]:
    """A workload's summary, and titled lists of terms with their meanings."""
    with Inspector() as inspector:
        workload = inspector.describe(Request(target).resolve()[0])
    words = Vocabulary(workload)
    settings = words.trial_settings | words.settings
    defaults = workload.settings | workload.matrix
    return f"{workload.name}: {workload.summary}".removesuffix(": "), {
        "Parameters": [_row(each, defaults) for each in workload.parameters.values()],
        "Variants": [(name, case_label(values) or "the defaults") for name, values in workload.variants.items()],
        "Settings": _STRUCTURE + [_row(replace(each, name=name), defaults) for name, each in settings.items()],
        "Other spellings": [(f"--{alias}", f"--{name}") for alias, name in workload.aliases.items()],
    }


def _row(parameter: Parameter, defaults: dict[str, Any]) -> tuple[str, str]:
    default = "(required)" if parameter.required else spell(defaults.get(parameter.name, parameter.default)) or '""'
    kind = "|".join(map(spell, parameter.choices)) or parameter.kind + (" list" if parameter.many else "")
    kind += "|auto" * parameter.or_auto
    return f"--{parameter.name} {default}", f"{parameter.help} [{kind}]".strip()
