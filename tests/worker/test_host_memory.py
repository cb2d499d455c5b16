import pytest

from mlflow_bench import free_host_bytes
from mlflow_bench.probes.host import available_memory_mib
from mlflow_bench.worker import host_memory

V2 = {"job/memory.max": "5000", "job/memory.current": "3000", "job/memory.stat": "active_file 100\ninactive_file 400"}
V1 = {
    "memory/job/memory.limit_in_bytes": "6000",
    "memory/job/memory.usage_in_bytes": "3000",
    "memory/job/memory.stat": "active_file 1\ninactive_file 4\ntotal_active_file 100\ntotal_inactive_file 400",
}


@pytest.mark.parametrize(
    ("cgroup", "limits", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max"}, 8192),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000"}, 5000),
        ("3:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "6000"}, 6000),
        ("0::/job/step", V2, 2500),
        ("0::/job", V2 | {"job/memory.current": "5600"}, 0),
        ("0::/other", V2, 8192),
        ("4:memory:/job/step\n0::/", V1, 3500),
        # A container sees its own group as the root, whatever its name outside.
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "7000"}, 7000),
    ],
)
def test_free_memory_respects_a_cgroup(tmp_path, cgroup, limits, expected):
    files = {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB\n", "proc/self/cgroup": cgroup}
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert min(host_memory.linux_bounds(tmp_path)) == expected


def test_workloads_and_lockstep_heed_the_same_limit(monkeypatch):
    monkeypatch.setattr(host_memory, "linux_bounds", lambda root: [2**40, 3 * 2**20])

    assert (free_host_bytes(), available_memory_mib()) == (3 * 2**20, 3)
