import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.errors import YardError
from gateway.settings import Settings, values
from gateway.settings.sources import ROWS, Sources, read


@pytest.fixture
def settings_from(tmp_path):
    return lambda flags=None, **variables: read(Sources(flags or {}, variables, tmp_path))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("5m", 300),
        ("1h30m", 5400),
        (" 5M ", 300),
        ("250ms", 0.25),
        ("0", 0),
        ("-1", math.inf),
    ],
)
def test_durations(text, seconds):
    assert values.duration(text) == seconds


@pytest.mark.parametrize("text", ["soon", "5 days", "m", "1e9", "nan", "5m3"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="duration"):
        values.duration(text)


@pytest.mark.parametrize(
    ("text", "size"), [("15", 15 << 20), ("2GiB", 2 << 30), ("1.5 kb", 1536), ("100B", 100)]
)
def test_sizes(text, size):
    assert values.size(text) == size


@pytest.mark.parametrize(
    ("text", "address"),
    [(":8080", ("0.0.0.0", 8080)), ("[::1]:9", ("::1", 9)), ("localhost:80", ("localhost", 80))],
)
def test_addresses(text, address):
    assert values.address(text) == address


def test_nothing_given_means_the_defaults_and_no_notes(settings_from):
    assert settings_from() == (Settings(), [])
    assert Settings().address == ("127.0.0.1", 8080)


def test_flag_beats_our_variable_beats_localai_beats_bare_beats_file(settings_from, tmp_path):
    (tmp_path / ".env").write_text("LLAMAYARD_THREADS=5\n")
    variables = {"LLAMAYARD_THREADS": "2", "LOCALAI_THREADS": "3", "THREADS": "4"}
    assert settings_from({"THREADS": "1"}, **variables)[0].threads == 1
    for name in list(variables):
        assert settings_from(**variables)[0].threads == int(variables.pop(name))
    assert settings_from()[0].threads == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_env_file_as_windows_saves_it(settings_from, tmp_path, encoding):
    lines = ['context_size = "700"', "# café", "export DEBUG=True", 'PRELOAD_MODELS=[{"url": "a:b"}]']
    text = "\r\n".join([*lines, "THREADS=", "MAX_QUEUE: 7", "ADDRESS=:80", ""])
    (tmp_path / ".env").write_bytes(text.encode(encoding))
    settings, _ = settings_from()
    assert (settings.context_size, settings.debug, settings.threads) == (700, True, 0)
    assert settings.preload_models == ({"url": "a:b"},)
    assert (settings.max_queue, settings.address) == (7, ("0.0.0.0", 80))


def test_an_env_file_that_is_not_text_is_refused(settings_from, tmp_path):
    (tmp_path / ".env").write_bytes(b"API_KEY=secret\0\n")
    with pytest.raises(YardError, match=r"\.env is not text\. Save the file as UTF-8"):
        settings_from()


def test_an_accent_in_an_env_file_is_read_under_an_ascii_locale(tmp_path):
    (tmp_path / ".env").write_bytes("API_KEY=sécret\n".encode())
    script = "from gateway.settings.sources import load; print(ascii(load({})[0].api_keys))"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | locale, text=True, timeout=60)
    assert output.strip() == ascii(("sécret",))


def test_a_line_that_is_no_assignment_is_named(settings_from, tmp_path):
    (tmp_path / ".env").write_text('THREADS=2\nAPI_KEY="secret\n')
    with pytest.raises(YardError, match=r"\.env, line 2") as failure:
        settings_from()
    assert "secret" not in str(failure.value)


def test_a_bad_value_names_its_variable_and_file(settings_from, tmp_path):
    (tmp_path / ".env").write_text("KEEP_ALIVE=soon\n")
    with pytest.raises(YardError, match=r"KEEP_ALIVE in \.env is 'soon': expected a duration"):
        settings_from()


@pytest.mark.parametrize(
    ("variables", "field", "value"),
    [
        ({"LOCALAI_MAX_ACTIVE_BACKENDS": "2"}, "max_loaded_models", 2),
        ({"SINGLE_ACTIVE_BACKEND": "true"}, "max_loaded_models", 1),
        ({"WATCHDOG_IDLE": "true"}, "keep_alive_s", 900),
        ({"WATCHDOG_IDLE": "true", "WATCHDOG_IDLE_TIMEOUT": "1m"}, "keep_alive_s", 60),
        ({"WATCHDOG_IDLE": "false", "WATCHDOG_IDLE_TIMEOUT": "1m"}, "keep_alive_s", math.inf),
        ({"WATCHDOG_IDLE": "false", "KEEP_ALIVE": "7"}, "keep_alive_s", 7),
        ({"WATCHDOG_BUSY_TIMEOUT": "10s"}, "stall_timeout_s", 10),
        ({"LOCALAI_LOG_LEVEL": "debug"}, "debug", True),
        ({"UPLOAD_LIMIT": "100"}, "upload_limit_bytes", 100 << 20),
    ],
)
def test_localai_names(settings_from, variables, field, value):
    assert getattr(settings_from(**variables)[0], field) == value


def test_retired_and_misspelt_variables_get_one_note_each(settings_from):
    _, notes = settings_from(
        BUILD_TYPE="cublas", GO_TAGS="tts", REBUILD="true", LLAMAYARD_KEEPALIVE="1", HOME="/"
    )
    assert [note.split()[0] for note in notes] == ["BUILD_TYPE", "GO_TAGS", "REBUILD", "LLAMAYARD_KEEPALIVE"]
    assert "did you mean LLAMAYARD_KEEP_ALIVE" in notes[-1]


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[3] / "docs/settings.md").read_text()
    assert [row.name for row in ROWS.values() if f"`{row.name}`" not in manual] == []
