"""Each line of a case's journal reaches the benchmark's once, wherever a gatherer is killed."""

import json
import random
from contextlib import closing

import pytest

from mlflow_bench.cluster.gathering import CaseLayout, Gatherer
from mlflow_bench.record.events import Tracked, encode
from mlflow_bench.results.journal import Journal
from mlflow_bench.results.layout import Layout


def gather(layout, cases, *, running):
    with closing(Journal(layout.journal)) as journal:
        journal.append(Tracked(uri='ends like a mark ,"of_case":0}'))
        gatherer = Gatherer(layout, journal)
        for case in (*cases, *cases):
            gatherer.gather(case, [case], running=running)


def copied(layout, case):
    lines = layout.journal.read_text().splitlines()
    return [event for event in map(json.loads, lines) if event.pop("of_case", None) == case]


@pytest.mark.parametrize("seed", range(10))
def test_kills_at_random_bytes_lose_and_double_nothing(tmp_path, seed):
    chance, layout = random.Random(seed), Layout(tmp_path)
    events = {
        case: [{"event": chance.choice(["step", "step", "round_end"]), "n": n} for n in range(40)] for case in (0, 11)
    }
    written = dict.fromkeys(events, 0)

    def write(case, size):
        path = CaseLayout(tmp_path, case).journal
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(map(encode, events[case]))[:size])

    for _ in range(10):
        for case in events:
            written[case] += chance.randrange(150)
            write(case, written[case])
        size = layout.journal.stat().st_size if layout.journal.exists() else 0
        gather(layout, list(events), running=True)
        assert all(each["event"] == "round_end" for case in events for each in copied(layout, case)[-1:])
        data = layout.journal.read_bytes()
        layout.journal.write_bytes(data[: chance.randint(size, len(data))])
    for case in events:
        write(case, None)
    gather(layout, list(events), running=False)
    assert {case: copied(layout, case) for case in events} == events
