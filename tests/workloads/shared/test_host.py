import pytest

from mlflow_bench.workloads.shared.host import free_host_bytes


@pytest.mark.parametrize(
    ("cgroup", "limits", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max"}, 8192),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000"}, 5000),
        ("3:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "6000"}, 6000),
    ],
)
def test_free_memory_respects_a_cgroup(tmp_path, cgroup, limits, expected):
    files = {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB\n", "proc/self/cgroup": cgroup}
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert free_host_bytes(tmp_path) == expected
