"""The `[mcp]` table: what an agent may touch through `shoal mcp`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shoald.fields import ConfigError, ConfigTable, check_key, nearest

if TYPE_CHECKING:
    from shoald.config import Config


class McpConfig(ConfigTable, frozen=True, kw_only=True):
    """What an agent may touch through `shoal mcp`. No pattern reaches Shoal's own keys."""

    read: tuple[str, ...] = ("*",)
    """Patterns of the keys that it may read."""
    write: tuple[str, ...] = ()
    """Patterns of the keys that it may set."""
    actions: tuple[str, ...] = ()
    """The actions that it may ask for."""


def check(config: Config) -> None:
    for field in "read", "write":
        for index, pattern in enumerate(getattr(config.mcp, field)):
            check_key(f"mcp.{field}[{index}]", pattern)
    for index, name in enumerate(config.mcp.actions):
        if name not in config.action:
            why = f'there is no action "{name}"{nearest(name, config.action)}'
            raise ConfigError(f"mcp.actions[{index}]", why)
