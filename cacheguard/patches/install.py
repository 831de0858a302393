"""Connects cacheguard to Django's signals, and installs the patches."""

from contextlib import suppress

from django.apps import AppConfig, apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import connections
from django.db.models.signals import class_prepared, post_migrate, pre_migrate

from cacheguard import conf, shortcuts
from cacheguard.core.hotkeys.pins import Pins
from cacheguard.databases import process, test_runner
from cacheguard.databases.base.connections import on_connection_first
from cacheguard.databases.migrating import after_migrate, before_migrate
from cacheguard.orm import maintenance
from cacheguard.patches import queryset_methods, table
from cacheguard.patches.cursors import watch_cursors
from cacheguard.schema.tables import registry
from cacheguard.schema.types import Connection, ModelClass
from cacheguard.writes.tracker import tracker_of

_SETTINGS = frozenset({"CACHEGUARD", "CACHES", "DATABASES", "INSTALLED_APPS", "TIME_ZONE", "USE_TZ"})


def install_early() -> None:
    """Other apps' models and ready() may use `uncached()`, or write, before ours has run."""
    queryset_methods.add_to_django()
    table.install_early()
    on_connection_first(_on_connection)


def install(config: AppConfig) -> None:
    table.install()
    for alias, database in settings.DATABASES.items():
        test_runner.tests.real_names.setdefault(alias, database.get("NAME", ""))
    Pins.resolve = staticmethod(maintenance.pinnable)
    on_connection_first(_on_connection)
    setting_changed.connect(_on_setting)
    class_prepared.connect(_on_model)
    pre_migrate.connect(before_migrate, sender=config)
    post_migrate.connect(after_migrate, sender=config)
    for connection in connections.all(initialized_only=True):
        watch_cursors(connection)
        tracker_of(connection)
        if connection.connection is not None:
            process.notice_connection(connection)
    registry.cache_clear()
    _follow_settings()


def _follow_settings() -> None:
    table.forget()
    with suppress(ImproperlyConfigured):  # a system check reports it
        shortcuts.RECIPES.by_settings = "" if conf.project().recipes else 'CACHEGUARD["RECIPES"] is False'
    shortcuts.review()


def _on_connection(connection: Connection, **_: object) -> None:
    if apps.models_ready:
        watch_cursors(connection)
        process.notice_connection(connection)
        tracker_of(connection).connected()


def _on_setting(setting: str, **_: object) -> None:
    if setting in _SETTINGS:
        process.reset()
        if apps.ready:
            _follow_settings()


def _on_model(sender: ModelClass, **_: object) -> None:
    if sender._meta.apps is apps:
        registry.cache_clear()
