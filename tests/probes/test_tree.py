import subprocess
import sys

import psutil
import pytest

from mlflow_bench.probes import tree

# A child that a second thread started, and a grandchild in a session of its own.
FAMILY = """
import subprocess, sys, threading
child = "import subprocess; subprocess.run(['sh', '-c', 'echo; read x'], start_new_session=True)"
threading.Thread(target=subprocess.run, args=[[sys.executable, "-c", child]]).start()
"""


@pytest.mark.parametrize("listed", sorted({tree._LISTS_CHILDREN, False}))
def test_descendants_are_found_under_any_thread_and_session(monkeypatch, listed):
    monkeypatch.setattr(tree, "_LISTS_CHILDREN", listed)
    with subprocess.Popen([sys.executable, "-c", FAMILY], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as root:
        root.stdout.readline()
        found, expected = tree.descendants(root.pid), psutil.Process(root.pid).children(recursive=True)
    assert len(found) == 2 and set(found) == set(expected)
    assert tree.descendants(root.pid) == []
