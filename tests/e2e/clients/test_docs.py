"""The examples of docs/clients.md, run as they stand."""

import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[3] / "docs" / "clients.md").read_text()
SHARED, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.split()[1])
def test_example_prints_an_answer(chat_server, example, capsys):
    code = (SHARED + example).replace("http://127.0.0.1:8080", chat_server.url)
    assert chat_server.url in code
    exec(code, {"__name__": "example"})
    assert capsys.readouterr().out.strip()
