"""The chaos run's checker on made-up histories, and a short run on real servers."""

import subprocess
import sys
from contextlib import closing

import pytest
from msgspec.structs import replace

from chaos import checker
from chaos.catalogue import ACCOUNTS, Query
from chaos.history import (
    Began,
    Breaker,
    Commit,
    Ended,
    Failure,
    Fault,
    ItemRow,
    Log,
    Read,
    Saving,
    ShelfRow,
    ValueRead,
    ValueSet,
    reads_in,
)
from chaos.journal import splice
from tests.processes import ROOT
from tools.servers import MariaDB, PostgreSQL

pytestmark = pytest.mark.once

QUERIES = [
    Query("get", {"id": 1}),
    Query("in_bulk", {"id__in": [1, 2]}),
    Query("list", {"active": True}, order=("-stock", "id")),
    Query("count", {"active": True}),
    Query("get", {"id": 1}, related=True),
    Query("ids", {"shelf_id": 1}),
]
GET, BULK, LISTING, COUNT, RELATED, IDS = range(len(QUERIES))

SHELF = ShelfRow(1, open=True, mark=0)
GIVER = ItemRow(1, "giver", 1, price=0, stock=5, active=True, mark=0)
TAKER = ItemRow(2, "taker", 1, price=0, stock=4, active=True, mark=0)
GAVE, TOOK = replace(GIVER, stock=4, mark=1), replace(TAKER, stock=5, mark=1)

SEED = Commit(0, {1: GIVER, 2: TAKER}, {1: SHELF})
TRANSFER = Commit(1, {1: GAVE, 2: TOOK})
FROM_10_TO_11 = [Began(1, 10), Ended(1, 11, "committed")]
OUTAGE = [Fault(9, 20)]


def read(at, answer, query=GET, lasting=0.01, tier="memory"):
    return Read(query, at, at + lasting, tier, answer)


SOUND = [read(1, (GIVER,)), read(1, (GIVER,), tier="redis")]


def check(*reads, commits=(TRANSFER,), events=FROM_10_TO_11, faults=(), sound=SOUND, tables=None):
    if tables is None:
        items, shelves = {}, {}
        for commit in (SEED, *commits):
            items, shelves = items | commit.items, shelves | commit.shelves
        tables = [*filter(None, items.values()), *shelves.values()]
    return checker.Checker(QUERIES, [SEED, *commits], events, faults).check([*sound, *reads], tables)


def test_a_read_during_a_write_may_see_either_side_of_it():
    findings = check(read(10.5, (GIVER,)), read(10.5, (GAVE,)), read(10.9, (GIVER,), lasting=5))
    assert not findings.violations
    assert findings.worst == 0


def test_any_staleness_is_a_violation_without_a_redis_fault():
    findings = check(read(11.001, (GIVER,)))
    assert findings.violations == {checker.STALE: 1}
    assert findings.worst == pytest.approx(0.001)


@pytest.mark.parametrize(("at", "violations"), [(12.9, {}), (13.1, {checker.TOO_STALE: 1})])
def test_a_redis_fault_allows_two_seconds(at, violations):
    findings = check(read(at, (GIVER,)), faults=OUTAGE)
    assert findings.violations == violations
    assert findings.worst_near_fault == pytest.approx(at - 11)


@pytest.mark.parametrize("fault", [Fault(5, 9.9), Fault(12, 13)])
def test_a_redis_fault_at_another_time_excuses_nothing(fault):
    assert check(read(11.95, (GIVER,)), faults=[fault]).violations == {checker.STALE: 1}


@pytest.mark.parametrize(
    ("at", "may_write", "cause", "is_allowed"),
    [
        (11.09, False, "eviction", True),
        (11.11, False, "eviction", False),
        (11.09, True, "eviction", False),
        (11.09, False, "redis", False),
    ],
)
def test_an_eviction_long_ago_allows_one_lease_outside_requests_that_may_write(
    at, may_write, cause, is_allowed
):
    findings = check(replace(read(at, (GIVER,)), may_write=may_write), faults=[Fault(5, 6, cause)])
    assert findings.violations == ({} if is_allowed else {checker.STALE: 1})


def test_a_redis_fault_lasts_as_long_as_a_write_that_met_it():
    assert not check(read(12.5, (GIVER,)), faults=[Fault(10.1, 10.2)]).violations


