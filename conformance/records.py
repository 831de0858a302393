"""What the harness and a process that runs tests tell each other."""

import os
from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct, field

JOB_VARIABLE = "CONFORMANCE_JOB"
# In the first, Django builds each query. The second learns its recipe, and the third reuses that.
PASSES = 3


class Job(Struct):
    suite: str
    path: str
    databases: dict[str, dict[str, Any]]
    # Empty for a run without cacheguard.
    redis_url: str
    sabotage: str
    keyword: str
    results_file: str


def current_job() -> Job:
    return msgspec.json.decode(os.environ[JOB_VARIABLE], type=Job)


class Failure(Struct, frozen=True):
    """An exception that ended a test or a subtest. Skipping is one too."""

    kind: str
    # The innermost statement of the suite's own code: where it is, and its text.
    place: str
    statement: str
    traceback: str

    def is_like(self, other: "Failure") -> bool:
        return (self.kind, self.place) == (other.kind, other.place)


class Results(Struct):
    # For each test, the failures of each of its passes.
    tests: dict[str, list[list[Failure]]] = field(default_factory=dict)
    # How many reads each tier answered.
    tiers: dict[str, int] = field(default_factory=Counter)
    # Why reads went to the database.
    reasons: dict[str, int] = field(default_factory=Counter)
    warnings: dict[str, int] = field(default_factory=Counter)
    recipe_uses: int = 0
