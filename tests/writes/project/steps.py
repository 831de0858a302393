"""What a process of the project is asked to do."""

from django.apps import apps
from django.core.management import call_command
from django.db import connection

from cacheguard import explain


def lamps():
    return apps.get_model("store.Lamp").objects


def migrate():
    call_command("migrate", run_syncdb=True, verbosity=0)


def disconnect():
    connection.close()


def save(**fields):
    lamps().model(pk=1, **fields).save()


def read():
    """Lamp 1's columns, and whether the cache answered."""
    with explain() as reads:
        lamp = lamps().in_bulk([1]).get(1)
    columns = lamp and [getattr(lamp, each.attname) for each in lamp._meta.concrete_fields[1:]]
    return columns, reads[-1].tier != "database"
