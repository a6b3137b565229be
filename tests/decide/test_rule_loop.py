"""The rule loop and its sender, stepped by hand: no thread, and no waiting."""

import time
from contextlib import closing

import pytest

from shoal import BoardFull, TaskBus
from shoald import rule_client
from shoald.decision import _outbox, _sender
from shoald.decision._rule_loop import LoopStatus, RuleLoop
from shoald.process import rule_keys
from tests.decide.driver import HOUR, rule
from tests.decide.live import EACH, process_of, records, tasks
from tests.support import eventually


class AheadClock:
    """The board stamps writes with the real time, so this runs ahead of it."""

    ahead = 0.0

    def time(self):
        return time.time() + self.ahead

    def monotonic(self):
        return time.monotonic() + self.ahead


def started(board, folder, text, clock=time):
    loop = RuleLoop(*process_of(board, folder, text), clock)
    assert loop.step() is LoopStatus.UP_TO_DATE
    return closing(loop)


def test_a_timer_runs_on_the_clock_that_is_given(board, tmp_path):
    clock = AheadClock()
    with started(board, tmp_path, rule("x", for_="1h"), clock) as loop:
        board.set("x", 1)
        clock.ahead = HOUR - 60
        loop.step()
        assert not records(board)
        clock.ahead = loop.next_timer - time.time() + 0.001
        loop.step()
        assert [record["outcome"] for record in records(board)] == ["act"]


def test_the_loop_leaves_the_disk_to_the_sender_of_this_process_or_the_next(board, tmp_path):
    text = rule("x", action="page", message="once")
    with started(board, tmp_path, text) as loop:
        board.set("x", 1)
        loop.step()
    assert (len(records(board)), tasks(board), list(tmp_path.glob("*.db"))) == (1, [], [])
    with started(board, tmp_path, text) as loop:
        assert loop.sender.step(0.0)
        assert not loop.sender.has_work()
    assert (len(records(board)), tasks(board)) == (1, ["once"])
    assert not board.keys(rule_keys.OUTBOX + "*")


def test_a_full_outbox_stops_the_loop_until_the_sender_has_run(board, tmp_path, monkeypatch):
    monkeypatch.setattr(_sender, "MAX_BACKLOG", 1)
    with started(board, tmp_path, EACH) as loop:
        board.set("x", "a")
        loop.step()
        board.set("x", "b")
        assert (loop.step(), len(records(board))) == (LoopStatus.OUTBOX_FULL, 1)
        loop.sender.step(0.0)
        assert (loop.step(), len(records(board))) == (LoopStatus.UP_TO_DATE, 2)


def test_a_direct_task_does_not_overtake_one_that_went_to_the_sender(board, tmp_path, monkeypatch):
    text = rule("x", action="job", on="each", message="{x}")
    with started(board, tmp_path, text + '[action.job]\nkind = "log"\ndurable = false\n') as loop:
        with monkeypatch.context() as patch:
            patch.setattr(loop.sender.shares, "has_room", lambda *_: False)
            board.set("x", "a")
            loop.step()
        for value in "bc":
            board.set("x", value)
            loop.step()
            loop.sender.step(0.0)
    bus = TaskBus(board)
    assert [bus.claim("w", "job").task.payload["message"] for _ in "abc"] == ["a", "b", "c"]


def test_a_commit_that_the_board_refused_is_made_whole_by_a_later_step(
    board, tmp_path, monkeypatch
):
    def refuse(*_):
        raise BoardFull("no room")

    text = rule("x", message="once")
    with started(board, tmp_path, text) as loop:
        board.set("x", 1)
        with monkeypatch.context() as patch:
            patch.setattr(_outbox.Outbox, "commit", refuse)
            assert [loop.step(), loop.step()] == [LoopStatus.BOARD_FULL] * 2
        loop.step()
    with started(board, tmp_path, text) as loop:  # which would fire again, had the state been lost
        loop.sender.step(0.0)
    assert (len(records(board)), tasks(board)) == (1, ["once"])


