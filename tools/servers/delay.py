"""A network with latency, for benchmarks."""

import socket
import sys
from pathlib import Path

from tools.servers.process import Server


class Delay(Server):
    """`Delay(redis.port, 0.002)` holds all traffic back for 2 ms each way. Clients connect to its `port`.

    It is a process of its own, so that no thread of its owner can make it late.
    """

    def __init__(self, target_port: int, seconds: float) -> None:
        self.target_port = target_port
        self.seconds = seconds

    @property
    def url(self) -> str:
        return f"redis://{self.host}:{self.port}/0"

    def _prepare(self) -> None:
        """It needs no files."""

    def _command(self) -> list[str | Path]:
        arguments = self.host, self.port, self.target_port, self.seconds
        return [sys.executable, "-I", Path(__file__).with_name("delay_loop.py"), *map(str, arguments)]

    def _is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0
