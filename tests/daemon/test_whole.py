"""The whole daemon, from a log's lines to an action's file."""

import random
import re
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

from shoal import Blackboard
from tests.daemon.harness import SHOAL, Daemon, environment, shoal
from tests.daemon.kills import alerts, trial
from tests.support import eventually, missing

BGL = Path(__file__).parents[3] / "shared/data/loghub/BGL_2k.log"

CONFIG = """
timezone = "Europe/Berlin"

[capture.host]
kind = "host"
every = "1s"

[capture.applog]
kind = "tail"
path = "app.log"
start = "beginning"

[[rule]]
name = "fatal"
on = "each"
when = '"FATAL" in applog'
action = "note"
message = "{applog}"

[action.note]
kind = "append"
path = "alerts.jsonl"

[executor]
workers = 2
dispatch = "fifo"
"""


def write_log(directory, lines, seed):
    """Add lines to app.log, some of them twice over, and return the fatal ones."""
    chance = random.Random(seed)
    levels = chance.choices(["INFO", "FATAL"], [5, 1], k=lines)
    log = [f"RAS KERNEL {level} {{core}} %s é {seed}.{chance.randrange(lines)}" for level in levels]
    with open(directory / "app.log", "a", encoding="utf-8", newline="\r\n") as file:
        file.writelines(f"{line}\n" for line in log)
    return [line for line in log if "FATAL" in line]


def messages(directory):
    return sorted(message for message, _ in alerts(directory))


def test_a_real_logs_fatal_lines_are_written_once_whichever_child_is_killed(tmp_path, board_name):
    if not BGL.exists():
        missing(BGL)
    log = BGL.read_bytes().rstrip() + b"\n"
    fatal = [line for line in log.decode().splitlines() if "FATAL" in line]
    with Daemon(tmp_path, board_name, CONFIG) as daemon:
        children = list(daemon.processes())
        size = len(log) // len(children) + 1
        with open(tmp_path / "app.log", "wb", buffering=0) as file:
            for number, child in enumerate(children):
                file.write(log[number * size :][:size])
                daemon.kill(child)
        eventually(lambda: len(alerts(tmp_path)) >= len(fatal), timeout=60)
    assert (len(children), len(fatal)) == (5, 347)
    assert messages(tmp_path) == sorted(fatal)
    assert [record for record in daemon.logs() if record["level"] == "error"] == []


def test_a_kill_a_clean_stop_and_a_reboot_lose_and_repeat_nothing(tmp_path, board_name):
    with Daemon(tmp_path, board_name, CONFIG) as daemon:
        fatal = write_log(tmp_path, 200, seed=0)
        daemon.stop(signal.SIGKILL)
        fatal += write_log(tmp_path, 100, seed=2)
        daemon.start()
        eventually(lambda: messages(tmp_path) == sorted(fatal), timeout=60)
        assert daemon.stop() == 0
        Blackboard.remove(board_name)
        fatal += write_log(tmp_path, 100, seed=1)
        daemon.start()
        eventually(lambda: set(messages(tmp_path)) == set(fatal))
    assert messages(tmp_path) == sorted(fatal)


def test_random_kills_lose_nothing_and_fire_nothing_twice(tmp_path, board_name):
    tally = trial(tmp_path, board_name, kills=7, seed=1)
    assert tally.causes and tally.faults == []


def test_run_for_a_time_ends_by_itself(tmp_path, board_name):
    result = shoal("run", Daemon(tmp_path, board_name, "").config_path, "--for", "10ms")
    assert (result.returncode, result.stdout) == (0, "")
    assert "the time is up" in result.stderr


def test_the_demo_decides_serves_its_dashboard_and_leaves_nothing(tmp_path, board_name):
    command = [*SHOAL, "demo", "--board", board_name, "--port", "0"]
    scratch, output = tmp_path / "scratch", tmp_path / "output"
    scratch.mkdir()
    env = environment({"TMPDIR": str(scratch)})
    with open(output, "w") as file, subprocess.Popen(command, stdout=file, env=env) as demo:
        try:
            eventually(
                lambda: re.search(r"rule hello +This machine: CPU \d+%", output.read_text()),
                timeout=60,
            )
            url = eventually(lambda: re.search(r"(http://127\S+)#token", output.read_text()))[1]
            assert b"<html" in urllib.request.urlopen(url, timeout=30).read()
            assert shoal("set", "oven", 250, "--board", board_name).returncode == 0
            eventually(lambda: "The oven is too hot, at 250" in output.read_text())
        finally:
            demo.terminate()
    assert demo.returncode == 0
    assert board_name not in Blackboard.names() and list(scratch.iterdir()) == []


def test_a_table_goes_on_after_a_reload_changes_the_column_that_rules_read(tmp_path, board_name):
    rows = "".join(f"{1e9 + i},{i},{i}\n" for i in range(9999))
    (tmp_path / "t.csv").write_text("time,x,y\n" + rows)
    config = """
    capture.t = { kind = "table", path = "t.csv", speed = 200, history = 4 }
    action.say.kind = "log"
    rule = [{ name = "r", when = "t.x < 0", action = "say" }]
    """
    with Daemon(tmp_path, board_name, config) as daemon:
        daemon.reload(config.replace("t.x", "t.y"))
        reached = daemon.board.get("t.y", 0)
        eventually(lambda: daemon.board.get("t.y", 0) > reached + 20)


def test_a_log_that_grew_while_the_daemon_was_stopped_was_not_silent(tmp_path, board_name):
    config = """
        capture.log = { kind = "tail", path = "app.log" }
        action.note = { kind = "append", path = "alerts.jsonl" }
        rule = [
            { name = "silent", by = "log", when = 'age(log) > "3s"', action = "note" },
            { name = "line", trigger = "log", action = "note" },
        ]
    """
    (log := tmp_path / "app.log").touch()

    def told():
        return [message for message, _ in alerts(tmp_path)]

    with Daemon(tmp_path, board_name, config) as daemon:
        log.write_text("east\nwest\n")
        eventually(lambda: len(told()) >= 2)
        daemon.stop()
        before = told()
        eventually(lambda: time.time() > daemon.board.read("log").time + 3)
        with log.open("a") as file:
            file.write("east\n")
        daemon.start()
        eventually(lambda: "silent:west" in told() and told().count("line: east") == 2)
        later = told()[len(before) :]
    assert later[0] == "line: east"
