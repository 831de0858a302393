"""Redis fails, or the way to it does."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from redis import OutOfMemoryError, RedisError

from chaos.catalogue import BESTSELLER, FEATURED, ORDER, POPULAR
from chaos.fleet import TIMEOUT, Fleet, Member
from chaos.history import Cause
from chaos.scenarios.base import ALWAYS_HOT, DORMANCY_CYCLE, OFTEN_DORMANT, OUTAGE, RECOVERY, Scenario, Stage
from tools.servers import Proxy, Redis, RedisCluster, RedisSentinelGroup, wait_until

JUNK = bytes(10_000)


class RedisKilled(Scenario):
    def play(self, fleet: Fleet) -> None:
        with fleet.fault():
            self.redis.kill()
            fleet.work(OUTAGE)
            self.redis.start()
        fleet.work(RECOVERY)


class RedisFrozen(Scenario):
    def play(self, fleet: Fleet) -> None:
        with fleet.fault():
            self.redis.freeze()
            fleet.work(OUTAGE)
            self.redis.thaw()
        fleet.work(RECOVERY)


class OldSnapshot(Scenario):
    def play(self, fleet: Fleet) -> None:
        with self.redis.client() as client:
            client.save()
        fleet.work(OUTAGE)
        with fleet.fault():
            self.redis.kill()
            self.redis.start()
        fleet.work(RECOVERY)


class Flushed(Scenario):
    def play(self, fleet: Fleet) -> None:
        with fleet.fault(), self.redis.client() as client:
            for _ in range(8):
                fleet.work(0.4)
                client.flushall()
        fleet.work(RECOVERY)


class Full(Scenario):
    eviction = "noeviction"
    evidence = "errorstat_OOM"
    cause: Cause = "redis"

    def play(self, fleet: Fleet) -> None:
        with fleet.fault(self.cause), self.redis.client() as client:
            client.config_resetstat()
            client.config_set("maxmemory-policy", self.eviction)
            client.config_set("maxmemory", self.redis.info()["used_memory"] + 100 * len(JUNK))
            deadline, number = time.monotonic() + OUTAGE, 0
            while time.monotonic() < deadline or not self.redis.info().get(self.evidence):
                with suppress(OutOfMemoryError):
                    for _ in range(5):
                        client.set(f"junk:{(number := number + 1)}", JUNK, ex=3600)
                time.sleep(0.02)
            client.config_set("maxmemory", 0)
        fleet.work(RECOVERY)


class Evicting(Full):
    evidence = "evicted_keys"
    cause = "eviction"

    def play(self, fleet: Fleet) -> None:
        # The second takes the keys that expire soonest, and so the write locks, first.
        for self.eviction in ("allkeys-random", "volatile-ttl"):
            super().play(fleet)


class SlotsEvicted(Scenario):
    """Redis loses only the slots of rows, and with them who holds those. The rows are then written."""

    def play(self, fleet: Fleet) -> None:
        with fleet.fault("eviction"), self.redis.client() as client:
            client.delete(*client.keys("*chaos_item:row:*"))
            fleet.writers[0].change(POPULAR)
        fleet.work(OUTAGE)


class Deposits(Scenario):
    """Writers read, add and save under a lock, while Redis stalls for longer than they wait for it."""

    on_mariadb = "always"

    def play(self, fleet: Fleet) -> None:
        for _ in range(3):
            fleet.work(1.5)  # for the accounts to be in memory
            with fleet.fault():
                self.redis.freeze()
                with fleet.focused(fleet.writers, "deposit"):
                    time.sleep(0.8)
                    self.redis.thaw()
                    fleet.work(0.3)
        fleet.work(RECOVERY)


class FlashSale(Scenario):
    """Redis loses the lock that a seller keeps between sales, while requests that may write read the row."""

    on_mariadb = "never"
    replaced = ALWAYS_HOT

    def play(self, fleet: Fleet) -> None:
        with fleet.posting(BESTSELLER), fleet.focused(fleet.writers[:1], "sell_bestseller"):
            fleet.work(1)
            with fleet.fault(), self.redis.client() as client:
                for _ in range(4):
                    client.flushall()
                    fleet.work(0.4)
        fleet.work(RECOVERY)


class Dormant(Scenario):
    """Tables fall dormant and wake. Then Redis loses their locks, just as a writer is killed."""

    on_mariadb = "always"
    replaced = OFTEN_DORMANT

    def play(self, fleet: Fleet) -> None:
        fleet.work(DORMANCY_CYCLE)
        fleet.work(1.5 - time.monotonic() % DORMANCY_CYCLE + DORMANCY_CYCLE)
        with fleet.posting(POPULAR[0]), fleet.fault(), self.redis.client() as client:
            client.flushall()
            fleet.work(0.2)
            fleet.writers[0].change(POPULAR)
            fleet.writers[0].kill()
        fleet.work(RECOVERY)


class CutOff(Scenario):
    """One reader, then one writer, loses Redis while the others keep it."""

    on_mariadb = "always"

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.proxies = {
            role: stage.servers.enter_context(Proxy(self.redis.port)) for role in ("writer", "reader")
        }

    def cache(self, role: str, index: int) -> dict[str, Any]:
        return {"LOCATION": self.proxies[role].url if index == 0 else self.redis.url}

    def play(self, fleet: Fleet) -> None:
        with self._cut(fleet, "reader"):
            fleet.work(OUTAGE)
        self._cut_writer_off(fleet)
        fleet.work(RECOVERY)

    def _cut_writer_off(self, fleet: Fleet) -> None:
        with self._cut(fleet, "writer"):
            fleet.writers[0].change(POPULAR, switching=True)
            # Redis hears of this one, so fresh rows meet listings that are not.
            fleet.writers[1].change(POPULAR[::2])
            fleet.work(OUTAGE)

    @contextmanager
    def _cut(self, fleet: Fleet, role: str) -> Iterator[None]:
        with fleet.fault():
            self.proxies[role].cut()
            yield
            self.proxies[role].mend()


class Relay(CutOff):
    """A payment commits of which the cache hears late. A worker then reads the row and saves it."""

    def play(self, fleet: Fleet) -> None:
        payer, worker = fleet.writers
        with fleet.idle(fleet.writers):
            with fleet.fault("outside writes"):
                self._relay(worker, self.stage.outsider.pay)
            with fleet.fault("eviction"):
                self._relay(worker, partial(self._evict_and_pay, payer))
            with self._cut(fleet, "writer"):
                self._relay(worker, partial(payer.ask, "write", "pay"))
        fleet.work(RECOVERY)

    def _relay(self, worker: Member, pay: Callable[[], object]) -> None:
        for task in ("mail", "top_up") * 5:
            worker.ask("read", ORDER)
            pay()
            worker.ask("write", task)

    def _evict_and_pay(self, payer: Member) -> None:
        with self.redis.client() as client:
            for key in client.keys(f"*chaos_item:row:{ORDER}"):
                client.delete(key)
        payer.ask("write", "pay")


class Mixed(CutOff):
    """One fault of each kind, in little time."""

    def play(self, fleet: Fleet) -> None:
        with self.redis.client() as client:
            client.save()
        with fleet.readers[-1].frozen("selected a busy item"), fleet.readers[0].frozen():
            fleet.writers[0].change(range(POPULAR.stop))
        fleet.writers[1].kill("committed")
        with fleet.fault("outside writes"):
            self.stage.outsider.write(POPULAR[-1])
        self._cut_writer_off(fleet)
        with fleet.fault():
            self.redis.kill()
            self.redis.start()
        fleet.work(RECOVERY)


def _succeeds(node: Redis, *command: str) -> bool:
    with suppress(RedisError), node.client() as client:
        client.execute_command(*command)
        return True
    time.sleep(0.2)
    return False


def _await_roles(primary: Redis, replica: Redis | None = None) -> None:
    def settled() -> bool:
        time.sleep(0.1)
        with suppress(RedisError):
            return primary.info()["role"] == "master" and (replica is None or replica.is_replicating())
        return False

    wait_until(settled, "a failover", TIMEOUT)


class SentinelFailover(Scenario):
    """First by command, when the old primary goes on taking writes; then because the primary dies."""

    def __init__(self, stage: Stage) -> None:
        self.group = stage.servers.enter_context(RedisSentinelGroup())

    def cache(self, role: str, index: int) -> dict[str, Any]:
        addresses = self.group.addresses  # each process prefers another, as they learn at different times
        options = {"SENTINELS": addresses[index:] + addresses[:index]}
        return {"LOCATION": f"redis://{self.group.service_name}/0", "OPTIONS": options}

    def play(self, fleet: Fleet) -> None:
        group = self.group
        first, second = group.primary, group.replica
        with fleet.fault(), fleet.posting(FEATURED), fleet.focused(fleet.writers, "rest_and_save"):
            command = ("SENTINEL", "FAILOVER", group.service_name)
            wait_until(lambda: _succeeds(group.sentinels[0], *command), "a failover to begin", TIMEOUT)
            _await_roles(second, replica=first)
        fleet.work(RECOVERY)
        with fleet.fault():
            second.kill()
            _await_roles(first)
            second.start()
            _await_roles(first, replica=second)
        fleet.work(2 * RECOVERY)


class ClusterFailover(Scenario):
    """Each shard's primary dies, comes back as a replica, and takes over again by command."""

    policy = {"copies": 3}

    def __init__(self, stage: Stage) -> None:
        self.cluster = stage.servers.enter_context(RedisCluster(replicas=True))

    def cache(self, role: str, index: int) -> dict[str, Any]:
        return {"LOCATION": [node.url for node in self.cluster.primaries], "OPTIONS": {"CLUSTER": True}}

    def play(self, fleet: Fleet) -> None:
        wait_until(self._has_copies, "hot rows to be copied to every shard", TIMEOUT)
        for primary, replica in zip(self.cluster.primaries, self.cluster.replicas, strict=True):
            with fleet.fault():
                primary.kill()
                _await_roles(replica)
                primary.start()
                _await_roles(replica, replica=primary)
            fleet.work(RECOVERY)
            with fleet.fault(), fleet.posting(FEATURED), fleet.focused(fleet.writers, "rest_and_save"):
                primary.cluster("FAILOVER")
                _await_roles(primary, replica=replica)
            fleet.work(RECOVERY)

    def _has_copies(self) -> bool:
        time.sleep(0.1)
        return all(node.client().keys("*:copy:*") for node in self.cluster.primaries)
