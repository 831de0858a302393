"""What a process of the project is asked to do."""

from django.apps import apps
from django.core.management import call_command
from django.db import connection

from cacheguard import explain
from tools.servers import wait_until


def lamps():
    return apps.get_model("store.Lamp").objects


def migrate():
    call_command("migrate", run_syncdb=True, verbosity=0)


def disconnect():
    connection.close()


def save(**fields):
    lamps().model(pk=1, **fields).save()


def read(pk=1):
    """A lamp's columns, and whether the cache answered."""
    with explain() as reads:
        lamp = lamps().in_bulk([pk]).get(pk)
    columns = lamp and [getattr(lamp, each.attname) for each in lamp._meta.concrete_fields[1:]]
    return columns, reads[-1].tier != "database"


def warm(pk=1):
    """The columns, once the cache answers. Every answer until then must agree."""
    answers = []
    wait_until(lambda: answers.append(read(pk)) or answers[-1][1], "a hit")
    assert all(columns == answers[0][0] for columns, _ in answers)
    return answers[0][0]
