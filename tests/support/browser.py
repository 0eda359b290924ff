"""Headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def open_page(browser, url, **options):
    """Opens a URL. Returns the page, and a list that collects its console messages and errors."""
    page, problems = browser.new_page(**options), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.goto(url)
    return page, problems
