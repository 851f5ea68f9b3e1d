"""Variables in .env files, the user's own file, and keys that would be lost."""

import json
import os

import click
import pytest
from click.testing import CliRunner

from gateway.cli import main
from gateway.cli.options import with_settings
from gateway.errors import YardError
from gateway.settings import sources, values
from tests.support.server import clean_environment, llamayard

SECRET = "s3cret"


@pytest.fixture
def read(tmp_path):
    def read(text="", flags=None, **variables):
        (tmp_path / ".env").write_text(text + "\n")
        return sources.read(sources.Sources(flags or {}, variables, tmp_path))

    return read


@pytest.fixture
def process(tmp_path, monkeypatch):
    """This process, in an empty folder and with no settings. Whatever a load exports is undone."""
    before, clean = dict(os.environ), clean_environment(ADDRESS="127.0.0.1:0", HOME=tmp_path / "home")
    monkeypatch.chdir(tmp_path)
    os.environ.clear()
    os.environ.update(clean)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("API_KEY=${TEAM}", ("t1", "t2")),
        ("API_KEY=$TEAM", ("t1", "t2")),
        ('API_KEY="a,$TEAM"', ("a", "t1", "t2")),
        ("API_KEY='${TEAM}'", ("t1", "t2")),
        ("mine=m\nAPI_KEY=$mine", ("m",)),
        ("TEAM=own\nAPI_KEY=sk-${TEAM}", ("sk-own",)),
        ("API_KEY=${UNSET:-d}", ("d",)),
        ("API_KEY=${UNSET:-$TEAM}", ("t1", "t2")),
        ("API_KEY=${TEAM:?set it}", ("t1", "t2")),
        ('API_KEY=["a","b"]', ("a", "b")),
        ("""API_KEY='[ "a b", "c,d" ]' # two""", ("a b", "c,d")),
        ("API_KEY=a, b,", ("a", "b")),
        ("API_KEY=pa$word", ("pa$word",)),
        ("API_KEY=k3$QZ!x,k4$Q", ("k3$QZ!x", "k4$Q")),
        ("API_KEY=$Q7!x,a$_", ("$Q7!x", "a$_")),
        ("API_KEY=a$(b)c,d${e", ("a$(b)c", "d${e")),
        ("API_KEY=[x9`", ("[x9`",)),
        ("API_KEY=`x9", ("`x9",)),
        ("API_KEY=pa$$WORD", ("pa$$WORD",)),
        ("API_KEY='pa$TEAM'", ("pa$TEAM",)),
        (r"API_KEY=pa\$TEAM", ("pa$TEAM",)),
        ("API_KEY=YQ/b+c#d==", ("YQ/b+c#d==",)),
        ("API_KEY=old\nAPI_KEY=new", ("new",)),
        ("API_KEY=a\nOTHER=${UNSET}", ("a",)),
        ("OPENAI_API_KEY=a\nAPP_KEY=b\n# API_KEY=c", ()),
        ("URL=https://a.example/?API_KEY=a\nFLAGS=-e OPENAI_API_KEY=b", ()),
    ],
)
def test_keys_as_people_write_them(read, text, keys):
    assert read(text, TEAM="t1,t2")[0].api_keys == keys


@pytest.mark.parametrize("name", ["API_KEY", "ADMIN_KEY"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("KEY=${TEAM}", "uses the variable TEAM, which is not set"),
        ("LOCALAI_KEY=$TEAM", "TEAM, which is not set"),
        ("KEY=$team", "team, which is not set"),
        ("KEY=s3cret,${TEAM}", "TEAM, which is not set"),
        ("KEY=sk-${BLANK}", "BLANK, which is empty"),
        ("A=${TEAM}x\nKEY=$A", "TEAM, which is not set"),
        ("KEY=${TEAM}\nTEAM=s3cret", "TEAM, which is not set"),
        ("KEY=${TEAM:-}", "is empty"),
        ("KEY=${TEAM:?s3cret}", "TEAM, which is not set"),
        ("KEY=${TEAM", "does not start"),
        ("KEY=$(cat s3cret)", "command"),
        ("KEY=`cat s3cret`", "command"),
        ("KEY='$TEAM'", "nothing has expanded"),
        ("KEY=%TEAM%", "nothing has expanded"),
        ("KEY=,", "at least one key"),
        ("KEY=[]", "at least one key"),
        ('KEY=[""]', "at least one key"),
        ("KEY=[s3cret, b]", "expected a list"),
        ("KEY=['s3cret']", "expected a list"),
        ("KEY=[1234]", "expected a list"),
        ("KEY=\u201cs3cret\u201d", "quotes"),
        ("KEY=s3cret\u200b", "invisible"),
        ("KEY=s3cret\nKEY=", "is empty"),
        ("KEY", "is empty"),
        ("KEY s3cret", "line 1"),
        ("export KEY:s3cret", "line 1"),
        ("KEY+=s3cret", "not a setting"),
        ('"KEY"=s3cret', "not a setting"),
        ("\u200bKEY=s3cret", "not a setting"),
        ("$env:KEY=s3cret", "not a setting"),
        ("LOCALAI_KEY_FILE=/run/s3cret", "not a setting"),
        ("LLAMAYARD_KEYY=s3cret", "not a setting"),
        ("HF_TOKEN=abcKEY=s3cret", "part of the value of HF_TOKEN"),
        ('A="x\nKEY=s3cret\nB=y"', "part of the value of A"),
    ],
)
def test_a_key_that_would_be_lost_or_misread_is_refused(read, name, text, cause):
    with pytest.raises(YardError, match=cause) as failure:
        read(text.replace("KEY", name), BLANK="")
    assert ".env" in str(failure.value)
    assert SECRET not in str(failure.value)


