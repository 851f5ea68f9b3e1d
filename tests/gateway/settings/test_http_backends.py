import pytest

from gateway.errors import YardError
from gateway.settings import sources
from gateway.settings.http_backends import HttpTarget, targets


def read(tmp_path, **variables):
    return sources.read(sources.Sources({}, variables, tmp_path))


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("vllm:http://gpu:8000/v1", HttpTarget("http://gpu:8000/v1")),
        (" VLLM : HTTP://gpu:8000/ ,", HttpTarget("http://gpu:8000/v1")),
        ("vllm:https://[::1]/api/v3/chat/completions", HttpTarget("https://[::1]/api/v3")),
        ("vllm:vllm serve {model}", HttpTarget(command=("vllm", "serve", "{model}"))),
        ("vllm:'/my apps/run' -x", HttpTarget(command=("/my apps/run", "-x"))),
        ('["vllm:/bin/run -ts 3,1"]', HttpTarget(command=("/bin/run", "-ts", "3,1"))),
    ],
)
def test_targets_as_people_type_them(text, target):
    assert targets(text) == {"vllm": target}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("BACKENDS", "a:http://me:hunter2@gpu/v1", "EXTERNAL_HTTP_KEYS"),
        ("BACKENDS", "a:http://gpu/v1?key=hunter2", "EXTERNAL_HTTP_KEYS"),
        ("BACKENDS", "a:http://gpu:hunter2", "URL"),
        ("BACKENDS", "a:gpu:8000/v1", "http://"),
        ("BACKENDS", "http://gpu:8000/v1", "a name"),
        ("BACKENDS", "a:ftp://gpu", "http://"),
        ("BACKENDS", "a:/run --api-key 'hunter2", "closing quote"),
        ("BACKENDS", "a:/run -ts 3,1", "comma"),
        ("BACKENDS", "a:/run,A:/run", "once"),
        ("KEYS", "hunter2", "name:key"),
        ("KEYS", "a:hunter2\u200b", "ASCII"),
    ],
)
def test_a_wrong_value_is_explained_and_never_quoted(tmp_path, name, text, words):
    with pytest.raises(YardError, match=f"EXTERNAL_HTTP_{name} is not valid") as failure:
        read(tmp_path, **{f"EXTERNAL_HTTP_{name}": text})
    assert words in str(failure.value) and "hunter2" not in str(failure.value)


def test_a_key_without_a_backend_and_a_name_used_twice_are_noted(tmp_path):
    _, notes = read(
        tmp_path,
        EXTERNAL_HTTP_BACKENDS="a:/run",
        EXTERNAL_GRPC_BACKENDS="a:/run",
        EXTERNAL_HTTP_KEYS="hunter2:x",
    )
    assert len(notes) == 2 and "hunter2" not in str(notes)
