import pytest
from django.apps import apps
from django.contrib.contenttypes.models import ContentType
from django.contrib.postgres.signals import get_hstore_oids, register_type_handlers
from django.db import connection, transaction
from django.test import modify_settings

from cacheguard import shortcuts, testing
from tests.reads.oracle import HAS_RECIPES

# Test modules import its models as they are collected, which Django allows only for an installed app.
with modify_settings(INSTALLED_APPS={"append": "tests.reads.zoo"}):
    pass


def tables_of(*labels):
    models = (model for label in labels for model in apps.get_app_config(label).get_models(True))
    return [model for model in models if model._meta.can_migrate(connection)]


def prepare_postgresql():
    with connection.cursor() as cursor:
        cursor.execute("CREATE EXTENSION IF NOT EXISTS hstore")
        cursor.execute(
            "CREATE COLLATION IF NOT EXISTS nocase"
            " (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
        )
    get_hstore_oids.cache_clear()
    register_type_handlers(connection)


@pytest.fixture(scope="package")
def zoo(django_db_setup, django_db_blocker):
    installed = modify_settings(INSTALLED_APPS={"append": ["tests.reads.zoo", "django.contrib.postgres"]})
    with django_db_blocker.unblock():
        installed.enable()
        if connection.vendor == "postgresql":
            prepare_postgresql()
        with connection.schema_editor() as editor:
            for model in tables_of("zoo"):
                editor.create_model(model)
    yield
    with django_db_blocker.unblock():
        ContentType.objects.filter(app_label="zoo").delete()
        ContentType.objects.clear_cache()
        with connection.schema_editor() as editor:
            for model in reversed(tables_of("zoo")):
                editor.delete_model(model)
        installed.disable()


def empty_tables():
    user = apps.get_model("auth.User")
    models = [*tables_of("zoo", "app", "sessions", "cacheguard"), user.groups.through, user]
    with connection.constraint_checks_disabled(), transaction.atomic(), connection.cursor() as cursor:
        for model in models:
            cursor.execute(f"DELETE FROM {model._meta.db_table}")


@pytest.fixture
def transactional_db(zoo, django_db_blocker, redis_server):
    """As pytest-django's, whose flush takes longer than most of these tests."""
    with django_db_blocker.unblock():
        yield
        redis_server.client().flushall()  # or the deletes would wait for leases
        empty_tables()


@pytest.fixture
def configure(settings):
    """Sets options. Rows earn a place in memory soon, and a busy machine is not taken for a dead Redis."""

    def configure(**options):
        settings.CACHEGUARD = {"LOCAL_AFTER": 1, "TIMEOUT": 5, "RECIPES": HAS_RECIPES, **options}

    return configure


@pytest.fixture(autouse=True)
def serving(transactional_db, redis_server, configure, long_trust, instant_reads):
    configure()
    redis_server.client().flushall()
    with testing.serving():
        shortcuts.review()  # an earlier test's patches have gone
        yield
