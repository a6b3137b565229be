"""The kinds of capture and action, and what another package needs in order to add one.

A kind is one class: its fields, its checks, what it needs of the machine, and its code. See
docs/extending.md. Durations, `${VARIABLES}`, relative paths and the errors for unknown fields work
in every kind. `Period` is a duration above zero, and `Argv` is a program with its arguments. A
capture's class variable `key_meanings` tells `shoal help` what each of its keys holds.

Shoal's own kinds are the files of `capture/` and `action/`, each named for its kind, and need no
entry point. After adding one, run `make docs`, and pin its fields with `python -m
tests.test_surface > tests/surface.txt`.
"""

from shoald.fields import Argv, ConfigError, Period
from shoald.kinds._registry import ACTIONS, CAPTURES, Registry
from shoald.kinds.action import Action, Invocation
from shoald.kinds.capture import Capture, CapturedKeys, Feed, Sample
from shoald.needs import Needs

__all__ = [
    "ACTIONS",
    "CAPTURES",
    "Action",
    "Argv",
    "Capture",
    "CapturedKeys",
    "ConfigError",
    "Feed",
    "Invocation",
    "Needs",
    "Period",
    "Registry",
    "Sample",
]
