import re
from pathlib import Path

from gateway.errors import STATUS

API_PAGE = Path(__file__).parents[2] / "docs/api.md"


def test_the_docs_list_each_error_code_once_with_its_status():
    rows = re.findall(r"^\| (\d{3}) \| `(\w+)` \|", API_PAGE.read_text(), re.MULTILINE)
    assert sorted((code, int(status)) for status, code in rows) == sorted(STATUS.items())
