"""What one process knows of computed output, until its settings or a template change."""

import threading
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

from django.core.signals import setting_changed
from django.utils.autoreload import file_changed

from cacheguard import conf, shortcuts
from cacheguard.computed.blocks import Block
from cacheguard.computed.surroundings import Surroundings
from cacheguard.core.local.sizes import size_of
from cacheguard.databases.process import Process, current

MAX_BLOCKS = 5000


class Store:
    """The output itself is in the local tier, and shares its budget."""

    def __init__(self, process: Process) -> None:
        assert process.runtime is not None
        self.process, self.runtime, self.project = process, process.runtime, process.project
        self.serves = conf.policy().serve
        self.surroundings = Surroundings(process, self.project.computed_ignore)
        self.runs: dict[Hashable, Future[None]] = {}
        self.lock = threading.Lock()
        self._blocks: dict[str, Block] = {}

    def block(self, kind: str, name: str) -> Block:
        label = f"{kind}:{name}" if len(self._blocks) < MAX_BLOCKS else f"{kind}:others"
        known = self._blocks.get(f"{kind}:{name}") or self._blocks.get(label)
        return known or self._blocks.setdefault(label, Block(self.runtime, label))

    def peek(self, key: Hashable) -> Any:
        """Only a hit counts as a use, so output that is never reused displaces nothing."""
        entry = self.runtime.local.entries.get(key)
        return entry and entry.value

    def touch(self, key: Hashable) -> None:
        self.runtime.local.last_known(key)

    def put(self, key: Hashable, value: object, size: int) -> None:
        self.runtime.local.keep_stale(key, value, size + size_of(key), 0)


_store: Store | None = None


def store() -> Store | None:
    """Return None where nothing may be reused."""
    global _store  # noqa: PLW0603
    process, found = current(), _store
    if process.refusal or not shortcuts.COMPUTED.is_on():
        return None
    if found is None or found.process is not process:
        found = _store = Store(process)
    return found if found.serves else None


def _forget(**_: object) -> None:
    """Every key names its store, so all output ends, as it must when `runserver` sees a template change."""
    global _store  # noqa: PLW0603
    _store = None


file_changed.connect(_forget)
setting_changed.connect(_forget)
