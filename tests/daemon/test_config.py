import json
import re
from datetime import datetime
from pathlib import Path

import pytest

from shoald.config import MAX_BYTES, ConfigError, load, parse
from shoald.pipeline import Pipeline
from tests.daemon.harness import shoal

EXAMPLE = """
name = "web1"
state_dir = "state"
timezone = "Europe/Berlin"

[capture.host]
kind = "host"
every = "1.5s"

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

[process.detector]
argv = ["python", "detect.py"]

[executor]
workers = 2
dispatch = "fifo"

[observer]
listen = "127.0.0.1:8420"

[board]
size = "64MiB"
"""
HERE = Path("/srv/app")


def refusal(text):
    with pytest.raises(ConfigError) as refused:
        parse(text, HERE)
    return str(refused.value)


def test_units_and_paths_are_converted(tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbf" + EXAMPLE.replace("\n", "\r\n").encode())
    monkeypatch.chdir(tmp_path.parent)
    config = load(f"{tmp_path.name}/a.toml")
    assert config.capture["host"].every == 1.5
    assert config.board.size == 2**26
    assert config.capture["applog"].path == tmp_path / "app.log"
    assert config.state_dir == tmp_path / "state"
    assert datetime(2025, 7, 1, tzinfo=config.zone).utcoffset().seconds == 7200


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("every =", "evry =", 'capture.host.evry: unknown field; did you mean "every"?'),
        ("[executor]", "[executer]", 'executer: unknown field; did you mean "executor"?'),
        ("when =", "wehn =", 'rule[0].wehn: unknown field; did you mean "when"?'),
        ('"tail"', '"tial"', 'did you mean "tail"?'),
        ('kind = "tail"', "", "capture.applog.kind: is required: one of host, "),
        ('"beginning"', '"begining"', 'capture.applog.start: "begining" is not one of'),
        ('"1.5s"', '"soon"', "capture.host.every: 'soon' is not a duration"),
        ('"64MiB"', '"big"', "board.size: 'big' is not a size"),
        ("workers = 2", 'workers = "2"', "executor.workers: expected integer, got string"),
        ('path = "app.log"', "", "capture.applog.path: is required"),
        ('"app.log"', "7", "capture.applog.path: expected path, got integer"),
        ("[[rule]]", "[rule]", "rule: expected an array; a table that may repeat takes [[double"),
        ("[capture.host]", "[capture]", "capture.kind: expected a table"),
        ('["python", "detect.py"]', '"python x"', "process.detector.argv: expected array, got"),
        ("Europe/Berlin", "europe/berln", 'did you mean "Europe/Berlin"?'),
        ("Europe/Berlin", "../../etc/passwd", "timezone: no zone is called"),
        ('"web1"', '"../web1"', "name: '../web1' is not a name"),
        ('size = "64MiB"', "mode = 660", "board.mode: write 0o600"),
        ('size = "64MiB"', 'group = "root"', "board.group: does nothing without mode"),
        ('size = "64MiB"', 'persist = ["shoal.*"]', "board.persist[0]: keys under shoal."),
        ("workers = 2", "affinity_wait = 1", "executor.affinity_wait: does nothing unless"),
        ("workers = 2", "workers 2", "line 30, column 9: not TOML"),
        (
            '"app.log"',
            '"${SHOAL_UNSET}"',
            "capture.applog.path: the environment has no SHOAL_UNSET",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_place(right, wrong, said):
    assert said in refusal(EXAMPLE.replace(right, wrong))


def test_variables_come_from_the_environment_and_are_secret(monkeypatch):
    monkeypatch.setenv("WORD", "hunter2 ${OTHER}")
    monkeypatch.setenv("N", "3")
    text = EXAMPLE.replace("detect.py", "${WORD} $${WORD} $WORD").replace("= 2", '= "${N}"')
    config = parse(text, HERE)
    assert config.process["detector"].argv[1] == "hunter2 ${OTHER} ${WORD} $WORD"
    assert config.executor.workers == 3
    assert config.hide("said hunter2 ${OTHER}") == "said ${WORD}"
    assert "'${WORD}' is not a duration" in refusal(EXAMPLE.replace("1.5s", "${WORD}"))


def test_the_state_directory_is_systemds_or_else_the_users(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/x")
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/shoal/a:/var/lib/b")
    assert parse('name = "a"', HERE).state_dir == Path("/var/lib/shoal/a")
    monkeypatch.delenv("STATE_DIRECTORY")
    assert parse('name = "a"', HERE).state_dir == Path("/x/shoal/a")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "name: is required"),
        (b'\nname = "caf\xe9"', "line 2 is not UTF-8"),
        (b"#" * (MAX_BYTES + 1), "larger than 4 MiB"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"name = " + b"[" * 40 + b"]" * 40, "nested more than 32 deep"),
    ],
    ids=["empty", "latin-1", "huge", "very deep", "deep"],
)
def test_a_file_that_is_no_config_is_refused_by_name(tmp_path, content, said):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"a\.toml: .*{said}"):
        load(tmp_path / "a.toml")


