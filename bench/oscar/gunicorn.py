"""Serves the shop with gunicorn, and has a process of shoppers visit it."""

import os
import socket
import subprocess
import sys
from statistics import quantiles
from typing import NamedTuple

from bench.workers import Worker

WORKERS = 3


class Load(NamedTuple):
    rate: float
    median_ms: float
    slow_ms: float
    listing_rate: float
    # The different answers that each visitor got for a warm listing.
    listings: set[tuple[str, str]]


def load(variables: dict[str, str], requests: int) -> Load:
    with socket.create_server(("127.0.0.1", 0)) as listener, Worker("bench.oscar", variables) as shoppers:
        descriptor = listener.fileno()
        options = [f"--workers={WORKERS}", f"--bind=fd://{descriptor}", "--log-level=warning"]
        command = [sys.executable, "-m", "gunicorn", *options, "django.core.wsgi:get_wsgi_application()"]
        with subprocess.Popen(command, env=os.environ | variables, pass_fds=[descriptor]) as server:
            try:
                listed, (seconds, latencies) = shoppers.call(
                    "browsers:shop", listener.getsockname()[1], requests
                )
            finally:
                server.terminate()
    marks = quantiles(latencies, n=20)
    return Load(len(latencies) / seconds, 1000 * marks[9], 1000 * marks[18], *listed)
