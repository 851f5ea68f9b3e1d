"""Named keys, quotas and usage, through the command and real servers."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.keys.store import KeyStore
from gateway.keys.usage import read_usage
from tests.support import weights
from tests.support.server import HI, Server, llamayard, wait_for

ENDLESS = {"delay_s": 0.02, "repeat": 10_000}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def add_key(server, name, **fields):
    return bearer(server.http.post("/admin/keys", json={"name": name, **fields}).json()["key"])


def chat(server, key, model="small", **fields):
    return server.http.post(
        "/v1/chat/completions", json={"model": model, "messages": HI, **fields}, headers=key
    )


def stream(server, key, model="endless", **fields):
    body = {"model": model, "messages": HI, "stream": True, **fields}
    return server.http.stream("POST", "/v1/chat/completions", json=body, headers=key)


def rows_of(server, name):
    return [row for row in server.get("/admin/usage") if row["key"] == name]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    server = Server(
        tmp_path_factory.mktemp("team"), ADMIN_KEY="root", API_KEY="shared", MAX_QUEUE_BYTES="1MiB"
    )
    server.add_scripted("small")
    server.add_scripted("private", aliases=["*-any", "small-alias"])
    server.add_scripted("endless", ENDLESS, parallel=1)
    server.add_model("nickname", alias="small")
    server.add_model("persona", base="small", system_prompt="Be brief.")
    server.start().http.headers.update(bearer("root"))
    yield server
    server.stop()


def test_the_first_key_closes_the_server_and_removing_it_does_not_open_it(serve):
    server = serve()
    server.add_scripted("small")
    assert server.http.post("/admin/keys", json={"name": "intruder"}).status_code == 403
    made = server.cli("keys", "add", "ann", "--models", "small*", "other", "--tokens-per-day", 100)
    secret, ann = made.stdout.removesuffix("\n"), bearer(made.stdout.strip())
    assert secret.isprintable()
    assert [chat(server, key).status_code for key in (ann, {})] == [200, 401]
    assert server.http.get("/admin/workers", headers=ann).status_code == 403
    listed = server.cli("keys", "ls").stdout.splitlines()[1].split()
    assert listed[:5] == ["ann", "user", "small*,other", "7", "100"]
    assert "small" in server.cli("ps").stdout

    assert server.cli("keys", "rm", "ann").returncode == 0
    assert [chat(server, key).status_code for key in (ann, {})] == [401, 401]
    assert "key=ann" in server.log
    assert secret not in server.log
    assert server.restart().http.get("/v1/models").status_code == 401


def test_a_command_that_does_not_find_the_server_still_changes_its_keys_at_once(team):
    def keys(*arguments):
        return llamayard("keys", *arguments, cwd=team.folder).stdout.strip()

    key = bearer(keys("add", "direct"))
    assert chat(team, key).status_code == 200
    keys("rm", "direct")
    assert chat(team, key).status_code == 401


def test_only_an_admin_makes_keys(team):
    user, admin = add_key(team, "plain"), add_key(team, "chief", admin=True)
    for key, status in ((user, 403), (bearer("shared"), 403), (admin, 200), (admin, 409)):
        assert team.http.post("/admin/keys", json={"name": "new"}, headers=key).status_code == status
    assert team.http.post("/admin/keys", json={"name": "typo", "model": ["a"]}).status_code == 400
    me = team.http.get("/me", headers=user).json()
    assert (me["name"], me["admin"], me["manages"]) == ("plain", False, False)


def test_a_key_sees_only_its_own_models(team, tmp_path):
    key, own = add_key(team, "narrow", models=["small*"]), ["nickname", "small", "small-alias"]
    assert chat(team, {}, "endless", max_tokens=1).status_code == 200
    for name in (*own, ""):
        assert chat(team, key, name).status_code == 200, name
    for name in ("private", "privat", "small-any", "persona", "PRIVATE"):
        for path in ("/v1/chat/completions", "/api/chat", "/api/show", "/v1/messages"):
            reply = team.http.post(path, json={"model": name, "messages": HI, "max_tokens": 1}, headers=key)
            assert (reply.status_code, "Did you mean" in reply.text) == (404, False), (name, path)
        for path in (f"/v1/models/{name}", f"/props?model={name}"):
            assert team.http.get(path, headers=key).status_code == 404
    for path in ("/v1/models", "/api/tags", "/api/ps", "/system", "/me/models", "/metrics"):
        assert "endless" not in team.http.get(path, headers=key).text
    env = {"ADDRESS": f"127.0.0.1:{team.port}", "API_KEY": key["authorization"].split()[1]}
    assert [row["name"] for row in json.loads(llamayard("ls", "--json", cwd=tmp_path, env=env).stdout)] == own
    used = json.loads(llamayard("usage", "--since", "7d", "--json", cwd=tmp_path, env=env).stdout)
    assert {row["key"] for row in used} == {"narrow"}


def test_a_key_over_its_quota_is_refused_until_tomorrow(team):
    key = add_key(team, "thrifty", tokens_per_day=8)
    *served, refused = (chat(team, key) for _ in range(3))
    assert [reply.status_code for reply in served] == [200, 200]
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "quota_exceeded")
    assert 0 < int(refused.headers["retry-after"]) <= 86400
    figures = {"requests": 2, "prompt_tokens": 10, "cached_tokens": 0, "completion_tokens": 4}
    assert rows_of(team, "thrifty") == [{"key": "thrifty", "model": "small", **figures}]


def test_a_burst_cannot_queue_more_than_its_quota(team):
    key = add_key(team, "burst", tokens_per_day=1)
    with ThreadPoolExecutor() as pool:
        with stream(team, {}):
            burst = [pool.submit(chat, team, key, "endless", max_tokens=1) for _ in range(4)]
            wait_for(lambda: len(team.get("/admin/requests")) == 5)
        assert sorted(each.result().status_code for each in burst) == [200, 429, 429, 429]
    assert [row["requests"] for row in rows_of(team, "burst")] == [1]


def test_a_key_that_is_removed_during_its_upload_is_refused(team):
    key, body = add_key(team, "ousted", admin=True), b'{"name": "heir", "admin": true}'
    head = "POST /admin/keys HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
    head += f"Authorization: {key['authorization']}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", team.port), 60) as connection:
        connection.sendall(head.encode())
        assert connection.recv(1024).startswith(b"HTTP/1.1 100")
        team.http.delete("/admin/keys/ousted").raise_for_status()
        connection.sendall(body)
        assert connection.recv(1024).startswith(b"HTTP/1.1 401")


def test_a_key_that_is_removed_from_the_file_loses_its_requests(team):
    with stream(team, add_key(team, "filed")) as reply:
        KeyStore(team.state).remove("filed")
        assert b"API key was removed" in reply.read()


def test_a_secret_in_place_of_a_name_stays_out_of_the_log_and_the_error(team):
    secret = add_key(team, "leaked")["authorization"].split()[1]
    refusals = team.http.delete(f"/admin/keys/{secret}"), team.http.post("/admin/keys", json={"name": secret})
    assert [(each.status_code, secret in each.text) for each in refusals] == [(404, False), (400, False)]
    wait_for(lambda: "/admin/keys/lyd-" in team.log)
    assert secret not in team.log


def test_a_wait_for_the_keys_own_limit_is_named(serve):
    server = serve(ADMIN_KEY="root", MAX_QUEUE=1)
    server.http.headers.update(bearer("root"))
    server.add_scripted("endless", ENDLESS, parallel=4)
    key = add_key(server, "single", max_parallel=1)
    with ThreadPoolExecutor() as pool, stream(server, key):
        pool.submit(chat, server, key, "endless", max_tokens=1)
        wait_for(lambda: len(server.get("/admin/requests")) == 2)
        assert "'single' may run 1 at a time" in chat(server, key, "endless").text


def test_removing_a_key_ends_its_requests_which_count_what_they_used(team):
    with stream(team, add_key(team, "leaver")) as reply:
        lines = reply.iter_lines()
        text = "".join(next(lines) for _ in range(20))
        team.http.delete("/admin/keys/leaver")
        text += "".join(lines)
    assert "API key was removed" in text
    (row,) = wait_for(lambda: [row for row in rows_of(team, "leaver") if row["requests"]])
    assert row["completion_tokens"] >= text.count("Hello") + text.count(" there") > 0
    assert team.get("/admin/requests/recent")[0]["key"] == "leaver"


def test_the_key_that_holds_the_most_bytes_is_refused(team):
    heavy, light = add_key(team, "heavy"), add_key(team, "light")
    large = [{"role": "user", "content": "a" * 300_000}]
    with ThreadPoolExecutor() as pool:
        with stream(team, {}):
            flood = [
                pool.submit(chat, team, heavy, "endless", messages=large, max_tokens=1) for _ in range(3)
            ]
            wait_for(lambda: len(team.get("/admin/requests")) == 4)
            other = pool.submit(chat, team, light, "endless", messages=large, max_tokens=1)
            refused = wait_for(lambda: next((each for each in flood if each.done()), None)).result()
        assert (refused.status_code, "MAX_QUEUE_BYTES" in refused.text) == (429, True)
        assert sorted(each.result().status_code for each in (*flood, other)) == [200, 200, 200, 429]


def test_sighup_rereads_the_keys(serve):
    server = serve(start=False)
    (env_file := server.folder / ".env").write_text("API_KEY=old")
    server.start()

    def reread(text, logged):
        env_file.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: logged in server.log)
        return [server.http.get("/me", headers=key).status_code for key in (bearer("old"), bearer("new"), {})]

    assert reread("API_KEY=new", "reread the keys") == [401, 200, 401]
    assert reread("", "would open the server") == [401, 200, 401]
    assert reread("API_KEY=${UNSET}", "UNSET") == [401, 200, 401]


def test_usage_equals_the_receipts_and_survives_a_kill(serve):
    server = serve(start=False, ADMIN_KEY="root")
    weights.install(server, "smollm2")
    server.start().http.headers.update(bearer("root"))
    key = add_key(server, "ann")
    client = server.openai.with_options(api_key=key["authorization"].split()[1])
    used = [
        client.chat.completions.create(model="smollm2", messages=HI, max_tokens=4).usage for _ in range(2)
    ]
    used.append(client.completions.create(model="smollm2", prompt=["A", "B"], max_tokens=2).usage)
    server.http.post("/v1/tokenize", json={"model": "smollm2", "content": "Hi"}, headers=key)
    expected = {
        "key": "ann",
        "model": "smollm2",
        "requests": 3,
        "prompt_tokens": sum(each.prompt_tokens for each in used),
        "cached_tokens": sum(each.prompt_tokens_details.cached_tokens for each in used),
        "completion_tokens": sum(each.completion_tokens for each in used),
    }
    assert expected["cached_tokens"] > 0
    assert server.get("/admin/usage?since=1h") == [expected]

    wait_for(lambda: read_usage(server.state, 0) == [expected])
    server.process.kill()
    server.process.wait()
    assert json.loads(server.cli("usage", "--json").stdout) == [expected]
