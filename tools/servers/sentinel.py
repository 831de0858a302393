"""A primary and a replica, watched by three Redis Sentinels."""

from typing import Any, cast

from redis import ResponseError

from tools.servers.process import Service, wait_until
from tools.servers.standalone import Redis

SERVICE_NAME = "cacheguard"


class RedisSentinel(Redis):
    def __init__(self, primary: Redis) -> None:
        super().__init__("--sentinel")
        self._first_primary = primary

    def view(self) -> dict[str, Any]:
        """What this Redis Sentinel believes about the primary."""
        with self.client() as client:
            return cast("dict[str, Any]", client.sentinel_master(SERVICE_NAME))

    def _configuration(self) -> str:
        return (
            f"bind {self.host}\nport {self.port}\n"
            f"sentinel monitor {SERVICE_NAME} {self.host} {self._first_primary.port} 2\n"
            f"sentinel down-after-milliseconds {SERVICE_NAME} 1000\n"
            f"sentinel failover-timeout {SERVICE_NAME} 5000\n"
        )


class RedisSentinelGroup(Service):
    """Ready to fail over as soon as it is entered. The arguments go to both data nodes."""

    service_name = SERVICE_NAME

    def __init__(self, *arguments: str) -> None:
        self.arguments = arguments

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return [(sentinel.host, sentinel.port) for sentinel in self.sentinels]

    @property
    def primary(self) -> Redis:
        """The node that the first Redis Sentinel names now."""
        port = self.sentinels[0].view()["port"]
        return next(node for node in self.nodes if node.port == port)

    @property
    def replica(self) -> Redis:
        primary = self.primary
        return next(node for node in self.nodes if node is not primary)

    def fail_over(self) -> None:
        """By command, so that the old primary stays up. Returns once `primary` is the new one."""
        port = self.replica.port
        with self.sentinels[0].client() as client:

            def is_named() -> bool:
                named: Any = client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE_NAME)
                return int(named[1]) == port

            def is_ordered() -> bool:
                try:
                    client.execute_command("SENTINEL", "FAILOVER", SERVICE_NAME)
                except ResponseError:  # it has not heard from the replica lately
                    return False
                return True

            wait_until(is_ordered, "a replica that is fit to take over")
            wait_until(is_named, "the failover")

    def fail_nodes_after(self, seconds: int) -> None:
        """How long a node may be silent. It begins as 1 s."""
        for sentinel in self.sentinels:
            with sentinel.client() as client:
                client.sentinel_set(SERVICE_NAME, "down-after-milliseconds", seconds * 1000)

    def _open(self) -> None:
        enter = self._cleanup.enter_context
        primary = enter(Redis(*self.arguments))
        replica = enter(Redis(*self.arguments, "--replicaof", primary.host, str(primary.port)))
        self.nodes = [primary, replica]
        # A Redis Sentinel looks for replicas when it starts, and then only every 10 s.
        wait_until(replica.is_replicating, "the replica to catch up")
        self.sentinels = [enter(RedisSentinel(primary)) for _ in range(3)]
        wait_until(self._is_formed, "the Redis Sentinels to find each other")

    def _is_formed(self) -> bool:
        views = [sentinel.view() for sentinel in self.sentinels]
        return all(view["num-slaves"] == 1 and view["num-other-sentinels"] == 2 for view in views)
