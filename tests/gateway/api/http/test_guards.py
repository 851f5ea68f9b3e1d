"""Keys, Host and Origin, on servers that the tests start."""

import re

import pytest

PUBLIC = {"/", "/health", "/v1/health", "/healthz", "/readyz", "/static/{name}"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_a_key_protects_every_route_but_health_and_the_page(serve):
    server = serve(API_KEY="one,two")
    paths = server.http.get("/openapi.json", headers=bearer("two")).json()["paths"]
    assert len(paths) > 40
    for path, operations in (paths | {"/no/such/route": {"get": {}}}).items():
        for method in operations:
            response = server.http.request(
                method, re.sub(r"\{\w+\}", "app.js", path), headers=bearer("wrong")
            )
            assert response.status_code == (200 if path in PUBLIC else 401), (method, path)
    assert "wrong" not in server.log


def test_each_way_to_send_a_key(serve):
    server = serve(API_KEY="k")
    for headers in (bearer("k"), {"authorization": "bearer k"}, {"x-api-key": "k"}, {"cookie": "token=k"}):
        assert server.http.get("/v1/models", headers=headers).status_code == 200
    error = server.http.get("/v1/models").json()["error"]
    assert (error["code"], error["type"]) == ("invalid_api_key", "authentication_error")


def test_the_admin_key_guards_management(serve):
    server = serve(API_KEY="user", ADMIN_KEY="root")
    management = [
        ("GET", "/admin/workers"),
        ("POST", "/models/apply"),
        ("POST", "/models/delete/x"),
        ("POST", "/api/pull"),
        ("DELETE", "/api/delete"),
        ("POST", "/backend/shutdown"),
    ]
    for method, path in management:
        assert server.http.request(method, path, headers=bearer("user")).status_code == 403, path
    assert server.http.get("/admin/workers", headers=bearer("root")).status_code == 200
    assert server.http.get("/v1/models", headers=bearer("root")).status_code == 200


def test_an_admin_key_alone_leaves_inference_open(serve):
    server = serve(ADMIN_KEY="root")
    assert server.http.get("/v1/models").status_code == 200
    assert server.http.get("/admin/workers").status_code == 401


def test_foreign_hosts_and_origins_are_refused(serve):
    server = serve(ALLOWED_HOSTS="llm.example")
    for headers, status in [
        ({"host": "rebound.example:8080"}, 403),
        ({"host": "LLM.example:8080"}, 200),
        ({"host": "localhost:8080"}, 200),
        ({"host": "[::1]:8080"}, 200),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": server.url}, 200),
    ]:
        response = server.http.get("/v1/models", headers=headers)
        assert response.status_code == status, headers
        assert "access-control-allow-origin" not in response.headers


def test_cors_admits_only_the_listed_pages(serve):
    server = serve(CORS="true", CORS_ALLOW_ORIGINS="https://*.app.example", API_KEY="k")
    page = {"origin": "https://a.app.example"}
    preflight = server.http.options(
        "/v1/chat/completions", headers=page | {"access-control-request-method": "POST"}
    )
    assert preflight.headers["access-control-allow-origin"] == page["origin"]
    assert server.http.get("/v1/models", headers=page | bearer("k")).status_code == 200
    lookalike = {"origin": "https://a.app.example.other.example"}
    assert server.http.get("/v1/models", headers=lookalike | bearer("k")).status_code == 403


@pytest.mark.parametrize(("env", "warns"), [({}, True), ({"API_KEY": "k"}, False)])
def test_an_open_address_with_no_key_gets_a_warning(serve, env, warns):
    assert ("no API key" in serve(ADDRESS=":0", **env).log) is warns
