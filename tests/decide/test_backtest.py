import gzip
import json

import pytest
from click.testing import CliRunner

from shoal import ShoalError
from shoal.board import Change
from shoald import recording
from shoald.backtest.check_report import review
from shoald.cli.backtest import backtest
from shoald.cli.check import check
from shoald.pipeline import Pipeline
from tests.decide.driver import ACTIONS, LLM, NOON, config_of, rule
from tests.decide.model import FakeModel, verdict

HOT = rule("cpu > 90", for_="2m", message="{cpu}")
TABLE = "time,cpu,fan\n" + "".join(
    f"2030-01-07 12:0{minute}:00,{cpu},1\n"
    for minute, cpu in enumerate([50.5, 95.5, 96.5, 97.5, 20.5, 95.5, 20.5])
)


def reviewed(config):
    return review(Pipeline.compile(config))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rules, files, *args):
        (tmp_path / "a.toml").write_text(f'name = "t"\ntimezone = "Asia/Tokyo"\n{rules}{ACTIONS}')
        for name, text in files.items():
            (tmp_path / name).write_text(text, newline="")
        return CliRunner().invoke(backtest, ["a.toml", *args], catch_exceptions=False)

    return run


def decided(result, *fields):
    records = map(json.loads, result.stdout.splitlines())
    return [tuple(record[field] for field in fields or ("message",)) for record in records]


@pytest.mark.parametrize(
    "text",
    [TABLE, "\ufeffLoad\r\n\r\n" + TABLE.replace(",", ";").replace(".", ",").replace("\n", "\r\n")],
    ids=["clean", "spreadsheet"],
)
def test_a_table_is_replayed_in_the_configured_zone(run, text):
    result = run(HOT, {"t.csv": text}, "t.csv", "--json")
    assert decided(result, "time", "message") == [("2030-01-07T12:03:00+09:00", "97.5")]
    assert "14 writes, 1 decision\n" in result.stderr


def test_inputs_merge_by_time_and_a_table_is_put_in_order(run):
    files = {"a.csv": "t,v\n10,1\n20,2\n15,3\n", "b.jsonl": '{"time": 20, "v": 4}\n{"time": 5e1\n'}
    rules = rule("a", on="each", message="{a}") + rule("b", "q", on="each", message="{b}")
    result = run(rules, files, "a=a.csv", "b=b.jsonl", "--json")
    assert [(time[17:19], message) for time, message in decided(result, "time", "message")] == [
        ("10", "1"),
        ("15", "3"),
        ("20", "2"),
        ("20", "4"),
    ]
    assert "b.jsonl:2" in result.stderr


def test_a_log_that_steps_backward_is_clamped(run):
    files = {"a.log": "2030-01-07 12:00:20 x\n2030-01-07 12:00:10 y\n"}
    result = run(rule("a", on="each"), files, "a=a.log", "--json")
    assert [time[17:19] for time, _ in decided(result, "time", "message")] == ["20", "20"]
    assert "clamped: 1" in result.stderr


def test_a_log_is_read_as_its_capture_would_read_it_to_its_unfinished_last_line(run):
    capture = (
        '[capture.log]\nkind = "tail"\npath = "none"\n'
        "pattern = '(?P<time>\\d+) (?P<level>\\w+) (?P<text>.*)'\n"
    )
    rules = rule('log["level"] == "FATAL"', on="each", message='{log["text"]}') + capture
    log = "1900000000 FATAL {cpu}\r\nrubbish\r\n1900000060 INFO b\r\n1900000120 FATAL c"
    result = run(rules, {"x.log": log}, "log=x.log", "--json")
    assert decided(result, "time", "message") == [
        ("2030-03-18T02:46:40+09:00", "{cpu}"),
        ("2030-03-18T02:48:40+09:00", "c"),
    ]


def test_a_log_with_no_times_is_replayed_with_a_note_and_shown_as_text(run):
    result = run(rule("log", on="each"), {"x.log": "one\x1b]0;\ntwo\n"}, "log=x.log")
    assert "r: 2 act" in result.stdout
    assert "\x1b" not in result.stdout
    assert "no times" in result.stderr


