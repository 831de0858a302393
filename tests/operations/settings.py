"""For the processes that these tests start."""

from tests.settings import *  # noqa: F403

CACHEGUARD = {"TIMEOUT": 10}  # so that a loaded machine is not taken for an outage
ROOT_URLCONF = "tests.operations.web"
