"""Configs that are valid and cannot work, and those whose mistake cannot be seen."""

import pytest

from shoald.backtest.check_report import review
from shoald.config import ConfigError, odd_spaces, parse
from shoald.pipeline import Pipeline

START = """name = "a"
[capture.home]
kind = "mqtt"
topics = ["z/+", "all/#"]
[capture.log]
kind = "tail"
path = "a.log"
[action.do]
kind = "log"
"""
RULE = '[[rule]]\nname = "r"\naction = "do"\n'
HOOK = '[action.hook]\nkind = "webhook"\nurl = "http://a/{rule}"\n'


def warnings(text, directory):
    lines = review(Pipeline.compile(parse(START + text, directory))).lines
    return "\n".join(line for line in lines if "warning" in line)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (RULE + 'when = "home.z.door.contact"', 'payload is home.z.door["contact"]'),
        (RULE + 'when = "home.y"', "has no topic that gives"),
        (RULE + 'when = "a"\nmessage = "{log.level}"', 'log["level"]'),
        (RULE + 'when = "it"\nfor_each = "disks"', '"disks.*"'),
        (RULE + 'when = "it"\nfor_each = "home/z/+"', '"home.z.*"'),
        (RULE + 'when = "it"\nfor_each = "log.*"', "no key that matches"),
        (RULE + 'when = "a"\nactions = ["do"]', "no [llm] to choose"),
        (RULE + 'when = "a"\ncontext = ["host.*"]', "not patterns"),
        (RULE + 'when = "a"\nattach = ["cam.*"]', "not patterns"),
        (HOOK + 'headers = { X = "{rule}" }', "`headers` is no template"),
        (HOOK + 'body = { text = "{mesage}" }', 'did you mean "message"?'),
        (HOOK + 'body = "{Rule}"', 'did you mean "rule"?'),
        ('[action.a]\nkind = "append"\npath = "{rule}.log"', "`path` is no template"),
        (HOOK + 'body = "{it}"\n' + RULE + 'when = "a"\nresolved = "hook"', "needs a `for_each`"),
    ],
)
def test_what_cannot_work_is_warned_of(tmp_path, text, warning):
    assert warning in warnings(text, tmp_path)


def test_what_can_work_is_not(tmp_path):
    rule = 'when = "it and home.z.door and home.all.a.b"\nfor_each = "home.z.*"'
    assert not warnings(HOOK + RULE + rule, tmp_path)
    keys = 'body = "{store} {temp} {state}"\n'
    assert not warnings(HOOK + keys + RULE + 'when = "store"', tmp_path)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('on_failure = "do"', "circle: do -> do"),
        ('on_failure = "hook"\n' + HOOK + 'limit = "1/h"\nexhausted = "do"', "do -> hook -> do"),
        ('on_failure = "dp"', 'no action "dp"'),
        ('result = "shoal"', "Shoal's own"),
        ('result = "a*"', "start of a key"),
        ('level\u00a0= "info"', "line 10 has a no-break space"),
        ('level = "info\u00a0"', "line 10 has a no-break space"),
        (RULE + 'when = "a\u202f> 1"', "line 13 has a narrow no-break space"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, why):
    with pytest.raises(ConfigError, match=why):
        parse(START + text, tmp_path)


def test_a_no_break_space_in_a_valid_config_is_named_unless_it_is_prose():
    text = '# a\u00a0b\nmessage = "5\u00a0°C"\nargv = ["a\u00a0b"]'
    assert [warning[:6] for warning in odd_spaces.warnings(text)] == ["line 3"]
