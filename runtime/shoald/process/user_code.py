"""Finds the code that a config names: a "module:function", or a program."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError

Functions = Mapping[str, Callable[..., Any]]

_providers: dict[str, Callable[[], Functions]] = {}


def provide(calls: Iterable[str], load: Callable[[], Functions]) -> None:
    """Have `resolve` ask `load` for these calls: an app's functions need not be importable."""
    _providers.update(dict.fromkeys(calls, load))


def resolve(call: str, directory: Path) -> Callable[..., Any]:
    """Import the function, looking first in `directory`, the config's own."""
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    load = _providers.get(call)
    try:
        function: Callable[..., Any] = load()[call] if load else pkgutil.resolve_name(call)
    except Exception as error:  # importing runs the user's code
        raise ShoalError(f'cannot load "{call}": {type(error).__name__}: {error}') from error
    if not callable(function):
        raise ShoalError(f'"{call}" is a {type(function).__name__}, not a function')
    return function


def resolve_handler(call: str, directory: Path, board: str, in_hive: bool) -> Callable[..., Any]:
    """`resolve`, refusing a `@bus.task` function whose tasks the daemon would never see."""
    from shoal.board import Blackboard
    from shoal.tasks.function import BoundFunction, wrong_bus

    function = resolve(call, directory)
    if isinstance(function, BoundFunction) and (why := wrong_bus(function, board, "tasks")):
        may_be_the_hives = in_hive and not isinstance(function.bus.board, Blackboard)
        if not may_be_the_hives:
            raise ShoalError(f'"{call}" {why}')
    return function


def search_path() -> str:
    """PATH, on which `python` and `shoal` are Shoal's own even if its venv was not activated."""
    own, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    return path if own in path.split(":") else f"{own}:{path}"
