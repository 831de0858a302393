"""One Redis (or Valkey) process."""

import os
import signal
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tools.servers.process import Server, find_program


class Redis(Server):
    """`Redis("--maxmemory", "2mb")`. It takes a snapshot only on SAVE, and loads it at the next `start()`."""

    def __init__(self, *arguments: str) -> None:
        self.arguments = arguments

    @property
    def url(self) -> str:
        return f"redis://{self.host}:{self.port}/0"

    def client(self, password: str | None = None) -> redis.Redis:
        # redis-py's own retries would make one call to a frozen server take a minute.
        no_retry = Retry(NoBackoff(), 0)
        return redis.Redis(self.host, self.port, password=password, socket_timeout=5, retry=no_retry)

    def info(self) -> dict[str, Any]:
        with self.client() as client:
            return dict(client.info())

    def is_replicating(self) -> bool:
        return self.info().get("master_link_status") == "up"

    def freeze(self) -> None:
        """Go on accepting connections, and answer nothing."""
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def _prepare(self) -> None:
        (self.directory / "redis.conf").write_text(self._configuration())

    def _configuration(self) -> str:
        return f'bind {self.host}\nport {self.port}\nsave ""\nrepl-diskless-sync-delay 0\n'

    def _command(self) -> list[str | Path]:
        return [find_program("redis-server", "valkey-server"), self.directory / "redis.conf", *self.arguments]

    def _is_ready(self) -> bool:
        try:
            with self.client() as client:
                client.ping()
        except (redis.AuthenticationError, redis.ResponseError):
            return True  # a refusal is an answer
        except (redis.ConnectionError, redis.TimeoutError):
            return False
        return True
