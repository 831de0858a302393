"""A pytest plugin that runs each test several times, and writes down how each pass ended."""

import traceback
from collections.abc import Generator
from pathlib import Path
from typing import cast

import msgspec
import pytest
from _pytest.runner import runtestprotocol
from django.utils.module_loading import import_string
from pytest_django import DjangoDbBlocker

from conformance.records import PASSES, Failure, Results, current_job
from conformance.suites import SUITES

job, results = current_job(), Results()


@pytest.fixture(scope="session", autouse=True)
def seeded_database(django_db_setup: None, django_db_blocker: DjangoDbBlocker) -> None:
    if seed := SUITES[job.suite].seed:
        with django_db_blocker.unblock():
            import_string(seed)()


def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool:
    passes = results.tests[item.nodeid] = []
    for number in range(1, PASSES + 1):
        passes.append([])
        # Between passes, tear down what belongs to the test and keep what belongs to its class.
        following = nextitem if number == PASSES else cast("pytest.Item", item.parent)
        runtestprotocol(item, log=False, nextitem=following)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo is not None:
        results.tests[item.nodeid][-1].append(_failure(call.excinfo, item.path))
    return report


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        failure = Failure("ImportError", report.nodeid, "", report.longreprtext)
        results.tests[report.nodeid] = [[failure]] * PASSES


def pytest_sessionfinish(exitstatus: int) -> None:
    if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        Path(job.results_file).write_bytes(msgspec.json.encode(results))


def _failure(raised: pytest.ExceptionInfo[BaseException], test_file: Path) -> Failure:
    place = statement = ""
    for entry in raised.traceback:
        if isinstance(entry.path, Path) and entry.path.is_relative_to(test_file.parent):
            place = f"{entry.path.name}:{entry.lineno + 1}"
            lines = entry.path.read_text().splitlines()
            frame = traceback.extract_tb(entry._rawentry, limit=1)[0]
            statement = " ".join(" ".join(lines[entry.lineno : frame.end_lineno]).split())
    return Failure(
        raised.typename, place, statement, "".join(traceback.format_exception(raised.value, limit=-8))
    )
