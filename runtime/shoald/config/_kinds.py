"""The `[capture.NAME]` and `[action.NAME]` tables: what is checked whatever their kind."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shoald.fields import ConfigError, check_key, nearest, not_among, within
from shoald.kinds import Action, Registry
from shoald.kinds.capture import KEY_PART

if TYPE_CHECKING:
    from shoald.config import Config

MAX_LIMIT = 10_000
_ACTION_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
_RESULT = re.compile(r"[\w-]+(\.[\w-]+)*")


def named_in(document: Mapping[str, Any], table: str, registry: Registry[Any]) -> list[Any]:
    """The class of each part under `[table]`. The converter reports what is no table at all."""
    parts = document.get(table)
    classes = []
    for name, part in parts.items() if isinstance(parts, dict) else ():
        if isinstance(part, dict):
            with within(f"{table}.{name}"):
                classes.append(registry.load(_kind_of(part, registry)))
    return classes


def _kind_of(part: dict[str, Any], registry: Registry[Any]) -> str:
    if "kind" not in part:
        for name, value in part.items():
            if isinstance(value, dict) and "kind" in value:
                raise ConfigError(name, "a name cannot hold a dot")
        raise ConfigError("kind", f"is required: one of {', '.join(registry.names())}")
    if (kind := str(part["kind"])) not in registry:
        raise ConfigError("kind", not_among(kind, registry.names()))
    return kind


def check(config: Config) -> None:
    for name, capture in config.capture.items():
        with within(f"capture.{name}"):
            if not KEY_PART.fullmatch(name) or name == "shoal":
                why = 'a name is up to 40 letters, digits, "_" and "-", and is not "shoal"'
                raise ConfigError("", why)
            capture.check()
    for name, action in config.action.items():
        with within(f"action.{name}"):
            if not _ACTION_NAME.fullmatch(name):
                raise ConfigError("", 'a name is up to 64 letters, digits, "_" and "-"')
            _check_limit(action)
            _check_followers(config.action, name)
            _check_result(config, action)
            action.check()
            action.compile_templates()


def _check_limit(action: Action) -> None:
    try:
        count, _ = action.allowance or (0, 0.0)
    except ValueError as error:
        raise ConfigError("limit", str(error)) from None
    if action.limit_by is not None and action.limit is None:
        raise ConfigError("limit_by", "needs a `limit` to apply")
    if count > MAX_LIMIT:
        raise ConfigError("limit", f'"{action.limit}" is over {MAX_LIMIT:,} runs')


def _followers(action: Action | None) -> dict[str, str]:
    """The actions that this one may set off, by the field that names each."""
    if action is None:
        return {}
    via = action.approve.via if action.approve else None
    named = {"exhausted": action.exhausted, "on_failure": action.on_failure, "approve.via": via}
    return {field: name for field, name in named.items() if name is not None}


def _check_followers(actions: dict[str, Action], name: str) -> None:
    """Its followers are actions, and no chain of them comes back."""
    if actions[name].exhausted is not None and actions[name].limit is None:
        raise ConfigError("exhausted", "needs a `limit` to exhaust")
    for field, first in _followers(actions[name]).items():
        if first not in actions:
            raise ConfigError(field, f'there is no action "{first}"{nearest(first, actions)}')
        chains, seen = [[name, first]], set[str]()
        for chain in chains:
            if chain[-1] == name:
                raise ConfigError(field, f"leads in a circle: {' -> '.join(chain)}")
            following = set(_followers(actions.get(chain[-1])).values()) - seen
            chains += [[*chain, each] for each in following]
            seen |= following


def _check_result(config: Config, action: Action) -> None:
    if action.result is None:
        return
    if not _RESULT.fullmatch(action.result):
        raise ConfigError("result", 'is the start of a key, such as "backup" or "jobs.backup"')
    for key in action.result_keys:
        check_key("result", key)
    if (first := action.result.partition(".")[0]) in config.capture:
        raise ConfigError("result", f'the keys under "{first}" are those of a capture')
