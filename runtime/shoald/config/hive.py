"""The `[hive]` table."""

import os
import re
from hashlib import blake2b
from pathlib import Path
from typing import Annotated

from msgspec import Meta, field

from shoal.errors import Refused
from shoal.units import Duration
from shoald.fields import ConfigError
from shoald.needs import Needs, Part

LONGEST_NODE = 32
_NODE = re.compile(rf"(?!shoal$)[A-Za-z_]\w{{0,{LONGEST_NODE - 1}}}", re.ASCII)

Patterns = Annotated[
    tuple[Annotated[str, Meta(min_length=1, max_length=240)], ...], Meta(max_length=256)
]


def node_name(host: str | None = None) -> str:
    """An identifier made from a host name, so that rules can name the node's keys."""
    host = (os.uname().nodename if host is None else host).partition(".")[0]
    name = re.sub(r"\W", "_", host, flags=re.ASCII)
    if not _NODE.fullmatch(name[:LONGEST_NODE]):
        name = f"node_{name}"
    if len(name) > LONGEST_NODE:
        name = f"{name[: LONGEST_NODE - 7]}_{blake2b(host.encode(), digest_size=3).hexdigest()}"
    return name


class HiveConfig(Part, frozen=True, kw_only=True):
    """Makes this machine a node of a hive. It needs the extra `redis`."""

    url: str
    """The Redis or Valkey server."""
    name: str
    """The hive's name."""
    node: str = field(default_factory=node_name)
    """This node's name, which is an identifier. Default: made from the host name."""
    domain: str = "tasks"
    """The hive's task bus that this node serves."""
    share: Patterns = ()
    """Patterns of local keys, which other nodes see as `NODE.KEY`."""
    follow: Patterns = ()
    """Patterns of other nodes' keys, to copy to the local board."""
    beat: Annotated[Duration, Meta(ge=0.1, le=3600)] = 5.0
    """The time between signs of life."""
    history: str | None = None
    """A PostgreSQL URL for the hive's task history; it needs the extra `postgres`."""

    def needs(self, directory: Path) -> Needs:
        return Needs(extras={"redis": "redis"} | ({"postgres": "psycopg"} if self.history else {}))

    def check(self) -> None:
        from shoal.board.redis.url import parse
        from shoal.tasks.keys import Keys

        try:
            parse(self.url)
        except Refused as error:
            raise ConfigError("url", str(error)) from None
        if not re.fullmatch(r"[\w.-]{1,200}", self.name):
            raise ConfigError("name", "a hive's name is up to 200 letters, digits, dots, - and _")
        if not _NODE.fullmatch(self.node):
            why = f"up to {LONGEST_NODE} letters, digits and _, with no digit first"
            raise ConfigError("node", f'a node\'s name is {why}, and is not "shoal"')
        try:
            Keys(self.domain)
        except ValueError as error:
            raise ConfigError("domain", f"it names a bus, and {error}") from None
        if self.history is not None and not re.match(r"postgres(ql)?://", self.history):
            why = 'must be a PostgreSQL URL, such as "postgresql://shoal@db.example.org/shoal"'
            raise ConfigError("history", why)
