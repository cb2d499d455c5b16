"""A team's server, set up by the commands of docs/team-server.md."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests

from tests.support.bench import ROOT, TOY, Bench, wait_for
from tests.support.postgres import running_postgres
from tests.support.slurm import free_ports

PAGE = (ROOT / "docs" / "team-server.md").read_text()


class Team:
    def __init__(self, folder, postgres):
        [port] = free_ports(1)
        self.folder = folder
        self.postgres = postgres
        self.uri = f"http://127.0.0.1:{port}"
        self.passwords = {}
        self._ours = {
            "mlflow.example.com": "127.0.0.1",
            "0.0.0.0": "127.0.0.1",
            "5000": str(port),
            "sudo -u postgres psql": shlex.join(postgres.psql),
            "pretrain --vary attention=eager,sdpa": shlex.quote(TOY),
        }

    def step(self, number, folder, **options):
        """Starts the page's commands, as a user whose home is `folder`."""
        script = re.search(rf"^## {number}\. .*?^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]
        script = re.sub("|".join(map(re.escape, self._ours)), lambda found: self._ours[found[0]], script)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = Bench(folder).env | {"HOME": str(folder), "PATH": path, "PGPORT": str(self.postgres.port)}
        return subprocess.Popen(["bash", "-ec", script], cwd=folder, env=env, text=True, **options)

    def finish_step(self, number, folder, typed=""):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.step(number, folder, **pipes) as process:
            output, errors = process.communicate(typed)
        assert process.returncode == 0, output + errors
        return output, errors

    def log_in(self, user):
        return {
            "MLFLOW_TRACKING_URI": self.uri,
            "MLFLOW_EXPERIMENT_NAME": "benchmarks",
            "MLFLOW_TRACKING_USERNAME": user,
            "MLFLOW_TRACKING_PASSWORD": self.passwords[user],
        }

    def api(self, user, method, path, **fields):
        where = {"params" if method == "GET" else "json": fields}
        url = f"{self.uri}/api/2.0/mlflow/{path}"
        reply = requests.request(method, url, auth=(user, self.passwords[user]), timeout=60, **where)
        assert reply.ok, reply.text
        return reply.json()

    def runs(self, condition=""):
        experiment = self.api("user1", "GET", "experiments/get-by-name", experiment_name="benchmarks")["experiment"]
        ids = [experiment["experiment_id"]]
        return self.api("user1", "POST", "runs/search", experiment_ids=ids, filter=condition).get("runs", [])

    def dump(self):
        """All that the tracking database holds."""
        psql, *where = self.postgres.psql
        return subprocess.check_output([Path(psql).with_name("pg_dump"), *where, "mlflow"])

    @contextmanager
    def serving(self):
        log = self.folder / "server.log"
        with (
            log.open("w") as file,
            self.step(3, self.folder, stdout=file, stderr=file, start_new_session=True) as server,
        ):

            def is_up():
                assert server.poll() is None, log.read_text()
                with suppress(requests.RequestException):
                    return requests.get(f"{self.uri}/health", timeout=5).ok

            try:
                wait_for(is_up, 300)
                yield
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with running_postgres() as postgres:
        team = Team(tmp_path_factory.mktemp("server"), postgres)
        team.finish_step(2, team.folder)
        with team.serving():
            team.passwords = dict(line.split() for line in team.finish_step(4, team.folder)[0].splitlines())
            secrets = (team.folder / "mlflow-server" / "server.env").read_text()
            team.passwords["admin"] = re.search(r"ADMIN_PASSWORD=(\w+)", secrets)[1]
            yield team
