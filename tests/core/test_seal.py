"""A copy of Redis gives away no row's contents and no key, and SECRET_KEY can change at any time."""

import logging
import uuid
from pathlib import Path

import pytest

from cacheguard import explain
from cacheguard.core.slots.seal import Seal
from cacheguard.operations.fleet import Fleet
from cacheguard.reads.routing import locate
from tests.app.models import Book, Item, Tag, Ticket
from tests.core.support import outcome, stock, warm
from tests.helpers import cached, keep_in_memory, runtime, slot_key, tier_of
from tools.servers import wait_until

SEAT = uuid.UUID("5ec2e75e-c2e7-4ec2-875e-c2e75ec2e75e")


def everything_in(client):
    """Return a snapshot of the server, in which no string is compressed."""
    client.config_set("rdbcompression", "no")
    client.save()
    folder, name = client.config_get("dir")["dir"], client.config_get("dbfilename")["dbfilename"]
    return (Path(folder) / name).read_bytes()


def read_secrets():
    return [
        Tag.objects.get(pk="s3cret-token").pk,
        Ticket.objects.get(pk=SEAT).seat,
        Book.objects.get(slug="s3cret-slug").title,
        list(Book.objects.filter(title="s3cret-title").values_list("extra", flat=True)),
        list(Tag.objects.all()),
        list(Tag.objects.filter(pk="s3cret-guess")),
        list(Book.objects.filter(slug="s3cret-guess")),
    ]


def test_no_value_and_no_text_key_is_in_a_dump_of_redis_the_log_or_explain(configure, client, caplog):
    configure({"HOT_RATE": 1})
    caplog.set_level(logging.DEBUG, "cacheguard")
    Tag.objects.bulk_create([Tag("s3cret-token"), Tag("s3cret-deleted")])
    Ticket.objects.create(pk=SEAT)
    Book.objects.create(title="s3cret-title", slug="s3cret-slug", extra={"hash": "s3cret-hash"})
    assert Tag.objects.pin() == 2
    Tag.objects.filter(pk="s3cret-deleted").delete()
    Ticket.objects.get(pk=SEAT).save()
    with explain() as reads:
        expected = read_secrets()
        keep_in_memory(read_secrets)
    assert cached(read_secrets) == expected

    def are_ranked():
        read_secrets()
        hot = {row.pk.replace("-", "") for row in Fleet(runtime()).rows() if row.hot}
        return {"s3crettoken", SEAT.hex} <= hot

    wait_until(are_ranked, "the fleet's ranking")
    dump = everything_in(client)
    assert all(name in dump for name in (b"app_tag:row:", b"app_book:by:slug:", b":result:", b"app.Tag"))
    for text in (dump, caplog.text.encode(), repr(reads).encode()):
        for secret in (b"s3cret", SEAT.bytes, SEAT.hex.encode(), str(SEAT).encode()):
            assert secret not in text


@pytest.mark.once
def test_a_value_that_was_altered_or_moved_to_another_slot_is_a_miss(configure, client):
    configure(local=False)
    first, second = (Item.objects.create(stock=number).pk for number in (1, 2))
    warm(first)
    warm(second)
    field = "v" + locate(Item, None, {})[0].rows.variant
    payload = client.hget(slot_key(Item, first), field)
    client.hset(slot_key(Item, second), field, payload)
    client.hset(slot_key(Item, first), field, payload[:-1] + bytes([payload[-1] ^ 1]))
    assert [outcome(first), outcome(second)] == [(1, "database", "miss"), (2, "database", "miss")]
    assert [outcome(first), outcome(second)] == [(1, "redis", ""), (2, "redis", "")]


def seat():
    return Ticket.objects.get(pk=SEAT).seat


def hold_seat():
    keep_in_memory(seat)
    return seat()


def move_to(number):
    Ticket.objects.filter(pk=SEAT).update(seat=number)


@pytest.mark.parametrize("other_key", ["the next key", ""], ids=["rotated", "none"])
def test_processes_with_different_secret_keys_see_each_others_writes_at_once(peer, other_key):
    Ticket.objects.create(pk=SEAT, seat=1)
    other = peer(SECRET_KEY=other_key)
    assert hold_seat() == other.call(hold_seat) == 1
    assert tier_of(seat) == "memory"
    move_to(2)
    assert other.call(seat) == 2
    assert hold_seat() == other.call(hold_seat) == 2
    other.call(move_to, 3)
    assert seat() == 3


@pytest.mark.once
def test_a_variant_that_nobody_refreshes_goes_although_its_slot_stays_in_use(pk, client):
    warm(pk)
    key, variant = slot_key(Item, pk), locate(Item, None, {})[0].rows.variant
    later = (client.time()[0] + 60) * 1000
    stamp = client.hget(key, f"m{variant}").decode().split(" ", 3)[3]
    client.hset(key, mapping={"vold": b"\x91a", "mold": f"a 1 0 {stamp}"})
    client.hset(key, mapping={"vnew": b"\x91b", "mnew": f"b {later} 0 {stamp}"})
    client.hdel(key, f"v{variant}")
    runtime().local.clear()
    assert stock(pk) == 1
    assert client.hmget(key, "vold", "vnew") == [None, b"\x91b"]


@pytest.mark.once
def test_pins_outlast_a_rotation_and_those_of_an_earlier_release_are_sealed(configure, client, settings):
    Tag.objects.create(name="rotated")
    Tag.objects.pin()
    pins = runtime().link.key(runtime().pins.name)
    client.zadd(pins, {"hand\ndefault\napp.Tag\nplain": 0})
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "the next key", [settings.SECRET_KEY]
    assert sorted(pin.pk for pin in runtime().pins.all()) == ["plain", "rotated"]
    settings.SECRET_KEY_FALLBACKS = []
    assert sorted(pin.pk for pin in runtime().pins.all()) == ["plain", "rotated"]
    assert b"plain" not in everything_in(client)


@pytest.mark.once
@pytest.mark.parametrize("key", ["", "a", "sixteen bytes ok", "é\n😀 "])
def test_a_concealed_key_is_revealed_only_by_its_own_secret(key):
    concealed = Seal("one").conceal(key)
    assert (Seal("one").reveal(concealed), Seal("two").reveal(concealed)) == (key, None)


@pytest.mark.once
def test_a_text_keys_slot_keeps_its_name_so_that_releases_invalidate_each_other(configure):
    assert slot_key(Tag, "token").endswith(b":app_tag:row:2ff2398a2c7d6205cfe389d1491feb95")
