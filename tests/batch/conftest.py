import pytest

from tests.batch.support import Cluster


@pytest.fixture
def make_cluster(tmp_path):
    made = []

    def make(scheduler):
        made.append(Cluster(scheduler, tmp_path))
        return made[-1]

    yield make
    for cluster in made:
        cluster.close()


@pytest.fixture
def torque(make_cluster):
    return make_cluster("torque")
