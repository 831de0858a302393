"""The cache's KEY_FUNCTION, which is the only sign of the current tenant that a hit can see."""

import re
from collections.abc import Mapping
from typing import Any

from django.core.cache.backends.base import get_key_func

from cacheguard.databases.base.metadata import SessionState


class Tenants:
    def __init__(self, params: Mapping[str, Any]) -> None:
        self.exist = bool(params.get("KEY_FUNCTION"))
        self._key_function = get_key_func(params.get("KEY_FUNCTION"))

    def current(self) -> str:
        """Return the tenant's part of a key. The prefix is left out, so that it can't pass for a schema."""
        return str(self._key_function("", "", 0)) if self.exist else ""

    def words(self) -> list[str]:
        """Return the parts of the key that may be a schema's name."""
        return re.findall(r"[\w-]+", self.current())

    def is_named(self, schema: str) -> bool:
        """Whether the key shows that it is this schema's. One that only hashes might be the same for all."""
        return re.search(rf"(?<![\w-]){re.escape(schema)}(?![\w-])", self.current()) is not None

    def is_current(self, schema: str, state: SessionState) -> bool:
        """Whether the key names the schema, and no other schema's new table could hide one of its own."""
        first = re.match(r'\s*(?:"([^"]*)"\s*(?:,|$)|([^",\s]*))', state.search_path)
        name = first and (first[1] or first[2].lower())
        return self.is_named(schema) and schema == (state.role if name == "$user" else name)
