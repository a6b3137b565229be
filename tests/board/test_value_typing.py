"""What a type checker makes of reads that give `type=` and of task functions, and how scripts'
classes are named."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import shoal

PROGRAM = """
from dataclasses import dataclass
from typing import Any, assert_type
from shoal import Blackboard, Board, TaskBus, TaskFuture

@dataclass
class Frame:
    width: int

async def read(shared: Blackboard, board: Board) -> None:
    assert_type(shared.get("cam"), Any)
    assert_type(shared.get("cam", type=Frame), Frame | None)
    assert_type(board.get("cam", Frame(1), type=Frame), Frame)
    assert_type(board.get("cam", type=list[Frame]), list[Frame] | None)
    assert_type(shared.wait("cam", type=Frame).value, Frame)
    assert_type(shared.wait("cam").value, Any)
    assert_type(board.history("cam", type=Frame)[0].value, Frame)
    assert_type((await board.aio.wait("cam", type=Frame)).value, Frame)
    with board.transaction() as tx:
        assert_type(tx.get("cam", type=Frame), Frame | None)

async def call(bus: TaskBus) -> None:
    @bus.task
    def crop(width: int) -> Frame: return Frame(width)
    @bus.task(attempts=1)
    async def fetch(url: str) -> Frame: return Frame(1)
    @bus.task
    def crop_later(width: int) -> TaskFuture[Frame]: return crop.submit(width)
    @bus.task(batch=4)
    def widths(frames: list[Frame]) -> list[int]: return []

    assert_type(crop(1), Frame)
    assert_type(await fetch("a"), Frame)
    assert_type(crop_later(1), TaskFuture[Frame])
    assert_type(widths([]), list[int])
    assert_type(fetch.submit("a").result(), Frame)
    assert_type(crop_later.submit(1).result(), Frame)
    assert_type(widths.submit(Frame(1)).result(), int)
"""
SCRIPT = """
import sys, dataclasses, shoal

@dataclasses.dataclass
class Frame:
    width: int

if __name__ == "__main__":
    board = shoal.Blackboard(sys.argv[1])
    %s
"""


def test_a_type_checker_knows_the_result(tmp_path):
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "-c", PROGRAM]
    env = os.environ | {"MYPYPATH": str(Path(shoal.__file__).parents[1])}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_a_scripts_class_is_known_by_its_file(tmp_path, board_name):
    scripts = {
        "camera": "board.set('cam', Frame(1))",
        "lidar": "assert board.get('cam', type=Frame) == Frame(1); "
        "assert board.get('cam') == {'width': 1}; "
        "import camera; assert board.get('cam') == camera.Frame(1)",
    }
    for name, last_line in scripts.items():
        (tmp_path / f"{name}.py").write_text(SCRIPT % last_line)
        subprocess.run([sys.executable, tmp_path / f"{name}.py", board_name], check=True)
