"""The views that manage the server, in a real Chromium."""

import yaml
from playwright.sync_api import expect

from tests.support.server import HI

MARKUP = "<img src=x onerror=\"document.title='owned'\"><b>bold</b>"
ENDLESS = {"tokens": ["word "], "repeat": 3000, "delay_s": 0.05}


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