def test_a_journal_is_replayed_from_its_json(run):
    entry = {"MESSAGE": "oops", "PRIORITY": "3", "__REALTIME_TIMESTAMP": "1900000000000000"}
    rules = rule('j["priority"] <= 3', on="each", message='{j["message"]}')
    files = {"j.json": json.dumps(entry) + "\n[]\n"}
    result = run(rules + '[capture.j]\nkind = "journal"\n', files, "j=j.json", "--json")
    assert decided(result) == [("oops",)]
    assert "j.json:2" in result.stderr


def test_a_recording_is_replayed_with_its_deletions(run, tmp_path):
    with recording.writing(tmp_path / "r.mcap") as write:
        write(Change("d.a", 1, 1, NOON, "set", 0))
        write(Change("d.a", None, 2, NOON + 5, "expire", 0))
    result = run(rule("it", for_each="d.*", resolved="note"), {}, "r.mcap", "--json")
    assert decided(result, "outcome") == [("act",), ("resolved",)]


def test_a_recording_tells_commits_with_one_time_apart(run, tmp_path):
    with recording.writing(tmp_path / "r.mcap") as write:
        for key, commit in zip("abab", (1, 1, 2, 3), strict=True):
            write(Change(key, 1, commit, NOON, "set", 0).with_commit(commit))
    assert len(decided(run(rule("a and b", on="each"), {}, "r.mcap", "--json"))) == 3


def test_the_model_is_called_only_when_asked_for(run):
    with FakeModel(200, verdict(0)) as model:
        rules = rule("cpu > 90", ask="Is it bad?") + model.table
        without = run(rules, {"t.csv": TABLE}, "t.csv", "--json")
        assert not model.requests
        called = run(rules, {}, "t.csv", "--json", "--llm")
    assert decided(without, "outcome", "system") == [("act", "fast")] * 2
    assert "LLM calls: 2 (not made" in without.stderr
    assert decided(called, "outcome", "system") == [("silence", "slow")] * 2


def test_known_incidents_are_scored_and_drawn(run, tmp_path):
    spans = [["2030-01-07 12:00", "2030-01-07 12:02"], ["2030-01-08 00:00", "2030-01-08 01:00"]]
    files = {"t.csv": TABLE, "w.json": json.dumps({"data/t.csv": spans, "other.csv": [[0, 1]]})}
    result = run(rule("cpu > 90"), files, "t.csv", "--windows", "w.json", "--plot", "p.svg")
    assert "hits: 1, misses: 1, false alarms: 1" in result.stdout
    assert "hit after 1m" in result.stdout
    assert "<!-- cpu -->" in (tmp_path / "p.svg").read_text()


def test_incidents_may_come_from_a_spreadsheet(run):
    sheet = "\ufeffWhat;Start;End\r\nfan;07.01.2030 12:00;13.01.2030 12:02\r\n"
    result = run(rule("cpu > 90"), {"t.csv": TABLE, "w.csv": sheet}, "t.csv", "--windows", "w.csv")
    assert "hits: 1, misses: 0, false alarms: 0" in result.stdout


def test_a_key_that_no_input_has_and_an_error_are_reported(run):
    result = run(rule("CPU > 90") + rule('fan > "1"', "q"), {"t.csv": TABLE}, "t.csv")
    assert 'reads "CPU", which no input has; did you mean "cpu"' in result.stderr
    assert "errors in q" in result.stderr


