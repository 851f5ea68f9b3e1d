import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import needs

expect.set_options(timeout=60_000)


# Playwright keeps an event loop running, which must not outlive the file.
@pytest.fixture(scope="module")
def browser():
    needs.BROWSER.claim()
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test on a script error, a policy breach or a request to elsewhere."""
    contexts, faults = [], []

    def open_page(server, name, key=None, **options):
        contexts.append(
            context := browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        )
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        own = (server.url, f"blob:{server.url}", "data:")
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        if key:
            page.goto(f"{server.url}/healthz")
            page.evaluate("key => sessionStorage.setItem('llamayard-key', key)", key)
        assert "default-src 'none'" in page.goto(f"{server.url}/#{name}").headers["content-security-policy"]
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
