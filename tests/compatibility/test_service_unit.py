import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.cli.serve import serve
from gateway.cli.service.systemd import Systemd

SAMPLE = Path(__file__).with_name("samples") / "llamayard-1.service"


@pytest.mark.slow
def test_a_unit_of_format_1_is_recognised_and_its_command_still_runs():
    manager = Systemd(system=False)
    manager.path = SAMPLE
    manager.check_is_ours()

    _, *command = shlex.split(re.search(r"ExecStart=(.*)", SAMPLE.read_text())[1])
    start = command.index("serve") + 1
    assert serve.make_context("serve", command[start:]).params["install"] == ("smollm2",)
    subprocess.run([sys.executable, *command[:start], "--help"], check=True, capture_output=True)
