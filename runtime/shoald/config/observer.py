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
    """The `"HOST:PORT"` of the dashboard, `/api/`, `/metrics` and `/healthz`."""
    hosts: tuple[str, ...] = ()
    """Further names by which the listener is reached, such as a proxy's."""
    otlp: str | None = None
    """An OTLP/HTTP collector for traces; it needs the extra `otel`."""
    trace_share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """The share of traces to send."""
    retention: Period = 30 * 86400.0
    """How long the history keeps a record."""
    history_size: Annotated[Size, Meta(ge=1 << 20)] = 256 << 20
    """The most that the history may hold."""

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
