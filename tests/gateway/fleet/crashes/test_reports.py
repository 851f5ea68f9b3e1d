import json
import os

from gateway.fleet.crashes import reports


def report(number, **fields):
    blank = dict.fromkeys(("model", "signal", "phase", "cause", "remedy", "log_tail", "stack"), "")
    return {"version": 1, "id": f"crash-{number:04}", "time": f"{number:04}", **blank, **fields}


def test_only_the_newest_are_kept_and_only_for_their_owner(tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "MAX_REPORTS", 3)
    for number in range(5):
        reports.write_report(tmp_path, report(number))
    assert reports.read_reports(tmp_path) == [report(4), report(3), report(2)]
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("crashes/*")] == [0o600] * 3


def test_damaged_and_later_files_are_passed_over(tmp_path):
    reports.write_report(tmp_path, report(1))
    reports.write_report(tmp_path, report(2, version=2))
    for name, content in enumerate([b"", b'{"version": 1', b"[]", b"\xff", b'{"version": 1}']):
        (tmp_path / "crashes" / f"crash-bad{name}.json").write_bytes(content)
    assert reports.read_reports(tmp_path) == [report(1)]


def test_a_folder_that_cannot_be_written_costs_a_warning(tmp_path, caplog):
    (tmp_path / "crashes").write_text("a file")
    reports.write_report(tmp_path, report(1))
    assert "Check STATE_PATH" in caplog.text
    assert reports.read_reports(tmp_path) == []


def test_an_odd_report_does_not_take_the_list_with_it(tmp_path):
    reports.write_report(tmp_path, report(1, cause="cut \ud83d"))
    start = json.dumps(report(2))[:-1]
    odd = [f'{start}, "a": {"[" * depth}{"]" * depth}}}' for depth in (900, 100_000)]
    odd += [f'{start}, "a": {number}}}' for number in ("NaN", "1e999", "9" * 5000)]
    odd += [json.dumps(report(2, id=[])), json.dumps(report(2, cause="a" * reports.MAX_REPORT_BYTES))]
    for number, text in enumerate(odd):
        (tmp_path / f"crashes/crash-odd{number}.json").write_text(text)
    os.mkfifo(tmp_path / "crashes/crash-pipe.json")
    assert reports.read_reports(tmp_path) == [report(1, cause="cut \ufffd")]
