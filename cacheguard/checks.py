"""System checks. They touch neither Redis nor a database."""

from collections.abc import Iterator
from contextlib import suppress

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning, register  # noqa: A004
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from cacheguard import conf
from cacheguard.databases import process, test_runner
from cacheguard.schema.tables import registry
from cacheguard.schema.types import ModelClass


@register(Tags.caches, Tags.models)
def check(**_: object) -> list[CheckMessage]:
    try:
        project = conf.project()
    except ImproperlyConfigured as error:
        return [Error(str(error), id="cacheguard.E001")]
    return [*_check_cache(project), *_check_names(project), *_check_vouched(project), *_check_models()]


def _check_cache(project: conf.Project) -> Iterator[CheckMessage]:
    params = settings.CACHES.get(project.cache)
    if params is None:
        # Not quoted: it may be a URL with a password.
        yield Error(
            f"CACHEGUARD['CACHE'] must be an alias from CACHES: one of {list(settings.CACHES)}.",
            id="cacheguard.E002",
        )
    elif not process.is_guarded_backend(params.get("BACKEND")) and not test_runner.tests.running:
        # Only a warning, since test settings often swap the backend. Projects silence it under this id.
        yield Warning(
            f"The cache {project.cache!r} uses {params.get('BACKEND')!r}, so no model is cached.",
            hint=f"Set its BACKEND to {process.BACKEND!r}, or name another cache in CACHEGUARD['CACHE'].",
            id="cacheguard.E003",
        )


def _check_names(project: conf.Project) -> Iterator[CheckMessage]:
    for alias in project.databases:
        if alias not in settings.DATABASES:
            yield Error(
                f"CACHEGUARD['DATABASES'] names {alias!r}, which is not in DATABASES.", id="cacheguard.E005"
            )
    for label in project.models:
        if not any(_matches(label.lower(), model) for model in apps.get_models()):
            yield Error(
                f"CACHEGUARD['MODELS'] names {label!r}, which matches no installed model.",
                hint='Write it as "app_label.ModelName", "app_label.*" or "*".',
                id="cacheguard.E006",
            )


def _check_vouched(project: conf.Project) -> Iterator[CheckMessage]:
    for path in project.deterministic:
        with suppress(ImportError):
            if isinstance(import_string(path), type):
                continue
        yield Error(
            f"CACHEGUARD['DETERMINISTIC'] names {path!r}, which is not a class that can be imported.",
            id="cacheguard.E010",
        )


def _matches(label: str, model: ModelClass) -> bool:
    return label in ("*", f"{model._meta.app_label}.*".lower(), model._meta.label.lower())


def _check_models() -> Iterator[CheckMessage]:
    for model, options in registry().guarded.items():
        try:
            conf.policy(options, "Its policy")
        except ImproperlyConfigured as error:
            yield Error(str(error), obj=model, id="cacheguard.E007")
        if cause := registry().refusals.get(model):
            yield Warning(f"It is not cached: {cause}.", obj=model, id="cacheguard.W001")
