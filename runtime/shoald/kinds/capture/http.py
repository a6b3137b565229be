"""`http`: a URL, polled. Each poll writes how it went, even if nothing answered, and the body."""

import asyncio
import math
import re
import ssl
import time
from collections.abc import Callable, Iterator
from datetime import tzinfo
from itertools import groupby, islice
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta

from shoal.errors import ShoalError
from shoal.tables import Table
from shoald.fields import ConfigError, Period, is_web_url
from shoald.kinds.capture._base import Capture, CapturedKeys, History, Sample
from shoald.kinds.capture._decoding import BLOCK_BYTES, MAX_LINE_BYTES
from shoald.kinds.capture._feed import ABSENT, BEAT_SECONDS, Feed
from shoald.kinds.capture._lines import decode_json
from shoald.kinds.capture._series import SeriesReader
from shoald.needs import Needs

MAX_SERIES = 10_000
_MAX_METRICS_BYTES = 16 << 20
_OWN_KEYS = "ok", "status", "seconds", "error", "body"
_TABLE_SUFFIXES = ".csv", ".tsv", ".json", ".jsonl", ".ndjson"

Format = Literal["text", "json", "prometheus"]


class HttpCapture(Capture, frozen=True, kw_only=True, tag="http"):
    """A URL, polled.

    Each poll is a GET on a new connection, follows redirects, uses no proxy, and is written as one
    transaction. A text or JSON body may have 1 MiB, and a Prometheus or OpenMetrics body 16 MiB and
    10,000 series. While there is no body that can be read, the body and the series are unknown to
    rules. A series that a scrape no longer has is deleted.

    A series' labels come in the order of their names, and all but letters and digits becomes `_`.
    So `requests_total{method="GET",code="500"}` is `NAME.requests_total.code_500.method_GET`, and
    the label `mountpoint="/"` is `mountpoint_`. A metric that is named like one of the capture's
    own keys, or a Python keyword, gets a `_` at its end. A key that would be taken already, or over
    96 bytes, ends in a checksum.
    """

    history: History = 64
    url: str
    """The URL to get."""
    every: Period = 15.0
    """The time between polls."""
    timeout: Period = 10.0
    """How long a whole answer may take."""
    format: Format | None = None
    """The format of the body. Default: by its content type."""
    metrics: Annotated[tuple[str, ...], Meta(min_length=1)] = ("*",)
    """Names or patterns of the Prometheus metrics to take."""
    headers: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    """Headers to send with each request."""
    ca_file: Path | None = None
    """The certificates to trust. Default: the system's."""

    key_meanings: ClassVar = {
        "NAME.ok": "Whether a whole answer came in time, with a status under 400.",
        "NAME.status": "The status, or 0 if there was no answer.",
        "NAME.seconds": "The time taken.",
        "NAME.error": 'Why it is not `ok`, or `""`.',
        "NAME.body": "The text, or the JSON value.",
        "NAME.METRIC.LABEL_VALUE...": "Each series of a Prometheus body.",
    }

    def check(self) -> None:
        if not is_web_url(self.url):
            raise ConfigError("url", "is not an http:// or https:// URL")
        if self.metrics != ("*",) and self.format in ("text", "json"):
            raise ConfigError("metrics", 'needs format = "prometheus"')
        if self.ca_file is not None and not self.url.lower().startswith("https"):
            raise ConfigError("ca_file", "needs an https:// URL")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name) or re.search(r"[\r\n\0]", value):
                raise ConfigError(
                    f"headers.{name}", "is not a header's name, with one line of text"
                )

    def keys(self, name: str) -> CapturedKeys:
        own = tuple(f"{name}.{key}" for key in _OWN_KEYS)
        # Any series may be there, but no field of a body is a key.
        series = tuple(f"{name}.{glob}{labels}" for glob in self.metrics for labels in ("", ".*"))
        only = own if self.format in ("text", "json") else own + series
        return CapturedKeys((f"{name}.*",), only=only, leaves=(f"{name}.body",), can_wait=False)

    def needs(self, directory: Path) -> Needs:
        return Needs(reads=[self.ca_file] if self.ca_file else [])

    def run(self, feed: Feed) -> None:
        try:
            trust = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise ShoalError(f"cannot use {self.ca_file}: {error.strerror}") from None
        writer, due = _ReplyWriter(feed, self), time.monotonic()
        feed.context.ready()
        with asyncio.Runner() as runner:
            while True:
                writer.write(runner.run(_poll(feed, self, trust)))
                due = feed.next_period(due, self.every)

    def replay(
        self, name: str, path: Path, zone: tzinfo, on_bad: Callable[[str], None]
    ) -> Iterator[Sample]:
        """A table whose columns are keys, such as `ok`; or Prometheus text with timestamps."""
        if path.suffix.lower() in _TABLE_SUFFIXES:
            for row in Table(path, zone=zone, on_bad=on_bad):
                values = row.values.items()
                yield Sample(
                    row.time, {f"{name}.{k.removeprefix(f'{name}.')}": v for k, v in values}
                )
            return
        reader = SeriesReader(name, self.metrics, _OWN_KEYS)
        try:
            samples = sorted(reader.samples(path.read_text("utf-8-sig")), key=lambda s: s[2] or 0)
        except (OSError, ValueError) as error:
            raise ShoalError(f"cannot read {path}: {error}") from None
        keyed = zip(reader.keys_of([series for series, *_ in samples]), samples, strict=True)
        for moment, scrape in groupby(keyed, key=lambda each: each[1][2]):
            yield Sample(moment, {key: value for key, (_, value, _) in scrape})


