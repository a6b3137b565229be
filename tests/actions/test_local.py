"""`log`, `set`, `python`, dry runs, and the fields that every action has."""

import logging
import sys
import uuid

import pytest

from shoal.tasks import Permanent
from shoald.config import ConfigError, parse
from tests.support import eventually


def test_log_writes_the_message_as_it_is(action, caplog):
    action('kind = "log"\nlevel = "error"')("100% of %s {rule}")
    [record] = caplog.records
    assert (record.levelname, record.message, record.task_id) == (
        "ERROR",
        "100% of %s {rule}",
        "d1",
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("", "disk full"),
        ("value = true", True),
        ("value = { level = 2 }", {"level": 2}),
        ('value = "{cpu * 2}"', 3.0),
        ('value = "at {cpu}"', "at 1.5"),
    ],
)
def test_set_writes_a_value_of_the_right_type(action, board, field, value):
    action(f'kind = "set"\nkey = "alarm.{{rule}}"\n{field}')(inputs={"cpu": 1.5})
    assert board["alarm.disk"] == value


def test_set_takes_a_ttl(action, board):
    assert action('kind = "set"\nkey = "alarm"\nttl = "20ms"')()["version"] > 0
    eventually(lambda: "alarm" not in board)


def test_text_cannot_steer_set_to_shoals_own_keys(action):
    with pytest.raises(Permanent, match="Shoal's own"):
        action('kind = "set"\nkey = "sh{message}"')("oal.daemon")


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_python_is_called_with_the_task(action, tmp_path, monkeypatch, keyword):
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = f"handler_{uuid.uuid4().hex}"
    (tmp_path / f"{module}.py").write_text(f"{keyword} do(task): return task.payload['message']")
    assert action(f'kind = "python"\ncall = "{module}:do"')() == "disk full"


def test_a_dry_run_only_logs(action, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    action('kind = "append"\npath = "out"', dry_run=True)()
    assert not (tmp_path / "out").exists()
    assert caplog.messages == ["dry run: would do do (append): disk full"]


def test_defaults_follow_the_kind(tmp_path):
    text = """name = "n"
    [action]
    a = { kind = "command", argv = ["true"], limit = "3/1h" }
    b = { kind = "notify", urls = ["json://127.0.0.1"] }"""
    a, b = parse(text, tmp_path).action.values()
    assert (a.attempts, a.disturbs, a.allowance) == (1, False, (3, 3600))
    assert (b.attempts, b.disturbs, b.allowance) == (88, True, None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('kind = "log"\nlimit = "3 an hour"', "limit: "),
        ('kind = "log"\nlimit = "0/1h"', "limit: "),
        ('kind = "log"\nexhausted = "do"', "exhausted: needs a `limit`"),
        ('kind = "log"\nlimit = "1/1h"\nexhausted = "doo"', 'exhausted: .*did you mean "do"'),
        ('kind = "log"\nlimit = "1/1h"\nexhausted = "do"', "exhausted: leads in a circle"),
        ('kind = "command"\nargv = ["echo", "{"]', r"argv\[1\]: "),
        ('kind = "command"\nargv = ["echo", "{age(x)}"]', r"argv\[1\]: cannot look back"),
        ('kind = "webhook"\nurl = "file:///tmp/x"', "url: is not an http"),
        ('kind = "webhook"\nurl = "http://a"\nheaders = { A = "1\\n2" }', "headers.A: "),
        ('kind = "notify"\nurls = ["me"]', "urls: "),
        ('kind = "set"\nkey = "{message}"', "key: must begin with fixed text"),
        ('kind = "python"\ncall = "f"', "call: "),
    ],
)
def test_a_mistake_is_refused_with_its_place(action, fields, message):
    with pytest.raises(ConfigError, match=f"^action.do.{message}"):
        action(fields)


def test_async_python_actions_share_one_event_loop(action, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = f"client_{uuid.uuid4().hex}"
    (tmp_path / f"{module}.py").write_text(
        "import asyncio\nasync def do(task): return asyncio.get_running_loop()"
    )
    do = action(f'kind = "python"\ncall = "{module}:do"')
    assert do(id="1") is do(id="2")