def test_writes_with_one_time_are_not_taken_for_one_transaction(board, tmp_path):
    with started(board, tmp_path, rule("a >= 0 and b >= 0", on="each")) as loop:
        read, moment = loop._watch.batch, time.time()
        loop._watch.batch = lambda *args: [c._replace(time=moment) for c in read(*args)]
        board.transact(lambda tx: [tx.set(key, 0) for key in "ab"])
        for key in "ab" * 20:
            board.set(key, 1)
        loop.step()
    assert len(records(board)) == 41


def test_events_keep_their_order_after_the_watch_has_fallen_a_whole_feed_behind(board, tmp_path):
    text = "".join(rule(key, key, on="each", message=f"{{{key}}}") for key in "ab")
    with started(board, tmp_path, text) as loop:
        for number in range(1, 1201):  # more than one commit takes
            board.set("ab"[number % 2], number)
        for _ in range(40_000):
            board.set("other", 0)
        while loop.step() is LoopStatus.BEHIND:
            pass
        assert loop._watch.overruns
    assert [int(record["message"]) for record in records(board)] == list(range(1, 1201))


@pytest.mark.parametrize("looks", ["a b c", "b a c", "c ab", "ac b", "bc a"])
def test_commits_that_land_during_a_look_are_applied_whole_and_in_order(board, tmp_path, looks):
    text = rule("a == b", "same", on="each") + rule("a != b", "torn", on="each")
    with started(board, tmp_path, text + rule("c", "next", on="each")) as loop:
        board.transact(lambda tx: [tx.set(key, 0) for key in "ab"])
        loop.step()
        board.transact(lambda tx: [tx.set(key, 1) for key in "ab"])
        board.set("c", 1)
        written = {change.key: change for change in loop._watch.batch(0)}
        seen = iter([[written[key] for key in look] for look in looks.split()])
        loop._watch.batch = lambda *_: next(seen, [])
        loop.step(), loop.step()
    assert [record["rule"] for record in records(board)] == ["same", "same", "next"]


@pytest.mark.parametrize("pattern", [False, True])
@pytest.mark.parametrize("ends", ["expires", "is deleted"])
def test_a_restart_does_not_replay_a_key_that_had_ended(board, tmp_path, pattern, ends):
    text = rule("it", for_each="x", resolved="note") if pattern else rule("not exists(x)")
    board.declare("x", history=8)
    board.set("x", 1)
    with started(board, tmp_path, text + 'repeat = "1h"\n') as loop:
        board.set("x", 2, ttl=0.01) if ends == "expires" else board.delete("x")
        eventually(lambda: loop.step() and len(records(board)) == 1 + pattern)
    for _ in range(2):
        with started(board, tmp_path, text + rule("x", "added")) as loop:
            loop.step(0.02)
    board.set("x", 0)
    with started(board, tmp_path, text + rule("x", "added")) as loop:
        loop.step(0.02)
    assert len(records(board)) == 1 + pattern


def test_a_program_that_ran_and_failed_keeps_counting_against_its_limit(board, tmp_path):
    text = "".join(rule(key, key, "call") for key in "ab")
    with started(board, tmp_path, text + '[action.call]\nkind = "log"\nlimit = "1/1h"\n') as loop:
        board.set("a", 1)
        loop.step()
        board.set(rule_keys.INBOX, ["failed", records(board)[0] | {"has_run": True}, "call"])
        board.set("b", 1)
        loop.step()
    assert [r["outcome"] for r in records(board)] == ["act", "held"]


def test_an_action_that_failed_for_good_gives_its_allowance_back_once(board, tmp_path):
    text = "".join(rule(key, key, "call") for key in "abc")
    text += '[action.call]\nkind = "log"\ndisturbs = true\nlimit = "1/1h"\n'
    with started(board, tmp_path, text) as loop:
        for key in "abc":
            board.set(key, 1)
        loop.step()
    for _ in range(2):
        board.set(rule_keys.INBOX, ["failed", records(board)[0], "call"])
        with started(board, tmp_path, text) as loop:
            loop.step(0.03), loop.step()
    assert [r["rule"] for r in records(board) if r["outcome"] == "act"] == ["a", "b"]
    assert "last decision: failed" in str(rule_client.explain_rule(board, "a"))
