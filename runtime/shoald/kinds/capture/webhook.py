"""`webhook`: what any sender posts, as it is. A request is acknowledged once it is on the board."""

import asyncio
import base64
import hmac
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar
from urllib.parse import parse_qs

from msgspec import Meta

from shoal.errors import BoardFull, ShoalError
from shoald.fields import ConfigError
from shoald.kinds.capture._base import Capture, CapturedKeys, History, Sample
from shoald.kinds.capture._decoding import MAX_LINE_BYTES
from shoald.kinds.capture._feed import BEAT_SECONDS, UNWRITABLE, Feed, Stopped
from shoald.kinds.capture._lines import LineCapture, decode_json
from shoald.needs import Needs

if TYPE_CHECKING:
    from aiohttp import web

_MIN_SECRET = 8
_MAX_REQUESTS = 64  # whose bodies are being read
_MAX_CONNECTIONS = 256
_BODY_SECONDS = 10.0
_MAX_FORM_FIELDS = 1000
_SIGNATURE_HEADERS = "X-Hub-Signature-256", "X-Grafana-Alerting-Signature"
_PRIVATE_HEADERS = {"authorization", "proxy-authorization", "cookie"}


class WebhookCapture(Capture, frozen=True, kw_only=True, tag="webhook"):
    """What other programs post.

    Each POST, PUT or GET with the secret, to any path, is an event. Its body is read as JSON, as a
    dict of a form's fields, as text, or else as bytes. With no body, the event is the query's
    fields. So a cron job can report with `curl -fsS URL/SECRET`. Keep such a URL out of chats,
    whose link previews would fetch it. A browser's prefetch is refused.

    The answer is 200 only once the event is on the board. It is 503, which asks the sender to try
    again, while the rules are `history` events behind, the board is full or 64 bodies are being
    read. A wrong secret gets 401, a body over 1 MiB 413, and one that takes over 10 s 408. Each
    refusal is counted and logged. A reboot empties the board, and so loses an event that the rules
    had not yet seen. There is no TLS: beyond a network that you trust, put a reverse proxy in
    front.
    """

    history: History = 256
    port: Annotated[int, Meta(ge=1, le=65_535)]
    """The port that it listens on."""
    secret: str
    """What a sender must know, of 8 characters or more; write it as `"${VAR}"`.

    - Alertmanager, Grafana and Home Assistant's `rest_command` give it as
      `Authorization: Bearer SECRET`, or as the password of basic authentication with any user name.
    - GitHub signs the body with it, in `X-Hub-Signature-256`.
    - Grafana can sign too: give it as the HMAC secret, with the default header and no timestamp
      header.
    - GitLab gives it as the secret token, in `X-Gitlab-Token`.
    - A sender that takes only a URL gives it as `?token=SECRET`, or as the last part of the path.
    """
    host: str = "127.0.0.1"
    """The address that it listens on."""

    key_meanings: ClassVar = {
        "NAME": "Each request's body.",
        "NAME.path": "Its path.",
        "NAME.headers": "Its headers, with lower-case names and no credentials.",
    }

    def check(self) -> None:
        if len(self.secret) < _MIN_SECRET:
            raise ConfigError("secret", f"needs at least {_MIN_SECRET} characters")
        if not self.host or "/" in self.host or self.host.count(":") == 1:
            raise ConfigError("host", 'is a bare address, such as "0.0.0.0"; `port` goes apart')

    def keys(self, name: str) -> CapturedKeys:
        written = name, f"{name}.path", f"{name}.headers"
        return CapturedKeys(written, only=written, leaves=(f"{name}.headers",), are_events=True)

    def needs(self, directory: Path) -> Needs:
        return Needs(ports=[self.port])

    def run(self, feed: Feed) -> None:
        asyncio.run(_Receiver(feed, self).serve())

    def replay(
        self, name: str, path: Path, zone: tzinfo, on_bad: Callable[[str], None]
    ) -> Iterator[Sample]:
        """One body a line: JSON, unless the file is named like a plain log."""
        is_text = not {".log", ".txt"}.isdisjoint(map(str.lower, path.suffixes))
        return LineCapture(format="text" if is_text else "json").replay(name, path, zone, on_bad)


def decode_body(body: bytes, content_type: str, charset: str | None) -> object:
    """JSON, a form's fields, text or bytes. `curl -d` calls all of them a form."""
    try:
        text = body.decode(charset or "utf-8").removeprefix("\ufeff")
    except (ValueError, LookupError):
        return body
    if content_type.endswith("json") or text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return decode_json(text)
    if content_type == "application/x-www-form-urlencoded" and text:
        with suppress(ValueError):
            form = parse_qs(text, True, strict_parsing=True, max_num_fields=_MAX_FORM_FIELDS)
            if form.keys() == {"payload"}:  # how GitHub and Slack wrap JSON
                return decode_body(form["payload"][-1].encode(), "", None)
            return {name: each[0] if len(each) == 1 else each for name, each in form.items()}
    return text


