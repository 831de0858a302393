"""One reader or writer process. Its threads work, and its main thread obeys the run."""

import itertools
import logging
import random
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from signal import SIG_IGN, SIGINT, signal
from typing import Any, Literal
from unittest.mock import patch

from django.db import Error, connection

from cacheguard.exceptions import StaleInstanceError
from chaos import journal, project, tiers, traps, values
from chaos.catalogue import POPULAR, QUERIES, Query
from chaos.history import Began, Breaker, Ended, Event, Failure, Log, Read
from chaos.sabotage import SABOTAGES

THREADS = 2
# A killed reader loses the batch that each thread had in hand.
BATCH = 100
# A writer ends its own copies in another way than other processes' copies, so it has to have some.
READS_AFTER_WRITE = 8
WRITE_PAUSE = 0.06
# After one batch in so many, a few reads follow in a POST, a task, a transaction or a coroutine.
BATCHES_TO_A_FEW, A_FEW = 2, 16
WRITES_PER_PROCESS = 10**6

Role = Literal["reader", "writer"]


@dataclass
class Job:
    role: Role
    # Its place among the processes of its role.
    index: int
    database: dict[str, Any]
    cache: dict[str, Any]
    folder: Path
    policy: dict[str, object]
    replaced: dict[str, object]
    sabotage: str | None

    @property
    def uses_values(self) -> bool:
        return bool(self.cache.get("OPTIONS", {}).get("LOCAL"))


