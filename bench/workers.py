"""A process with Django set up, which runs the functions that it is asked to."""

import json
import logging
import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor
from pkgutil import resolve_name
from typing import Any, Self


def environment(settings: str, given: object) -> dict[str, str]:
    """Return the variables that name a settings module, and hand it `given`."""
    return {"DJANGO_SETTINGS_MODULE": settings, "BENCH_GIVEN": json.dumps(given)}


def _set_up(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    logging.getLogger("cacheguard").setLevel(os.environ.get("BENCH_LOG", "ERROR"))
    resolve_name(variables.get("BENCH_SETUP", "django:setup"))()


def _run(name: str, *args: object) -> object:
    return resolve_name(name)(*args)


class Worker:
    """Functions are named as "module:function" inside `package`, since importing them needs Django set up."""

    def __init__(self, package: str, variables: dict[str, str]) -> None:
        self._package = package
        os.environ["PYTHONHASHSEED"] = "0"  # so that sets have one order, and pages are equal, in all workers
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (variables,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def start(self, name: str, *args: object) -> Future[Any]:
        return self._pool.submit(_run, f"{self._package}.{name}", *args)

    def call(self, name: str, *args: object) -> Any:
        return self.start(name, *args).result()

    def stop(self) -> None:
        self._pool.shutdown(cancel_futures=True)
