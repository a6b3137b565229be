"""Patterns, pacing and display, which need no board."""

import json
from datetime import datetime
from fnmatch import fnmatchcase

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import Change, Opaque
from shoal.board import Encoded, encode, to_json
from shoal.board._core import matches
from shoal.board._thinning import ChangePacer

PIECES = ["a", "b", "é", ".", "*", "?", "[ab]", "[!a]", "[a-é]", "[*]", "[]]", "]", "-"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), st.text("abé.*]-[", max_size=5))
def test_patterns_agree_with_fnmatch(pattern, key):
    assert matches(pattern, key) == fnmatchcase(key, pattern)
    assert matches(f"{pattern}[", key) == fnmatchcase(key, f"{pattern}[")


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*PIECES, "shoal.", "a" * 7]), max_size=8), st.booleans())
def test_a_pattern_that_begins_as_the_key_does_agrees_too(pieces, spelled):
    start = "".join(pieces)
    key = (start if spelled else start.replace("[ab]", "a").replace("*", "")) + "end"
    assert matches(start + "*d", key) == fnmatchcase(key, start + "*d")


def test_a_value_that_is_already_encoded_is_written_as_that_value(board):
    record = {"rule": "hot", "values": [1.5, None, "x" * 5000]}
    board.set("k", ["first", Encoded(encode(record)), "last"])
    assert board.get("k") == ["first", record, "last"]


def test_many_stars_do_not_backtrack_for_ever():
    assert not matches("*a" * 100 + "b", "a" * 120)


def paced(pacer, writes):
    """The time, value and `missed` of what passes, with a write at each of these seconds."""
    return [
        (now, change.value, change.missed)
        for now in range(30)
        for change in pacer.pace([Change("k", now, now, 0, "set", 0)] * (now in writes), now)
    ]


@pytest.mark.parametrize(
    ("pacer", "expected"),
    [
        (
            ChangePacer(throttle=5, debounce=0, every=1),
            [(0, 0, 0), (5, 3, 2), (12, 12, 0), (17, 13, 0)],
        ),
        (ChangePacer(throttle=0, debounce=4, every=1), [(7, 3, 3), (17, 13, 1)]),
        (ChangePacer(throttle=0, debounce=0, every=3), [(2, 2, 2), (13, 13, 2)]),
    ],
)
def test_pacing(pacer, expected):
    assert paced(pacer, {0, 1, 2, 3, 12, 13}) == expected


def test_every_value_can_be_shown_as_strict_json():
    value = {
        1: (float("nan"), b"\xff", datetime(2030, 1, 2), Opaque("Pose", [True, None])),
        "small": np.eye(2, dtype="int8"),
        "large": np.zeros((100, 3)),
    }
    assert json.loads(json.dumps(to_json(value), allow_nan=False)) == {
        "1": [
            "nan",
            {"bytes": 1, "hex": "ff"},
            "2030-01-02T00:00:00",
            {"type": "Pose", "data": [True, None]},
        ],
        "small": {"dtype": "int8", "shape": [2, 2], "data": [[1, 0], [0, 1]]},
        "large": {"dtype": "float64", "shape": [100, 3]},
    }