def processes(config):
    return Pipeline.compile(config).processes


def test_a_process_with_nothing_to_do_is_not_started():
    assert processes(parse('name = "a"', HERE)) == {}
    assert set(processes(parse(EXAMPLE, HERE))) == {
        *("capture.host", "capture.applog", "process.detector"),
        *("decision.fast", "executor", "observer"),
    }


@pytest.mark.parametrize(
    ("old", "new", "restarted"),
    [
        ('"1.5s"', '"1500ms"  # the same', set()),
        ('"1.5s"', '"2s"', {"capture.host"}),
        ("FATAL", "ERROR", {"decision.fast"}),
        ("workers = 2", "workers = 3", {"executor"}),
        ("detect.py", "other.py", {"process.detector"}),
        ("8420", "8421", {"observer"}),
    ],
)
def test_a_change_touches_only_the_processes_that_read_it(old, new, restarted):
    before, after = (processes(parse(text, HERE)) for text in (EXAMPLE, EXAMPLE.replace(old, new)))
    assert {name for name in before if before[name] != after[name]} == restarted


@pytest.mark.parametrize(
    ("before", "after", "is_restarted"),
    [
        ('when = "t.x > 1"', 'when = "t.y > 1"', True),
        ('when = "t.x > 1"', 'when = "t.x > 2 and other"', False),
        ('when = "it"\nfor_each = "t.a*"', 'when = "it"\nfor_each = "t.b*"', True),
        ('when = "it"\nfor_each = "*.a"', 'when = "it"\nfor_each = "*.b"', True),
        ('when = "it"\nfor_each = "to.*"', 'when = "it"\nfor_each = "u.*"', False),
    ],
)
def test_a_capture_restarts_when_it_must_wait_for_other_keys(before, after, is_restarted):
    """Or it would wait for ever for a cursor that the rules no longer move."""
    text = 'name = "a"\ncapture.t = { kind = "table", path = "t.csv" }\naction.a.kind = "log"\n'
    text += '[[rule]]\nname = "r"\naction = "a"\n'
    old, new = (processes(parse(text + rule, HERE))["capture.t"] for rule in (before, after))
    assert (old != new) == is_restarted


@pytest.mark.parametrize("fields", ['kind = "host"', 'kind = "mqtt", topics = ["a"]'])
def test_a_capture_that_cannot_wait_is_not_restarted_for_a_rule(fields):
    text = f'name = "a"\ncapture.t = {{ {fields} }}\naction.a.kind = "log"\n'
    text += 'rule = [{ name = "r", action = "a", when = "t.x" }]'
    old, new = (processes(parse(each, HERE)) for each in (text, text.replace("t.x", "t.y")))
    assert old["capture.t"] == new["capture.t"]


@pytest.mark.parametrize(
    ("rate", "count", "seconds"),
    [("10/.5s", 10, 0.5), ("3/h", 3, 3600), ("3 / 1h30m", 3, 5400), ("2/ms", 2, 0.001)],
)
def test_a_rate_and_a_limit_are_read_alike(rate, count, seconds):
    text = f'name = "a"\nexecutor.rates.k = "{rate}"\naction.a = {{kind = "log", limit = "{rate}"}}'
    config = parse(text, HERE)
    assert config.action["a"].allowance == (count, seconds)
    assert config.executor.starts_per_second == {"k": count / seconds}


def test_check_names_the_code_that_it_cannot_find(tmp_path):
    (tmp_path / "a.toml").write_text(
        'name = "a"\nworker.w.handlers.k = "json:lods"\nprocess.p.argv = ["./absent"]\n'
        'capture.eye = { kind = "video", source = "absent.mp4" }'
    )
    result = shoal("check", tmp_path / "a.toml")
    warned = re.findall(r"warning: ([\w.]+):", result.stdout)
    assert (result.returncode, warned) == (0, ["capture.eye", "worker.w", "process.p"])


def test_check_prints_the_schema():
    schema = json.loads(shoal("check", "--schema").stdout)
    assert schema["required"] == ["name"]
    assert schema["additionalProperties"] is False
    assert "directory" not in schema["properties"]
    assert schema["$defs"]["Alive"]["properties"]["within"]["type"] == ["number", "string"]
