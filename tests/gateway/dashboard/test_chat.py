"""The dashboard's chat and its keys, in a real Chromium."""

import base64
import io
import json
import re
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.server import HI, Server, wait_for
from tests.support.tiny_models import write_tiny_model

ADMIN = {"authorization": "Bearer boss"}
MARKUP = "<img src=x onerror=\"document.title='owned'\"><b>bold</b>"
CODE = f"print('{'wide ' * 40}')"
MARKDOWN = f"""1. one
2. two

| fruit | {"wide" * 40} |
|---|---|
| apple | 3 |

```python
{CODE}
```

{MARKUP} ![cat](https://pictures.example/cat.png)

"""
SAMPLE = json.loads((Path(__file__).parents[2] / "compatibility/chats-v1.json").read_text())
PHONE = {"viewport": {"width": 375, "height": 667}, "color_scheme": "dark"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Anyone may chat on it, and the key `boss` manages it. Its first model cannot chat."""
    server = Server(tmp_path_factory.mktemp("chat"), ADMIN_KEY="boss", MAX_LOADED_MODELS=4)
    server.add_model("a-reranker", write_tiny_model(server.folder / "tiny.gguf"), reranking=True)
    server.add_scripted("echo", {"echo": True, "reasoning": "Let me see."})
    server.add_scripted("endless", {"tokens": [MARKDOWN, *["la "] * 190], "delay_s": 0.4})
    yield server.start()
    server.stop()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def replies(page):
    return page.get_by_role("article", name="Reply of")


def saved(page):
    return page.get_by_role("region", name="Saved chats").get_by_role("link")


def say(page, text, model="echo"):
    page.get_by_label("Model", exact=True).select_option(model)
    box(page).fill(text)
    box(page).press("Enter")


def press(control):
    expect(control).to_be_enabled()
    control.press("Enter")


def echoed(page, containing):
    """The job that the worker got for the last reply, by way of the reply's copy button."""
    expect(replies(page).last).to_contain_text(containing)
    press(button(replies(page).last, "Copy reply"))
    return json.loads(page.evaluate("navigator.clipboard.readText()"))["generate"]


def texts(job):
    return [(each["role"], each["parts"][-1]["text"]) for each in job["chat"]["messages"]]


def use_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_markdown_is_drawn_as_it_streams_and_a_stopped_reply_has_the_servers_receipt(server, visit):
    page = visit(server, "chat", **PHONE)
    say(page, MARKUP, "endless")
    reply = replies(page)
    expect(reply.get_by_role("listitem")).to_have_text(["one", "two"])
    expect(reply.get_by_role("cell", name="apple")).to_be_visible()
    expect(reply.get_by_role("link", name="Image: cat")).to_be_visible()
    expect(reply).to_contain_text(MARKUP)
    expect(page.get_by_role("article", name="Your message")).to_have_text(MARKUP)
    assert page.get_by_role("log").locator("img, b").count() == 0
    press(button(reply, "Copy python code"))
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    expect(reply).to_contain_text("tokens/s")
    expect(reply).to_have_attribute("aria-busy", "true")

    press(button(page, "Stop"))
    expect(box(page)).to_be_focused()
    reply.get_by_text("Receipt").press("Enter")
    record = server.http.get("/admin/requests/recent", headers=ADMIN).json()[0]
    for fact in ("Stopped", "cancelled", record["id"], f"Reply{record['completion_tokens']} tokens"):
        expect(reply).to_contain_text(fact)
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 19)")
    for wide in ("html", "#chat-scroller"):
        assert page.locator(wide).evaluate("element => element.scrollWidth") <= 375

    press(button(page, "Saved chats"))
    page.keyboard.press("Enter")
    expect(replies(page)).to_have_count(0)
    expect(saved(page)).to_be_hidden()


