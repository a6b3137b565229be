"""A Python file in place of a config: loading it, the commands, the daemon, and reloads."""

import json
import os
import subprocess
import sys

import pytest

from shoal import TaskBus
from shoald.config import ConfigError, _probe, load
from shoald.config._digests import Digests
from shoald.config.app_source import AppSource
from shoald.process import keys
from tests.daemon.harness import AppDaemon, environment, shoal
from tests.support import eventually

GARDEN = """\
import asyncio, time
from pathlib import Path
from shoald import App

app = App.load("base.toml")
LOW = 20

def probe():
    from sensors import OFFSET
    return int(Path("soil.txt").read_text()) + OFFSET

@app.capture(every="20ms")
async def soil():
    return probe()

@app.capture
def ticks():
    yield "first"

@app.function
def lack(soil):
    return LOW - soil

@app.action
def water(decision):
    app.board.set("watered", decision["message"])

@app.task
def double(n: int) -> int:
    return 2 * n

@app.process(env={"BED": "roses"})
async def gardener():
    try:
        app.board.set("doubled", double.submit(21).result())
        await asyncio.sleep(3600)
    finally:
        Path("tidied").touch()

app.rule("dry", when="lack(soil) > 0", action=water, message="lacks {lack(soil)}")
app.run()
"""


@pytest.fixture
def garden(tmp_path, board_name):
    (tmp_path / "base.toml").write_text(f'name = "{board_name}"\nstate_dir = "state"\n')
    (tmp_path / "sensors.py").write_text("OFFSET = 1\n")
    (tmp_path / "soil.txt").write_text("29")
    (tmp_path / "garden.py").write_text(GARDEN)
    return tmp_path / "garden.py"


def test_it_runs_survives_a_broken_edit_and_takes_a_sound_one(garden, tmp_path, board_name):
    with AppDaemon(tmp_path, board_name, GARDEN) as daemon:
        board = daemon.board
        eventually(lambda: board.get("soil") == 30 and board.get("ticks") == "first")
        eventually(lambda: board.get("doubled") == 42)
        assert "`when` is false" in shoal("why", "dry", "--board", board_name).stdout

        (tmp_path / "soil.txt").write_text("no reading")
        daemon.wait_for_log("garden:soil raised ValueError")
        (tmp_path / "soil.txt").write_text("9")
        eventually(lambda: board.get("watered") == "lacks 10")

        base = (tmp_path / "base.toml").read_text()
        for name in "base.toml", "sensors.py":
            (tmp_path / name).write_text("half (")
        assert "garden.py:6: SyntaxError" in daemon.reload(GARDEN.replace("= 20", "= )"))["error"]
        daemon.kill("capture.soil")
        (tmp_path / "soil.txt").write_text("49")
        eventually(lambda: board.get("soil") == 50)

        (tmp_path / "base.toml").write_text(base)
        (tmp_path / "sensors.py").write_text("OFFSET = 1\n")
        edited = GARDEN.replace("LOW = 20", "LOW = 57").replace('"first"', '"second"')
        assert daemon.reload(edited)["changes"] == "restarted capture.ticks, decision.fast"
        eventually(lambda: board.get("ticks") == "second" and board.get("watered") == "lacks 7")
        assert daemon.reload(edited.replace("2 * n", "3 * n"))["changes"] == (
            "restarted executor, process.gardener"
        )
        eventually(lambda: board.get("doubled") == 63)
        assert (tmp_path / "tidied").exists()

        # While a reload's import hangs, children are still restarted, and a stop is still heard.
        daemon.configure("import time\nopen('began', 'w')\ntime.sleep(3600)\n")
        board.set(keys.RELOAD, True)
        eventually((tmp_path / "began").exists)
        daemon.kill("capture.ticks")
        bus = TaskBus(board)
        assert bus.future(bus.submit("double", {"n": 1})).result(30) == 3
    assert daemon.process.returncode == 0
    assert [each for each in daemon.logs() if "as it stopped" in each["message"]] == []


def test_the_tools_take_it(garden, tmp_path):
    garden.write_text("print('loaded')\n" + GARDEN)
    checked = shoal("check", garden, "--json")
    assert json.loads(checked.stdout)["passed"] and "warning" not in checked.stdout, checked
    (tmp_path / "past.csv").write_text("time,soil\n2025-01-01 10:00,30\n2025-01-01 11:00,5\n")
    tested = shoal("backtest", garden, tmp_path / "past.csv", "--json")
    assert json.loads(tested.stdout)["message"] == "lacks 15"
    assert f" run {garden}\n" in shoal("unit", garden).stdout
    assert f"config {garden}" in shoal("doctor", garden).stdout


