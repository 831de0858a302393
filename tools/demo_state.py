"""The demo's files in .demo/, through which other processes find the demo that is running."""

import fcntl
import json
import os
import secrets
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / ".demo"

STOP_REDIS = signal.SIGUSR1
START_REDIS = signal.SIGUSR2


@dataclass(frozen=True)
class Demo:
    pid: int
    url: str
    redis_url: str
    redis_pid: int | None  # None while its Redis is stopped

    def stop_redis(self) -> None:
        """Ask, without waiting: `running()` shows when it is done."""
        os.kill(self.pid, STOP_REDIS)

    def start_redis(self) -> None:
        os.kill(self.pid, START_REDIS)


def path(name: str) -> Path:
    FOLDER.mkdir(mode=0o700, exist_ok=True)
    return FOLDER / name


def secret_key() -> str:
    if not path("secret_key").exists():
        _write("secret_key", secrets.token_urlsafe(50))
    return path("secret_key").read_text()


def redis_url() -> str:
    # With no demo running, its old port may be someone else's. A socket that doesn't exist is nobody's,
    # and cacheguard takes it for a Redis that is down.
    demo = running()
    return demo.redis_url if demo else f"unix://{path('not-running')}"


def running() -> Demo | None:
    # The lock, unlike the file, goes with the process however that ends.
    with path("lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            with suppress(FileNotFoundError):
                return Demo(**json.loads(path("demo.json").read_text()))
    return None


@contextmanager
def claim() -> Iterator[None]:
    """Be the only demo. A second one would write to the same database without telling our Redis."""
    with path("lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            demo = running()
            raise SystemExit(f"The demo is already running{f' at {demo.url}' if demo else ''}.") from None
        path("demo.json").unlink(missing_ok=True)
        yield


def publish(demo: Demo) -> None:
    _write("demo.json", json.dumps(asdict(demo)))


def _write(name: str, text: str) -> None:
    """Replace a file in one step, so that no reader sees half of it."""
    with tempfile.NamedTemporaryFile("w", dir=FOLDER, delete=False) as draft:
        draft.write(text)
    Path(draft.name).replace(path(name))
