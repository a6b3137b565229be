import json
import logging.handlers
import os
import shutil
import signal
import zlib
from textwrap import dedent
from urllib.parse import quote

import pytest

from shoal import Blackboard
from shoal.errors import BoardFull
from shoald.kinds.capture import _backpressure, _bookmark, _lines, tail
from shoald.kinds.capture._decoding import MAX_LINE_BYTES
from shoald.kinds.capture._lines import read_log
from shoald.observer.overview import health
from shoald.process import rule_keys
from shoald.process.capture_keys import failing_captures
from tests.board.processes import output_of, python, unshare
from tests.capture.conftest import Running
from tests.daemon.harness import Daemon
from tests.support import eventually

TAIL = 'kind = "tail"\npath = "app.log"\n'
ALL = TAIL + 'start = "beginning"\n'


@pytest.fixture
def log(tmp_path):
    (tmp_path / "app.log").touch()
    return tmp_path / "app.log"


def append(path, text):
    with path.open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def reboot(running):
    for key in running.board.keys("*"):
        running.board.delete(key)


def test_lines_lose_their_endings_and_nothing_else(run, log):
    append(log, b"\xef\xbb\xbfone\r\n two \n\nbad \xff byte\n")
    run(ALL).expect(["one", " two ", "", "bad \ufffd byte"])


def test_by_default_it_starts_at_the_end_but_keeps_a_line_in_progress(run, log):
    append(log, "old\nhal")
    running = run(TAIL)
    append(log, "f\nnew\n")
    running.expect(["half", "new"])


def test_an_old_last_line_without_a_newline_is_not_news(run, log):
    append(log, "old")
    os.utime(log, (0, 0))
    running = run(TAIL)
    append(log, "\nnew\n")
    running.expect(["new"])


def test_a_file_made_later_is_read_from_its_start(run, tmp_path):
    running = run('kind = "tail"\npath = "logs/app.log"')
    (tmp_path / "logs").mkdir()
    append(tmp_path / "logs/app.log", "first\n")
    running.expect(["first"])


def test_a_line_in_two_writes_is_one_event(run, log):
    running = run(ALL)
    append(log, b"one\ncaf\xc3")
    running.expect(["one"])
    append(log, b"\xa9\n")
    running.expect(["one", "café"])


def test_a_renamed_log_is_followed_while_its_writer_goes_on(run, log):
    running = run(ALL)
    with log.open("a", buffering=1) as writer:
        writer.write("a\n")
        log.rename(log.with_name("moved"))
        writer.write("b\n")
        append(log, "c\n")
        running.expect(["a", "b", "c"])
        writer.write("d\n")
        running.expect(["a", "b", "c", "d"])


def test_a_last_line_without_a_newline_is_read_at_rotation(run, log):
    append(log, "a\nlast")
    running = run(ALL)
    log.rename(log.with_name("app.log.1"))
    append(log, "next\n")
    running.expect(["a", "last", "next"])


def test_a_last_line_without_a_newline_is_read_after_quiet(run, log, monkeypatch):
    monkeypatch.setattr(_lines, "QUIET_SECONDS", 0.05)
    append(log, "last")
    running = run(ALL)
    running.expect(["last"])
    running.stop()
    append(log, "\r\nnext\n")
    running.start()
    running.expect(["last", "next"])


@pytest.mark.parametrize("rewritten", ["b\n", "longer than before\n"])
def test_a_truncated_log_is_read_from_its_start(run, log, rewritten):
    append(log, "first\n")
    running = run(ALL)
    running.expect(["first"])
    log.write_text(rewritten)
    running.expect(["first", rewritten.strip()])


def test_a_writer_that_keeps_its_offset_after_a_truncation_leaves_no_nuls(run, log):
    append(log, b"\0" * (2 * MAX_LINE_BYTES) + b"line\n")
    run(ALL).expect(["line"])


@pytest.mark.parametrize("is_down", [False, True])
def test_lines_that_copytruncate_took_away_are_found_in_the_copy(run, log, is_down):
    append(log, "a\nb\n")
    running = run(ALL + "history = 1", read_by_rule="x")
    running.expect(["a"])
    if is_down:
        running.consume()
        eventually(lambda: running.values() == ["b"])
        running.consume()
        running.stop()
    append(log, "c\n")
    shutil.copy(log, log.with_name("app.log.1"))
    log.write_text("d\n")
    if is_down:
        running.start()
    seen = []
    eventually(lambda: seen.extend(running.consume()) or "d" in seen)
    assert seen == (["c", "d"] if is_down else ["a", "b", "c", "d"])


