import json

import llama_cpp
import pytest

from backends.convert.__main__ import main


@pytest.fixture
def convert(capsys):
    """Run the converter in this process, and return its last line."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        last = json.loads(capsys.readouterr().out.splitlines()[-1])
        assert status == (1 if "error" in last else 0)
        return last

    return run


@pytest.fixture
def load():
    """Open a GGUF with the bindings' own high-level class, so that nothing of ours stands between."""

    def run(path, **options):
        return llama_cpp.Llama(str(path), n_ctx=128, n_threads=1, n_threads_batch=1, verbose=False, **options)

    return run
