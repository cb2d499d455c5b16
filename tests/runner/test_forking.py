import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.bench import TOY, is_alive, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="trials are forked only on Linux")

FORKED_TOY = Path(TOY).read_text().replace("@workload(", '@workload(preload=["decimal"], ')

WORKLOAD = """
    import gc, os, resource
    from dataclasses import dataclass
    from mlflow_bench import Trial, workload
    {top}

    @dataclass(frozen=True)
    class Config:
        library: str = "library"

    @workload(variants={{"a": {{}}, "b": {{}}}}, steps=1, warmup=0, rounds=2, preload=lambda config: [config.library])
    def work(config: Config, trial: Trial) -> None:
        library = __import__(config.library)
        for step in trial.steps():
            {step}
"""


def write(bench, library="", top="", step="pass"):
    bench.write("library.py", library)
    return bench.write("work.py", WORKLOAD.format(top=top, step=step))


def starts(outcome):
    return {each["provenance"]["start"] for each in outcome.result["variants"]}


@pytest.mark.parametrize("schedule", ["lockstep", "sequential"])
def test_a_library_is_imported_once_and_no_trial_sees_another(bench, schedule):
    library = "print('imported', file=open('log', 'a'), flush=True); print('a notice'); seen = []"
    step = "library.seen.append(1); print(os.getpid(), len(library.seen), file=open('log', 'a'), flush=True)"
    outcome = bench.run(write(bench, library, step=step), "--schedule", schedule)
    first, *trials = [line.split() for line in (bench.folder / "log").read_text().splitlines()]
    assert starts(outcome) == {"forked"} and first == ["imported"]
    assert len({pid for pid, _ in trials}) == 4 and {seen for _, seen in trials} == {"1"}
    outputs = [path.read_text() for path in bench.folders()[0].glob("**/*round-*") if path.is_file()]
    assert outputs == ["a notice\n"] * 4


def test_a_fork_has_the_memory_of_a_spawn_and_copies_no_page_in_a_step(bench):
    step = (
        "before = resource.getrusage(0).ru_minflt; gc.collect(); "
        "step.log(faults=resource.getrusage(0).ru_minflt - before)"
    )
    file = write(bench, "import torch, numpy; unwritten = numpy.zeros(2**24); unwritten.sum()", step=step)
    forked, spawned = (bench.run(file, "--variants=a", "--rounds=1", "--spawn", each) for each in (False, True))
    assert (starts(forked), starts(spawned)) == ({"forked"}, {"spawned: it was asked for"})
    assert forked.metrics("a")["peak_rss_mib"] == pytest.approx(spawned.metrics("a")["peak_rss_mib"], rel=0.02)
    # A collection writes to every object. Shared pages would fault some 10,000 times.
    assert forked.metrics("a")["faults"] < 500
    assert forked.variant("a")["fingerprint"] == spawned.variant("a")["fingerprint"]


def test_forks_draw_their_own_unseeded_numbers_and_can_use_numpy_s_threads(bench):
    library = "import torch, numpy.random; square = numpy.ones((600, 600)); square @ square"
    step = (
        "step.log(numpy=library.numpy.random.rand(), torch=library.torch.rand(1), "
        "product=(library.square @ library.square)[0, 0])"
    )
    outcome = bench.run(write(bench, library, step=step), "--rounds=1")
    assert starts(outcome) == {"forked"} and outcome.metrics("a")["product"] == 600
    assert all(outcome.metrics("a")[name] != outcome.metrics("b")[name] for name in ("numpy", "torch"))


def test_a_variable_that_the_file_sets_at_its_top_reaches_the_library(bench):
    library = "import os; size = int(os.environ.get('SIZE', 1))"
    outcome = bench.run(write(bench, library, "os.environ['SIZE'] = '7'", "step.log(size=library.size)"))
    [start] = starts(outcome)
    assert "sets variables" in start and outcome.metrics("b")["size"] == 7


def test_what_the_file_makes_at_its_top_is_each_trial_s_own(bench):
    outcome = bench.run(write(bench, top="pid = os.getpid()", step="step.log(own=int(pid == os.getpid()))"))
    assert starts(outcome) == {"forked"} and outcome.metrics("b")["own"] == 1


