import pytest

from tests.support.processes import until


@pytest.fixture
def pair(new_site, new_namespace):
    """Two hosts in a network of their own, since PyTorch listens on every interface."""
    prefix = new_namespace("--net", setup="ip link set lo up").prefix
    head = new_site(prefix=prefix).up(cards="1x16G")
    far = new_site(prefix=prefix, VRAMQ_URL=head.home.redis_url, VRAMQ_NAME="far")
    far.spawn("worker", "--fake-gpus", "1x12G,1x6G")
    until(lambda: [host.status for host in head.store.hosts.all()] == ["active"] * 2)
    return head
