import logging
import os
import re
import signal
from contextlib import ExitStack, contextmanager
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cacheguard import Unavailable, signals
from tests.app.models import Item
from tests.helpers import PATIENT
from tests.operations.web_server import gunicorn
from tests.processes import ROOT
from tools.servers import wait_until

pytestmark = [pytest.mark.once, pytest.mark.urls("tests.operations.web"), pytest.mark.usefixtures("serving")]

BEARER = {"Authorization": "Bearer t0ken"}


class Samples(list):
    def __init__(self, text):
        super().__init__(each for family in text_string_to_metric_families(text) for each in family.samples)

    def sum(self, name, **labels):
        named = (each for each in self if each.name == f"cacheguard_{name}")
        return sum(each.value for each in named if labels.items() <= each.labels.items())


@pytest.fixture
def scrape(client):
    def fetch():
        return Samples(client.get("/metrics", headers=BEARER).text)

    def wait_for(count, name, **labels):
        """A background thread feeds the counters, one after another."""
        expected = fetch.at_first.sum(name, **labels) + count
        wait_until(lambda: fetch().sum(name, **labels) == expected, f"{count} more of {name} {labels}")

    fetch.at_first, fetch.wait_for = fetch(), wait_for
    return fetch


@contextmanager
def three_workers(*options, **environment):
    """Yields a function that fetches a path from three workers."""
    with gunicorn("tests.operations.web", "--workers=3", *options, **environment) as url:

        def fetch(path):
            with urlopen(Request(url + path, headers=BEARER), timeout=60) as response:
                return response.read().decode()

        yield fetch


@contextmanager
def heard(*sent):
    seen = []

    def note(signal, sender, **details):
        seen.append((signal, details))

    for each in sent:
        each.connect(note)
    try:
        yield seen
    finally:
        for each in sent:
            each.disconnect(note)


def test_metrics_are_not_public(client, staff, settings):
    for url, authorization in [
        ("/metrics", ""),
        ("/metrics", "Bearer wröng"),
        ("/metrics", "Basic t0ken"),
        ("/tokenless", "Bearer "),
        ("/tokenless", "Bearer None"),
    ]:
        assert client.get(url, headers={"Authorization": authorization}).status_code == 401
    assert staff().get("/metrics").status_code == 401
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.contrib.auth.middleware.LoginRequiredMiddleware"]
    assert staff("view_dashboard").get("/tokenless").status_code == 200
    assert type(client)().get("/metrics", headers=BEARER).status_code == 200


def test_every_event_is_counted_and_no_key_becomes_a_label(scrape, settings, long_trust):
    settings.CACHEGUARD = PATIENT | {"LOCAL": False}
    Item.objects.create(pk=1)
    for pk in [1, 1, 2, 2, *range(100, 150)]:
        list(Item.objects.filter(pk=pk))
    list(Item.objects.uncached())
    scrape.wait_for(55, "reads_total", model="app.Item")
    scrape.wait_for(52, "reads_total", outcome="miss")
    scrape.wait_for(2, "reads_total", outcome="redis")
    scrape.wait_for(1, "bypasses_total", reason="uncached")
    scrape.wait_for(1, "sentinel_hits_total")
    scrape.wait_for(1, "invalidations_total", scope="row")
    assert len(scrape()) <= len(scrape.at_first) + 3


@pytest.mark.parametrize("options", [[], ["--preload"]])
def test_any_worker_reports_the_reads_of_all_even_of_one_that_has_gone(tmp_path, options):
    Item.objects.create(pk=1)
    with three_workers(*options, PROMETHEUS_MULTIPROC_DIR=str(tmp_path)) as fetch:
        pids = []
        with ExitStack() as thaw:
            for _ in range(3):  # one that has answered stands still, so that the next request gets another
                pids.append(int(fetch("/items/1")))
                os.kill(pids[-1], signal.SIGSTOP)
                thaw.callback(os.kill, pids[-1], signal.SIGCONT)
        os.kill(pids[0], signal.SIGTERM)

        def reads():
            return Samples(fetch("/metrics")).sum("reads_total", model="app.Item")

        wait_until(lambda: reads() == len(pids), "the counts")
        assert [reads() for _ in range(10)] == [len(pids)] * 10


def test_several_workers_with_nowhere_to_add_up_refuse_to_report():
    with three_workers("--preload") as fetch, pytest.raises(HTTPError) as refused:
        fetch("/metrics")
    assert b"set PROMETHEUS_MULTIPROC_DIR" in refused.value.read()


def test_an_outage_shows_in_metrics_signals_and_the_log(scrape, stop_redis, redis_server, caplog):
    assert not Item.objects.filter(pk=2)  # which replays the records so far
    assert scrape().sum("redis_up") == 1
    with heard(signals.breaker_opened, signals.breaker_closed) as seen:
        stop_redis()
        Item.objects.create(pk=1)
        Item.objects.get(pk=1)
        scrape.wait_for(1, "bypasses_total", reason="redis away")
        scrape.wait_for(1, "recorded_writes_total")
        scrape.wait_for(1, "breaker_changes_total", to="open")
        assert (scrape().sum("redis_up"), scrape().sum("audit_backlog", database="default")) == (0, 1)
        redis_server.start()
        wait_until(lambda: len(seen) == 2, "the breaker to close")
    assert [(each, details["alias"]) for each, details in seen] == [
        (signals.breaker_opened, "default"),
        (signals.breaker_closed, "default"),
    ]
    assert re.search("(?s)breaker .* opened.*breaker .* closed", caplog.text)


def test_degradation_is_counted_signalled_and_logged(scrape, settings, stop_redis, caplog):
    settings.CACHEGUARD = {"MODELS": {"app.Item": {"fallback": Unavailable}}}
    stop_redis()
    with heard(signals.degraded) as seen, pytest.raises(Unavailable):
        Item.objects.get(pk=1)
    assert seen == [(signals.degraded, {"model": Item, "reason": "redis away"})]
    assert "app.Item is degraded" in caplog.text
    scrape.wait_for(1, "reads_total", outcome="fallback")


def test_a_row_turning_hot_is_counted_signalled_and_logged(scrape, caplog):
    Item.objects.create(pk=1)

    def read_often():
        return [Item.objects.get(pk=1) for _ in range(300)]

    with caplog.at_level(logging.INFO, "cacheguard"), heard(signals.row_turned_hot) as seen:
        wait_until(lambda: read_often() and seen, "a hot row")
    assert (seen[0][1]["row"].model, seen[0][1]["row"].pk) == ("app.Item", "1")
    assert "turned hot" in caplog.text
    wait_until(lambda: read_often() and scrape().sum("hot_rows") == 1, "the gauge")


def test_the_example_alerts_ask_only_for_series_that_exist(scrape):
    rules, samples = (ROOT / "docs/alerts.yml").read_text(), scrape()
    asked = re.findall(r'(cacheguard_\w+)(?:\{(\w+)!?="([^"]+)"\})?', rules)
    assert len(asked) > 10
    for name, label, value in asked:
        assert any(each.name == name and each.labels.get(label, "") == value for each in samples), name
