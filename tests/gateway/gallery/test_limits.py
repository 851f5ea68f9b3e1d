"""What an entry may write, and where a URL may lead. Every host here is one that the test starts."""

import asyncio

import pytest

from gateway.catalog import Catalog
from gateway.errors import YardError
from gateway.gallery import Gallery
from gateway.net import uris
from gateway.net.url_policy import CLIENT, is_public
from gateway.settings import Settings


@pytest.mark.parametrize(
    ("uri", "url"),
    [
        ("github:o/r/a/b.yaml", "https://raw.githubusercontent.com/o/r/main/a/b.yaml"),
        ("github://o/r/b.yaml@v1", "https://raw.githubusercontent.com/o/r/v1/b.yaml"),
        ("huggingface://o/r/a/m.gguf", "https://huggingface.co/o/r/resolve/main/a/m.gguf"),
        ("hf://o/r/m.gguf@dev", "https://huggingface.co/o/r/resolve/dev/m.gguf"),
        ("hf.co/o/r/m.gguf", "https://huggingface.co/o/r/resolve/main/m.gguf"),
        ("https://huggingface.co/o/r/blob/main/m.gguf", "https://huggingface.co/o/r/resolve/main/m.gguf"),
        (" HTTP://example.org/A.gguf ", "http://example.org/A.gguf"),
    ],
)
def test_uri_schemes(uri, url, monkeypatch):
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    monkeypatch.delenv("HF_MIRROR", raising=False)
    assert uris.resolve(uri, Settings()) == url


def test_which_addresses_are_public():
    private = "127.0.0.1 10.1.2.3 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 fe80::1"
    wrapped = "::ffff:10.0.0.1 64:ff9b::7f00:1 2002:7f00:1::"
    assert not any(map(is_public, f"{private} {wrapped}".split()))
    assert is_public("93.184.216.34") and is_public("2606:2800:220:1::1")


@pytest.mark.parametrize(
    "filename",
    ["../out.bin", "a/../../out.bin", "..\\out.bin", "{tmp}/out.bin", "link/out.bin", "x.yaml", ".env"],
)
def test_no_file_lands_outside_the_folder_or_as_a_config(yard, host, tmp_path, filename):
    (yard.models / "link").symlink_to(tmp_path)
    file = {"filename": filename.format(tmp=tmp_path), "uri": host.put("/a", b"a")}
    for request in ({"files": [file]}, {"overrides": {"download_files": [file]}}):
        assert yard.refusal({"name": "x", **request}).code == "invalid_request"
    assert not host.requests and not (tmp_path / "out.bin").exists()


def test_no_name_and_no_template_leads_outside(yard, entry, tmp_path):
    assert yard.refusal(entry() | {"name": "../out"}).param == "name"
    template = {"name": "../out", "content": "x"}
    assert "does not stay inside" in str(yard.refusal(entry() | {"prompt_templates": [template]}))
    assert not list(tmp_path.glob("out*"))


def test_only_the_operator_may_point_a_config_outside(yard, tmp_path, gguf):
    (tmp_path / "w.gguf").write_bytes(gguf)
    request = {"name": "x", "overrides": {"parameters": {"model": str(tmp_path / "w.gguf")}}}
    yard.stock(request)
    assert "outside the models folder" in str(yard.refusal("x"))
    assert "outside the models folder" in str(yard.refusal(request, CLIENT))
    yard.install(request)
    yard.delete("x")
    assert (tmp_path / "w.gguf").exists()


def requests_for(uri):
    file = {"filename": "a.bin", "uri": uri}
    return [
        {"url": uri},
        {"id": uri},
        {"name": "x", "files": [file]},
        {"name": "x", "overrides": {"download_files": [file]}},
        {"name": "x", "config_file": {"download_files": [file]}},
    ]


def test_a_client_reaches_no_private_host_and_no_local_file(yard, other_host, tmp_path):
    (tmp_path / "a.yaml").write_text("config_file: 'backend: llama'")
    url = other_host.put("/a.yaml", "config_file: 'backend: llama'")
    # The operator's copy of the same URL must not answer for it either.
    yard.install(url)
    other_host.requests.clear()
    for uri in (url, url.replace("127.0.0.1", "localhost"), f"file://{tmp_path}/a.yaml"):
        for request in requests_for(uri):
            error = yard.refusal(request, CLIENT)
            assert error.code == "forbidden" and "ALLOWED_FETCH_HOSTS" in str(error)
    assert (
        yard.refusal({"name": "x", "overrides": {"parameters": {"model": url}}}, CLIENT).code == "forbidden"
    )
    assert not other_host.requests and yard.files() == ["a.yaml"]


def test_the_operator_may_allow_both(yard, other_host, tmp_path):
    (tmp_path / "a.yaml").write_text("config_file: 'backend: llama'")
    yard.set(allowed_fetch_hosts=(other_host.address, "file"))
    assert yard.install({"url": other_host.put("/b.yaml", "config_file: 'backend: llama'")}, CLIENT) == "b"
    assert yard.install({"url": f"file://{tmp_path}/a.yaml"}, CLIENT) == "a"


def test_a_redirect_is_checked_like_the_first_url(yard, host, other_host):
    host.redirects["/a.yaml"] = other_host.put("/a.yaml", "config_file: 'backend: llama'")
    assert yard.refusal({"url": f"{host.url}/a.yaml"}, CLIENT).code == "forbidden"
    assert host.requests and not other_host.requests


def test_a_client_may_install_what_the_operators_gallery_lists(yard, other_host):
    yard.stock({"name": "x", "files": [other_host.listed("a.bin", b"a")]})
    yard.install({"id": "x"}, CLIENT)
    added = {"id": "x", "files": [other_host.listed("b.bin", b"b")]}
    assert yard.refusal(added, CLIENT).code == "forbidden" and yard.files() == ["a.bin"]


def test_a_remote_gallery_names_no_local_file(yard, tmp_path):
    (tmp_path / "secret").write_text("secret")
    yard.stock({"name": "x", "files": [{"filename": "a.bin", "uri": f"file://{tmp_path}/secret"}]})
    assert yard.refusal("x").code == "forbidden"


def test_a_clients_config_gains_no_access_by_being_installed(yard, host, other_host, gguf):
    yard.install({"name": "x", "overrides": {"parameters": {"model": host.put("/w.gguf", gguf)}}}, CLIENT)
    (yard.models / "w.gguf").unlink()
    host.redirects["/w.gguf"] = other_host.put("/w.gguf", gguf)
    catalog = Catalog(yard.settings)
    with pytest.raises(YardError, match="private address"):
        asyncio.run(Gallery(yard.settings, catalog).ensure(catalog.find("x")))
    assert not other_host.requests


def test_a_password_is_sent_and_never_shown(yard, other_host):
    error = yard.refusal(f"http://me:sesame@{other_host.address}/a.yaml?signature=secret")
    assert "sesame" not in str(error) and "secret" not in str(error)
    assert other_host.gets("/a.yaml")[0]["authorization"] == "Basic bWU6c2VzYW1l"
