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
    """Makes this machine a node of a hive. It needs the extra `redis`.

    A task lives on one bus for life: the node's own, or the hive's. Of the nodes with a free slot,
    the one that has lately finished most tasks of a kind gets the next, unless dispatch is
    `scored`. On the hive's bus, `swarm` dispatch is `fifo`.

    - If a worker dies, its task is left to its own node for 2 s, and then to any. A second failure
      goes to any at once.
    - If a node dies or is cut off, other nodes take its tasks after three beats. Its late results
      are refused.
    - If the server restarts, running tasks lose their leases, which uses an attempt.
    - If the queen is lost, the live node with workers that has done most stands first, and resumes
      her plans. She drives 32 at a time. Plain tasks do not need her.
    - Two clients that run one plan at once get a run each. Running a plan again resumes a run whose
      client has gone: at once on the client's own machine, and elsewhere after three beats.

    The server works on one core. Its load is a beat for each node and a cost for each task, and
    neither grows much with the number of nodes. Each write of a shared key adds a `set`, and a read
    by each node that follows any key. A process that waits for a result or a plan reads all the
    hive's changes meanwhile. To carry more, use async handlers, so that one process offers all of a
    worker's slots; lengthen `beat`; give groups of nodes their own `domain`; or split them into
    hives of different `name`, which share nothing and can each have a server or a Cluster's slot.

    A hive's board holds 65,536 keys, and a finished task keeps one for an hour. So above about 15
    tasks a second, read or `forget` the results, or lower `keep`. Otherwise the oldest are dropped,
    which is slow.
    """

    url: str
    """The Redis or Valkey server."""
    name: str
    """The hive's name."""
    node: str = field(default_factory=node_name)
    """This node's name, which is an identifier. Default: made from the host name."""
    domain: str = "tasks"
    """The hive's task bus that this node serves."""
    share: Patterns = ()
    """Patterns of local keys, which other nodes see as `NODE.KEY`.

    A followed key is never shared again, and Shoal's own are shared only by a pattern that begins
    with `shoal.`. After an outage the copies catch up: with the latest value, or with every write
    that a key's history still holds. A node that is killed may repeat its last writes. A node
    copies up to 10,000 keys each way, of up to 8 MiB each, and alerts about any that it cannot.
    """
    follow: Patterns = ()
    """Patterns of other nodes' keys, to copy to the local board."""
    beat: Annotated[Duration, Meta(ge=0.1, le=3600)] = 5.0
    """The time between signs of life. Lengthen it on a slow link."""
    history: str | None = None
    """A PostgreSQL URL for the hive's task history; it needs the extra `postgres`.

    Set it on every node, because whichever is queen does the writing, once a second. The password
    may be in the URL as `${VAR}`, with any `@`, `/` or `%` percent-encoded, or in `PGPASSWORD` or
    `~/.pgpass`. No error shows it.

    The tables `attempts` and `profiles` are as in `history.db`, in the schema `shoal_NAME`, and the
    column `bus` holds the task's domain. The role needs `CREATE` on the database, or that schema of
    its own. Each node's decisions and local tasks stay in its own file.

    The queen's `observer.retention` applies, and `history_size` does not. While the server is down,
    tasks go on and up to 4,096 attempts wait in Redis. One alert is raised, and what overran is
    counted as drops. An attempt that two queens both record is kept once.
    """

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
