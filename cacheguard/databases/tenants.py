"""The cache's KEY_FUNCTION, which is the only sign of the current tenant that a hit can see."""

import re
from collections.abc import Mapping
from typing import Any

from django.core.cache.backends.base import get_key_func


class Tenants:
    def __init__(self, params: Mapping[str, Any]) -> None:
        self.exist = bool(params.get("KEY_FUNCTION"))
        self._key_function = get_key_func(params.get("KEY_FUNCTION"))

    def current(self) -> str:
        """Return the tenant's part of a key. The prefix is left out, so that it can't pass for a schema."""
        return str(self._key_function("", "", 0)) if self.exist else ""

    def is_named(self, schema: str) -> bool:
        """Whether the key shows that it is this schema's. One that only hashes might be the same for all."""
        return re.search(rf"(?<![\w-]){re.escape(schema)}(?![\w-])", self.current()) is not None
