"""The commands of docs/tutorial.md, read from that page and run in one shell."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.bench import ROOT
from tests.support.scripts import local_results

pytest.importorskip("torch")

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
STEP = "=== the next step ==="


def blocks(language, text):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def columns(output):
    """The heads of the first table."""
    return set(re.search(r"^(.*)\n─+$", output, re.MULTILINE)[1].split())


def test_the_tutorial_goes_as_it_says(bench):
    sections = re.split(r"^## \d\. ", PAGE, flags=re.MULTILINE)
    script = f"echo '{STEP}'\n".join("".join(blocks("sh", section)) for section in sections)
    script = script.rstrip() + " --dry_run"  # The bisection would take minutes, and has tests of its own.
    bench.write(".gitconfig", "[user]\nname = reader\nemail = reader@example.com\n")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=ROOT,
        env=bench.env | {"HOME": str(bench.folder), "PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    *printed, bisection = done.stdout.split(STEP)[1:]
    assert "There are 3 commits to search" in bisection
    for shown, output in zip(blocks("text", PAGE)[:-1], printed, strict=True):
        assert columns(shown) <= columns(output)  # With an energy sensor, a ranking has more.
    assert "Start the UI" in printed[0] and "The run" in printed[0]

    first, own, sweep, gated = local_results(bench)
    assert all(each.run_id for each in (first, own, sweep, gated))
    assert [each.agree for result in (first, own, sweep, gated) for each in result.agreements] == [True] * 6
    assert all({"forward", "backward", "optimizer"} <= set(each.stages) for each in own.variants)
    assert [each.fits for each in sweep.ranking] == [True] * 4

    # The limit on memory trips however busy the machine is.
    assert "peak_memory_mib" in [each.metric for each in gated.gates if each.fails]
    assert "exit status 3" in printed[3]
    folder = bench.folder / "bench-tutorial"
    assert (folder / "mlflow.db").exists() and "peak_memory_mib" in (folder / "benchmark.md").read_text()
