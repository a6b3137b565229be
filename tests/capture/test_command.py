import json

import psutil
import pytest

from shoald.process.capture_keys import failing_captures
from tests.support import eventually


def shell(script, more=""):
    return f'kind = "command"\nargv = {json.dumps(["sh", "-c", script])}\n{more}'


def test_each_period_gives_the_whole_output_and_the_status(run, board):
    running = run(shell(r"printf 'a\r\nb\n'; exit 3", 'every = "20ms"'))
    eventually(lambda: len(running.values()) > 1)
    assert (board["x"], board["x.exit"]) == ("a\nb", 3)


def test_json_may_span_lines(run):
    run(shell(r"""printf '{\n "a": 1\n}\n'""", 'every = "1h"\nformat = "json"')).expect([{"a": 1}])


def test_a_pattern_searches_the_whole_output(run):
    fields = "every = '1h'\npattern = '^free (?P<free>\\d+)$'"
    run(shell("echo total 9; echo free 4", fields)).expect([{"free": 4}])


def test_bad_output_still_gives_the_status(run, board, caplog):
    run(shell("echo oops; exit 1", 'every = "1h"\nformat = "json"')).expect([1], "x.exit")
    assert "x" not in board
    assert "the output of sh: not JSON" in caplog.text


def test_a_run_past_its_timeout_is_killed_with_its_children(run, tmp_path, caplog):
    running = run(shell("sleep 100 & echo $! > pid; wait", 'every = "1h"\ntimeout = "0.5s"'))
    running.expect([-9], "x.exit")
    child = int((tmp_path / "pid").read_text())

    def is_dead():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(is_dead)
    assert "killed after its timeout" in caplog.text


def test_a_child_left_behind_does_not_hold_up_the_result(run):
    run(shell("sleep 100 & echo done", 'every = "1h"')).expect(["done"])


def test_a_stream_waits_for_the_rules_and_reports_its_end(run, board):
    running = run(shell("seq 300; printf end; exit 2", "history = 8"), read_by_rule="x")
    seen = []
    eventually(lambda: seen.extend(running.consume()) or "end" in seen)
    assert seen == [*map(str, range(1, 301)), "end"]
    assert str(running.failure()) == "sh ended with status 2"
    assert board["x.exit"] == 2


def test_a_missing_program_is_named(run, board):
    failure = run('kind = "command"\nargv = ["./gone"]').failure()
    assert str(failure) == "cannot run ./gone: No such file or directory"
    assert board["x.exit"] == 127


def test_a_command_that_keeps_failing_is_heard_of_until_it_works(run, board, tmp_path, capfd):
    running = run('kind = "command"\nargv = ["find", "spool", "-type", "f"]\nevery = "20ms"')
    eventually(running.alerts)
    assert "spool" in failing_captures(board)["x"]["message"]
    assert board["x.error"].startswith("find exited with status 1: find: ")
    assert "spool" in capfd.readouterr().err
    (tmp_path / "spool").mkdir()
    eventually(lambda: not failing_captures(board))
    assert (board["x"], board["x.error"], len(running.alerts())) == ("", "", 1)


@pytest.mark.parametrize(
    ("script", "more", "read", "has_failed", "is_failing"),
    [
        ("exit 1", "", "x", False, False),
        ("echo inactive; echo hm >&2; exit 3", "", "x", False, False),
        ("echo hm >&2", "", "x", False, False),
        ("echo refused >&2; exit 7", "", "x.exit", True, False),
        ("echo refused >&2; exit 7", "pattern = '(?P<a>.+)'", "x", True, True),
        ("echo words", "format = 'json'", "x.exit", True, True),
        ("kill -9 $$", "", "x", True, True),
    ],
)
def test_an_exit_status_may_be_the_reading(run, board, script, more, read, has_failed, is_failing):
    running = run(shell(script, f'every = "1h"\n{more}'), read_by_rule=read)
    eventually(lambda: "x.error" in board)
    running.stop()
    assert (bool(board["x.error"]), bool(running.alerts())) == (has_failed, is_failing)


def test_a_log_whose_lines_all_stop_matching_is_failing_but_not_one_with_some(run, board, tmp_path):
    path = tmp_path / "a.log"
    path.write_text(("1\n" + "trace\n" * 60) * 5 + "2\n")
    running = run("kind = 'tail'\npath = 'a.log'\nstart = 'beginning'\npattern = '(?P<n>\\d)'")
    eventually(lambda: len(running.values()) == 6)
    assert not running.alerts()
    with path.open("a", buffering=1) as log:
        log.write("changed\n" * 200)
        eventually(running.alerts)
        assert "does not match 'changed'" in failing_captures(board)["x"]["message"]
        log.write("3\n")
        eventually(lambda: not failing_captures(board))
