"""The dashboard in Chromium, served by two gunicorn workers on PostgreSQL."""

import os
import signal

import psycopg
import pytest
from django.core.management import call_command
from django.db import connection
from playwright.sync_api import expect

from shop.models import Product
from tests.browser import browser_page
from tests.operations.web_server import gunicorn
from tests.test_demo import fetch
from tools.servers import wait_until

pytestmark = pytest.mark.databases("postgresql")


def test_the_dashboard_adds_up_two_workers_and_shows_an_outside_write_and_advice(serving, admin_user):
    call_command("seed", products=30)
    params, slug = connection.get_connection_params(), Product.objects.earliest("pk").slug
    expect.set_options(timeout=30_000)
    with gunicorn("tests.operations.web", "--workers=2", "--preload") as url, browser_page() as page:
        first = int(fetch(f"{url}/items/1"))
        os.kill(first, signal.SIGSTOP)  # so that the other worker answers
        try:
            assert int(fetch(f"{url}/items/1")) != first
        finally:
            os.kill(first, signal.SIGCONT)

        page.goto(f"{url}/admin/cacheguard/dashboard/?minutes=5")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password:").fill("password")
        page.get_by_role("button", name="Log in").click()
        expect(page.locator(".cg-model", has_text="app.Item")).to_contain_text("hits in 2 reads")

        form = page.locator(".cg-any")
        form.get_by_label("Model").select_option("shop.Product")
        form.get_by_label("Primary key").fill("987654")
        form.get_by_role("button", name="Warm").click()
        expect(page.locator(".messagelist .error")).to_contain_text("has no row")
        expect(form.get_by_label("Model")).to_have_value("shop.Product")
        page.mouse.move(0, 0)

        fetch(f"{url}/p/{slug}/")
        with psycopg.connect(**params, autocommit=True) as psql:
            psql.execute("UPDATE shop_product SET price = 1.23 WHERE slug = %s", [slug])
        wait_until(lambda: "$1.23" in fetch(f"{url}/p/{slug}/"), "the new price")
        outside = page.locator(".cg-tiles > div", has_text="Outside writes").locator("dd").first
        expect(outside).not_to_have_text("0")

        page.get_by_role("link", name="Advice").click()
        wait_until(lambda: page.reload() and "auth_user" in page.content(), "the workers' reports")
        page.set_viewport_size({"width": 360, "height": 800})
        page.wait_for_function("document.documentElement.scrollWidth <= 360")
