import asyncio

import pytest

from gateway.errors import YardError
from gateway.gallery.install.convert import run_converter
from tests.support.native_faults import compile_library, needs_glibc


@needs_glibc
@pytest.mark.parametrize(
    ("body", "cause", "remedy"),
    [
        ("ILLEGAL", "died of SIGILL: it met an illegal instruction in kernel (libfaulty.so+", "source files"),
        ("raise(9)", "died of SIGKILL: another process or a user killed it", "Find what sent"),
        ("exit(3)", "exited with code 3 (it logged nothing)", "source files"),
    ],
)
def test_the_converter_is_diagnosed_as_a_worker_is(tmp_path, monkeypatch, body, cause, remedy):
    source = f"#include <signal.h>\nstatic void kernel(void) {{ {body}; }} void work(void) {{ kernel(); }}"
    library = compile_library(tmp_path, source)
    (tmp_path / "llama_cpp.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r}).work()")
    (tmp_path / "safetensors.py").write_text("import llama_cpp")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(YardError) as failure:
        asyncio.run(run_converter(tmp_path, tmp_path / "out.gguf"))
    assert f"The converter {cause}" in failure.value.cause
    assert remedy in failure.value.remedy
    assert "config" not in failure.value.remedy
