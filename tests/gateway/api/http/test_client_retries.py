"""What the official clients do about each kind of failure, with their default retries."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.support.server import HI, Server, wait_for

FAILURES = (openai.APIStatusError, anthropic.APIStatusError)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("client_retries"), QUEUE_TIMEOUT="0.1", CORS="true")
    server.add_scripted("frozen", {"delay_s": 600}, parallel=1)
    yield server.start()
    server.stop()


class Client:
    """Notes the status of each response, those that it retries included."""

    def __init__(self, sdk, server):
        self.sdk, self.server, self.statuses = sdk, server, []

    def ask(self, model, text="Hi"):
        hooks = {"response": [lambda response: self.statuses.append(response.status_code)]}
        http = self.sdk.DefaultHttpxClient(event_hooks=hooks, trust_env=False)
        options = {"base_url": self.server.url, "api_key": "none", "http_client": http}
        fields = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 50}
        with http:
            if self.sdk is openai:
                return openai.OpenAI(**options).chat.completions.create(**fields)
            return anthropic.Anthropic(**options).messages.create(**fields)

    def fail(self, model, text="Hi"):
        with pytest.raises(FAILURES) as failure:
            self.ask(model, text)
        return failure.value


@pytest.fixture(params=[openai, anthropic], ids=lambda sdk: sdk.__name__)
def client(request, server):
    return Client(request.param, server)


def crashes(server, model):
    return [report for report in server.get("/admin/crashes") if report["model"] == model]


def test_a_broken_config_gets_one_request(server, client):
    (server.models / "broken.yaml").write_text("name: broken\ncontext_size: [\n")
    error = client.fail("broken")
    assert client.statuses == [503]
    assert error.request_id == error.response.headers["x-request-id"]


def test_a_load_that_fails_is_tried_once(server, client):
    server.add_scripted(name := f"unloadable-{client.sdk.__name__}", {"exit_at_load": True})
    client.fail(name)
    assert (client.statuses, len(crashes(server, name))) == ([503], 1)


def test_a_call_that_crashes_a_worker_crashes_it_once(server, client):
    server.add_scripted(name := f"alone-{client.sdk.__name__}", {"exit_on": "poison", "signal": "SIGSEGV"})
    client.fail(name, "poison")
    assert (client.statuses, len(crashes(server, name))) == ([502], 1)


def test_a_bystander_of_a_crash_is_retried_and_its_cause_is_not(server, client):
    def accepted():
        return [each["id"] for each in server.get("/admin/requests") if each["prompt_tokens"]]

    name, bystander = f"shared-{client.sdk.__name__}", Client(client.sdk, server)
    server.add_scripted(name, {"exit_on": "poison", "delay_s": 600}, parallel=2)
    with ThreadPoolExecutor() as pool:
        pool.submit(bystander.fail, name)
        first = wait_for(accepted)
        client.fail(name, "poison")
        (retried,) = wait_for(lambda: set(accepted()) - set(first))
        server.http.delete(f"/admin/requests/{retried}").raise_for_status()
    assert (client.statuses, bystander.statuses, len(crashes(server, name))) == ([502], [502, 499], 1)


def test_a_list_of_prompts_is_no_bystander_of_its_own_crash(server):
    server.add_scripted("listed", {"exit_on": "poison", "delay_s": 600}, parallel=2)
    response = server.http.post("/v1/completions", json={"model": "listed", "prompt": ["Hi", "poison"]})
    assert (response.status_code, response.headers["x-should-retry"]) == (502, "false")


def test_a_busy_server_is_still_retried(server, client):
    with server.http.stream("POST", "/api/chat", json={"model": "frozen", "messages": HI}):
        client.fail("frozen")
    assert client.statuses == [504] * 3
    wait_for(lambda: server.get("/admin/requests") == [])


def test_anthropics_client_finds_the_request_id_of_a_reply(server):
    server.add_scripted("hello")
    message = Client(anthropic, server).ask("hello")
    assert message._request_id == message.llamayard["request_id"]


def test_a_web_page_may_read_both_headers(server):
    headers = server.http.post("/v1/messages", headers={"origin": "http://localhost:3000"}).headers
    assert {"request-id", "x-should-retry"} <= set(
        headers["access-control-expose-headers"].lower().split(", ")
    )
    assert headers["x-should-retry"] == "false"
