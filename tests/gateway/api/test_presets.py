"""Presets and aliases through each dialect."""

import pytest

from tests.support.dialects import job_in

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": ({"messages": HI}, lambda reply: reply["choices"][0]["message"]["content"]),
    "/v1/responses": ({"input": "Hi"}, lambda reply: reply["output"][0]["content"][0]["text"]),
    "/v1/messages": ({"messages": HI, "max_tokens": 9999}, lambda reply: reply["content"][0]["text"]),
    "/api/chat": ({"messages": HI, "stream": False}, lambda reply: reply["message"]["content"]),
}


def write(server, name, keys):
    (server.models / f"{name}.yaml").write_text(keys)


@pytest.mark.parametrize("route", ROUTES)
def test_a_preset_answers_to_a_wildcard(dialects, route):
    write(dialects, "cool", "{base: echo, parameters: {temperature: 0.25, top_k: 3}}")
    write(dialects, "terse", "{base: cool, aliases: vendor-*, system_prompt: Brief, parameters: {top_k: 7}}")
    fields, text_of = ROUTES[route]
    reply = dialects.http.post(route, json={"model": "vendor-1", **fields}).raise_for_status().json()
    job, receipt = job_in(text_of(reply)), reply["llamayard"]
    assert (reply["model"], receipt["model"], receipt["preset"]) == ("vendor-1", "echo", "terse")
    assert (job["sampling"]["temperature"], job["sampling"]["top_k"]) == (0.25, 7)
    assert job["chat"]["messages"][0] == {"role": "system", "parts": [{"text": "Brief"}]}


def test_editing_a_preset_keeps_the_worker_and_the_request_wins(dialects):
    def temperature(model, **fields):
        job = job_in(dialects.chat(model, **fields).json()["choices"][0]["message"]["content"])
        return job.get("sampling", {}).get("temperature")

    assert temperature("echo") is None
    pid = dialects.workers("echo")[-1]["pid"]
    for value in (0.5, 0.125):
        write(dialects, "edited", f"{{base: echo, parameters: {{temperature: {value}}}}}")
        assert (temperature("edited"), temperature("edited", temperature=0)) == (value, 0)
    assert temperature("echo") is None
    assert [worker["pid"] for worker in dialects.workers("echo")] == [pid]
    assert not dialects.workers("edited")


def test_metrics_know_only_the_workers_model_and_ollama_ignores_case(dialects):
    write(dialects, "metered", "{base: hello, aliases: [gauge-*, gauged]}")
    reply = dialects.http.post("/api/chat", json={"model": "Gauge-1:latest", "messages": HI, "stream": False})
    assert reply.raise_for_status().json()["llamayard"]["preset"] == "metered"
    text = dialects.http.get("/metrics").text
    assert 'llamayard_active_requests{model="hello"}' in text
    assert not [name for name in ("metered", "gauge", "Gauge") if f'model="{name}' in text]
