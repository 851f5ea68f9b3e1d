import json
import os
import pty
import select
import socket
import subprocess
import sys

from tests.support.server import LLAMAYARD, clean_environment, llamayard, wait_for

HEAVY = {"grpc", "numpy", "httpx", "pydantic", "llama_cpp", "ray", "rich"}


def imported_by(code, cwd):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=cwd, capture_output=True, text=True, check=True
    )
    return set(result.stdout.splitlines()[-1].split())


def test_help_imports_nothing_heavy(tmp_path):
    assert imported_by("from gateway.cli import main; main(['--help'])", tmp_path) & HEAVY == set()


def test_the_gateway_imports_no_model_library(tmp_path):
    assert (
        imported_by("import gateway.server", tmp_path) & {"llama_cpp", "ray", "numpy", "llguidance"} == set()
    )


def test_every_listed_command_has_help(tmp_path):
    names = [
        line.split()[0]
        for line in llamayard("--help", cwd=tmp_path).stdout.split("Commands:\n")[1].splitlines()
    ]
    assert {"serve", "pull", "run", "ls", "ps", "stop", "rm", "check", "convert", "doctor", "crashes"} <= set(
        names
    )
    for name in names:
        assert llamayard(name, "--help", cwd=tmp_path).stdout.startswith(f"Usage: llamayard {name}")


def test_a_bad_flag_or_a_taken_port_is_one_clear_line(tmp_path):
    result = llamayard("serve", "--keep-alive", "soon", cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "--keep-alive is 'soon'" in result.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = llamayard("serve", "--address", f"127.0.0.1:{taken.getsockname()[1]}", cwd=tmp_path)
    assert result.returncode == 1
    assert "Address already in use" in result.stderr


def test_serve_takes_localai_flags(serve):
    server = serve(
        "--f16", "--debug", "--api-keys", "a", "--api-keys=b", "--context-size", "700", "--cors=false"
    )
    assert "F16 is ignored" in server.log
    assert [server.http.get("/version", headers={"x-api-key": key}).status_code for key in "abc"] == [
        200,
        200,
        401,
    ]
    server.stop()
    assert server.process.returncode == 0


def test_ls_run_ps_and_stop_against_a_server(serve):
    server = serve(API_KEY="k")
    server.add_scripted("quick", {"tokens": ["one\u2028", "\x1b[2Jtwo\n", "three"]})
    assert [model["name"] for model in json.loads(server.cli("ls", "--json").stdout)] == ["quick"]
    assert server.cli("run", "quick", "Hi").stdout == "one\\u2028\\x1b[2Jtwo\nthree\n"
    assert server.cli("ps").stdout.splitlines()[1].split()[:2] == ["quick", "ready"]
    assert server.cli("stop", "quick").stdout == "Stopped quick.\n"
    wait_for(lambda: json.loads(server.cli("ps", "--json").stdout) == [])
    missing = server.cli("run", "other", "Hi")
    assert missing.returncode == 1
    assert "other" in missing.stderr


def test_piped_input_goes_before_the_prompt_and_a_silent_pipe_is_not_waited_for(serve):
    server = serve()
    server.add_scripted("mirror", {"echo": True})
    assert (
        '"A long text\\n\\nSum it up"' in server.cli("run", "mirror", "Sum it up", stdin="A long text").stdout
    )

    command = [*LLAMAYARD, "run", "mirror", "Alone", "--address", f"127.0.0.1:{server.port}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=server.folder, env=clean_environment(), text=True, **pipes) as run:
        assert run.wait(60) == 0
        assert '"Alone"' in run.stdout.read()
        assert "no piped input came" in run.stderr.read()


def test_without_a_server_ls_reads_the_folder_run_starts_its_own_and_ps_says_so(serve):
    server = serve(start=False)
    server.add_scripted("quick")
    options = {"cwd": server.folder, "env": server.env}
    assert llamayard("ls", **options).stdout.splitlines()[1].startswith("quick")
    assert llamayard("run", "quick", stdin="Hi", **options).stdout == "Hello there\n"
    assert "llamayard serve" in llamayard("ps", **options).stderr


def test_crashes_are_shown_with_and_without_the_server(serve):
    server = serve()
    server.add_scripted("doomed", {"exit_after": 1, "signal": "SIGSEGV"})
    server.chat("doomed")
    (report,) = json.loads(server.cli("crashes", "--json").stdout)
    server.stop()
    assert report["remedy"] in server.cli("crashes").stdout
    assert "scripted.py" in server.cli("crashes", report["id"]).stdout


def test_the_terminal_chat_keeps_its_history(serve):
    server = serve()
    server.add_scripted("mirror", {"echo": True})
    terminal, device = pty.openpty()
    command = [*LLAMAYARD, "run", "mirror", "--address", f"127.0.0.1:{server.port}"]
    with subprocess.Popen(
        command, stdin=device, stdout=device, cwd=server.folder, env=clean_environment()
    ) as chat:

        def enter(line):
            os.write(terminal, line)
            screen = b""
            while not screen.endswith(b">>> "):
                assert select.select([terminal], [], [], 60)[0], screen
                screen += os.read(terminal, 65536)
            return screen

        try:
            enter(b"")
            enter(b"apricot\n")
            assert b"apricot" in enter(b"banana\n")
            enter(b"/clear\n")
            assert b"apricot" not in enter(b"cherry\n")
            os.write(terminal, b"/bye\n")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
