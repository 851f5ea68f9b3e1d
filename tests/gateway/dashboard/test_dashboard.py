"""The views that manage the server, in a real Chromium. They share one server."""

import json
import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.file_host import FileHost
from tests.support.ollama_store import OllamaStore
from tests.support.server import HI, Server, wait_for
from tests.support.tiny_models import write_tiny_model

KEY = "the-admin-key"
MARKUP = "<img src=x onerror=\"document.title='owned'\"><b>bold</b>"
ENDLESS = {"tokens": ["word "], "repeat": 3000, "delay_s": 0.05}
PHONE = {"width": 375, "height": 667}
DATA = bytes(1024**2)


@pytest.fixture(scope="module")
def host():
    with closing(FileHost()) as host:
        yield host


@pytest.fixture(scope="module")
def server(tmp_path_factory, host):
    folder = tmp_path_factory.mktemp("dashboard")
    scripted = {"overrides": {"backend": "scripted"}}
    entries = [
        {"name": "shop-big", "description": MARKUP, "files": [host.listed("big.bin", DATA)], **scripted},
        {"name": "shop-held", "files": [host.listed("held.bin", DATA)], **scripted},
        {"name": "shop-notes", "files": [host.listed("notes.txt", b"notes")]},
        {
            "name": "shop-vllm",
            "description": {"a": 1},
            "overrides": {"backend": "vllm", "parameters": {"model": "x"}},
        },
    ]
    galleries = {"shop": host.put("/index.yaml", entries), "down": f"{host.url}/absent.yaml"}
    weights = write_tiny_model(folder / "tiny.gguf")
    (store := OllamaStore(folder / "ollama")).put("found", model=weights.read_bytes())
    server = Server(
        folder,
        ADMIN_KEY=KEY,
        GALLERIES=json.dumps([{"name": name, "url": url} for name, url in galleries.items()]),
        OLLAMA_MODELS=store.root,
    )
    server.add_model("tiny", weights, context_size=512, kv_pool=1024)
    server.start().http.headers["authorization"] = f"Bearer {KEY}"
    yield server
    server.stop()


@pytest.fixture
def view(server, visit):
    return lambda name, **options: visit(server, name, KEY, **options)


def card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def row(page, table, text):
    return page.get_by_role("table", name=table, exact=True).get_by_role("row").filter(has_text=text)


def jobs_of(server, source):
    return [job for job in server.get("/models/jobs").values() if job["source"] == source]


def test_a_model_loads_is_mended_and_outlives_its_config(server, view):
    path = server.add_scripted("slow", {"load_delay_s": 3}, nbatch=4)
    page = view("models")
    model = card(page, "slow")
    expect(model).to_contain_text("nbatch")
    button(page, "Load slow").press("Enter")
    expect(model.get_by_role("progressbar")).to_be_visible()
    expect(model).to_contain_text("a script needs no device")

    server.add_scripted("slow", {"load_delay_s": 3})
    expect(model).to_contain_text("config changed")
    expect(model).not_to_contain_text("nbatch")
    assert server.workers("slow")[0]["warnings"] == server.get("/admin/models/slow")["warnings"] == []

    path.write_text("name: slow\nbackend: [")
    expect(model).to_contain_text("config broken")
    path.unlink()
    expect(model).to_contain_text("config removed")
    assert "slow: its config has been removed" in server.cli("ps").stdout
    # The focus has outlived every refresh.
    page.keyboard.press("Enter")
    expect(model).to_have_count(0)
    assert server.workers("slow") == []


def test_a_failed_load_is_reported_in_its_card(server, view):
    server.add_scripted("wont-load", {"exit_at_load": True})
    page = view("models", viewport=PHONE)
    button(page, "Load wont-load").press("Enter")
    expect(card(page, "wont-load").get_by_role("alert")).to_be_in_viewport()


def test_cancelled_requests_show_only_the_phases_that_ran(server, view):
    server.add_scripted("endless", ENDLESS, parallel=1)
    page = view("requests")

    def stream(request_id):
        body = {"model": "endless", "messages": HI, "stream": True}
        return server.http.stream(
            "POST", "/v1/chat/completions", json=body, headers={"x-request-id": request_id}
        )

    with stream("running") as running:
        waiting = {"x-request-id": "waiting", "authorization": f"Bearer {KEY}"}
        page.evaluate(
            "request => void fetch('v1/chat/completions', request)",
            {"method": "POST", "headers": waiting, "body": json.dumps({"model": "endless", "messages": HI})},
        )
        expect(row(page, "In flight", "waiting")).to_contain_text("queued")
        button(page, "Cancel waiting").press("Enter")
        expect(row(page, "Recent", "waiting")).to_contain_text(re.compile(r"request cancelled.*queue \d"))
        button(page, "Cancel running").press("Enter")
        assert b"request_cancelled" in running.read()
    expect(page.get_by_text("No request is in flight")).to_be_visible()
    expect(row(page, "Recent", "waiting")).not_to_contain_text(re.compile("load|prefill|decode"))
    expect(row(page, "Recent", "running")).to_contain_text(re.compile(r"load \d.*decode [1-9]"))
    expect(row(page, "Recent", "running").get_by_role("time")).to_have_text(re.compile(r"\d:\d\d:\d\d"))
    assert server.get("/admin/history")["overall"]["queued"] >= 1


