"""Counts each read for the dashboard, and tells `explain()` of it."""

from cacheguard.core.errors import Bypass
from cacheguard.databases import process
from cacheguard.databases.test_runner import tests
from cacheguard.profiling.unobserved import is_observed
from cacheguard.reads.explain import Tier, listeners, tell
from cacheguard.reads.plans import Plan


def report(plan: Plan, event: str, tier: Tier, reason: str = "") -> None:
    cached = plan.cached
    cached.runtime.stats.counts[cached.label, event] += 1
    if listeners.get():
        tell(cached.label, *plan.describe(), tier, reason)


def count(label: str, event: str) -> None:
    current = process.current()
    if is_observed.get() and current.runtime is not None and (not current.under_tests or tests.serving):
        current.runtime.start()
        current.runtime.stats.counts[label, event] += 1


def report_bypass(label: str, sql: str, bypass: Bypass, is_counted: bool) -> None:
    if is_counted:
        count(label, f"bypass:{bypass.reason}")
    if listeners.get():
        tell(label, "query", sql, "database", bypass.reason, bypass.culprit)
