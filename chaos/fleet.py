"""The reader and writer processes of one scenario, as the run steers them."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from chaos.history import KILLED, Breaker, Cause, Event, Fault, Log
from chaos.traps import Point
from chaos.worker import Job, serve
from tools.servers import wait_until

TIMEOUT = 90

# Forked from a process that has done the imports, which would otherwise take most of a short run.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["chaos.worker", "cacheguard.backend", "cacheguard.orm.queryset"])
_numbers = itertools.count(1)


class Member:
    """One place in the fleet. A process that is killed there is followed by a new one."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._by_the_dead = 0

    def launch(self) -> None:
        number = next(_numbers)
        self._name = f"{self.job.role}-{number}"
        self._pipe, theirs = _processes.Pipe()
        with theirs:
            self._process = _processes.Process(target=serve, args=(theirs, self.job, self._name, number))
            self._process.start()
        assert self._process.pid
        self._pid = self._process.pid
        self.send("start")

    def send(self, command: str, *arguments: object) -> None:
        self._pipe.send((command, *arguments))

    def receive(self) -> Any:
        if not self._pipe.poll(TIMEOUT):
            raise TimeoutError(f"A {self.job.role} said nothing for {TIMEOUT} s.")
        return self._pipe.recv()

    def count(self) -> int:
        """How many reads or writes are in the history from this place, at least."""
        return self._by_the_dead + int(self.ask("count"))

    def has_passed(self, count: int) -> bool:
        return self.count() > count

    def ask(self, command: str, *arguments: object) -> Any:
        self.send(command, *arguments)
        return self.receive()

    def change(self, pks: range, *, switching: bool = False) -> None:
        """Have this writer mark these items, and with `switching` turn each on or off."""
        self.ask("change", pks, switching)

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def kill(self, point: Point | None = None) -> None:
        self._by_the_dead = self.count()
        self._signal(signal.SIGKILL, point)
        wait_until(lambda: not self._process.is_alive(), "a process to die", TIMEOUT)
        self.end()
        # Or a breaker that was open would count as a Redis fault for ever.
        with closing(Log[Event](self.job.folder / f"{self._name}.killed.events")) as log:
            log.add([Breaker(self._name, time.monotonic(), is_open=False, cause=KILLED)])
        self.launch()
        self.receive()

    @contextmanager
    def frozen(self, point: Point | None = None, write: str | None = None, thaws: int = 1) -> Iterator[None]:
        """A writer comes to the point in the write that is named, or else as it changes popular items."""
        # The shell thaws the process when its input closes: after this block, or because we were killed.
        thaw = ["sh", "-c", "read _; " + "; sleep 0.7; ".join([f"kill -s CONT {self._pid}"] * thaws)]
        with subprocess.Popen(thaw, stdin=subprocess.PIPE, start_new_session=True):
            self._signal(signal.SIGSTOP, point, write)
            status = Path(f"/proc/{self._pid}/status")
            wait_until(lambda: "(stopped)" in status.read_text(), "a process to freeze", TIMEOUT)
            yield
        while point and thaws > 1 and not self._pipe.poll(0.1):  # on a busy machine it stops again later
            os.kill(self._pid, signal.SIGCONT)
        if point:
            self.receive()

    @contextmanager
    def frozen_twice(self) -> Iterator[None]:
        """A writer stands still just before its COMMIT during the block, and briefly again just after it."""
        self.ask("arm_next", "committed", signal.SIGSTOP)
        with self.frozen("locked", thaws=2):
            yield

    def _signal(self, number: int, point: Point | None, write: str | None = None) -> None:
        if point:
            self.send("arm", point, number, write)  # the trap may spring before the reply is sent
        else:
            os.kill(self._pid, number)


class Fleet:
    def __init__(self, jobs: Sequence[Job], cleanup: ExitStack) -> None:
        members = [Member(job) for job in jobs]
        self.readers = [member for member in members if member.job.role == "reader"]
        self.writers = [member for member in members if member.job.role == "writer"]
        self.faults: list[Fault] = []
        for member in members:
            member.launch()
            cleanup.callback(member.end)
        for member in members:
            member.receive()

    @property
    def reads(self) -> int:
        return sum(reader.count() for reader in self.readers)

    def work(self, seconds: float) -> None:
        """Let this much time pass, and on a slow machine more: until every process has got something done."""
        before = {member: member.count() for member in (*self.readers, *self.writers)}
        time.sleep(seconds)
        for member, count in before.items():
            wait_until(partial(member.has_passed, count), f"a {member.job.role} that hangs", TIMEOUT)

    @contextmanager
    def fault(self, cause: Cause = "redis") -> Iterator[None]:
        began = time.monotonic()
        yield
        self.faults.append(Fault(began, time.monotonic(), cause))

    @contextmanager
    def idle(self, members: Sequence[Member]) -> Iterator[None]:
        """These neither read nor write meanwhile, but cacheguard's own threads in them run on."""
        self.tell(members, "idle", True)
        yield
        self.tell(members, "idle", False)

    @contextmanager
    def posting(self, pk: int) -> Iterator[None]:
        """One thread of each reader reads only this item meanwhile, in requests that may write."""
        self.tell(self.readers, "watch", pk)
        yield
        self.tell(self.readers, "watch", None)

    @contextmanager
    def focused(self, writers: Sequence[Member], *writes: str) -> Iterator[None]:
        self.tell(writers, "focus", writes)
        yield
        self.tell(writers, "focus", ())

    @staticmethod
    def tell(members: Sequence[Member], command: str, *arguments: object) -> list[Any]:
        for member in members:
            member.send(command, *arguments)
        return [member.receive() for member in members]
