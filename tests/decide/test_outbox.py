"""Each decision becomes one task: through deaths, reboots, and a full board or disk."""

import sqlite3
import threading
from contextlib import closing

import pytest

from shoal import Blackboard, BoardFull, ShoalError, TaskBus
from shoald import rule_client
from shoald.decision import _budget, _outbox, _rule_loop, _sender, _state_file, fast
from shoald.process import rule_keys
from shoald.process.context import Context
from tests.decide.driver import rule
from tests.decide.live import EACH, messages, process_of, records, running, tasks
from tests.support import eventually


@pytest.mark.parametrize("delivery", ["durable", "direct", "direct, in three steps"])
@pytest.mark.parametrize("step", ["release", "_publish", "_report"])
def test_a_death_after_the_commit_loses_and_repeats_nothing(
    board, tmp_path, monkeypatch, step, delivery
):
    if delivery == "direct" and step == "_publish":
        step = "_deliver"  # which takes its place
    if delivery == "direct, in three steps":
        monkeypatch.setattr(_outbox.Outbox, "_deliver", lambda *_: False)
    durable = str(delivery == "durable").lower()
    text = (
        rule("x", action="job", message="once")
        + f'[action.job]\nkind = "log"\ndurable = {durable}\n'
    )
    board.set("x", 1)
    with monkeypatch.context() as patch:
        original = getattr(_outbox.Outbox, step)
        patch.setattr(_outbox.Outbox, step, lambda s, *a: 1 / 0 if a[0] else original(s, *a))
        with pytest.raises(ZeroDivisionError):
            fast.run(*process_of(board, tmp_path, text))
    with running(board, tmp_path, text):
        eventually(lambda: records(board) and not board.keys(rule_keys.OUTBOX + "*"))
    assert messages(board, 1) == tasks(board) == ["once"]


@pytest.mark.parametrize("on", ["change", "each"])
def test_a_direct_decision_commits_its_cursor_record_and_task_together(board, tmp_path, on):
    text = rule("x", action="job", on=on, message="once")
    text += '[action.job]\nkind = "log"\ndurable = false\n'
    with running(board, tmp_path, text), board.watch("shoal.*") as watch:
        board.set("x", 1)
        assert messages(board, 1) == tasks(board) == ["once"]
        commits = {change.key: change.commit for change in watch.batch(0)}
    (task,) = board.keys("shoal.tasks.tasks.open.*")
    assert commits[task] == commits[rule_keys.DECISIONS] == commits[rule_keys.cursor_key("x")]
    assert not any(key.startswith(rule_keys.OUTBOX) for key in commits)


