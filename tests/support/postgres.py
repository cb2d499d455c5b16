"""A real PostgreSQL in a scratch folder, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.bench import wait_for
from tests.support.programs import need
from tests.support.slurm import free_ports


@dataclass
class Postgres:
    """`psql` is a command that logs in as the superuser. Over TCP a password is needed, as on Debian."""

    port: int
    psql: list[str]


@contextmanager
def running_postgres():
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = need(debians[-1] if debians else "initdb", "the team server's tests need PostgreSQL")
    programs, [port] = Path(initdb).resolve().parent, free_ports(1)
    # PostgreSQL refuses to run as root, and its own user may not enter pytest's folders.
    with tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp") as folder:
        owner = {"cwd": folder}
        if os.geteuid() == 0:
            shutil.chown(folder, "postgres")
            owner |= {"user": "postgres", "group": "postgres", "extra_groups": []}
        log_in = ["--username=postgres", "--auth-local=trust", "--auth-host=scram-sha-256"]
        subprocess.run([initdb, "--no-sync", "-E", "UTF8", "--locale=C", *log_in, "data"], check=True, **owner)
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", folder, "-F"]
        with subprocess.Popen(command, **owner) as server:
            try:
                where = ["-h", folder, "-p", str(port), "-U", "postgres"]
                wait_for(lambda: subprocess.call([programs / "pg_isready", "-q", *where]) == 0, 60)
                yield Postgres(port, [str(programs / "psql"), *where])
            finally:
                server.send_signal(signal.SIGINT)
