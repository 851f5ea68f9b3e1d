"""The dashboard in a real Chromium."""

import os
import shutil

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from tests.support import needs
from tests.support.server import HI, wait_for

MARKUP = "<img src=x onerror=\"document.title='owned'\"><b>bold</b>"
ENDLESS = {"tokens": ["word "], "repeat": 3000, "delay_s": 0.05}

expect.set_options(timeout=60_000)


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

    def open_page(server, name, **options):
        contexts.append(
            context := browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        )
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        assert "default-src 'none'" in page.goto(f"{server.url}/#{name}").headers["content-security-policy"]
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


def test_models_load_and_unload_by_keyboard(serve, visit):
    server = serve()
    server.add_scripted("slow", {"load_delay_s": 4}, nbatch=4)
    page = visit(server, "models")
    expect(page.locator("#models")).to_contain_text("nbatch")
    page.get_by_role("button", name="Load slow", exact=True).focus()
    page.keyboard.press("Enter")
    expect(page.locator("#models progress")).to_be_visible()
    expect(page.locator("#models")).to_contain_text("a script needs no device")
    # The focus has outlived every refresh.
    page.keyboard.press("Enter")
    expect(page.locator("#models")).to_contain_text("not loaded")
    assert server.workers() == []


def test_chat_shows_markup_as_text_with_a_receipt_and_stops(serve, visit):
    server = serve()
    server.add_scripted("endless", ENDLESS)
    server.add_scripted("markup", {"tokens": [MARKUP]})
    page = visit(server, "chat")
    page.get_by_label("Model", exact=True).select_option("markup")
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".answer .said")).to_have_text(MARKUP)
    expect(page.locator(".answer")).to_contain_text("5 prompt tokens, 0 cached")
    assert page.locator("#turns img, #turns b").count() == 0

    page.get_by_label("Model", exact=True).select_option("endless")
    page.get_by_label("Message").fill("Go on")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer").last).to_contain_text("word word")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".answer").last).to_contain_text("Stopped")
    wait_for(lambda: server.get("/admin/requests") == [])


def test_a_request_is_cancelled_from_the_page_and_gets_a_bar(serve, visit):
    server = serve()
    server.add_scripted("endless", ENDLESS)
    page = visit(server, "requests")
    body = {"model": "endless", "messages": HI, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as stream:
        page.get_by_role("button", name="Cancel").click()
        assert b"request_cancelled" in stream.read()
    expect(page.locator("#live")).to_contain_text("No request is in flight")
    assert page.locator("#recent .bar .load").bounding_box()["width"] > 0


def test_a_bug_report_is_copied_without_the_prompt(serve, visit):
    server = serve()
    server.add_scripted("doomed", {"exit_after": 1, "signal": "SIGSEGV"})
    server.chat("doomed", [{"role": "user", "content": "my private words"}])
    (report,) = server.get("/admin/crashes")
    page = visit(server, "crashes")
    expect(page.locator("#crashes")).to_contain_text(report["remedy"])
    expect(page.locator("#crashes")).not_to_contain_text("Invalid Date")
    page.get_by_role("button", name="Copy bug report").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert "SIGSEGV" in copied
    assert report["cause"] in copied
    assert "private words" not in copied


def test_gallery_search_and_install(serve, visit, tmp_path):
    entries = [
        {"name": "tiny-script", "description": MARKUP, "overrides": {"backend": "scripted"}},
        {"name": "tiny-vllm", "overrides": {"backend": "vllm", "parameters": {"model": "x"}}},
    ]
    (tmp_path / "index.yaml").write_text(yaml.safe_dump(entries))
    server = serve(GALLERIES=f'[{{"name": "local", "url": "file://{tmp_path}/index.yaml"}}]')
    expect(visit(server, "models").get_by_text("No models yet")).to_contain_text(str(server.models))
    page = visit(server, "gallery")
    page.get_by_role("searchbox").fill("tiny-")
    expect(page.locator("#entries article", has_text="tiny-vllm")).to_contain_text("does not run here")
    card = page.locator("#entries article", has_text="tiny-script")
    expect(card).to_contain_text(MARKUP)
    card.get_by_role("button", name="Install").click()
    expect(card).to_contain_text("installed")
    assert (server.models / "tiny-script.yaml").exists()


def test_the_key_is_asked_for_and_every_page_fits_a_phone_in_the_dark(serve, visit):
    server = serve(API_KEY="sesame")
    server.add_scripted("a-model-with-a-long-name-" * 3)
    page = visit(server, "models", viewport={"width": 360, "height": 700}, color_scheme="dark")
    for key, reason in (("wrong", "needs a key"), ("sesame", "refused")):
        expect(page.get_by_role("dialog")).to_contain_text(reason)
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#models")).to_contain_text("a-model-with-a-long-name")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 22, 21)")
    for name in ("Models", "Requests", "Crashes", "Gallery", "Chat"):
        page.get_by_role("link", name=name).click()
        expect(page.get_by_role("region", name=name)).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
