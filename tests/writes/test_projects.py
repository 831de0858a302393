"""A user's own suites, run as the user would run them, beside a development server on the same Redis."""

import os
import subprocess
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from cacheguard import testing
from cacheguard.databases import test_runner
from tests.processes import ROOT
from tests.writes.project.steps import migrate, read, save, warm
from tests.writes.support import plain_django

SUITES = "tests.writes.project.suites"


def python(environment, *arguments):
    environment = {name: value for name, value in (os.environ | environment).items() if "PYTEST" not in name}
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def beside_a_dev_server(start):
    server = start()
    server.call(migrate)
    server.call(save, name="development")
    server.call(warm)
    yield
    server.call(warm, 2)  # after a pause, the first read waits for an audit
    assert server.call(read) == (["development"], True)


def test_suites_pass_under_manage_py_test(project, beside_a_dev_server):
    # Django clones a MariaDB database with the client's programs, which need not be installed.
    workers = 1 if connection.vendor == "mysql" else 2
    output = python(
        project, "django", "test", f"--parallel={workers}", f"{SUITES}.existing", f"{SUITES}.hits"
    )
    assert "Ran 17 tests" in output
    assert "Destroying test database" in output


@pytest.mark.once
def test_suites_pass_under_pytest_in_parallel(project, beside_a_dev_server):
    suites = [f"{SUITES}.{name}" for name in ("existing", "hits", "functions")]
    options = ["-c", os.devnull, f"--rootdir={ROOT}", "--noconftest", "-p", "no:cacheprovider", "-n", "2"]
    assert "20 passed" in python(project, "pytest", *options, "--pyargs", *suites)


@pytest.mark.once
def test_an_existing_suite_needs_no_redis(project, tmp_path):
    output = python(
        project | {"STORE_REDIS": f"unix://{tmp_path}/absent"}, "django", "test", f"{SUITES}.existing"
    )
    assert "Ran 6 tests" in output
    assert "Redis" not in output


@pytest.mark.once
def test_serving_says_when_the_backend_is_wrong():
    with plain_django(), pytest.raises(ImproperlyConfigured, match="GuardedCache"), testing.serving():
        pass
    assert not test_runner.tests.serving
