"""The wheel, in a new environment that has only what the wheel asks for."""

import json
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import Distribution, PathDistribution

import pytest
from packaging.requirements import Requirement

from tests.support.bench import ROOT
from tests.support.results import result, variant


def link_requirements(distribution, extras, site, seen):
    """Links to this environment's copies, which takes a second where installing them takes minutes."""
    for each in map(Requirement, distribution.requires or ()):
        wanted = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if wanted and (key := (each.name, *sorted(each.extras))) not in seen:
            seen.add(key)
            found = Distribution.from_name(each.name)
            assert each.specifier.contains(found.version, prereleases=True), each
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
            link_requirements(found, each.extras, site, seen)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "mlflow_bench", source / "mlflow_bench", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "."], cwd=source, check=True)
    [built] = source.glob("*.whl")
    return built


def install(bench, wheel, *extras):
    """A function that runs the installed command."""
    folder = bench.folder / "env"
    venv.create(folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-compile", wheel], check=True)
    [site] = folder.glob("lib/*/site-packages")
    link_requirements(PathDistribution(next(site.glob("mlflow_bench-*"))), extras, site, set())

    def command(*arguments, code=0):
        words = [folder / "bin/mlflow-bench", *arguments]
        done = subprocess.run(words, cwd=bench.folder, env=bench.env, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    return command


def test_the_wheel_has_every_file_of_the_package(wheel):
    files = [path for path in (ROOT / "mlflow_bench").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    with zipfile.ZipFile(wheel) as archive:
        assert {str(path.relative_to(ROOT)) for path in files} <= set(archive.namelist())


def test_without_extras_all_but_the_workloads_work(bench, wheel):
    command = install(bench, wheel)
    assert "compare" in command("--help")
    assert "mlx_cce" in command("list")
    assert "needs torch" in command("doctor")
    bench.write("a.json", result(variant("x", step_ms=[10, 11])).to_json())
    assert "1.000" in command("compare", "a.json", "a.json")
    assert "install with: pip install" in command("run", "mlx_cce", code=2)


def test_with_its_extra_mlx_cce_runs(bench, wheel):
    pytest.importorskip("mlx_lm")
    from tests.support.models import tiny_model

    command = install(bench, wheel, "mlx-cce")
    model = tiny_model(bench.folder / "model")
    command("run", "mlx_cce", "--model", model, "--rounds=1", "--seq_len=16", "--compile=false", "--output=r.json")
    finished = json.loads((bench.folder / "r.json").read_text())
    assert [each["agree"] for each in finished["agreements"]] == [True]
    assert "git_commit" not in finished["provenance"]
    assert list(bench.runs("variant")) != []
