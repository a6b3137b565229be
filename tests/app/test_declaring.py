"""An App is the config that the same TOML would be, and its mistakes name their line."""

import inspect
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import msgspec
import pytest

from shoald import App, ConfigError
from shoald.config import ConfigFile, parse

HERE = Path(__file__).parent
TOML = """
name = "garden"
state_dir = "state"
governor = { per_hour = 5, gap = "1m" }
capture.log = { kind = "tail", path = "pump.log" }
capture.soil = { kind = "python", call = "test_declaring:soil", every = "1s" }
process.pump = { argv = ["pump", "-v"] }
action.note = { kind = "log" }
[action.water]
kind = "python"
call = "test_declaring:water"
argument = "decision"
limit = "3/1h"
exhausted = "note"
[[rule]]
name = "dry"
when = "soil < 20"
for = "2m"
action = "water"
"""


def soil():
    return 10


def water(decision):
    pass


def test_it_is_the_config_that_toml_gives():
    app = App("garden", state_dir=Path("state"), governor={"per_hour": 5}, timezone=None)
    app.configure(governor={"gap": timedelta(minutes=1)})
    app.capture("log", kind="tail", path="pump.log")
    app.process("pump", argv=("pump", "-v"))
    assert app.capture(every="1s")(soil) is soil
    assert app.action(limit="3/1h", exhausted=app.action("note", kind="log"))(water) is water
    app.rule("dry", when="soil < 20", for_="2m", action=water)
    ours, theirs = app._config(), parse(TOML, HERE)
    for field in msgspec.structs.fields(ConfigFile):
        assert getattr(ours, field.name) == getattr(theirs, field.name)


def test_a_loaded_file_is_added_to_and_keeps_its_directory(tmp_path):
    (tmp_path / "garden.toml").write_text("\ufeff" + TOML)
    app = App.load(tmp_path / "garden.toml")
    app.rule("wet", when="soil > 80", action="note")
    config = app._config()
    assert [rule.name for rule in config.rule] == ["dry", "wet"]
    assert config.capture["log"].path == tmp_path / "pump.log"
    with pytest.raises(ConfigError, match=r"action.note: is already declared, in .*garden.toml"):
        app.action("note", kind="log")
    (tmp_path / "garden.toml").write_text(TOML.replace("per_hour", "per_huor"))
    with pytest.raises(ConfigError, match=r"garden.toml: governor.per_huor: unknown field"):
        App.load(tmp_path / "garden.toml").check()


def readings():
    yield 1


async def later(x):
    return x


MISTAKES = [
    (lambda a: a.rule("r", when="x", acton="n"), 'rule[0].acton: unknown field; did you mean "a'),
    (lambda a: a.rule("r", when="x >", action=water), "rule[0].when: 'x >' is not an expression"),
    (lambda a: a.rule("r", when="x", action="nope"), "rule[0].action: there is no [action.nope]"),
    (lambda a: a.rule("r", when=lambda: 1, action=water), "rule[0].when: takes no function"),
    (lambda a: a.rule("r", when=water, action=water), "rule[0].when: takes no function"),
    (lambda a: a.rule("r", when="x", action=lambda d: 1), "a lambda needs a name"),
    (lambda a: a.configure(governor={"per_hour": 0}), "governor.per_hour: expected integer >= 1"),
    (lambda a: a.configure(governor={"gap": object()}), "cannot hold a value of type object"),
    (lambda a: a.capture(soil), "capture.soil: needs every="),
    (lambda a: a.capture(every="1s")(readings), "a generator sets its own pace"),
    (lambda a: a.capture(every="soon")(soil), "capture.soil.every: "),
    (lambda a: a.capture(every="1s")(water), "water must take no argument"),
    (lambda a: a.capture("log", path="x.log"), "app.capture(...) needs kind=, or a function"),
    (lambda a: a.action(soil), "soil must take one argument, the decision"),
    (lambda a: a.action(a.action(water)), "action.water: is already declared"),
    (lambda a: a.process(readings), "is a generator"),
    (lambda a: a.function("avg_over")(water), "a built-in function has that name"),
    (lambda a: a.function("key")(water), "a built-in function has that name"),
    (lambda a: a.function(later), "must be a plain function"),
    (lambda a: a.task(concurency=2)(soil), "worker.soil.concurency: unknown field"),
    (lambda a: a.task(attempts=0)(soil), "task soil: attempts"),
]


@pytest.mark.parametrize(("declare", "why"), MISTAKES)
def test_a_mistake_names_its_line(declare, why):
    app = App("garden")
    with pytest.raises(ConfigError) as caught:
        declare(app)
        app.check()
    assert str(caught.value).startswith(f"test_declaring.py:{declare.__code__.co_firstlineno}: ")
    assert why in str(caught.value)


def test_closures_of_one_name_stay_apart():
    app = App("garden")
    for bed in "abc":
        app.capture(bed, every=1)(partial(str.upper, bed))
    config = app._config()
    assert [config.app.find(each.call)() for each in config.capture.values()] == ["A", "B", "C"]


def test_tasks_share_the_worker_that_they_name():
    app = App("garden")
    task = app.task(worker="chores", concurrency=3, attempts=5)(soil)
    app.task(worker="chores", kind="wet")(water)
    (worker,) = app._config().worker.values()
    assert (list(worker.handlers), worker.concurrency, task()) == (["soil", "wet"], 3, 10)
    assert inspect.signature(task) == inspect.signature(soil)


def test_importing_the_package_loads_none_of_it():
    code = "import shoald, sys; print([m for m in sys.modules if m.startswith('shoal')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['shoald']\n"
