"""A Redis Cluster of three shards."""

from typing import Any

import redis

from tools.servers.process import Service, wait_until
from tools.servers.standalone import Redis

SHARDS = [(0, 5460), (5461, 10922), (10923, 16383)]


class ClusterNode(Redis):
    def cluster(self, *arguments: str | int) -> Any:
        """Run a CLUSTER subcommand, and return the reply as it came."""
        with self.client() as client:
            return client.execute_command("CLUSTER", *arguments)

    def _prepare(self) -> None:
        self.bus_port = self._claim_port()
        super()._prepare()

    def _configuration(self) -> str:
        return (
            f"{super()._configuration()}cluster-enabled yes\ncluster-port {self.bus_port}\n"
            # Until a replica has had a first ping from its primary, it is not listed and can't take over.
            "cluster-node-timeout 1000\nrepl-ping-replica-period 1\n"
        )


class RedisCluster(Service):
    """`primaries` and `replicas` keep the roles that the nodes began with, shard by shard."""

    def __init__(self, *arguments: str, replicas: bool = False) -> None:
        self.arguments = arguments
        self._size = len(SHARDS) * (2 if replicas else 1)

    @property
    def url(self) -> str:
        return self.nodes[0].url

    def client(self) -> redis.RedisCluster:
        return redis.RedisCluster(self.nodes[0].host, self.nodes[0].port, socket_timeout=5)

    def _open(self) -> None:
        self.nodes = [self._cleanup.enter_context(ClusterNode(*self.arguments)) for _ in range(self._size)]
        self.primaries, self.replicas = self.nodes[: len(SHARDS)], self.nodes[len(SHARDS) :]
        for epoch, (node, slots) in enumerate(zip(self.primaries, SHARDS, strict=True), start=1):
            node.cluster("ADDSLOTSRANGE", *slots)
            node.cluster("SET-CONFIG-EPOCH", epoch)
        for node in self.nodes[1:]:
            self.nodes[0].cluster("MEET", node.host, node.port, node.bus_port)
        wait_until(lambda: self._all_list(len(self.primaries)), "the shards to find each other")
        for replica, primary in zip(self.replicas, self.primaries, strict=False):
            replica.cluster("REPLICATE", primary.cluster("MYID"))
        wait_until(lambda: self._all_list(len(self.nodes)), "the replicas to catch up")

    def _all_list(self, count: int) -> bool:
        """Whether every node is up, and names this many nodes that hold data."""
        return all(
            b"cluster_state:ok" in node.cluster("INFO")
            and sum(len(shard[2:]) for shard in node.cluster("SLOTS")) == count
            for node in self.nodes
        )
