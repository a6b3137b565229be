"""The listener: HTTP, its guards and its errors. The answers are in _api.py."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from shoal.errors import BoardFull, Conflict, ContractError, ShoalError
from shoald.config.observer import split_address
from shoald.fields import nearest
from shoald.observer import access
from shoald.observer._api import Api
from shoald.observer._routes import Fields, Forbidden, NotFound, Reply, Route
from shoald.observer.overview import URL
from shoald.process.context import Context
from shoald.process.terminal import printable

MAX_BODY = 1 << 20
MAX_DEPTH = 32
MAX_CONNECTIONS = 256  # one more ends the oldest, so stalled clients cannot use up descriptors
MAX_WAITING = 64  # requests that have or await a thread, in each pool
MAX_WARNINGS = 5
BODY_SECONDS = 10.0
SAMPLE_SECONDS = 2.0
STATIC = Path(__file__).with_name("static")

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_MEDIA = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# The first that fits an error gives its status.
_STATUSES: list[tuple[type[Exception] | tuple[type[Exception], ...], int]] = [
    (Forbidden, 403),
    (NotFound, 404),
    ((Conflict, ContractError), 409),
    (BoardFull, 507),
    (OSError, 503),
    ((ShoalError, msgspec.MsgspecError, ValueError, TypeError, OverflowError), 400),
]

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

log = logging.getLogger(__name__)


def listen(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        family, _, _, _, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where[:2], family=family)
    except OSError as error:
        why = (
            error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        )
        raise ShoalError(f"cannot listen on {address}: {why}; change [observer] listen") from None


class RequestPool:
    """Threads for one kind of request, so that a search or a blocked write delays no read."""

    def __init__(self, name: str, threads: int = 2) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._waiting = 0

    async def run(self, work: Callable[[], Reply]) -> Reply:
        if self._waiting >= MAX_WAITING:
            return _error(503, f"{MAX_WAITING} requests are already waiting: try again shortly")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._waiting -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class Server:
    """The constructor binds the address. Requests queue in the kernel until `run` is called."""

    def __init__(self, context: Context, api: Api, address: str, hosts: Iterable[str]) -> None:
        token = access.token(context.state_dir)
        self._context = context
        self._api = api
        self._reads, self._writes = RequestPool("read"), RequestPool("write")
        self._searches = RequestPool("search", threads=4)
        self._socket = listen(address)
        host, port = self._socket.getsockname()[:2]
        self._access = access.AccessPolicy(
            token,
            loopback=access.is_loopback(host),
            names=frozenset({split_address(address)[0], socket.gethostname().lower()}),
            proxies=frozenset(split_address(name)[0] for name in hosts),
        )
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        with suppress(BoardFull):  # a full board is just when the dashboard is wanted
            context.board.set(URL, url, ephemeral=True)
        log.info("the dashboard is at %s", url)

    def run(self) -> None:
        try:
            asyncio.run(self._serve())
        finally:
            for each in self._reads, self._searches, self._writes, self._api:
                each.close()

    def sample(self) -> None:
        """Keep the trends, whether or not a page is open."""
        while not self._context.stopping.wait(SAMPLE_SECONDS):
            with suppress(TimeoutError):  # A paused writer can hold up a read of several keys.
                self._api.sample()

    async def _serve(self) -> None:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY)
        for route in self._api.routes():
            app.router.add_route(route.method, route.path, self._handler(route))
            if route.method == "GET":
                app.router.add_head(route.path, self._handler(route))
        app.router.add_get("/", _file(STATIC / "index.html"))
        for path in STATIC.iterdir():
            if path.suffix in _MEDIA:
                app.router.add_get(f"/static/{path.name}", _file(path))
        # What aiohttp would log is a traceback for each malformed request.
        logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5, keepalive_timeout=30)
        await runner.setup()
        assert runner.server
        accept = partial(_accept, runner.server)
        listener = await asyncio.get_running_loop().create_server(accept, sock=self._socket)
        try:
            await asyncio.to_thread(self._context.stopping.wait)
        finally:
            listener.close()
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        need: access.Need = "write"
        if request.method in ("GET", "HEAD"):
            public = request.path in ("/", "/healthz") or request.path.startswith("/static/")
            need = "nothing" if public else "read"
        local = request.transport and request.transport.get_extra_info("sockname")
        refusal = self._access.refusal(
            need,
            address=local[0] if local else "",
            host=request.headers.get("Host", ""),
            origin=request.headers.get("Origin"),
            authorization=request.headers.get("Authorization", ""),
        )
        if refusal:
            return _response(_error(*refusal))
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return _response(_error(413, f"the body is over {MAX_BODY:,} bytes"))
        except web.HTTPException as error:
            return _response(_error(error.status, error.reason.lower()))
        except (web.RequestPayloadError, ConnectionError):
            return _response(_error(400, "the body is cut short or badly encoded"))

    def _handler(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            parts, query = list(request.match_info.values()), dict(request.query)
            if route.method == "GET":
                pool = self._searches if route.is_slow else self._reads
                return _response(await pool.run(lambda: self._answer(route, parts, query)))
            if (request.content_length or 0) > MAX_BODY:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY, request.content_length or 0)
            try:
                body = await asyncio.wait_for(request.read(), BODY_SECONDS)
            except TimeoutError:
                raise web.HTTPRequestTimeout from None
            work = partial(self._answer, route, parts, query, body)
            return _response(await self._writes.run(work))

        return handle

    def _answer(
        self, route: Route, parts: list[str], query: dict[str, str], body: bytes | None = None
    ) -> Reply:
        known = route.fields.__struct_fields__ if route.fields and body is None else ()
        warnings = [
            f'the query field "{name[:40]}" is unknown, and was ignored{nearest(name[:40], known)}'
            for name in [name for name in query if name not in known][:MAX_WARNINGS]
        ]
        given = {name: query[name] for name in known if name in query} if body is None else body
        try:
            fields = [_parse(given, route.fields)] if route.fields else []
            answer = route.answer(*parts, *fields)
            if isinstance(answer, Reply):
                return answer._replace(warnings=tuple(warnings))
            if warnings and isinstance(answer, dict):
                answer = answer | {"warnings": [*answer.get("warnings", ()), *warnings]}
            return _json(200, answer)
        except Exception as error:
            for kinds, status in _STATUSES:
                if isinstance(error, kinds):
                    return _error(status, self._context.hide(str(error)))
            log.exception("%s %s failed", route.method, route.path)
            return _error(500, "the request failed: see the daemon's log")


def _accept(server: web.Server) -> web.RequestHandler:
    for oldest in server.connections[: 1 - MAX_CONNECTIONS]:
        if oldest.transport:
            oldest.transport.abort()
    return server()


def _parse(given: dict[str, str] | bytes, fields: type[Fields]) -> Fields:
    if isinstance(given, dict):
        return msgspec.convert(given, fields, strict=False)
    too_deep = ValueError(f"the body is nested more than {MAX_DEPTH} deep")
    try:
        body = msgspec.json.decode(given or b"{}")
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise ValueError("the body is not UTF-8") from None
    level = [body]
    for _ in range(MAX_DEPTH + 1):
        containers = (item for item in level if isinstance(item, list | dict))
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    if level:
        raise too_deep
    return msgspec.convert(body, fields)


def _json(status: int, data: object) -> Reply:
    return Reply(msgspec.json.encode(data), "application/json", status)


def _error(status: int, message: str) -> Reply:
    return _json(status, {"error": printable(message)})


def _response(reply: Reply) -> web.Response:
    is_text = reply.content_type.startswith("text/")
    headers = {**_HEADERS, "Content-Type": reply.content_type + "; charset=utf-8" * is_text}
    if reply.warnings:
        headers["Shoal-Warning"] = ascii("; ".join(reply.warnings))[1:-1]
    if reply.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return web.Response(body=reply.body, status=reply.status, headers=headers)


def _file(path: Path) -> Handler:
    reply = Reply(path.read_bytes(), _MEDIA[path.suffix])

    async def handle(request: web.Request) -> web.StreamResponse:
        return _response(reply)

    return handle
