"""One reader or writer process. Its threads work, and its main thread obeys the run."""

import itertools
import logging
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from chaos import journal, project, traps
from chaos.catalogue import POPULAR
from chaos.history import Began, Breaker, Ended, Event, Failure, Log, Read
from chaos.sabotage import SABOTAGES

THREADS = 2
# A killed reader loses the batch that each thread had in hand.
BATCH = 100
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

    def __init__(self, job: Job, number: int) -> None:
        self._job = job
        self._name = f"{job.role}-{number}"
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

    def arm(self, point: traps.Point, signal: int) -> None:
        traps.armed[point] = signal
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

        def note(signal: object, cause: str = "", **_: object) -> None:
            self._events.add([Breaker(self._name, time.monotonic(), signal is signals.breaker_opened, cause)])

        signals.breaker_opened.connect(note, weak=False)
        signals.breaker_closed.connect(note, weak=False)

    def _repeat(self, step: Callable[[], int], index: int) -> None:
        while not self._stopping.is_set():
            try:
                self._done[index] += step()
            except Exception:
                self._events.add([Failure(self._name, traceback.format_exc())])
                self._stopping.wait(0.1)

    def _read(self) -> int:
        from chaos import reads

        batch: list[Read] = []
        try:
            for read in reads.timed(reads.choose(BATCH)):
                batch.append(read)  # noqa: PERF402 (the reads before a failed one count too)
        finally:
            self._reads.add(batch)
        return len(batch)

    def _write(self) -> int:
        from chaos import writes

        self._record(writes.choose())
        self._stopping.wait(random.uniform(0, 2 * WRITE_PAUSE))
        return 1

    def _record(self, write: Callable[[int], bool]) -> None:
        mark = next(self._marks)
        journal.announce(mark)
        self._events.add([Began(mark, time.monotonic())])
        changed = write(mark)
        self._events.add([Ended(mark, time.monotonic(), "committed" if changed else "no change")])


def serve() -> None:
    """Obey until the run hangs up, or is gone."""
    run = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        worker = Worker(*run.recv())
        while True:
            command, *arguments = run.recv()
            run.send(getattr(worker, command)(*arguments))