def test_loading_imports_nothing_of_the_users(garden):
    assert list(load(garden).capture) == ["soil", "ticks"]
    assert not {"garden", "sensors"} & sys.modules.keys()


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("def f():\n    return nope\nf()", "garden.py:2: NameError: name 'nope'"),
        ("import sys\nsys.exit(3)", "garden.py:2: SystemExit: 3"),
        ("import os\nos.kill(os.getpid(), 9)", "garden.py: Python was killed"),
        ("x = 1", "garden.py: makes no App"),
        ("from shoald import App\na, b = App('a'), App('b')", "garden.py: has the apps a, b"),
        ("from shoald import App\n\na = App('a', stat_dir='s')", "garden.py:3: stat_dir: unknown"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(garden, source, why):
    garden.write_text(source)
    with pytest.raises(ConfigError) as caught:
        load(garden)
    assert why in str(caught.value)


def test_an_import_that_never_ends_is_refused(garden, monkeypatch):
    monkeypatch.setattr(_probe, "LONGEST_SECONDS", 0.2)
    garden.write_text("import time\ntime.sleep(3600)")
    with pytest.raises(ConfigError, match="still being imported"):
        load(garden)


def test_a_script_that_declares_more_than_its_import_is_refused(garden):
    extra = 'if __name__ == "__main__":\n    app.rule("x", when="a", action=water)\n    app.run()'
    garden.write_text(GARDEN.replace("app.run()", extra))
    ran = subprocess.run([sys.executable, garden], capture_output=True, text=True, timeout=60)
    assert ran.returncode == 2 and "rule: differs when the daemon imports" in ran.stderr


HOSTING = """
import asyncio, os, sys
from shoald import App

app = App(os.environ["NAME"], state_dir="state")

@app.action
def double(decision):
    app.board.set("doubled", 2 * int(decision["message"]))

app.rule("asked", on="each", when="n > 0", action=double, message="{n}")

async def main():
    try:
        app.run()
    except Exception as error:
        print(error)
    async with app.running():
        app.board.set("n", 21)
        await asyncio.to_thread(app.board.wait, "doubled", after=0)
    print(app.board.get("doubled"), "shoal.daemon" in app.board)
    with app.running():
        print("shoal.daemon" in app.board, flush=True)
        os.kill(os.getpid(), 9)

if __name__ == "__main__":
    asyncio.run(main())
"""


def test_a_program_can_run_the_daemon_beside_it_and_leaves_none_behind(tmp_path, board):
    (tmp_path / "host.py").write_text(HOSTING)
    command, env = [sys.executable, tmp_path / "host.py"], environment({"NAME": board.name})
    refusal, *lines = subprocess.run(command, env=env, stdout=subprocess.PIPE).stdout.splitlines()
    assert b"use app.running()" in refusal
    assert lines == [b"42 False", b"True"]
    eventually(lambda: keys.DAEMON not in board)


def test_a_daemon_that_cannot_start_beside_a_program_raises(tmp_path, board_name):
    (tmp_path / "state").touch()
    (tmp_path / "host.py").write_text(HOSTING)
    command, env = [sys.executable, tmp_path / "host.py"], environment({"NAME": board_name})
    ran = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "ShoalError: the daemon ended with status 2 as it started" in ran.stderr


def test_a_test_can_import_a_file_that_ends_in_run(garden):
    code = "from garden import app; print(app.simulate().decisions)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=garden.parent, timeout=60)
    assert output == b"[]\n"


def test_a_polled_function_that_hangs_restarts_its_capture(tmp_path, board_name):
    source = f"""\
import os, time
from shoald import App
app = App("{board_name}", state_dir="state")
@app.capture(every="10ms", timeout="50ms")
def pid():
    if "pid" not in app.board:
        app.board.set("pid", 0)
        time.sleep(3600)
    return os.getpid()
app.run()
"""
    with AppDaemon(tmp_path, board_name, source).unhealthy() as daemon:
        daemon.wait_for_log("did not return within its timeout")
        assert eventually(lambda: daemon.board.get("pid")) != os.getpid()


@pytest.mark.parametrize(
    ("file", "old", "new", "affected"),
    [
        ("garden.py", "LOW = 20", "LOW  =  20  # dry", ""),
        ("garden.py", "lack(soil) > 0", "lack(soil) > 1", ""),
        ("garden.py", "LOW = 20", "LOW = 21", "lack"),
        ("garden.py", "soil.txt", "other.txt", "soil"),
        ("garden.py", "2 * n", "n + n", "double gardener"),
        ("garden.py", "import asyncio, time", "import asyncio", "all"),
        ("garden.py", "LOW = 20", "LOW = 20; time.tzset()", "all"),
        ("sensors.py", "1", "2", "all"),
    ],
)
def test_an_edit_affects_the_functions_that_depend_on_it(garden, file, old, new, affected):
    lines = {
        name: next(n for n, line in enumerate(GARDEN.splitlines(), 1) if f"def {name}(" in line)
        for name in ("soil", "ticks", "lack", "water", "double", "gardener")
    }
    before = Digests(AppSource.copy(garden), {"app"})
    path = garden.with_name(file)
    path.write_text(path.read_text().replace(old, new))
    after = Digests(AppSource.copy(garden), {"app"})
    changed = [name for name, line in lines.items() if before.of([line]) != after.of([line])]
    assert changed == (list(lines) if affected == "all" else affected.split())
