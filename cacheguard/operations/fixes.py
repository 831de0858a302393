"""Puts the changes that a site can make into words, and into settings to paste."""

from collections.abc import Collection
from typing import Any, NamedTuple

from django.conf import settings

from cacheguard import conf
from cacheguard.computed.checks import PAGES
from cacheguard.profiling.samples import Need, Remedy
from cacheguard.schema.tables import registry

_CACHED_SESSIONS = "django.contrib.sessions.backends.cached_db"
_SENTENCES = {
    Remedy.SERVE: "Turn serving on{for_names}.",
    Remedy.GUARD: "Guard {names}, and run `manage.py migrate`.",
    Remedy.UNGUARD: "Stop guarding {names}, whose hits don't pay for the writes.",
    Remedy.QUERIES: "Turn on `queries` for {names}.",
    Remedy.MAX_ROWS: "Raise `max_rows` for {names} to {amount:,}.",
    Remedy.SESSIONS: "Read sessions from the cache.",
    Remedy.DETERMINISTIC: "Vouch for {names}, if the same rows always give it the same answer.",
    Remedy.DATABASES: "List the database {names}, if it is no replica.",
    Remedy.TRIGGERS: "Install the missing triggers: `manage.py cacheguard triggers --database {names}`.",
    Remedy.SHORTCUT: "No read is served, since {names}. docs/queries.md says which Django and packages work.",
    Remedy.UNCACHED: "Take uncached() out of the query at {names}, unless it needs that.",
    Remedy.NOW: "Use timezone.now() in place of Now() in the query at {names}.",
    Remedy.RAW_SQL: "Use Django's expressions in place of the raw SQL in the query at {names}.",
    Remedy.PAGES: (
        f'Try reusing whole pages: put "{PAGES}" first in MIDDLEWARE. '
        "Only then does it show which headers and cookies they read, so look here again."
    ),
    Remedy.NO_PAGES: "Take the page middleware out: its hits save less than it adds to the other pages.",
    Remedy.UNCOMPUTE: "Stop reusing the {names}, which costs more than its hits save.",
}
# What each sets among a model's options. Raising a limit sets its amount.
_MODEL_OPTIONS = {
    Remedy.SERVE: "serve",
    Remedy.GUARD: "queries",
    Remedy.QUERIES: "queries",
    Remedy.MAX_ROWS: "max_rows",
}


class Fix(NamedTuple):
    action: str
    # To merge into the settings. A model's options and a list replace those that are there.
    settings: dict[str, Any]
    paste: str


def is_open(need: Need) -> bool:
    """Return whether the settings still lack this change. They may have got it since it was measured."""
    remedy, name, project = need.remedy, need.name, conf.project()
    if remedy == Remedy.UNGUARD or (remedy in _MODEL_OPTIONS and name):
        options = _options_of(name)
        if remedy == Remedy.UNGUARD or options is None:
            return (options is None) == (remedy != Remedy.UNGUARD)
        return remedy != Remedy.GUARD and getattr(conf.policy(options), _MODEL_OPTIONS[remedy]) < (
            need.amount or 1
        )
    return not {
        Remedy.SERVE: conf.policy().serve,
        Remedy.SESSIONS: settings.SESSION_ENGINE == _CACHED_SESSIONS,
        Remedy.DETERMINISTIC: name in project.deterministic,
        Remedy.DATABASES: name in project.databases,
        Remedy.PAGES: PAGES in (settings.MIDDLEWARE or ()),
        Remedy.NO_PAGES: PAGES not in (settings.MIDDLEWARE or ()),
    }.get(remedy)


def _options_of(label: str) -> dict[str, object] | None:
    """Return None for a model that is not guarded."""
    found = (options for model, options in registry().guarded.items() if model._meta.label == label)
    return next(({name.lower(): value for name, value in options.items()} for options in found), None)


def fix_for(needs: Collection[Need]) -> Fix:
    sentences = []
    for remedy, sentence in _SENTENCES.items():
        if own := sorted(need for need in needs if need.remedy == remedy):
            names, amount = ", ".join(dict.fromkeys(need.name for need in own)), max(n.amount for n in own)
            sentences.append(sentence.format(names=names, for_names=names and f" for {names}", amount=amount))
    changed = _settings_for(needs)
    pastes = [f"{name} = {value!r}".replace("'", '"') for name, value in changed.items()]
    return Fix(" ".join(sentences), changed, "; ".join(pastes))


def _settings_for(needs: Collection[Need]) -> dict[str, Any]:
    ours: dict[str, Any] = {}
    models: dict[str, Any] = {}
    for remedy, name, amount in sorted(needs):
        if remedy == Remedy.SESSIONS:
            # In a cache that processes don't share, a session would outlive its logout.
            return {"SESSION_ENGINE": _CACHED_SESSIONS, "SESSION_CACHE_ALIAS": conf.project().cache}
        if remedy == Remedy.UNGUARD:
            models[name] = None
        elif remedy in _MODEL_OPTIONS and name:
            # A label in MODELS replaces the options of a manager and of a pattern, so it repeats them.
            models.setdefault(name, _options_of(name) or {})[_MODEL_OPTIONS[remedy]] = amount or True
        elif remedy == Remedy.SERVE:
            ours["SERVE"] = True
        elif remedy in (Remedy.DETERMINISTIC, Remedy.DATABASES):
            ours.setdefault(remedy.upper(), list(getattr(conf.project(), remedy))).append(name)
    # Options such as a callable can't be written out. The sentence then has to do.
    if models and all(
        type(v) in (bool, int, float, str) for each in models.values() for v in (each or {}).values()
    ):
        ours["MODELS"] = models
    return {"CACHEGUARD": ours} if ours else {}