def test_a_death_before_the_commit_runs_no_action_until_the_replay(board, tmp_path, monkeypatch):
    job = '[action.job]\nkind = "log"\ndurable = false\n'
    text = rule("x", action="job", on="each", message="once") + rule("y", "state") + job
    with running(board, tmp_path, text):
        pass
    board.set("x", 1)
    with monkeypatch.context() as patch:
        patch.setattr(_outbox.Outbox, "commit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fast.run(*process_of(board, tmp_path, text))
    assert (tasks(board), records(board)) == ([], [])
    board.set("y", 1)
    with running(board, tmp_path, text):
        assert sorted(messages(board, 2)) == ["once", "state"]
    assert tasks(board) == ["once", "state"]


def test_a_full_bus_makes_actions_wait_and_loses_none(board, tmp_path, monkeypatch):
    def refuse(*_):
        raise BoardFull("no room")

    with running(board, tmp_path, EACH):
        with monkeypatch.context() as patch:
            patch.setattr(_sender.TaskBus, "submit_many", refuse)
            board.set("x", "patient")
            assert "no room" in board.wait("shoal.alert", timeout=20).value["message"]
        assert eventually(lambda: tasks(board)) == ["patient"]


def test_a_notice_goes_out_when_the_disk_cannot_be_written(board, tmp_path):
    with running(board, tmp_path, rule("x", action="page", message="disk full")):
        (tmp_path / "journal.db").mkdir()
        (tmp_path / "decide.db").mkdir()
        board.set("x", 1)
        assert eventually(lambda: tasks(board)) == ["disk full"]
        assert "reboot" in board["shoal.alert"]["message"]


def test_the_governor_and_old_notices_outlive_a_reboot(board_name, tmp_path):
    text = rule("x", action="page", on="each")
    seen = []
    for _ in range(2):
        with Blackboard(board_name) as board, running(board, tmp_path, text):
            board.set("x", 1)
            seen += eventually(lambda: records(board))
            assert rule_client.feedback(board, seen[0]["id"], "like")["rule"] == "r"
        Blackboard.remove(board_name)
    assert [record["outcome"] for record in seen] == ["act", "held"]


def test_a_notice_whose_cooldown_is_on_disk_outlives_a_reboot(board_name, tmp_path, monkeypatch):
    def refuse(*_):
        raise BoardFull("no room")

    text = rule("x", on="each", cooldown=3600, message="owed")
    with monkeypatch.context() as patch, Blackboard(board_name) as board:
        patch.setattr(_sender.TaskBus, "submit_many", refuse)
        with running(board, tmp_path, text):
            board.set("x", 1)
            board.wait("shoal.alert", timeout=20)
    Blackboard.remove(board_name)
    with Blackboard(board_name) as board, running(board, tmp_path, text) as context:
        assert eventually(lambda: tasks(board)) == ["owed"]
    assert _state_file.RuleStateFile(context).owed() == []


def test_a_backlog_of_large_events_passes_through_a_small_board(board_name, tmp_path):
    with Blackboard(board_name, size=16 << 20) as board:
        board.declare("x", history=300)
        with running(board, tmp_path, EACH):
            pass
        for number in range(300):
            board.set("x", f"{number:<16000}")
        bus, seen = TaskBus(board), []

        def work():
            while len(seen) < 300 and (lease := bus.claim("w", ["note"], timeout=20)):
                seen.append(int(lease.task.payload["message"]))
                lease.complete()

        (worker := threading.Thread(target=work)).start()
        with running(board, tmp_path, EACH):
            worker.join()
    assert seen == list(range(300))


@pytest.mark.parametrize(("megabytes", "fits"), [(2, True), (8, False), (14, False)])
def test_a_burst_of_attachments_on_a_small_board_loses_no_notice(
    board_name, tmp_path, monkeypatch, megabytes, fits
):
    for module in _rule_loop, _sender:
        monkeypatch.setattr(module, "ATTACHMENT_PATIENCE_SECONDS", 2.0 if fits else 0.0)
    text, attached = rule("x", on="each", attach=["frame"]), []

    def work():
        while len(attached) < 12 and (lease := bus.claim("w", ["note"], timeout=20)):
            attached.append("attached" in lease.task.payload)
            lease.complete()

    with Blackboard(board_name, size=24 << 20, max_keys=1024) as board:
        board.set("frame", bytes(megabytes << 20))
        with running(board, tmp_path, text):
            bus = TaskBus(board)
        for _ in range(12):
            board.set("x", 1)
        (worker := threading.Thread(target=work)).start()
        with running(board, tmp_path, text):
            worker.join()
    assert (len(attached), all(attached)) == (12, fits)


def test_an_urgent_notice_passes_a_full_bus_and_those_that_wait(board, tmp_path, monkeypatch):
    monkeypatch.setattr(_budget, "MAX_TASKS", 4)
    with running(board, tmp_path, EACH + rule("y", "fire", "page", urgent=True)):
        for number in "abcd":
            board.set("x", number)
        board.wait("shoal.alert", timeout=20)
        board.set("y", True)
        eventually(lambda: tasks(board) == ["a", "b", "fire"])


def test_a_record_that_finds_no_room_holds_up_no_task(board, tmp_path, monkeypatch):
    def close(self, number, shown, is_done):
        if shown:
            raise BoardFull("no room")
        original(self, number, shown, is_done)

    original = _outbox.Outbox._mark_published
    monkeypatch.setattr(_outbox.Outbox, "_mark_published", close)
    with running(board, tmp_path, EACH):
        board.set("x", "sent")
        assert eventually(lambda: tasks(board)) == ["sent"]


def test_a_death_in_the_first_backlog_loses_no_other_captures_events(board, tmp_path, monkeypatch):
    def die(self):
        raise ZeroDivisionError

    text = rule('a == "FATAL"', "a", on="each") + rule('b == "FATAL"', "b", on="each")
    for name, lines in ("a", ["calm"] * 1100), ("b", ["FATAL", "calm"]):
        text += f'[capture.{name}]\nkind = "tail"\npath = "{name}.log"\n'
        board.declare(name, history=2048)
        for line in lines:
            board.set(name, line)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Context, "beat", die)
        fast.run(*process_of(board, tmp_path, text))
    with running(board, tmp_path, text):
        assert messages(board, 1) == ["b: FATAL"]


def test_a_newer_state_is_refused_by_name(board, tmp_path):
    process = process_of(board, tmp_path, EACH)
    with closing(sqlite3.connect(tmp_path / "decide.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(ShoalError, match=r"decide\.db has format 99"):
        fast.run(*process)
    board.set(rule_keys.FORMAT, 99)
    with pytest.raises(ShoalError, match="format 99"):
        fast.run(*process)