@pytest.mark.parametrize("text", ["LOCALAI_APIKEY=a", "api-key=a", "LLAMAYARD_ADMIN_KEYS=a"])
def test_a_misspelt_key_is_refused_unless_the_key_is_set(read, text):
    with pytest.raises(YardError, match="not a setting"):
        read(text)
    assert read(text, API_KEY="b", ADMIN_KEY="c")[0].api_keys == ("b",)


@pytest.mark.parametrize(
    "given",
    [{"API_KEY": "${TEAM}"}, {"API_KEY": "$(cat key)"}, {"API_KEY": '"a,b"'}],
    ids=["unexpanded", "command", "quoted"],
)
def test_a_key_that_a_shell_or_a_service_manager_spoilt_is_refused(read, given):
    with pytest.raises(YardError, match=r"API_KEY|--api-key"):
        read(**given)


@pytest.mark.parametrize(
    ("given", "keys", "note"),
    [
        ({"flags": {"API_KEY": ""}}, (), "--api-key is blank"),
        ({"API_KEY": ""}, (), "API_KEY is blank"),
        ({"text": "APIKEY=a"}, (), "APIKEY in .env is not a setting, so the server starts without API_KEY"),
        ({"text": "ADMIN_KEY_FILE=a"}, (), "starts without ADMIN_KEY"),
        ({"API_KEY": "a b;c"}, ("a b;c",), "only a comma separates keys"),
    ],
)
def test_doubtful_keys_that_earlier_releases_took_get_a_warning(read, given, keys, note):
    settings, (noted,) = read(**given)
    assert settings.api_keys == keys
    assert note in noted


def test_an_empty_variable_gives_way_to_a_key_and_a_blank_line_is_only_noted(read):
    assert read("API_KEY=a", API_KEY="")[0].api_keys == ("a",)
    settings, notes = read("API_KEY= # fill this in", APIKEY="another program's")
    assert settings.api_keys == ()
    assert notes == ["API_KEY in .env is blank, so the server does not ask for that key"]


def test_a_file_that_cannot_be_read_is_refused_and_a_virtual_environment_is_not(tmp_path):
    (path := tmp_path / ".env").symlink_to("unmounted")
    assert "cannot be read" in str(sources.Sources({}, {}, tmp_path).faults[0].error)
    (tmp_path / "unmounted").write_bytes(b"#" * (2 << 20))
    assert "larger than 1 MiB" in str(sources.Sources({}, {}, tmp_path).faults[0].error)
    path.unlink()
    path.mkdir()
    assert sources.Sources({}, {}, tmp_path).faults == []


@pytest.mark.parametrize("text", ["$HOME/models", "${HOME}/models", '"$HOME/models"'])
def test_a_path_may_use_variables(read, text):
    assert str(read(f"MODELS_PATH={text}", HOME="/nowhere")[0].models_path) == "/nowhere/models"


def test_unset_variables_in_other_settings(read):
    settings, notes = read("THREADS=${CORES}")
    assert (settings.threads, len(notes)) == (0, 1)
    assert "CORES, which is not set" in notes[0]
    for text in ("MODELS_PATH=${DATA}/models", "CORS=true\nCORS_ALLOW_ORIGINS=${DATA}"):
        with pytest.raises(YardError, match="DATA, which is not set"):
            read(text)
    for path in ("$HOME/models", "~no-such-user/models"):
        with pytest.raises(YardError, match="MODELS_PATH is"):
            read(MODELS_PATH=path)


