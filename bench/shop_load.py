"""The shop under gunicorn, with and without the cache."""

import json
import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles
from time import monotonic

from bench.workers import Arena

WORKERS, CLIENTS = 2, 4


def _visit(port: int, path: str) -> float:
    start = monotonic()
    with socket.create_connection(("127.0.0.1", port), timeout=30) as client, client.makefile("rb") as reply:
        client.sendall(f"GET {path} HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n".encode())
        status = reply.readline()
        reply.read()
    if b" 200 " not in status:
        raise RuntimeError(f"{path} answered {status!r}")
    return monotonic() - start


def _load(port: int, paths: list[str], seconds: float) -> tuple[float, float]:
    end = monotonic() + seconds

    def browse(seed: int) -> list[float]:
        draw, latencies = random.Random(seed), []
        while monotonic() < end:
            latencies.append(_visit(port, draw.choice(paths)))
        return latencies

    with ThreadPoolExecutor(CLIENTS) as pool:
        latencies = [each for client in pool.map(browse, range(CLIENTS)) for each in client]
    return len(latencies) / seconds, quantiles(latencies, n=100)[-1] * 1000


def measure(arena: Arena, seconds: float) -> dict[tuple[str, bool], tuple[float, float]]:
    """For each kind of page, cached or not: requests a second, and p99 in milliseconds."""
    given = {"database": arena.postgres.create("shop"), "redis": arena.redis("shop").url}
    pages = {
        "product page": [f"/products/{pk}/" for pk in range(1, 101)],
        "listing": [f"/?page={number}" for number in range(1, 11)],
    }
    figures = {}
    for serve in (False, True):
        environment = os.environ | {
            "DJANGO_SETTINGS_MODULE": "bench.shop_settings",
            "BENCH_SHOP": json.dumps(given | {"serve": serve}),
        }
        for command in ("migrate", "seed"):
            subprocess.run(
                [sys.executable, "manage.py", command], env=environment, check=True, capture_output=True
            )
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port, descriptor = listener.getsockname()[1], listener.fileno()
            options = [f"--workers={WORKERS}", f"--bind=fd://{descriptor}", "--log-level=warning"]
            gunicorn = [sys.executable, "-m", "gunicorn", *options, "shop.wsgi"]
            with subprocess.Popen(gunicorn, env=environment, pass_fds=[descriptor]) as server:
                try:
                    for name, paths in pages.items():
                        _visit(port, paths[0])
                        _load(port, paths, 2)
                        figures[name, serve] = _load(port, paths, seconds)
                finally:
                    server.terminate()
    return figures