def test_a_crash_has_no_decode_time_and_its_report_no_prompt(server, view):
    server.add_scripted("doomed", {"exit_on": "private", "signal": "SIGSEGV"})
    server.chat("doomed", [{"role": "user", "content": "my private words"}])
    report = server.get("/admin/crashes")[0]
    page = view("requests")
    expect(row(page, "Recent", "doomed")).to_contain_text("worker crashed")
    expect(row(page, "Recent", "doomed")).not_to_contain_text("decode")
    page.get_by_role("link", name="Crashes").press("Enter")
    expect(card(page, "doomed")).to_contain_text(report["remedy"])
    expect(card(page, "doomed")).not_to_contain_text("Invalid Date")
    card(page, "doomed").get_by_role("button", name="Copy bug report").press("Enter")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert "SIGSEGV" in copied
    assert report["cause"] in copied
    assert "private words" not in copied


def complete(server, prompt):
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 200, "ignore_eos": True}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()["llamayard"]


def test_a_cache_miss_says_where_and_why(server, view):
    complete(server, [40, 41, 42, *range(50, 80)])
    receipt = complete(server, [40, 41, 42, *range(90, 120)])
    request = row(view("requests"), "Recent", receipt["request_id"])
    request.get_by_text("Diverged at token 3").press("Enter")
    expect(request.get_by_text(receipt["cache"]["reason"])).to_be_visible()


def test_the_overview_has_measured_memory_and_history(server, view):
    for _ in range(3):
        complete(server, list(range(130, 170)))
    page = view("")
    overall = server.get("/admin/history")["overall"]
    assert overall["tokens_per_s"] > 0 < overall["cached_share"]
    expect(card(page, "Cache hits")).to_contain_text(f"{int(overall['cached_share'] * 100 + 0.5)}%")
    for name in ("Tokens a second", "Time to first token", "Cache hits", "Queue length"):
        expect(page.get_by_role("img", name=f"{name} over time: at most")).to_be_visible()
    (ram,) = server.get("/admin/devices")
    held = {each["model"]: each["memory_bytes"] for each in ram["models"]}
    assert held["tiny"] == pytest.approx(server.workers("tiny")[0]["memory_bytes"], rel=0.2)
    expect(card(page, "RAM").get_by_role("img", name=re.compile(r"tiny [\d.]+ MiB.*free"))).to_be_visible()
    expect(row(page, "Loaded models", "tiny")).to_contain_text("ready")

    with page.expect_request("**/admin/history?since=15m"):
        page.get_by_role("radio", name="1 hour").press("ArrowLeft")
    page.get_by_text("as a table").press("Enter")
    expect(row(page, "Activity", "%").first).to_be_visible()
    assert server.http.get("/admin/history?since=soon").status_code == 400


def test_a_model_has_settings_a_fit_and_examples(server, view):
    server.http.post("/admin/models/tiny/load").raise_for_status()
    page = view("models")
    page.get_by_role("link", name="tiny", exact=True).press("Enter")
    expect(row(page, "Settings", "context_size")).to_contain_text(re.compile(r"512.*tiny\.yaml, line \d"))
    expect(row(page, "Settings", "threads")).to_contain_text("THREADS")
    expect(row(page, "Placement", "CPU")).to_be_visible()
    expect(page.get_by_text("Nothing was given up")).to_be_visible()

    page.get_by_role("radio", name="curl").press("ArrowRight")
    button(page, "Copy Python code").press("Enter")
    copied = wait_for(lambda: page.evaluate("navigator.clipboard.readText()"))
    assert f'base_url="{server.url}/v1"' in copied
    assert KEY not in page.content()
    page.get_by_role("radio", name="Python").press("ArrowRight")
    expect(card(page, "Connect")).to_contain_text("Claude Code needs a context of 32768 tokens")


def test_what_a_small_gpu_cost_is_shown(serve, cards, visit, tmp_path):
    cards.add(8 << 30, taken=(8 << 30) - 1)
    server = serve(**cards.env)
    server.add_model("tiny", write_tiny_model(tmp_path / "tiny.gguf"))
    server.http.post("/admin/models/tiny/load").raise_for_status()
    given = next(each for each in server.workers()[0]["given_up"] if each["key"] == "gpu_layers")
    page = visit(server, "models/tiny")
    expect(row(page, "Given up", "Layers on the GPUs").get_by_role("cell").last).to_have_text(
        str(given["got"])
    )
    page.get_by_role("link", name="Overview").press("Enter")
    expect(card(page, "RPC0")).to_contain_text("8.0 GiB of 8.0 GiB in use")


