"""The attention kernel as an operator meets it: its status, its switch, and a crash inside it."""

import json

import pytest

from backends.llama.attention import build
from gateway.doctor import attention
from tests.support.native_faults import compile_library, needs_glibc
from tests.support.server import wait_for
from tests.support.supervision import worker_of
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.skipif(
    not (build.FOLDER / build.library_name()).is_file(), reason="needs the library that `make install` builds"
)

# The kernel clears its sums with memset. This one faults when the kernel has called it often enough.
FAULT = """
#include <dlfcn.h>
void *memset(void *to, int value, unsigned long size) {
    static int calls;
    Dl_info caller;
    if (size && size %% 64 == 0 && dladdr(__builtin_return_address(0), &caller)
        && __builtin_strstr(caller.dli_fname, "libllamayard-attention") && calls++ >= %d) ILLEGAL;
    return __builtin___memset_chk(to, value, size, size + (calls < 0));
}"""


def faulty(folder, after_calls):
    return compile_library(folder, FAULT % after_calls, "-D_GNU_SOURCE", "-ldl")


def kernel_of(server, model):
    return wait_for(lambda: worker_of(server, model)["cpu_attention"])["kernel"]


def disabled_paths(server, model):
    reply = server.chat(model, max_tokens=4, temperature=0).raise_for_status().json()
    return {each["name"]: each["cause"] for each in reply["llamayard"]["placement"]["disabled_paths"]}


def test_status_names_the_kernel_that_serves(serve, tmp_path):
    server, weights = serve(), write_tiny_model(tmp_path / "tiny.gguf")
    server.add_model("on", weights)
    server.add_model("off", weights, attention_kernel=False)
    server.add_model("declined", weights, cache_type_k="bf16")

    assert disabled_paths(server, "on") == disabled_paths(server, "declined") == {}
    assert "`attention_kernel: false`" in disabled_paths(server, "off")["attention_kernel"]
    assert kernel_of(server, "on") in build.instruction_sets()
    assert kernel_of(server, "off") == kernel_of(server, "declined") == "ggml"
    listing = server.cli("ps").stdout
    assert (
        "off: The attention kernel is off" in listing
        and "declined: The attention kernel takes only" in listing
    )


@needs_glibc
def test_a_crash_in_the_kernel_costs_no_request_and_switches_only_it_off(serve, tmp_path):
    # The check at load makes fewer calls than this.
    server = serve(LD_PRELOAD=faulty(tmp_path, after_calls=14))
    server.add_model("tiny", write_tiny_model(tmp_path / "tiny.gguf"))

    paths = disabled_paths(server, "tiny")

    (report,) = server.get("/admin/crashes")
    assert list(paths) == report["disabled_paths"] == ["attention_kernel"]
    assert report["id"] in paths["attention_kernel"] and build.NAME in json.dumps(report)
    assert kernel_of(server, "tiny") == "ggml"


@needs_glibc
def test_doctor_tries_the_kernel(tmp_path, monkeypatch):
    assert attention.examine(240).status == "ok"
    monkeypatch.setenv("LD_PRELOAD", str(faulty(tmp_path, after_calls=0)))
    finding = attention.examine(240)
    assert finding.status == "warning" and "SIGILL" in finding.message
    assert "attention_kernel: false" in finding.remedy
