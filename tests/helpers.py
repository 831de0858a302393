"""Looking at the cache from a test, in this process or in a child."""

import threading
from contextlib import contextmanager
from unittest import mock

from django.db import connections
from django.test import override_settings

from cacheguard import explain
from cacheguard.core.client.node import IDENTIFY, Wire, pack_command
from cacheguard.databases import process
from cacheguard.reads.routing import locate
from tools.servers import wait_until

# For a test that freezes Redis or loads the machine, and must not have that taken for an outage.
PATIENT = {"TIMEOUT": 10}


def be_patient():
    """In a child that has the default settings."""
    override_settings(CACHEGUARD=PATIENT).enable()


def runtime():
    return process.current().runtime


def slot_key(model, pk):
    """The Redis key of a row's slot."""
    cached, _ = locate(model, None, {})
    return cached.runtime.link.key(cached.rows.slot(cached.primary.key.key_of(pk, connections[cached.alias])))


def tier_of(read):
    """Call `read`, and return the tier that answered it last."""
    with explain() as reads:
        read()
    return reads[-1].tier


def keep_in_memory(read):
    """Repeat `read` until this process's memory answers it."""
    wait_until(lambda: any(tier_of(read) == "memory" for _ in range(20)), "a read from memory")


@contextmanager
def queries(alias="default"):
    """Yields the list of the statements that this thread runs."""
    seen = []

    def note(execute, sql, params, many, context):
        seen.append(sql)
        return execute(sql, params, many, context)

    with connections[alias].execute_wrapper(note):
        yield seen


@contextmanager
def redis_trips():
    """Yields the list of what this thread sends to Redis, with one item for each round trip to one server.

    Opening a connection is left out: whether one is free depends on the background threads.
    """
    sent, send, thread = [], Wire.send, threading.get_ident()

    def note(wire, packed, *args):
        if threading.get_ident() == thread and packed != pack_command(IDENTIFY):
            sent.append(packed)
        send(wire, packed, *args)

    with mock.patch.object(Wire, "send", note):
        yield sent


@contextmanager
def no_queries(alias="default"):
    with queries(alias) as seen:
        yield
    assert seen == []


def cached(read):
    """The result of `read`, which must run no SQL."""
    with no_queries():
        return read()
