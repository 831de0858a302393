"""Compares the outcomes of two runs, and adds them up."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.excuses import reason_for
from conformance.records import Failure, Results


class Difference(NamedTuple):
    test: str
    detail: str
    # Empty unless it is excused.
    reason: str = ""


def differences(plain: Results, guarded: Results) -> Iterator[Difference]:
    """Yield the first difference of each test that isn't excused, or else the first that is."""
    for test in sorted(plain.tests.keys() ^ guarded.tests.keys()):
        yield Difference(test, "Only one of the two runs found this test.")
    for test in plain.tests:
        if test in guarded.tests and (found := list(_of_test(test, plain.tests[test], guarded.tests[test]))):
            yield min(found, key=lambda difference: bool(difference.reason))


def _of_test(test: str, plain: list[list[Failure]], guarded: list[list[Failure]]) -> Iterator[Difference]:
    for number, (expected, actual) in enumerate(zip(plain, guarded, strict=True), start=1):
        for failures, others, where in ((actual, expected, "with"), (expected, actual, "without")):
            for failure in failures:
                if not any(map(failure.is_like, others)):
                    detail = (
                        f"Pass {number}, only {where} cacheguard: {failure.statement}\n{failure.traceback}"
                    )
                    yield Difference(test, detail, reason_for(test, failure) if where == "with" else "")


@dataclass
class Tally:
    # The tests that pass without cacheguard, and those that fail or are skipped there.
    passing: int = 0
    others: int = 0
    excused: list[Difference] = field(default_factory=list)
    unexplained: list[Difference] = field(default_factory=list)
    tiers: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    recipe_uses: int = 0

    def add(self, plain: Results, guarded: Results) -> None:
        passing = sum(not passes[0] for passes in plain.tests.values())
        self.passing += passing
        self.others += len(plain.tests) - passing
        for difference in differences(plain, guarded):
            (self.excused if difference.reason else self.unexplained).append(difference)
        self.tiers.update(guarded.tiers)
        self.reasons.update(guarded.reasons)
        self.warnings.update(guarded.warnings)
        self.recipe_uses += guarded.recipe_uses

    def share(self, *tiers: str) -> float:
        return sum(self.tiers[tier] for tier in tiers) / max(self.tiers.total(), 1)