@pytest.mark.parametrize(("process", "violations"), [("writer-1", {}), ("reader-1", {checker.STALE: 1})])
def test_only_a_writers_open_breaker_counts_as_a_redis_fault_and_both_are_reported(process, violations):
    events = [*FROM_10_TO_11, Breaker(process, 10.5, is_open=True), Breaker(process, 10.7, is_open=False)]
    findings = check(read(11.5, (GIVER,)), events=events)
    assert findings.violations == violations
    assert len(findings.openings) == findings.unprovoked == 1


def test_a_request_that_may_write_is_allowed_no_staleness_in_a_fault():
    posted = replace(read(11.5, (GIVER,)), may_write=True)
    assert check(posted, faults=OUTAGE).violations == {checker.STALE_IN_REQUEST: 1}


@pytest.mark.parametrize(("is_outside", "violations"), [(True, {}), (False, {checker.STALE: 1})])
def test_outside_writes_excuse_no_write_of_djangos(is_outside, violations):
    events = [Began(1, 10, is_outside), Ended(1, 11, "committed")]
    faults = [Fault(9, 20, "outside writes")]
    assert check(read(12, (GIVER,)), events=events, faults=faults).violations == violations


@pytest.mark.parametrize(("balance", "violations"), [(6, {}), (5, {checker.LOST_UPDATE: 1})])
def test_each_deposit_adds_one(balance, violations):
    pk = ACCOUNTS[0]
    commits = [TRANSFER, *(Commit(n, {pk: replace(GIVER, id=pk, stock=n)}) for n in (5, balance))]
    assert check(commits=commits).violations == violations


@pytest.mark.parametrize(
    ("read_began", "stock", "added", "is_lost"),
    [(10.5, 5, 0, False), (11.5, 5, 0, True), (11.5, 4, 0, False), (11.5, 6, 1, True), (11.5, 5, 1, False)],
)
def test_a_save_may_undo_only_a_write_that_came_after_its_read(read_began, stock, added, is_lost):
    events = [*FROM_10_TO_11, Began(2, 10.4), Saving(2, 1, read_began, ["mark"], added)]
    commits = [TRANSFER, Commit(2, {1: replace(GIVER, stock=stock, mark=2)})]
    findings = check(commits=commits, events=events, faults=OUTAGE)
    assert findings.violations == ({checker.LOST_UPDATE: 1} if is_lost else {})


@pytest.mark.parametrize(("faults", "violations"), [(OUTAGE, {}), ([], {checker.REFUSED: 1})])
def test_a_save_may_be_refused_only_near_a_fault(faults, violations):
    events = [*FROM_10_TO_11, Began(2, 12), Saving(2, 1, 12), Ended(2, 13, "refused")]
    assert check(events=events, faults=faults).violations == violations


@pytest.mark.parametrize(
    ("began", "is_outside", "violations"),
    [
        (4.9, False, {}),
        (5.1, False, {checker.STALE: 1}),
        (6.9, True, {}),
        (7.1, True, {checker.TOO_STALE: 1}),
    ],
)
def test_a_plain_value_may_lag_only_behind_another_clients_write(began, is_outside, violations):
    stored = [ValueSet("a", number, 3 + number, is_outside) for number in (1, 2)]
    events = [*FROM_10_TO_11, *stored, ValueRead("a", 1, began, "memory")]
    assert check(events=events).violations == violations


def test_a_failover_undoes_the_commits_that_the_standby_lacks():
    created, later = Commit(2, {3: replace(GIVER, id=3)}), Commit(4, {1: replace(GIVER, mark=4)})
    undoing = Commit(3, SEED.items | {3: None}, SEED.shelves)
    assert splice([SEED, TRANSFER, created], [SEED, later], 3) == [SEED, TRANSFER, created, undoing, later]


def test_a_killed_writers_commit_is_owed_once_a_later_one_is_acknowledged():
    later = Commit(2, {2: replace(TOOK, mark=2)})
    history = {
        "commits": [TRANSFER, later],
        "events": [Began(1, 10), Began(2, 12), Ended(2, 13, "committed")],
    }
    assert not check(read(12.5, (GIVER,)), **history).violations
    assert check(read(13.5, (GIVER,)), **history).violations == {checker.STALE: 1}


@pytest.mark.parametrize("seen", [read(12, (replace(GIVER, mark=-7),)), read(9, (GAVE,)), read(12, ())])
def test_a_value_that_was_not_committed_by_then_is_a_violation_even_in_a_fault(seen):
    assert check(seen, faults=OUTAGE).violations == {checker.UNCOMMITTED: 1}


