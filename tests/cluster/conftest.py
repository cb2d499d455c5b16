import pytest

from tests.cluster.login import Cluster
from tests.support.slurm import running_slurm


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as running:
        yield running


@pytest.fixture
def cluster(slurm, tmp_path):
    yield Cluster(tmp_path, slurm)
    slurm.clear()
