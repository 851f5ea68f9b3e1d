import pytest

from backends.llama.attention import build, choice


@pytest.fixture
def kernel():
    """The hook and this CPU's instruction set, which is selected before and after the test."""
    if not (build.FOLDER / build.library_name()).is_file():
        pytest.skip("needs the library that `make install` builds")
    hook, name = choice.verified()
    hook.select(name)
    yield hook, name
    hook.select(name)
