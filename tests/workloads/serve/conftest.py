import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from mlflow_bench import Case
from mlflow_bench.workloads.serve import serve
from mlflow_bench.workloads.serve.config import Config
from tests.support.bench import ROOT
from tests.support.generation import SETTINGS, Record
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.worker import make_trial, make_variant


class Served(Record):
    def samples(self, name):
        return [value for step in self.steps for value in step["samples"][name]]

    def rate(self, name):
        time_ms = sum(step["time_ms"] for step in self.steps)
        return sum(step["values"][name] * step["time_ms"] for step in self.steps) / time_ms

    def logged(self, name):
        return [step["values"][name] for step in self.steps if name in step["values"]]

    @property
    def warnings(self):
        return " ".join(each["message"] for each in self.all("warning"))

    @property
    def doubts(self):
        return " ".join(each["reason"] for each in self.all("doubt"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its end token is the likeliest about every other time, so an output is short unless its length is fixed."""
    import torch
    from safetensors.torch import load_file, save_file

    folder = tiny_model(tmp_path_factory.mktemp("model"))
    weights = load_file(folder / "model.safetensors")
    head = weights["lm_head.weight"]
    # llama-server fails a chat whose output is not UTF-8. A logit of 0 keeps those bytes out of the top 40.
    head[[token for token in range(len(head)) if not tiny_tokenizer().decode([token]).isascii()]] = 0
    head[2] = 5 * torch.randn(head.shape[1], generator=torch.Generator().manual_seed(0))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def mock_command():
    return [sys.executable, str(ROOT / "tests/support/openai_mock.py")]


@pytest.fixture
def mock(mock_command, tmp_path):
    """Starts a mock, and gives its address. `mock.requests()` are those that it got."""
    log = tmp_path / "requests.jsonl"

    def start(*options):
        process = stack.enter_context(
            subprocess.Popen([*mock_command, f"--log={log}", *options], stdout=subprocess.PIPE)
        )
        stack.callback(process.kill)
        return process.stdout.readline().decode().strip()

    start.requests = lambda: [json.loads(line) for line in log.read_text().split("\n")[:-1]]
    with ExitStack() as stack:
        yield start


@pytest.fixture
def run(tmp_path):
    """One trial in this process."""

    def trial(**options):
        settings = {name: options.pop(name, default) for name, default in SETTINGS.items()}
        settings["judged_metrics"] = options.pop("judged_metrics", ())
        settings["within"] = options.pop("within", None)
        config, record = Config(**options), Served()
        serve.prepare(Case((make_variant(record.emit, config, settings, tmp_path),), tmp_path, tmp_path))
        serve(config, make_trial(record, settings, tmp_path, prepared=record.merged("share", "values")))
        return record

    return trial