def test_settings_pictures_thoughts_retry_and_edit(server, visit):
    page = visit(server, "chat")
    press(button(page, "Settings"))
    for text in ("Be brief.", "0.25", "Off"):
        page.keyboard.press("Tab")
        expect(page.get_by_label("Thinking")).to_be_visible()
        page.keyboard.type(text)
    page.keyboard.press("Escape")
    Image.new("RGB", (3072, 100), "red").save(photo := io.BytesIO(), "PNG")
    for name, data in (("notes.png", b"not a picture"), ("photo.png", photo.getvalue())):
        with page.expect_file_chooser() as chooser:
            press(button(page, "Add pictures"))
        chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})
        expect(page.get_by_role("alert").or_(page.get_by_alt_text("Picture 1"))).to_be_visible()
        expect(page.get_by_text("notes.png is not a picture")).to_have_count(int(name == "notes.png"))
    expect(button(page, "Remove picture 1")).to_be_visible()
    say(page, "First")
    job = echoed(page, "First")
    assert texts(job) == [("system", "Be brief."), ("user", "First")]
    assert (job["sampling"]["temperature"], job["chat"]["think"]) == (0.25, False)
    sent = base64.b64decode(job["chat"]["messages"][1]["parts"][0]["image"])
    assert Image.open(io.BytesIO(sent)).size == (1536, 50)
    thought = replies(page).get_by_text("Let me see.", exact=True)
    expect(thought).to_be_hidden()
    replies(page).get_by_text("Thoughts", exact=True).press("Enter")
    expect(thought).to_be_visible()

    press(button(page, "New chat"))
    say(page, "One")
    echoed(page, "One")
    say(page, "Two")
    job = echoed(page, "Two")
    assert [role for role, _ in texts(job)] == ["system", "user", "assistant", "user"]
    with page.expect_request("**/chat/completions") as retried:
        press(button(page, "Retry"))
    assert texts(echoed(page, retried.value.headers["x-request-id"])) == texts(job)
    press(button(page, "Edit message").first)
    page.keyboard.type(" more")
    page.keyboard.press("Enter")
    assert texts(echoed(page, "One more")) == [("system", "Be brief."), ("user", "One more")]
    expect(replies(page)).to_have_count(1)


def test_a_refused_message_is_kept_with_the_reason_beside_it(server, visit):
    page = visit(server, "chat")
    say(page, "Fine")
    echoed(page, "Fine")
    press(button(page, "Settings"))
    page.get_by_label("Temperature").fill("9")
    page.keyboard.press("Escape")
    say(page, "My long\nmessage")
    expect(page.locator("form", has=box(page)).get_by_role("alert")).to_contain_text("temperature")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(box(page)).to_have_value("My long\nmessage")

    press(button(page, "Edit message"))
    page.keyboard.type(" again")
    with page.expect_response("**/chat/completions"):
        page.keyboard.press("Enter")
    expect(page.get_by_label("Edited message")).to_have_value("Fine again")
    page.keyboard.press("Escape")
    assert texts(echoed(page, "Fine")) == [("user", "Fine")]


def test_a_chat_survives_a_reload_in_mid_reply_and_can_be_deleted(server, visit):
    page = visit(server, "chat")
    say(page, "Go on", "endless")
    expect(replies(page)).to_contain_text("la " * 7)
    page.reload()
    for kept in ("la la", "Unfinished", "cancelled"):
        expect(replies(page)).to_contain_text(kept)
    expect(page.get_by_label("Model", exact=True)).to_have_value("endless")
    page.on("dialog", lambda dialog: dialog.accept())
    press(button(page, "Delete Go on"))
    expect(saved(page)).to_have_count(0)
    page.reload()
    expect(page.get_by_role("heading", name="Chat with")).to_be_visible()
    expect(saved(page)).to_have_count(0)


