"""A contender's processes. Each contender has a database and a Redis server of its own.

On a shared server, cachex's tracking would hear of the others' writes, and take a share of the CPU.
"""

import logging
import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import django
from django.conf import settings

from bench.contenders import GUARD_AWAY, settings_for
from tools.servers import PostgreSQL, Redis


def _set_up(options: dict[str, Any]) -> None:
    logging.getLogger("cacheguard").setLevel(logging.ERROR)
    settings.configure(DEFAULT_AUTO_FIELD="django.db.models.BigAutoField", TIME_ZONE="UTC", **options)
    django.setup()


def _run(name: str, *args: object) -> object:
    function: Callable[..., object] = getattr(import_module("bench.workloads"), name)
    return function(*args)


class Worker:
    """Runs the functions of bench.workloads, by name: importing them needs Django set up."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (options,))

    def start(self, name: str, *args: object) -> Future[Any]:
        return self.pool.submit(_run, name, *args)

    def call(self, name: str, *args: object) -> Any:
        return self.start(name, *args).result()


class Arena:
    def __init__(self, postgres: PostgreSQL, cleanup: ExitStack, archived: int) -> None:
        self.postgres = postgres
        self._cleanup = cleanup
        self._archived = archived
        self._options: dict[str, dict[str, Any]] = {}
        self._workers: dict[str, Worker] = {}
        self._servers: dict[str, Redis] = {}

    def worker(self, name: str) -> Worker:
        """The contender's main process."""
        if name not in self._workers:
            redis = self.redis(name)
            url = f"unix://{redis.directory}/no-such-socket" if name == GUARD_AWAY else redis.url
            database = self.postgres.create(f"bench{len(self._workers)}")
            self._options[name] = settings_for(name, url) | {"DATABASES": {"default": database}}
            self._workers[name] = self.another(name, self._cleanup)
            self._workers[name].call("seed", self._archived)
        return self._workers[name]

    def redis(self, name: str) -> Redis:
        if name not in self._servers:
            self._servers[name] = self._cleanup.enter_context(Redis())
        return self._servers[name]

    def another(self, name: str, cleanup: ExitStack) -> Worker:
        worker = Worker(self._options[name])
        cleanup.callback(worker.pool.shutdown, cancel_futures=True)
        return worker
