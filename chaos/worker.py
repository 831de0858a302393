"""One reader or writer process. Its threads work, and its main thread obeys the run."""

import itertools
import logging
import random
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from signal import SIG_IGN, SIGINT, signal
from typing import Any, Literal

from chaos import journal, project, traps
from chaos.catalogue import POPULAR
from chaos.history import Began, Breaker, Ended, Event, Failure, Log, Read
from chaos.sabotage import SABOTAGES

THREADS = 2
# A killed reader loses the batch that each thread had in hand.
BATCH = 100
# A writer ends its own copies in another way than other processes' copies, so it has to have some.
READS_AFTER_WRITE = 8
WRITE_PAUSE = 0.06
WRITES_PER_PROCESS = 10**9


@dataclass
class Job:
    role: Literal["reader", "writer"]
    database: dict[str, Any]
    cache: dict[str, Any]
    folder: Path
    policy: dict[str, object] = field(default_factory=dict)
    sabotage: str | None = None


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
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        job = self._job
        logging.basicConfig(filename=job.folder / f"{self._name}.log", format="%(asctime)s %(message)s")
        project.configure(job.database, job.cache, **job.policy)
        self._watch_breaker()
        traps.install()
        if job.sabotage:
            SABOTAGES[job.sabotage].apply()
        step = self._read if job.role == "reader" else self._write
        for index in range(THREADS):
            self._threads.append(threading.Thread(target=self._repeat, args=(step, index), daemon=True))
            self._threads[-1].start()

    def count(self) -> int:
        return sum(self._done)

    def arm(self, point: traps.Point, signal_number: int) -> None:
        traps.armed[point] = signal_number
        if self._job.role == "writer":
            self.change(POPULAR, switching=True)

    def change(self, pks: range, switching: bool) -> None:
        from chaos import writes

        self._record(partial(writes.change, pks, switching=switching))

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def compare(self, patience: float) -> list[str]:
        from chaos import reads

        return reads.compare(patience)

    def _watch_breaker(self) -> None:
        from cacheguard import signals
        from cacheguard.orm.process import current

        def note(is_open: bool, cause: str = "", **_: object) -> None:
            # Not the time now: on a busy machine, other threads have acted on the change long since.
            runtime = current().runtime
            assert runtime is not None
            self._events.add([Breaker(self._name, runtime.breaker.changed, is_open, cause)])

        signals.breaker_opened.connect(partial(note, True), weak=False)
        signals.breaker_closed.connect(partial(note, False), weak=False)

    def _repeat(self, step: Callable[[], int], index: int) -> None:
        while not self._stopping.is_set():
            try:
                self._done[index] += step()
            except Exception:
                self._events.add([Failure(self._name, traceback.format_exc())])
                self._done[index] += 1
                self._stopping.wait(0.1)

    def _read(self, count: int = BATCH) -> int:
        from chaos import reads

        batch: list[Read] = []
        try:
            for read in reads.timed(reads.choose(count)):
                batch.append(read)  # noqa: PERF402 (the reads before a failed one count too)
        finally:
            self._reads.add(batch)
        return len(batch)

    def _write(self) -> int:
        from chaos import writes

        self._record(writes.choose())
        self._read(READS_AFTER_WRITE)
        self._stopping.wait(random.uniform(0, 2 * WRITE_PAUSE))
        return 1

    def _record(self, write: Callable[[int], bool]) -> None:
        mark = next(self._marks)
        journal.announce(mark)
        self._events.add([Began(mark, time.monotonic())])
        changed = write(mark)
        self._events.add([Ended(mark, time.monotonic(), "committed" if changed else "no change")])


def serve(run: "Connection[Any, Any]", job: Job, name: str, number: int) -> None:
    """Obey until the run is gone. Ctrl-C is for the run, which ends things in order."""
    signal(SIGINT, SIG_IGN)
    worker = Worker(job, name, number)
    with suppress(EOFError, ConnectionError):
        while True:
            command, *arguments = run.recv()
            run.send(getattr(worker, command)(*arguments))
