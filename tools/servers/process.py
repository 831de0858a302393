"""The life of one private server: its port, its folder and its process."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from unittest import SkipTest

HOST = "127.0.0.1"

# Below the ports that systems give to outgoing connections, one of which could otherwise take a
# server's port while it is down.
PORTS = range(15_000, 32_000)

# Nothing is ever written to this script's input, so `read` returns when the owner is gone. That covers
# what no `finally` does: SIGTERM, SIGKILL and os._exit().
REAPER = 'read _; kill -s "$1" "$2"; kill -s CONT "$2"; sleep 1; rm -rf "$3"'


class ServerError(RuntimeError):
    """A server did not start, or refused a command."""


class NotInstalled(ServerError, SkipTest):
    """A program is missing. A test that needs it is skipped, with this as the reason."""


def wait_until(condition: Callable[[], object], what: str, timeout: float = 30) -> None:
    deadline = time.monotonic() + timeout
    while True:
        is_late = time.monotonic() > deadline  # first, so that the last look begins after the deadline
        if condition():
            return
        if is_late:
            raise TimeoutError(f"Waited {timeout} s for {what}.")
        time.sleep(0.01)


def find_program(*names: str, also_in: Sequence[Path] = ()) -> Path:
    path = os.pathsep.join([*os.get_exec_path(), *map(str, also_in)])
    for name in names:
        if found := shutil.which(name, path=path):
            return Path(found)
    raise NotInstalled(f"{' or '.join(names)} is not installed.")


class Service(ABC):
    """Runs for the length of a `with` block."""

    def __enter__(self) -> Self:
        self._cleanup = ExitStack()
        try:
            self._open()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    @abstractmethod
    def _open(self) -> None:
        """Start, and register in `_cleanup` all that has to be undone."""

    def _make_directory(self) -> Path:
        prefix = f"cacheguard-{type(self).__name__.lower()}-"
        directory = tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
        return Path(self._cleanup.enter_context(directory))

    def _claim_port(self) -> int:
        # A UDP socket with the same number stays bound, so that two runs never pick one port, even
        # while the server is not listening.
        claim = self._cleanup.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        # The system's generator, because test runs seed the shared one alike.
        for port in random.SystemRandom().sample(PORTS, 100):
            try:
                with socket.socket() as probe:
                    probe.bind((HOST, port))
                claim.bind((HOST, port))
            except OSError:
                continue
            return port
        raise ServerError(f"Found no free port on {HOST}.")


class Server(Service):
    """One process. After `kill()`, `start()` brings it back on the same port with the same files."""

    host = HOST
    kill_signal = signal.SIGKILL
    _process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        if self._process is None:
            raise ServerError(f"{type(self).__name__} is not running.")
        return self._process.pid

    def start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.kill()
        process = self._launch(self._command())
        self._reaper = subprocess.Popen(
            ["sh", "-c", REAPER, "reaper", self.kill_signal.name[3:], str(process.pid), self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._process = process
        wait_until(lambda: process.poll() is not None or self._is_ready(), f"{type(self).__name__} to start")
        if process.returncode is not None:
            raise self._failure()

    def kill(self) -> None:
        """End the server as a crash would: it saves nothing."""
        if self._process is None:
            return
        self._process.send_signal(self.kill_signal)
        self._process.send_signal(signal.SIGCONT)
        self._reaper.kill()
        self._reaper.communicate()
        self._process.wait(30)
        self._process = None

    def _open(self) -> None:
        self.directory = self._make_directory()
        self.port = self._claim_port()
        self._cleanup.callback(self.kill)
        self._prepare()
        self.start()

    def _launch(self, command: Sequence[str | Path]) -> subprocess.Popen[bytes]:
        with (self.directory / "log").open("ab") as log:
            # In a session of its own, so that Ctrl-C reaches only the owner, who stops things in order.
            return subprocess.Popen(
                command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._account(),
            )

    def _run(self, *command: str | Path) -> None:
        process = self._launch(command)
        try:
            if process.wait(120):
                raise self._failure()
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def _failure(self) -> ServerError:
        return ServerError(f"{type(self).__name__} did not start:\n{self._log()[-2000:]}")

    def _account(self) -> dict[str, Any]:
        """Popen's arguments for running as another user."""
        return {}

    @abstractmethod
    def _prepare(self) -> None:
        """Write the files that the first start needs."""

    @abstractmethod
    def _command(self) -> Sequence[str | Path]: ...

    @abstractmethod
    def _is_ready(self) -> bool: ...
