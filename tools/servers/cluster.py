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

    def fail_nodes_after(self, seconds: int) -> None:
        """How long a node may be silent. It begins as 1 s, in which a Cluster forms and fails over soon."""
        for node in self.nodes:
            with node.client() as client:
                client.config_set("cluster-node-timeout", seconds * 1000)

    def _open(self) -> None:
        self.nodes = [self._cleanup.enter_context(ClusterNode(*self.arguments)) for _ in range(self._size)]
        self.primaries, self.replicas = self.nodes[: len(SHARDS)], self.nodes[len(SHARDS) :]
        for epoch, (node, slots) in enumerate(zip(self.primaries, SHARDS, strict=True), start=1):
            node.cluster("ADDSLOTSRANGE", *slots)
            node.cluster("SET-CONFIG-EPOCH", epoch)
        wait_until(self._have_met, "the nodes to find each other")
        wait_until(lambda: self._all_list(len(self.primaries)), "the shards to be known")
        for replica, primary in zip(self.replicas, self.primaries, strict=False):
            replica.cluster("REPLICATE", primary.cluster("MYID"))
        wait_until(lambda: self._all_list(len(self.nodes)), "the replicas to catch up")

    def _have_met(self) -> bool:
        """Redis gives a handshake up after a second, so strangers are introduced again."""
        have_met = True
        for node in self.nodes:
            known = node.cluster("NODES").decode()
            strangers = [other for other in self.nodes if f":{other.port}@" not in known]
            for other in strangers:
                node.cluster("MEET", other.host, other.port, other.bus_port)
            have_met = have_met and not strangers and "handshake" not in known
        return have_met

    def _all_list(self, count: int) -> bool:
        """Whether every node is up, and names this many nodes that hold data."""
        return all(
            b"cluster_state:ok" in node.cluster("INFO")
            and sum(len(shard[2:]) for shard in node.cluster("SLOTS")) == count
            for node in self.nodes
        )