def test_a_library_that_prepare_rebuilds_is_imported_again(bench):
    top = "def build(case): open('library.py', 'w').write('version = 22')"
    file = write(bench, "version = 1", top, "step.log(version=library.version)")
    file.write_text(file.read_text().replace("@workload(", "@workload(prepare=build, "))
    outcome = bench.run(file)
    assert starts(outcome) == {"forked"} and outcome.metrics("a")["version"] == 22


@pytest.mark.parametrize(
    ("library", "options", "reason"),
    [
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", [], "thread"),
        ("device = open('/dev/zero')", [], "keep /dev/zero open"),
        ("import mmap; shared = mmap.mmap(-1, 4096)", [], "shared memory"),
        ("import subprocess; helper = subprocess.Popen(['sleep', '99'])", [], "start a process"),
        ("", ["--b.threads=1"], "the variants differ"),
        ("", ["--b.library=decimal"], "the variants differ"),
    ],
)
def test_what_is_not_safe_to_fork_is_spawned(bench, library, options, reason):
    [start] = starts(bench.run(write(bench, library), "--rounds=1", *options))
    assert start.startswith("spawned: ") and reason in start


def test_each_case_is_forked_with_its_own_threads(bench):
    file = write(
        bench, "import os; threads = int(os.environ['OMP_NUM_THREADS'])", step="step.log(seen=library.threads)"
    )
    outcome = bench.run(file, "--matrix=threads=1,2", "--rounds=1")
    assert starts(outcome) == {"forked"}
    assert [outcome.metrics("b", threads=count)["seen"] for count in (1, 2)] == [1, 2]


def test_an_import_that_fails_is_the_trial_s_failure(bench):
    outcome = bench.run(write(bench, "raise ImportError('no such kernel')"), code=1)
    assert "no such kernel" in outcome.variant("a")["reason"]


@pytest.mark.parametrize("fault", ["raise", "segfault", "kill", "hang", "exit"])
def test_a_fault_reads_the_same_in_a_fork(bench, fault):
    file = bench.write("work.py", FORKED_TOY)
    options = [f"--b.fault={fault}", "--rounds=1", "--timeout", 2 if fault == "hang" else 600]
    forked, spawned = (bench.run(file, *options, "--spawn", each, code=1) for each in (False, True))
    assert starts(forked) == {"forked"} and forked.variant("a")["status"] == "finished"
    assert forked.variant("b")["reason"] == spawned.variant("b")["reason"]


def test_a_fork_s_daemon_ends_with_its_trial(bench):
    top = """
    import time
    def daemon():
        assert not os.path.exists("pid") or not os.path.exists(f"/proc/{open('pid').read()}/cwd")
        if not (child := os.fork()):
            os.setsid()
            if pid := os.fork():
                print(pid, end="", file=open("pid", "w"), flush=True)
            else:
                time.sleep(600)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert starts(bench.run(write(bench, top=top, step="daemon()"), "--schedule=sequential")) == {"forked"}
    assert not is_alive(int((bench.folder / "pid").read_text()))


def start_and_find_template(bench, *options):
    runner = bench.start("run", bench.write("work.py", FORKED_TOY), "--offline", "--trace=trace", *options)
    wait_for(lambda: any(what.startswith("measured") for _, _, what, _ in bench.trace()))
    trials = {pid for *_, pid in bench.trace()}
    forks = [each.pid for each in psutil.Process(runner.pid).children() if each.cmdline()[-1:] == ["template"]]
    [template] = set(forks) - trials
    return runner, template, trials


def test_nothing_outlives_a_killed_runner(bench):
    runner, template, trials = start_and_find_template(bench, "--steps=100000", "--schedule=lockstep")
    with runner:
        runner.kill()
    assert len(trials) == 2
    wait_for(lambda: not any(map(is_alive, [template, *trials])))


def test_trials_go_on_without_a_template_that_was_killed(bench):
    runner, template, _ = start_and_find_template(bench, "--steps=300", "--schedule=lockstep")
    with runner:
        os.kill(template, signal.SIGKILL)
        text = runner.communicate()[0]
    assert runner.returncode == 0 and "different start (forked and spawned" in text, text
    assert sum(what == "start" for _, _, what, _ in bench.trace()) == 4
