"""System checks of every alias that uses the backend. They don't touch Redis."""

from collections.abc import Iterator

from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, register
from django.core.checks import Warning as CheckWarning
from django.utils.module_loading import import_string

from cacheguard.backend.cache import GuardedCache
from cacheguard.core.client.options import (
    BadOption,
    Options,
    meant_option,
    normalize,
    unknown_arguments,
    unknown_options,
)


@register(Tags.caches)
def check_caches(**_: object) -> list[CheckMessage]:
    guarded = {alias: params for alias, params in settings.CACHES.items() if _is_guarded(params)}
    return [message for alias, params in guarded.items() for message in _check(alias, params)]


def _is_guarded(params: Options) -> bool:
    try:
        backend = import_string(params.get("BACKEND", ""))
    except ImportError:  # Django reports that itself
        return False
    return isinstance(backend, type) and issubclass(backend, GuardedCache)


def _check(alias: str, params: Options) -> Iterator[CheckMessage]:
    try:
        params = normalize(params)
    except BadOption as error:
        yield Error(f"The cache {alias!r} can't be used. {error}", id="cacheguard.E004")
        return
    mistakes = sorted(unknown_arguments(params))
    for name in unknown_options(params):
        if meant := meant_option(name):
            mistakes.append(f"The option {name!r} is unknown. Did you mean {meant!r}?")
        else:
            yield CheckWarning(
                f"The cache {alias!r} ignores the option {name!r}.",
                hint="If the site reads it, add cacheguard.W020 to SILENCED_SYSTEM_CHECKS.",
                id="cacheguard.W020",
            )
    for description in mistakes:
        yield Error(
            f"The cache {alias!r} would ignore an option. {description}",
            hint="Remove it. If a class of your own reads it, add cacheguard.E020 to SILENCED_SYSTEM_CHECKS.",
            id="cacheguard.E020",
        )