def test_a_second_tab_follows_a_chat_and_loses_no_message(server, visit):
    first = visit(server, "chat")
    say(first, "Go on", "endless")
    expect(replies(first)).to_contain_text("la la")
    second, faults = first.context.new_page(), []
    second.on("pageerror", faults.append)
    second.on("console", lambda message: faults.append(message.text))
    with second.expect_response("**/me/requests/*"):
        second.goto(first.url)
    expect(replies(second)).to_contain_text("la " * 5)
    expect(replies(second)).to_have_attribute("aria-busy", "true")
    expect(button(second, "Send")).to_be_disabled()
    press(button(first, "Stop"))
    expect(replies(second)).to_contain_text(re.compile("Stopped.*Receipt"))

    for tab, text in ((second, "Second"), (first, "First")):
        say(tab, text)
        for each in (first, second):
            expect(replies(each).last).to_contain_text(re.compile(f"{text}.*Receipt", re.DOTALL))
    expect(second.get_by_role("article", name="Your message")).to_have_text(["Go on", "Second", "First"])
    first.on("dialog", lambda dialog: dialog.accept())
    press(button(first, "Delete Go on"))
    expect(replies(second)).to_have_count(0)
    assert faults == []


def test_the_finished_blocks_of_a_reply_are_not_built_again_for_each_token(server, visit):
    page = visit(server, "chat")
    say(page, "Go on", "endless")
    expect(replies(page).get_by_role("table")).to_be_visible()
    expect(replies(page)).to_contain_text("la la")
    page.evaluate("""() => {
        const create = document.createElement.bind(document);
        window.built = [];
        document.createElement = (tag) => (built.push(tag), create(tag));
    }""")
    wait_for(lambda: page.evaluate("built.filter((tag) => tag === 'h3').length") > 3)
    assert "table" not in page.evaluate("built")


def test_a_picture_is_pasted_into_the_box_or_dropped_anywhere_on_the_chat(server, visit):
    page = visit(server, "chat")
    page.get_by_label("Model", exact=True).select_option("echo")
    Image.new("RGB", (8, 8), "red").save(photo := io.BytesIO(), "PNG")
    make = """(bytes) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a.png"));
        return data;
    }"""
    data = page.evaluate_handle(make, list(photo.getvalue()))
    paste = "(box, clipboardData) => box.dispatchEvent(new ClipboardEvent('paste', { clipboardData }))"
    box(page).evaluate(paste, data)
    page.get_by_role("log").dispatch_event("drop", {"dataTransfer": data})
    expect(page.get_by_alt_text("Picture")).to_have_count(2)


def test_stored_chats_of_version_1_open_and_the_oldest_beyond_the_limit_goes(server, visit):
    page = visit(server, "chat")
    expect(page.get_by_role("heading", name="Chat with")).to_be_visible()
    (head,) = SAMPLE["chats"]
    head = head | {"owner": server.get("/me")["id"]}
    fillers = [head | {"id": f"old{n}", "title": f"Old {n}", "updated": n} for n in range(99)]
    later_version = head | {"id": "later", "version": 2}
    fill = """([heads, turns]) => new Promise((resolve) => {
        indexedDB.open("llamayard", 1).onsuccess = ({ target }) => {
            const transaction = target.result.transaction(["chats", "turns"], "readwrite");
            for (const head of heads) transaction.objectStore("chats").put(head);
            for (const id in turns) transaction.objectStore("turns").put(turns[id], id);
            transaction.oncomplete = () => resolve();
        };
    })"""
    page.evaluate(fill, [[head, later_version, *fillers], SAMPLE["turns"]])
    press(saved(page).filter(has_text=head["title"]))
    log = page.get_by_role("log")
    for text in ("Be brief.", "It is a dot.", "12.5 tokens/s", "46 of 4,096 context", "Stopped"):
        expect(log).to_contain_text(text)
    expect(log.get_by_role("strong").last).to_have_text("red")
    expect(log.get_by_alt_text("Picture 1")).to_have_js_property("naturalWidth", 1)
    expect(page.get_by_label("Model", exact=True)).to_contain_text("seer (not available)")

    press(button(page, "New chat"))
    say(page, "Newest")
    expect(saved(page).first).to_have_text("Newest")
    expect(saved(page).last).to_have_text("Old 1")
    expect(saved(page)).to_have_count(100)


