"""Getting the ranks' events to rank 0, and making one trial's out of them.

They travel through torch's key-value store. A collective would hang whenever the ranks take different paths.
"""

import json
import os
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from statistics import fmean
from typing import Any

from mlflow_bench.inline.guard import Guard, explain
from mlflow_bench.record.events import (
    Effective,
    Event,
    NoWindow,
    Probes,
    RankCount,
    Sample,
    Status,
    Warned,
    as_record,
    from_record,
)

_CHUNK_BYTES = 2**22  # The store refuses a value of over 8 MiB.
_CALL_S = 10.0
_LATECOMER_S = 5.0
_POLL_S = 0.05
_tracked: Counter[str] = Counter()


@dataclass(frozen=True)
class Place:
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1


def find_place() -> Place:
    local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    if dist := _process_group():
        return Place(dist.get_rank(), local_rank, dist.get_world_size())
    if "RANK" in os.environ and (world_size := int(os.environ.get("WORLD_SIZE") or 1)) > 1:
        return Place(int(os.environ["RANK"]), local_rank, world_size)
    return Place()


class Exchange:
    """The n-th block of one name on a rank belongs with the n-th on the others. Every wait has an end."""

    def __init__(self, name: str, place: Place, guard: Guard) -> None:
        _tracked[name] += 1
        self._prefix = f"mlflow-bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/{_tracked[name]}"
        self._place = place
        self._guard = guard
        self._store: Any = None

    def announce(self) -> None:
        """Tell rank 0 to expect this rank. Without torchrun it takes a process group, so it is tried again."""

        def work() -> None:
            if (store := _open_store()) is not None:
                store.set(self._key(self._place.rank, "here"), "1")
                self._store = store

        if self._store is None and self._place.world_size > 1:
            self._within(_CALL_S, work)

    def send(self, report: dict[str, Any]) -> None:
        def work() -> None:
            data, rank = zlib.compress(json.dumps(report).encode()), self._place.rank
            starts = range(0, len(data), _CHUNK_BYTES)
            for number, start in enumerate(starts):
                self._store.set(self._key(rank, number), data[start : start + _CHUNK_BYTES])
            # Unlike `set`, this returns only once the store has it, so the process may then end.
            self._store.add(self._key(rank, "chunks"), len(starts))

        if self._store is not None:
            self._within(_CALL_S, work)

    def collect(self, patience_s: float) -> list[dict[str, Any]]:
        """The reports of the other ranks that arrive in time."""
        reports = []

        def work() -> None:
            store, start_s = self._store, time.monotonic()
            awaited = set(range(1, self._place.world_size))
            while awaited and (waited_s := time.monotonic() - start_s) < patience_s:
                for rank in sorted(awaited):
                    if store.check([self._key(rank, "chunks")]):
                        count = int(store.get(self._key(rank, "chunks")))
                        data = b"".join(store.get(self._key(rank, number)) for number in range(count))
                        reports.append(json.loads(zlib.decompress(data)))
                        awaited.remove(rank)
                    elif waited_s > _LATECOMER_S and not store.check([self._key(rank, "here")]):
                        awaited.remove(rank)
                time.sleep(_POLL_S)

        if self._store is not None:
            self._within(patience_s + _CALL_S, work)
        return list(reports)

    def _key(self, rank: int, part: str | int) -> str:
        return f"{self._prefix}/{rank}/{part}"

    def _within(self, limit_s: float, work: Callable[[], None]) -> None:
        """A store whose host has frozen ignores its own time limit."""

        def attempt() -> None:
            try:
                work()
            except Exception as error:
                self._guard.warn(f"the other ranks cannot be reached: {explain(error).splitlines()[0]}")

        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(limit_s)


