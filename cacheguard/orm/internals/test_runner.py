"""Tells whether a test runner is at work, and whether a test has asked for the cache."""

import sys
from dataclasses import dataclass, field
from typing import Any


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

    def own(self, connection: Any) -> bool:
        """Whether nothing outside the tests can have cached this database."""
        return self.running and connection.settings_dict["NAME"] != self.real_names.get(connection.alias)


tests = Tests()
