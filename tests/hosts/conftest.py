from tests.core.conftest import client, configure, peer, pk, redis, servers

__all__ = ["client", "configure", "peer", "pk", "redis", "servers"]
