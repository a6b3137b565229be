"""No rule can hold the others up for long."""

import ctypes
import os
import signal
import time

import pytest

from shoal import time_limit
from shoald.backtest.replay import Backtest, InputStep
from shoald.pipeline import Pipeline
from tests.daemon.harness import Daemon
from tests.decide.driver import ACTIONS, NOON, config_of, rule
from tests.decide.live import messages

SENTENCE = "An ordinary sentence with a good many words in it ends with a full stop."
BACKTRACKS = r'matches(x, r"^(\w+\s?)+$")'


@pytest.mark.parametrize(
    "slow",
    [
        rule(BACKTRACKS, "slow"),
        rule(f'count_over({BACKTRACKS}, "1m") > 5', "slow"),
        rule("x", "slow", message=f"{{{BACKTRACKS}}}"),
        rule("x", "slow", value=BACKTRACKS),
        rule("any(" * 6 + "False" + " for c in x)" * 6, "slow"),
    ],
)
def test_a_slow_rule_is_skipped_on_that_event_and_named(slow, monkeypatch):
    monkeypatch.setattr(time_limit, "LIMIT_SECONDS", 0.03)
    backtest = Backtest(Pipeline.compile(config_of(slow + rule("x", "quick"))))
    assert "quick" in [r["rule"] for r in backtest.run([InputStep(NOON, {"x": SENTENCE})])]
    assert list(backtest.first_errors) == ["slow"]
    assert "was skipped there" in backtest.first_errors["slow"]
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


@time_limit.time_limited
def limited(function):
    return time_limit.call_blocking(function)


@pytest.mark.timeout(60, method="thread")  # which leaves the alarm signal free
def test_a_pause_is_not_counted_against_a_call(monkeypatch):
    monkeypatch.setattr(time_limit, "LIMIT_SECONDS", 0.1)
    if not (child := os.fork()):
        try:
            with time_limit.enforced():
                limited(lambda: (os.kill(os.getpid(), signal.SIGSTOP), time.sleep(0.02)))
            os._exit(0)
        finally:
            os._exit(1)
    os.waitpid(child, os.WUNTRACED)
    time.sleep(0.3)  # the pause
    os.kill(child, signal.SIGCONT)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.timeout(60, method="thread")
def test_compiled_code_that_waits_through_signals_is_reported_as_it_returns(monkeypatch):
    monkeypatch.setattr(time_limit, "LIMIT_SECONDS", 0.03)
    with time_limit.enforced(), pytest.raises(time_limit.TooSlow):
        limited(lambda: ctypes.CDLL(None).system(b"sleep 0.3"))


def test_the_daemon_names_a_slow_rule_which_still_takes_later_events(tmp_path, board_name):
    text = rule(BACKTRACKS, "slow", on="each") + ACTIONS
    with Daemon(tmp_path, board_name, text) as daemon:
        daemon.board.set("x", SENTENCE)
        daemon.board.set("x", "two words")
        assert messages(daemon.board, 1) == ["slow: two words"]
        assert daemon.board["shoal.alert"]["message"].startswith("slow: `when` fails: it took over")
