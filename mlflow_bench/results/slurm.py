"""What Slurm's jobs add to a result: the machines that really measured, and why a case stopped."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from mlflow_bench.record.events import Header, JobEnd, JobSubmitted, Machine
from mlflow_bench.results.trial_record import EventsByKind

_OF_A_MACHINE = ("host", "os", "cpu", "cpu_count", "memory_gib", "accelerator")


def on_nodes(header: Header, variants: Iterable[EventsByKind]) -> Header:
    """The header with the compute nodes' facts in place of the login node's. Where nodes differ, all are listed."""
    machines = [event.facts for each in variants for event in each.all(Machine)]
    seen: dict[str, set[str]] = defaultdict(set)
    for facts in machines:
        for name in filter(_is_of_a_machine, facts):
            seen[name].add(facts[name])
    provenance = {name: value for name, value in header.provenance.items() if not _is_of_a_machine(name)}
    provenance |= {name: ", ".join(sorted(values)) for name, values in seen.items()}
    warnings = list(header.warnings)
    if len(kinds := set(map(_kind, machines))) > 1:
        warnings.append(
            f"the cases ran on different hardware ({'; '.join(sorted(kinds))}), so compare only within a case; "
            "a constraint in slurm.json keeps the jobs on one kind of node"
        )
    return replace(header, provenance=provenance | {"submit_host": header.provenance["host"]}, warnings=warnings)


def last_job(variant: EventsByKind) -> JobEnd | None:
    """Find how a variant's latest job ended, if it has."""
    ends = variant.all(JobEnd)
    return ends[-1] if ends and len(ends) == len(variant.all(JobSubmitted)) else None


def _is_of_a_machine(name: str) -> bool:
    return name.partition(".")[0] in _OF_A_MACHINE


def _kind(facts: dict[str, str]) -> str:
    cards = sorted(value for name, value in facts.items() if name.startswith("accelerator.") and name.endswith(".name"))
    return ", ".join([f"{facts['cpu_count']} x {facts['cpu']}", *cards])
