"""The last hour of what the rules read, for their charts.

A key is sampled every two seconds. Its history on the board, if it has one, fills in between.
"""

import re
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from shoal.board import Board, Entry, decode, encode
from shoal.decide.expression import Expression
from shoal.decide.policy import Policy
from shoal.decide.rule import Rule
from shoal.errors import ShoalError
from shoald import rule_client
from shoald.observer._key_listing import plottable
from shoald.process import rule_keys

SAMPLES = 1800
MOST_KEYS = 200
WRITES_READ = 500
MOST_SERIES = 6
MOST_FIELDS = 16


class InputSample(NamedTuple):
    time: float
    version: int
    numbers: float | dict[str, float | None] | None  # the value, or a table's fields


class _Samples:
    """A key's last SAMPLES samples. They are kept encoded, in about a third of the memory."""

    def __init__(self) -> None:
        self.version = 0  # of the latest
        self._encoded: deque[bytes] = deque(maxlen=SAMPLES)

    def add(self, sample: InputSample) -> None:
        self.version = sample.version
        self._encoded.append(encode([*sample]))

    def __iter__(self) -> Iterator[InputSample]:
        return (InputSample(*decode(each)) for each in self._encoded)


def keys_read(board: Board, policy: Policy, rules: Iterable[Rule]) -> list[str]:
    """The keys that those rules name in `when`, `clear` and `trigger`."""
    found: list[str] = []
    with rule_client.own_functions_of(board, policy):
        for rule in rules:
            for text in filter(None, (rule.when, rule.clear)):
                found += sorted(Expression(text).keys)
            found += rule.triggers
    return list(dict.fromkeys(found))


class RuleInputs:
    """Keys that rules name are sampled from the start, and others once they are charted."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._lock = threading.Lock()
        self._policy_version = 0
        self._samples: dict[str, _Samples] = {}  # least recently wanted first

    def sample(self) -> None:
        board = self._board
        with self._lock:
            if (version := board.version(rule_keys.POLICY)) != self._policy_version:
                self._policy_version = version
                with suppress(ShoalError, KeyError):
                    policy = rule_client.running_policy(board)
                    for key in keys_read(board, policy, policy.rules)[:MOST_KEYS]:
                        self._follow(key)
            for key, samples in self._samples.items():
                if board.version(key) != samples.version and (entry := board.read(key)):
                    samples.add(_sample(entry))

    def series(self, rule: Rule, keys: Iterable[str], fired: list[Any]) -> list[dict[str, Any]]:
        """Each has a `name` and `points` of time and value. `fired` is of (time, inputs)."""
        words = set(re.findall(r"\w+", f"{rule.when} {rule.clear}"))
        found: list[dict[str, Any]] = []
        for key in keys:
            samples = self._samples_of(key)
            for name, points in _columns(key, samples, words).items():
                # A peak that came and went between samples is in the decision that it caused.
                peaks = ((at, plottable(inputs.get(name))) for at, inputs in fired)
                points += [(at, number) for at, number in peaks if number is not None]
                found.append({"name": name, "key": key, "points": sorted(points, key=_first)})
        return found[:MOST_SERIES]

    def _samples_of(self, key: str) -> list[InputSample]:
        board = self._board
        with self._lock:
            by_time = {each.time: each for each in self._follow(key)}
        past = board.history(key, after=max(0, board.version(key) - WRITES_READ))
        by_time |= {entry.time: _sample(entry) for entry in past}
        return [by_time[at] for at in sorted(by_time)]

    def _follow(self, key: str) -> _Samples:
        samples = self._samples[key] = self._samples.pop(key, _Samples())
        if len(self._samples) > MOST_KEYS:
            del self._samples[next(iter(self._samples))]
        return samples


def _first(point: tuple[float, float | None]) -> float:
    return point[0]


def _sample(entry: Entry) -> InputSample:
    if not isinstance(entry.value, dict):
        return InputSample(entry.time, entry.version, plottable(entry.value))
    fields = ((k, plottable(v)) for k, v in entry.value.items() if isinstance(k, str))
    numbers = [(name, number) for name, number in fields if number is not None]
    return InputSample(entry.time, entry.version, dict(numbers[:MOST_FIELDS]))


def _columns(
    key: str, samples: list[InputSample], words: set[str]
) -> dict[str, list[tuple[float, float | None]]]:
    """The key's number, or the fields that the rule names, or else how often it is written."""
    if any(isinstance(each.numbers, float) for each in samples):
        return {
            key: [(s.time, s.numbers if isinstance(s.numbers, float) else None) for s in samples]
        }
    tables = [(each.time, each.numbers) for each in samples if isinstance(each.numbers, dict)]
    if fields := sorted(words & {name for _, table in tables for name in table}):
        return {f"{key}.{f}": [(at, table.get(f)) for at, table in tables] for f in fields}
    if not samples:
        return {}
    writes = {int(samples[0].time // 10): 1}
    for earlier, later in pairwise(samples):
        period = int(later.time // 10)
        writes[period] = writes.get(period, 0) + max(0, later.version - earlier.version)
    now = int(time.time() // 10)
    periods = range(max(min(writes), now - 360), now + 1)
    return {f"{key}: writes in 10 s": [(10.0 * each, writes.get(each, 0)) for each in periods]}