def test_every_rotation_that_came_while_it_was_down_is_read(run, log):
    append(log.with_name("app.log.1"), "ancient\n")
    append(log, "a\n")
    running = run(ALL)
    running.expect(["a"])
    running.stop()
    append(log, "b\n")
    handler = logging.handlers.RotatingFileHandler(log, backupCount=9)
    for line in "cde":
        handler.doRollover()
        append(log, f"{line}\n")
    handler.close()
    append(log.with_name("app-2.log"), "another worker's\n")
    running.start()
    running.expect(list("abcde"))


def test_later_rotations_are_read_when_the_marked_file_has_been_compressed(run, log):
    append(log, "one\n")
    os.utime(log, (1, 1))
    running = run(ALL)
    running.expect(["one"])
    running.stop()
    log.unlink()
    append(log.with_name("app.log.1"), "two\n")
    append(log, "three\n")
    running.start()
    running.expect(["one", "two", "three"])


def test_fast_rotation_loses_and_repeats_nothing(run, log):
    running = run(ALL)
    handler = logging.handlers.RotatingFileHandler(log, maxBytes=600, backupCount=60)
    lines = [f"line {number}" for number in range(3000)]
    for line in lines:
        handler.emit(logging.makeLogRecord({"msg": line}))
    handler.close()
    running.expect(lines)


def test_a_link_that_moves_to_a_new_file_is_followed(run, tmp_path):
    append(tmp_path / "monday", "a\n")
    (tmp_path / "app.log").symlink_to("monday")
    running = run(ALL)
    append(tmp_path / "tuesday", "b\n")
    (tmp_path / "next").symlink_to("tuesday")
    (tmp_path / "next").replace(tmp_path / "app.log")
    running.expect(["a", "b"])


def test_a_new_file_with_the_old_inode_is_not_taken_for_the_old(run, log):
    append(log, "old text\n")
    running = run(ALL)
    running.expect(["old text"])
    running.stop()
    log.write_text("new text, and more\n")
    running.start()
    running.expect(["old text", "new text, and more"])
    assert "any lines that it had gained are missed" in running.alerts()[0]


def test_it_stays_within_history_of_the_rules(run, log):
    lines = [str(number) for number in range(500)]
    append(log, "\n".join([*lines, ""]))
    running = run(ALL + "history = 16", read_by_rule="x")
    running.expect(lines[:16])
    seen = []
    eventually(lambda: seen.extend(running.consume()) or "499" in seen)
    assert seen == lines


def test_long_lines_shorten_the_history_for_a_while_and_none_is_lost(run, log, board, monkeypatch):
    monkeypatch.setattr(_backpressure, "HISTORY_BYTES", 1 << 18)
    lines = [f"{number:050000}" for number in range(40)]
    append(log, "\n".join([*lines, ""]))
    running = run(ALL, read_by_rule="x")
    seen = []
    eventually(lambda: seen.extend(running.consume()) or lines[-1] in seen)
    assert seen == lines
    assert len(running.values()) <= 5
    for total in (2040, 4040):
        append(log, "short\n" * 2000)
        eventually(lambda total=total: seen.extend(running.consume()) or len(seen) == total)
    eventually(lambda: board.contract("x")["history"] >= 1024)


@pytest.mark.parametrize("lagging", ["rules", "relay", None])
def test_a_reboot_repeats_only_what_had_not_reached_the_journal(run, log, monkeypatch, lagging):
    monkeypatch.setattr(_bookmark, "_SETTLE_SECONDS", 0.1 if lagging else 20)
    running = run(TAIL, read_by_rule="x")
    eventually((log.parent / "state/capture/x.json").exists)
    running.board.set(rule_keys.QUEUED, 1)
    append(log, "a\n")
    running.expect(["a"])
    if lagging != "rules":
        running.consume()
    if lagging != "relay":
        running.board.set(rule_keys.ON_DISK, 1)
    running.stop()
    reboot(running)
    append(log, "b\n")
    running.start()
    running.expect(["a", "b"] if lagging else ["b"])
    running.consume()


@pytest.mark.parametrize(
    ("saved", "message"), [("[99, 0, []]", "from a newer Shoal"), ("[1,", "is damaged: remove it")]
)
def test_a_position_that_cannot_be_understood_is_refused(run, log, saved, message):
    (log.parent / "state/capture").mkdir(parents=True)
    (log.parent / "state/capture/x.json").write_text(saved)
    assert message in str(run(ALL).failure())


