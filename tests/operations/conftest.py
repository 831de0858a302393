import io
import json
from functools import partial

import pytest
from django.contrib.auth.models import Permission
from django.core.management import CommandError, call_command
from django.test import Client

from cacheguard.operations.command import verification
from cacheguard.operations.dashboard import overview
from tests.helpers import PATIENT, runtime
from tests.test_demo import demo, python  # noqa: F401
from tools.servers import wait_until


@pytest.fixture(autouse=True)
def patient(settings):
    settings.CACHEGUARD = PATIENT


@pytest.fixture
def spawn(spawn):
    return partial(spawn, DJANGO_SETTINGS_MODULE="tests.operations.settings")


@pytest.fixture
def cacheguard(serving, monkeypatch):
    """Runs `manage.py cacheguard`, and returns its output, with `.status`, `.error` and `.json`."""
    # Only a test with a writer that misses Redis needs the real wait.
    monkeypatch.setattr(verification, "HEALED_WITHIN", 0)

    def run(*arguments):
        stdout, status, error = io.StringIO(), 0, ""
        try:
            call_command("cacheguard", *map(str, arguments), stdout=stdout)
        except CommandError as failure:
            status, error = failure.returncode, str(failure)
        output = Output(stdout.getvalue())
        output.status, output.error = status, error
        return output

    return run


class Output(str):
    @property
    def json(self):
        return json.loads(self)


@pytest.fixture
def staff(serving, django_user_model):
    """Logs in a member of staff who has just these permissions."""
    overview._largest.cache_clear()

    def log_in(*codenames):
        user = django_user_model.objects.create(username=f"staff {' '.join(codenames)}", is_staff=True)
        user.user_permissions.set([Permission.objects.get(codename=each) for each in codenames])
        client = Client()
        client.force_login(user)
        return client

    return log_in


@pytest.fixture
def stop_redis(serving, redis_server):
    yield redis_server.kill
    redis_server.start()
    wait_until(lambda: not runtime().breaker.is_open, "the breaker to close")