class _Reply(NamedTuple):
    status: int  # 0 if there was no whole answer
    seconds: float
    error: str
    format: Format = "text"
    text: str | None = None  # None if there was none, or too much


async def _poll(feed: Feed, spec: HttpCapture, trust: ssl.SSLContext) -> _Reply:
    request = asyncio.ensure_future(_get(spec, trust))
    while not (await asyncio.wait([request], timeout=BEAT_SECONDS))[0]:
        feed.tick()
    return request.result()


async def _get(spec: HttpCapture, trust: ssl.SSLContext) -> _Reply:
    """Each poll connects anew, since a server that accepts no new connection is not healthy."""
    import aiohttp

    started = time.monotonic()
    try:
        async with (
            asyncio.timeout(spec.timeout),
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.get(spec.url, headers=spec.headers, ssl=trust) as response,
        ):
            form = spec.format or _format_of(spec, response.headers.get("Content-Type", ""))
            limit, body = _limit_of(form), bytearray()
            while len(body) <= limit and (block := await response.content.read(BLOCK_BYTES)):
                body += block
    except TimeoutError:
        why = f"no answer in {spec.timeout:g} s"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        # aiohttp's own words may quote the URL, with any password in it.
        cause = getattr(error, "os_error", None) or getattr(error, "message", None)
        why = str(cause or type(error).__name__)[:200]
    else:
        seconds = time.monotonic() - started
        why = "" if response.status < 400 else f"{response.status} {response.reason}"
        text = _decode(body, response.charset) if len(body) <= limit else None
        return _Reply(response.status, seconds, why, form, text)
    return _Reply(0, time.monotonic() - started, why)


def _format_of(spec: HttpCapture, content_type: str) -> Format:
    if spec.metrics != ("*",) or re.search(r"openmetrics|text/plain;\s*version=", content_type):
        return "prometheus"
    return "json" if re.search(r"[/+]json\b", content_type) else "text"


def _limit_of(form: Format) -> int:
    return _MAX_METRICS_BYTES if form == "prometheus" else MAX_LINE_BYTES


def _decode(body: bytearray, charset: str | None) -> str:
    try:
        return body.decode(charset or "utf-8", "replace").removeprefix("\ufeff")
    except LookupError:
        return body.decode("utf-8", "replace")


class _ReplyWriter:
    """Writes each reply as one transaction."""

    def __init__(self, feed: Feed, spec: HttpCapture) -> None:
        self._feed = feed
        self._name = name = feed.name
        self._every = spec.every
        self._series = SeriesReader(name, spec.metrics, _OWN_KEYS)
        self._body_key = f"{name}.body"
        self._pacer = feed.pacer(self._body_key)
        outcome = {f"{name}.{key}" for key in _OWN_KEYS} - {self._body_key}
        self._written = set(feed.board.keys(f"{name}.*")) - outcome  # from bodies

    def write(self, reply: _Reply) -> None:
        feed, name = self._feed, self._name
        outcome = {
            f"{name}.ok": not reply.error,
            f"{name}.status": reply.status,
            f"{name}.seconds": round(reply.seconds, 6),
            f"{name}.error": feed.context.hide(reply.error),
        }
        if (values := self._read(reply)) is not None:
            # Only a scrape can say that a series has ended. An error page cannot.
            ended = ABSENT if reply.format == "prometheus" else math.nan
            gone = dict.fromkeys(self._written - values.keys(), ended)
            feed.share_history(f"{name}.*", len(values) + len(outcome))
            if self._body_key in values:
                self._pacer.weigh(len(reply.text or ""))
            if feed.offer("the body", outcome | values | gone):
                self._written = set(values if ended is ABSENT else values | gone)
                return
            self._pacer.give_back()
        # NaN is unknown to a rule. An old value, or a deletion, would be a false all-clear.
        unknown = dict.fromkeys(self._written, math.nan)
        feed.offer("a poll", outcome | unknown, is_reading=bool(reply.error))

    def _read(self, reply: _Reply) -> dict[str, object] | None:
        """The keys that the body gives, or None if it cannot be read."""
        try:
            if reply.text is None:
                raise ValueError(f"it is over the limit of {_limit_of(reply.format) >> 20} MiB")
            if reply.format == "text":
                return {self._body_key: reply.text.rstrip("\r\n")}
            if reply.format == "json":
                return {self._body_key: decode_json(reply.text)}
            return None if reply.error else self._scrape(reply.text)
        except ValueError as error:
            if not reply.error:
                self._feed.bad(f"the body: {error}")
                if reply.format != "text":
                    self._feed.failures.add_run(f"the body cannot be read: {error}", self._every)
            return None

    def _scrape(self, text: str) -> dict[str, object]:
        with self._feed.long_steps():
            samples = list(islice(self._series.samples(text), MAX_SERIES + 1))
        if len(samples) > MAX_SERIES:
            raise ValueError(f"it has over {MAX_SERIES:,} series: choose some with `metrics`")
        keys = self._series.keys_of([series for series, *_ in samples])
        return {key: value for key, (_, value, _) in zip(keys, samples, strict=True)}
