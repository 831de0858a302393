"""Starts this run's private servers, and chooses the tests for its database.

A plugin rather than a conftest, because pytest-django loads the settings before any conftest is read.
Under xdist every worker is a run of its own, with its own servers.
"""

import json
import os
from contextlib import ExitStack

import pytest

from tools.servers import DATABASE_SERVERS, Redis, ServerError

REDIS = pytest.StashKey()
DATABASE_SERVER = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--db", choices=list(DATABASE_SERVERS), default="sqlite", help="the database to test on")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    servers = ExitStack()
    early_config.add_cleanup(servers.close)
    try:
        redis = servers.enter_context(Redis())
        database_server = servers.enter_context(DATABASE_SERVERS[early_config.known_args_namespace.db]())
    except ServerError as error:
        raise pytest.UsageError(str(error)) from error
    early_config.stash[REDIS] = redis
    early_config.stash[DATABASE_SERVER] = database_server

    databases = {alias: database_server.database(f"test_{alias}") for alias in ("default", "other")}
    os.environ["TEST_DATABASES"] = json.dumps(databases)
    os.environ["TEST_REDIS_URL"] = redis.url


def pytest_report_header(config):
    return f"database: {config.option.db}"


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not runs_on(item, config.option.db)])
    items[:] = [item for item in items if runs_on(item, config.option.db)]


def runs_on(item, database):
    if marker := item.get_closest_marker("databases"):
        if not marker.args or set(marker.args) - DATABASE_SERVERS.keys():
            raise pytest.UsageError(f"{item.nodeid}: databases() takes some of {list(DATABASE_SERVERS)}.")
        return database in marker.args
    return database == "sqlite" or not item.get_closest_marker("once")
