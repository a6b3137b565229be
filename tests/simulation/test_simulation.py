"""A quick sample of the simulation, and proof that it can fail."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The rules commit everything but their place in each key.
FORGETFUL = """
import sys
from shoald.decision._outbox import Outbox
from tests.simulation.__main__ import main

commit = Outbox.commit
Outbox.commit = lambda self, writes, *rest: commit(
    self, {key: 0 if ".cursor." in key else value for key, value in writes.items()}, *rest
)
sys.exit(main())
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def test_the_daemon_gives_the_notices_of_a_backtest():
    run = python("-m", "tests.simulation", "--histories", "120")
    assert (run.returncode, run.stderr) == (0, ""), run.stdout
    assert "120 histories, 0 failed" in run.stdout


def test_histories_that_once_failed_pass():
    run = python("-m", "tests.simulation", "--regressions")
    assert (run.returncode, run.stderr) == (0, ""), run.stdout


def test_a_fault_is_found_and_its_history_shrunk():
    run = python("-c", FORGETFUL, "--regressions")
    assert run.returncode == 1
    assert "a notice was invented\n    rule r: " in run.stdout
