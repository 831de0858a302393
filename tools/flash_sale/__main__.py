"""Send a bounded crowd at the running demo, and then at the same shop without the cache."""

import argparse
import fcntl
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from threading import Event
from urllib.parse import urlsplit

import django
from django.conf import settings

from tools import demo_state


def between(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= float(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return float(text)

    return number


def find_demo() -> demo_state.Demo:
    demo = demo_state.running()
    if demo is None:
        raise SystemExit("The demo is not running. Start it in another terminal: make demo")
    os.environ["DJANGO_SETTINGS_MODULE"] = "tools.demo_settings"
    servers = (settings.DATABASES["default"]["NAME"], settings.CACHES["default"].get("LOCATION"))
    if servers != (demo_state.path("shop.sqlite3"), demo.redis_url):
        raise SystemExit(
            "The sale edits prices and stops Redis, so it won't run on settings_local.py's servers."
        )
    django.setup()
    return demo


def hold_sale(demo: demo_state.Demo, seconds: float, rate: float, stop: Event) -> bool:
    from tools.flash_sale import results
    from tools.flash_sale.sale import ACTS, VISITORS, Sale, switch_redis
    from tools.flash_sale.uncached import uncached_shop

    def run(title: str, port: int, has_redis: bool) -> results.Run:
        print(f"\n{title}", flush=True)
        sale.open(port)
        pages = {}
        for act in ACTS:
            print(f"  {act.title}", flush=True)
            pages[act] = sale.play(act, port, has_redis)
        return pages

    with ExitStack() as undo:
        undo.callback(switch_redis, demo.redis_pid is not None)
        switch_redis(True)
        sale = Sale(seconds, rate, stop)
        undo.callback(sale.restore_price)
        twin = undo.enter_context(uncached_shop())
        print(
            f"{VISITORS} visitors want {rate:g} pages a second, mostly {demo.url}products/{sale.product.pk}/"
        )
        print(f"Watch: {demo.url}admin/cacheguard/dashboard/?minutes=5")
        cached = run("With cacheguard", urlsplit(demo.url).port or 0, has_redis=True)
        uncached = run("Without: the same visits and edits, and no Redis to stop", twin, has_redis=False)
    kept, notes = results.verdict(cached, uncached)
    print("", results.table(cached, uncached), "", *notes, sep="\n")
    print("Queries are the pages' own. The cache's audit adds about three a second.")
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(prog="make flash-sale", description=__doc__)
    parser.add_argument("--seconds", type=between(0.5, 60), default=10, help="for each of the six acts")
    parser.add_argument("--rate", type=between(1, 1000), default=100, help="pages a second")
    options = parser.parse_args()
    demo = find_demo()
    from tools.flash_sale.sale import Stopped

    # A signal only asks, so that neither an edit nor the tidying up is ever cut in half.
    stop = Event()
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda *_: stop.set())
    with demo_state.path("sale").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SystemExit("A flash sale is on already.") from None
        try:
            raise SystemExit(0 if hold_sale(demo, options.seconds, options.rate, stop) else 1)
        except Stopped as stopped:
            raise SystemExit(f"{stopped} The price and the demo's Redis are as they were.") from None


if __name__ == "__main__":
    main()
