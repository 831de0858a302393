"""Measures what a busy process and a write cost Redis: `python -m tools.fleet_cost`.

Each process reads rows from memory without a pause of over 5 ms, so its lease is always live. Another
process writes rows. No database is involved, since its share would only be noise here.
"""

import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.synchronize import Barrier, Event
from statistics import median
from time import sleep

from django.conf import settings
from redis import Redis as Client

from cacheguard.conf import Policy
from cacheguard.core.audit import Audit
from cacheguard.core.clock import monotonic
from cacheguard.core.errors import Unserved
from cacheguard.core.read.read_through import ReadThrough
from cacheguard.core.runtime import Runtime, runtime_for
from cacheguard.core.slots.log import LEASE_LENGTH
from cacheguard.core.slots.source import Source, Value
from cacheguard.schema import codec
from tools.servers import Redis

FLEETS = (2, 8, 24)
SECONDS, WRITES_A_SECOND = 4, 100
HELD = [str(number) for number in range(20)]


class NoRecords:
    inline = False

    def replay(self, invalidate: Callable[[set[str]], object]) -> None:
        """There is no database to audit."""

    def close(self) -> None: ...


def connect(url: str) -> Runtime:
    if not settings.configured:
        settings.configure(SECRET_KEY="fleet", CACHEGUARD={"TIMEOUT": 10})
    return runtime_for({"LOCATION": url})


def load(keys: Sequence[str], _: Mapping[str, str]) -> dict[str, Value]:
    return {key: (key, "x" * 200) for key in keys}


def read(url: str, ready: Barrier, done: Event) -> None:
    runtime = connect(url)
    audit = runtime.audits.setdefault("shop", Audit("shop", NoRecords()))
    rows = Source(
        "shop:shop_product:row:",
        "v",
        Policy(),
        codec.encode,
        codec.decoder(2),
        ("table",),
        fleet_name="db\nRow",
    )
    ready.wait()
    while not done.is_set():
        with suppress(Unserved):
            ReadThrough(runtime, audit).get(rows, HELD, load)
        sleep(0.005)


def write_row(runtime: Runtime, key: str) -> None:
    parts = f"row:{key}", "column:price", f"column:price@id={key}", "column:price@category_id=1"
    lock = runtime.write_lock(f"shop:shop_product:{part}" for part in parts)
    lock.acquire()
    lock.release()


def cpu_used(client: Client) -> float:
    info = client.info("cpu")
    return float(info["used_cpu_sys"] + info["used_cpu_user"]) * 1e6


def cpu_a_second(client: Client, write: Callable[[int], object] | None) -> tuple[float, float]:
    """Return Redis's CPU microseconds a second, and the writes a second that were made meanwhile."""
    before, began, writes = cpu_used(client), monotonic(), 0
    while (elapsed := monotonic() - began) < SECONDS:
        if write and writes < elapsed * WRITES_A_SECOND:
            write(writes := writes + 1)
        else:
            sleep(0.002)
    return (cpu_used(client) - before) / elapsed, writes / elapsed


def measure(processes: int) -> str:
    context = multiprocessing.get_context("spawn")
    ready, done = context.Barrier(processes + 1), context.Event()
    with Redis() as server, server.client() as client:
        writer = connect(server.url)
        empty, _ = cpu_a_second(client, None)
        readers = [
            context.Process(target=read, args=(server.url, ready, done), daemon=True)
            for _ in range(processes)
        ]
        for reader in readers:
            reader.start()
        ready.wait(300)
        sleep(2)
        busy, _ = cpu_a_second(client, None)
        unheld = cpu_a_second(client, lambda number: write_row(writer, f"unread{number}"))
        held = cpu_a_second(client, lambda number: write_row(writer, HELD[number % len(HELD)]))
        done.set()
        for reader in readers:
            reader.join()
        writer.close()
    costs = [(busy - empty) / processes, *((used - busy) / rate for used, rate in (unheld, held))]
    return f"{processes:9}" + "".join(f"{cost:22,.0f}" for cost in costs)


def renewal(writes: int) -> float:
    """Return what one renewal of a lease costs, where each finds so many writes in the log."""
    with Redis() as server, server.client() as client:
        runtime, costs = connect(server.url), []
        seen = [runtime.log.renew(LEASE_LENGTH, None)[0] for _ in range(40)]
        for _ in range(21):
            for number in range(writes):
                write_row(runtime, str(number))
            before = cpu_used(client)
            seen = [runtime.log.renew(LEASE_LENGTH, each)[0] for each in seen]
            costs.append((cpu_used(client) - before) / len(seen))
        runtime.close()
    return median(costs)


if __name__ == "__main__":
    print("Microseconds of Redis's CPU")
    print(f"processes{'a process, a second':>22}{'a write nobody holds':>22}{'a write all hold':>22}")
    for size in FLEETS:
        print(measure(size), flush=True)
    bare = renewal(0)
    print(f"A write, for each busy process: {(renewal(60) - bare) / 60:.2f}")
    print(f"A renewal, when calls follow each other without a pause: {bare:.0f}")