def test_half_a_transfer_is_a_violation_even_while_it_commits():
    assert check(read(10.5, (GAVE, TAKER), BULK)).violations == {checker.TORN: 1}


def test_in_a_fault_each_half_of_a_transfer_is_held_to_the_bound():
    findings = check(read(12, (GAVE, TAKER), BULK), read(14, (GAVE, TAKER), BULK), faults=OUTAGE)
    assert findings.violations == {checker.TOO_STALE: 1}
    assert findings.mixed_near_fault == 2


def test_a_listing_out_of_order_is_a_violation_even_in_a_fault():
    assert not check(
        read(11.5, (TOOK, GAVE), LISTING), read(11.5, (GIVER, TAKER), LISTING), faults=OUTAGE
    ).violations
    assert check(read(11.5, (GAVE, TOOK), LISTING), faults=OUTAGE).violations == {checker.MISFIT: 1}


def test_a_listed_row_that_the_filter_excludes_is_a_violation_even_in_a_fault():
    off = replace(TAKER, active=False, mark=1)
    findings = check(read(11.5, (GIVER, off), LISTING), commits=[Commit(1, {2: off})], faults=OUTAGE)
    assert findings.violations == {checker.MISFIT: 1}


@pytest.mark.parametrize(
    ("query", "old", "new"),
    [
        (COUNT, 2, 1),
        (IDS, "[1, 2]", "[1]"),
        (LISTING, (GIVER, TAKER), (GIVER,)),
        (RELATED, (GIVER, SHELF), (GIVER, replace(SHELF, mark=1))),
    ],
)
def test_counts_listings_and_joins_follow_the_commits(query, old, new):
    commits = [Commit(1, {2: None}, {1: replace(SHELF, mark=1)})]
    assert not check(read(9, old, query), read(12, new, query), commits=commits).violations
    assert check(read(12, old, query), commits=commits).violations == {checker.STALE: 1}


@pytest.mark.parametrize(
    ("events", "violation"),
    [
        ([*FROM_10_TO_11, Began(2, 12), Ended(2, 13, "committed")], checker.LOST),
        ([Began(1, 10), Ended(1, 11, "no change")], checker.UNDONE),
        ([*FROM_10_TO_11, Failure("reader-1", "KeyError")], checker.FAILED),
    ],
)
def test_what_a_caller_was_told_has_to_be_true(events, violation):
    assert check(events=events).violations == {violation: 1}


def test_the_tables_have_to_hold_what_was_committed():
    assert checker.LOST in check(tables=[GAVE, TAKER, SHELF]).violations


@pytest.mark.parametrize("tiers", [["database"], ["memory", "database"], ["redis", "database"]])
def test_a_run_in_which_a_tier_served_nothing_fails(tiers):
    assert checker.UNTESTED in check(sound=[read(1, (GIVER,), tier=tier) for tier in tiers]).violations


def test_a_run_in_which_no_page_was_reused_fails():
    assert check(replace(SOUND[0], page="run")).violations == {checker.UNTESTED: 1}


def test_a_run_that_was_all_fault_fails():
    assert check(faults=[Fault(0, 20)]).violations == {checker.UNTESTED: 1}


def test_a_history_that_a_kill_cut_short_keeps_its_whole_batches(tmp_path):
    path = tmp_path / "reader.reads"
    with closing(Log(path)) as log:
        log.add(SOUND)
        log.add(SOUND)
    path.write_bytes(path.read_bytes()[:-1])
    assert list(reads_in(tmp_path)) == SOUND


def chaos(*arguments):
    command = [sys.executable, "-m", "chaos", "--reads=0", *arguments]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.timeout(600)
def test_a_short_run_keeps_the_promises_and_shows_staleness_without_each_mechanism():
    PostgreSQL.programs()
    sabotages = ["token", "leases", "log", "audit", "triggers", "recheck", "pages"]
    output = chaos("--db=postgresql", "--scenario", "mixed", "--sabotage", *sabotages)
    assert (output.count(" ok\n"), output.count(" caught\n")) == (2, 7)


@pytest.mark.timeout(300)
def test_a_short_run_on_mariadb_keeps_the_promises():
    MariaDB.programs()
    assert chaos("--db=mariadb", "--scenario", "calm").count(" ok\n") == 2
