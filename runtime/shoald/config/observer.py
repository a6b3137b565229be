"""The [observer] table."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from shoal.units import Size
from shoald.fields import ConfigError, Period, is_web_url
from shoald.needs import Needs, Part


class ObserverConfig(Part, frozen=True, kw_only=True):
    """The dashboard and API, traces, and the history of decisions and tasks."""

    listen: str | None = None
    """The `"HOST:PORT"` of the dashboard, `/api/`, `/metrics` and `/healthz`.

    Port 0 picks a free one, which `shoal status` shows. `/healthz` and the dashboard's own files
    never need the token. Opening the dashboard with `#token=TOKEN` saves typing it, and
    `#open=decision:ID`, `task:ID`, `rule:NAME` or `key:KEY` links to a row.

    The dashboard shows up to 32 workers, 200 images (`uint8` arrays: grey, BGR or BGRA), 500 steps
    of a plan and 3,000 agents. A rule's chart goes back an hour, or to the observer's start. On a
    node, tasks cover the hive's bus too, as far back as that remembers. With tens of thousands of
    keys, a new one may take seconds to be listed, and a new image a minute.

    While there is a listener, decisions' attachments are kept in `state_dir/attachments`, for 7
    days or a shorter `retention`, and within 64 MiB and 2,000 decisions. Past about four decisions
    a second the rest are counted as drops, though their actions still get them.
    """
    hosts: tuple[str, ...] = ()
    """Further names by which the listener is reached, such as a proxy's.

    A request's `Host` must be one of these, a loopback name, the address that it arrived at, the
    name in `listen` or the machine's name. Its `Origin`, if it has one, must match `Host` or be one
    of these. Anything else gets 403, with or without the token.
    """
    otlp: str | None = None
    """An OTLP/HTTP collector for traces; it needs the extra `otel`.

    `/v1/traces` is added to a URL with no path. Each process is a service, and `service.namespace`
    is the daemon's name. A key that your own program wrote has the service `program`, and a task
    that no decision made is a trace of its own. `OTEL_EXPORTER_OTLP_HEADERS`,
    `OTEL_EXPORTER_OTLP_CERTIFICATE` and `OTEL_RESOURCE_ATTRIBUTES` apply. If the collector takes no
    spans, one alert is raised, and they are dropped and counted.
    """
    trace_share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """The share of traces to send."""
    retention: Period = 30 * 86400.0
    """How long the history keeps a record."""
    history_size: Annotated[Size, Meta(ge=1 << 20)] = 256 << 20
    """The most that the history may hold.

    This includes its write-ahead log, and one batch of records may pass it briefly. The oldest rows
    of the longer table go first, so a flood of tasks does not push out a month's few decisions.

    While the observer is down or the file cannot be written, the board holds the last 4,096
    decisions and 4,096 attempts. A failure raises one alert, and what overran is counted as drops.
    A file that is deleted is made anew within a minute. A damaged one is renamed to
    `history.db.damaged`, with an alert.
    """

    def check(self) -> None:
        if self.listen is not None and _port(self.listen) in (None, -1):
            why = f'"{self.listen}" is not HOST:PORT, such as "127.0.0.1:8420" or "[::1]:8420"'
            raise ConfigError("listen", why)
        for index, host in enumerate(self.hosts):
            if _port(host) is not None:
                why = f'"{host}" is not a bare host name, such as "shoal.example.org"'
                raise ConfigError(f"hosts[{index}]", why)
        if self.hosts and self.listen is None:
            raise ConfigError("hosts", "does nothing without observer.listen")
        if self.otlp is None and self.trace_share != 1:
            raise ConfigError("trace_share", "does nothing without observer.otlp")
        if self.otlp is not None and not is_web_url(self.otlp):
            why = 'must be an OTLP/HTTP address, such as "http://127.0.0.1:4318"'
            raise ConfigError("otlp", why)

    def needs(self, directory: Path) -> Needs:
        exporter = "opentelemetry.exporter.otlp.proto.http.trace_exporter"
        port = self.listen and split_address(self.listen)[1]
        return Needs(extras={"otel": exporter} if self.otlp else {}, ports=[port] if port else [])


def split_address(address: str) -> tuple[str, int | None]:
    """The lower-case host and the port of "host[:port]". ValueError if it is anything else."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname or parts.netloc != address or set(address) & set("@* "):
        raise ValueError(address)
    return parts.hostname, parts.port


def _port(address: str) -> int | None:
    """The port, None for a host alone, or -1 for what is no address."""
    try:
        return split_address(address)[1]
    except ValueError:
        return -1
