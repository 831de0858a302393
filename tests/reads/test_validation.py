"""Validation decides a write, except in a request that may not write."""

import pytest
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.urls import path

from cacheguard import explain
from tests.app.models import Book

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("serving"), pytest.mark.urls(__name__)]


def is_free(request):
    try:
        Book(slug="a").validate_unique()
    except ValidationError:
        return HttpResponse("taken")
    return HttpResponse("free")


urlpatterns = [path("", is_free)]


def test_a_get_validates_from_the_cache_and_sees_a_write(client, django_assert_num_queries):
    assert client.get("/").text == "free"
    with django_assert_num_queries(0):
        assert client.get("/").text == "free"
    Book.objects.create(slug="a")
    assert client.get("/").text == "taken"


def test_a_post_validates_in_the_database(client):
    client.get("/")
    with explain() as reads:
        assert client.post("/").text == "free"
    assert [(read.tier, read.reason) for read in reads] == [("database", "validation")]
