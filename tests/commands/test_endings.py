"""However a command ends, its exit status is true, and it leaves nothing behind that it should not."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing

import pytest

import mlflow_bench
from mlflow_bench import temporary
from mlflow_bench.commands.clean import CACHES, DELIVERED, PENDING, RUNNING, clean
from mlflow_bench.commands.sync import sync
from mlflow_bench.results.journal import Busy, Journal
from mlflow_bench.runner.diagnosis import full_disk
from tests.support.bench import TOY, is_alive, wait_for


@pytest.mark.parametrize("redirection", ["2>&1 | true", ">&- 2>&- <&-"])
def test_closed_output_does_not_change_the_exit_status(bench, redirection):
    command = [sys.executable, "-m", "mlflow_bench", "run", TOY, "--offline", "--b.hold_mib=50", "--rounds=3"]
    script = f'set -o pipefail; "$@" --gate=peak_memory_mib:2% {redirection}'
    assert subprocess.run(["bash", "-c", script, "-", *command], cwd=bench.folder, env=bench.env).returncode == 3
    assert mlflow_bench.BenchmarkResult.load(bench.folders()[0] / "journal.jsonl").status == "finished"


def test_a_killed_runner_leaves_no_temporary_folder(bench):
    with tempfile.TemporaryDirectory() as scratch:
        with bench.start("run", TOY, "--offline", "--fault=hang", "--trace=trace", env={"TMPDIR": scratch}) as runner:
            wait_for(bench.trace)
            assert os.listdir(scratch)
            runner.kill()
        wait_for(lambda: not os.listdir(scratch))


PROGRAM = """
    import os, signal, sys, time
    def clean_up(*_):
        time.sleep(0.2)
        os.remove("container")
        os._exit(0)
    signal.signal(signal.SIGTERM, clean_up)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print("waiting for a lock")  # It stays in the buffer.
    open("container", "w")
    time.sleep(600)
