"""The stored format. If the golden bytes have to change, codec.FORMAT has to change with them."""

from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from psycopg.types.range import Range

from cacheguard.core.errors import CodecError
from cacheguard.reads.routing import locate
from cacheguard.schema import codec
from tests.app.models import Item, Restaurant, Stocking
from tests.helpers import slot_key

pytestmark = pytest.mark.once

VALUES = [
    None,
    True,
    -(2**63),
    2**64,
    0.1,
    "Grüße",
    b"\x00<>",
    Decimal("12.50"),
    UUID(int=5),
    date(2024, 2, 29),
    datetime(2024, 2, 29, 1, 2, 3, 4, UTC),
    datetime(2024, 2, 29, 1, 2, 3, 4),  # noqa: DTZ001
    datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    time(1, 2, 3, 4, timezone(timedelta(hours=-3))),
    timedelta(days=-1, microseconds=1),
    [1, [None, (2, "a")]],
    {"a": {"b": None}},
    Range(Decimal(1), None, "()"),
    Range(empty=True),
]


def golden():
    lines = (Path(__file__).parent / f"format_{codec.FORMAT}.txt").read_text("utf-8").splitlines()
    return [bytes.fromhex(line.split()[0]) for line in lines]


def test_values_are_stored_as_in_the_golden_file():
    assert [codec.encode((value,)) for value in VALUES] == golden()
    assert [repr(codec.decoder(1)(stored)[0]) for stored in golden()] == list(map(repr, VALUES))


def test_a_row_is_stored_as_its_columns_under_its_table_and_key(redis_server):
    Item.objects.create(pk=7, name="lamp", stock=3)
    Item.objects.get(pk=7)
    stored = locate(Item, None, {})[0].rows
    sealed = redis_server.client().hget(slot_key(Item, 7), f"v{stored.variant}")
    row = stored.seal.decrypt(sealed, stored.variant + stored.slot("7"))
    assert row == b"\x97\x07\xa4lamp\xc0\x03\xc3\xa0\xc0"
    assert slot_key(Item, 7).endswith(b":app_item:row:7")
    assert slot_key(Restaurant, "7").endswith(b":app_place:row:7")
    assert slot_key(Stocking, (1, 2)).endswith(b':app_stocking:row:["1","2"]')


class Text(str):
    pass


@pytest.mark.parametrize(
    "value",
    [object(), {1: 2}, {1}, Text(), "\ud800", [bytearray()], time(tzinfo=type("Zone", (tzinfo,), {})())],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_come_back_the_same_is_refused(value):
    with pytest.raises(CodecError):
        codec.encode((value,))


def test_damaged_bytes_decode_or_are_refused():
    refused = 0
    for stored in golden():
        for at in range(len(stored)):
            for byte in (b"", b"\x00", b"\x09", b"\x7f", b"\xc0", b"\xff"):
                try:
                    assert len(codec.decoder(1)(stored[:at] + byte + stored[at + 1 :])) == 1
                except CodecError:
                    refused += 1
    assert refused > 500