def test_dollars_in_json_and_brackets_in_hosts_are_plain_text(read):
    entry = {"overrides": {"template": {"chat": "{{range $i, $m := .M}}"}}}
    assert read(f"PRELOAD_MODELS={json.dumps([entry])}")[0].preload_models == (entry,)
    assert values.words("[::1],[fe80::1]:80") == ("[::1]", "[fe80::1]:80")


def test_lines_that_double_each_other_are_cut_short(read):
    with pytest.raises(YardError, match="more than 1 MiB"):
        read("A=x\n" + "A=$A,$A\n" * 60 + "API_KEY=$A")


@pytest.mark.parametrize(
    ("variable", "folder"), [("HOME", ".config/llamayard"), ("XDG_CONFIG_HOME", "llamayard")]
)
def test_the_users_file_comes_last(read, tmp_path, variable, folder):
    (own := tmp_path / "home" / folder).mkdir(parents=True)
    (own / ".env").write_text("LLAMAYARD_THREADS=1\nMAX_QUEUE=1\nMODELS_PATH=/m\nTEAM=t\n")
    (tmp_path / "localai.env").write_text("MAX_QUEUE=2\n")
    settings, _ = read("THREADS=3\nAPI_KEY=$TEAM", **{variable: str(tmp_path / "home")})
    assert (settings.threads, settings.max_queue, str(settings.models_path)) == (3, 2, "/m")
    assert settings.api_keys == ("t",)


def test_a_second_load_sees_the_files_as_they_are_now(process, tmp_path):
    os.environ["MINE"] = "shell"
    (path := tmp_path / ".env").write_text("TEAM=a\nAPI_KEY=$TEAM\nADMIN_KEY=x\nHF_TOKEN=1\nMINE=file\n")
    assert sources.load({})[0].api_keys == ("a",)
    assert (os.environ["HF_TOKEN"], os.environ["MINE"], os.environ.get("API_KEY")) == ("1", "shell", None)
    path.write_text("API_KEY=$TEAM\nHF_TOKEN=2\n")
    with pytest.raises(YardError, match="TEAM, which is not set"):
        sources.load({})
    assert os.environ["HF_TOKEN"] == "1"
    path.write_text("API_KEY=b\nHF_TOKEN=2\nLOCALAI_FOR_A_BACKEND=3\n")
    settings, _ = sources.load({})
    assert os.environ["LOCALAI_FOR_A_BACKEND"] == "3"
    assert (settings.api_keys, settings.admin_keys) == (("b",), ())
    assert (os.environ["HF_TOKEN"], os.environ["MINE"], os.environ.get("TEAM")) == ("2", "shell", None)


@pytest.mark.parametrize(
    ("text", "stops"),
    [
        ("DEBUG=myapp:*\nTHREADS=auto\nCORS=https://a.example\nAPI_KEY=\nAPIKEY=a", False),
        ("source other.env\nDEBUG='a", False),
        ("LLAMAYARD_DEBUG=myapp:*", True),
        ("MODELS_PATH=$DATA/models", True),
        ("MODELS_PATH='a", True),
        ("CONFIG_FILE=$DATA/a.yaml", True),
    ],
)
def test_a_bad_bare_value_stops_only_a_command_that_uses_it(process, tmp_path, text, stops):
    (tmp_path / ".env").write_text(text)
    assert CliRunner().invoke(main, ["ls"]).exit_code == stops


def test_a_good_value_is_found_behind_another_projects(process, tmp_path):
    os.environ["DEBUG"] = "myapp:*"
    (tmp_path / ".env").write_text("DEBUG=true")
    command = click.command()(with_settings("ADDRESS")(lambda settings: click.echo(settings.debug)))
    assert CliRunner().invoke(command).output == "True\n"


def test_serve_refuses_a_lost_key_and_doctor_says_why(tmp_path):
    (tmp_path / ".env").write_text("API_KEY=${TEAM_KEYS}\nDEBUG=myapp:*\n")
    cause = "API_KEY in .env uses the variable TEAM_KEYS, which is not set"
    done = llamayard("serve", cwd=tmp_path, timeout_s=60)
    assert (done.returncode, cause in done.stderr) == (1, True)
    done = llamayard("doctor", "--json", cwd=tmp_path)
    found = [each for each in json.loads(done.stdout) if each["check"] == "settings"]
    assert (done.returncode, [each["status"] for each in found]) == (1, ["error", "error"])
    assert cause in found[0]["message"]


@pytest.mark.parametrize(
    ("variables", "mib"),
    [({}, 100), ({"UPLOAD_LIMIT": "15"}, 15), ({"UPLOAD_LIMIT": "1", "AUDIO_UPLOAD_LIMIT": "30"}, 30)],
)
def test_the_audio_limit_follows_an_upload_limit_that_is_set(read, variables, mib):
    assert read(**variables)[0].audio_upload_limit_bytes == mib << 20
