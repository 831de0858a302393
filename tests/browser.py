"""A page in the system's Chromium."""

import shutil
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def browser_page(**options):
    """Not a fixture: Playwright runs an event loop in this thread, and Django refuses queries under one."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])) as browser,
    ):
        yield browser.new_page(**options)
