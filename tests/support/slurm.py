"""A real Slurm in a scratch folder: one controller and several nodes, all of them this machine, on loopback."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.bench import wait_for
from tests.support.programs import need

NODES = ("n1", "n2", "n3", "n4")
_CONFIG = """\
ClusterName=scratch
SlurmctldHost={host}({address})
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
KillWait=10
{nodes}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def two_free_ports():
    """The first of two in a row."""
    while True:
        [port] = free_ports(1)
        with suppress(OSError), socket.create_server(("127.0.0.1", port + 1)):
            return port


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def ask(self, *command, check=True):
        done = subprocess.run(command, env=os.environ | self.env, cwd=self.folder, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def jobs(self, states="all"):
        """Each job's name by its id."""
        lines = self.ask("squeue", "--noheader", f"--states={states}", "--format=%i %j").splitlines()
        return dict(line.split() for line in lines)

    def active(self):
        return self.jobs("pending,running,completing")

    def clear(self):
        if active := self.active():
            self.ask("scancel", *active, check=False)
        wait_for(lambda: not self.active())


@contextmanager
def running_slurm():
    for program in ("/usr/sbin/munged", "/usr/sbin/slurmctld", "/usr/sbin/slurmd", "sbatch"):
        need(program, "the cluster's tests need Debian's slurmctld, slurmd, slurm-client and munge")
    # Not under pytest's folder: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name, ExitStack() as stack:
        slurm = Slurm(Path(name))
        _configure(slurm.folder)

        def start(program, *arguments):
            log = stack.enter_context((slurm.folder / "log").open("a"))
            command = [f"/usr/sbin/{program}", *arguments]
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | slurm.env, stdout=log, stderr=log))
            stack.callback(process.terminate)

        files = (f"--{kind}-file={name}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={name}/munge.socket", *files)
        wait_for((slurm.folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        try:
            idle = ("sinfo", "--noheader", "--partition=main", "--format=%D %t")
            wait_for(lambda: slurm.ask(*idle, check=False) == f"{len(NODES)} idle", 60)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{(slurm.folder / 'log').read_text()}") from None
        stack.callback(slurm.clear)
        yield slurm


def _configure(folder):
    host = socket.gethostname().partition(".")[0]
    # Slurm's daemons listen on the address of the host's name, or else on all addresses.
    if not (address := socket.gethostbyname(host)).startswith("127."):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Slurm needs {host} to be 127.0.0.1 in /etc/hosts")
    port, *ports = free_ports(1 + len(NODES))
    nodes = "\n".join(
        f"NodeName={node} NodeHostname={host} NodeAddr={address} Port={own} CPUs=2"
        for node, own in zip(NODES, ports, strict=True)
    )
    for name in ("state", *NODES):
        (folder / name).mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    text = _CONFIG.format(host=host, address=address, port=port, user=getpass.getuser(), folder=folder, nodes=nodes)
    (folder / "slurm.conf").write_text(text)
