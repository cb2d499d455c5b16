import platform
import subprocess
import sys

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.moe_optimizer.memory import keep_freed_memory

FREE_A_BLOCK = """
import psutil
from mlflow_bench.workloads.moe_optimizer.memory import keep_freed_memory
in_effect, before = keep_freed_memory({}, on_cpu=True), psutil.Process().memory_info().rss
block = b"1" * (100 * 2**20)
del block
print(in_effect, psutil.Process().memory_info().rss - before > 90 * 2**20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has mallopt")
@pytest.mark.parametrize(("wanted", "kept"), [(None, True), (False, False)])
def test_what_is_logged_is_what_malloc_does(wanted, kept):
    assert subprocess.check_output([sys.executable, "-c", FREE_A_BLOCK.format(wanted)], text=True) == f"{kept} {kept}\n"


def test_on_a_gpu_it_is_off_and_asking_for_it_is_refused():
    assert keep_freed_memory(None, on_cpu=False) is False
    with pytest.raises(Refusal, match="needs the CPU"):
        keep_freed_memory(True, on_cpu=False)
