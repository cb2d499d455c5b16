"""Trials that span nodes. The same command runs on each; node 0 leads, and keeps the one journal.

Torchrun connects the ranks. This connection only says which trial is next, and brings back what the
other nodes measured. Like torchrun's own, it is for a trusted network.
"""

import hashlib
import json
import select
import socket
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from mlflow_bench import __version__
from mlflow_bench.errors import DiskFull, Refusal
from mlflow_bench.plan.model import Plan
from mlflow_bench.record.events import NodeJoined
from mlflow_bench.runner.context import Context
from mlflow_bench.runner.diagnosis import Ending
from mlflow_bench.runner.trial_run import TrialRun
from mlflow_bench.worker.channel import LOST, Peer

_POLL_S = 0.1
_AFTER_A_FAILURE_S = 8.0  # For the other nodes to notice by themselves, and say what they saw.


def _digest(plan: Plan) -> str:
    variants = [(v.params, asdict(v.settings) | {"python": None}) for case in plan.cases for v in case.variants]
    settings = plan.settings
    same = [__version__, plan.workload.name, variants, settings.nnodes, settings.sensors, settings.energy_window]
    return hashlib.sha256(json.dumps(same, sort_keys=True).encode()).hexdigest()


class _Over(Exception):
    """Another node has ended this trial."""


class Followers:
    """Node 0's view of the other nodes. With one node there are none."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers: dict[int, Peer] = {}

    def gather(self) -> None:
        settings = self._context.plan.settings
        if settings.nnodes == 1:
            return
        address = (settings.master_addr, settings.master_port + 1)
        try:
            listener = socket.create_server(address)
        except OSError as error:
            raise Refusal(
                f"node 0 cannot listen on {address[0]}:{address[1]} ({error}); "
                "master_addr must be this node's address, and master_port and the port after it must be free"
            ) from None
        self._context.progress.say(f"waiting for the other {settings.nnodes - 1} node(s)")
        deadline = time.monotonic() + settings.timeout
        with listener:
            while missing := set(range(1, settings.nnodes)) - self._peers.keys():
                self._context.check()
                if time.monotonic() > deadline:
                    raise Refusal(f"node {min(missing)} did not join; run the same command there, with its node_rank")
                if select.select([listener], [], [], _POLL_S)[0]:
                    self._admit(Peer(listener.accept()[0]), missing)

    def dismiss(self, status: str) -> None:
        for peer in self._peers.values():
            peer.send(do="leave", status=status)
            peer.socket.close()

    def run_with(self, trial: TrialRun, round: int) -> Ending:
        """Run a trial to its end on all nodes."""
        for peer in self._peers.values():
            peer.send(do="trial", trial=trial.number, variant=trial.variant.id, round=round, profiled=trial.profiled)
        endings: dict[int, Ending] = {}
        deadline = float("inf")

        def listen(timeout_s: float = 0) -> None:
            nonlocal deadline
            for node, peer in self._peers.items():
                if node not in endings and (report := peer.receive(timeout_s)):
                    endings[node] = self._take(node, report, trial, round)
            if any(each.status != "finished" for each in endings.values()):
                deadline = min(deadline, time.monotonic() + _AFTER_A_FAILURE_S)
            if time.monotonic() > deadline:
                raise _Over

        try:
            trial.run_to_end(listen)
        except _Over:
            trial.abort("failed")
        assert trial.ending is not None
        endings[0] = trial.ending
        for patience_s in (self._context.plan.settings.timeout, _AFTER_A_FAILURE_S):
            deadline = time.monotonic() + patience_s
            with suppress(_Over):
                while self._peers.keys() - endings.keys():
                    self._context.check()
                    listen(_POLL_S)
            for node in self._peers.keys() - endings.keys():
                self._peers[node].send(do="abort")
        for node in self._peers.keys() - endings.keys():
            self._peers[node].socket.close()
            endings[node] = Ending("failed", f"node {node} does not answer")
        bad = [each for each in endings.values() if each.status != "finished"]
        if not self._peers or not bad:
            return endings[0]
        blamed = [each for each in bad if each.first_hand] or bad
        reasons = dict.fromkeys(each.reason for each in blamed if each.reason)
        return Ending(blamed[0].status, "; ".join(reasons), blamed[0].cause)

    def _admit(self, peer: Peer, missing: set[int]) -> None:
        hello = peer.receive(5) or {}
        if "digest" not in hello:
            peer.socket.close()
        elif hello["digest"] == _digest(self._context.plan) and hello["node"] in missing:
            self._peers[hello["node"]] = peer
            self._context.journal.append(NodeJoined(hello["node"], hello["facts"]))
        else:
            problem = f"node {hello['node']} has other parameters or another version than node 0, or joined twice"
            peer.send(do="leave", status="refused", reason=problem)
            raise Refusal(f"{problem}; run the same command on every node, changing only node_rank")

    def _take(self, node: int, report: dict[str, Any], trial: TrialRun, round: int) -> Ending:
        if report is LOST:
            return Ending("failed", f"the connection to node {node} was lost")
        if "full_disk" in report:
            raise DiskFull(f"{report['full_disk']} on node {node}")
        self._context.journal.append_lines(report["journal"].encode())
        output = self._context.layout.output(trial.variant.id, round)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.with_suffix(f".node-{node}.txt").write_text(report["output"], encoding="utf-8")
        return Ending(**report["ending"])


def follow(context: Context, prepared: dict[int, dict[str, Any]], facts: dict[str, str]) -> str:
    """Run the trials that node 0 asks for, and return the benchmark's status."""
    plan = context.plan
    variants = {each.id: each for case in plan.cases for each in case.variants}
    leader = _connect(context)
    leader.send(node=plan.settings.node_rank, digest=_digest(plan), facts=facts)
    orders: list[dict[str, Any]] = []

    def listen() -> None:
        if order := leader.receive(0):
            orders.append(order)
            raise _Over

    with leader.socket:
        while True:
            context.check()
            order = orders.pop() if orders else leader.receive(_POLL_S) or {}
            if order is LOST:
                context.progress.say("the connection to node 0 was lost")
                return "failed"
            if order.get("status") == "refused":
                raise Refusal(order["reason"])
            if order.get("do") == "leave":
                return str(order["status"])
            if order.get("do") != "trial":
                continue
            variant, round = variants[order["variant"]], order["round"]
            offset = context.layout.journal.stat().st_size
            context.progress.starting(variant, round)
            trial = TrialRun(
                context, order["trial"], variant, round, prepared.get(variant.id, {}), profiled=order["profiled"]
            )
            try:
                with suppress(_Over):
                    trial.run_to_end(listen)
            except DiskFull as full:
                leader.send(full_disk=full.where)
                raise
            finally:
                trial.abort("failed")
            assert trial.ending is not None
            context.progress.ended(variant, trial.ending)
            leader.send(
                ending=asdict(trial.ending),
                journal=context.layout.journal.read_bytes()[offset:].decode(),
                output=context.layout.output(variant.id, round).read_text(encoding="utf-8"),
            )


def _connect(context: Context) -> Peer:
    settings = context.plan.settings
    deadline = time.monotonic() + settings.timeout
    context.progress.say("waiting for node 0")
    while True:
        context.check()
        try:
            return Peer(socket.create_connection((settings.master_addr, settings.master_port + 1), timeout=2))
        except OSError as error:
            if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                raise Refusal(f"cannot reach node 0 at {settings.master_addr} ({error}); check master_addr") from None
            time.sleep(0.5)
