"""Running a benchmark through Slurm. The login node only submits, gathers and logs."""

import shutil
import time
from contextlib import closing

from mlflow_bench.cluster.config import SlurmConfig, read_config
from mlflow_bench.cluster.job_tracker import JobTracker
from mlflow_bench.cluster.slurm import SlurmError, require_slurm
from mlflow_bench.commands.concluding import RunOutcome, conclude
from mlflow_bench.errors import Refusal
from mlflow_bench.plan.model import Plan
from mlflow_bench.plan.request import lost_a_secret
from mlflow_bench.record.events import Extended, Header, Resumed, TrialEnd, TrialStart
from mlflow_bench.redaction import redact, redact_all
from mlflow_bench.results.journal import Busy, Journal, read_header, read_journal
from mlflow_bench.results.layout import Layout, new_layout
from mlflow_bench.runner import benchmark
from mlflow_bench.runner.progress import say
from mlflow_bench.runner.signals import Interrupted, Stop
from mlflow_bench.store.live import LiveUpload

_SHORTEST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 20.0  # A cluster's controller serves everybody.
_PAUSE_SHARE = 0.02


def run(plan: Plan, stop: Stop) -> RunOutcome:
    layout = new_layout()
    config = check_submission(plan, layout)
    with closing(Journal(layout.journal)) as journal:
        upload = LiveUpload(layout, journal, say, offline=plan.settings.offline)
        try:
            benchmark.begin(plan, layout, journal)
            upload.open()
            stop.check()
            jobs = JobTracker(layout, journal, say)
            _submit(jobs, config, stop)
        except (Refusal, Interrupted) as error:
            upload.cancel(redact(str(error)) or "interrupted before the first job")
            shutil.rmtree(layout.folder)
            raise
        return _complete(plan, layout, jobs, upload, stop)


def resume(plan: Plan, stop: Stop, layout: Layout, extension: Extended | None = None) -> RunOutcome:
    """Jobs that are still queued or running are waited for. The nodes check their own hardware."""
    with closing(Journal(layout.journal)) as journal:
        upload = LiveUpload(layout, journal, say, offline=plan.settings.offline)
        jobs = JobTracker(layout, journal, say)
        jobs.poll()
        if extension:
            journal.append(extension)
            jobs.resumed()
        if not (jobs.open or jobs.unfinished()):
            jobs.end(_last_heard(layout))
            upload.open(resuming=True)
            return conclude(plan, layout, upload)
        config = check_submission(plan, layout)
        upload.open(resuming=True)
        for stale in (layout.result, layout.report):
            stale.unlink(missing_ok=True)
        jobs.resumed()
        try:
            _submit(jobs, config, stop)
        except SlurmError as refusal:
            jobs.failures.append(str(refusal))
        return _complete(plan, layout, jobs, upload, stop)


def gather(layout: Layout) -> None:
    """Take in what jobs measured after their submitter was gone. Other benchmarks are left alone."""
    header = read_header(layout.journal)
    if not (header and header.settings.slurm):
        return
    with closing(Journal(layout.journal)) as journal:
        jobs = JobTracker(layout, journal, lambda text: None)
        jobs.poll()
        if jobs.open:
            raise Busy(f"the benchmark {layout.folder.name} still has jobs in Slurm; wait for them")
        jobs.end(_last_heard(layout))


def check_submission(plan: Plan, layout: Layout) -> SlurmConfig:
    """Refuse what would keep the jobs from being submitted."""
    if lost_a_secret(redact_all(plan.arguments)):
        raise Refusal("the command holds a secret, which is not written down for jobs; pass it in a variable")
    config = read_config(str(plan.settings.slurm))
    require_slurm(layout.folder)
    return config


def _submit(jobs: JobTracker, config: SlurmConfig, stop: Stop) -> None:
    """Raises only if no job is in Slurm. A later rejection, as at a limit on jobs, leaves its cases for `resume`."""
    for case in [each for each in jobs.unfinished() if each not in jobs.open]:
        if stop.asked:
            return
        try:
            jobs.submit(case, config)
        except SlurmError as refusal:
            if stop.asked:  # Ctrl-C reaches sbatch too.
                return
            if not jobs.open.keys() - {case}:
                raise
            say(f"warning: {refusal}. `mlflow-bench resume` submits the remaining cases")
            return


def _complete(plan: Plan, layout: Layout, jobs: JobTracker, upload: LiveUpload, stop: Stop) -> RunOutcome:
    _watch(jobs, upload, stop)
    jobs.end(time.time())
    outcome = conclude(plan, layout, upload)
    if jobs.failures and not jobs.new_rounds and not stop.asked:
        raise Refusal(
            f"{jobs.failures[0]}\nNothing was measured. To try again: mlflow-bench resume {outcome.result.id}"
        )
    if all(each.status == "skipped" and not each.rounds for each in outcome.result.variants):
        reasons = dict.fromkeys(f"{each.name}: {each.reason}" for each in outcome.result.variants)
        raise Refusal(f"no variant can run on these nodes. {'; '.join(reasons)}")
    return outcome


def _watch(jobs: JobTracker, upload: LiveUpload, stop: Stop) -> None:
    began_s = time.monotonic()
    cancelling = failing = False
    while jobs.open:
        if not cancelling and stop.asked:
            cancelling = True
            say("cancelling the jobs")
        try:
            jobs.poll(cancel=cancelling)
            failing = False
        except SlurmError as refusal:
            if cancelling:
                raise Refusal(f"{refusal}. The jobs may go on: scancel them, and run `mlflow-bench sync`") from None
            if not failing:
                say(f"warning: {refusal}. The jobs go on, and so does the wait for them")
            failing = True
        if jobs.open:
            upload.update()
            pause_s = 0 if cancelling else min(_PAUSE_SHARE * (time.monotonic() - began_s), _LONGEST_PAUSE_S)
            due_s = time.monotonic() + max(pause_s, _SHORTEST_PAUSE_S)
            while time.monotonic() < due_s and (cancelling or not stop.asked):
                time.sleep(0.2)


def _last_heard(layout: Layout) -> float:
    events = read_journal(layout.journal, steps=False)
    return max(each.at for each in events if isinstance(each, Header | Resumed | TrialStart | TrialEnd))