def test_bad_lines_are_counted_and_placed_as_in_a_backtest(run, log, caplog):
    append(log, '{"a": 1}\n{oops\n\n' + "9" * (MAX_LINE_BYTES + 1) + '\n{"a": 2}\r\n')
    running = run(ALL + 'format = "json"')
    running.expect([{"a": 1}, {"a": 2}])
    reports = []
    events = read_log(log, running.config.capture["x"], running.config.zone, reports.append)
    assert [event.value for event in events] == running.values()
    assert [report.split(": ")[0] for report in reports] == [f"{log}:2", f"{log}:4"]
    assert caplog.messages == reports
    assert running.count("capture_errors") == 2


def test_json_that_the_board_cannot_hold_does_not_stop_the_stream(run, log):
    append(log, "[" * 900 + "]" * 900 + "\n" + "9" * 30 + '\n"\\ud800"\n"end"\n')
    running = run(ALL + 'format = "json"')
    eventually(lambda: "end" in running.values())
    assert len(running.values()) + running.count("capture_errors") == 4


def test_a_flood_of_bad_lines_is_counted_in_full_but_logged_in_part(run, log, caplog):
    append(log, "{\n" * 1000 + "1\n")
    running = run(ALL + 'format = "json"')
    running.expect([1])
    assert (running.count("capture_errors"), len(running.alerts())) == (1000, 1)
    assert len(caplog.messages) == 100 + 1


def test_what_is_no_file_is_refused_in_one_line(run, tmp_path):
    (tmp_path / "app.log").mkdir()
    assert str(run(ALL).failure()).endswith("app.log: it is not a regular file")


def test_killing_any_process_neither_loses_nor_repeats_a_record(tmp_path, board_name, log):
    config = f"""[capture.x]\n{ALL}history = 32
    [[rule]]
    name = "fatal"
    on = "each"
    when = '"FATAL" in x'
    action = "note"
    message = "{{x}}"
    [action.note]
    kind = "append"
    path = "alerts.jsonl"
    """
    alerts = tmp_path / "alerts.jsonl"
    alerts.touch()
    fatal = []
    with Daemon(tmp_path, board_name, config) as daemon:
        for victim in ("capture.x", "decision.fast", "executor"):
            pid, written = daemon.pid(victim), alerts.stat().st_size
            lines = [f"{victim} {n} {'INFO' if n % 50 else 'FATAL'}" for n in range(2000)]
            fatal += lines[::50]
            append(log, "\n".join([*lines, ""]))
            eventually(lambda written=written: alerts.stat().st_size > written)
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: alerts.read_text().count("\n") >= len(fatal), timeout=60)
    messages = [json.loads(line)["message"] for line in alerts.read_text().splitlines()]
    assert sorted(messages) == sorted(fatal)


def test_a_bookmark_of_format_1_resumes(run, log, board):
    append(log, "read\nunread\n")
    status = log.stat()
    mark = [5, status.st_ino, status.st_mtime_ns, 12, zlib.crc32(log.read_bytes())]
    board.set("shoal.capture.x.position", [1, zlib.crc32(f"tail {log}".encode()), [mark]])
    run(TAIL).expect(["unread"])


def test_a_log_that_format_1_waited_for_is_still_awaited(run, log, board, monkeypatch):
    monkeypatch.setattr(tail, "_MISSING_SECONDS", 0.1)
    log.unlink()
    board.set("shoal.capture.x.position", [1, zlib.crc32(f"tail {log}".encode()), []])
    running = run(TAIL)
    assert eventually(lambda: failing_captures(board))["x"]["is_awaited"]
    log.write_text("first\n")
    running.expect(["first"])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_is_read_live_and_resumed(run, log, encoding):
    append(log, "\ufeffold\r\n".encode(encoding))
    running = run(TAIL + 'encoding = "utf-16"')
    text = "\u0a05\u0100\u0a05 one\r\ntwo\r\n".encode(
        encoding
    )  # with a newline's bytes, out of step
    append(log, text[:-3])
    running.expect(["\u0a05\u0100\u0a05 one"])
    running.stop()
    append(log, text[-3:])
    running.start()
    running.expect(["\u0a05\u0100\u0a05 one", "two"])


def test_an_event_of_several_lines_is_whole_across_a_restart(run, log, monkeypatch):
    monkeypatch.setattr(_lines, "MULTILINE_SECONDS", 60)
    append(log, "1 a\n2 b\n  at b\n")
    running = run(ALL + "multiline = '^\\d'")
    running.expect(["1 a"])
    running.stop()
    append(log, "  at c\n")
    monkeypatch.setattr(_lines, "MULTILINE_SECONDS", 0.05)
    running.start()
    running.expect(["1 a", "2 b\n  at b\n  at c"])


def test_a_live_line_is_kept_when_its_time_cannot_be_read(run, log):
    append(log, "teatime ERROR\n")
    running = run(ALL + "pattern = '(?P<time>\\S+) (?P<level>.*)'")
    running.expect([{"time": None, "level": "ERROR"}])
    assert running.count("capture_errors") == 1


