"""Projects set up otherwise than the tests' own, each in a process of its own."""

import io
import re
import sys
from html import unescape

import pytest
from asgiref.sync import async_to_sync
from django.test import AsyncClient, Client

from tests.app.models import Item

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("serving")]

WITH_TOOLBAR = """
from debug_toolbar.settings import PANELS_DEFAULTS

DEBUG, INTERNAL_IPS = True, ["127.0.0.1"]
CACHEGUARD["LOCAL"] = False
INSTALLED_APPS += ["debug_toolbar"]
MIDDLEWARE += ["debug_toolbar.middleware.DebugToolbarMiddleware"]
DEBUG_TOOLBAR_PANELS = [*PANELS_DEFAULTS, "cacheguard.operations.toolbar.CacheguardPanel"]
"""
URLS = """
from debug_toolbar.toolbar import debug_toolbar_urls
from django.contrib import admin
from django.http import HttpResponse
from django.urls import path
from cacheguard.operations.dashboard.views import install
from tests.app.models import Item

def page(request):
    Item.objects.get(pk=1), Item.objects.get(pk=1), list(Item.objects.all())
    list(Item.objects.filter(slug="<script>"))
    return HttpResponse("<html><body></body></html>")

own = admin.AdminSite("own")
install(own)
urlpatterns = [path("", page), path("own/", own.urls), *debug_toolbar_urls()]
"""


@pytest.fixture
def project(tmp_path, spawn):
    def start(changes, urls="urlpatterns = []"):
        text = f"from tests.operations.settings import *\nROOT_URLCONF = 'their_urls'\n{changes}"
        (tmp_path / "their_settings.py").write_text(text)
        (tmp_path / "their_urls.py").write_text(urls)
        return spawn(DJANGO_SETTINGS_MODULE="their_settings", PYTHONPATH=str(tmp_path))

    return start


def open_panel(asynchronous):
    page = async_to_sync(AsyncClient().get)("/") if asynchronous else Client().get("/")
    asked = {"request_id": re.search(r'data-request-id="(\w+)"', page.text)[1], "panel_id": "CacheguardPanel"}
    return page.text, Client().get("/__debug__/render_panel/", asked).json()["content"]


def open_own_dashboard():
    from django.contrib.auth.models import User

    client = Client()
    client.force_login(User.objects.create(username="root", is_staff=True, is_superuser=True))
    return client.get("/own/cacheguard/dashboard/").text


def test_the_toolbar_lists_each_read_and_another_admin_site_can_have_the_dashboard(project):
    Item.objects.create(pk=1)
    child = project(WITH_TOOLBAR, URLS)
    for asynchronous in (False, True):
        Item.objects.invalidate()
        page, panel = child.call(open_panel, asynchronous)
        assert "1 of 4 reads from the cache" in page
        assert "<script>" not in panel
        rows = re.findall(r"<code>(.*?)</code></td><td>(.*?)</td><td>(.*?)</td>", unescape(panel))
        assert rows == [
            ("pk=1", "database", "miss"),
            ("pk=1", "redis", ""),
            ("query", "database", "not a key lookup"),
            (rows[3][0], "database", "miss"),
        ]
        assert re.fullmatch(r"slug=#\w{8}", rows[3][0])
    assert 'data-url="/own/cacheguard/dashboard/live/' in child.call(open_own_dashboard)


def run_commands():
    from django.core.management import call_command

    for arguments in [["warm", "item"], ["status"], ["verify"]]:
        call_command("cacheguard", *arguments, skip_checks=False)
    return {"django.contrib.admin", "prometheus_client", "debug_toolbar"} & sys.modules.keys()


def read_twice():
    for _ in range(2):
        Item.objects.uncached().count()


def test_a_process_that_ends_at_once_has_its_queries_counted(project, cacheguard):
    site = project("")
    site.call(read_twice)
    site.exit()
    assert cacheguard("advise", "--json").json["database_queries"] == 2


def test_the_command_needs_neither_the_admin_nor_an_extra(project):
    Item.objects.create(pk=1)
    child = project("INSTALLED_APPS, MIDDLEWARE, TEMPLATES = ['cacheguard', 'tests.app'], [], []")
    assert child.call(run_commands) == set()


def check():
    from django.core import checks

    return {each.msg for each in checks.run_checks() if each.id == "cacheguard.E010"}


def test_a_vouched_path_has_to_be_a_class(project):
    paths = ["django.db.models.Func", "django.db.models.Funk", "os.getpid", "nodots"]
    assert project(f'CACHEGUARD["DETERMINISTIC"] = {paths}').call(check) == {
        f"CACHEGUARD['DETERMINISTIC'] names {path!r}, which is not a class that can be imported."
        for path in paths[1:]
    }


def look_at_health():
    from django.contrib.auth.models import User
    from django.core.management import CommandError, call_command

    client = Client()
    client.force_login(User.objects.create(username="root", is_staff=True, is_superuser=True))
    with pytest.raises(CommandError) as failure:
        call_command("cacheguard", "status", stdout=(printed := io.StringIO()))
    return failure.value.returncode, printed.getvalue(), client.get("/admin/cacheguard/dashboard/").text


def test_tables_without_their_triggers_are_named_with_what_to_run(project):
    child = project('CACHEGUARD["MODELS"] = {"auth.*": {}}\nROOT_URLCONF = "shop.urls"')  # never migrated so
    status, printed, page = child.call(look_at_health)
    assert status == 1
    assert re.search(
        r"auth\.Group, auth\.\w+ and \d more +Its table lacks working triggers\. Run `manage.py cacheguard",
        printed,
    )
    assert "lacks working triggers. Run `manage.py cacheguard triggers` with" in page
