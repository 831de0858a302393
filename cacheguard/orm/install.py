"""Connects cacheguard to Django's signals, and installs the patches in `internals`."""

from typing import Any

from django.apps import AppConfig, apps
from django.conf import settings
from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.signals import connection_created
from django.db.models.signals import class_prepared, post_migrate, post_save, pre_save

from cacheguard.core.hotkeys.pins import Pins
from cacheguard.orm import maintenance, process
from cacheguard.orm.internals import model_hooks, test_runner, write_hooks
from cacheguard.orm.migrating import after_migrate
from cacheguard.orm.reads import staleness
from cacheguard.orm.schema.tables import registry
from cacheguard.orm.writes.tracker import tracker_of

_SETTINGS = frozenset({"CACHEGUARD", "CACHES", "DATABASES", "INSTALLED_APPS", "TIME_ZONE", "USE_TZ"})


def install(config: AppConfig) -> None:
    write_hooks.install()
    model_hooks.install()
    for alias, database in settings.DATABASES.items():
        test_runner.tests.real_names.setdefault(alias, database.get("NAME", ""))
    Pins.resolve = staticmethod(maintenance.pinnable)
    connection_created.connect(_on_connection)
    setting_changed.connect(_on_setting)
    class_prepared.connect(_on_model)
    post_migrate.connect(after_migrate, sender=config)
    pre_save.connect(staleness.refuse_old_values)
    post_save.connect(maintenance.read_back)
    for connection in connections.all(initialized_only=True):
        tracker_of(connection)
    registry.cache_clear()
    model_hooks.serve_listed_models()


def _on_connection(connection: Any, **_: Any) -> None:
    process.notice_connection(connection)
    tracker_of(connection).connected()


def _on_setting(setting: str, **_: Any) -> None:
    if setting in _SETTINGS:
        process.reset()
        if apps.ready:
            model_hooks.serve_listed_models()


def _on_model(sender: Any, **_: Any) -> None:
    if sender._meta.apps is apps:
        registry.cache_clear()