class _Receiver:
    def __init__(self, feed: Feed, spec: WebhookCapture) -> None:
        self._feed = feed
        self._spec = spec
        self._secret = _raw(spec.secret)
        self._pacer = feed.pacer(feed.name)
        self._reading = 0

    async def serve(self) -> None:
        from aiohttp import web

        spec, app = self._spec, web.Application(client_max_size=MAX_LINE_BYTES + 1)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0, keepalive_timeout=30.0)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, spec.host, spec.port).start()
            except OSError as error:
                why = error.strerror
                raise ShoalError(f"cannot listen on {spec.host}:{spec.port}: {why}") from None
            self._feed.context.ready()
            while True:
                await asyncio.sleep(BEAT_SECONDS / 2)
                self._feed.tick()
                assert runner.server is not None
                for oldest in runner.server.connections[:-_MAX_CONNECTIONS]:
                    oldest.force_close()
        finally:
            await runner.cleanup()

    async def _handle(self, request: "web.Request") -> "web.Response":
        from aiohttp import web

        is_prefetch = "prefetch" in request.headers.get("Sec-Purpose", "")
        if request.method not in ("POST", "PUT", "GET") or is_prefetch:
            return web.Response(status=405, text="use POST\n", headers={"Allow": "POST, PUT, GET"})
        status, why = await self._receive(request)
        if status != 200:
            report = self._feed.bad if status == 401 else self._feed.dropped
            report(f"a request from {request.remote} was refused: {why}")
        headers = {
            200: {"Cache-Control": "no-store"},  # or a proxy might answer the next GET itself
            401: {"WWW-Authenticate": 'Basic realm="shoal"'},
            503: {"Retry-After": "1"},
        }
        return web.Response(status=status, text=f"{why}\n", headers=headers.get(status))

    async def _receive(self, request: "web.Request") -> tuple[int, str]:
        from aiohttp import web

        has_token = any(hmac.compare_digest(_raw(each), self._secret) for each in _tokens(request))
        if not has_token and not any(name in request.headers for name in _SIGNATURE_HEADERS):
            return 401, "the secret is wrong or missing"
        if self._reading >= _MAX_REQUESTS:
            return 503, f"there are {_MAX_REQUESTS} requests already"
        self._reading += 1
        try:
            body = await asyncio.wait_for(request.read(), _BODY_SECONDS)
        except web.HTTPRequestEntityTooLarge:
            return 413, "the body is over the limit of 1 MiB"
        except (TimeoutError, ConnectionError, web.RequestPayloadError):
            return 408, f"no whole body came in {_BODY_SECONDS:g} s"
        finally:
            self._reading -= 1
        if not has_token and not self._is_signed(request.headers, body):
            return 401, "the signature is wrong"
        return self._write(request, body)

    def _is_signed(self, headers: Mapping[str, str], body: bytes) -> bool:
        expected = hmac.new(self._secret, body, "sha256").hexdigest().encode()
        given = (headers.get(name, "").removeprefix("sha256=") for name in _SIGNATURE_HEADERS)
        return any(hmac.compare_digest(_raw(each), expected) for each in given)

    def _write(self, request: "web.Request", body: bytes) -> tuple[int, str]:
        name, secret = self._feed.name, self._spec.secret
        query = {key: value for key, value in request.query.items() if value != secret}
        value = (
            decode_body(body, request.content_type, request.charset) if body or not query else query
        )
        headers = {
            key.lower(): _raw(text).decode(errors="replace")
            for key, text in request.headers.items()
            if key.lower() not in _PRIVATE_HEADERS
            and "signature" not in key.lower()
            and secret not in text
        }
        path = request.path.replace(f"/{secret}", "") or "/"
        try:
            if not self._pacer.has_room():
                return 503, "the rules are behind"
            self._pacer.weigh(len(body))
            self._pacer.make_room()
            self._feed.write({name: value, f"{name}.path": path, f"{name}.headers": headers})
        except Stopped:
            return 503, "Shoal is stopping"
        except BoardFull as error:
            self._feed.alert(f"requests are refused: {error}", lasting="full")
            with suppress(Stopped):
                self._pacer.give_back()
            return 503, "the board is full"
        except UNWRITABLE as error:
            return 400, str(error)
        self._feed.wrote()
        return 200, "ok"


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _tokens(request: "web.Request") -> Iterator[str]:
    """Whatever in the request may be the secret itself."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    yield credentials.strip() or scheme
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(credentials).decode().partition(":")[2]
    yield request.headers.get("X-Gitlab-Token", "")
    yield request.query.get("token", "")
    yield request.path.rstrip("/").rpartition("/")[2]