def _process_group() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _open_store() -> Any:
    """torchrun's own outlives every rank, and is there before a process group and after it."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from torch.distributed import TCPStore

        return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=_CALL_S))
    dist = _process_group()
    return dist.distributed_c10d._get_default_store() if dist else None


@dataclass(frozen=True)
class RankReport:
    """`events` is empty for rank 0, whose own are in the journal already."""

    rank: int
    host: str
    measured: int
    status: Status
    reason: str | None
    probes: Probes | None
    events: list[Event] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "probes": self.probes and as_record(self.probes),
            "events": list(map(as_record, self.events)),
        }

    @classmethod
    def from_json(cls, sent: Any) -> "RankReport":
        probes, events = sent["probes"] and from_record(sent["probes"]), list(map(from_record, sent["events"]))
        return cls(**sent | {"probes": probes, "events": events})


def merge(reports: Sequence[RankReport], world_size: int) -> Iterator[Event]:
    """What the journal still lacks, given rank 0's report and those that reached it."""
    first, *others = sorted(reports, key=lambda each: each.rank)
    counted = [first, *(each for each in others if each.measured and first.measured)]
    hosts: dict[str, list[RankReport]] = {}
    for report in counted:
        hosts.setdefault(report.host, []).append(report)
    fewest, most = min(each.measured for each in counted), max(each.measured for each in counted)
    params = {"steps": fewest, "nproc": max(map(len, hosts.values())), "nnodes": len(hosts)}
    yield RankCount(len(counted), variant=0)
    yield Effective(params, trial=0)
    if len(counted) < world_size and first.measured:
        absent = sorted(set(range(world_size)) - {each.rank for each in counted})
        yield Warned(
            f"the figures cover {len(counted)} of {world_size} ranks: no measured step came from rank "
            f"{', '.join(map(str, absent[:10]))}{', ...' if absent[10:] else ''}; use track on every rank",
            trial=0,
        )
    if fewest < most:
        uneven = f"the ranks measured between {fewest} and {most} steps"
        yield Warned(f"{uneven}; only the first {fewest} count", trial=0)
        yield NoWindow(uneven)
    with_energy = fewest == most and all(each.probes for each in counted)
    for node, ranks in enumerate(hosts.values()):
        for report in ranks:
            yield from _placed(report, node, leads=report is ranks[0])
        if probes := [each.probes for each in ranks if each.probes]:
            yield _host_probes(probes, node, with_energy)


def ending(reports: Sequence[RankReport]) -> tuple[Status, str | None]:
    """That of the first rank that did not finish."""
    for report in sorted(reports, key=lambda each: each.rank):
        if report.status != "finished":
            return report.status, f"rank {report.rank}: {report.reason}" if report.rank else report.reason
    return "finished", None


def _placed(report: RankReport, node: int, *, leads: bool) -> Iterator[Event]:
    """A host has one series of each name: its first rank's for the process, and each rank's for its GPUs."""
    for event in report.events:
        if not isinstance(event, Sample):
            yield event
        elif values := {name: v for name, v in event.values.items() if leads or name.startswith("gpu_")}:
            yield replace(event, node=node, values=values)


def _host_probes(probes: Sequence[Probes], node: int, with_energy: bool) -> Probes:
    energy = _host_energy([each.energy for each in probes if each.energy])
    return Probes(
        node=node,
        tree_peaks_mib={rank: mib for each in probes for rank, mib in each.tree_peaks_mib.items()},
        nvml_peak_mib=max(filter(None, (each.nvml_peak_mib for each in probes)), default=None),
        children_cpu_s=sum(each.children_cpu_s for each in probes),
        energy=energy if with_energy else energy | {"windows": []},
    )


def _host_energy(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A sensor that several ranks read, such as the CPU's, counts once."""
    windows = []
    if all(each["windows"] for each in reports):
        own = [each["windows"][0] for each in reports]
        percents = [each["utilization_percent"] for each in own]
        windows.append(
            own[0]
            | {
                "power_w": {key: watts for each in reversed(own) for key, watts in each["power_w"].items()},
                "utilization_percent": None if None in percents else fmean(percents),
                "gpus": sum(each["gpus"] for each in own),
            }
        )
    return {
        "labels": sorted({label for each in reports for label in each["labels"]}),
        "counted": sorted({key for each in reports for key in each["counted"]}),
        "idle_w": {},
        "windows": windows,
        "reason": next((each["reason"] for each in reports if each["reason"]), None),
    }
