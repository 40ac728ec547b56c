import pytest

from tests.cluster.hosts import Hosts
from tests.cluster.runs import Runs


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    made = Hosts(tmp_path_factory.mktemp("hosts"))
    try:
        made.start()
        yield made
    finally:
        made.stop()


@pytest.fixture(scope="session")
def ssh(hosts):
    return hosts.start_sshd()


@pytest.fixture
def runs(tmp_path):
    made = Runs(tmp_path)
    yield made
    made.close()