"""
ONCE = ("--rounds=1", "--steps=1", "--warmup=0", "--offline=true", "--sensors=none")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_program_gets_sigterm_and_a_moment_to_clean_up(bench, number):
    with bench.start("run", "command", *ONCE, "--", sys.executable, bench.write("program.py", PROGRAM)) as runner:
        wait_for((bench.folder / "container").exists)
        runner.send_signal(number)
    wait_for(lambda: not (bench.folder / "container").exists(), 20)


def test_what_a_program_printed_before_it_hung_is_kept(bench):
    bench.run("command", *ONCE, "--timeout=4", "--", sys.executable, bench.write("program.py", PROGRAM), code=1)
    assert "waiting for a lock" in (bench.folders()[0] / "output/variant-0/round-0.txt").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows another process's limits")
def test_a_process_that_detaches_with_a_clean_environment_ends_with_its_trial(bench):
    bench.run("command", *ONCE, "--", "sh", "-c", "env -i setsid sleep 600 & echo $! > pid; sleep 0.2")
    assert not is_alive(int((bench.folder / "pid").read_text()))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_a_full_disk_interrupts_and_the_benchmark_can_be_resumed(bench):
    program = "echo run >> runs; if [ $(wc -l < runs) = 2 ]; then cat runs > /dev/full; fi"
    outcome = bench.run("command", *ONCE[1:], "--rounds=2", "--", "sh", "-c", program, code=2)
    assert "the disk is full at" in outcome.text and "resume" in outcome.text
    bench.command("resume")
    [variant] = mlflow_bench.BenchmarkResult.load(bench.folder / "result.json").variants
    assert (variant.status, [each.round for each in variant.rounds]) == ("finished", [0, 1])
    assert (bench.folder / "runs").read_text().count("run") == 3


def test_a_worker_that_can_write_nothing_at_all_interrupts_too(bench):
    source = """
        import dataclasses, resource
        from mlflow_bench import workload

        @dataclasses.dataclass
        class Config:
            pass

        @workload()
        def mute(config: Config, trial):
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
            for step in trial.steps():
                pass
    """
    assert "the disk is full at" in bench.run(bench.write("mute.py", source), *ONCE, code=2).text


def test_the_full_disk_is_named_and_shared_memory_is_none(tmp_path):
    assert full_disk("OSError: [Errno 28] No space left on device: '/data/a.pt'", [tmp_path]) == "/data/a.pt"
    assert full_disk("unable to write to file </torch_12_34>: No space left on device (28)", [tmp_path]) is None
    assert full_disk("RuntimeError: the toy broke", [tmp_path]) is None


def test_a_sweep_removes_only_what_a_dead_process_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "theirs").mkdir()
    with temporary.TemporaryFolder() as alive:
        code = "import os; from mlflow_bench.temporary import *; print(TemporaryFolder().path, flush=True); os._exit(0)"
        left = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})
        assert os.path.isdir(left.strip())
        temporary.sweep()
        assert set(tmp_path.iterdir()) == {alive, tmp_path / "theirs"}


def test_sync_delivers_a_folder_that_it_may_not_write(inside, monkeypatch):
    folder = mlflow_bench.run(TOY, rounds=1, variants="a", offline=True).folder
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    access = os.access  # The superuser ignores permissions.
    monkeypatch.setattr(
        os, "access", lambda path, mode, **how: folder.name not in str(path) and access(path, mode, **how)
    )
    with closing(Journal(folder / "journal.jsonl")):
        assert isinstance(next(sync([str(folder)], None))[1], Busy)
    first, second = (next(sync([str(folder)], None))[1] for _ in range(2))
    assert (first.is_new, second.is_new) == (True, False)
    assert mlflow_bench.BenchmarkResult.load(first.result.run_id) == mlflow_bench.BenchmarkResult(**dict(first.result))
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))} == before


def test_clean_removes_what_is_old_and_delivered_and_nothing_else(inside):
    home = inside.folder / "home"
    pending = mlflow_bench.run(TOY, rounds=1, variants={"a": {}}, offline=True).folder
    for name in ("old", "new", "running", "resumed"):
        folder = shutil.copytree(pending, home / "benchmarks" / name)
        (folder / ".delivered").write_text(str((folder / "journal.jsonl").stat().st_size - (name == "resumed")))
    theirs = [inside.write(name, "x") for name in ("home/mlflow.db", "elsewhere/engine")]
    for name in ("cache/old/engine", "cache/read/engine", "suites/unused.yaml"):
        inside.write(f"home/{name}", "x" * 2000)
    (home / "cache/link").symlink_to(theirs[1].parent)
    long_ago = time.time() - 31 * 86_400
    for path in set(home.rglob("*")) - {home / "benchmarks/new/result.json"}:
        os.utime(path, (time.time() if "/read/" in str(path) else long_ago, long_ago), follow_symlinks=False)

    def removed(entries):
        return {str(each.path.relative_to(home)) for each in entries if each.is_removed}

    with closing(Journal(home / "benchmarks/running/journal.jsonl")):
        assert {each.kind for each in clean(None)} == {DELIVERED, PENDING, RUNNING, CACHES}
        assert removed(clean(None)) == set() == removed(clean(40))
        assert removed(clean(30, dry_run=True)) == {"benchmarks/old"}
    assert "Would remove 5 of 9" in inside.command("clean", "--older-than=30d", "--dry-run").text
    gone = {"benchmarks/old", "benchmarks/running", "cache/old", "cache/link", "suites/unused.yaml"}
    assert removed(clean(30)) == gone and not any(os.path.lexists(home / each) for each in gone)
    clean(0)
    assert set(inside.folders()) == {pending, home / "benchmarks/resumed"}
    assert all(path.exists() for path in theirs)
    assert "30d, 12h or 2w" in inside.command("clean", "--older-than=soon", code=2).text
