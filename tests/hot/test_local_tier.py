import math
from unittest import mock

import pytest

from cacheguard.core.audit import Trust
from cacheguard.core.local import tier as tiers
from cacheguard.core.local.sizes import unshared
from cacheguard.core.local.tier import LocalEntry, LocalTier

pytestmark = pytest.mark.once

TRUSTED = Trust()
TRUSTED.trusted_until = math.inf


def leased_tier(entries=10, size=10**9):
    tier = LocalTier(entries, size)
    tier.leased_until = tier.renew_at = math.inf
    return tier


def keep(tier, name, size=0, version=None, expires=math.inf):
    entry = LocalEntry("value", size, frozenset([name, "generation"]), expires, TRUSTED, [("rows", name)])
    return tier.keep(name, entry, tier.version if version is None else version)


def test_the_tier_is_bounded_in_entries():
    tier = leased_tier(entries=3)
    for name in "abcd":
        keep(tier, name)
    assert set(tier.entries) == set("bcd")


def test_the_tier_is_bounded_in_bytes():
    tier = leased_tier(entries=100, size=25_000)
    assert [keep(tier, name, size) for name, size in zip("abcd", [10_000] * 3 + [30_000], strict=True)] == [
        *(True, True, True, False)
    ]
    assert set(tier.entries) == set("bc")
    tier.revoke(["generation"])
    assert (tier.bytes, tier.entries, tier._by_slot) == (0, {}, {})


def test_values_that_are_read_once_displace_none_that_was_read_again():
    tier, hot = leased_tier(entries=100), [f"hot {number}" for number in range(85)]
    for name in hot:
        keep(tier, name)
        tier.recall(name)
    for number in range(20_000):
        keep(tier, str(number))
    assert all(map(tier.recall, hot))
    assert len(tier.entries) == 100


def test_values_that_are_in_use_displace_those_that_no_longer_are():
    tier = leased_tier(entries=100)
    for group in ("old", "new"):
        names = [f"{group} {number}" for number in range(80)]
        for name in names * 4:
            if not tier.recall(name):
                keep(tier, name)
    assert all(map(tier.recall, names))


@pytest.mark.parametrize("slot", ["row", "generation"])
def test_a_revocation_that_overtook_the_reply_keeps_the_value_out(slot):
    tier = leased_tier()
    version = tier.version
    tier.revoke(["another"])
    assert keep(tier, "row", version=version)
    tier.revoke([slot])
    assert not keep(tier, "row", version=version)
    assert keep(tier, "row")


def test_a_revocation_that_was_forgotten_still_keeps_the_value_out(monkeypatch):
    monkeypatch.setattr(tiers, "MAX_REVOKED", 10)
    tier = leased_tier()
    version = tier.version
    for slot in ["row", *map(str, range(100))]:
        tier.revoke([slot])
    assert len(tier._revoked_in) < 20
    assert not keep(tier, "row", version=version)


def test_a_read_that_began_during_a_revocation_leaves_no_copy():
    """It may have seen the generation's entry, which readers look at without the lock."""
    tier, versions = leased_tier(), []
    keep(tier, "generation")
    remove = tier._remove
    with mock.patch.object(tier, "_remove", lambda key: versions.append(tier.version) or remove(key)):
        tier.revoke(["generation"])
    assert not keep(tier, "row", version=versions[0])


def test_nothing_is_recalled_past_its_hold_or_without_the_lease():
    tier = leased_tier()
    keep(tier, "old", expires=1.0)
    keep(tier, "row")
    assert (tier.recall("old"), tier.recall("row").value) == (None, "value")
    tier.leased_until = tier.renew_at = 0.0
    assert tier.recall("row") is None


def test_hits_count_for_the_slots_of_an_entry_even_after_it_has_gone():
    tier = leased_tier()
    keep(tier, "row")
    for _ in range(3):
        tier.recall("row")
    tier.revoke(["row"])
    assert (tier.sweep(), tier.sweep()) == ({("rows", "row"): 3}, {})


def test_a_last_known_value_outlives_a_gap_in_the_log_and_is_never_recalled():
    tier = leased_tier()
    tier.keep_stale("young", "a", 0, math.inf)
    tier.keep_stale("old", "b", 0, 0.0)
    tier.revoke_all()
    assert (tier.stale("young"), tier.stale("old"), tier.last_known("old")) == ("a", None, "b")
    assert tier.recall("young") is None


def test_callers_share_nothing_that_they_could_change():
    row = (1, {"tags": ["a", {"b": bytearray(b"c")}]})
    copy = unshared(row)
    assert copy == row
    copy[1]["tags"][1]["b"].clear()
    assert row[1]["tags"][1]["b"] == b"c"