@pytest.mark.parametrize(
    ("args", "why"),
    [
        (["cpu=t.csv"], "one value column"),
        (["missing.csv"], "missing.csv"),
        (["x.log"], "KEY=x.log"),
        (["cpu=empty.log"], "no rows or lines"),
        (["t.csv", "--llm"], "no [llm]"),
        (["t.csv", "--windows", "x.log"], "not JSON"),
    ],
)
def test_a_mistake_gets_one_line(run, args, why):
    with pytest.raises(ShoalError) as caught:
        run(HOT, {"t.csv": TABLE, "x.log": "a\n", "empty.log": ""}, *args)
    assert why in str(caught.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (rule("x"), "rule r -> note: score 1.00; acts at once"),
        (rule("x", action="page", ask="?") + LLM, "needs 80 of 100 from the model"),
        (rule("x", value=0.6) + LLM, "can hardly act"),
        (rule("x", value=0.4) + LLM, "can never act"),
        (rule("x", value=0.4), "can never act: add an [llm]"),
        (rule("x", value="x / 9") + LLM, "acts at once above 0.70; else it needs 92"),
        (rule("1 > 2"), "can never act: `when`"),
        (rule("x", action="page", cooldown="1h"), "quiet hours 23:00-07:00"),
        (rule("x", action="page", confidence=1), "after 4 dismissals, it acts by its fallback"),
        (rule("x", urgent=True, ask="?"), "skips the model"),
        (rule("log.level") + '[capture.log]\nkind = "tail"\npath = "a"\n', 'log["level"]'),
    ],
)
def test_check_shows_each_rules_route(text, said):
    assert said in "\n".join(reviewed(config_of(text)).lines)


@pytest.mark.parametrize(
    ("until", "start", "fails"),
    [("5m", "12:00", False), ("1m", "12:00", True), ("5m", "03:00", True)],
)
def test_check_runs_the_configs_own_tests(until, start, fails):
    found = reviewed(
        config_of(
            rule("host.disk > 90", action="page", for_="2m")
            + f'[[test]]\nuntil = "{until}"\nstart = "{start}"\n'
            + 'inputs = [{ at = "0s", set = { "host.disk" = 95 } }]\n'
            + 'expect = [{ rule = "r", outcome = "act", count = 1 }]\n'
        )
    )
    assert found.failed == fails
    assert ("  r: expected 1 act, and got 0" in found.lines) == fails


CAPTURES = """
[capture.host]
kind = "host"
processes = ["app"]
[capture.log]
kind = "tail"
path = "a.log"
pattern = '(?P<level>\\w+) (?P<text>.*)'
"""


@pytest.mark.parametrize(
    ("when", "warning"),
    [
        ("host.disk.precent > 90", 'did you mean "host.disk.percent"'),
        ("host.process.ap.memory > 9", 'did you mean "host.process.app.memory"'),
        ('"ALERT" in log', 'such as log["text"]'),
        ('log["lvl"] == "ALERT"', 'did you mean "level"'),
        ('time_of_day in ["morning", "afternon"]', "never 'afternon'"),
        ('"A" in log["text"] and host.temperature.max and time_of_day == "night"', None),
    ],
)
def test_a_rule_that_could_never_match_is_warned_of(when, warning):
    warnings = [
        line for line in reviewed(config_of(rule(when) + CAPTURES)).lines if "warning" in line
    ]
    assert [warning in line for line in warnings] == [True] * bool(warning)


def test_a_line_with_a_pattern_is_still_in_the_default_message(run):
    text = rule('log["level"] == "ALERT"', on="each") + CAPTURES
    result = run(text, {"a.log": "ALERT fan down\n"}, "log=a.log", "--json")
    assert decided(result) == [("r: ALERT fan down",)]


def test_incidents_take_the_time_format_only_if_they_need_it(run):
    files = {"t.csv": TABLE.replace("2030-01-07", "07/01/2030")}
    for day in "07/01/2030", "2030-01-07":
        files["w.csv"] = f"start,end\n{day} 12:01:00,{day} 12:04:00\n"
        result = run(HOT, files, "t.csv", "--windows=w.csv", "--time-format=%d/%m/%Y %H:%M:%S")
        assert "hits: 1, misses: 0, false alarms: 0" in result.stdout


@pytest.mark.parametrize(
    ("name", "text", "argument", "why"),
    [
        ("w.csv", "start,end\n2030-01-07,2030-01-07\n", "--windows=w.csv", "has no length"),
        ("a.csv.gz", "", "log=a.csv.gz", "decompress it"),
    ],
)
def test_what_would_be_misread_is_refused(run, name, text, argument, why):
    with pytest.raises(ShoalError, match=why):
        run(HOT, {"t.csv": TABLE, name: text}, "t.csv", argument)


