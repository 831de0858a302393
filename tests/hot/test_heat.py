import asyncio
import math
import random
from collections import Counter
from unittest import mock

import pytest
from asgiref.sync import SyncToAsync

from cacheguard import signals
from cacheguard.core.hotkeys import heat
from cacheguard.orm.reads.routing import locate
from tests.app.models import Item
from tests.core.support import deafen, hold, received, stock, warm
from tests.helpers import keep_in_memory, runtime
from tests.hot.support import forget_reads, hot_pks, make_hot
from tools.servers import wait_until

pytestmark = pytest.mark.once


def read(pk, times):
    """As a new process's first reads. Counting takes no lock, so one could be lost as the window turns."""
    heartbeat = runtime().heartbeat
    heartbeat._reported = math.inf
    for _ in range(times):
        stock(pk)
    heartbeat._reported = 0.0


def reads_heard(idle_pk):
    stock(idle_pk)  # a process hears from the fleet while it has traffic
    return {int(row.pk): row.reads for row in runtime().heat.hot_rows}


def test_every_process_hears_of_a_row_that_is_hot_only_across_the_fleet(configure, peer):
    configure({"HOT_RATE": 0.1})
    hot, other = (Item.objects.create().pk for _ in range(2))
    *readers, bystander = peer(4)
    for reader in readers:
        reader.call(read, hot, 2)

    wait_until(lambda: bystander.call(reads_heard, other).get(hot) == 6, "the sum of all reads")


def test_reads_from_memory_count_too(pk, peer):
    reader, bystander = peer(2)
    other = Item.objects.create().pk
    reader.call(read, pk, 5000)

    wait_until(lambda: bystander.call(reads_heard, other).get(pk) == 5000, "the count of all reads")


def test_a_row_turning_hot_is_signalled_once_and_cools_by_itself(pk, client):
    other = Item.objects.create().pk
    with received(signals.row_turned_hot) as seen:
        make_hot(pk)
        make_hot(other)
        assert [each["row"].pk for each in seen].count(str(pk)) == 1

    def has_cooled():
        forget_reads(client)
        stock(other)
        return pk not in hot_pks()

    wait_until(has_cooled, "the row to cool")


def reads_from_memory(pk, idle_pk):
    wait_until(lambda: pk in reads_heard(idle_pk), "news of the hot row")
    runtime().heat.note = lambda key: False  # by its own count, this process never reads it often
    keep_in_memory(lambda: stock(pk))
    return runtime().stats.counts["app.Item", "memory"]


def test_a_process_keeps_a_hot_row_in_memory_on_the_fleets_word(pk, peer):
    newcomer = peer()
    make_hot(pk)
    assert newcomer.call(reads_from_memory, pk, Item.objects.create().pk) > 0


def test_a_scan_displaces_no_hot_row(configure):
    configure({"LOCAL_ENTRIES": 8})
    hot, *scanned = (item.pk for item in Item.objects.bulk_create(Item() for _ in range(1500)))
    Item.objects.warm()
    make_hot(hot)
    keep_in_memory(lambda: stock(hot))
    key = (locate(Item, None, {})[0].rows, str(hot))
    copy = runtime().local.copies[key]

    for pk in scanned:
        stock(pk)
        stock(hot)

    assert runtime().local.copies[key] is copy
    assert hot in hot_pks()


def test_a_hot_row_gets_a_place_in_a_full_tier(configure):
    configure({"LOCAL_ENTRIES": 3, "HOT_RATE": 50})
    *others, hot = (Item.objects.create().pk for _ in range(3))
    for pk in others:
        warm(pk)
        keep_in_memory(lambda pk=pk: stock(pk))
    make_hot(hot)
    keep_in_memory(lambda: stock(hot))
    assert len(runtime().local.copies) <= 3


def test_counting_and_reporting_are_bounded(pk):
    counter, source = heat.Heat(hot_rate=5), locate(Item, None, {})[0].rows
    for number in range(heat.MAX_COUNTED + 5000):
        counter.note((source, str(number)))

    assert len(counter._counts) == heat.MAX_COUNTED
    assert len(counter.turn({})) == heat.REPORTED


def test_a_row_that_no_process_reads_twice_stands_out_of_the_noise(pk, monkeypatch):
    monkeypatch.setattr(heat, "random", random.Random(1).random)
    source, total = locate(Item, None, {})[0].rows, Counter()
    for process in range(300):
        counter = heat.Heat(hot_rate=5)
        for ident in ["hot", *(f"{process}-{number}" for number in range(999))]:
            counter.note((source, ident))
        total.update(dict(counter.turn({})))

    ((member, reads),) = total.most_common(1)
    assert member.endswith("\nhot")
    assert reads == pytest.approx(300, rel=0.3)


def hops_while_a_lease_is_renewed(pk):
    source = locate(Item, None, {})[0].rows
    workers, jobs = runtime().workers, []
    warm(pk)
    deafen()  # with the next line: a lease is asked for however long the machine stalls
    runtime().heat.note = lambda key: True
    hold(pk)
    copy = runtime().local.copies[source, str(pk)]
    runtime().local.drop((None, source.generations[0]))  # or its lease would cap the new one
    expires = copy.expires
    copy.renew_at, copy.expires = 0.0, math.inf  # due, and not about to run out
    with (
        mock.patch.object(workers, "submit", jobs.append),
        mock.patch.object(SyncToAsync, "__call__", autospec=True, side_effect=SyncToAsync.__call__) as hop,
    ):
        assert asyncio.run(Item.objects.aget(pk=pk)).pk == pk
    copy.expires = expires
    assert workers.submit(*jobs)
    wait_until(lambda: copy.expires > expires, "the renewal")
    return hop.call_count


def test_aget_leaves_the_renewal_of_a_lease_to_a_worker(pk, peer):
    assert peer().call(hops_while_a_lease_is_renewed, pk) == 0
