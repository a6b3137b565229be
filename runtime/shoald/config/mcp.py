"""The `[mcp]` table: what an agent may touch through `shoal mcp`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shoald.fields import ConfigError, ConfigTable, check_key, nearest

if TYPE_CHECKING:
    from shoald.config import Config


class McpConfig(ConfigTable, frozen=True, kw_only=True):
    """What an agent may touch through `shoal mcp`. No pattern reaches Shoal's own keys."""

    read: tuple[str, ...] = ("*",)
    """Patterns of the keys that it may read.

    Unless this has `"*"`, an agent sees a rule and its decisions only if it may read every key that
    the rule, its actions' templates, and the rules that it depends on read. Of a `for_each` it sees
    the instances whose keys it may read. It sees no rule with `evidence`, no digest, no request for
    approval, and no action's error. It always sees the decisions on its own actions.

    Its backtests open no file, read no environment variable, and call neither the model nor an
    app's own functions. One takes up to 100,000 rows over 366 days, runs for 10 seconds at most,
    and returns the first 200 decisions with a count of all.
    """
    write: tuple[str, ...] = ()
    """Patterns of the keys that it may set."""
    actions: tuple[str, ...] = ()
    """The actions that it may ask for.

    The server reads `[mcp]` when it starts. The daemon must allow an action too, so a reload that
    takes one out has effect at once. A message has up to 4,000 characters, and the arguments up to
    16,000 as JSON. `shoal mute mcp/ACTION` holds an action that disturbs.
    """


def check(config: Config) -> None:
    for field in "read", "write":
        for index, pattern in enumerate(getattr(config.mcp, field)):
            check_key(f"mcp.{field}[{index}]", pattern)
    for index, name in enumerate(config.mcp.actions):
        if name not in config.action:
            why = f'there is no action "{name}"{nearest(name, config.action)}'
            raise ConfigError(f"mcp.actions[{index}]", why)
