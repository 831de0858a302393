"""The `CACHEGUARD` setting and the managers' arguments, validated."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from typing import Any, Literal

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

Fallback = Literal["last_known"] | type[Exception] | Callable[[Any], Any] | None


@dataclass(frozen=True)
class Rule:
    expected: str
    accepts: Callable[[Any], bool]

    def or_none(self) -> "Rule":
        return Rule(f"{self.expected}, or None", lambda value: value is None or self.accepts(value))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_names(value: object) -> bool:
    return isinstance(value, list | tuple | set) and all(isinstance(name, str) for name in value)


def _is_fallback(value: object) -> bool:
    return (
        issubclass(value, Exception) if isinstance(value, type) else value == "last_known" or callable(value)
    )


def _is_models(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(label, str) and isinstance(options, Mapping | None) for label, options in value.items()
    )


TEN_YEARS = 10 * 365 * 86400
FLAG = Rule("True or False", lambda value: isinstance(value, bool))
SECONDS = Rule("seconds, from 0.001 to ten years", lambda v: _is_number(v) and 0.001 <= v <= TEN_YEARS)
SECONDS_OR_ZERO = Rule("seconds, from 0 to ten years", lambda v: _is_number(v) and 0 <= v <= TEN_YEARS)
COUNT = Rule("a whole number above 0", lambda value: type(value) is int and value > 0)
COPIES = Rule("a whole number from 1 to 16", lambda value: type(value) is int and 1 <= value <= 16)
RATE = Rule("a number above 0", lambda value: _is_number(value) and value > 0)
ALIAS = Rule("an alias from CACHES", lambda value: isinstance(value, str))
ALIASES = Rule("a list of aliases from DATABASES", _is_names)
PATHS = Rule('a list of paths such as "/live/"', lambda v: _is_names(v) and all(p[:1] == "/" for p in v))
NAMES = Rule("a list of dotted names", lambda value: _is_names(value) and all(value))
MODELS = Rule('a dict such as {"shop.*": {}, "shop.Order": None}', _is_models)
FALLBACK = Rule('"last_known", a callable or an exception class', _is_fallback)


def option(default: object, rule: Rule) -> Any:
    return field(default_factory=lambda: default, metadata={"rule": rule})


@dataclass(frozen=True)
class Policy:
    """How one model is cached. docs/policies.md describes each option."""

    serve: bool = option(True, FLAG)
    queries: bool = option(False, FLAG)
    triggers: bool = option(True, FLAG)
    expiry: float = option(24 * 3600, SECONDS)
    expiry_jitter: float = option(4 * 3600, SECONDS_OR_ZERO)
    missing_expiry: float = option(60, SECONDS)
    missing_jitter: float = option(29, SECONDS_OR_ZERO)
    cold_expiry: float | None = option(None, SECONDS.or_none())
    hot_after: int = option(10, COUNT)
    refresh_after: float = option(3600, SECONDS)
    wait: float = option(3, SECONDS_OR_ZERO)
    store_created: bool = option(False, FLAG)
    local: bool = option(True, FLAG)
    local_after: int = option(5, COUNT)
    max_bytes: int = option(1024 * 1024, COUNT)
    max_rows: int = option(1000, COUNT)
    pin_hot: bool = option(False, FLAG)
    pin_refresh: float = option(60, SECONDS)
    copies: int = option(1, COPIES)
    shed: bool = option(False, FLAG)
    max_stale: float = option(0, SECONDS_OR_ZERO)
    fallback: Fallback = option(None, FALLBACK.or_none())


@dataclass(frozen=True)
class Project:
    """The options that hold for a whole process."""

    cache: str = option("default", ALIAS)
    models: Mapping[str, Mapping[str, object] | None] = option({}, MODELS)
    databases: Collection[str] = option((), ALIASES)
    timeout: float = option(0.35, SECONDS)
    local_entries: int = option(20_000, COUNT)
    local_bytes: int = option(64 * 1024 * 1024, COUNT)
    max_rebuilds: int = option(16, COUNT)
    rebuild_rate: float | None = option(None, RATE.or_none())
    max_missing: int = option(10_000, COUNT)
    max_results: int = option(100_000, COUNT)
    redis_bytes: int | None = option(None, COUNT.or_none())
    hot_rate: float = option(5, RATE)
    recipes: bool = option(True, FLAG)
    deterministic: Collection[str] = option((), NAMES)
    computed_timeout: float = option(60, SECONDS)
    computed_exclude: Collection[str] = option((), PATHS)
    computed_ignore: Collection[str] = option((), NAMES)


POLICY_RULES: dict[str, Rule] = {each.name: each.metadata["rule"] for each in fields(Policy)}
PROJECT_RULES: dict[str, Rule] = {each.name: each.metadata["rule"] for each in fields(Project)}
# These weaken freshness, so each model has to ask for them.
MODEL_ONLY = ("max_stale", "fallback")


def _validated(options: Mapping[str, Any], rules: Mapping[str, Rule], where: str) -> dict[str, Any]:
    valid = {}
    for given, value in options.items():
        name = str(given).lower()
        if name not in rules:
            raise ImproperlyConfigured(f"{where}: {_unknown(str(given), rules)}")
        valid[name] = value.total_seconds() if isinstance(value, timedelta) else value
        if not rules[name].accepts(valid[name]):
            raise ImproperlyConfigured(f"{where}: {given} must be {rules[name].expected}, not {value!r}.")
    return valid


def _unknown(given: str, known: Collection[str]) -> str:
    name = given.lower()
    if name in MODEL_ONLY:
        return f"{given} weakens freshness, so it can only be set for one model, on its manager."
    if name in PROJECT_RULES:
        return f"{given} holds for the whole project: set CACHEGUARD[{name.upper()!r}]."
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0].upper() if given.isupper() else close[0]}?" if close else ""
    return f"unknown option {given!r}.{hint}"


def _setting() -> dict[str, Any]:
    options = getattr(settings, "CACHEGUARD", {})
    if not isinstance(options, Mapping):
        raise ImproperlyConfigured(f"CACHEGUARD must be a dict, not {type(options).__name__}.")
    rules = {name: rule for name, rule in POLICY_RULES.items() if name not in MODEL_ONLY}
    return _validated(options, rules | PROJECT_RULES, "CACHEGUARD")


def project() -> Project:
    return Project(**{name: value for name, value in _setting().items() if name in PROJECT_RULES})


def policy(options: Mapping[str, Any] | None = None, where: str = "GuardedManager") -> Policy:
    """The project's policy, overridden by one model's `options`."""
    defaults = {name: value for name, value in _setting().items() if name in POLICY_RULES}
    chosen = defaults | _validated(options or {}, POLICY_RULES, where)
    if defaults.get("serve") is False:  # the kill switch beats every model's own word
        chosen["serve"] = False
    found = Policy(**chosen)
    if found.triggers:
        return found
    # Only a reload shows a write from outside, and a value that nobody reads is not reloaded.
    longest = found.refresh_after + 60
    return replace(
        found, expiry=min(found.expiry, longest), expiry_jitter=min(found.expiry_jitter, longest / 10)
    )