class Worker:
    """The public methods are the commands."""

    def __init__(self, job: Job, name: str, number: int) -> None:
        self._job = job
        self._name = name
        self._marks = itertools.count(number * WRITES_PER_PROCESS + 1)
        self._events: Log[Event] = Log(job.folder / f"{self._name}.events")
        self._reads: Log[Read] = Log(job.folder / f"{self._name}.reads")
        self._done = [0] * THREADS
        self._stopping = threading.Event()
        self._awake = threading.Event()
        self._awake.set()
        self._focus: Sequence[str] = ()
        self._watched: int | None = None
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        job = self._job
        logging.basicConfig(filename=job.folder / f"{self._name}.log", format="%(asctime)s %(message)s")
        project.configure(job.database, job.cache, **job.policy)
        from chaos import writes

        writes.histories.append(self._events)
        self._watch_breaker()
        traps.install()
        tiers.install()
        for name, value in job.replaced.items():
            patch(name, value).start()
        if job.sabotage:
            SABOTAGES[job.sabotage].apply()
        step = self._read if job.role == "reader" else self._write
        for index in range(THREADS):
            self._threads.append(threading.Thread(target=self._repeat, args=(step, index), daemon=True))
            self._threads[-1].start()

    def count(self) -> int:
        return sum(self._done)

    def arm(self, point: traps.Point, signal_number: int, write: str | None) -> None:
        traps.armed[point] = signal_number
        if write:
            self.write(write)
        elif self._job.role == "writer":
            self.change(POPULAR, switching=True)

    def arm_next(self, point: traps.Point, signal_number: int) -> None:
        """Have the write that `arm` makes stop at this point too."""
        traps.armed[point] = signal_number

    def write(self, name: str) -> None:
        from chaos import writes

        self._record(writes.choose([name]))

    def read(self, pk: int) -> None:
        """Read an item often enough for it to be in memory."""
        from chaos import reads

        with reads.serving("GET"):
            self._log(reads.timed([QUERIES.index(Query("get", {"id": pk}))] * 40))

    def focus(self, names: Sequence[str]) -> None:
        """Make only these writes, and with no pause. No names bring the usual mix back."""
        self._focus = names

    def watch(self, pk: int | None) -> None:
        """Have the first thread read only this item, in requests that may write. None ends that."""
        self._watched = None if pk is None else QUERIES.index(Query("get", {"id": pk}))

    def idle(self, is_idle: bool) -> None:
        if is_idle:
            self._awake.clear()
        else:
            self._awake.set()

    def flood_the_log(self) -> None:
        from chaos import writes

        writes.flood_the_log()

    def change(self, pks: range, switching: bool) -> None:
        from chaos import writes

        if connection.connection and not connection.is_usable():  # it may have lain idle through a failover
            connection.close()
        self._record(partial(writes.change, pks, switching=switching))

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def compare(self, patience: float) -> list[str]:
        from chaos import reads

        try:
            with reads.serving("GET"):
                return reads.compare(patience)
        except Exception:
            self._events.add([Failure(self._name, traceback.format_exc())])
            return []

    def _watch_breaker(self) -> None:
        from cacheguard import signals
        from cacheguard.databases.process import current

        def note(is_open: bool, cause: str = "", **_: object) -> None:
            # Not the time now: on a busy machine, other threads have acted on the change long since.
            runtime = current().runtime
            assert runtime is not None
            self._events.add([Breaker(self._name, runtime.breaker.changed, is_open, cause)])

        signals.breaker_opened.connect(partial(note, True), weak=False)
        signals.breaker_closed.connect(partial(note, False), weak=False)

    def _repeat(self, step: Callable[[], int], index: int) -> None:
        from chaos import reads

        while self._awake.wait() and not self._stopping.is_set():
            try:
                with reads.serving("GET"):  # whose reads take the fewest precautions
                    self._done[index] += step()
                if self._job.uses_values:
                    self._use_values(index)
            except Exception as error:
                failure = Failure(
                    self._name, traceback.format_exc(), time.monotonic(), isinstance(error, Error)
                )
                self._events.add([failure])
                connection.close()  # as the end of a request does after an error
                self._done[index] += 1
                self._stopping.wait(0.1)

    def _use_values(self, index: int) -> None:
        if self._job.role == "writer":
            self._events.add([values.store(f"{self._job.index}-{index}")])
        self._events.add(list(values.read_some()))

    def _read(self, count: int = BATCH) -> int:
        from chaos import reads

        if self._watched is not None and threading.current_thread() is self._threads[0]:
            return self._log(reads.in_a_post([self._watched]))
        done = self._log(reads.timed(reads.choose(count)))
        if count == BATCH:
            done += self._log(reads.in_a_page(reads.choose(A_FEW)))
        if count == BATCH and not random.randrange(BATCHES_TO_A_FEW):
            manner = random.choice(
                [reads.in_a_post, reads.in_a_task, reads.in_a_transaction, reads.in_a_coroutine]
            )
            done += self._log(manner(reads.choose(A_FEW)))
        return done

    def _log(self, reads: Iterator[Read]) -> int:
        batch: list[Read] = []
        try:
            for read in reads:
                batch.append(read)  # noqa: PERF402 (the reads before a failed one count too)
        finally:
            self._reads.add(batch)
        return len(batch)

    def _write(self) -> int:
        from chaos import writes

        self._record(writes.choose(self._focus))
        self._read(READS_AFTER_WRITE)
        self._stopping.wait(0 if self._focus else random.uniform(0, 2 * WRITE_PAUSE))
        return 1

    def _record(self, write: Callable[[int], bool]) -> None:
        mark = next(self._marks)
        journal.announce(mark)
        self._events.add([Began(mark, time.monotonic())])
        try:
            changed = write(mark)
        except StaleInstanceError:
            self._events.add([Ended(mark, time.monotonic(), "refused")])
        else:
            self._events.add([Ended(mark, time.monotonic(), "committed" if changed else "no change")])


def serve(run: "Connection[Any, Any]", job: Job, name: str, number: int) -> None:
    """Obey until the run is gone. Ctrl-C is for the run, which ends things in order."""
    signal(SIGINT, SIG_IGN)
    worker = Worker(job, name, number)
    with suppress(EOFError, ConnectionError):
        while True:
            command, *arguments = run.recv()
            run.send(getattr(worker, command)(*arguments))