def test_an_install_survives_a_double_click_a_reload_and_a_lost_network(server, host, view):
    host.faults["/big.bin"] = [("hold", len(DATA) // 2)]
    page = view("gallery")
    entry = card(page, "shop-big")
    expect(entry).to_contain_text(MARKUP)
    expect(card(page, "shop-vllm")).to_contain_text("does not run here")
    expect(card(page, "shop-vllm")).not_to_contain_text("[object")
    button(page, "Install shop-big").dblclick(delay=100)
    expect(entry).to_contain_text("downloading")
    page.keyboard.press("Enter")

    page.reload()
    expect(entry.get_by_role("progressbar", name="downloading")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("alert").filter(has_text="does not answer").first).to_be_visible()
    page.context.set_offline(False)
    page.get_by_role("searchbox").fill("something else")
    expect(page.get_by_role("heading", name="Installs")).to_be_visible()
    expect(entry.get_by_role("progressbar")).to_be_visible()
    page.get_by_role("searchbox").fill("shop-")
    host.release.set()
    expect(entry).to_contain_text("installed")
    assert [job["error"] for job in jobs_of(server, "shop@shop-big")] == [None]

    server.http.post("/models/delete/shop-big").raise_for_status()
    expect(button(page, "Install shop-big")).to_be_visible()
    expect(entry).not_to_contain_text("installed")


def test_an_install_is_cancelled_by_keyboard(server, host, view):
    host.release.clear()
    host.faults["/held.bin"] = [("hold", 1)]
    page = view("gallery")
    button(page, "Install shop-held").press("Enter")
    expect(button(page, "Cancel shop-held")).to_be_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(card(page, "shop-held")).to_contain_text("It was cancelled")


def test_files_that_were_deleted_by_hand_are_not_installed(server):
    def is_installed():
        return server.get("/models/available?search=shop@notes")[0].get("installed")

    server.http.post("/models/apply", json={"id": "shop@shop-notes"}).raise_for_status()
    wait_for(is_installed)
    (server.models / "notes.txt").unlink()
    assert not is_installed()


def test_an_unreachable_gallery_is_named(view):
    page = view("gallery")
    page.get_by_role("searchbox", name="Search the galleries").fill("shop@no such thing")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    page.get_by_role("searchbox").fill("no such thing")
    expect(page.get_by_role("alert").filter(has_text="The gallery 'down' cannot be read")).to_be_visible()
    expect(page.get_by_text("Nothing matches")).to_have_count(0)


def test_a_model_is_imported(server, view):
    page = view("gallery")
    expect(card(page, "found")).to_contain_text("Ollama")
    button(page, "Import found").press("Enter")
    card(page, "found").get_by_role("link", name="found").press("Enter")
    expect(button(page, "Load found")).to_be_visible()


def test_a_key_is_made_used_and_removed(server, view):
    server.add_scripted("quick")
    page = view("keys")
    page.get_by_label("Name", exact=True).fill("not a name")
    page.keyboard.press("Enter")
    expect(page.get_by_role("form", name="Make a key").get_by_role("alert")).to_be_in_viewport()
    page.get_by_label("Name", exact=True).fill("ann")
    for text in ("qui*, tiny", "5000"):
        page.keyboard.press("Tab")
        page.keyboard.type(text)
    page.keyboard.press("Enter")
    secret = card(page, "New key").get_by_role("code").text_content()
    ann = {"authorization": f"Bearer {secret}"}
    body = {"model": "quick", "messages": HI}
    server.http.post("/v1/chat/completions", json=body, headers=ann).raise_for_status()
    expect(row(page, "Keys", "ann")).to_contain_text(re.compile(r"qui\*, tiny.*7 of 5,000"))
    expect(row(page, "Usage", "ann").get_by_role("cell")).to_have_text(["ann", "quick", "1", "5", "0", "2"])
    button(page, "Done").press("Enter")
    assert secret not in page.content()

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Remove ann").press("Enter")
    expect(page.get_by_text("There are no named keys")).to_be_visible()
    assert server.http.get("/me", headers=ann).status_code == 401


def test_no_view_overflows_a_phone(server, view):
    server.add_scripted(name := "long" * 30, nbatch=4)
    server.chat(name).raise_for_status()
    page = view("", viewport=PHONE)
    for address in ("overview", "models", f"models/{name}", "requests", "keys"):
        page.goto(f"{server.url}/#{address}")
        expect(page.get_by_role("region").get_by_text(name).filter(visible=True).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], address
    server.add_scripted(name := "dies" * 30, {"exit_on": "Hi"})
    server.chat(name)
    for address, text in (("crashes", name), ("gallery", "cannot be read"), ("account", name)):
        page.goto(f"{server.url}/#{address}")
        expect(page.get_by_role("region").get_by_text(text).filter(visible=True).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], address


def test_an_empty_folder_is_named(serve, visit):
    server = serve()
    expect(visit(server, "models").get_by_text("No models yet")).to_contain_text(str(server.models))
