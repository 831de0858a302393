import pytest

from tests.core.conftest import client, configure, peer, pk, redis, servers

__all__ = ["client", "configure", "peer", "pk", "redis", "servers"]


@pytest.fixture(autouse=True)
def _patience(long_trust, instant_reads):
    """A busy machine must not turn a hit into a query."""