@pytest.mark.parametrize("pattern", ["*.log", "*.log*"])
def test_a_glob_finds_later_files_and_reads_no_rotation_twice(run, log, pattern):
    append(log, "past\n")
    append(log.with_name("app.log.1"), "long past\n")
    running = run(f'kind = "tail"\npath = "{pattern}"')
    append(log, "a\n")
    running.expect(["a"])
    log.rename(log.with_name("app-20260301.log"))
    append(log, "b\n")
    running.expect(["a", "b"])
    append(other := log.with_name("db.log"), "c\n")
    running.expect(["a", "b", "c"])
    running.stop()
    append(other, "d\n")
    other.rename(renamed := log.with_name("renamed.log"))
    running.start()
    running.expect(list("abcd"))
    eventually(lambda: quote(str(renamed)) in running.board["shoal.capture.x.position"][2])
    append(renamed, "e\n")
    running.expect(list("abcde"))
    assert running.values("x.path")[:3] == [str(log), str(log), str(other)]


def test_four_logs_of_long_lines_never_fill_a_small_board(tmp_path, board_name):
    line, followers = "x" * 4000 + "\n", []
    with Blackboard(board_name + "-small", size=16 << 20) as board:
        try:
            for name in "abcd":
                append(tmp_path / name, line * 3000)
                fields = f'kind = "tail"\npath = "{name}"\nstart = "beginning"'
                followers.append(Running(board, tmp_path, fields, name=name))
            eventually(lambda: all(board.version(name) >= 3000 for name in "abcd"))
            assert board.stats(keys=False)["memory"]["used"] < 8 << 20
            assert followers[0].alerts() == []
        finally:
            for running in followers:
                running.stop()
            Blackboard.remove(board.name)


@pytest.mark.parametrize("length", [4000, 20_000])
@pytest.mark.parametrize("filler", ["x", "other"])
def test_it_goes_on_after_the_board_was_full(tmp_path, board_name, log, filler, length):
    with Blackboard(board_name + "-small", size=4 << 20) as board:
        running = Running(board, tmp_path, ALL)
        try:
            board.set("shoal.alert", "x" * 1000)
            board.declare("other", history=4096)
            with pytest.raises(BoardFull):
                while True:
                    board.set(filler, "x" * length)
            append(log, "y" * length + "\nlast\n")
            if filler == "other":
                eventually(lambda: running.count("alerts"))
                board.declare("other", history=1)
                board.set("other", 0)
            eventually(lambda: running.error or board.get("x") == "last")
            assert (running.error, running.count("events")) == (None, 2)
        finally:
            running.stop()
            Blackboard.remove(board.name)


def test_a_pattern_that_backtracks_costs_one_line_and_raises_an_alert(tmp_path, board_name, log):
    append(log, "an ordinary sentence of a fair length that ends in a full stop.\nwords\n")
    config = f"[capture.x]\n{ALL}pattern = '^(?P<all>(\\w+\\s?)+)$'"
    with Daemon(tmp_path, board_name, config) as daemon:
        eventually(lambda: daemon.board.get("x") == {"all": "words"})
        assert "app.log:1: the pattern '^(?P<all>" in daemon.board["shoal.alert"]["message"]


def test_a_boards_room_is_what_dev_shm_has_and_not_its_own_size():
    code = """
        from shoal import Blackboard
        from shoald.process.history_room import free_bytes
        print(free_bytes(Blackboard("roomy", size=1 << 30)) >> 20)
    """
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = [*unshare("--mount"), "sh", "-c", mount, "sh"]
    assert 32 < int(output_of(python(dedent(code), prefix=prefix))) <= 64


@pytest.mark.parametrize("fate", ["deleted", "moved", "never made"])
def test_a_log_that_stays_missing_is_heard_of_until_it_is_back(run, board, log, monkeypatch, fate):
    monkeypatch.setattr(tail, "_MISSING_SECONDS", 0.1)
    log.unlink() if fate == "never made" else log.write_text("old\n")
    running = run(TAIL)
    log.rename(log.with_name("away")) if fate == "moved" else log.unlink(missing_ok=True)
    assert str(log) in eventually(running.alerts)[0]
    board.set("shoal.daemon", {"state": "running"})
    assert health(board, {}) == ("healthy" if fate == "never made" else "degraded")
    running.stop()
    board.delete("shoal.capture.x.missing")  # as the end of its process would
    running.start()
    assert eventually(lambda: failing_captures(board))["x"]["is_awaited"] == (fate == "never made")
    log.write_text("new\n")
    running.expect(["new"])
    eventually(lambda: not failing_captures(board))
