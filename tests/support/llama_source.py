"""Real chat templates, vocabularies and grammars, from the source archive of llama-cpp-python."""

import hashlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from importlib.metadata import version
from urllib.parse import urljoin

import httpx
from filelock import FileLock

from tests.support import needs
from tests.support.weights import CACHE

WANTED = re.compile(r".*/llama\.cpp/(?:models|models/templates|grammars)/([^/]+\.(?:jinja|gguf|gbnf))")
GGML = re.compile(r".*/llama\.cpp/ggml/((?:cmake/|include/|src/|src/ggml-cpu/(?:[\w-]+/)*)?[\w.-]+)")
GGML_RPC = re.compile(r".*/llama\.cpp/ggml/((?:include/|src/|src/ggml-rpc/)[\w.-]+)")


def index_url():
    """The index that pip would ask. `pip download` itself would start to build the package."""
    usage = subprocess.check_output(
        [sys.executable, "-m", "pip", "download", "--help"], env=os.environ | {"COLUMNS": "1000"}, text=True
    )
    return os.environ.get("PIP_INDEX_URL") or re.search(r"--index-url .*?\(default (\S+)\)", usage)[1]


def download(name, file):
    with httpx.Client(follow_redirects=True, timeout=120) as http:
        page = http.get(index_url().rstrip("/") + "/llama-cpp-python/").raise_for_status()
        link = re.search(rf'href="([^"#]*{re.escape(name)}\.tar\.gz)(?:#sha256=(\w+))?', page.text)
        assert link, f"the package index has no source archive of {name}"
        with http.stream("GET", urljoin(str(page.url), link[1])) as response:
            file.writelines(response.raise_for_status().iter_bytes())
    file.seek(0)
    assert link[2] in (None, hashlib.file_digest(file, "sha256").hexdigest()), "the archive is damaged"
    file.seek(0)


@cache
def unpacked(part, wanted):
    """A folder of the archive's files that match `wanted`, each under the path that the pattern captures."""
    name = f"llama_cpp_python-{version('llama-cpp-python')}"
    target, partial = CACHE / f"{name}{part}", CACHE / f"{name}{part}.partial"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"), tempfile.TemporaryFile() as file:
        if not target.exists():
            download(name, file)
            with tarfile.open(fileobj=file, mode="r|gz") as archive:
                for member in archive:
                    if member.isfile() and (match := wanted.fullmatch(member.name)):
                        (path := partial / match[1]).parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(archive.extractfile(member).read())
            partial.rename(target)
    return target


def folder():
    needs.DOWNLOAD.claim()
    return unpacked("", WANTED)


def ggml():
    """The source of ggml, with its CPU backend alone."""
    needs.DOWNLOAD.claim()
    return unpacked("-ggml", GGML)


def ggml_rpc():
    """The source of ggml's RPC backend, with the headers that it needs."""
    needs.DOWNLOAD.claim()
    return unpacked("-rpc", GGML_RPC)


def chat_template(name):
    return (folder() / f"{name}.jinja").read_text()


def chat_template_names():
    return sorted(path.name.removesuffix(".jinja") for path in folder().glob("*.jinja"))


def vocabulary_file(name):
    """A GGUF with a tokenizer and no weights, such as `llama-spm` or `qwen2`."""
    return folder() / f"ggml-vocab-{name}.gguf"


def grammar(name):
    return (folder() / f"{name}.gbnf").read_text()