def test_with_only_an_admin_key_set_chat_is_open_and_each_key_has_its_own_page(server, visit):
    page = visit(server, "")
    pages = page.get_by_role("navigation").get_by_role("link")
    expect(pages).to_have_text(["Chat"])
    expect(page.get_by_label("Model", exact=True).get_by_role("option")).to_have_text(["echo", "endless"])

    page.goto(f"{server.url}/#models")
    account = page.get_by_role("region", name="Your key")
    expect(account).to_contain_text("The Models page needs an admin key")
    expect(account).to_contain_text("You can chat with echo and endless")
    use_key(page, "wrong")
    expect(account.get_by_role("alert")).to_have_text("That key was refused.")
    use_key(page, "boss")
    expect(page.get_by_role("region", name="Models", exact=True)).to_contain_text("a-reranker")
    press(pages.filter(has_text="Chat"))
    say(page, "The admin's secret")
    expect(saved(page)).to_have_text(["The admin's secret"])
    echoed(page, "secret")
    admins_chat = page.url

    press(page.get_by_role("link", name="ADMIN_KEY"))
    press(button(page, "Forget key"))
    expect(pages).to_have_text(["Chat"])
    page.goto(admins_chat)
    expect(page.get_by_role("heading", name="Chat with")).to_be_visible()
    expect(page).to_have_url(re.compile("#chat$"))
    assert not re.search("secret|page-models", page.content())

    press(page.get_by_role("link", name="No key"))
    use_key(page, "boss")
    expect(account).to_contain_text("You can make and remove keys")
    page.goto(admins_chat)
    expect(replies(page)).to_contain_text("secret")


def test_a_named_key_is_told_its_limits_and_loses_the_page_when_it_is_removed(serve, visit):
    server = serve(ADMIN_KEY="boss")
    server.add_scripted("echo", {"echo": True})
    body = {"name": "ann", "tokens_per_day": 5000}
    key = server.http.post("/admin/keys", json=body, headers=ADMIN).json()["key"]
    page = visit(server, "chat", **PHONE)
    account = page.get_by_role("region", name="Your key")
    expect(account).to_contain_text("This server needs a key")
    use_key(page, key)
    say(page, "Ann's secret")
    echoed(page, "secret")
    anns_chat = page.url
    press(page.get_by_role("link", name="ann"))
    expect(account).to_contain_text("Used today: 6 of 5,000 tokens")
    expect(account.get_by_role("table", name="Your usage")).to_contain_text("echo")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert server.http.post("/dashboard/markdown", json={"texts": []}).status_code == 401

    server.http.delete("/admin/keys/ann", headers=ADMIN)
    expect(account).to_contain_text("no longer accepts your key")
    assert "secret" not in page.content()
    use_key(page, server.http.post("/admin/keys", json=body, headers=ADMIN).json()["key"])
    expect(page.get_by_role("link", name="ann")).to_be_visible()
    page.goto(anns_chat)
    expect(page).to_have_url(re.compile("#chat$"))
    assert "secret" not in page.content()

    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(page.get_by_role("alert")).to_be_in_viewport()


def test_a_record_goes_only_to_the_key_that_made_the_request(server):
    body = {"model": "endless", "messages": HI, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        path = f"/me/requests/{response.headers['x-request-id']}"
        assert "outcome" not in server.get(path)
        assert server.http.get(path, headers=ADMIN).status_code == 404
    assert "cancelled" in wait_for(lambda: server.get(path).get("outcome"))
    assert server.http.get(path, headers=ADMIN).status_code == 404


@pytest.mark.parametrize("texts", [["a" * 50_001] * 2, [""] * 101, [1]], ids=["long", "many", "number"])
def test_the_markdown_route_refuses_what_is_beyond_its_limits(server, texts):
    response = server.http.post("/dashboard/markdown", json={"texts": texts})
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("texts")
