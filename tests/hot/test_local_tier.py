from time import monotonic

import pytest

from cacheguard.core.local.tier import OVERHEAD, LocalEntry, LocalTier

pytestmark = pytest.mark.once

SOURCE = object()


def keep(tier, name, value=("row",), *, life=60, hot=False, asked=None):
    now = monotonic()
    return tier.keep(
        (SOURCE, name), LocalEntry(value, b"fill", (name, "generation")), asked or now, now + life, hot
    )


def names(tier):
    return {name for _, name in tier.copies}


def test_the_tier_is_bounded_in_entries():
    tier = LocalTier(max_entries=3, max_bytes=10**6)
    assert [bool(keep(tier, name)) for name in "abcd"] == [True, True, True, False]


def test_the_tier_is_bounded_in_bytes():
    tier = LocalTier(max_entries=100, max_bytes=25_000 + 2 * OVERHEAD)
    assert [bool(keep(tier, name, ("x" * 10_000,))) for name in "abc"] == [True, True, False]
    tier.revoke(["generation"])
    assert (tier.bytes, tier.copies, tier._by_slot) == (0, {}, {})


def test_a_dead_copy_yields_to_a_row_but_not_to_a_sentinel():
    tier = LocalTier(max_entries=1, max_bytes=10**6)
    keep(tier, "dead", life=-1)
    assert not keep(tier, "missing", b"<>")
    assert keep(tier, "row")
    assert names(tier) == {"row"}


def test_a_hot_row_displaces_a_live_copy_that_is_not_being_read():
    tier = LocalTier(max_entries=2, max_bytes=10**6)
    keep(tier, "read")
    keep(tier, "unread")
    tier.get((SOURCE, "read"), monotonic())
    assert keep(tier, "hot", hot=True)
    assert names(tier) == {"read", "hot"}


@pytest.mark.parametrize("slot", ["row", "generation"])
def test_a_revocation_that_overtook_the_grant_keeps_the_copy_out(slot):
    tier, asked = LocalTier(10, 10**6), monotonic()
    tier.revoke([slot])
    assert not keep(tier, "row", asked=asked)
    assert keep(tier, "row")


def test_one_caller_renews_a_copy_while_the_others_read_it():
    tier = LocalTier(10, 10**6)
    copy = keep(tier, "row")
    late = copy.renew_at + 0.001
    assert [tier.get((SOURCE, "row"), late) for _ in range(3)] == [None, copy, copy]
    assert tier.get((SOURCE, "row"), copy.expires) is None
