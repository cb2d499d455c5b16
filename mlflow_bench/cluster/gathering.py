"""Where the cases' journals are, and copying them into the benchmark's, each line once.

A copied line is marked with its case. So the benchmark's journal itself says how far each case has been copied,
wherever a gatherer was killed.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mlflow_bench.record.events import Facts, NodeJoined, as_record, encode, from_record
from mlflow_bench.results.journal import Journal
from mlflow_bench.results.layout import Layout

_MARK = re.compile(rb',"of_case":(\d+)\}\n')


@dataclass(frozen=True)
class CaseLayout(Layout):
    """Outputs and artifacts go where they always do. The journal is the case's own, and its jobs add to it in turn."""

    case: int

    @property
    def journal(self) -> Path:
        return self.folder / "jobs" / f"case-{self.case}" / "journal.jsonl"

    def logs(self, job_name: str) -> Path:
        return self.journal.parent / job_name


class Gatherer:
    def __init__(self, layout: Layout, journal: Journal) -> None:
        self._layout = layout
        self._journal = journal
        self._offsets: dict[int, int] = {}
        with layout.journal.open("rb") as file:
            self._copied = Counter(int(mark[1]) for line in file if (mark := _MARK.fullmatch(line, line.rfind(b","))))

    def gather(self, case: int, variants: list[int], *, running: bool) -> int:
        """Of a running job only whole rounds, since `resume` drops what else it finds. Gives how many were new."""
        try:
            with CaseLayout(self._layout.folder, case).journal.open("rb") as file:
                if case not in self._offsets:
                    self._offsets[case] = sum(map(len, islice(file, self._copied[case])))
                file.seek(self._offsets[case])
                # A network file system may show zeros where lines have not arrived yet.
                lines = [line + b"\n" for line in file.read().partition(b"\0")[0].split(b"\n")[:-1]]
        except FileNotFoundError:
            return 0
        round_ends = [count for count, line in enumerate(lines, 1) if line.startswith(b'{"event":"round_end"')]
        if running:
            lines = lines[: max(round_ends, default=0)]
        if lines:
            mark = b',"of_case":%d}\n' % case
            self._journal.append_lines(b"".join(_for_variants(line, variants)[:-2] + mark for line in lines))
            self._journal.sync()
            self._offsets[case] += sum(map(len, lines))
        return len(round_ends)


def _for_variants(line: bytes, variants: list[int]) -> bytes:
    """The other nodes of a trial are the whole benchmark's when it runs by hand, but here only this case's."""
    if not line.startswith(b'{"event":"node"'):
        return line
    event = from_record(json.loads(line))
    assert isinstance(event, NodeJoined)
    facts = {f"node.{event.node}.{name}": value for name, value in event.facts.items()}
    return encode(as_record(Facts(facts, variants=variants)))
