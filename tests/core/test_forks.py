"""Nothing of a parent runs in its forked child."""

import os
import subprocess
import sys

import pytest
from django.db import connections

from tests.app.models import Item
from tests.core.support import hold, outcome, set_stock, stock
from tests.helpers import runtime
from tests.processes import ROOT

pytestmark = pytest.mark.usefixtures("long_trust")


def fork_and_write(pk):
    """Returns the forked child's status, and what this process reads after that child's write."""
    hold(pk)
    parent = runtime()
    connections.close_all()  # as a preloading server must
    with parent.heartbeat._beating:  # SQLite's own mutexes don't survive a fork in the middle of a query
        child = os.fork()
    if not child:
        try:
            assert runtime().tokens.channel != parent.tokens.channel
            assert outcome(pk)[1] != "memory"
            hold(pk)
            parent_held = stock(pk)
            set_stock(pk, parent_held + 1)
            os._exit(0)
        finally:
            os._exit(1)
    status, found = os.waitpid(child, 0)[1], stock(pk)
    hold(pk)
    return status, found, runtime().breaker.changed


def test_a_forked_child_has_its_own_lease_and_leaves_its_parents_connections_alone(peer, pk):
    assert peer().call(fork_and_write, pk) == (0, 2, 0)


def run(program, *arguments):
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "tests.settings"}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program, *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=60, check=False, cwd=ROOT, env=environment
    )
    return done.stdout, done.stderr


UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import os, socket, sys, gevent
import cacheguard.core.runtime
from cacheguard.core.threads import Loop, Workers

ran, (ours, theirs) = [], socket.socketpair()
Loop("resting", lambda: ran.append("step"), pause=0.001).start()
Loop("reading", lambda: ran.append(ours.recv(1)), pause=None).start()

def slow_to_unwind():
    try:
        gevent.sleep(60)
    finally:
        gevent.sleep(0)

Loop("unwinding", slow_to_unwind, pause=None).start()
gevent.sleep(0.01)
Workers().submit(lambda: ran.append("job"))
if not (child := os.fork()):
    ran.clear()
    theirs.send(b"!")
    for _ in range(20):
        gevent.sleep(0.002)
    print("child", ran)
    sys.exit()
# This blocks the hub, so only the child could take the byte.
os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
while b"!" not in ran:
    gevent.sleep(0.001)
print("parent", "step" in ran)
"""


@pytest.mark.once
def test_under_gevent_no_greenlet_of_ours_goes_on_in_the_child():
    assert run(UNDER_GEVENT) == ("child []\nparent True\n", "")


READS_UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import os, sys, time, django, gevent
django.setup()
from django.db import connections
from tests.app.models import Item
from tests.helpers import be_patient, keep_in_memory, runtime

be_patient()
pks = list(map(int, sys.argv[1:]))
keep_in_memory(lambda: Item.objects.get(pk=pks[0]))
connections.close_all()
parent = runtime()
if not (child := os.fork()):
    beat = parent.heartbeat._started
    time.sleep(0.7)
    os._exit(parent.heartbeat._started != beat or parent.listener.is_subscribed)
while not (ended := os.waitpid(child, os.WNOHANG))[0]:
    parent.local.clear()
    assert [Item.objects.get(pk=pk).pk for pk in pks] == pks
    gevent.sleep(0.01)
print(ended[1], parent.breaker.changed)
"""


@pytest.mark.databases("postgresql")
def test_under_gevent_a_parent_reads_on_beside_a_child_that_only_sleeps(serving):
    pks = [str(Item.objects.create().pk) for _ in range(5)]
    assert run(READS_UNDER_GEVENT, *pks) == ("0 0.0\n", "")
