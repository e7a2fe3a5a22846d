import pytest

from tests.faults.cluster import Cluster, Network, has_privilege
from tests.faults.farm_under_test import LEASE, FarmUnderTest
from tests.faults.gate import Gate
from tests.harness import unavailable


@pytest.fixture(scope="session")
def namespaces():
    if not has_privilege():
        unavailable("network and mount namespaces need root, or CAP_SYS_ADMIN and CAP_NET_ADMIN")


@pytest.fixture
def plain_folders(site):
    """For a fault that an isolated step cannot cause."""
    site.env["FARM_ISOLATION"] = "off"


@pytest.fixture(params=["required", "off"], ids=["isolated", "plain"])
def either_isolation(request, site):
    site.env["FARM_ISOLATION"] = request.param


@pytest.fixture
def gate(site, cv):
    gate = Gate(site, cv)
    yield gate
    gate.release()


@pytest.fixture
def farm(site, cv, gate):
    site.env["FARM_LEASE"] = str(LEASE)
    return FarmUnderTest(site, cv)


@pytest.fixture
def cluster(namespaces, site, cv, gate):
    site.env["FARM_LEASE"] = str(LEASE)
    with Network() as network:
        yield Cluster(site, cv, network)
