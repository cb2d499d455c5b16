"""What macOS does to the probes, played on any host."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mlflow_bench.probes import disturbance, tree
from mlflow_bench.worker import devices, host_memory
from tests.support.bench import TOY, wait_for

FAILING_PSUTIL = """
    import itertools, psutil

    def fail(name, owner, error, after):
        works, calls = getattr(owner, name), itertools.count()

        def failing(*arguments):
            if next(calls) >= after:
                raise error
            return works(*arguments)

        setattr(owner, name, failing)

    for name in ("virtual_memory", "swap_memory"):
        fail(name, psutil, RuntimeError("host_statistics64(HOST_VM_INFO64) syscall failed"), {after})
    for name in ("environ", "cmdline"):
        fail(name, psutil.Process, SystemError("returned a result with an exception set"), 0)
"""


@pytest.mark.parametrize("after", [0, 1], ids=["at once", "after a call"])
def test_a_benchmark_finishes_where_psutil_raises_as_on_macos_27(bench, after):
    site = bench.write("site/sitecustomize.py", FAILING_PSUTIL.format(after=after)).parent
    run = bench.run(
        TOY, "--vary=sleep_ms=1,2", "--child_mib=1", "--rounds=2", "--steps=3", env={"PYTHONPATH": str(site)}
    )
    assert [each["status"] for each in run.result["variants"]] == ["finished"] * 2
    assert "Traceback" not in run.text
    assert int(run.result["provenance"]["memory_gib"]) > 0
    variant = run.result["variants"][0]
    assert variant["params"]["schedule"] == "sequential"
    assert variant["provenance"]["schedule_reason"] == "the host's free memory cannot be read"


@pytest.mark.parametrize(("script", "warned"), [('echo "$2 0"', False), ('echo "$2 1"', True), ("exit 1", False)])
def test_thermal_pressure_is_a_warning(tmp_path, monkeypatch, script, warned):
    (tmp_path / "notifyutil").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "notifyutil").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(disturbance, "sys", SimpleNamespace(platform="darwin"))
    reading = disturbance.read_host()
    assert any("cooldown" in each for each in disturbance.disturbances(reading, reading, 2)) == warned


def test_swapping_is_read_from_the_swap_outs(tmp_path, monkeypatch):
    report = "Mach Virtual Memory Statistics: (page size of 16384 bytes)\nPageouts: 999999.\nSwapouts:    6400."
    (tmp_path / "vm_stat").write_text(f'#!/bin/sh\necho "{report}"\n')
    (tmp_path / "vm_stat").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(disturbance, "sys", SimpleNamespace(platform="darwin"))
    assert disturbance.read_host().swapped_out_mib == 100


def test_memory_has_the_metal_buffers_of_a_process_and_of_its_children(monkeypatch):
    """`struct rusage_info_v4` is a UUID and 35 counters. The footprint is the 8th, and its peak the 29th."""

    class Usage(ctypes.Structure):
        _fields_ = (("uuid", ctypes.c_uint8 * 16), ("counters", ctypes.c_uint64 * 35))

    def proc_pid_rusage(pid, flavor, buffer):
        assert flavor == 4
        counters = Usage.from_buffer(buffer).counters
        counters[7], counters[28] = 50 * 2**30, 60 * 2**30
        return 0

    monkeypatch.setattr(host_memory, "_proc_pid_rusage", lambda: proc_pid_rusage)
    assert host_memory.lifetime_peak_mib() == 60 * 1024
    with subprocess.Popen(["sh", "-c", "sleep 60 & echo; wait"], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [child] = tree.descendants(parent.pid)
        try:
            wait_for(lambda: child.name() == "sleep")
            assert tree.read_tree(parent.pid).rss_mib == 2 * 50 * 1024
        finally:
            child.kill()


def test_an_mps_that_cannot_allocate_is_no_device(monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 0 bytes)")

    cuda, mps = SimpleNamespace(is_available=lambda: False), SimpleNamespace(is_available=lambda: True)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, backends=SimpleNamespace(mps=mps), ones=ones))
    assert devices.resolve_torch("auto") == "cpu"
