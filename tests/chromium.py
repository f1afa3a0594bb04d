"""A Chromium page for the tests that are marked `browser`."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

TIMEOUT_MILLISECONDS = 300_000  # a kernel that imports torch on a busy machine takes minutes


@contextmanager
def open_page(width, height):
    """Yield a page with a viewport of `width` × `height` CSS pixels."""
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        yield page
