"""What `shoal check` says of configs that would mislead, and what their tests can say."""

import re

import pytest

from shoald.backtest.check_report import review
from shoald.config import ConfigError, load
from shoald.pipeline import Pipeline
from tests.decide.driver import HOUR, Driver, config_of, rule

HOOK = '[action.hook]\nkind = "webhook"\nurl = "http://a/"\n'
QUIET = '[governor]\nquiet_hours = "23:00-07:00"\n'
FIX = '[action.fix]\nkind = "log"\nlimit = "2/1h"\nexhausted = "page"\n'
ESCALATE = 'escalate = { after = "15m", action = "page" }\n'
SHARE = 'count_over(log, "2m") >= 2 and count_over(log > 0, "2m") / count_over(log, "2m") > 0.5'
SUM = 'sum_over(log["status"], "1h") > 200'
LATE = 'age(export) > "6h"'
PERSIST = '[board]\npersist = ["exp*"]\n'
CERT = '[capture.cert]\nkind = "command"\nargv = ["true"]\nevery = "1h"\n'
ACCESS = """[capture.log]
kind = "tail"
path = "a.log"
only = "GET"
pattern = '^(?P<host>\\S+) GET (?P<status>\\d+)'
"""
UNRATIONED = HOOK + "disturbs = true\nrationed = false\n"


def report(text):
    return "\n".join(review(Pipeline.compile(config_of(text))).lines)


def digest(at):
    return f'{QUIET}digest = {{ at = "{at}", action = "page" }}\n' + rule("x", action="page")


@pytest.mark.parametrize(
    ("text", "warning", "mended"),
    [
        (
            QUIET + rule("x", action="hook") + HOOK,
            r"nothing is held by quiet_hours.*\[action.hook\]",
            QUIET + rule("x", action="hook") + HOOK + "disturbs = true\n",
        ),
        (
            QUIET + rule("x", action="page", urgent=True),
            "every rule is urgent",
            "[governor]\nquiet_hours = false\n" + rule("x", action="page", urgent=True),
        ),
        (HOOK + 'recipient = "ana"\n', "`recipient` does nothing", HOOK),
        (HOOK + "rationed = false\n", "`rationed` does nothing", HOOK),
        (
            "[governor]\nper_day = 5\n" + rule("x", action="hook") + UNRATIONED,
            "nothing is held by per_day, because of `rationed = false`",
            QUIET + rule("x", action="hook") + UNRATIONED,
        ),
        (digest("07:30"), 'write at = "07:00"', digest("07:00")),
        (FIX + rule("x", action="fix"), "add repeat", FIX + rule("x", action="fix", repeat="5m")),
        (
            FIX + rule("x", action="fix", repeat="5m", resolved="page"),
            "never told: in place of `exhausted`",
            FIX + rule("x", action="fix", repeat="5m", resolved="page") + ESCALATE,
        ),
        (
            ACCESS + rule(SUM),
            r"""add clear = 'count_over\(log\["status"\], "1h"\) == 0 or not sum_over""",
            ACCESS + rule(SUM, clear=f'count_over(log["status"], "1h") == 0 or not {SUM}'),
        ),
        (CERT + rule('cert["time"] - now() < 14'), '"14d"', CERT + rule('cert - now() < "14d"')),
        (CERT + rule("2 < age(cert)"), '"2h"', CERT + rule("2 < age(x) or cert - now() < 0")),
        (rule('time_until(x, 9, "1h") < 4'), '"4h"', rule('time_until(x, 9, "1m") < 4')),
        (rule(LATE), r'add persist = \["export"\]', PERSIST + rule(LATE)),
        (
            PERSIST + rule(LATE, schedule="0 3 * * *"),
            r"not exists\(export\)",
            PERSIST + rule(f"not exists(export) or {LATE}", schedule="0 3 * * *"),
        ),
    ],
)
def test_a_pitfall_is_warned_of_until_it_is_mended(text, warning, mended):
    assert re.search(f"warning: .*{warning}", report(text))
    assert "warning" not in report(mended)


@pytest.mark.parametrize(
    "when", [SHARE, 'avg_over(log > 0, "2m") > 0.5 and 1 < count_over(log, "2m")']
)
def test_the_clear_that_is_suggested_for_a_share_takes_no_silence_for_recovery(when):
    text = rule(when, resolved="note")
    text += re.search("add (clear = .*)", report(text))[1] + "\n"
    assert "warning" not in report(text)
    run = Driver(text).set(0, log=1).set(1, log=1).until(HOUR)
    assert run.set(HOUR, log=0).set(HOUR + 1, log=0).story == [(1, "act"), (HOUR + 1, "resolved")]


def checked(text, inputs, expect):
    return report(f'{text}[[test]]\nuntil = "30m"\ninputs = [{inputs}]\nexpect = [{expect}]\n')


def test_a_test_can_expect_the_action_of_exhausted():
    text = FIX + rule("x", action="fix", repeat="5m")
    expect = '{ rule = "r", action = "page", outcome = "act", message = "limit", count = 1 }'
    said = checked(text, "{ at = 0, set = { x = 1 } }", expect)
    assert "page runs instead" in said
    assert said.endswith("test 1: passed")


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("a GET 503", "passed"),
        (r"a GET 503\nnoise\n", "passed"),
        ("a GET oops", "capture log, at 0s: the pattern does not match 'a GET oops'"),
    ],
)
def test_a_test_can_repeat_a_raw_line(line, ending):
    text = ACCESS + rule("""count_over(log["status"] >= 500, "1m") >= 20""", by='log["host"]')
    inputs = f'{{ at = 0, repeat = 20, set = {{ log = "{line}" }} }}'
    assert checked(text, inputs, '{ rule = "r", count = 1 }').endswith(ending)
    with pytest.raises(ConfigError, match="goes on after `until`"):
        checked(text, '{ at = 0, repeat = 20, every = "1h" }', '{ rule = "r" }')


def test_a_test_that_writes_a_key_in_vain_is_warned_of():
    said = checked(rule("access"), "{ at = 0, set = { acess = 1 } }", '{ rule = "r", count = 0 }')
    assert said.endswith('warning: no rule reads the key "acess"; did you mean "access"?')


def test_an_error_in_a_test_says_where_and_when():
    said = checked(rule("1 / x"), '{ at = "2m", set = { x = 0 } }', '{ rule = "r", count = 0 }')
    assert said.endswith("r: `when` fails: division by zero (at 2m)")


def test_variables_come_from_the_units_file_and_all_that_are_missing_are_named(
    tmp_path, monkeypatch
):
    path, names = tmp_path / "shop.toml", [f"SHOP_{letter}" for letter in "ABCDE"]
    argv = [f"${{{name}}}" for name in names]
    path.write_text(f'name = "a"\n[action.a]\nkind = "command"\nargv = {["echo", *argv]}')
    with pytest.raises(ConfigError, match=f"no {', '.join(names)}: .*shop.env"):
        load(path)
    lines = [
        "SHOP_A=a b#c ",
        "# SHOP_A=no",
        r'SHOP_B="\"b\"\n"',
        "SHOP_C='c\\'",
        "SHOP_D=",
        "SHOP_E=no",
    ]
    path.with_suffix(".env").write_text("\ufeff" + "\r\n".join(lines))
    monkeypatch.setenv("SHOP_E", "e")
    config = load(path)
    assert config.action["a"].argv[1:] == ("a b#c", r'"b"\n', "c\\", "", "e")
    assert config.hide("a b#c") == "${SHOP_A}"
