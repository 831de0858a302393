import logging
import math
import random
from collections import Counter
from unittest import mock

import pytest

from cacheguard import signals
from cacheguard.core.errors import RedisAway
from cacheguard.core.hotkeys import heat
from cacheguard.core.hotkeys.names import decode_row
from cacheguard.reads.routing import locate
from tests.app.models import Item
from tests.core.support import outcome, received, stock, warm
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


def test_a_scan_displaces_no_hot_row(configure):
    configure({"LOCAL_ENTRIES": 8})
    hot, *scanned = (item.pk for item in Item.objects.bulk_create(Item() for _ in range(1500)))
    Item.objects.warm()
    make_hot(hot)
    keep_in_memory(lambda: stock(hot))

    for pk in scanned:
        stock(pk)

    assert outcome(hot)[1] == "memory"
    assert hot in hot_pks()


def test_a_hot_row_gets_a_place_in_a_full_tier(configure):
    configure({"LOCAL_ENTRIES": 3, "HOT_RATE": 50})
    *others, hot = (Item.objects.create().pk for _ in range(3))
    for pk in others:
        warm(pk)
        keep_in_memory(lambda pk=pk: stock(pk))
    make_hot(hot)
    keep_in_memory(lambda: stock(hot))
    assert len(runtime().local.entries) <= 3


def test_counting_and_reporting_are_bounded(pk):
    counter, source = heat.Heat(hot_rate=5), locate(Item, None, {})[0].rows
    for number in range(heat.MAX_COUNTED + 5000):
        counter.note(source, [str(number)])

    assert len(counter._counts) == heat.MAX_COUNTED
    assert len(heat.sample(counter.turn({}))) == heat.REPORTED


def test_a_row_that_no_process_reads_twice_stands_out_of_the_noise(pk, monkeypatch):
    monkeypatch.setattr(heat, "random", random.Random(1).random)
    source, total = locate(Item, None, {})[0].rows, Counter()
    for process in range(300):
        counter = heat.Heat(hot_rate=5)
        for ident in ["hot", *(f"{process}-{number}" for number in range(999))]:
            counter.note(source, [ident])
        total.update(dict(heat.sample(counter.turn({}))))

    ((member, reads),) = total.most_common(1)
    assert decode_row(member)[2] == "hot"
    assert reads == pytest.approx(300, rel=0.3)


def test_a_hot_rows_key_stays_out_of_the_log(configure, caplog):
    caplog.set_level(logging.INFO, "cacheguard")
    runtime().heat.hear([heat.HotRow("default", "app.Tag", "a secret token", 600, 10)])
    assert caplog.messages == ["A row of app.Tag turned hot: 10 reads a second."]


def test_rows_rank_by_their_rates_over_one_and_the_same_time(configure, client):
    fleet, period = runtime().link.key(runtime().fleet), client.time()[0] // 5
    client.zadd(b"%s:reads:%d" % (fleet, period - 9), {"default\napp.Item\n50": 1})
    client.zadd(b"%s:reads:%d" % (fleet, period), {"default\napp.Item\n50": 200, "default\napp.Item\n60": 80})
    runtime().pulse.send([])
    first, second = heat.parse_ranking(client.hget(fleet, "ranking"))
    assert (first.pk, second.pk) == ("50", "60")
    assert first.rate / second.rate == pytest.approx(201 / 80)


@pytest.mark.parametrize("has_run", [False, True])
def test_counts_outlive_a_failed_heartbeat_and_count_once(configure, client, has_run):
    current, run_all = runtime(), runtime().link.run_all

    def fail(*args, **kwargs):
        if has_run:
            run_all(*args, **kwargs)
        raise RedisAway

    current.stats.counts["app.Item", "miss"] += 7
    current.pulse.collect()
    with mock.patch.object(current.link, "run_all", fail), pytest.raises(RedisAway):
        current.pulse.send([])
    current.pulse.send([])
    assert [client.hgetall(key) for key in client.keys("*:counts:*")] == [{b"app.Item miss": b"7"}]
