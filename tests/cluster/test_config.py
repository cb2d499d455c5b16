"""slurm.json, and what else is refused before Slurm is asked."""

import json
from pathlib import Path

import pytest

from mlflow_bench.cluster.config import read_config
from mlflow_bench.errors import Refusal
from tests.support.bench import ROOT, TOY


def read(tmp_path, data):
    (path := tmp_path / "slurm.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_config(str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    text = '\r\n{"Partition": "gpu",\r\n\r\n"GPUS-per-node": 8, "qos": null, "sbatch": {"--hold": true}}\r\n'
    assert read(tmp_path, text.encode(encoding)).options == {"partition": "gpu", "gpus_per_node": "8", "hold": True}


def test_the_example_is_valid():
    assert read_config(str(ROOT / "projects" / "slurm.json")).options["time"] == "2:00:00"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"partiton": "gpu"}, "did you mean 'partition'"),
        ({"partition": ["a", "b"]}, "partition must be text"),
        ({"partition": ""}, "one line of text"),
        ({"partition": "gpu\ntouch made"}, "one line of text"),
        ({"mem": 64}, "mem must be text"),
        ({"time": "2h"}, "write 90"),
        ({"time": True}, "write 90"),
        ({"gpus_per_node": 1.5}, "must be a count"),
        ({"setup": "module load cuda"}, "a list of shell commands"),
        ({"sbatch": ["--hold"]}, "must map options"),
        ({"sbatch": {"hold": False}}, "change or remove it"),
        ({"sbatch": {"a\ntouch made": 1}}, "no option of sbatch"),
        ({"sbatch": {"job-name": "mine"}}, "could not follow its jobs"),
        ({"sbatch": {"time": 5}, "time": 6}, "set twice"),
        ({"time": 5, "Time": 6}, "set twice"),
        ({"nodes": 2}, "the setting nnodes"),
        ({"exclusive": False}, "to itself"),
        ([], "one object"),
        (b"", "line 1: not valid JSON"),
        (b'{\n"time": 5,\n}', "not valid JSON"),
        (b'{"qos": "\xe9"}', "save it as UTF-8"),
        pytest.param(b" " * 70_000, "over 64 KiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_the_fix(tmp_path, given, said):
    with pytest.raises(Refusal, match=said) as refusal:
        read(tmp_path, given if isinstance(given, bytes) else json.dumps(given))
    assert "slurm.json" in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--slurm=slurm.json"], "sbatch is not on PATH"),
        (["--slurm=other.json"], "cannot read other.json"),
        (["--slurm=slurm.json", "--master_addr=127.0.0.1"], "leave out node_rank and master_addr"),
        (["--slurm=slurm.json", "--note=https://user:password@example.com"], "pass it in a variable"),
    ],
)
def test_refusals_that_need_no_slurm(bench, options, said):
    bench.write("slurm.json", "{}")
    assert said in bench.run(TOY, *options, env={"PATH": str(bench.folder)}, code=2).text
    assert not Path(bench.env["MLFLOW_BENCH_HOME"]).exists()
