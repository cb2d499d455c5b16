"""The real Trial and Variant in this process, with a stand-in at the runner's end of the channel."""

from pathlib import Path

from mlflow_bench import Trial, Variant
from mlflow_bench.record.worker_jobs import VariantJob, VisibleSettings
from mlflow_bench.worker.paced_loop import PacedLoop
from mlflow_bench.worker.profiling import ProfiledLoop


def make_variant(emit, config, settings, folder, *, id=0, name="default", named=True):
    return Variant(emit, VariantJob(id, name, named, VisibleSettings(**settings), str(folder)), config)


def make_trial(runner, settings, folder="", *, name="default", prepared=None, among=(), profile=False, **more):
    """`runner` has a channel's `emit` and `ask`."""
    visible = VisibleSettings(**settings)
    loop, folder = PacedLoop(runner, visible), Path(folder)
    if profile:
        loop = ProfiledLoop(runner, visible, folder, 0)
    return Trial(loop, name, visible, artifacts=folder, folder=folder, prepared=prepared, variants=among, **more)
