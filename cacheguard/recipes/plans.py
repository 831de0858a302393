"""Remembers what a recipe's query compiles to, and the plan that it has for each set of values."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from django.db import connections
from django.db.models.sql import Query
from msgspec import Struct

from cacheguard.adapters.context import Context, capture, is_current
from cacheguard.adapters.select import Compiled, Empty, Select
from cacheguard.adapters.selection import Selection
from cacheguard.adapters.where import Values
from cacheguard.core.errors import Bypass
from cacheguard.core.local.sizes import size_of
from cacheguard.memo import Memo
from cacheguard.reads.planner import plan_for
from cacheguard.reads.plans import Plan
from cacheguard.reads.rows import CachedModel
from cacheguard.reasons import Reason
from cacheguard.recipes.contents import can_be_shared, is_resolved_alike_again
from cacheguard.recipes.parameters import Template
from cacheguard.recipes.recipe import Recipe, is_check_due, report_difference
from cacheguard.recipes.state import RECIPE, VALUES, state_of
from cacheguard.shortcuts import RECIPES

# The memory of all plans together, and that of all compiled recipes. Each is estimated by its values or SQL.
MAX_BYTES = 16 * 2**20
_PLAN_BYTES = 1200


class _Compilation(NamedTuple):
    """What a recipe compiles to for every caller, for as long as the context is current."""

    sql: str
    selection: Selection
    context: Context
    # None if Django has to compile the query for each set of values.
    template: Template | None


class _Shape(Struct):
    """One recipe's query, as one kind of compiler sees it."""

    # False once it is known that the same calls may compile differently for another caller.
    is_repeatable: bool
    compilation: _Compilation | None = None
    uses: int = 0


class _Choice(NamedTuple):
    shape: _Shape
    context: Context
    plan: Plan | None
    # Without a plan: what makes the exception to raise.
    refusal: Callable[..., Bypass] = Bypass


_shapes: Memo[_Shape] = Memo(MAX_BYTES)
_choices: Memo[_Choice] = Memo(MAX_BYTES)


def forget_plans() -> None:
    _shapes.clear()
    _choices.clear()


class _RecipeSelect(Select):
    def __init__(
        self, recipe: Recipe, values: Values, alias: str, elide_empty: bool, limit: int | None
    ) -> None:
        super().__init__(recipe.query, alias, elide_empty, limit, values)
        self._recipe = recipe
        key = (recipe, alias, elide_empty, limit, id(self.model._meta.ordering))
        self.shape = _shapes.get(key) or _shapes.put(
            key, _Shape(can_be_shared(self.model._meta.ordering)), 8 * _PLAN_BYTES
        )
        # What the SQL has looked up. A lookup by key is not compiled, and so depends on nothing.
        self.context: Context = ()

    def _built(self) -> Query:
        return self._recipe.build(self._values)

    def compile(self) -> Compiled:
        known = self.shape.compilation
        if known is not None and known.template is not None and is_current(known.context):
            params = known.template.params_for(self._values, connections[self._alias])
            if params is not None:
                self.context = known.context
                return Compiled(known.sql, params, known.selection)
        compiled = super().compile()
        if self.shape.is_repeatable:
            self._remember(compiled)
        return compiled

    def _remember(self, compiled: Compiled) -> None:
        known = self.shape.compilation
        if known is not None and known.sql == compiled.sql and is_current(known.context):
            self.context = known.context
            return
        analysis = self.analyse(compiled.sql, from_slots=False)
        # An ordering is resolved at each compile, so its nodes are seen here for the first time.
        if analysis.getters is None or not (
            all(map(is_resolved_alike_again, analysis.nodes)) and can_be_shared(analysis.orderings)
        ):
            self.shape.is_repeatable = False
            return
        self.context = capture(analysis.getters)
        if known is None or known.template is None:
            template = self._template_for(compiled)
            self.shape.compilation = _Compilation(compiled.sql, compiled.selection, self.context, template)

    def _template_for(self, compiled: Compiled) -> Template | None:
        connection = connections[self._alias]
        with suppress(Bypass):
            sql, params, _ = self._compile(self._recipe.build_template())
            template = Template(params, connection)
            if (sql, template.params_for(self._values, connection)) == (compiled.sql, tuple(compiled.params)):
                return template
        return None


def plan_of(cached: CachedModel, query: Query, elide_empty: bool, limit: int | None) -> Plan:
    """Return the query's plan, by its recipe if it has one, or raise `Bypass`."""
    state = state_of(query)
    if RECIPE not in state or RECIPES.cause:
        return plan_for(cached, Select(query, cached.alias, elide_empty, limit))
    recipe, values = state[RECIPE], state[VALUES]
    key = (recipe, values, cached, limit, id(cached.model._meta.ordering))
    choice = _choices.get(key)
    if (
        choice is None
        or not choice.shape.is_repeatable
        or (choice.context and not is_current(choice.context))
    ):
        choice = _choose(key, cached, _RecipeSelect(recipe, values, cached.alias, elide_empty, limit))
    shape, _, plan, refusal = choice
    if plan is None:
        raise refusal()
    shape.uses += 1
    if is_check_due(shape.uses) and shape.is_repeatable:
        djangos = plan_for(cached, Select(recipe.build(values), cached.alias, elide_empty, limit))
        # Whether a moment counts as "now" is part of the key, and changes as time passes.
        if djangos.key != plan.key and len(djangos.instants) == len(plan.instants):
            shape.is_repeatable, shape.compilation = False, None
            report_difference(cached.model)
            return djangos
    return plan


def _choose(key: Hashable, cached: CachedModel, select: _RecipeSelect) -> _Choice:
    """Choose a plan, and keep it if it holds for every caller. A refusal is right for anyone."""
    try:
        plan = plan_for(cached, select)
    except Empty as empty:
        choice, is_lasting = _Choice(select.shape, (), None, partial(Empty, empty.selection)), True
    except Bypass as bypass:
        choice = _Choice(select.shape, select.context, None, partial(Bypass, bypass.reason, bypass.culprit))
        is_lasting = bypass.reason != Reason.INVALID
    else:
        choice, is_lasting = _Choice(select.shape, select.context, plan), not plan.instants
    if is_lasting and select.shape.is_repeatable:
        _choices.put(key, choice, _PLAN_BYTES + 4 * size_of(key))
    return choice
