"""Private names of Django's whose loss would raise no error, and that no other test would miss."""

import pytest
from django.db import models
from django.db.backends.postgresql.features import DatabaseFeatures
from django.db.models import deletion
from django.db.models.sql import UpdateQuery

from tests.app.models import Restaurant

pytestmark = pytest.mark.once


def test_an_update_lists_its_columns_and_its_parents_updates():
    query = UpdateQuery(Restaurant)
    query.add_update_values({"name": "new", "stars": 1})
    assert [value[0].column for value in query.values] == ["stars"]
    assert query.related_updates


def test_every_on_delete_that_the_database_carries_out_is_known_by_its_class():
    in_database = [name for name in dir(models) if name.startswith("DB_")]
    assert bool(in_database) == hasattr(DatabaseFeatures, "supports_on_delete_db_cascade")
    assert all(type(getattr(models, name)) is deletion.DatabaseOnDelete for name in in_database)


def test_expressions_show_a_subquery_among_their_sources():
    query = Restaurant.objects.all().query
    for expression in (models.Subquery(query), models.Exists(query)):
        assert [type(each) for each in expression.get_source_expressions()] == [type(query)]
