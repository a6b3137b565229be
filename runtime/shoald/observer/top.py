"""The full-screen view of `shoal top`. It reads the board, and so needs no listener."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from heapq import nsmallest

import rich.table
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from shoal.board import Board
from shoal.tasks import TaskBus
from shoal.units import format_size
from shoald.history import board_logs
from shoald.observer import status_text
from shoald.observer._key_listing import LARGE_BYTES, OWN, preview
from shoald.observer._trends import Trends
from shoald.observer.overview import existing_bus, overview
from shoald.observer.status_text import State, TextTable
from shoald.process.telemetry import Readings
from shoald.process.terminal import printable

BARS = "▁▂▃▄▅▆▇█"
LONGEST_CELL = 32  # but for the last column, which takes what is left
STYLES = {
    **dict.fromkeys(("healthy", "running", "online", "busy", "act"), "green"),
    **dict.fromkeys(("starting", "stopping", "suspect", "defer", "held"), "yellow"),
    **dict.fromkeys(
        ("degraded", "failed", "stopped", "backoff", "hung", "benched", "offline"), "red"
    ),
}


def watch(board: Board, every: float) -> None:
    screen, console = Screen(board), Console()
    with (
        _unbuffered_keyboard() as keyboard,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(screen.draw(*console.size), refresh=True)
            ready, _, _ = select.select([keyboard], [], [], every)
            if ready and os.read(keyboard, 1) in (b"q", b"Q", b"\x04", b""):
                return


@contextmanager
def _unbuffered_keyboard() -> Iterator[int]:
    keyboard = sys.stdin.fileno()
    settings = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    try:
        yield keyboard
    finally:
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, settings)


class Screen:
    """Each `draw` looks at the board again, and shows rates since the look before."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._bus: TaskBus | None = None
        self._trends = Trends()
        self._drawn_at = 0.0
        self._writes: dict[str, int] = {}
        self._cpu: dict[int, float] = {}

    def draw(self, width: int, height: int) -> RenderableType:
        self._bus = self._bus or existing_bus(self._board)
        readings = Readings.of(self._board)
        state = overview(self._board, self._bus, readings)
        now = time.monotonic()
        elapsed, self._drawn_at = now - self._drawn_at, now
        self._trends.add(now, readings, state["tasks"]["ready"], state["board"]["used"])
        lines = [*status_text.summary(state), *self._rates(width)]
        head = [Text(printable(line), no_wrap=True, overflow="ellipsis") for line in lines]
        head[0].stylize(f"bold {STYLES[state['health']]}")
        tables = [
            self._processes(state, elapsed),
            status_text.failing_captures(state),
            status_text.failed_actions(state),
            status_text.firing(state),
            status_text.alerts(state),
            status_text.nodes(state),
            self._decisions(height),
            self._keys(state, elapsed, height),
            status_text.workers(state),
        ]
        parts: list[RenderableType] = [*head]
        for table in _fitted(tables, height - len(head)):
            parts += ["", _grid(table)]
        return Group(*parts)

    def _rates(self, width: int) -> Iterator[str]:
        trends = self._trends.report()
        for name in ("events", "decisions", "attempts"):
            if any(series := trends["series"][name]):
                shape = sparkline(series[-max(1, width - 24) :])
                yield f"{name:<10} {series[-1]:>8,.1f}/s  {shape}"

    def _processes(self, state: State, elapsed: float) -> TextTable:
        before = self._cpu
        self._cpu = {
            p["pid"]: p["cpu_seconds"] for p in state["processes"] if p["cpu_seconds"] is not None
        }
        table = status_text.processes(state)
        table.headers.insert(-2, "CPU")
        for row, pid in zip(table.rows, (p["pid"] for p in state["processes"]), strict=True):
            known = pid in before and pid in self._cpu
            row.insert(-2, f"{(self._cpu[pid] - before[pid]) / elapsed:.0%}" if known else "")
        return table

    def _decisions(self, limit: int) -> TextTable:
        recent = board_logs.recent_decisions(self._board, limit)
        rows = [
            [
                f"{datetime.fromisoformat(d['time']).astimezone():%H:%M:%S}",
                d["outcome"],
                d["rule"],
                d["message"] or d["reason"],
            ]
            for d in reversed(recent)
        ]
        return TextTable(["DECIDED", "OUTCOME", "RULE", "MESSAGE"], rows)

    def _keys(self, state: State, elapsed: float, limit: int) -> TextTable:
        """The most written first."""
        names = [key for key in self._board.keys() if not key.startswith(OWN)]
        facts = self._board.stats(keys=names)["keys"]
        before = self._writes
        self._writes = {key: f["writes"] for key, f in facts.items()}
        rates = {k: max(0, n - before.get(k, n)) / elapsed for k, n in self._writes.items()}
        rows: list[list[object]] = []
        for key in nsmallest(limit, rates, key=lambda key: (-rates[key], key)):
            size, age = facts[key]["size"], status_text.age(state["time"], facts[key]["time"])
            value = format_size(size) if size > LARGE_BYTES else preview(self._board.get(key))
            rows.append([key, f"{rates[key]:,.0f}", age, value])
        return TextTable(["KEY", "WRITES/S", "AGE", "VALUE"], rows)


def sparkline(values: Sequence[float]) -> str:
    most = max(values) or 1
    return "".join(BARS[round(value / most * (len(BARS) - 1))] for value in values)


def _fitted(tables: Sequence[TextTable], lines: int) -> list[TextTable]:
    """Cut the tables to fit. Each needs two lines beside its rows, and the first has priority."""
    tables = [table for table in tables if table.rows]
    counts = [0] * len(tables)
    for turn in range(max(lines, 0)):
        for index, table in enumerate(tables):
            want = max(1, lines - 2 - 5 * min(2, len(tables) - 1)) if index == turn == 0 else 1
            more = min(want, len(table.rows) - counts[index])
            cost = more + (2 if not counts[index] else 0)
            if more and cost <= lines:
                counts[index] += more
                lines -= cost
    return [TextTable(t.headers, t.rows[:n]) for t, n in zip(tables, counts, strict=True) if n]


def _grid(table: TextTable) -> rich.table.Table:
    grid = rich.table.Table(box=None, pad_edge=False, expand=True, header_style="bold")
    for header in table.headers[:-1]:
        grid.add_column(header, no_wrap=True, max_width=LONGEST_CELL)
    grid.add_column(table.headers[-1], no_wrap=True, ratio=1)
    for row in table.rows:
        cells = ["" if cell is None else printable(str(cell)[:500]) for cell in row]
        styles = ["", STYLES.get(cells[1], ""), *[""] * len(cells)]
        grid.add_row(*map(Text, cells, styles))  # as Text, so that brackets are not markup
    return grid
