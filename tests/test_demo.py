"""The demo as a user meets it: its own process, its own Redis, and a real browser."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect

from tests.browser import browser_page
from tests.helpers import PATIENT
from tests.processes import ROOT
from tools import demo_state
from tools.servers import wait_until

pytestmark = pytest.mark.once


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs Python in a copy of the project, away from the developer's demo and local settings."""
    for package in ("cacheguard", "shop", "tools"):
        shutil.copytree(ROOT / package, tmp_path / package)
    shutil.copy(ROOT / "manage.py", tmp_path)
    (tmp_path / "settings_local.py").write_text(f"CACHEGUARD = {PATIENT}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")
    monkeypatch.setattr(demo_state, "FOLDER", tmp_path / ".demo")
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=100, check=False
    )


@pytest.fixture
def demo(python):
    expect.set_options(timeout=30_000)
    command = [sys.executable, "-m", "tools.demo", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            password = next(line.split()[1] for line in process.stdout if "Password" in line)
            state = demo_state.running()
            yield SimpleNamespace(process=process, password=password, state=state, url=state.url)
        finally:
            process.terminate()


def fetch(url):
    with urlopen(url, timeout=30) as response:
        return response.read().decode()


def test_an_admin_edit_and_a_purchase_in_a_browser(demo):
    with browser_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(demo.url)
        expect(page.locator("h1")).to_contain_text("10,000")
        page.locator(".card").first.click()
        page.wait_for_url("**/p/*/")
        product_url = page.url
        summary = page.locator(".reads summary")
        wait_until(lambda: page.reload() and "0 SQL queries" in summary.inner_text(), "a page from the cache")

        page.get_by_role("link", name="change its price").click()
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password:").fill(demo.password)
        page.get_by_role("button", name="Log in").click()
        page.get_by_label("Name").fill("A" * 100)
        page.get_by_label("Price").fill("12.34")
        page.get_by_label("Stock").fill("1")
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.get_by_text("was changed successfully")).to_be_visible()

        page.goto(product_url)
        expect(page.locator(".price")).to_have_text("$12.34")
        page.get_by_role("button", name="Buy one").click()
        expect(page.get_by_text("Thank you")).to_be_visible()
        page.go_back()
        expect(page.get_by_role("button", name="Sold out")).to_be_disabled()

        page.set_viewport_size({"width": 360, "height": 800})
        for url in (product_url, demo.url):
            page.goto(url)
            name = page.get_by_text("A" * 100)
            assert name.evaluate("name => name.scrollWidth <= name.clientWidth")
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert [url for url in requests if not url.startswith(demo.url)] == []


def test_the_demo_is_shared_outlives_its_redis_and_stops_everything(capfd, python, request):
    demo = request.getfixturevalue("demo")  # only now, so that capfd gets its log
    product_url = f"{demo.url}products/1/"
    fetch(product_url)
    edit = python("manage.py", "shell", "-c", "Product.objects.filter(pk=1).update(price=7)")
    assert edit.returncode == 0, edit.stderr
    assert "$7.00" in fetch(product_url)
    assert f"already running at {demo.url}" in python("-m", "tools.demo", "--port=0").stderr

    demo.state.stop_redis()
    wait_until(lambda: demo_state.running().redis_pid is None, "Redis to stop")
    assert "$7.00" in fetch(product_url)
    demo.state.start_redis()
    wait_until(lambda: demo_state.running().redis_pid, "Redis to start")
    wait_until(lambda: re.search(r"\d from (redis|memory)", fetch(product_url)), "a hit")

    redis_pid = demo_state.running().redis_pid
    capfd.readouterr()
    demo.process.terminate()
    assert demo.process.wait(30) == 0
    assert "opened" not in capfd.readouterr().err  # its own exit is no outage
    assert demo_state.running() is None
    with pytest.raises(ProcessLookupError):
        os.kill(redis_pid, 0)


def test_manage_py_finds_the_virtual_environment_that_make_demo_made(python, tmp_path):
    bare = ("-S", "manage.py", "cacheguard", "--help")  # -S hides every installed package
    assert "Run: make demo" in python(*bare).stderr
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    (tmp_path / ".venv/bin/python").chmod(0o700)
    assert "status" in python(*bare).stdout
