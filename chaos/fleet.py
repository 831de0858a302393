"""The reader and writer processes of one scenario, as the run steers them."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from chaos.history import Fault
from chaos.traps import Point
from chaos.worker import Job
from tools.servers import wait_until

ROOT = Path(__file__).parent.parent
TIMEOUT = 90

_numbers = itertools.count(1)


class Member:
    """One place in the fleet. A process that is killed there is followed by a new one."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._by_the_dead = 0

    def launch(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", "from chaos.worker import serve; serve()", str(theirs.fileno())],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # The system hangs up on an orphaned group that is stopped, so no frozen process outlives us.
                process_group=0,
            )
        self._pipe.send((self.job, next(_numbers)))
        self.send("start")

    def send(self, command: str, *arguments: object) -> None:
        self._pipe.send((command, *arguments))

    def receive(self) -> Any:
        if not self._pipe.poll(TIMEOUT):
            raise TimeoutError(f"A {self.job.role} said nothing for {TIMEOUT} s.")
        return self._pipe.recv()

    def count(self) -> int:
        """How many reads or writes are in the history from this place, at least."""
        self.send("count")
        return self._by_the_dead + int(self.receive())

    def change(self, pks: range, *, switching: bool = False) -> None:
        """Have this writer mark these items, and with `switching` turn each on or off."""
        self.send("change", pks, switching)
        self.receive()

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def kill(self, point: Point | None = None) -> None:
        self._by_the_dead = self.count()
        self._signal(signal.SIGKILL, point)
        self._process.wait(TIMEOUT)
        self.end()
        self.launch()
        self.receive()

    @contextmanager
    def frozen(self, point: Point | None = None) -> Iterator[None]:
        pid = self._process.pid
        self._signal(signal.SIGSTOP, point)
        wait_until(lambda: os.waitpid(pid, os.WUNTRACED | os.WNOHANG)[0], "a process to freeze", TIMEOUT)
        yield
        os.kill(pid, signal.SIGCONT)
        if point:
            self.receive()

    def _signal(self, number: int, point: Point | None) -> None:
        if point:
            self.send("arm", point, number)  # the trap may spring before the reply is sent
        else:
            os.kill(self._process.pid, number)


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
            deadline = time.monotonic() + TIMEOUT
            while member.count() == count and time.monotonic() < deadline:
                time.sleep(0.05)

    @contextmanager
    def redis_fault(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.faults.append(Fault(began, time.monotonic()))

    @staticmethod
    def tell(members: Sequence[Member], command: str, *arguments: object) -> list[Any]:
        for member in members:
            member.send(command, *arguments)
        return [member.receive() for member in members]
