"""Starts this run's private servers, and chooses the tests for its database.

A plugin rather than a conftest, because pytest-django loads the settings before any conftest is read.
Under xdist every worker is a run of its own, with its own servers.
"""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tools.servers import DATABASE_SERVERS, Redis, ServerError
from tools.servers.databases import MySQL

REDIS = pytest.StashKey()
DATABASE_SERVER = pytest.StashKey()
# MySQL is not among the servers that every run tries. It gets MariaDB's tests.
SERVERS = DATABASE_SERVERS | {"mysql": MySQL}


def pytest_addoption(parser):
    parser.addoption("--db", choices=list(SERVERS), default="sqlite", help="the database to test on")
    parser.addoption(
        "--driver", choices=["psycopg", "psycopg2"], default="psycopg", help="PostgreSQL's driver"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "psycopg3: does not run with --driver=psycopg2")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    if early_config.known_args_namespace.driver == "psycopg2":
        hiding = str(Path(__file__).parent / "schema" / "without_psycopg")
        sys.path.insert(0, hiding)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [hiding, os.environ.get("PYTHONPATH")]))
    servers = ExitStack()
    early_config.add_cleanup(servers.close)
    try:
        redis = servers.enter_context(Redis())
        database_server = servers.enter_context(SERVERS[early_config.known_args_namespace.db]())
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
    config.hook.pytest_deselected(items=[item for item in items if not runs_on(item, config.option)])
    items[:] = [item for item in items if runs_on(item, config.option)]


def runs_on(item, options):
    if options.driver == "psycopg2" and item.get_closest_marker("psycopg3"):
        return False
    database = "mariadb" if options.db == "mysql" else options.db
    if marker := item.get_closest_marker("databases"):
        if not marker.args or set(marker.args) - DATABASE_SERVERS.keys():
            raise pytest.UsageError(f"{item.nodeid}: databases() takes some of {list(DATABASE_SERVERS)}.")
        return database in marker.args
    return database == "sqlite" or not item.get_closest_marker("once")