def test_a_key_that_a_recording_has_is_not_written_by_its_action_too(run, tmp_path):
    with recording.writing(tmp_path / "r.mcap") as write:
        write(Change("cpu", 95, 1, NOON, "set", 0))
        write(Change("alarm", True, 1, NOON + 0.01, "set", 0))
    rules = rule("cpu > 90", "hot", action="raise") + rule("alarm", "told", on="each")
    result = run(rules + '[action.raise]\nkind = "set"\nkey = "alarm"\n', {}, "r.mcap", "--json")
    assert decided(result, "rule") == [("hot",), ("told",)]
    assert "not from the actions: alarm" in result.stderr


def test_a_journal_takes_only_and_gives_its_groups(run):
    said = "took 12ms for ana", "chatter"
    entries = [{"MESSAGE": text, "__REALTIME_TIMESTAMP": "1900000000000000"} for text in said]
    capture = "[capture.j]\nkind = 'journal'\nonly = 'took (?P<ms>\\S+)'\n"
    rules = rule("j", on="each", message='{j["ms"] + 1}, {j["message"]}') + capture
    result = run(rules, {"j.json": "\n".join(map(json.dumps, entries))}, "j=j.json", "--json")
    assert decided(result) == [("13, took 12ms for ana",)]
    assert "bad rows" not in result.stderr


def test_actions_and_messages_read_the_clock_in_the_config_s_zone(run):
    action = """
        [action.name]
        kind = "set"
        key = "file"
        value = "{now():%Y-%m-%d}.{hour()}.{weekday()}.{time:%H%M}.{now() - 86400:%a}.{message}"
    """
    rules = rule("cpu", "first", action="name", by="cpu", message="{now():%H:%M %Z}")
    rules += rule("file", message="{file}") + action
    result = run(rules, {"t.csv": "time,cpu\n2030-01-07 02:30,1\n"}, "t.csv", "--json")
    assert decided(result)[1] == ("2030-01-07.2.0.0230.Sun.02:30 JST",)


def test_a_test_can_make_an_action_fail(tmp_path):
    (tmp_path / "a.toml").write_text("""
        name = "t"
        rule = [
            { name = "nightly", schedule = "0 14 * * *", action = "backup" },
            { name = "bad", when = "not backup.ok", action = "note" },
        ]
        action.backup = { kind = "log", result = "backup", on_failure = "note" }
        action.note = { kind = "log" }
        [[test]]
        fail = ["backup"]
        until = "2d"
        expect = [{ rule = "backup/on_failure", count = 2 }, { rule = "bad", count = 1 }]
        [[test]]
        until = "2d"
        expect = [{ rule = "backup/on_failure", count = 0 }, { rule = "bad", count = 0 }]
    """)
    result = CliRunner().invoke(check, [str(tmp_path / "a.toml")], catch_exceptions=False)
    assert result.stdout.count("passed") == 2, result.stdout


def test_a_compressed_log_is_read_like_a_plain_one(run, tmp_path):
    packed = gzip.compress(b"2030-01-07 12:00:00 up\n" * 9000)
    (tmp_path / "a.log.2.gz").write_bytes(packed)
    (tmp_path / "cut.log.gz").write_bytes(packed[:-20])
    rules = rule('"down" in log')
    assert "9,000 writes" in run(rules, {}, "log=a.log.2.gz").stdout
    for argument, why in ("log=cut.log.gz", "cannot unpack"), ("a.log.2.gz", "KEY=a.log.2.gz"):
        with pytest.raises(ShoalError, match=why):
            run(rules, {}, argument)


def test_a_json_log_that_was_taken_for_a_table_is_pointed_out(run):
    rules = '[capture.app]\nkind = "tail"\npath = "a"\nformat = "json"\n' + rule('app["level"]')
    result = run(rules, {"y.jsonl": '{"time": 20, "level": "error", "n": 1}\n'}, "y.jsonl")
    assert "give app=y.jsonl" in result.stderr
