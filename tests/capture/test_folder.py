"""The `folder` capture."""

import os

import pytest

from shoald.kinds.capture import folder
from tests.support import eventually

FIELDS = 'kind = "folder"\npath = "inbox"'


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(folder, "_QUIET_SECONDS", 0.0)
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def test_a_half_written_file_is_reported_holds_up_no_other_and_is_read_when_whole(run, inbox):
    (inbox / "a.json").write_text('{"id": ')
    (inbox / "b.json").write_text('{"id": "é"}', encoding="utf-8-sig")
    (inbox / "c.tmp").write_text("{}")
    running = run(FIELDS)
    running.expect([{"id": "é"}])
    (alert,) = eventually(running.alerts)
    assert "a.json is passed over" in alert
    with (inbox / "a.json").open("a") as file:
        file.write("1}")
    running.expect([{"id": "é"}, {"id": 1}])
    eventually(lambda: sorted(os.listdir(inbox)) == ["a.json.done", "b.json.done", "c.tmp"])


def test_a_file_stays_until_the_rules_have_seen_it_and_a_restart_does_not_repeat_it(run, inbox):
    (inbox / "a.json").write_text("[1]")
    running = run(FIELDS, read_by_rule="x")
    running.expect([[1]])
    running.stop()
    assert os.listdir(inbox) == ["a.json"]
    running.start()
    assert running.consume() == [[1]]
    eventually(lambda: os.listdir(inbox) == ["a.json.done"])
    (inbox / "a.json").write_text("[2]")
    running.expect([[1], [2]])
