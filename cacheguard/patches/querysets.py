"""Patches to `QuerySet`. They tell the compiler's patch which queryset it works for, and start recipes.

Django's own classes are patched, and none is swapped for one of ours, so that other packages' querysets and
managers stay exactly what they are.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TypeVar

from django.apps import apps
from django.db import router
from django.db.models import Model, sql

from cacheguard.core.errors import Bypass
from cacheguard.databases.test_runner import tests
from cacheguard.patches.compilers import Evaluation, evaluating, getting_or_creating
from cacheguard.patches.patching import Decorator
from cacheguard.reads.fallbacks import StandIns
from cacheguard.reads.routing import policy_of
from cacheguard.recipes.deferred import DeferredQuery, deferred
from cacheguard.recipes.origins import recipe_of
from cacheguard.recipes.recipe import Recipe
from cacheguard.schema.tables import registry
from cacheguard.schema.types import ModelClass
from cacheguard.shortcuts import RECIPES

T = TypeVar("T")

# The recipe that each served model's querysets begin with. It is None for any other model.
blanks: dict[ModelClass | None, Recipe | None] = {}


@Decorator
def initialise(init: Callable[..., None]) -> Callable[..., None]:
    def call(
        queryset: Any,
        /,
        model: ModelClass | None = None,
        query: object = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        if query is None and not RECIPES.cause and sql.Query is DeferredQuery.__base__:
            blank = blanks[model] if model in blanks else _blank_of(model)
            query = blank and deferred(blank.state)
        init(queryset, model, query, *args, **kwargs)

    return call


def _blank_of(model: ModelClass | None) -> Recipe | None:
    is_installed = apps.ready and getattr(getattr(model, "_meta", None), "apps", None) is apps
    if model is None or not is_installed or (tests.running and not tests.serving):
        return None
    blank = None
    with suppress(Bypass):
        blank = Recipe.starting_at(sql.Query(model)) if policy_of(model).serve else None
    return blanks.setdefault(model, blank)


def chain_query(
    method: Callable[..., sql.Query], query: sql.Query, /, *args: Any, **kwargs: Any
) -> sql.Query:
    if args or kwargs or (clone := _deferred_clone(query)) is None:
        return method(query, *args, **kwargs)
    return clone.chain()


def copy_query(method: Callable[..., sql.Query], query: sql.Query, /, memo: dict[int, object]) -> sql.Query:
    """A form copies its fields' querysets in this way."""
    if (clone := _deferred_clone(query)) is None:
        return method(query, memo)
    memo[id(query)] = clone
    return clone


def _deferred_clone(query: sql.Query) -> DeferredQuery | None:
    if type(query) is not sql.Query or RECIPES.cause or sql.Query is not DeferredQuery.__base__:
        return None
    model = query.model
    blank = blanks[model] if model in blanks else _blank_of(model)
    recipe = blank and recipe_of(query)
    return deferred(recipe.state) if recipe else None


def marked(instances: Iterator[Model], evaluation: Evaluation) -> Iterator[Model]:
    """Yield the instances that Django makes, marking those whose rows came from the cache."""
    token = evaluating.set(evaluation)
    try:
        instances = chain(list(islice(instances, 1)), instances)  # this executes the query
    except StandIns as stand_ins:
        instances = iter(stand_ins.instances)
    finally:
        evaluating.reset(token)
    if (served := evaluation.served) is None:
        yield from instances
        return
    for instance, row in zip(instances, served.rows, strict=True):
        served.mark(instance, row)
        yield instance


@Decorator
def evaluate(method: Callable[..., T]) -> Callable[..., T]:
    """Without routers, and unless it reads for a write, there is nothing to tell of a queryset."""

    def call(queryset: Any, /, *args: object, **kwargs: object) -> T:
        if not (router.routers or queryset._for_write or evaluating.get()):
            return method(queryset, *args, **kwargs)
        token = evaluating.set(Evaluation(queryset))
        try:
            return method(queryset, *args, **kwargs)
        finally:
            evaluating.reset(token)

    return call


def get_or_create(method: Callable[..., T], queryset: Any, /, *args: object, **kwargs: object) -> T:
    """Let the cache answer for a row that exists, unless the policy allows an answer that is not fresh."""
    model = queryset.model
    policy = policy_of(model) if model in registry().served else None
    is_served = policy is not None and policy.queries and not (policy.max_stale or policy.fallback)
    token = getting_or_creating.set(model if is_served else None)
    try:
        return method(queryset, *args, **kwargs)
    finally:
        getting_or_creating.reset(token)
