import json
import os
import signal

import openai
import psutil
import pytest

from tests.support.server import wait_for


def say(server, model, text, **fields):
    return server.chat(model, [{"role": "user", "content": text}], **fields)


def describe(server, model):
    return json.loads(
        say(server, model, "describe").raise_for_status().json()["choices"][0]["message"]["content"]
    )


def waiting_stream(server, model):
    """A reply that has begun and does not end."""
    stream = server.openai.chat.completions.create(
        model=model, messages=[{"role": "user", "content": "wait"}], stream=True
    )
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    return stream


def last_crash(server, model):
    return wait_for(lambda: [report for report in server.get("/admin/crashes") if report["model"] == model])[
        0
    ]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("model", ["address", "program"])
def test_leaving_cancels_the_call_and_blocks_no_other(server, model):
    with waiting_stream(server, model):
        assert describe(server, model)["streams"] == 1
    wait_for(lambda: describe(server, model)["streams"] == 0)


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGKILL"])
def test_a_programs_crash_is_reported_and_the_next_request_starts_another(server, name):
    server.add_model(name, backend="program")
    pid = describe(server, name)["pid"]
    stream = waiting_stream(server, name)
    os.kill(pid, signal.Signals[name])
    with pytest.raises(openai.APIError, match=rf"external backend .*run me.sh died of {name}") as failure:
        list(stream)
    report = last_crash(server, name)
    assert (failure.value.code, report["signal"]) == ("worker_crashed", name)
    assert report["id"] in failure.value.message
    assert "foreign server on port" in report["log_tail"]
    assert describe(server, name)["pid"] != pid


def test_a_programs_exit_code_is_reported(server):
    server.add_model("leaver", backend="program")
    response = say(server, "leaver", "exit")
    assert (response.status_code, last_crash(server, "leaver")["exit_code"]) == (502, 3)
    assert "run me.sh exited with code 3" in response.json()["error"]["message"]


def test_a_crash_at_an_address_is_reported_and_service_resumes_with_the_server(server, listener):
    stream = waiting_stream(server, "address")
    listener.kill()
    try:
        with pytest.raises(openai.APIError, match=f"external backend at {listener.address}") as failure:
            list(stream)
        assert last_crash(server, "address")["id"] in failure.value.message
        response = say(server, "address", "Hi")
        assert response.status_code == 503
        assert f"{listener.address} does not answer" in response.json()["error"]["message"]
    finally:
        listener.start()
    assert describe(server, "address")["pid"] == listener.process.pid


def test_a_server_that_restarted_while_idle_gets_its_model_again(server, listener):
    describe(server, "address")
    listener.kill()
    listener.start()
    assert describe(server, "address")["pid"] == listener.process.pid


@pytest.mark.parametrize(
    ("backend", "config", "expected"),
    [
        ("program", {"parameters": {"model": "absent"}}, "no such weights"),
        ("program", {"gpu_required": True}, "gpu_required"),
        ("quitter", {}, "quitter.sh exited with code 4"),
        ("plain", {}, "chmod +x"),
    ],
)
def test_a_failed_load_is_explained(server, backend, config, expected):
    name = "-".join(["failing", backend, *config])
    server.add_model(name, backend=backend, **config)
    response = say(server, name, "Hi")
    assert response.status_code == 503
    assert expected in response.json()["error"]["message"]


def test_a_program_starts_lazily_and_ends_with_its_worker_or_the_gateway(serve, programs):
    server = serve(EXTERNAL_GRPC_BACKENDS=f"mine:{programs()}")
    server.add_model("mine", backend="mine")
    server.get("/v1/models")
    assert psutil.Process(server.process.pid).children() == []
    pid = describe(server, "mine")["pid"]
    server.http.post("/backend/shutdown", json={"model": "mine"}).raise_for_status()
    wait_for(lambda: is_gone(pid))
    assert server.get("/admin/crashes") == []
    pid = describe(server, "mine")["pid"]
    server.process.kill()
    wait_for(lambda: is_gone(pid))


def test_a_frozen_program_is_killed(serve, programs):
    server = serve(EXTERNAL_GRPC_BACKENDS=f"mine:{programs()}", STALL_TIMEOUT=3)
    server.add_model("mine", backend="mine")
    pid = describe(server, "mine")["pid"]
    os.kill(pid, signal.SIGSTOP)
    assert say(server, "mine", "Hi").json()["error"]["code"] == "worker_stalled"
    wait_for(lambda: is_gone(pid))


def test_a_program_that_never_listens_meets_the_load_timeout(serve, programs):
    server = serve(EXTERNAL_GRPC_BACKENDS=f"mine:{programs('exec sleep 200')}", LOAD_TIMEOUT=3)
    server.add_model("mine", backend="mine")
    assert say(server, "mine", "Hi").status_code == 504
    assert last_crash(server, "mine")["load_phase"] == "waiting for the external backend"
