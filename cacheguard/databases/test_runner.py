"""Tells whether a test runner is at work, and whether a test has asked for the cache."""

import sys
from dataclasses import dataclass, field

from cacheguard.schema.types import Connection


@dataclass
class Tests:
    """What is known of a test runner in this process."""

    serving: bool = False
    # Each alias's database when the apps were loaded.
    real_names: dict[str, object] = field(default_factory=dict)

    @property
    def running(self) -> bool:
        utils = sys.modules.get("django.test.utils")
        return hasattr(getattr(utils, "_TestState", None), "saved_data")

    def own(self, connection: Connection) -> bool:
        """Return whether nothing outside the tests can have cached this database."""
        return self.running and connection.settings_dict["NAME"] != self.real_names.get(connection.alias)

    def depth(self, connection: Connection) -> int:
        """Return how many of the open atomic blocks are a TestCase's. Under `serving()` those don't count."""
        if not self.serving:
            return 0
        return sum(block._from_testcase for block in connection.atomic_blocks)  # type: ignore[attr-defined]

    def owns_transaction(self, connection: Connection) -> bool:
        """Return whether all of the open atomic blocks are such, so that the code under test has none."""
        return 0 < self.depth(connection) == len(connection.atomic_blocks)


tests = Tests()
