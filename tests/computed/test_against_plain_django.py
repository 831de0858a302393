"""Random writes and requests from several visitors. Each page equals that of a site without cacheguard."""

import random
import re
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
from django.contrib.auth.models import Permission, User
from django.core.cache import cache
from django.db import transaction
from django.db.models import F, Sum
from django.http import HttpResponseForbidden
from django.middleware.csrf import _unmask_cipher_token
from django.test import Client
from django.utils import translation

from cacheguard import computed, explain
from cacheguard.databases import process
from tests.app.models import Book, Shelf
from tests.computed.support import member, serve, template

TOKEN = re.compile(r"\b\w{64}\b")
PAGE = """{% load i18n %}
{% computed %}{{ user }} {% translate "Yes" %} {{ request.COOKIES.theme }}{% endcomputed %}
{{ total }} {{ banner }}
{% computed %}{% for book in books %}
  {% computed %}{{ book.title }} {{ book.stock }} {{ book.shelf.name }} {% csrf_token %}{% endcomputed %}
{% endfor %}{% endcomputed %}
{% if request.session.note %}{{ request.session.note }}{% endif %}
"""


@computed
def total_of(shelf):
    return shelf.books.aggregate(total=Sum("stock"))


def view(request, compiled):
    if request.method == "POST":
        request.session["note"] = request.POST["note"]
    if "private" in request.GET and not request.user.has_perm("auth.view_user"):
        return HttpResponseForbidden()
    shelf = Shelf.objects.order_by("pk")[int(request.path.strip("/"))]
    books = shelf.books.filter(active=True).order_by("pk")
    return compiled.render({"total": total_of(shelf), "books": books, "banner": cache.get("banner")}, request)


@contextmanager
def plain_django():
    with mock.patch.object(process.current(), "refusal", "not serving"), explain() as reads:
        yield
    assert {read.tier for read in reads} <= {"database"}


def rolled_back(write):
    with transaction.atomic():
        write()
        for shelf in list(Shelf.objects.all()) * 3:
            total_of(shelf)
        transaction.set_rollback(True)


@pytest.mark.parametrize("seed", [1, 2])
def test_every_response_is_that_of_plain_django(seed, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.middleware.locale.LocaleMiddleware"]
    rng, compiled, tiers = random.Random(seed), template(PAGE), Counter()
    serve(lambda request: view(request, compiled))
    shelves = [Shelf.objects.create(name=name) for name in "ab"]
    books = [Book.objects.create(title=str(number), shelf=shelves[number % 2]) for number in range(4)]
    members, right = [member("ann"), member("bob")], Permission.objects.get(codename="view_user")
    visitors = [*members, Client(), Client(headers={"Accept-Language": "de"})]

    def some_book():
        return Book.objects.filter(pk=rng.choice(books).pk)

    writes = [
        lambda: some_book().update(title=rng.choice("xyz")),
        lambda: some_book().update(stock=F("stock") + 1),
        lambda: some_book().update(active=rng.random() < 0.7, shelf=rng.choice(shelves)),
        lambda: rolled_back(lambda: some_book().update(stock=99)),
        lambda: Shelf.objects.filter(pk=rng.choice(shelves).pk).update(name=rng.choice("cd")),
        lambda: User.objects.filter(pk=members[0].user.pk).update(is_active=rng.random() < 0.7),
        lambda: rng.choice(members).user.user_permissions.set(rng.choice([[], [right]])),
        lambda: cache.set("banner", rng.choice("pq")),
        lambda: rng.choice(visitors).post("/0/", {"note": rng.choice(["", "n"])}),
        lambda: rng.choice(visitors).cookies.load({rng.choice(["theme", "_ga"]): rng.choice("st")}),
        lambda: rng.choice(members).logout(),
        lambda: (client := rng.choice(members)).force_login(client.user),
    ]

    def fetch(client, path):
        response = client.get(path)
        text = response.content.decode()
        assert {_unmask_cipher_token(each) for each in TOKEN.findall(text)} <= {
            getattr(client.cookies.get("csrftoken"), "value", None)
        }
        return response.status_code, TOKEN.sub("token", text), dict(response.headers), set(response.cookies)

    with translation.override("en"):
        for step in range(250):
            if rng.random() < 0.12:
                rng.choice(writes)()
            client, path = rng.choice(visitors), rng.choice(["/0/", "/0/", "/0/", "/1/", "/0/?private"])
            with explain() as reads:
                found = fetch(client, path)
            tiers.update(read.model for read in reads if read.tier == "reused")
            with plain_django():
                assert found == fetch(client, path), step
    assert min(tiers[kind] for kind in ("page", "fragment", "function")) > 20
