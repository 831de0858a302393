"""The attributes of a query that has not been built. See deferred.py."""

from collections.abc import Callable
from typing import Any

from django.db.models.expressions import BaseExpression
from django.db.models.sql import Query

# Its recipe's attributes, with the recipe itself and the values of its parameters under these two names.
State = dict[str, Any]
RECIPE, VALUES = "_cacheguard_recipe", "_cacheguard_values"

# `vars(query)` and `query.__class__` would build a deferred query. These go past that.
state_of: Callable[[Query], State] = vars(BaseExpression)["__dict__"].__get__
set_state: Callable[[Query, State], None] = vars(BaseExpression)["__dict__"].__set__
set_class: Callable[[Query, type], None] = vars(object)["__class__"].__set__


def own_attributes(query: Query) -> State:
    """Return the attributes of the caller's own query, which Django may have put inside an aggregate's."""
    state = state_of(query)
    return state_of(state["inner_query"]) if "inner_query" in state else state
